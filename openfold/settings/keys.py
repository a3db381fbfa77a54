"""Settings as a flat table of dotted keys."""

from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from openfold.errors import InputError, nearest


def flatten(tree: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        if isinstance(value, Mapping | ConfigDict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def leaf_name(key: str) -> str:
    return key.rpartition(".")[2]


def unknown_key(key: str, valid: Iterable[str]) -> InputError:
    """The error for a key that does not exist, with the nearest one that does."""
    keys = list(valid)
    # The right name in the wrong section is a likelier slip than a long misspelling.
    same_name = [other for other in keys if leaf_name(other) == leaf_name(key)]
    return InputError(f"Unknown setting {key!r}. Did you mean {nearest(key, same_name or keys)!r}?")
