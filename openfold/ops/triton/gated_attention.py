"""Attention with its scale and gate inside, as `gated_attention` in `ops/portable/steps.py`.

The kernels read the packed projections and write their packed gradient in place, so nothing is
split, transposed or joined.
"""

import torch
from torch import Tensor

from openfold.ops.portable.steps import Heads, by_head
from openfold.ops.triton import attention


def gated_attention(
    projected: Tensor, bias: Tensor | None, mask: Tensor | None, heads: Heads
) -> tuple[Tensor, Tensor]:
    forward = torch.ops.openfold.gated_attention if torch.compiler.is_compiling() else _forward
    return forward(projected, bias, mask, heads.count, heads.scale)


def gated_attention_backward(
    d_gated: Tensor,
    projected: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    gated: Tensor,
    log_total: Tensor,
    heads: Heads,
) -> tuple[Tensor, Tensor | None]:
    compiling = torch.compiler.is_compiling()
    backward = torch.ops.openfold.gated_attention_backward if compiling else _backward
    d_projected, *partial_sums = backward(
        d_gated, projected, bias, mask, gated, log_total, heads.count, heads.scale
    )
    return d_projected, attention.summed_over_groups(*partial_sums)


def _forward(
    projected: Tensor, bias: Tensor | None, mask: Tensor | None, heads: int, scale: float
) -> tuple[Tensor, Tensor]:
    q, k, v, gate = by_head(projected, heads, 4)
    gated = projected.new_empty(*projected.shape[:-1], projected.shape[-1] // 4)
    log_total = q.new_empty(q.shape[:-1], dtype=torch.float32)
    attention.fill_forward((q, k, v, bias, mask), gate, scale, *by_head(gated, heads), log_total)
    return gated, log_total


def _backward(
    d_gated: Tensor,
    projected: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    gated: Tensor,
    log_total: Tensor,
    heads: int,
    scale: float,
) -> list[Tensor]:
    q, k, v, gate = by_head(projected, heads, 4)
    d_projected = projected.new_empty(projected.shape)
    d_q, d_k, d_v, d_gate = by_head(d_projected, heads, 4)
    d_bias = [] if bias is None else [attention.new_bias_gradient(q)]
    saved = *by_head(d_gated, heads), *by_head(gated, heads), log_total
    results = d_q, d_k, d_v, *d_bias
    attention.fill_backward((q, k, v, bias, mask), gate, scale, saved, results, d_gate)
    return [d_projected, *d_bias]


# Operators, so that `torch.compile` traces through them. They launch nothing on fake tensors.
_INPUTS, _OPTIONS = "Tensor projected, Tensor? bias, Tensor? mask", "int heads, float scale"
for _name, _function, _schema in (
    ("gated_attention", _forward, f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)"),
    (
        "gated_attention_backward",
        _backward,
        f"(Tensor d_gated, {_INPUTS}, Tensor gated, Tensor log_total, {_OPTIONS}) -> Tensor[]",
    ),
):
    torch.library.define(f"openfold::{_name}", _schema)
    torch.library.impl(f"openfold::{_name}", ("cpu", "cuda"), _function)
    torch.library.register_fake(f"openfold::{_name}", _function)
