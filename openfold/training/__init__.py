"""Training: the Lightning module, strategies, guards, checkpoints and the run's folder."""
