"""The triangle multiplicative update: tiles of rows around one matmul for each channel.

Only the two gated edges, and in backward their product, exist at full size. They are laid out
[channel, batch, res, res], which is how the matmuls read them. Shards hold rows of the
pairs, and trade them for channels around the matmuls.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.execution.kernels.buffers import empty
from openfold.execution.kernels.kernel import Gradients, Kernel
from openfold.execution.kernels.layers import Layer, aten, flat, write
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.ops.matmul import matmul
from openfold.ops.precision import edge_scale, product_norm_eps
from openfold.ops.tiling import Tile, even_slices

_SHARDED_RUNS = 4


def _columns(by_channel: Tensor, tile: Tile) -> Tensor:
    """A tile of a [channel, batch, res, res] tensor, as a [channel, position] view."""
    return by_channel[:, tile[0], tile[1]].flatten(1)


def to_channels(shards: ShardGroup, x: Tensor) -> Tensor:
    """From some rows of [..., channel, batch, res, res] to some of its channels."""
    return shards.swap(x, -2, x.shape[-1], -4)


def to_rows(shards: ShardGroup, x: Tensor, channels: int) -> Tensor:
    """It serves gradients too, so a spare row gets zeros."""
    return shards.swap(x, -4, channels, -2, is_gradient=True)


@dataclass(frozen=True)
class TriangleKernel(Kernel):
    """Inputs: z, a factor for each edge (its mask times `edge_scale`), and the dropout factors."""

    outgoing: bool
    shards: ShardGroup = ALONE

    def _channel_runs(self, edge: Tensor) -> list[slice]:
        if self.shards.size > 1:  # the same on every rank, whatever its rows and tiles
            each = -(-len(edge) // (_SHARDED_RUNS * self.shards.size))
            return even_slices(len(edge), each * self.shards.size)
        most = self.tiling.rows(edge[0].numel() * edge.element_size())
        return self.tiling.runs(edge, len(edge), most)

    def _multiply(self, a: Tensor, b: Tensor) -> Tensor:
        channels, a, b = len(a), to_channels(self.shards, a), to_channels(self.shards, b)
        return to_rows(self.shards, matmul(a, b.mT) if self.outgoing else matmul(a.mT, b), channels)

    def _edge_gradients(self, d_product: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        channels = len(a)
        d_product, a, b = (to_channels(self.shards, x) for x in (d_product, a, b))
        if self.outgoing:
            factors = (d_product, b), (d_product.mT, a)
        else:
            factors = (b, d_product.mT), (a, d_product)
        return [to_rows(self.shards, matmul(*pair), channels) for pair in factors]

    def _edges(self, z: Tensor, factor: Tensor | None, norm: Layer, edges: Layer) -> Tensor:
        both = empty((edges.weight.shape[0] // 2, *z.shape[:3]), z)
        for tile in self.tiling.tiles(z, edges.weight.shape[0]):
            values, gates = edges.linear_by_channel(norm.normalize(flat(z[tile]))[0]).chunk(2)
            gates.sigmoid_()
            if factor is not None:
                gates.mul_(factor[tile].flatten())
            write(_columns(both, tile), torch.mul, values, gates)
        return both

    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        (z, factor, keep), (norm_in, edges, norm_out, gate, output) = inputs, layers
        a, b = self._edges(z, factor, norm_in, edges).chunk(2)
        for run in self._channel_runs(a):
            a[run] = self._multiply(a[run], b[run])
        out = self.new_output(z)
        eps = product_norm_eps(edge_scale(z.shape[2], z.dtype))
        for tile in self.tiling.tiles(z, edges.weight.shape[0]):
            gates = gate.linear(norm_in.normalize(flat(z[tile]))[0]).sigmoid_()
            product = norm_out.normalize(_columns(a, tile).T.contiguous(), eps)[0]
            self.write_output(out, z, tile, gates.mul_(output.linear(product)), keep)
        return out

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        (z, factor, keep), (norm_in, edges, norm_out, gate, output) = inputs, layers
        tiles = self.tiling.tiles(z, edges.weight.shape[0])
        eps = product_norm_eps(edge_scale(z.shape[2], z.dtype))
        both = self._edges(z, factor, norm_in, edges)
        a, b = both.chunk(2)
        product = empty(a.shape, a)
        for run in self._channel_runs(a):
            product[run] = self._multiply(a[run], b[run])

        # Each buffer takes its own gradient; d_z first holds the gate's share of d_normed.
        d_z = empty(z.shape, z)
        for tile in tiles:
            normed = norm_in.normalize(flat(z[tile]))[0]
            gates = gate.linear(normed).sigmoid_()
            rows = _columns(product, tile).T.contiguous()
            normed_rows, moments = norm_out.normalize(rows, eps)
            d_update = self.update_gradient(d_out, tile, keep)
            d_gates = aten.sigmoid_backward(output.linear(normed_rows).mul_(d_update), gates)
            flat(d_z[tile]).copy_(gate.linear_backward(d_gates, normed))
            d_rows = output.linear_backward(gates.mul_(d_update), normed_rows)
            _columns(product, tile).copy_(norm_out.normalize_backward(d_rows, rows, moments).T)

        for run in self._channel_runs(a):
            a[run], b[run] = self._edge_gradients(product[run], a[run], b[run])
        del product

        for tile in tiles:
            rows = flat(z[tile])
            normed, moments = norm_in.normalize(rows)
            d_edges = _columns(both, tile)
            if factor is not None:
                d_edges = d_edges * factor[tile].flatten()
            d_projected = aten.glu_backward(d_edges, edges.linear_by_channel(normed), 0)
            d_normed = edges.linear_backward(d_projected.T, normed, flat(d_z[tile]))
            d_rows = norm_in.normalize_backward(d_normed, rows, moments)
            self.write_input_gradient(d_z, d_out, tile, d_rows)
        return d_z, None, None
