"""The outer product mean (Algorithm 10)."""

from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.execution.declarations import fusable, independent
from openfold.execution.layer import Layer
from openfold.model.primitives import LayerNorm, Linear
from openfold.ops.precision import at_least_fp32, beyond_fp16, without_autocast
from openfold.ops.primitives import outer_product


class OuterProductMean(Layer):
    def __init__(self, c_m: int, c_z: int, c_hidden: int) -> None:
        super().__init__()
        self.layer_norm = LayerNorm(c_m)
        self.linear_1 = Linear(c_m, c_hidden)
        self.linear_2 = Linear(c_m, c_hidden)
        self.linear_out = Linear(c_hidden**2, c_z, init="final")

    @fusable("outer product mean")
    def forward(
        self,
        m: Float[Tensor, "*batch seq res c_m"],
        msa_mask: Shaped[Tensor, "*batch seq res"],
        pair_mask: Shaped[Tensor, "*batch res res"] | None = None,
    ) -> Float[Tensor, "*batch res res c_z"]:
        m, mask = self.layer_norm(m), msa_mask.to(at_least_fp32(m.dtype))
        a, b = self.linear_1(m), self.linear_2(m)
        keep = mask[..., None].to(a.dtype)
        with without_autocast(m.device):
            shared_rows = mask.mT @ mask
        # As in AlphaFold's code, the linear layer comes before the division.
        update = self.project_products(a * keep, b * keep) / (shared_rows[..., None] + 1e-3)
        if pair_mask is not None:
            update = update * pair_mask[..., None]
        return update.to(a.dtype)

    @independent("rows")
    def project_products(
        self, a: Float[Tensor, "*batch seq rows c"], b: Float[Tensor, "*batch seq res c"]
    ) -> Float[Tensor, "*batch rows res c_z"]:
        outer = outer_product(a, b, policy=self.policy)
        with beyond_fp16(outer.device):
            return self.linear_out(outer)
