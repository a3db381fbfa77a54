"""The outer product mean (Algorithm 10)."""

from jaxtyping import Float
from torch import Tensor

from openfold.model.primitives import LayerNorm, Linear, Sublayer, affine
from openfold.ops import sublayers
from openfold.ops.arguments import Residual


class OuterProductMean(Sublayer):
    def __init__(self, c_m: int, c_z: int, c_hidden: int) -> None:
        super().__init__()
        self.layer_norm = LayerNorm(c_m)
        self.linear_1 = Linear(c_m, c_hidden)
        self.linear_2 = Linear(c_m, c_hidden)
        self.linear_out = Linear(c_hidden**2, c_z, init="final")

    def forward(
        self,
        m: Float[Tensor, "batch seq res c_m"],
        msa_mask: Float[Tensor, "batch seq res"],
        pair_mask: Float[Tensor, "batch res res"] | None = None,
        z: Float[Tensor, "batch res res c_z"] | None = None,
        *,
        residual: Residual | None = None,
    ) -> Float[Tensor, "batch res res c_z"]:
        """Return the update, or `z` plus the update."""
        sides = affine(self.linear_1, self.linear_2)
        left_right = sublayers.project(m, affine(self.layer_norm), sides, self.policy)
        overwrite = residual is not None and residual.overwrite
        return sublayers.outer_product_mean(
            left_right, msa_mask, pair_mask, affine(self.linear_out), self.policy, z, overwrite
        )
