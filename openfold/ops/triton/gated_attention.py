"""Attention with its scale and gate inside, as `gated_attention` in `ops/portable/steps.py`.

The kernels read the packed projections and write their packed gradient in place, so nothing is
split, transposed or joined.
"""

import torch
from torch import Tensor

from openfold.ops.portable.steps import Heads
from openfold.ops.triton import attention
from openfold.ops.triton.launch import Strided


def gated_attention(
    projected: Tensor, bias: Tensor | None, mask: Tensor | None, heads: Heads
) -> tuple[Tensor, Tensor]:
    forward = torch.ops.openfold.gated_attention if torch.compiler.is_compiling() else _forward
    return forward(projected, bias, mask, heads.number, heads.scale)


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
        d_gated, projected, bias, mask, gated, log_total, heads.number, heads.scale
    )
    return d_projected, attention.summed_over_groups(*partial_sums)


def _problem(projected: Tensor, heads: int) -> attention.Problem:
    batch, rows, length, channels = projected.shape
    return attention.Problem(projected, batch, rows, heads, length, channels // (4 * heads))


def _parts(problem: attention.Problem, packed: Tensor) -> list[Strided]:
    return [problem.by_head(part, 4) for part in packed.contiguous().chunk(4, -1)]


def _forward(
    projected: Tensor, bias: Tensor | None, mask: Tensor | None, heads: int, scale: float
) -> tuple[Tensor, Tensor]:
    problem = _problem(projected, heads)
    q, k, v, gate = _parts(problem, projected)
    gated, log_total = problem.new_rows(), problem.new_per_query()
    inputs = q, k, v, bias, mask
    attention.fill_forward(problem, inputs, gate, scale, problem.by_head(gated), log_total)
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
    problem = _problem(projected, heads)
    q, k, v, gate = _parts(problem, projected)
    d_projected = problem.new_rows(4)
    d_q, d_k, d_v, d_gate = _parts(problem, d_projected)
    d_bias = [] if bias is None else [problem.new_bias_gradient()]
    saved = problem.by_head(d_gated.contiguous()), problem.by_head(gated.contiguous()), log_total
    inputs, results = (q, k, v, bias, mask), (d_q, d_k, d_v, *d_bias)
    attention.fill_backward(problem, inputs, gate, scale, saved, results, d_gate)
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
