"""A tensor of which each rank of a group holds one part, and which code may treat as whole.

It has the whole shape. The torch functions of `rules.py` work on the parts, and any other gathers
it first. So code that has never heard of shards stays right, and at worst needs more memory.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from openfold.execution.sharding.group import ShardGroup
from openfold.ops.wrapped import Wrapped

ROWS, COLUMNS = -3, -2
UNSEEN = (
    "A sharded tensor has gone where its parts cannot be followed: into a torch.autograd.Function, "
    "a backward hook or compiled code. Pass openfold.execution.sharding.tensor.whole(x) instead, "
    "or run without --sample_shards."
)


class Lent(NamedTuple):
    """A gathered copy that has views. What is written into those never reaches the parts."""

    copy: weakref.ref[Tensor]
    watcher: Tensor
    version: int


class Sharded(Wrapped):
    """`local` is this rank's part of `axis`, which counts from the end. Autograd sees only that."""

    group: ShardGroup
    axis: int
    total: int
    lent: tuple[Lent, ...] = ()

    @staticmethod
    def __new__(cls, local: Tensor, group: ShardGroup, axis: int, total: int) -> "Sharded":
        shape = list(local.shape)
        shape[axis] = total
        x = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        x.local, x.group, x.axis, x.total = local, group, axis % local.ndim - local.ndim, total
        return x

    def like(self, local: Tensor, axis: int | None = None) -> "Sharded":
        return Sharded(local, self.group, self.axis if axis is None else axis, self.total)

    def checked(self) -> Tensor:
        """`local`, for computing with."""
        if any(each.watcher._version != each.version for each in self.lent):
            raise RuntimeError(
                "A slice along a sharded axis is a copy, and one was changed in place. Assign to "
                "it instead, as in `x[:, :n] = ...`, or run without --sample_shards."
            )
        if self.local.requires_grad and not torch._C._is_fwd_grad_enabled():
            raise RuntimeError(UNSEEN)  # inside a Function's forward, which would lose the graph
        return self.local

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded(axis {self.axis} of {self.total}, rank {self.group.rank}: {self.local})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from openfold.execution.sharding.rules import dispatch

        return dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(UNSEEN)

    @staticmethod
    def run_op(op: Any, arguments: tuple[Any, ...], named: dict[str, Any], policy: Any) -> Tensor:
        from openfold.execution.sharding.primitives import run_primitive

        return run_primitive(op, arguments, named, policy)


def group_of(values: Iterable[Any]) -> ShardGroup | None:
    return next((x.group for x in values if isinstance(x, Sharded)), None)


def whole(x: Any) -> Any:
    """A plain tensor with all the values. Every rank of the group must ask for it."""
    return x.group.gather(x.checked(), x.axis, x.total) if isinstance(x, Sharded) else x


def part(x: Any, group: ShardGroup, axis: int) -> Any:
    """This rank's part of `axis`, wherever `x` is now. What would broadcast there stays whole."""
    if not isinstance(x, Tensor) or x.ndim < -axis or x.shape[axis] == 1:
        return whole(x)
    if not isinstance(x, Sharded):
        return group.own(x, axis)
    return x.checked() if x.axis == axis else group.swap(x.checked(), x.axis, x.total, axis)


def joined(local: Tensor, group: ShardGroup, axis: int, total: int) -> Tensor:
    """The tensor whose `part` is `local`. An axis of size 1 was not cut."""
    return local if total == 1 else Sharded(local, group, axis, total)


def spread(x: Tensor, group: ShardGroup, axis: int) -> Tensor:
    """The same tensor, sharded along `axis`."""
    if group.size == 1 or (isinstance(x, Sharded) and x.axis == axis):
        return x
    local = part(x, group, axis)
    # A view would keep all of a whole tensor alive.
    return joined(local if isinstance(x, Sharded) else local.clone(), group, axis, x.shape[axis])


def checkpointed(function: Callable[..., Any], *inputs: Any) -> Any:
    """torch's checkpoint, which saves and offloads the parts of sharded inputs."""
    if group_of(inputs) is None:
        return checkpoint(function, *inputs, use_reentrant=False)
    places = [(x.group, x.axis, x.total) if isinstance(x, Sharded) else None for x in inputs]

    def run(*parts: Any) -> Any:
        return function(
            *(Sharded(x, *at) if at else x for x, at in zip(parts, places, strict=True))
        )

    parts = [x.checked() if isinstance(x, Sharded) else x for x in inputs]
    return checkpoint(run, *parts, use_reentrant=False)
