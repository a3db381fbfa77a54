"""Sublayers without tiles, in few launches. They keep all but the logits, and recompute nothing."""
