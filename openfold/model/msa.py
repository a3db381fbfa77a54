"""Attention over the MSA: along rows, along columns, and global (Algorithms 7, 8 and 19)."""

from jaxtyping import Float, Shaped
from torch import Tensor, nn

from openfold.execution.declarations import fusable, independent
from openfold.execution.layer import Layer
from openfold.model.attention import AttentionProjections, SelfAttention
from openfold.model.primitives import LayerNorm, Linear
from openfold.ops.precision import mask_to_bias

Msa = Float[Tensor, "*batch seq res c_m"]
MsaMask = Shaped[Tensor, "*batch seq res"]


class MSARowAttentionWithPairBias(Layer):
    """Algorithm 7."""

    def __init__(self, c_m: int, c_z: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.layer_norm_m = LayerNorm(c_m)
        self.layer_norm_z = LayerNorm(c_z)
        self.linear_z = Linear(c_z, no_heads, bias=False, init="normal")
        self.mha = SelfAttention(c_m, c_m, c_hidden, no_heads)

    @fusable("row attention")
    def forward(self, m: Msa, z: Float[Tensor, "*batch res res c_z"], mask: MsaMask) -> Msa:
        bias = self.linear_z(self.layer_norm_z(z)).movedim(-1, -3)
        return self.mha(self.layer_norm_m(m), bias, mask)


class _ColumnParts(nn.Module):
    """Released weights keep the column attention's parameters one level down."""

    def __init__(self, c_m: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.layer_norm_m = LayerNorm(c_m)
        self.mha = SelfAttention(c_m, c_m, c_hidden, no_heads)


class MSAColumnAttention(Layer):
    """Algorithm 8."""

    def __init__(self, c_m: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self._msa_att = _ColumnParts(c_m, c_hidden, no_heads)

    @fusable("column attention")
    def forward(self, m: Msa, mask: MsaMask) -> Msa:
        columns = self._msa_att.layer_norm_m(m.transpose(-2, -3))
        return self._msa_att.mha(columns, None, mask.mT).transpose(-2, -3)


class GlobalAttention(AttentionProjections):
    """Each row has one query, its mean, and the heads share the keys and values."""

    def forward(
        self, x: Float[Tensor, "*batch rows length c"], mask: Shaped[Tensor, "*batch rows length"]
    ) -> Float[Tensor, "*batch rows length c"]:
        # Dividing before the sum keeps thousands of sequences inside fp16's range.
        share = mask / mask.sum(-1, keepdim=True).clamp(min=1)
        mean = (share[..., None, :].to(x.dtype) @ x).squeeze(-2)
        q = self.linear_q(mean).unflatten(-1, (self.no_heads, -1)) * self.scale
        logits = q @ self.linear_k(x).mT + mask_to_bias(mask, q.dtype)[..., None, :]
        o = (logits.softmax(-1) @ self.linear_v(x)).flatten(-2)
        return self.linear_o(self.linear_g(x).sigmoid() * o[..., None, :])


class MSAColumnGlobalAttention(Layer):
    """Algorithm 19."""

    def __init__(self, c_in: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.layer_norm_m = LayerNorm(c_in)
        self.global_attention = GlobalAttention(c_in, c_in, c_hidden, no_heads, shared_keys=True)

    @independent("res")
    def forward(self, m: Msa, mask: MsaMask) -> Msa:
        columns = self.layer_norm_m(m.transpose(-2, -3))
        return self.global_attention(columns, mask.mT).transpose(-2, -3)
