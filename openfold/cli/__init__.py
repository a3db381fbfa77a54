"""Argument parsing and the `openfold` command."""
