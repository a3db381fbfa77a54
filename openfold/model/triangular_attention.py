"""Triangular self-attention (Algorithms 13 and 14)."""

from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.execution.declarations import fusable
from openfold.execution.layer import Layer
from openfold.model.attention import SelfAttention
from openfold.model.primitives import LayerNorm, Linear


class TriangleAttention(Layer):
    starting = True

    def __init__(self, c_in: int, c_hidden: int, no_heads: int, inf: float = 1e9) -> None:
        """`inf` is upstream's masking value. Masks here use one that suits the dtype."""
        super().__init__()
        self.layer_norm = LayerNorm(c_in)
        self.linear = Linear(c_in, no_heads, bias=False, init="normal")
        self.mha = SelfAttention(c_in, c_in, c_hidden, no_heads)

    @fusable("triangle attention")
    def forward(
        self,
        x: Float[Tensor, "*batch res res c_z"],
        mask: Shaped[Tensor, "*#batch res res"] | None = None,
    ) -> Float[Tensor, "*batch res res c_z"]:
        if not self.starting:  # The ending node is the starting node on the transpose.
            x, mask = x.transpose(-2, -3), None if mask is None else mask.mT
        x = self.layer_norm(x)
        update = self.mha(x, self.linear(x).movedim(-1, -3), mask)
        return update if self.starting else update.transpose(-2, -3)


class TriangleAttentionStartingNode(TriangleAttention):
    starting = True


class TriangleAttentionEndingNode(TriangleAttention):
    starting = False
