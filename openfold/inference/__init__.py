"""Prediction, relaxation and evaluation."""
