"""Triangular self-attention (Algorithms 13 and 14)."""

from jaxtyping import Float
from torch import Tensor

from openfold.model.attention import AttentionProjections
from openfold.model.primitives import LayerNorm, Linear, Sublayer, affine, one_batch_axis
from openfold.ops import sublayers
from openfold.ops.arguments import Residual


class TriangleAttention(Sublayer):
    starting = True

    def __init__(self, c_in: int, c_hidden: int, no_heads: int, inf: float = 1e9) -> None:
        """`inf` is upstream's masking value. Masks here use one that suits the dtype."""
        super().__init__()
        self.layer_norm = LayerNorm(c_in)
        self.linear = Linear(c_in, no_heads, bias=False, init="normal")
        self.mha = AttentionProjections(c_in, c_in, c_hidden, no_heads)

    def forward(
        self,
        x: Float[Tensor, "*batch res res c_z"],
        mask: Float[Tensor, "*batch res res"] | None = None,
        chunk_size: int | None = None,
        *,
        residual: Residual | None = None,
    ) -> Float[Tensor, "*batch res res c_z"]:
        policy = self.policy_with(chunk_size)
        norm = self.layer_norm
        bias = sublayers.project(one_batch_axis(x, 3), affine(norm), affine(self.linear), policy)
        if self.starting:
            return self.mha.attend(x, mask, bias, norm, policy, residual)
        # The same layer on the transpose, which the tiles read in place.
        mask = None if mask is None else mask.mT
        x, bias = x.transpose(-2, -3), bias.transpose(1, 2)
        return self.mha.attend(x, mask, bias, norm, policy, residual).transpose(-2, -3)


class TriangleAttentionStartingNode(TriangleAttention):
    starting = True


class TriangleAttentionEndingNode(TriangleAttention):
    starting = False
