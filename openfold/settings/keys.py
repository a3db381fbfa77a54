"""Settings as a flat table of dotted keys."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from openfold.allowed import shown
from openfold.errors import InputError, nearest
from openfold.settings.limits import MAX_DEPTH, TOO_DEEP

_LONGEST_COMPARED = 120  # characters of an unknown key


def leaves(tree: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key and its value. A key that is both dotted and nested comes twice."""
    for name, value in tree.items():
        if (key := f"{prefix}{name}").count(".") >= MAX_DEPTH:
            raise InputError(f"Setting {shown(key)} is {TOO_DEEP}")
        if isinstance(value, Mapping | ConfigDict):
            yield from leaves(value, f"{key}.")
        else:
            yield key, value


def flatten(tree: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    return dict(leaves(tree, prefix))


def leaf_name(key: str) -> str:
    return key.rpartition(".")[2]


def unknown_key(key: str, valid: Iterable[str]) -> InputError:
    """The error for a key that does not exist, with the nearest one that does."""
    keys = list(valid)
    # The right name in the wrong section is a likelier slip than a long misspelling.
    same_name = [other for other in keys if leaf_name(other) == leaf_name(key)]
    meant = nearest(key[:_LONGEST_COMPARED], same_name or keys)
    return InputError(f"Unknown setting {shown(key)}. Did you mean {meant!r}?")
