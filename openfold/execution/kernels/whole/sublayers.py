"""The Evoformer's sublayers as matmuls with the steps of `ops/steps.py` between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.execution.kernels.layers import write
from openfold.execution.kernels.sublayers import OUTER_PRODUCT_EPS
from openfold.execution.kernels.whole.kernel import Kept, WholeKernel
from openfold.execution.kernels.whole.parameters import Linear, Norm
from openfold.ops.matmul import is_emulated, matmul
from openfold.ops.portable.steps import Factors, Heads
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


@dataclass(frozen=True)
class Transition(WholeKernel):
    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (x,), (norm,), (expand, contract) = inputs, norms, linears
        normed = norm(x)
        hidden = expand(normed, relu=True)
        return self.output(x, contract(hidden), Factors()), (x, normed, hidden)

    def backward(self, d_out: Tensor, kept: Tensors, norms: Norms, linears: Linears) -> Tensors:
        (x, normed, hidden), (norm,), (expand, contract) = kept, norms, linears
        d_out = d_out.contiguous()
        contract.d_bias = d_out.sum((0, 1, 2), dtype=at_least_fp32(x.dtype))
        d_hidden, relu = contract.backward(d_out, hidden), Factors(active=hidden)
        expand.d_bias = self.steps.combine.combine_backward(d_hidden, d_hidden, None, None, relu)[0]
        return (norm.backward(expand.backward(d_hidden, normed), x, self.carried(d_out)),)


@dataclass(frozen=True)
class Attention(WholeKernel):
    """Inputs: x, the pairs if the bias comes from them, the key mask and the dropout draws.

    Layers: the norms of x and of the pairs; [query | key | value | gate], the output, the bias.
    With a layer for the bias and no pairs, the bias comes from x.
    """

    heads: Heads

    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (x, z, mask, draws), (project, output, *to_bias) = inputs, linears
        normed, normed_z, bias = norms[0](x), None if z is None else norms[1](z), None
        if to_bias:
            pairs = normed if normed_z is None else normed_z
            bias = matmul(to_bias[0].weight, pairs.flatten(0, -2).T)
            bias = bias.unflatten(1, pairs.shape[:-1]).transpose(0, 1)[:, None]
        attending = project(normed), bias, mask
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
        # Only the gate has a bias. The other rows are never read.
        project.d_bias = x.new_empty(d_projected.shape[-1], dtype=at_least_fp32(x.dtype))
        width = gated.shape[-1]
        _sum_into(project.d_bias[-width:], d_projected[..., -width:])
        d_normed, d_z = project.backward(d_projected, normed), None
        if to_bias:
            by_head = d_bias[:, 0].transpose(0, 1)
            d_rows = by_head.to(x.dtype, memory_format=torch.contiguous_format).flatten(1).T
            if z is None:
                to_bias[0].backward_from_rows(d_rows, normed, d_normed)
            else:
                d_z = norms[1].backward(to_bias[0].backward_from_rows(d_rows, normed_z), z)
        return norms[0].backward(d_normed, x, self.carried(d_out)), d_z, None, None


def _sum_into(out: Tensor, x: Tensor) -> None:
    write(out, lambda **target: torch.sum(x, (0, 1, 2), dtype=out.dtype, **target))


@dataclass(frozen=True)
class TriangleMultiplication(WholeKernel):
    """Inputs: z, its mask and the dropout draws. Layers: [a | b | their gates | gate], the output.

    The edges and their product are [channel, batch, res, res], which is how the matmuls read them.
    """

    outgoing: bool

    @staticmethod
    def _split(projected: Tensor, channels: int) -> tuple[Tensor, Tensor, Tensor]:
        """The edges, their gates and the output's gate."""
        half = (projected.shape[-1] - channels) // 2
        return projected[..., :half], projected[..., half : 2 * half], projected[..., 2 * half :]

    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (z, mask, draws), (norm_in, norm_out), (project, output) = inputs, norms, linears
        scale = edge_scale(z.shape[2], z.dtype)
        normed = norm_in(z)
        projected = project(normed)
        values, gates, gate = self._split(projected, z.shape[-1])
        edges = z.new_empty(values.shape[-1], *z.shape[:3])
        masked = Factors(gates, mask, scale=scale)
        self.steps.combine.combine(edges.movedim(0, -1), None, values, masked)
        a, b = edges.chunk(2)
        product = (matmul(a, b.mT) if self.outgoing else matmul(a.mT, b)).movedim(0, -1)
        normed_product = norm_out(product, product_norm_eps(scale))
        update = output(normed_product)
        out = self.output(z, update, Factors(gate, draws=draws, rate=self.rate))
        return out, (z, mask, draws, normed, projected, edges, product, normed_product, update)

    def backward(self, d_out: Tensor, kept: Tensors, norms: Norms, linears: Linears) -> Tensors:
        z, mask, draws, normed, projected, edges, product, normed_product, update = kept
        (norm_in, norm_out), (project, output) = norms, linears
        scale, combine_backward = (
            edge_scale(z.shape[2], z.dtype),
            self.steps.combine.combine_backward,
        )
        d_projected, d_update = torch.empty_like(projected), torch.empty_like(update)
        values, gates, gate = self._split(projected, z.shape[-1])
        d_values, d_gates, d_gate = self._split(d_projected, z.shape[-1])

        dropped = Factors(gate, draws=draws, rate=self.rate)
        output_sums = combine_backward(d_out, d_update, d_gate, update, dropped)
        d_normed_product = output.backward(d_update, normed_product)
        d_product = norm_out.backward(d_normed_product, product, eps=product_norm_eps(scale))
        del d_update, d_normed_product

        d_edges, d_product = torch.empty_like(edges), d_product.movedim(-1, 0).flatten(0, 1)
        half = len(d_product)
        a, b, d_a, d_b = (
            x.flatten(0, 1)[at : at + half] for x in (edges, d_edges) for at in (0, half)
        )
        _multiply_into(d_a, *((d_product, b) if self.outgoing else (b, d_product.mT)))
        _multiply_into(d_b, *((d_product.mT, a) if self.outgoing else (a, d_product)))

        masked = Factors(gates, mask, scale=scale)
        edge_sums = combine_backward(d_edges.movedim(0, -1), d_values, d_gates, values, masked)
        output.d_bias = output_sums[0]
        project.d_bias = torch.cat([edge_sums.flatten(), output_sums[1]])
        d_z = norm_in.backward(project.backward(d_projected, normed), z, self.carried(d_out))
        return d_z, None, None


