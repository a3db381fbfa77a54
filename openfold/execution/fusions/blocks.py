"""The fusions of whole blocks: dropout and the residual sums move into the sublayers' kernels.

Each sublayer takes its own route. With `recompute` a block keeps only its inputs for backward, and
with `overwrite` it works in their memory.
"""

from functools import partial
from typing import Any

from torch import Tensor

from openfold.execution.fusions.fusion import Fusion
from openfold.execution.fusions.sublayers import (
    COLUMNS,
    OUTER_PRODUCT_MEAN,
    ROWS,
    SUBLAYERS,
    example_msa,
    example_pair,
)
from openfold.execution.kernels.arguments import Residual
from openfold.execution.layer import observed, recomputed
from openfold.ops.checking import Samples


def _direct_fusion(layer: Any, x: Tensor) -> str | None:
    route = getattr(layer, "_route", None)
    return route.fusion if route is not None and route.direct and x.ndim == 4 else None


def _add(
    block: Any,
    layer: Any,
    x: Tensor,
    *rest: Tensor,
    overwrite: bool,
    dropout: float = 0.0,
    axis: int = ROWS,
) -> Tensor:
    """`x` plus the layer's update, with dropout that is shared along `axis`."""
    fusion = SUBLAYERS.get(_direct_fusion(layer, x) or "")
    if fusion is None or (dropout and fusion.dropout_axis(layer) != axis):
        return x + block.shared_dropout(layer(x, *rest), dropout, axis)
    residual = Residual(None, overwrite, block.dropout_draws(x, dropout, axis), dropout)
    return observed(layer, layer._route, partial(fusion.run, layer, residual=residual), x, *rest)


def _update_pair(block: Any, overwrite: bool, z: Tensor, mask: Tensor) -> Tensor:
    products = [(block.tri_mul_out, ROWS), (block.tri_mul_in, ROWS)]
    attentions = [(block.tri_att_start, ROWS), (block.tri_att_end, COLUMNS)]
    for layer, axis in products + attentions if block.tri_mul_first else attentions + products:
        z = _add(block, layer, z, mask, overwrite=overwrite, dropout=block.dropout, axis=axis)
    return _add(block, block.pair_transition, z, overwrite=overwrite)


def _pair_block(
    block: Any, z: Tensor, mask: Tensor, recompute: bool = False, overwrite: bool = False
) -> tuple[Tensor]:
    update = partial(_update_pair, block, overwrite)
    return (recomputed(block, update, z, mask) if recompute else update(z, mask),)


def _update_msa(block: Any, overwrite: bool, m: Tensor, z: Tensor, mask: Tensor) -> Tensor:
    if not block.msa_is_read:
        return m
    add = partial(_add, block, overwrite=overwrite)
    m = add(block.msa_att_row, m, z, mask, dropout=block.msa_dropout)
    if block.msa_att_col is not None:
        m = add(block.msa_att_col, m, mask)
    return add(block.msa_transition, m)


def _add_outer_product(block: Any, overwrite: bool, m: Tensor, z: Tensor, *masks: Tensor) -> Tensor:
    layer = block.outer_product_mean
    if _direct_fusion(layer, m) != OUTER_PRODUCT_MEAN.name:
        return z + layer(m, *masks)
    run = partial(OUTER_PRODUCT_MEAN.run, layer, onto=z, overwrite=overwrite)
    return observed(layer, layer._route, run, m, *masks)


def _pair_stack(block: Any, overwrite: bool, z: Tensor, mask: Tensor) -> Tensor:
    stack = block.pair_stack
    if _direct_fusion(stack, z) != _PAIR_BLOCK.name:
        return stack(z, mask)[0]
    run = partial(_pair_block, stack, overwrite=overwrite)
    return observed(stack, stack._route, run, z, mask)[0]


def _evoformer_block(
    block: Any,
    m: Tensor,
    z: Tensor,
    msa_mask: Tensor,
    pair_mask: Tensor,
    recompute: bool = False,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor]:
    def part(function: Any, *inputs: Tensor) -> Any:
        return recomputed(block, function, *inputs) if recompute else function(*inputs)

    def outer_product_first(m: Tensor, z: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor]:
        z = _add_outer_product(block, overwrite, m, z, *masks)
        m = _update_msa(block, overwrite, m, z, masks[0])
        return m, _pair_stack(block, overwrite, z, masks[1])

    def pair_half(m: Tensor, z: Tensor, *masks: Tensor) -> Tensor:
        z = _add_outer_product(block, overwrite, m, z, *masks)
        return _pair_stack(block, overwrite, z, masks[1])

    if block.opm_first:
        return part(outer_product_first, m, z, msa_mask, pair_mask)
    # Two checkpoints store no more than one, since the next block keeps the new `m` anyway.
    m = part(partial(_update_msa, block, overwrite), m, z, msa_mask)
    return m, part(pair_half, m, z, msa_mask, pair_mask)


def _evoformer_example(block: Any, new: Samples) -> tuple[Tensor, ...]:
    m, msa_mask = example_msa(new, block.msa_att_row.layer_norm_m)
    z, pair_mask = example_pair(new, block.msa_att_row.layer_norm_z)
    return m, z, msa_mask, pair_mask


_PAIR_BLOCK = Fusion(
    "pair block",
    _pair_block,
    lambda block, new: example_pair(new, block.pair_transition.layer_norm),
    leaves=("tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end", "pair_transition"),
)
_EVOFORMER_BLOCK = Fusion(
    "evoformer block",
    _evoformer_block,
    _evoformer_example,
    leaves=("msa_att_row", "msa_att_col", "msa_transition", "outer_product_mean", "pair_stack"),
)
FUSIONS = SUBLAYERS | {fusion.name: fusion for fusion in (_PAIR_BLOCK, _EVOFORMER_BLOCK)}
