"""Scores of predicted structures against true ones, and comparisons of two sets of them."""
