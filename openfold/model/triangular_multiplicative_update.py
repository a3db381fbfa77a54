"""The triangular multiplicative update (Algorithms 11 and 12)."""

from jaxtyping import Float
from torch import Tensor

from openfold.model.primitives import LayerNorm, Linear, Sublayer, affine, one_batch_axis
from openfold.ops import sublayers
from openfold.ops.arguments import Residual, TriangleWeights


class TriangleMultiplicativeUpdate(Sublayer):
    outgoing = True

    def __init__(self, c_z: int, c_hidden: int, fuse_projection_weights: bool = False) -> None:
        """`fuse_projection_weights` changes only how the parameters are stored."""
        super().__init__()
        self.linear_g = Linear(c_z, c_z, init="gating")
        self.linear_z = Linear(c_hidden, c_z, init="final")
        self.layer_norm_in = LayerNorm(c_z)
        self.layer_norm_out = LayerNorm(c_hidden)
        edges = ["ab"] if fuse_projection_weights else ["a", "b"]
        width = 2 * c_hidden // len(edges)
        for edge in edges:
            self.add_module(f"linear_{edge}_p", Linear(c_z, width))
            self.add_module(f"linear_{edge}_g", Linear(c_z, width, init="gating"))
        self.edge_layers = [f"linear_{edge}_{part}" for part in "pg" for edge in edges]

    def forward(
        self,
        z: Float[Tensor, "*batch res res c_z"],
        mask: Float[Tensor, "*batch res res"] | None = None,
        *,
        residual: Residual | None = None,
    ) -> Float[Tensor, "*batch res res c_z"]:
        weights = TriangleWeights(
            affine(self.layer_norm_in),
            affine(*[getattr(self, name) for name in self.edge_layers]),
            affine(self.layer_norm_out),
            affine(self.linear_g),
            affine(self.linear_z),
        )
        if mask is not None:
            mask = one_batch_axis(mask.expand(z.shape[:-1]), 2)
        return sublayers.triangle_product(
            one_batch_axis(z, 3), mask, weights, self.outgoing, self.policy, residual
        ).view(z.shape)


class TriangleMultiplicationOutgoing(TriangleMultiplicativeUpdate):
    outgoing = True


class TriangleMultiplicationIncoming(TriangleMultiplicativeUpdate):
    outgoing = False
