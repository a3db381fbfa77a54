"""The Evoformer's sublayers as matmuls with the steps of `ops/steps.py` between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.execution.kernels.layers import write
from openfold.execution.kernels.sublayers import OUTER_PRODUCT_EPS
from openfold.execution.kernels.triangle import to_channels, to_rows
from openfold.execution.kernels.whole.kernel import Kept, WholeKernel
from openfold.execution.kernels.whole.parameters import Linear, Norm
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.ops.matmul import is_emulated, matmul
from openfold.ops.portable.steps import Factors, Heads, new_rows
from openfold.ops.precision import at_least_fp32, edge_scale, product_norm_eps

Tensors = Sequence[Any]
Norms = Sequence[Norm]
Linears = Sequence[Linear]


def _multiply_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    """Batches of matrices."""
    if is_emulated(a):
        out.copy_(matmul(a, b))
    else:
        write(out, torch.bmm, a, b)


def _summed(rows: Tensor) -> Tensor:
    return rows.sum(0, dtype=at_least_fp32(rows.dtype))


@dataclass(frozen=True)
class Transition(WholeKernel):
    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (x,), (norm,), (expand, contract) = inputs, norms, linears
        normed = norm(x)
        hidden = expand(normed, relu=True)
        return self.output(x, contract(hidden), Factors()), (x, normed, hidden)

    def backward(self, d_out: Tensor, kept: Tensors, norms: Norms, linears: Linears) -> Tensors:
        (x, normed, hidden), (norm,), (expand, contract) = kept, norms, linears
        d_update = d_out.flatten(0, -2)
        contract.d_bias = _summed(d_update)
        d_hidden, relu = contract.backward(d_update, hidden), Factors(active=hidden)
        expand.d_bias = self.steps.combine.combine_backward(d_hidden, d_hidden, None, None, relu)
        return (norm.backward(expand.backward(d_hidden, normed), x, self.carried(d_out)),)


@dataclass(frozen=True)
class Attention(WholeKernel):
    """Inputs: x, the pairs if the bias comes from them, the key mask and the dropout draws.

    Layers: the norms of x and of the pairs; [query | key | value | gate], the output, the bias.
    With a layer for the bias and no pairs, the bias comes from x.
    """

    heads: Heads
    shards: ShardGroup = ALONE

    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (x, z, mask, draws), (project, output, *to_bias) = inputs, linears
        normed, normed_z, bias = norms[0](x), None if z is None else norms[1](z), None
        if to_bias:
            pairs = normed if normed_z is None else normed_z
            batch, rows, length, _ = (x if z is None else z).shape
            bias = matmul(to_bias[0].weight, pairs.T).view(-1, 1, batch, rows, length)
            bias = self.shards.gather(bias, -2, length).transpose(0, 2)
        attending = project(normed).view(*x.shape[:3], -1), bias, mask
        attended = self.steps.gated_attention.gated_attention(*attending, self.heads)
        out = self.output(x, output(attended[0]), Factors(draws=draws, rate=self.rate))
        return out, (x, z, draws, normed, normed_z, *attending, *attended)

    def backward(self, d_out: Tensor, kept: Tensors, norms: Norms, linears: Linears) -> Tensors:
        (x, z, draws, normed, normed_z, *attention), (project, output, *to_bias) = kept, linears
        gated = attention[3]
        d_update = self.update_gradient(d_out, Factors(draws=draws, rate=self.rate), output)
        d_projected, d_bias = self.steps.gated_attention.gated_attention_backward(
            output.backward(d_update, gated), *attention, self.heads
        )
        project.d_bias = _summed(d_projected[:, -gated.shape[-1] :])  # only the gate has one
        d_normed, d_z = project.backward(d_projected, normed), None
        if to_bias:
            d_bias = self.shards.own_of_sum(d_bias, -2)
            by_head = d_bias.transpose(0, 2).to(x.dtype, memory_format=torch.contiguous_format)
            d_rows = by_head.flatten(1).T
            if z is None:
                to_bias[0].backward(d_rows, normed, d_normed)
            else:
                d_z = norms[1].backward(to_bias[0].backward(d_rows, normed_z), z)
        return norms[0].backward(d_normed, x, self.carried(d_out)), d_z, None, None


@dataclass(frozen=True)
class TriangleMultiplication(WholeKernel):
    """Inputs: z, its mask and the dropout draws. Layers: [a | b | their gates | gate], the output.

    The edges and their product are [channel, batch, res, res], which is how the matmuls read them.
    """

    outgoing: bool
    shards: ShardGroup = ALONE

    @staticmethod
    def _split(projected: Tensor, channels: int) -> Sequence[Tensor]:
        """The edges, their gates and the output's gate."""
        half = (projected.shape[-1] - channels) // 2
        return projected.split([half, half, channels], -1)

    @staticmethod
    def _matrices(edges: Tensor) -> Sequence[Tensor]:
        return edges.flatten(0, 1).chunk(2)

    def _each_edge(self, move: Any, edges: Tensor, *sizes: int) -> Tensor:
        if self.shards.size == 1:
            return edges
        return move(self.shards, edges.unflatten(0, (2, -1)), *sizes).flatten(0, 1)

    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (z, mask, draws), (norm_in, norm_out), (project, output) = inputs, norms, linears
        scale = edge_scale(z.shape[2], z.dtype)
        normed = norm_in(z)
        projected = project(normed)
        values, gates, gate = self._split(projected, z.shape[-1])
        edges = z.new_empty(values.shape[-1], *z.shape[:3])
        masked = Factors(gates, mask, scale=scale)
        self.steps.combine.combine(edges.movedim(0, -1), None, values, masked)
        channels, edges = len(edges) // 2, self._each_edge(to_channels, edges)
        a, b = self._matrices(edges)
        product = matmul(a, b.mT) if self.outgoing else matmul(a.mT, b)
        product = to_rows(self.shards, product.view(-1, *edges.shape[1:]), channels).movedim(0, -1)
        normed_product = norm_out(product, product_norm_eps(scale))
        update = output(normed_product)
        out = self.output(z, update, Factors(gate, draws=draws, rate=self.rate))
        return out, (z, mask, draws, normed, projected, edges, product, normed_product, update)

    def backward(self, d_out: Tensor, kept: Tensors, norms: Norms, linears: Linears) -> Tensors:
        z, mask, draws, normed, projected, edges, product, normed_product, update = kept
        (norm_in, norm_out), (project, output) = norms, linears
        scale, steps = edge_scale(z.shape[2], z.dtype), self.steps.combine
        d_projected, d_update = torch.empty_like(projected), torch.empty_like(update)
        values, gates, gate = self._split(projected, z.shape[-1])
        d_values, d_gates, d_gate = self._split(d_projected, z.shape[-1])

        dropped = Factors(gate, draws=draws, rate=self.rate)
        sums = steps.combine_backward(d_out, d_update, d_gate, update, dropped)
        output.d_bias, d_gate_bias = sums.chunk(2)
        d_normed_product = output.backward(d_update, normed_product)
        d_product = norm_out.backward(d_normed_product, product, eps=product_norm_eps(scale))
        del d_update, d_normed_product

        d_edges = torch.empty_like(edges)
        d_product = to_channels(self.shards, d_product.movedim(-1, 0)).flatten(0, 1)
        (a, b), (d_a, d_b) = self._matrices(edges), self._matrices(d_edges)
        _multiply_into(d_a, *((d_product, b) if self.outgoing else (b, d_product.mT)))
        _multiply_into(d_b, *((d_product.mT, a) if self.outgoing else (a, d_product)))
        d_edges = self._each_edge(to_rows, d_edges, product.shape[-1])

        masked = Factors(gates, mask, scale=scale)
        sums = steps.combine_backward(d_edges.movedim(0, -1), d_values, d_gates, values, masked)
        project.d_bias = torch.cat([sums, d_gate_bias])
        d_z = norm_in.backward(project.backward(d_projected, normed), z, self.carried(d_out))
        return d_z, None, None


