"""What lies between a sublayer's matmuls, in plain torch: three steps, each with its backward.

Activations are [batch, rows, length, channel] with any strides. What a matmul reads or has written
comes as rows, [position, channel], since every view is a call. These functions define the
Triton kernels of the same names, and run in their place where those cannot.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.ops.portable import attention_core
from openfold.ops.portable.layer_norm import Affine, layer_norm_backward, layer_norm_forward
from openfold.ops.precision import at_least_fp32

Activations = Float[Tensor, "batch rows length c"]
Either = Float[Tensor, "... c"]  # activations or rows


class Factors(NamedTuple):
    """What `combine` multiplies an update by."""

    gate: Either | None = None  # before its sigmoid
    by_position: Shaped[Tensor, "batch rows length"] | None = None
    draws: Float[Tensor, "batch 1 length c"] | None = None  # uniform; dropped where below `rate`
    active: Either | None = None  # 0 where this is not positive
    rate: float = 0.0
    scale: float = 1.0


def new_rows(x: Tensor, channels: int | None = None) -> Tensor:
    return x.new_empty(math.prod(x.shape[:-1]), channels or x.shape[-1])


def _shaped(x: Any, like: Tensor) -> Any:
    return x if x is None or x.ndim == like.ndim else x.view(like.shape)


def normalize(x: Activations, norm: Affine, eps: float) -> Tensor:
    """LayerNorm, as rows."""
    return layer_norm_forward(x.contiguous().flatten(0, -2), norm, eps)[0]


def normalize_backward(
    d_out: Either, x: Activations, norm: Affine, eps: float, carried: Activations | None
) -> tuple[Activations, Float[Tensor, "2 c"]]:
    """The gradient of `x` plus `carried`, laid out like `x`, and those of the weight and bias."""
    dense = x.contiguous()
    moments = layer_norm_forward(dense, norm, eps)[1]
    d_x, *sums = layer_norm_backward(_shaped(d_out, x), dense, moments, norm, True)
    if carried is not None:
        d_x += carried
    if not x.is_contiguous():
        d_x = torch.empty_like(x).copy_(d_x)
    return d_x, torch.stack(sums).to(at_least_fp32(x.dtype))  # type: ignore[arg-type]


def _weighted(values: Tensor, factors: Factors) -> Tensor:
    if factors.scale != 1:
        values = values * factors.scale
    if factors.by_position is not None:
        values = values * factors.by_position[..., None].to(values.dtype)
    if factors.draws is not None:
        values = values * ((factors.draws >= factors.rate).to(values.dtype) / (1 - factors.rate))
    if factors.active is not None:
        values = torch.ops.aten.threshold_backward(values, _shaped(factors.active, values), 0)
    return values


def combine(out: Activations, x: Activations | None, update: Tensor, factors: Factors) -> None:
    """Fill `out`, which may be `x`, with `x` plus the update times its factors."""
    values = _weighted(_shaped(update, out), factors)
    if factors.gate is not None:
        values = _shaped(factors.gate, out).sigmoid().mul_(values)
    out.copy_(values if x is None else x + values)


def combine_backward(
    d_out: Tensor, d_update: Tensor, d_gate: Tensor | None, update: Tensor | None, factors: Factors
) -> Tensor:
    """Fill `d_update`, which may be `d_out`, and with a gate `d_gate`.

    Return their sums over all positions, one after the other, in at least fp32.
    """
    gradients = [_weighted(d_out, factors)]
    if factors.gate is not None:
        opening = _shaped(factors.gate, d_out).sigmoid()
        of_gate = torch.ops.aten.sigmoid_backward(gradients[0] * _shaped(update, d_out), opening)
        gradients = [opening.mul_(gradients[0]), of_gate]
        _shaped(d_gate, d_out).copy_(of_gate)
    _shaped(d_update, d_out).copy_(gradients[0])
    sums = [x.sum([*range(x.ndim - 1)], dtype=at_least_fp32(x.dtype)) for x in gradients]
    return sums[0] if len(sums) == 1 else torch.cat(sums)


def _by_head(x: Tensor, like: Activations, heads: int, parts: int = 1) -> Sequence[Tensor]:
    """Views of the parts that lie side by side, each [batch, rows, heads, length, dim]."""
    if parts == 1:
        return [x.view(*like.shape[:3], heads, -1).transpose(2, 3)]
    return x.view(*like.shape[:3], parts, heads, -1).permute(3, 0, 1, 4, 2, 5).unbind()


class Heads(NamedTuple):
    number: int
    scale: float  # on the queries
    logit_rows: int  # for how many rows the logits may exist at once


def gated_attention(
    projected: Float[Tensor, "batch rows length 4*width"],
    bias: Float[Tensor, "batch 1 heads length length"] | None,
    mask: Shaped[Tensor, "batch rows length"] | None,
    heads: Heads,
) -> tuple[Float[Tensor, "position width"], Tensor | None]:
    """From [query | key | value | gate]: the gated result, and what else backward needs."""
    q, k, v, _ = _by_head(projected, projected, heads.number, 4)
    gated = projected.chunk(4, -1)[3].sigmoid()
    attended = attention_core.attend(q * heads.scale, k, v, bias, mask, heads.logit_rows)
    _by_head(gated, projected, heads.number)[0].mul_(attended)
    return gated.flatten(0, -2), None


def gated_attention_backward(
    d_gated: Tensor,
    projected: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    gated: Tensor,
    saved: Tensor | None,
    heads: Heads,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `projected`, as rows, and, in at least fp32, of the bias."""
    d_projected, exact = new_rows(projected), at_least_fp32(projected.dtype)
    d_bias = None if bias is None else bias.new_zeros(bias.shape, dtype=exact)
    q, k, v, gate = _by_head(projected, projected, heads.number, 4)
    d_q, d_k, d_v, d_gate = _by_head(d_projected, projected, heads.number, 4)
    opening, (d_out,) = gate.sigmoid(), _by_head(d_gated, projected, heads.number)
    inputs = q * heads.scale, k, v, d_out * opening
    results = d_gate, d_q, d_k, d_v  # the first takes the ungated result for now
    attention_core.attend_with_gradients(inputs, bias, mask, heads.logit_rows, results, d_bias)
    d_q.mul_(heads.scale)
    d_gate.copy_(torch.ops.aten.sigmoid_backward(d_gate * d_out, opening))
    return d_projected, d_bias
