"""The fusions of the Evoformer's sublayers: each hands a layer's weights to a kernel.

With a `Residual` they return their first input plus the update, and without one the update. Each
has a kernel that works in tiles, and one in `whole.py` that does not. With `shards`, their inputs
are the parts that `sharded.py` has cut.
"""

from typing import Any

import torch
from torch import Tensor, nn

from openfold.execution.fusions import cuequivariance, whole
from openfold.execution.fusions.fusion import Fusion
from openfold.execution.fusions.sharded import by_part, outer_product_by_part
from openfold.execution.kernels import sublayers as kernels
from openfold.execution.kernels.arguments import (
    Affine,
    AttentionWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
)
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.execution.sharding.tensor import COLUMNS, ROWS
from openfold.ops.checking import Place, Samples
from openfold.ops.registry import backend_in_use
from openfold.ops.tiling import one_batch_axis
from openfold.ops.triton.attention import MAX_HEAD_SIZE


def affine(*layers: nn.Linear | nn.LayerNorm) -> Affine:
    """The parameters of one layer, or of several fused into one."""
    if len(layers) == 1:
        return Affine(layers[0].weight, layers[0].bias)
    biases = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return Affine(torch.cat([layer.weight for layer in layers]), biases)


def attention_weights(norm: nn.LayerNorm, mha: Any) -> AttentionWeights:
    qkv = torch.cat([mha.linear_q.weight * mha.scale, mha.linear_k.weight, mha.linear_v.weight])
    return AttentionWeights(
        affine(norm), Affine(qkv, None), affine(mha.linear_g), affine(mha.linear_o)
    )


def _attend(
    norm: nn.LayerNorm,
    mha: Any,
    x: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    residual: Residual | None,
    axis: int,
) -> Tensor:
    """Along COLUMNS it is the same layer on the transpose, which the tiles read in place."""
    if axis == COLUMNS:
        mask, bias = (
            (None if mask is None else mask.mT),
            (None if bias is None else bias.transpose(1, 2)),
        )
        columns, residual = x.transpose(ROWS, COLUMNS), residual and residual.transposed()
        return _attend(norm, mha, columns, bias, mask, residual, ROWS).transpose(ROWS, COLUMNS)
    policy, weights = mha.policy, attention_weights(norm, mha)
    triton = backend_in_use("attention", policy.backend, Place.of(x)) == "triton"
    triton = triton and len(weights.gate.weight) <= MAX_HEAD_SIZE * mha.no_heads
    rows, mask = one_batch_axis(x, 3), whole.mask_of(x, mask)
    result = kernels.attention(rows, mask, bias, weights, mha.no_heads, policy, residual, triton)
    return result.view(x.shape)


def _project(layer: Any, x: Tensor, norm: nn.LayerNorm, *linears: nn.Linear) -> Tensor:
    return kernels.project(one_batch_axis(x, 3), affine(norm), affine(*linears), layer.policy)


