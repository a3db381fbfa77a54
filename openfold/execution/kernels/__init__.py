"""Whole sublayers in tiles, with a hand-written backward that keeps only their input."""
