"""Constant arrays that are copied to each device once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from openfold.tracing import Findable, constant_when_compiled, find

T = TypeVar("T")


class Table(Findable):
    """A constant array, as float32 or int64. `table[aatype]` looks up rows on aatype's device."""

    def __init__(self, values: ArrayLike) -> None:
        array = np.asarray(values)
        self._array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
        self._copies: dict[torch.device, Tensor] = {}

    def beside(self, tensor: Tensor) -> Tensor:
        """The whole table on `tensor`'s device. It is shared: do not write to it."""
        # Fake tensors can neither meet a real copy nor outlive their mode.
        is_real = torch.compiler.is_compiling() or type(tensor) is Tensor
        is_real = is_real or type(getattr(tensor, "local", None)) is Tensor  # a shard of one
        if is_real and _has_copy(id(self), tensor.device):
            return self._copies[tensor.device]
        return torch.tensor(self._array, device=tensor.device)

    def __getitem__(self, index: Tensor) -> Tensor:
        return self.beside(index)[index.long()]


@constant_when_compiled
def _has_copy(identity: int, device: torch.device) -> bool:
    """Make the device's copy, unless tensors are fake now."""
    table = find(identity)
    if device not in table._copies:
        # A copy first made during validation must later be usable by autograd.
        with torch.inference_mode(False):
            copy = torch.tensor(table._array, device=device)
        if type(copy) is Tensor:
            table._copies[device] = copy
    return device in table._copies


def built_once(build: Callable[..., T]) -> Callable[..., T]:
    """For tables that depend on settings. torch.compile would trace through `functools.cache`."""
    built: dict[tuple[Any, ...], T] = {}

    @constant_when_compiled
    def provide(*settings: Any) -> None:
        if settings not in built:
            built[settings] = build(*settings)

    @functools.wraps(build)
    def look_up(*settings: Any) -> T:
        provide(*settings)
        return built[settings]

    return look_up
