"""The ranks that hold one sample, and how they move its parts. Every move is one all-to-all.

Each move's backward is its true adjoint. Every rank computes the whole loss, so the gradients of
the K ranks add up to K times the sample's, and the mean that DDP or ZeRO takes over all is right.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from openfold.execution.kernels.buffers import empty
from openfold.ops.matmul import is_concrete


@dataclass
class Traffic:
    """What a rank has sent to the others."""

    bytes: int = 0
    exchanges: int = 0


@dataclass(frozen=True, eq=False)
class ShardGroup:
    """Without a process group it makes the buffers and sends nothing, which serves a plan.

    A rank's part of an axis is never empty, since kernels take no empty tensor. Where an axis is
    shorter than the group, the last ranks hold a spare index that no move reads. It repeats the
    first, so that it computes nothing worse than that does, and its gradient is 0.
    """

    size: int = 1
    rank: int = 0
    process_group: Any = None
    traffic: Traffic = field(default_factory=Traffic)

    def __deepcopy__(self, _memo: Any) -> "ShardGroup":
        return self

    def lengths(self, total: int) -> list[int]:
        """Each rank's share of an axis. The first rank's is the longest."""
        return [total // self.size + (rank < total % self.size) for rank in range(self.size)]

    def own(self, whole: Tensor, axis: int) -> Tensor:
        """This rank's part of a tensor that every rank has."""
        if self.size == 1:
            return whole
        lengths = self.lengths(whole.shape[axis])
        start, length = sum(lengths[: self.rank]), lengths[self.rank]
        return whole.narrow(axis, start if length else 0, length or 1)

    def without_spare(self, part: Tensor, axis: int, total: int) -> Tensor:
        return part.narrow(axis, 0, self.lengths(total)[self.rank])

    def gather(self, part: Tensor, axis: int, total: int) -> Tensor:
        return part if self.size == 1 else _Gather.apply(self, part, axis, total)

    def own_of_sum(self, whole: Tensor, axis: int) -> Tensor:
        """This rank's part of the sum over the ranks: the adjoint of `gather`."""
        return whole if self.size == 1 else _OwnOfSum.apply(self, whole, axis)

    def swap(
        self, part: Tensor, axis: int, total: int, new_axis: int, *, is_gradient: bool = False
    ) -> Tensor:
        """From a part of `axis`, which has `total` indices, to a part of `new_axis`."""
        return (
            part if self.size == 1 else _Swap.apply(self, part, axis, total, new_axis, is_gradient)
        )

    def from_first(self, x: Tensor) -> Tensor:
        """For a value on which the ranks branch, so that rounding cannot part them."""
        return x if self.size == 1 else self.gather(x[None], 0, self.size)[0]

    def exchange(
        self, parts: Tensor | Sequence[Tensor], shapes: Sequence[Sequence[int]], axis: int
    ) -> Tensor:
        """Send each rank its part. What they send has these shapes, and is joined along `axis`."""
        arriving, kept = [math.prod(x) for x in shapes], None
        if not isinstance(parts, Tensor) or parts.is_cpu:  # which pays for bytes, not kernels
            parts = list(parts)
            kept, parts[self.rank] = parts[self.rank], parts[self.rank].new_empty(0)
            arriving[self.rank] = 0
        sent, sizes = _packed(parts)
        received, width = empty([sum(arriving)], sent), sent.element_size()
        self.traffic.bytes += width * (sum(sizes) - sizes[self.rank])
        self.traffic.exchanges += 1
        if self.process_group is not None:
            dist.all_to_all_single(  # as bytes, which every back end takes
                received.view(torch.uint8),
                sent.view(torch.uint8),
                [width * size for size in arriving],
                [width * size for size in sizes],
                self.process_group,
            )
        elif is_concrete(received):
            received.zero_()
        _release(sent)
        del sent
        pieces = list(received.split(arriving))
        if kept is not None:
            pieces[self.rank] = kept
        result = empty(_resized(shapes[0], axis, sum(shape[axis] for shape in shapes)), received)
        torch.cat(
            [x.view(shape) for x, shape in zip(pieces, shapes, strict=True)], axis, out=result
        )
        _release(received)
        return result


