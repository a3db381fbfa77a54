"""Measures of accuracy and of confidence, one value per sample."""
