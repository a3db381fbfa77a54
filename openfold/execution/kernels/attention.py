"""Gated self-attention with a pair bias, a few rows at a time, so that no N³ tensor exists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.execution.kernels.buffers import empty_like
from openfold.execution.kernels.kernel import Gradients, Kernel
from openfold.execution.kernels.layers import Layer, aten, flat
from openfold.ops.portable import attention_core
from openfold.ops.precision import at_least_fp32
from openfold.ops.tiling import Tile, Tiling
from openfold.ops.triton import attention as triton_core

# On a CPU, the logits and their gradient should both fit a core's own cache.
CPU_LOGIT_RUNS_PER_TILE = 8


def logit_rows(tiling: Tiling, rows: Tensor, heads: int) -> int:
    """For how many rows the portable back end makes the logits at once."""
    samples, _, length = rows.shape[:3]
    row_bytes = samples * heads * length * length * rows.element_size()
    return tiling.rows(row_bytes * (CPU_LOGIT_RUNS_PER_TILE if rows.is_cpu else 1))


def _offsets(tile: Tile, bias: Tensor | None, mask: Tensor | None) -> tuple[Any, Any]:
    return None if bias is None else bias[tile[0]], None if mask is None else mask[tile]


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Inputs: x, the key mask, the pair bias and the dropout factors."""

    heads: int
    triton: bool

    def _by_head(self, matrix: Tensor, shape: Sequence[int], parts: int = 1) -> Any:
        """Views of [position, parts * heads * dim] as [batch, rows, heads, length, dim] each."""
        heads = matrix.view(*shape[:3], parts, self.heads, -1).permute(3, 0, 1, 4, 2, 5)
        return [heads[part] for part in range(parts)]

    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        (x, mask, bias, keep), (norm, qkv, gate, output) = inputs, layers
        out = self.new_output(x)
        for tile in self.tiling.tiles(x, qkv.weight.shape[0]):
            rows, offsets = x[tile], _offsets(tile, bias, mask)
            normed = norm.normalize(flat(rows))[0]
            q, k, v = self._by_head(qkv.linear(normed), rows.shape, 3)
            if self.triton:
                attended = triton_core.attention_forward(q, k, v, *offsets)[0]
            else:
                attended = attention_core.attend(
                    q, k, v, *offsets, logit_rows(self.tiling, rows, self.heads)
                )
            gated = gate.linear(normed).sigmoid_()
            self._by_head(gated, rows.shape)[0].mul_(attended)
            self.write_output(out, x, tile, output.linear(gated), keep)
        return out

    def _core_backward(
        self,
        rows: Tensor,
        projected: Tensor,
        d_attended: Tensor,
        offsets: tuple[Any, Any],
        d_bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The attention's result and the gradient of `projected`, both as [position, channel]."""
        q, k, v = self._by_head(projected, rows.shape, 3)
        (d_out,) = self._by_head(d_attended, rows.shape)
        if self.triton:
            out, saved = triton_core.attention_forward(q, k, v, *offsets)
            *parts, d_tile_bias = triton_core.attention_backward(
                d_out, q, k, v, *offsets, out, saved
            )
            if d_bias is not None and d_tile_bias is not None:
                d_bias += d_tile_bias
            d_projected = torch.stack([part.transpose(2, 3) for part in parts], 3)
            return out.transpose(2, 3).reshape(d_attended.shape), d_projected.view(projected.shape)
        attended, d_projected = torch.empty_like(d_attended), torch.empty_like(projected)
        results = (*self._by_head(attended, rows.shape), *self._by_head(d_projected, rows.shape, 3))
        attention_core.attend_with_gradients(
            (q, k, v, d_out), *offsets, logit_rows(self.tiling, rows, self.heads), results, d_bias
        )
        return attended, d_projected

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        (x, mask, bias, keep), (norm, qkv, gate, output) = inputs, layers
        d_x = empty_like(x)
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=at_least_fp32(x.dtype))
        for tile in self.tiling.tiles(x, qkv.weight.shape[0]):
            rows = flat(x[tile])
            normed, moments = norm.normalize(rows)
            gates = gate.linear(normed).sigmoid_()
            d_update = self.update_gradient(d_out, tile, keep)
            d_gated = output.input_gradient(d_update)
            attended, d_projected = self._core_backward(
                x[tile],
                qkv.linear(normed),
                d_gated * gates,
                _offsets(tile, bias, mask),
                None if d_bias is None else d_bias[tile[0]],
            )
            d_gates = aten.sigmoid_backward(d_gated.mul_(attended), gates)
            output.learn(d_update, attended.mul_(gates))
            d_normed = qkv.linear_backward(
                d_projected, normed, gate.linear_backward(d_gates, normed)
            )
            d_rows = norm.normalize_backward(d_normed, rows, moments)
            self.write_input_gradient(d_x, d_out, tile, d_rows)
        return d_x, None, d_bias, None
