"""Flash attention with a pair bias and a key mask: a forward and a backward function, no autograd.

Both are registered as torch operators. `torch.compile` therefore traces through them without a
graph break, and the memory plan runs them on fake tensors where Triton is not installed.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from openfold.errors import InputError
from openfold.ops.triton.launch import launch

Heads = Float[Tensor, "batch rows heads length dim"]
Bias = Float[Tensor, "batch 1 heads length length"]
Mask = Bool[Tensor, "batch rows length"]
PerQuery = Float[Tensor, "batch rows heads length"]
Inputs = tuple[Heads, Heads, Heads, Bias | None, Mask | None]

MAX_HEAD_SIZE = 128
SMALLEST_DOT = 16  # the shortest inner axis of tl.dot; narrower heads are padded with zeros
# The bias gradient of a short chain has too few blocks to fill a GPU, so its rows are split into
# groups. The number depends on the shape alone, and so does the order of the sum.
PROGRAMS_TO_FILL_A_GPU = 1024
MIN_ROWS_PER_GROUP = 4


def attention_forward(
    q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None
) -> tuple[Heads, PerQuery]:
    """softmax(q k^T + bias) v over the keys that `mask` keeps, and what the backward pass needs.

    `q` is already scaled. A row without any key gives zeros. Results are laid out with the heads
    next to the channels, so that merging the two is a view.
    """
    _check(q, k, v, bias, mask)
    return torch.ops.openfold.attention_forward(q, k, v, bias, mask)


def attention_backward(
    d_out: Heads,
    q: Heads,
    k: Heads,
    v: Heads,
    bias: Bias | None,
    mask: Mask | None,
    out: Heads,
    saved: PerQuery,
) -> tuple[Heads, Heads, Heads, Bias | None]:
    """The gradients of q, k, v and the bias. The last is fp32, summed over the rows."""
    d_q, d_k, d_v, *partial_sums = torch.ops.openfold.attention_backward(
        d_out.to(q.dtype), q, k, v, bias, mask, out, saved
    )
    return d_q, d_k, d_v, summed_over_groups(*partial_sums)


def summed_over_groups(d_bias: Tensor | None = None) -> Bias | None:
    return d_bias.sum(1, keepdim=True) if d_bias is not None and d_bias.shape[1] > 1 else d_bias


def _check(q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None) -> None:
    """A kernel would read out of bounds where a torch function raises."""
    batch, rows, heads, length, dim = q.shape
    if dim > MAX_HEAD_SIZE:
        raise InputError(
            f"The triton back end takes heads of up to {MAX_HEAD_SIZE} channels, not {dim}. "
            "Use the portable back end."
        )
    expected = {
        "k": (k, q.shape),
        "v": (v, q.shape),
        "bias": (bias, (batch, 1, heads, length, length)),
        "mask": (mask, (batch, rows, length)),
    }
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(shape)}")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v differ in dtype: {q.dtype}, {k.dtype}, {v.dtype}")


def _block_size(q: Heads) -> int:
    """Positions per block, such that a block of logits and its operands stay in registers."""
    aligned = q.shape[3] % 16 == 0  # or each element of the bias needs an address of its own
    return 64 if q.element_size() == 2 and q.shape[-1] <= 32 and aligned else 32


def _blocks(q: Heads) -> int:
    return math.ceil(q.shape[3] / _block_size(q))


def _empty_heads(q: Heads) -> Heads:
    batch, rows, heads, length, dim = q.shape
    return q.new_empty(batch, rows, length, heads, dim).transpose(2, 3)


def _forward_results(q: Heads, *_: Tensor | None) -> tuple[Heads, PerQuery]:
    return _empty_heads(q), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _backward_results(
    d_out: Heads, q: Heads, k: Heads, v: Heads, bias: Bias | None, *_: Tensor | None
) -> list[Tensor]:
    gradients = [_empty_heads(q) for _ in range(3)]
    return gradients if bias is None else [*gradients, new_bias_gradient(q)]


def new_bias_gradient(q: Heads) -> Float[Tensor, "batch groups heads length length"]:
    batch, rows, heads, length, _dim = q.shape
    wanted = PROGRAMS_TO_FILL_A_GPU // max(1, batch * heads * _blocks(q) ** 2)
    groups = max(1, min(wanted, rows // MIN_ROWS_PER_GROUP))
    return q.new_empty(batch, groups, heads, length, length, dtype=torch.float32)


def _dense_channels(tensor: Heads) -> Heads:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _operands(
    q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None
) -> list[Tensor | None]:
    """Views in which every tensor starts with the axes [batch, rows, heads, length]."""
    return [
        *map(_dense_channels, (q, k, v)),
        None if bias is None else bias.expand(*q.shape[:-1], -1),
        None if mask is None else mask.unsqueeze(2).expand(q.shape[:-1]),
    ]


def _launch(
    name: str, q: Heads, programs: int, tensors: list[Tensor | None], *scalars: float, dots: int
) -> None:
    _, rows, heads, length, dim = q.shape
    allow_tf32 = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    launch(
        f"kernels.{name}",
        programs,
        tensors,
        *(*scalars, rows, heads, length),
        flops=dots * 2 * q.numel() * length,
        DIM=dim,
        WIDTH=max(SMALLEST_DOT, 1 << (dim - 1).bit_length()),
        BLOCK=_block_size(q),
        PRECISION="tf32" if allow_tf32 else "ieee",
        num_warps=8 if name == "bias_gradient" else 4,  # it holds two more blocks of logits
        num_stages=2,
    )


def fill_forward(
    inputs: Inputs, gate: Heads | None, scale: float, out: Heads, log_total: PerQuery
) -> None:
    q = inputs[0]
    programs = math.prod(q.shape[:3]) * _blocks(q)
    _launch("forward", q, programs, [*_operands(*inputs), gate, out, log_total], scale, dots=2)


def fill_backward(
    inputs: Inputs,
    gate: Heads | None,
    scale: float,
    saved: Sequence[Tensor],
    results: Sequence[Tensor],
    d_gate: Heads | None,
) -> None:
    """From (d_out, out, log_total), fill (d_q, d_k, d_v) and any partial sums of the bias."""
    q, operands, (d_q, d_k, d_v, *partial_sums) = inputs[0], _operands(*inputs), results
    d_out, out, log_total = _dense_channels(saved[0]), _dense_channels(saved[1]), saved[2]
    baseline, d_ungated = torch.empty_like(log_total), None if gate is None else _empty_heads(q)
    programs = math.prod(q.shape[:3]) * _blocks(q)
    tensors = [*operands, d_out, log_total, baseline, out, d_q, gate, d_gate, d_ungated]
    _launch("query_gradient", q, programs, tensors, scale, dots=3)
    shared = [*operands, d_out if d_ungated is None else d_ungated, log_total, baseline]
    _launch("key_value_gradient", q, programs, [*shared, d_k, d_v], scale, dots=4)
    for d_bias in partial_sums:
        programs = math.prod(d_bias.shape[:3]) * _blocks(q) ** 2
        _launch("bias_gradient", q, programs, [*shared, d_bias], scale, d_bias.shape[1], dots=2)


def _forward(
    q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None
) -> tuple[Heads, PerQuery]:
    out, log_total = _forward_results(q)
    fill_forward((q, k, v, bias, mask), None, 1.0, out, log_total)
    return out, log_total


def _backward(
    d_out: Heads,
    q: Heads,
    k: Heads,
    v: Heads,
    bias: Bias | None,
    mask: Mask | None,
    out: Heads,
    log_total: PerQuery,
) -> list[Tensor]:
    results = _backward_results(d_out, q, k, v, bias)
    fill_backward((q, k, v, bias, mask), None, 1.0, (d_out, out, log_total), results, None)
    return results


# What each operator launches, for whoever counts kernels on fake tensors.
IMPLEMENTATIONS: dict[str, Any] = {"attention_forward": _forward, "attention_backward": _backward}

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask"
torch.library.define("openfold::attention_forward", f"({_INPUTS}) -> (Tensor, Tensor)")
torch.library.impl("openfold::attention_forward", ("cpu", "cuda"), _forward)
torch.library.register_fake("openfold::attention_forward", _forward_results)
torch.library.define(
    "openfold::attention_backward",
    f"(Tensor d_out, {_INPUTS}, Tensor out, Tensor log_total) -> Tensor[]",
)
torch.library.impl("openfold::attention_backward", ("cpu", "cuda"), _backward)
torch.library.register_fake("openfold::attention_backward", _backward_results)
