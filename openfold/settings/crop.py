"""The one answer to how long a sample can be."""

from ml_collections import ConfigDict


def crop_in_effect(config: ConfigDict, mode: str) -> int | None:
    """The most residues in a sample of "train", "eval" or "predict", or None for whole chains."""
    settings = config.data[mode]
    return settings.crop_size if settings.crop else None
