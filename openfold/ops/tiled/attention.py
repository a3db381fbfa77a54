"""Gated self-attention with a pair bias, a few rows at a time, so that no N³ tensor exists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.ops.precision import at_least_fp32
from openfold.ops.tiled import attention_core
from openfold.ops.tiled.kernel import Gradients, Kernel
from openfold.ops.tiled.layers import Layer, aten, flat
from openfold.ops.tiling import Tile
from openfold.ops.triton import attention as triton_core


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Inputs: x, the key mask, the pair bias and the dropout factors."""

    heads: int
    triton: bool

    def _tiles(self, x: Tensor, qkv: Layer) -> list[Tile]:
        # Triton never stores the logits, so its tiles are bounded by the projections alone.
        logits = 0 if self.triton else self.heads * x.shape[2]
        return self.tiling.tiles(x, max(qkv.weight.shape[0], logits))

    def _by_head(self, matrix: Tensor, shape: Sequence[int], parts: int = 1) -> Sequence[Tensor]:
        """Views of [position, parts * heads * dim] as [batch, rows, heads, length, dim] each."""
        return matrix.view(*shape[:3], parts, self.heads, -1).permute(3, 0, 1, 4, 2, 5).unbind()

    @staticmethod
    def _offsets(tile: Tile, bias: Tensor | None, mask: Tensor | None) -> tuple[Any, Any]:
        return None if bias is None else bias[tile[0]], None if mask is None else mask[tile]

    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        (x, mask, bias, keep), (norm, qkv, gate, output) = inputs, layers
        out = self.new_output(x)
        for tile in self._tiles(x, qkv):
            rows = x[tile]
            normed = norm.normalize(flat(rows))[0]
            q, k, v = self._by_head(qkv.linear(normed), rows.shape, 3)
            if self.triton:
                attended = triton_core.attention_forward(q, k, v, *self._offsets(tile, bias, mask))[
                    0
                ]
            else:
                attended = attention_core.attend(q, k, v, *self._offsets(tile, bias, mask))
            gated = gate.linear(normed).sigmoid_()
            self._by_head(gated, rows.shape)[0].mul_(attended)
            self.write_output(out, x, tile, output.linear(gated), keep)
        return out

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        (x, mask, bias, keep), (norm, qkv, gate, output) = inputs, layers
        core: Any = triton_core if self.triton else attention_core
        d_x = torch.empty_like(x)
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=at_least_fp32(x.dtype))
        for tile in self._tiles(x, qkv):
            shape, rows = x[tile].shape, flat(x[tile])
            normed, moments = norm.normalize(rows)
            projected = qkv.linear(normed)
            arguments = (*self._by_head(projected, shape, 3), *self._offsets(tile, bias, mask))
            attended, saved = core.attention_forward(*arguments)
            gates = gate.linear(normed).sigmoid_()
            merged = attended.transpose(2, 3).reshape(gates.shape)

            d_update = self.update_gradient(d_out, tile, keep)
            d_gated = output.linear_backward(d_update, gates * merged)
            d_normed = gate.linear_backward(aten.sigmoid_backward(d_gated * merged, gates), normed)
            (d_attended,) = self._by_head(d_gated.mul_(gates), shape)
            *d_heads, d_tile_bias = core.attention_backward(d_attended, *arguments, attended, saved)
            if d_bias is not None:
                d_bias[tile[0]] += d_tile_bias
            d_projected = torch.stack([part.transpose(2, 3) for part in d_heads], 3)
            d_normed = qkv.linear_backward(d_projected.reshape(projected.shape), normed, d_normed)
            d_rows = norm.normalize_backward(d_normed, rows, moments)
            self.write_input_gradient(d_x, d_out, tile, d_rows)
        return d_x, None, d_bias, None