def _row_attention(
    layer: Any,
    m: Tensor,
    z: Tensor,
    mask: Tensor,
    residual: Residual | None = None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    if whole.suits_attention(layer.mha, m, residual, shards):
        norms = layer.layer_norm_m, layer.layer_norm_z
        return whole.attention(layer.mha, norms, layer.linear_z, m, z, mask, residual, shards)
    bias = shards.gather(_project(layer, z, layer.layer_norm_z, layer.linear_z), ROWS, z.shape[-2])
    return _attend(layer.layer_norm_m, layer.mha, m, bias, mask, residual, ROWS)


def _column_attention(
    layer: Any,
    m: Tensor,
    mask: Tensor,
    residual: Residual | None = None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    parts = layer._msa_att
    if whole.suits_attention(parts.mha, m, residual, shards):
        return whole.column_attention(parts.mha, parts.layer_norm_m, None, m, mask, residual)
    return _attend(parts.layer_norm_m, parts.mha, m, None, mask, residual, COLUMNS)


def _node_axis(layer: Any) -> int:
    return ROWS if layer.starting else COLUMNS


def _triangle_attention(
    layer: Any,
    x: Tensor,
    mask: Tensor | None = None,
    residual: Residual | None = None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    if cuequivariance.is_in_use(layer) and shards.size == 1:
        return cuequivariance.triangle_attention(layer, x, mask, residual)
    if whole.suits_attention(layer.mha, x, residual, shards):
        if layer.starting:
            norms = (layer.layer_norm,)
            return whole.attention(layer.mha, norms, layer.linear, x, None, mask, residual, shards)
        return whole.column_attention(
            layer.mha, layer.layer_norm, layer.linear, x, mask, residual, shards
        )
    bias = _project(layer, x, layer.layer_norm, layer.linear)
    bias = shards.gather(bias, _node_axis(layer), max(x.shape[ROWS:-1]))
    return _attend(layer.layer_norm, layer.mha, x, bias, mask, residual, _node_axis(layer))


def _transition(
    layer: Any, z: Tensor, residual: Residual | None = None, shards: ShardGroup = ALONE
) -> Tensor:
    if whole.suits_transition(layer, z, residual):
        return whole.transition(layer, z, residual)
    weights = TransitionWeights(
        affine(layer.layer_norm), affine(layer.linear_1), affine(layer.linear_2)
    )
    return kernels.transition(one_batch_axis(z, 3), weights, layer.policy, residual).view(z.shape)


def _triangle_multiplication(
    layer: Any,
    z: Tensor,
    mask: Tensor | None = None,
    residual: Residual | None = None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    if cuequivariance.is_in_use(layer) and shards.size == 1:
        return cuequivariance.triangle_multiplication(layer, z, mask, residual)
    if layer.fuse_projection_weights:
        edges = [layer.linear_ab_p, layer.linear_ab_g]
    else:
        edges = [layer.linear_a_p, layer.linear_b_p, layer.linear_a_g, layer.linear_b_g]
    if whole.suits_triangle_multiplication(layer, z, residual, shards):
        return whole.triangle_multiplication(layer, edges, z, mask, residual, shards)
    weights = TriangleWeights(
        affine(layer.layer_norm_in),
        affine(*edges),
        affine(layer.layer_norm_out),
        affine(layer.linear_g),
        affine(layer.linear_z),
    )
    return kernels.triangle_product(
        one_batch_axis(z, 3),
        whole.mask_of(z, mask),
        weights,
        layer.outgoing,
        layer.policy,
        residual,
        shards,
    ).view(z.shape)


def _outer_product_mean(
    layer: Any,
    m: Tensor,
    msa_mask: Tensor,
    pair_mask: Tensor | None = None,
    onto: Tensor | None = None,
    overwrite: bool = False,
    shards: ShardGroup = ALONE,
) -> Tensor:
    """It adds to the pairs, `onto`, and not to its input."""
    if whole.suits_outer_product_mean(layer, m, shards):
        return whole.outer_product_mean(layer, m, msa_mask, pair_mask, onto, overwrite, shards)
    sides = _project(layer, m, layer.layer_norm, layer.linear_1, layer.linear_2)
    masks = whole.outer_product_masks(m, msa_mask, pair_mask)
    out = affine(layer.linear_out)
    result = kernels.outer_product_mean(sides, *masks, out, layer.policy, onto, overwrite, shards)
    return result.view(*m.shape[:-3], *result.shape[1:])


_DEPTH, _LENGTH = 5, 7  # of the examples: more than one tile, and not a whole number of them


def example_msa(new: Samples, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    return new.leaf(1, _DEPTH, _LENGTH, len(norm.weight)), new.mask(1, _DEPTH, _LENGTH)


def example_pair(new: Samples, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    return new.leaf(1, _LENGTH, _LENGTH, len(norm.weight)), new.mask(1, _LENGTH, _LENGTH)


def _row_example(layer: Any, new: Samples) -> tuple[Tensor, ...]:
    m, mask = example_msa(new, layer.layer_norm_m)
    return m, example_pair(new, layer.layer_norm_z)[0], mask


@torch.no_grad()
def _avoid_the_kink(layer: Any) -> None:
    """Near 0, rounding alone would flip a gradient of ReLU."""
    layer.linear_1.bias[::2], layer.linear_1.bias[1::2] = 4.0, -4.0


def _outer_example(layer: Any, new: Samples) -> tuple[Tensor, ...]:
    return *example_msa(new, layer.layer_norm), new.mask(1, _LENGTH, _LENGTH)


OUTER_PRODUCT_MEAN = Fusion(
    "outer product mean", outer_product_by_part(_outer_product_mean), _outer_example
)
SUBLAYERS = {
    fusion.name: fusion
    for fusion in (
        Fusion(
            "row attention",
            by_part(_row_attention, lambda layer: ROWS, COLUMNS),
            _row_example,
            lambda layer: ROWS,
        ),
        Fusion(
            "column attention",
            by_part(_column_attention, lambda layer: COLUMNS, COLUMNS),
            lambda layer, new: example_msa(new, layer._msa_att.layer_norm_m),
        ),
        Fusion(
            "triangle attention",
            by_part(_triangle_attention, _node_axis, ROWS),
            lambda layer, new: example_pair(new, layer.layer_norm),
            _node_axis,
        ),
        Fusion(
            "triangle multiplication",
            by_part(_triangle_multiplication, lambda layer: ROWS, ROWS),
            lambda layer, new: example_pair(new, layer.layer_norm_in),
            lambda layer: ROWS,
        ),
        Fusion(
            "transition",
            by_part(_transition, lambda layer: ROWS),
            lambda layer, new: example_pair(new, layer.layer_norm)[:1],
            allow_for_rounding=_avoid_the_kink,
        ),
        OUTER_PRODUCT_MEAN,
    )
}