@dataclass(frozen=True)
class OuterProductMean(WholeKernel):
    """Inputs: m, the pairs to add to if any, and both masks. Layers: [a | b], the output.

    One matmul for each column j gives the products as [j, i, c * c], which the output layer reads
    as they are. The sum is divided only at the end, so this is not for fp16.
    """

    def forward(self, inputs: Tensors, norms: Norms, linears: Linears) -> tuple[Tensor, Kept]:
        (m, z, msa_mask, pair_mask), (norm,), (project, output) = inputs, norms, linears
        batch, _, residues, _ = m.shape
        normed, width = norm(m), len(project.weight) // 2
        sides = m.new_empty(2, *m.shape[:3], width)
        both = project(normed).unflatten(-1, (2, width)).movedim(-2, 0)
        write(sides, torch.mul, both, msa_mask[..., None])
        outer = m.new_empty(batch, residues, residues * width, width)
        for sample in range(batch):
            a, b = sides[0, sample].flatten(1), sides[1, sample].transpose(0, 1)
            _multiply_into(outer[sample], a.T.expand(residues, -1, -1), b)
        outer = outer.view(batch, residues, residues, -1)
        exact_mask = msa_mask.to(at_least_fp32(m.dtype))
        shared_rows = (exact_mask.mT @ exact_mask).add_(OUTER_PRODUCT_EPS)
        factor = shared_rows.reciprocal_() if pair_mask is None else pair_mask / shared_rows
        update = output(outer).transpose(1, 2)
        onto = m.new_empty(update.shape) if z is None else z
        out = self.output(onto, update, Factors(by_position=factor))
        return out, (m, msa_mask, factor, normed, sides, outer)

    def backward(self, d_out: Tensor, kept: Tensors, norms: Norms, linears: Linears) -> Tensors:
        (m, msa_mask, factor, normed, sides, outer), (project, output) = kept, linears
        batch, _, residues, width = sides.shape[1:]
        by_column = Factors(by_position=factor.mT)
        d_update = self.update_gradient(d_out.transpose(1, 2), by_column, output)
        d_outer = output.backward(d_update, outer).view(batch, residues, -1, width)
        d_outer = d_outer.transpose(2, 3).reshape(batch, residues * width, -1)  # [j e, i c]
        d_sides = torch.empty_like(sides)
        _multiply_into(d_sides[0].flatten(2), sides[1].flatten(2), d_outer)
        _multiply_into(d_sides[1].flatten(2), sides[0].flatten(2), d_outer.mT)
        d_both = m.new_empty(*m.shape[:3], 2 * width)
        by_side = d_both.unflatten(-1, (2, width)).movedim(-2, 0)
        write(by_side, torch.mul, d_sides, msa_mask[..., None])
        project.d_bias = d_both.sum((0, 1, 2), dtype=at_least_fp32(m.dtype))
        d_m = norms[0].backward(project.backward(d_both, normed), m)
        return d_m, self.carried(d_out), None, None
