"""The triangular multiplicative update (Algorithms 11 and 12)."""

from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.execution.declarations import fusable
from openfold.execution.layer import Layer
from openfold.model.primitives import LayerNorm, Linear
from openfold.ops.primitives import triangle_product


class TriangleMultiplicativeUpdate(Layer):
    outgoing = True

    def __init__(self, c_z: int, c_hidden: int, fuse_projection_weights: bool = False) -> None:
        """`fuse_projection_weights` changes only how the parameters are stored."""
        super().__init__()
        self.fuse_projection_weights = fuse_projection_weights
        self.linear_g = Linear(c_z, c_z, init="gating")
        self.linear_z = Linear(c_hidden, c_z, init="final")
        self.layer_norm_in = LayerNorm(c_z)
        self.layer_norm_out = LayerNorm(c_hidden)
        if fuse_projection_weights:
            self.linear_ab_p = Linear(c_z, 2 * c_hidden)
            self.linear_ab_g = Linear(c_z, 2 * c_hidden, init="gating")
        else:
            self.linear_a_p = Linear(c_z, c_hidden)
            self.linear_a_g = Linear(c_z, c_hidden, init="gating")
            self.linear_b_p = Linear(c_z, c_hidden)
            self.linear_b_g = Linear(c_z, c_hidden, init="gating")

    @fusable("triangle multiplication")
    def forward(
        self,
        z: Float[Tensor, "*batch res res c_z"],
        mask: Shaped[Tensor, "*#batch res res"] | None = None,
    ) -> Float[Tensor, "*batch res res c_z"]:
        z = self.layer_norm_in(z)
        if self.fuse_projection_weights:
            a, b = (self.linear_ab_g(z).sigmoid() * self.linear_ab_p(z)).chunk(2, -1)
        else:
            a = self.linear_a_g(z).sigmoid() * self.linear_a_p(z)
            b = self.linear_b_g(z).sigmoid() * self.linear_b_p(z)
        if mask is not None:
            keep = mask[..., None].to(a.dtype)
            a, b = a * keep, b * keep
        product = triangle_product(a, b, self.outgoing, policy=self.policy)
        return self.linear_g(z).sigmoid() * self.linear_z(self.layer_norm_out(product))


class TriangleMultiplicationOutgoing(TriangleMultiplicativeUpdate):
    outgoing = True


class TriangleMultiplicationIncoming(TriangleMultiplicativeUpdate):
    outgoing = False
