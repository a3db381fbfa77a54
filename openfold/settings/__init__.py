"""Overriding, checking and storing the settings of `openfold.config`."""
