"""The attention cores behind the primitive's signature. Neither keeps the logits for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from openfold.ops.portable import attention_core
from openfold.ops.precision import at_least_fp32, to_compute, without_autocast
from openfold.ops.tiling import tile_bytes
from openfold.ops.triton import attention as triton_core
from openfold.tracing import unaliased


def refuse_second_derivatives() -> None:
    """Call it in a hand-written backward, which would give wrong ones without a word."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("Second derivatives need globals.backend = 'reference'.")


def _rows_at_once(q: Tensor) -> int:
    batch, _, heads, length, _ = q.shape
    return max(1, tile_bytes(q.device) // max(1, batch * heads * length**2 * q.element_size()))


class _Portable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, mask: Any) -> Tensor:
        ctx.save_for_backward(q, k, v, bias, mask)
        return unaliased(attention_core.attend(q, k, v, bias, mask, _rows_at_once(q)))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        q, k, v, bias, mask = ctx.saved_tensors
        out, d_q, d_k, d_v = (q.new_empty(q.shape) for _ in range(4))
        d_bias = None if bias is None else q.new_zeros(bias.shape, dtype=at_least_fp32(q.dtype))
        with without_autocast(q.device):
            attention_core.attend_with_gradients(
                (q, k, v, d_out), bias, mask, _rows_at_once(q), (out, d_q, d_k, d_v), d_bias
            )
        return d_q, d_k, d_v, d_bias, None


class _Triton(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, mask: Any) -> Tensor:
        out, saved = triton_core.attention_forward(q, k, v, bias, mask)
        ctx.save_for_backward(q, k, v, bias, mask, out, saved)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        return *triton_core.attention_backward(d_out, *ctx.saved_tensors), None


def _attend(
    core: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None
) -> Tensor:
    """The cores take one batch axis, one dtype, and a bias and a mask of full size."""
    *batch, rows, heads, length, _ = shape = q.shape
    q, k, v = (to_compute(x).reshape(-1, *shape[-4:]) for x in (q, k, v))
    if bias is not None:
        bias = bias.to(q.dtype).expand(*batch, heads, length, length)
        bias = bias.reshape(-1, 1, heads, length, length).contiguous()
    if mask is not None:
        mask = (mask != 0).expand(*batch, rows, length).reshape(-1, rows, length)
    with without_autocast(q.device):
        return core.apply(q, k, v, bias, mask).reshape(shape)


def portable(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    return _attend(_Portable, q, k, v, bias, mask)


def triton(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    return _attend(_Triton, q, k, v, bias, mask)


def _expands_to(x: Tensor | None, shape: Sequence[int]) -> bool:
    if x is None:
        return True
    sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    return x.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)


def portable_takes(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None
) -> bool:
    if q.ndim < 4 or not q.shape == k.shape == v.shape:
        return False
    *batch, rows, heads, length, _ = q.shape
    return _expands_to(bias, (*batch, heads, length, length)) and _expands_to(
        mask, (*batch, rows, length)
    )


def triton_takes(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None) -> bool:
    fits = q.shape[-1] <= triton_core.MAX_HEAD_SIZE and q.dtype != torch.float64
    return fits and portable_takes(q, k, v, bias, mask)


def triton_lacks(device: torch.device) -> str | None:
    """What Triton lacks to run on a device at all."""
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run pip install triton"
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        return "it needs a CUDA device"
    return None
