"""From a preset, settings and options to the frozen plan of a run."""
