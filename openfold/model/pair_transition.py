"""The transition layer (Algorithm 15). The MSA's transition (Algorithm 9) is the same layer."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from openfold.execution.declarations import fusable, independent
from openfold.execution.layer import Layer
from openfold.model.primitives import LayerNorm, Linear


class PairTransition(Layer):
    def __init__(self, c_z: int, n: int) -> None:
        super().__init__()
        self.layer_norm = LayerNorm(c_z)
        self.linear_1 = Linear(c_z, n * c_z, init="relu")
        self.linear_2 = Linear(n * c_z, c_z, init="final")

    @fusable("transition")
    @independent("rows")
    def forward(self, z: Float[Tensor, "*batch rows res c"]) -> Float[Tensor, "*batch rows res c"]:
        return self.linear_2(F.relu(self.linear_1(self.layer_norm(z))))
