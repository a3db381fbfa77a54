"""Attention over the MSA: along rows, along columns, and global (Algorithms 7, 8 and 19)."""

from functools import partial

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from openfold.model.attention import AttentionProjections
from openfold.model.primitives import LayerNorm, Linear, Sublayer, affine
from openfold.ops import sublayers
from openfold.ops.arguments import Residual
from openfold.ops.precision import mask_to_bias
from openfold.ops.tiling import map_rows

Msa = Float[Tensor, "batch seq res c_m"]
MsaMask = Float[Tensor, "batch seq res"]


class MSARowAttentionWithPairBias(Sublayer):
    def __init__(self, c_m: int, c_z: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.layer_norm_m = LayerNorm(c_m)
        self.layer_norm_z = LayerNorm(c_z)
        self.linear_z = Linear(c_z, no_heads, bias=False, init="normal")
        self.mha = AttentionProjections(c_m, c_m, c_hidden, no_heads)

    def forward(
        self,
        m: Msa,
        z: Float[Tensor, "batch res res c_z"],
        mask: MsaMask,
        *,
        residual: Residual | None = None,
    ) -> Msa:
        bias = sublayers.project(z, affine(self.layer_norm_z), affine(self.linear_z), self.policy)
        return self.mha.attend(m, mask, bias, self.layer_norm_m, self.policy, residual)


class _ColumnParameters(nn.Module):
    """Released weights keep the column attention's parameters one level down."""

    def __init__(self, c_m: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.layer_norm_m = LayerNorm(c_m)
        self.mha = AttentionProjections(c_m, c_m, c_hidden, no_heads)


class MSAColumnAttention(Sublayer):
    def __init__(self, c_m: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self._msa_att = _ColumnParameters(c_m, c_hidden, no_heads)

    def forward(self, m: Msa, mask: MsaMask, *, residual: Residual | None = None) -> Msa:
        norm, mha = self._msa_att.layer_norm_m, self._msa_att.mha
        columns = m.transpose(1, 2)
        return mha.attend(columns, mask.mT, None, norm, self.policy, residual).transpose(1, 2)


class MSAColumnGlobalAttention(Sublayer):
    def __init__(self, c_in: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.layer_norm_m = LayerNorm(c_in)
        self.global_attention = AttentionProjections(
            c_in, c_in, c_hidden, no_heads, shared_keys=True
        )

    def _attend(self, residual: bool, columns: Tensor, mask: Tensor) -> Tensor:
        mha = self.global_attention
        x = self.layer_norm_m(columns)
        # Dividing before the sum keeps thousands of rows inside fp16's range.
        share = mask / mask.sum(-1, keepdim=True).clamp(min=1)
        mean = share[..., None, :].to(x.dtype) @ x
        q = (mha.linear_q(mean) * mha.scale).view(*x.shape[:2], mha.no_heads, -1)
        k, v = F.linear(x, *affine(mha.linear_k, mha.linear_v)).chunk(2, -1)
        logits = q @ k.mT + mask_to_bias(mask, q.dtype)[..., None, :]
        attended = (logits.softmax(-1) @ v).flatten(-2)[..., None, :]
        update = mha.linear_o(mha.linear_g(x).sigmoid() * attended)
        return columns + update if residual else update

    def forward(self, m: Msa, mask: MsaMask, *, residual: Residual | None = None) -> Msa:
        column_bytes = 2 * m[:, :, 0].numel() * m.element_size()
        attend = partial(self._attend, residual is not None)
        columns = map_rows(attend, self.policy, column_bytes, m.transpose(1, 2), mask.mT)
        return columns.transpose(1, 2).contiguous()