ALONE = ShardGroup()


class Shardable(nn.Module):
    """A module that spreads its inputs over a group."""

    shards: ShardGroup = ALONE


def shard(model: nn.Module, group: ShardGroup) -> None:
    """From now on, every rank of the group must call the model with the same batch and seed."""
    for module in model.modules():
        if isinstance(module, Shardable):
            module.shards = group


def _packed(parts: Tensor | Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """One buffer, and each part's size. Parts along a tensor's first axis take a single kernel."""
    if isinstance(parts, Tensor):
        buffer = parts.clone(memory_format=torch.contiguous_format).view(-1)
        return buffer, [len(buffer) // len(parts)] * len(parts)
    sizes = [part.numel() for part in parts]
    buffer = empty([sum(sizes)], parts[0])
    for slot, part in zip(buffer.split(sizes), parts, strict=True):
        slot.view(part.shape).copy_(part)
    return buffer, sizes


def _cut(group: ShardGroup, x: Tensor, axis: int, spare: int = 0) -> Tensor | list[Tensor]:
    """Each rank's part of an axis. One that has none gets `spare` indices from the start."""
    total, axis = x.shape[axis], axis % x.ndim
    if total % group.size == 0:
        return x.unflatten(axis, (group.size, total // group.size)).movedim(axis, 0)
    parts = x.split(group.lengths(total), axis)
    return [part if part.shape[axis] else x.narrow(axis, 0, spare) for part in parts]


def _release(buffer: Tensor) -> None:
    """gloo's thread holds on to a buffer for a while, which would raise the peak by chance."""
    if buffer.is_cpu and is_concrete(buffer):
        buffer.untyped_storage().resize_(0)


def _resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    resized = list(shape)
    resized[axis] = size
    return resized


def _with_spare(part: Tensor, axis: int) -> Tensor:
    return part if part.shape[axis] else part.new_zeros(_resized(part.shape, axis, 1))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ShardGroup, part: Tensor, axis: int, total: int) -> Tensor:
        ctx.group, ctx.axis = group, axis
        shapes = [_resized(part.shape, axis, length) for length in group.lengths(total)]
        real = group.without_spare(part, axis, total)
        return group.exchange(real.expand(group.size, *real.shape), shapes, axis)

    @staticmethod
    def backward(ctx: Any, d_whole: Tensor) -> Any:
        return None, ctx.group.own_of_sum(d_whole, ctx.axis), None, None


class _OwnOfSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ShardGroup, whole: Tensor, axis: int) -> Tensor:
        ctx.group, ctx.axis, ctx.total = group, axis, whole.shape[axis]
        parts = _cut(group, whole, axis)
        terms = group.exchange(parts, [(1, *parts[group.rank].shape)] * group.size, 0)
        return _with_spare(terms.sum(0, dtype=whole.dtype), axis)

    @staticmethod
    def backward(ctx: Any, d_part: Tensor) -> Any:
        return None, ctx.group.gather(d_part, ctx.axis, ctx.total), None


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        group: ShardGroup,
        part: Tensor,
        axis: int,
        total: int,
        new_axis: int,
        is_gradient: bool,
    ) -> Tensor:
        ctx.group, ctx.back = group, (new_axis, part.shape[new_axis], axis)
        parts = _cut(group, group.without_spare(part, axis, total), new_axis, int(not is_gradient))
        shapes = [_resized(parts[group.rank].shape, axis, n) for n in group.lengths(total)]
        return _with_spare(group.exchange(parts, shapes, axis), new_axis)

    @staticmethod
    def backward(ctx: Any, d_part: Tensor) -> Any:
        return None, ctx.group.swap(d_part, *ctx.back, is_gradient=True), *[None] * 4
