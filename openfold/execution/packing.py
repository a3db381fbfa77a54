"""Sharing cast and packed weights among the passes of one forward and its recomputation.

Nothing is kept for the next forward: fused Adam does not bump a tensor's version, so a longer-lived
copy would go stale unseen.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from openfold.ops.policy import ExecutionPolicy

T = TypeVar("T")
Store = dict[tuple[Any, ...], tuple[Any, Sequence[Tensor | None]]]
_store: ContextVar[Store | None] = ContextVar("packed_weights", default=None)


def current_store() -> Store | None:
    return _store.get()


@contextmanager
def _using(store: Store | None) -> Iterator[None]:
    token = _store.set(store)
    try:
        yield
    finally:
        _store.reset(token)


def using_store(store: Store | None) -> AbstractContextManager[Any]:
    return nullcontext() if torch.compiler.is_compiling() else _using(store)


def sharing_weights(policy: ExecutionPolicy) -> AbstractContextManager[Any]:
    """Around one forward. The copies take memory, so the lean levels make them for each call."""
    return using_store({} if policy.keep_intermediates else None)


def shared(make: Callable[[], T], sources: Sequence[Tensor | None], dtype: torch.dtype) -> T:
    """What `make` builds from these parameters, made once in the forward that is running."""
    if torch.compiler.is_compiling() or (store := _store.get()) is None:
        return make()
    tensors = [x for x in sources if x is not None]
    # LoRA computes its weights anew for each call, and an inference tensor has no version.
    if not all(isinstance(x, nn.Parameter) and not x.is_inference() for x in tensors):
        return make()
    key = dtype, *((id(x), x._version) for x in tensors)
    if key not in store:
        store[key] = make(), sources  # while they live, their ids are theirs
    return store[key][0]
