"""Arithmetic on coordinates that neither autocast nor TF32 can round.

Both act on matmuls only, so the 3 x 3 products here are written as multiply and sum.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from openfold.tracing import constant_when_compiled


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for small matrices."""
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def multiply_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    """`matrix @ vector` for small matrices."""
    return (matrix * vector.unsqueeze(-2)).sum(-1)


@constant_when_compiled
def _matmuls_round(on_cuda: bool) -> bool:
    backend = torch.backends.cuda if on_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for large fp32 matrices, whatever the matmul precision settings are."""
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        # The settings are global, so work round them rather than change them for other threads.
        if _matmuls_round(a.is_cuda):
            return (a.double() @ b.double()).to(a.dtype)
        return a @ b


def norm(vectors: Tensor, eps: float, keepdim: bool = False) -> Tensor:
    """Length over the last axis; `eps`, under the root, keeps the gradient finite at zero."""
    return ((vectors * vectors).sum(-1, keepdim=keepdim) + eps).sqrt()


def normalize(vectors: Tensor, eps: float) -> Tensor:
    return vectors / norm(vectors, eps, keepdim=True)


def separations(
    a: Float[Tensor, "*batch i 3"], b: Float[Tensor, "*batch j 3"]
) -> Float[Tensor, "*batch 3 i j"]:
    """a_i - b_j in fp32, with x, y and z as whole planes, which is the layout that vectorises."""
    return a.float().mT.contiguous().unsqueeze(-1) - b.float().mT.contiguous().unsqueeze(-2)


def squared_distances(
    a: Float[Tensor, "*batch i 3"], b: Float[Tensor, "*batch j 3"]
) -> Float[Tensor, "*batch i j"]:
    """In fp32 whatever the inputs are: fp16 overflows from 256 Å."""
    difference = separations(a, b)
    return (difference * difference).sum(-3)


def distances(
    a: Float[Tensor, "*batch i 3"], b: Float[Tensor, "*batch j 3"], eps: float = 1e-10
) -> Float[Tensor, "*batch i j"]:
    return (squared_distances(a, b) + eps).sqrt()


def pair_mask(mask: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch n n"]:
    return mask.unsqueeze(-1) * mask.unsqueeze(-2)


def masked_mean(
    mask: Tensor, value: Tensor, dim: int | tuple[int, ...], eps: float = 1e-10
) -> Tensor:
    """Mean of `value` where `mask`, which broadcasts to it, is 1; zero if that is nowhere."""
    mask = mask.float().expand(value.shape)
    return (mask * value).sum(dim) / (mask.sum(dim) + eps)
