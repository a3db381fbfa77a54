"""Invariant point attention (Algorithm 22)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from openfold.geometry.rigid import Rigid
from openfold.geometry.vectors import exact_matmul
from openfold.model.primitives import Linear
from openfold.ops.precision import mask_to_bias, without_autocast


class PointProjection(nn.Module):
    def __init__(self, c_s: int, no_heads: int, no_points: int, heads_first: bool) -> None:
        super().__init__()
        self.no_heads, self.heads_first = no_heads, heads_first
        self.linear = Linear(c_s, 3 * no_heads * no_points)

    def forward(self, s: Tensor) -> Float[Tensor, "*batch res 3 heads points"]:
        points = self.linear(s)
        if self.heads_first:
            return points.unflatten(-1, (self.no_heads, 3, -1)).transpose(-2, -3)
        return points.unflatten(-1, (3, self.no_heads, -1))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # ESMFold's and AlphaFlow's weights date from when this was a bare linear layer.
        for name in ("weight", "bias"):
            if prefix + name in state_dict:
                state_dict[f"{prefix}linear.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class InvariantPointAttention(nn.Module):
    """It handles coordinates, so it always runs in fp32."""

    def __init__(
        self,
        c_s: int,
        c_z: int,
        c_hidden: int,
        no_heads: int,
        no_qk_points: int,
        no_v_points: int,
        inf: float = 1e5,
        eps: float = 1e-8,
        is_multimer: bool = False,
    ) -> None:
        """`inf` is upstream's masking value. Masks here use one that suits the dtype."""
        super().__init__()
        self.no_heads, self.c_hidden, self.eps = no_heads, c_hidden, eps
        self.no_qk_points, self.no_v_points = no_qk_points, no_v_points
        self.is_multimer = is_multimer
        width = no_heads * c_hidden
        # softplus of this is 1.
        self.head_weights = nn.Parameter(torch.full((no_heads,), math.log(math.e - 1)))
        self.linear_q = Linear(c_s, width, bias=not is_multimer)
        self.linear_q_points = PointProjection(c_s, no_heads, no_qk_points, is_multimer)
        if is_multimer:
            self.linear_k = Linear(c_s, width, bias=False)
            self.linear_v = Linear(c_s, width, bias=False)
            self.linear_k_points = PointProjection(c_s, no_heads, no_qk_points, True)
            self.linear_v_points = PointProjection(c_s, no_heads, no_v_points, True)
        else:
            self.linear_kv = Linear(c_s, 2 * width)
            self.linear_kv_points = PointProjection(
                c_s, no_heads, no_qk_points + no_v_points, False
            )
        self.linear_b = Linear(c_z, no_heads)
        self.linear_out = Linear(no_heads * (c_z + c_hidden + 4 * no_v_points), c_s, init="final")

    def pair_bias(
        self, z: Float[Tensor, "*batch res res c_z"], mask: Float[Tensor, "*batch res"]
    ) -> Float[Tensor, "*batch heads res res"]:
        """The part of the logits that is the same in every layer of the structure module."""
        bias = self.linear_b(z).movedim(-1, -3).contiguous() * math.sqrt(1 / 3)
        return bias + mask_to_bias(mask, bias.dtype)[..., None, None, :]

    def _project(self, s: Tensor) -> tuple[list[Tensor], Tensor]:
        """q, k and v as [heads, res, channel], and their local points side by side."""
        by_head = (self.no_heads, -1)
        scalars = [self.linear_q(s).unflatten(-1, by_head)]
        points = [self.linear_q_points(s)]
        if self.is_multimer:
            scalars += [layer(s).unflatten(-1, by_head) for layer in (self.linear_k, self.linear_v)]
            points += [self.linear_k_points(s), self.linear_v_points(s)]
        else:
            scalars += self.linear_kv(s).unflatten(-1, by_head).chunk(2, -1)
            points.append(self.linear_kv_points(s))
        return [x.transpose(-2, -3) for x in scalars], torch.cat(points, -1)

    def _attention_weights(
        self, q: Tensor, k: Tensor, q_points: Tensor, k_points: Tensor, bias: Tensor
    ) -> Tensor:
        # -|q - k|² / 2 = q·k - |k|² / 2 - |q|² / 2, and softmax ignores the last term. One matmul
        # so gives all the logits, with no [res, res, points] tensor.
        gamma = F.softplus(self.head_weights)[:, None, None] * math.sqrt(2 / 27 / self.no_qk_points)
        key_term = -0.5 * k_points.square().sum(-1, keepdim=True)
        scaled_q = q * math.sqrt(1 / 3 / self.c_hidden)
        queries = torch.cat([scaled_q, gamma * q_points, gamma.expand_as(key_term)], -1)
        keys = torch.cat([k, k_points, key_term], -1)
        return (exact_matmul(queries, keys.mT) + bias).softmax(-1)

    def forward(
        self,
        s: Float[Tensor, "*batch res c_s"],
        z: Float[Tensor, "*batch res res c_z"],
        r: Rigid,
        mask: Float[Tensor, "*batch res"],
        pair_bias: Float[Tensor, "*batch heads res res"] | None = None,
    ) -> Float[Tensor, "*batch res c_s"]:
        with without_autocast(s.device):
            s, z, mask = s.float(), z.float(), mask.float()
            rotation, origin = r.get_rots().get_rot_mats(), r.get_trans()
            # Nothing depends on where the centre is, and small coordinates cancel less.
            share = (mask / mask.sum(-1, keepdim=True).clamp(min=1))[..., None]
            origin = (origin - (origin.detach() * share).sum(-2, keepdim=True))[..., None]

            (q, k, v), local = self._project(s)
            points = (exact_matmul(rotation, local.flatten(-2)) + origin).view(local.shape)
            counts = [self.no_qk_points, self.no_qk_points, self.no_v_points]
            q_points, k_points, v_points = (
                part.flatten(-2) for part in points.movedim(-2, -4).split(counts, -1)
            )
            bias = self.pair_bias(z, mask) if pair_bias is None else pair_bias
            weights = self._attention_weights(q, k, q_points, k_points, bias)

            values = exact_matmul(weights, torch.cat([v, v_points], -1)).transpose(-2, -3)
            scalars, points = values.split([self.c_hidden, 3 * self.no_v_points], -1)
            points = points.unflatten(-1, (3, -1)).transpose(-2, -3).flatten(-2)
            local = exact_matmul(rotation.mT, points - origin)
            lengths = (local.square().sum(-2) + self.eps).sqrt()
            pairs = weights.transpose(-2, -3) @ z
            parts = [scalars.flatten(-2), local.flatten(-2), lengths, pairs.flatten(-2)]
            return self.linear_out(torch.cat(parts, -1))
