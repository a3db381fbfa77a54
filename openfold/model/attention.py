"""The parameters of multi-head attention, shared by the MSA, triangle and template layers."""

import torch
from torch import Tensor, nn

from openfold.model.primitives import LayerNorm, Linear, affine, one_batch_axis
from openfold.ops import sublayers
from openfold.ops.arguments import Affine, AttentionWeights, Residual
from openfold.ops.policy import ExecutionPolicy


class AttentionProjections(nn.Module):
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

    def attend(
        self,
        x: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        norm: LayerNorm,
        policy: ExecutionPolicy,
        residual: Residual | None,
    ) -> Tensor:
        """Gated self-attention within each row of [*batch, rows, length, channel]."""
        qkv = [self.linear_q.weight * self.scale, self.linear_k.weight, self.linear_v.weight]
        weights = AttentionWeights(
            affine(norm), Affine(torch.cat(qkv), None), affine(self.linear_g), affine(self.linear_o)
        )
        if mask is not None:
            mask = one_batch_axis(mask.expand(x.shape[:-1]), 2)
        rows = one_batch_axis(x, 3)
        result = sublayers.attention(rows, mask, bias, weights, self.no_heads, policy, residual)
        return result.view(x.shape)
