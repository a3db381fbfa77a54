"""The updates of a pair representation: lines 6 to 10 of Algorithm 6, and Algorithm 16."""

from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.execution.declarations import fusable
from openfold.model.pair_transition import PairTransition
from openfold.model.primitives import ResidualBlock
from openfold.model.triangular_attention import (
    TriangleAttentionEndingNode,
    TriangleAttentionStartingNode,
)
from openfold.model.triangular_multiplicative_update import (
    TriangleMultiplicationIncoming,
    TriangleMultiplicationOutgoing,
)

Pair = Float[Tensor, "*batch res res c_z"]
PairMask = Shaped[Tensor, "*batch res res"]


class PairBlock(ResidualBlock):
    def __init__(
        self,
        c_z: int,
        c_hidden_mul: int,
        c_hidden_att: int,
        no_heads: int,
        transition_n: int,
        dropout: float,
        fuse_projection_weights: bool = False,
        tri_mul_first: bool = True,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.tri_mul_first = tri_mul_first
        self.tri_mul_out = TriangleMultiplicationOutgoing(
            c_z, c_hidden_mul, fuse_projection_weights
        )
        self.tri_mul_in = TriangleMultiplicationIncoming(c_z, c_hidden_mul, fuse_projection_weights)
        self.tri_att_start = TriangleAttentionStartingNode(c_z, c_hidden_att, no_heads)
        self.tri_att_end = TriangleAttentionEndingNode(c_z, c_hidden_att, no_heads)
        self.pair_transition = PairTransition(c_z, transition_n)

    @fusable("pair block")
    def forward(self, z: Pair, mask: PairMask) -> tuple[Pair]:
        """It returns a tuple, as every block of a stack does."""
        if self.tri_mul_first:
            z = self.multiply(z, mask)
        z = z + self.dropout_rowwise(self.tri_att_start(z, mask), self.dropout)
        z = z + self.dropout_columnwise(self.tri_att_end(z, mask), self.dropout)
        if not self.tri_mul_first:
            z = self.multiply(z, mask)
        return (z + self.pair_transition(z),)

    def multiply(self, z: Pair, mask: PairMask) -> Pair:
        z = z + self.dropout_rowwise(self.tri_mul_out(z, mask), self.dropout)
        return z + self.dropout_rowwise(self.tri_mul_in(z, mask), self.dropout)
