"""Upstream's interface, and our own names that have moved or retired. See `moved.py`."""
