"""The random and deterministic steps from a chain to its features."""
