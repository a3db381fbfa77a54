"""Fetching training data, weights and search databases over HTTPS."""
