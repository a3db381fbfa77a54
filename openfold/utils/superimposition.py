"""Upstream's path to least-squares superposition."""

from openfold.metrics.deviation import superimpose

__all__ = ["superimpose"]
