"""The import finder that serves what `moved.py` lists. It imports nothing until it is asked."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from openfold.compat import moved
from openfold.lazy import fetch

_PARENTS = {name.rpartition(".")[0] for name in moved.MODULES} - {"openfold"}
_AMENDED = _PARENTS | moved.NAMES.keys() | moved.MEMBERS.keys() | moved.ARGUMENTS.keys()


def _fetch(address: str) -> Any:
    return fetch(*address.split(":"))


def _addresses(module: str) -> dict[str, str]:
    """Where each name that has left a module is now."""
    found = {}
    for home, names in moved.NAMES.get(module, {}).items():
        for entry in names.split():
            old, _, new = entry.partition("=")
            found[old] = f"{home}:{new or old}"
    return found


def _serve_names(module: ModuleType) -> None:
    addresses, own = _addresses(module.__name__), vars(module).get("__getattr__")

    def __getattr__(name: str) -> Any:
        if name in addresses:
            return _fetch(addresses[name])
        if f"{module.__name__}.{name}" in moved.MODULES:
            return importlib.import_module(f"{module.__name__}.{name}")
        if own is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return own(name)

    vars(module)["__getattr__"] = __getattr__


class _RetiredMethod:
    def __init__(self, name: str, home: str) -> None:
        self._name, self._home = name, home

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        # A fork may have given this name to a submodule, which torch keeps out of `__dict__`.
        if self._name in getattr(instance, "_modules", ()):
            return instance._modules[self._name]
        return _fetch(f"{self._home}:{self._name}").__get__(instance, owner)


def _amend(module: ModuleType) -> None:
    """What a fork has renamed or removed is passed over."""
    own = vars(module)
    if module.__name__ in moved.NAMES or module.__name__ in _PARENTS:
        _serve_names(module)
    for path, home in moved.MEMBERS.get(module.__name__, {}).items():
        owner, name = path.split(".")
        if owner in own and name not in vars(own[owner]):
            setattr(own[owner], name, _RetiredMethod(name, home))
    for path, retired in moved.ARGUMENTS.get(module.__name__, {}).items():
        owner, name = path.split(".")
        if owner in own and name in vars(own[owner]):
            accepting = _fetch("openfold.compat.keywords:accepting")
            setattr(own[owner], name, accepting(vars(own[owner])[name], retired))


class _Amending:
    """Loads a module as usual, then gives it back what has left it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _amend(module)


class _Gone:
    """Loads a module that has no file: as the one that it became, or as a list of names."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if home := moved.MODULES[name]:
            sys.modules[name] = importlib.import_module(home)
        else:
            found = {old: _fetch(address) for old, address in _addresses(name).items()}
            vars(module).update(found, __all__=sorted(found))
            _serve_names(module)


class Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in moved.MODULES and name not in _AMENDED:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, Finder))
        specs = (
            finder.find_spec(name, path, target)
            for finder in others
            if hasattr(finder, "find_spec")
        )
        # A folder that git has left behind, with only caches in it, is no module.
        spec = next((spec for spec in specs if spec and spec.loader and spec.origin), None)
        if spec is not None:
            spec.loader = _Amending(spec.loader)  # type: ignore[assignment]
        elif name in moved.MODULES:
            is_package = any(other.startswith(f"{name}.") for other in moved.MODULES)
            spec = ModuleSpec(name, _Gone(), is_package=is_package)  # type: ignore[arg-type]
        return spec


def install() -> None:
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())  # type: ignore[arg-type]
