"""Flash attention with a pair bias and a key mask: a forward and a backward function, no autograd.

Both are registered as torch operators. `torch.compile` therefore traces through them without a
graph break, and the memory plan runs them on fake tensors where Triton is not installed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from openfold.errors import InputError
from openfold.ops.triton.launch import Operand, Strided, launch

Heads = Float[Tensor, "batch rows heads length dim"]
Bias = Float[Tensor, "batch 1 heads length length"]
Mask = Bool[Tensor, "batch rows length"]
PerQuery = Float[Tensor, "batch rows heads length"]
Inputs = tuple[Operand, Operand, Operand, Bias | None, Mask | None]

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


class Problem(NamedTuple):
    """The sizes that every kernel of one attention works on."""

    like: Tensor  # has the dtype and the device
    batch: int
    rows: int
    heads: int
    length: int
    dim: int

    @classmethod
    def of(cls, q: Heads) -> "Problem":
        return cls(q, *q.shape)

    @property
    def block_size(self) -> int:
        """Positions per block, such that a block of logits and its operands stay in registers."""
        aligned = self.length % 16 == 0  # or each element of the bias needs an address of its own
        return 64 if self.like.element_size() == 2 and self.dim <= 32 and aligned else 32

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block_size)

    @property
    def programs(self) -> int:
        return self.batch * self.rows * self.heads * self.blocks

    def by_head(self, x: Tensor, parts: int = 1) -> Strided:
        """Of a contiguous tensor, or of one of the `parts` that lie side by side in it."""
        step = parts * self.heads * self.dim
        return Strided(x, (self.rows * self.length * step, self.length * step, self.dim, step, 1))

    def new_rows(self, parts: int = 1) -> Tensor:
        return self.like.new_empty(
            self.batch * self.rows * self.length, parts * self.heads * self.dim
        )

    def new_per_query(self) -> PerQuery:
        return self.like.new_empty(self[1:5], dtype=torch.float32)

    def new_bias_gradient(self) -> Float[Tensor, "batch groups heads length length"]:
        wanted = PROGRAMS_TO_FILL_A_GPU // max(1, self.batch * self.heads * self.blocks**2)
        groups = max(1, min(wanted, self.rows // MIN_ROWS_PER_GROUP))
        shape = self.batch, groups, self.heads, self.length, self.length
        return self.like.new_empty(shape, dtype=torch.float32)

    def launch(
        self, name: str, programs: int, tensors: list[Operand], *scalars: float, dots: int
    ) -> None:
        in_fp32 = self.like.dtype == torch.float32
        allow_tf32 = in_fp32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        launch(
            f"kernels.{name}",
            programs,
            tensors,
            *(*scalars, self.rows, self.heads, self.length),
            flops=dots * 2 * math.prod(self[1:]) * self.length,
            DIM=self.dim,
            WIDTH=max(SMALLEST_DOT, 1 << (self.dim - 1).bit_length()),
            BLOCK=self.block_size,
            PRECISION="tf32" if allow_tf32 else "ieee",
            num_warps=8 if name == "bias_gradient" else 4,  # it holds two more blocks of logits
            num_stages=2,
        )


def _empty_heads(q: Heads) -> Heads:
    batch, rows, heads, length, dim = q.shape
    return q.new_empty(batch, rows, length, heads, dim).transpose(2, 3)


def _forward_results(q: Heads, *_: Tensor | None) -> tuple[Heads, PerQuery]:
    return _empty_heads(q), Problem.of(q).new_per_query()


def _backward_results(
    d_out: Heads, q: Heads, k: Heads, v: Heads, bias: Bias | None, *_: Tensor | None
) -> list[Tensor]:
    gradients = [_empty_heads(q) for _ in range(3)]
    return gradients if bias is None else [*gradients, Problem.of(q).new_bias_gradient()]


def _dense_channels(*tensors: Heads) -> list[Heads]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _operands(inputs: Inputs) -> list[Operand]:
    """Such that every tensor starts with the axes [batch, rows, heads, length]."""
    q, k, v, bias, mask = inputs
    return [
        *(q, k, v),
        None if bias is None else Strided(bias, (bias.stride(0), 0, *bias.stride()[2:])),
        None if mask is None else Strided(mask, (*mask.stride()[:2], 0, mask.stride(2))),
    ]


def fill_forward(
    problem: Problem, inputs: Inputs, gate: Operand, scale: float, out: Operand, log_total: PerQuery
) -> None:
    tensors = [*_operands(inputs), gate, out, log_total]
    problem.launch("forward", problem.programs, tensors, scale, dots=2)


def fill_backward(
    problem: Problem,
    inputs: Inputs,
    gate: Operand,
    scale: float,
    saved: Sequence[Operand],
    results: Sequence[Any],
    d_gate: Operand,
) -> None:
    """From (d_out, out, log_total), fill (d_q, d_k, d_v) and any partial sums of the bias."""
    operands, (d_q, d_k, d_v, *partial_sums) = _operands(inputs), results
    (d_out, out, log_total), baseline = saved, problem.new_per_query()
    d_ungated = None if gate is None else problem.by_head(problem.new_rows())
    tensors = [*operands, d_out, log_total, baseline, out, d_q, gate, d_gate, d_ungated]
    problem.launch("query_gradient", problem.programs, tensors, scale, dots=3)
    shared = [*operands, d_out if d_ungated is None else d_ungated, log_total, baseline]
    problem.launch("key_value_gradient", problem.programs, [*shared, d_k, d_v], scale, dots=4)
    for d_bias in partial_sums:
        programs = math.prod(d_bias.shape[:3]) * problem.blocks**2
        problem.launch("bias_gradient", programs, [*shared, d_bias], scale, d_bias.shape[1], dots=2)


def _forward(
    q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None
) -> tuple[Heads, PerQuery]:
    out, log_total = _forward_results(q)
    q, k, v = _dense_channels(q, k, v)
    fill_forward(Problem.of(q), (q, k, v, bias, mask), None, 1.0, out, log_total)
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
    q, k, v, d_out, out = _dense_channels(q, k, v, d_out, out)
    saved = d_out, out, log_total
    fill_backward(Problem.of(q), (q, k, v, bias, mask), None, 1.0, saved, results, None)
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
