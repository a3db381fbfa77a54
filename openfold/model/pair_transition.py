"""The transition layer (Algorithm 15). The MSA's transition (Algorithm 9) is the same layer."""

from jaxtyping import Float
from torch import Tensor

from openfold.model.primitives import LayerNorm, Linear, Sublayer, affine, one_batch_axis
from openfold.ops import sublayers
from openfold.ops.arguments import Residual, TransitionWeights


class PairTransition(Sublayer):
    def __init__(self, c_z: int, n: int) -> None:
        super().__init__()
        self.layer_norm = LayerNorm(c_z)
        self.linear_1 = Linear(c_z, n * c_z, init="relu")
        self.linear_2 = Linear(n * c_z, c_z, init="final")

    def forward(
        self,
        z: Float[Tensor, "*batch rows res channel"],
        mask: Float[Tensor, "*batch rows res"] | None = None,
        chunk_size: int | None = None,
        *,
        residual: Residual | None = None,
    ) -> Float[Tensor, "*batch rows res channel"]:
        weights = TransitionWeights(
            affine(self.layer_norm), affine(self.linear_1), affine(self.linear_2)
        )
        policy = self.policy_with(chunk_size)
        result = sublayers.transition(one_batch_axis(z, 3), weights, policy, residual).view(z.shape)
        return result if mask is None else result * mask[..., None].to(result.dtype)
