"""Upstream OpenFold's import paths. Nothing else in the package imports these."""
