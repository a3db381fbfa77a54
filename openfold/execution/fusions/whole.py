"""Handing a layer to its kernel without tiles, and whether that kernel suits a call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from openfold.execution.kernels.arguments import Affine, Residual
from openfold.execution.kernels.attention import logit_rows
from openfold.execution.kernels.whole import sublayers
from openfold.execution.kernels.whole.kernel import run_whole, runs_whole, steps_for
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.ops.portable.steps import Heads
from openfold.ops.precision import compute_dtype, to_compute
from openfold.ops.tiling import one_batch_axis, tiling_for


def _affines(layers: Sequence[Any]) -> list[Affine]:
    return [Affine(layer.weight, layer.bias) for layer in layers]


def _positions(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _rows(x: Tensor) -> Tensor:
    return one_batch_axis(to_compute(x), 3)


def mask_of(x: Tensor, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    return one_batch_axis(mask if mask.shape == x.shape[:-1] else mask.expand(x.shape[:-1]), 2)


def _with_batch_of(x: Tensor, result: Tensor) -> Tensor:
    return result if x.ndim == 4 else result.view(*x.shape[:-3], *result.shape[1:])


def _connection(residual: Residual | None) -> tuple[bool, bool, float]:
    return (False, False, 0.0) if residual is None else (True, residual.overwrite, residual.rate)


def suits_attention(
    mha: Any, x: Tensor, residual: Residual | None, shards: ShardGroup = ALONE
) -> bool:
    return runs_whole(mha.policy, x, _positions(x) * 4 * len(mha.linear_g.bias), residual, shards)


def attention(
    mha: Any,
    norms: Sequence[nn.LayerNorm],
    to_bias: nn.Linear | None,
    x: Tensor,
    z: Tensor | None,
    mask: Tensor | None,
    residual: Residual | None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    rows, affines, policy = _rows(x), _affines(norms), mha.policy
    most = logit_rows(tiling_for(policy, x.device), rows, mha.no_heads)
    steps = steps_for(policy, rows, affines, len(mha.linear_g.bias) // mha.no_heads)
    heads = Heads(mha.no_heads, float(mha.scale), most)
    kernel = sublayers.Attention(steps, *_connection(residual), heads, shards)
    groups = [[mha.linear_q, mha.linear_k, mha.linear_v, mha.linear_g], [mha.linear_o]]
    groups += [] if to_bias is None else [[to_bias]]
    inputs = rows, None if z is None else _rows(z), mask_of(x, mask), residual and residual.draws
    return _with_batch_of(x, run_whole(kernel, inputs, affines, [*map(_affines, groups)]))


def column_attention(
    mha: Any,
    norm: nn.LayerNorm,
    to_bias: nn.Linear | None,
    x: Tensor,
    mask: Tensor | None,
    residual: Residual | None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    """The same layer on the transpose, which the steps read and write in place."""
    columns, mask = x.transpose(-3, -2), None if mask is None else mask.mT
    residual = residual and residual.transposed()
    return attention(mha, [norm], to_bias, columns, None, mask, residual, shards).transpose(-3, -2)


def suits_transition(layer: Any, z: Tensor, residual: Residual | None) -> bool:
    return runs_whole(layer.policy, z, _positions(z) * len(layer.linear_1.bias), residual)


def transition(layer: Any, z: Tensor, residual: Residual | None) -> Tensor:
    rows, norms = _rows(z), _affines([layer.layer_norm])
    kernel = sublayers.Transition(steps_for(layer.policy, rows, norms), *_connection(residual))
    groups = _affines([layer.linear_1]), _affines([layer.linear_2])
    return _with_batch_of(z, run_whole(kernel, [rows], norms, groups))


def suits_triangle_multiplication(
    layer: Any, z: Tensor, residual: Residual | None, shards: ShardGroup = ALONE
) -> bool:
    width = 4 * len(layer.layer_norm_out.bias) + z.shape[-1]
    return runs_whole(layer.policy, z, _positions(z) * width, residual, shards)


def triangle_multiplication(
    layer: Any,
    edges: Sequence[nn.Linear],
    z: Tensor,
    mask: Tensor | None,
    residual: Residual | None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    rows, norms = _rows(z), _affines([layer.layer_norm_in, layer.layer_norm_out])
    steps = steps_for(layer.policy, rows, norms)
    kernel = sublayers.TriangleMultiplication(steps, *_connection(residual), layer.outgoing, shards)
    groups = _affines([*edges, layer.linear_g]), _affines([layer.linear_z])
    inputs = rows, mask_of(z, mask), residual and residual.draws
    return _with_batch_of(z, run_whole(kernel, inputs, norms, groups))


def suits_outer_product_mean(layer: Any, m: Tensor, shards: ShardGroup = ALONE) -> bool:
    products = math.prod(m.shape[:-3]) * (m.shape[-2] * len(layer.linear_1.bias)) ** 2
    widest = max(products, m.numel())
    return compute_dtype(m) != torch.float16 and runs_whole(layer.policy, m, widest, None, shards)


def outer_product_masks(
    m: Tensor, msa_mask: Tensor, pair_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The MSA's keeps its own residues, of which a shard's `m` has only some."""
    shape = (*m.shape[:-2], max(m.shape[-2], msa_mask.shape[-1]))
    msa_mask = one_batch_axis(msa_mask if msa_mask.shape == shape else msa_mask.expand(shape), 2)
    return msa_mask, None if pair_mask is None else one_batch_axis(pair_mask, 2)


def outer_product_mean(
    layer: Any,
    m: Tensor,
    msa_mask: Tensor,
    pair_mask: Tensor | None,
    onto: Tensor | None,
    overwrite: bool,
    shards: ShardGroup = ALONE,
) -> Tensor:
    rows, norms, adds = _rows(m), _affines([layer.layer_norm]), onto is not None
    steps = steps_for(layer.policy, rows, norms)
    kernel = sublayers.OuterProductMean(steps, adds, adds and overwrite, 0.0, shards)
    groups = _affines([layer.linear_1, layer.linear_2]), _affines([layer.linear_out])
    masks = outer_product_masks(m, msa_mask, pair_mask)
    return _with_batch_of(m, run_whole(kernel, [rows, onto, *masks], norms, groups))
