"""Dividing a set into training and validation."""
