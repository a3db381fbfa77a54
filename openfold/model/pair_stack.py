"""The updates of a pair representation: lines 6 to 10 of Algorithm 6, and Algorithm 16."""

from jaxtyping import Float
from torch import Tensor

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
from openfold.ops.checkpointing import recomputed

Pair = Float[Tensor, "batch res res c_z"]
PairMask = Float[Tensor, "batch res res"]


class PairBlock(ResidualBlock):
    """Without gradients, it updates `z` in place."""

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

    def _update(self, z: Pair, mask: PairMask) -> Pair:
        products = [self.tri_mul_out, self.tri_mul_in]
        # The ending node works on the transpose, so its dropout is shared by the columns.
        attentions = [self.tri_att_start, self.tri_att_end]
        for layer in [*products, *attentions] if self.tri_mul_first else [*attentions, *products]:
            z = layer(z, mask, residual=self.residual(z, self.dropout))
        return self.pair_transition(z, residual=self.residual(z))

    def forward(self, z: Pair, mask: PairMask, recompute: bool = False) -> tuple[Pair]:
        return (recomputed(self._update, z, mask, enabled=recompute),)
