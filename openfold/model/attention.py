"""Multi-head attention, shared by the MSA, triangle and template layers."""

from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.execution.declarations import independent
from openfold.execution.layer import Layer
from openfold.model.primitives import Linear
from openfold.ops.primitives import attention


class AttentionProjections(Layer):
    """The parameters. The global and the template attention use them in their own ways."""

    def __init__(
        self,
        c_q: int,
        c_kv: int,
        c_hidden: int,
        no_heads: int,
        gating: bool = True,
        shared_keys: bool = False,
    ) -> None:
        super().__init__()
        self.no_heads = no_heads
        self.scale = c_hidden**-0.5
        width = c_hidden * no_heads
        key_width = c_hidden if shared_keys else width
        self.linear_q = Linear(c_q, width, bias=False, init="glorot")
        self.linear_k = Linear(c_kv, key_width, bias=False, init="glorot")
        self.linear_v = Linear(c_kv, key_width, bias=False, init="glorot")
        self.linear_o = Linear(width, c_q, init="final")
        if gating:
            self.linear_g = Linear(c_q, width, init="gating")


class SelfAttention(AttentionProjections):
    """Gated attention within each row: the last lines of Algorithms 7, 8, 13 and 14."""

    @independent("rows", attends=True)
    def forward(
        self,
        x: Float[Tensor, "*batch rows length c"],
        bias: Float[Tensor, "*batch heads length length"] | None,
        mask: Shaped[Tensor, "*#batch #rows length"] | None,
    ) -> Float[Tensor, "*batch rows length c"]:
        q = self.split_heads(self.linear_q(x)) * self.scale
        k = self.split_heads(self.linear_k(x))
        v = self.split_heads(self.linear_v(x))
        o = attention(q, k, v, bias, mask, policy=self.policy)
        gate = self.linear_g(x).sigmoid()
        return self.linear_o(gate * o.transpose(-2, -3).flatten(-2))

    def split_heads(
        self, x: Float[Tensor, "*batch length width"]
    ) -> Float[Tensor, "*batch heads length dim"]:
        return x.unflatten(-1, (self.no_heads, -1)).transpose(-2, -3)
