"""Which sequences resemble which: exactly, or quickly."""