@dataclass(frozen=True)
class OuterProductMean(WholeKernel):
    """Inputs: m, the pairs to add to if any, and both masks. Layers: [a | b], the output.

    One matmul for each column j gives the products as [j, i, c * c], which the output layer reads
    as they are. The sum is divided only at the end, so this is not for fp16. A shard has some of
    the residues i, and all of the MSA's mask.
    """

    shards: ShardGroup = ALONE

    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (m, z, msa_mask, pair_mask), (norm,), (project, output) = inputs, norms, linears
        (batch, rows, own, _), residues = m.shape, msa_mask.shape[-1]
        normed, width = norm(m), len(project.weight) // 2
        sides, shown = (
            m.new_empty(2, batch, rows, own, width),
            self.shards.own(msa_mask, -1)[..., None],
        )
        both = project(normed).view(*m.shape[:3], 2, width).movedim(-2, 0)
        write(sides, torch.mul, both, shown)
        left, right = sides.unbind()
        left, right = left.flatten(-2), self.shards.gather(right, -2, residues)
        outer = m.new_empty(batch, residues, own * width, width)
        for products, a, b in zip(outer.unbind(), left.unbind(), right.unbind(), strict=True):
            _multiply_into(products, a.T.expand(residues, -1, -1), b.transpose(0, 1))
        outer = outer.view(-1, width * width)
        exact_mask = msa_mask.to(at_least_fp32(m.dtype))
        shared_rows = torch.bmm(self.shards.own(exact_mask, -1).mT, exact_mask)
        shared_rows += OUTER_PRODUCT_EPS
        factor = shared_rows.reciprocal_() if pair_mask is None else pair_mask / shared_rows
        update = output(outer).view(batch, residues, own, -1).transpose(1, 2)
        onto = m.new_empty(update.shape) if z is None else z
        out = self.output(onto, update, Factors(by_position=factor))
        return out, (m, shown, factor, normed, left, right, outer)

    def backward(self, d_out: Tensor, kept: Tensors, norms: Norms, linears: Linears) -> Tensors:
        (m, shown, factor, normed, left, right, outer), (project, output) = kept, linears
        batch, _, residues, width = right.shape
        by_column = Factors(by_position=factor.mT)
        d_update = self.update_gradient(d_out.transpose(1, 2), by_column, output)
        d_outer = output.backward(d_update, outer).view(batch, residues, -1, width)
        d_outer = d_outer.transpose(2, 3).reshape(batch, residues * width, -1)  # [j e, i c]
        d_sides = left.new_empty(2, *left.shape)
        d_left, d_right = d_sides.unbind()
        _multiply_into(d_left, right.flatten(-2), d_outer)
        if self.shards.size == 1:
            _multiply_into(d_right, left, d_outer.mT)
        else:
            d_whole = matmul(left, d_outer.mT).view(right.shape)
            d_right.copy_(self.shards.own_of_sum(d_whole, -2).flatten(-2))
        d_both = new_rows(m, 2 * width)
        by_side = d_both.view(*m.shape[:3], 2, width).movedim(-2, 0)
        write(by_side, torch.mul, d_sides.view(by_side.shape), shown)
        project.d_bias = _summed(d_both)
        d_m = norms[0].backward(project.backward(d_both, normed), m)
        return d_m, self.carried(d_out), None, None
