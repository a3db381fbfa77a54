"""Quick answers for the calls of a trace. torch's fake mode takes 0.2 to 1.5 ms for each."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from openfold.memory.meters import TensorMeter

_CPU = torch.device("cpu")
Strided = tuple[torch.Size, tuple[int, ...], torch.dtype]


class _HasValuesError(Exception):
    """An argument is a real tensor or a constant, so the fake mode may compute with its values."""


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not isinstance(value, FakeTensor) or value.constant is not None:
            raise _HasValuesError
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    return type(value), value  # or 1, 1.0 and True would be one key


class FakeMeter(TensorMeter):
    """Gives the same figures as `TensorMeter`, for fake tensors only."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Strided | tuple[Strided, ...]] = {}

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not (args and isinstance(args[0], FakeTensor)):
            return func(*args, **kwargs)
        try:
            key = func, _describe(args), _describe(tuple(kwargs.items()))
        except _HasValuesError:
            return func(*args, **kwargs)
        mode = args[0].fake_mode
        if func.is_view:
            return _view(mode, func, args, kwargs)
        if key in self._results:
            if func._schema.is_mutable:
                return kwargs.get("out", args[0])
            return _new(mode, self._results[key])
        result = func(*args, **kwargs)
        if _can_be_repeated(func, args, kwargs, key, result):
            self._results[key] = _describe(result)
        return result


def _view(mode: FakeTensorMode, func: Any, args: Any, kwargs: Any) -> Any:
    """torch's own kernel, which needs no values to make a view."""
    with in_kernel_invocation_manager(mode):
        result = func(*args, **kwargs)
    if isinstance(result, Tensor):
        return result if isinstance(result, FakeTensor) else FakeTensor(mode, result, _CPU)
    return [FakeTensor(mode, part, _CPU) for part in result]


def _new(mode: FakeTensorMode, known: Any) -> Any:
    if not isinstance(known[0], torch.Size):
        return tuple(_new(mode, part) for part in known)
    shape, strides, dtype = known
    with in_kernel_invocation_manager(mode):
        blank = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return FakeTensor(mode, blank, _CPU)


def _can_be_repeated(func: Any, args: Any, kwargs: Any, key: Any, result: Any) -> bool:
    """Whether a call only filled its target, or made tensors that own all of their memory."""
    if func._schema.is_mutable:
        unchanged = key[1:] == (_describe(args), _describe(tuple(kwargs.items())))
        return unchanged and result is kwargs.get("out", args[0])
    parts = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(part, FakeTensor) and part.constant is None for part in parts):
        return False
    owners = [x.untyped_storage() for x in (*args, *parts) if isinstance(x, Tensor)]
    return all(
        part.untyped_storage().nbytes() == part.numel() * part.element_size()
        and sum(owner is part.untyped_storage() for owner in owners) == 1
        for part in parts
    )
