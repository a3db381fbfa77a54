"""Leaving out a batch's padding on a CPU, which pays for every position and little for a call."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from openfold.execution.sharding.tensor import COLUMNS, ROWS, Sharded, spread, whole
from openfold.ops.matmul import is_concrete
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.wrapped import local

# Cutting takes more calls and copies, so a batch with less padding than this stays whole.
LEAST_PADDED_SHARE = 0.15

State = tuple[Tensor, ...]
Extent = tuple[tuple[int, int], ...]  # the rows and residues that one sample uses of each tensor


def _ends(used: Tensor) -> list[int]:
    """For each sample, the index after its last used one, and at least 1."""
    return (used * torch.arange(1, used.shape[1] + 1)).amax(1).clamp(min=1).tolist()


def _extents(masks: State) -> list[Extent]:
    *msa_masks, pair_mask = (whole(mask) != 0 for mask in masks)
    residues = pair_mask.any(1) | pair_mask.any(2)
    for mask in msa_masks:
        residues |= mask.any(1)
    depths = [_ends(mask.any(2)) for mask in msa_masks]
    return [
        (*((depth[sample], length) for depth in depths), (length, length))
        for sample, length in enumerate(_ends(residues))
    ]


def _may_skip(x: Tensor, policy: ExecutionPolicy) -> bool:
    """A GPU would be waited for to read the masks, and a compiler would start anew on each size."""
    wanted = policy.skip_padding and policy.backend != "reference" and not policy.compile
    return wanted and x.is_cpu and is_concrete(local(x)) and len(x) > 1


def without_padding(
    run: Callable[[State, State], State], state: State, masks: State, policy: ExecutionPolicy
) -> State:
    """Call `run(state, masks)` on each group of equally large samples, cut to their size.

    Each tensor is [batch, rows, res, channel] and has a mask; the last is the pair representation.
    What is cut off comes back as zeros.
    """
    if not _may_skip(state[0], policy):
        return run(state, masks)
    extents = _extents(masks)
    used = sum(rows * length for extent in extents for rows, length in extent)
    if used > (1 - LEAST_PADDED_SHARE) * sum(mask.numel() for mask in masks):
        return run(state, masks)

    groups = [(extent, len(list(same))) for extent, same in itertools.groupby(extents)]

    def cut(tensors: State) -> list[State]:
        parts = zip(*(x.split([count for _, count in groups]) for x in tensors), strict=True)
        return [
            tuple(_cut(x, *sizes) for x, sizes in zip(part, extent, strict=True))
            for part, (extent, _) in zip(parts, groups, strict=True)
        ]

    results = zip(*map(run, cut(state), cut(masks)), strict=True)
    return tuple(
        torch.cat([_padded_like(part, x) for part in parts])
        for parts, x in zip(results, state, strict=True)
    )


def _cut(x: Tensor, rows: int, length: int) -> Tensor:
    is_sharded = isinstance(x, Sharded) and x.ndim == 4
    return _resized(x, rows, length) if is_sharded else x[:, :rows, :length].contiguous()


def _padded_like(part: Tensor, x: Tensor) -> Tensor:
    return _resized(part, *x.shape[1:3])


def _resized(x: Tensor, rows: int, length: int) -> Tensor:
    """Shards cut as one device does, or they would draw other dropout masks."""
    more = {ROWS: rows - x.shape[ROWS], COLUMNS: length - x.shape[COLUMNS]}
    if not isinstance(x, Sharded) or not more[x.axis]:
        return F.pad(x, (0, 0, 0, more[COLUMNS], 0, more[ROWS]))
    other = ROWS + COLUMNS - x.axis
    if x.shape[other] == 1:
        return spread(_resized(whole(x), rows, length), x.group, x.axis)
    sizes = (rows, x.shape[COLUMNS]) if other == COLUMNS else (x.shape[ROWS], length)
    moved = _resized(spread(x, x.group, other), *sizes)
    return _resized(spread(moved, x.group, x.axis), rows, length)
