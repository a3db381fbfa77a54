"""Running a method as written, a few indices of its independent axis at a time or on a rank."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from openfold.execution.independent import POSITIONS, Independent, call_by_name, tiles_of
from openfold.execution.kernels.buffers import give_back_freed_pages
from openfold.execution.layer import Route, recomputed
from openfold.execution.mixing import Spec, may_shard, may_tile
from openfold.execution.sharding.group import ShardGroup
from openfold.execution.sharding.tensor import joined, part, whole
from openfold.ops.checking import Place
from openfold.ops.precision import compute_dtype
from openfold.ops.tiling import tiling_for

_TILES_BETWEEN_TRIMS = 32


def _row_bytes(layer: Any, declared: Independent, arguments: Mapping[str, Any], first: str) -> int:
    """An estimate of one index's share of the widest intermediate."""
    x = arguments[first]
    positions = max(math.prod(t.shape[:-3]) for t in arguments.values() if isinstance(t, Tensor))
    sizes = {
        axis: arguments[name].shape[at]
        for name, axes in declared.axes.items()
        for at, axis in axes.items()
        if isinstance(arguments.get(name), Tensor) and arguments[name].ndim >= -at
    }
    for axis in declared.axes["return"].values():
        if axis in POSITIONS and axis != declared.axis:
            positions *= sizes.get(axis, 1)
    linears = (each for each in layer.modules() if isinstance(each, nn.Linear))
    width = max([2 * x.shape[-1], *(max(each.in_features, each.out_features) for each in linears)])
    if declared.attends:
        width = max(width, layer.no_heads * x.shape[-2])
    return positions * width * compute_dtype(x).itemsize


def _trial_for(arguments: Mapping[str, Any], first: Tensor) -> tuple[Spec, torch.device]:
    spec = tuple(
        (name, (tuple(x.shape), x.dtype) if isinstance(x, Tensor) else (None, x))
        for name, x in arguments.items()
    )
    return spec, first.device if Place.of(first).real else torch.device("cpu")


def run_in_shards(
    layer: Any, route: Route, declared: Independent, arguments: dict[str, Any], group: ShardGroup
) -> Any:
    """Each rank runs its part of the axis in tiles. A method that mixes it runs on all of it."""
    names, total = declared.tiled_arguments(arguments)
    if total > 1 and declared.name not in route.stock:
        trial = _trial_for(arguments, arguments[names[0]])
        if not route.kind or not may_shard(route.kind, declared.number, *trial):
            names, total = [], 1
    parts = {
        name: part(x, group, declared.cut[name]) if name in names else whole(x)
        for name, x in arguments.items()
    }
    result = run_in_tiles(layer, route, declared, parts)
    return joined(result, group, declared.cut["return"], total)


def run_in_tiles(layer: Any, route: Route, declared: Independent, arguments: dict[str, Any]) -> Any:
    """Each tile keeps only its inputs for backward. A method that mixes the axis runs whole."""
    if layer.policy.keep_intermediates and torch.is_grad_enabled() and declared.name in route.stock:
        return declared.method(layer, **arguments)  # unedited, it is known to keep nothing of N³
    run = partial(recomputed, layer, partial(call_by_name, declared.method, layer, list(arguments)))
    names, total = declared.tiled_arguments(arguments)
    if total == 1:
        return run(*arguments.values())
    first, tiling = arguments[names[0]], tiling_for(layer.policy, arguments[names[0]].device)
    most = tiling.rows(_row_bytes(layer, declared, arguments, names[0]))
    if most < total and declared.name not in route.stock:
        trial = _trial_for(arguments, first)
        if not route.kind or not may_tile(route.kind, declared.number, *trial):
            most = total
    if most >= total:
        return run(*arguments.values())
    tiles, axis = list(tiles_of(declared, arguments, most)), declared.cut["return"]
    if tiling.first_only and isinstance(first, FakeTensor):  # the rest repeat the second's peak
        results = [run(*tile) for tile in tiles[:2]]
        shape = list(results[0].shape)
        shape[axis] = total - sum(result.shape[axis] for result in results)
        return torch.cat([*results, results[0].new_empty(shape)], axis)
    results = []
    for count, tile in enumerate(tiles, 1):
        results.append(run(*tile))
        if count % _TILES_BETWEEN_TRIMS == 0:  # or the process would grow as N³ after all
            give_back_freed_pages(first)
    return torch.cat(results, axis)
