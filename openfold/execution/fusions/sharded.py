"""The fused sublayers on a sample's shards: each runs on a part of the axis that it does not mix.

Between sublayers the MSA is held by columns, which are residues, and the pairs by rows.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from openfold.execution.kernels.arguments import Residual
from openfold.execution.sharding.group import ShardGroup
from openfold.execution.sharding.tensor import (
    COLUMNS,
    ROWS,
    Sharded,
    group_of,
    joined,
    part,
    spread,
    whole,
)

Run = Callable[..., Tensor]


def _part(x: Any, group: ShardGroup, axis: int) -> Any:
    return part(x, group, axis).contiguous() if isinstance(x, Tensor) else x


def by_part(run: Run, works_on: Callable[[Any], int], rests_on: int | None = None) -> Run:
    """For a sublayer that updates its first input. `works_on` gives a layer's unmixed axis."""
    first = list(inspect.signature(run).parameters)[1]

    def run_sharded(
        layer: Any, *inputs: Any, residual: Residual | None = None, **named: Any
    ) -> Any:
        if (group := group_of([*inputs, *named.values()])) is None:
            return run(layer, *inputs, residual=residual, **named)
        x, axis = inputs[0] if inputs else named[first], works_on(layer)
        if rests_on is None and isinstance(x, Sharded) and x.axis in (ROWS, COLUMNS):
            axis = x.axis  # it mixes neither

        def cut(each: Any) -> Any:
            is_mask = isinstance(each, Tensor) and each.ndim < x.ndim
            return _part(each, group, axis + is_mask)

        parts = {name: cut(each) for name, each in named.items()}
        result = run(layer, *map(cut, inputs), residual=residual, shards=group, **parts)
        return spread(joined(result, group, axis, x.shape[axis]), group, rests_on or axis)

    return run_sharded


def outer_product_by_part(run: Run) -> Run:
    def run_sharded(
        layer: Any,
        m: Tensor,
        msa_mask: Tensor,
        pair_mask: Tensor | None = None,
        onto: Tensor | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        group, residues = group_of([m, msa_mask, pair_mask, onto]), m.shape[COLUMNS]
        if group is None or residues == 1:
            return run(layer, m, msa_mask, pair_mask, onto, overwrite)
        masks = whole(msa_mask).expand(m.shape[:-1]), _part(pair_mask, group, -2)
        columns, rows = _part(m, group, COLUMNS), _part(onto, group, ROWS)
        return joined(run(layer, columns, *masks, rows, overwrite, group), group, ROWS, residues)

    return run_sharded
