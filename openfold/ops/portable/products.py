"""The triangle and outer products as one batched matmul in the compute dtype."""

import torch
from torch import Tensor

from openfold.ops.matmul import matmul
from openfold.ops.precision import edge_scale, is_mixed_fp16, to_compute, without_autocast


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In fp16 it multiplies scaled factors, so that the sum stays in range, and answers in fp32."""
    left, right, narrow = to_compute(left), to_compute(right), is_mixed_fp16(left.device)
    left, right = (x.reshape(-1, *x.shape[-2:]) for x in (left, right))
    with without_autocast(left.device):
        if not narrow:
            return matmul(left, right)
        scale = edge_scale(left.shape[-1], torch.float16)
        return matmul(left * scale, right * scale).float() / scale**2


def triangle_product(a: Tensor, b: Tensor, outgoing: bool) -> Tensor:
    a, b = (x.movedim(-1, -3).contiguous() for x in (a, b))
    return (_product(a, b.mT) if outgoing else _product(a.mT, b)).view(a.shape).movedim(-3, -1)


def takes_edges(a: Tensor, b: Tensor, outgoing: bool) -> bool:
    return a.shape == b.shape and a.shape[-2] == a.shape[-3]


def outer_product(a: Tensor, b: Tensor) -> Tensor:
    outer = _product(a.flatten(-2).mT, b.flatten(-2))
    return outer.view(*a.shape[:-3], *a.shape[-2:], *b.shape[-2:]).transpose(-2, -3).flatten(-2)


def takes_sides(a: Tensor, b: Tensor) -> bool:
    return a.shape[:-2] == b.shape[:-2]
