"""Calling a torch function that mixes the sharded axis, or has no rule, on whole tensors."""

import traceback
import weakref
from pathlib import Path
from typing import Any

import torch
import tree
from torch import Tensor

from openfold.execution.sharding.tensor import Lent, Sharded, whole
from openfold.settings.legacy import say_once

_ASSIGNMENTS = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ifloordiv__", "__imod__"}
_PLUMBING = Path(torch.__file__).parent, Path(__file__).parent
_LEAST_CHANNELS = 8  # of a pair tensor whose gathering is worth a word


def name_of(func: Any) -> str:
    """A property goes by its own name."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def writes_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    name = name_of(func)
    is_marked = name.endswith("_") and not name.endswith("__")
    return is_marked or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))


def call_gathered(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    copies: dict[int, tuple[Sharded, Tensor]] = {}

    def gather(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(gather, x))
        if isinstance(x, Sharded) and id(x) not in copies:
            _say_if_large(func, x)
            copies[id(x)] = x, whole(x)
        return copies[id(x)][1] if isinstance(x, Sharded) else x

    if name_of(func) == "__setitem__" and isinstance(args[0], Sharded):  # the end of `x[i] += y`
        base = args[2]._base if type(args[2]) is Tensor else None
        args[0].lent = tuple(x for x in args[0].lent if base is None or x.copy() is not base)
    result = func(*gather(args), **{name: gather(x) for name, x in kwargs.items()})
    target = args[0] if args and writes_in_place(func, kwargs) else kwargs.get("out")
    if isinstance(target, Sharded):
        copy = copies[id(target)][1]
        target.local.copy_(target.group.own(copy, target.axis))
        return target if result is copy else result
    bases = [x._base for x in tree.flatten(result) if type(x) is Tensor]
    for x, copy in copies.values():
        if any(base is copy for base in bases) and not copy.is_inference():
            watcher = copy.detach()  # It shares the copy's version, and keeps none of its memory.
            watcher.data = copy.new_empty(0)
            x.lent = (*x.lent, Lent(weakref.ref(copy), watcher, watcher._version))
    return result


def _say_if_large(func: Any, x: Sharded) -> None:
    is_pair = x.ndim > 3 and x.shape.count(x.total) > 1
    if is_pair and x.numel() >= _LEAST_CHANNELS * x.total**2:
        frames = reversed(traceback.extract_stack())
        at = next(f for f in frames if not any(map(Path(f.filename).is_relative_to, _PLUMBING)))
        say_once(
            f"{name_of(func)} in {at.filename}, line {at.lineno}, is not known to leave the "
            "sharded axis unmixed, so every rank gathers its input and needs more memory."
        )
