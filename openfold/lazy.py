"""Names that a package offers without importing them until they are used."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. With it, `--help` and a launcher's errors need no torch."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return fetch(f"openfold.{homes[name]}", name)

    return find


def fetch(module: str, name: str) -> Any:
    """Inside a `__getattr__`, Python would take a fault of the module for a name that is absent."""
    try:
        return getattr(importlib.import_module(module), name)
    except AttributeError as error:
        raise ImportError(f"{name} cannot be imported from {module}: {error}") from error
