"""Overlaps between atoms of different residues (supplement, equation 46), in tiles.

The backward pass recomputes each tile, so memory grows with the number of atoms, not of pairs.
"""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.autograd.function import once_differentiable

from openfold.geometry.tables import Table
from openfold.geometry.vectors import separations
from openfold.losses.tiles import row_tiles
from openfold.np import residue_constants as rc
from openfold.tracing import unaliased

_RADII = Table(rc.restype_atom14_radius)
_N, _C, _SG = (rc.residue_atoms["CYS"].index(atom) for atom in ("N", "C", "SG"))


def _overlap_tiles(
    atoms: Float[Tensor, "*batch atoms 3"],
    reach: Float[Tensor, "*batch atoms"],
    bonded: Bool[Tensor, "*batch res res"],
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For some residues' atoms against all: which rows, separations, distances and overlaps."""
    for residues in row_tiles(bonded.shape[-1], 14 * reach.numel(), atoms):
        rows = slice(14 * residues.start, 14 * residues.stop)
        offsets = separations(atoms[..., rows, :], atoms)
        x, y, z = offsets.unbind(-3)
        lengths = (x * x).addcmul_(y, y).addcmul_(z, z).add_(1e-10).sqrt_()
        overlaps = (reach[..., rows, None] + reach.unsqueeze(-2)).sub_(lengths).relu_()

        grid = overlaps.unflatten(-1, (-1, 14)).unflatten(-3, (-1, 14))
        grid.diagonal(residues.start, dim1=-4, dim2=-2).zero_()
        grid[..., _C, :, _N].masked_fill_(bonded[..., residues, :], 0)
        grid[..., _N, :, _C].masked_fill_(bonded.mT[..., residues, :], 0)
        # Disulfides. AlphaFold exempts this slot whatever the residues are, and so do we.
        grid[..., _SG, :, _SG].zero_()
        yield rows, offsets, lengths, overlaps


class _Overlaps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, atoms: Tensor, reach: Tensor, bonded: Tensor) -> tuple[Tensor, Tensor]:
        sums, counts = torch.empty_like(reach), torch.empty_like(reach)
        for rows, _, _, overlaps in _overlap_tiles(atoms, reach, bonded):
            sums[..., rows] = overlaps.sum(-1)
            counts[..., rows] = overlaps.sign_().sum(-1)
        ctx.save_for_backward(atoms, reach, bonded)
        ctx.mark_non_differentiable(counts)
        return unaliased(sums), counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sums: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        atoms, reach, bonded = ctx.saved_tensors
        d_atoms = torch.empty_like(atoms)
        for rows, offsets, lengths, overlaps in _overlap_tiles(atoms, reach, bonded):
            # An overlap is in the sums of both its atoms.
            slopes = overlaps.sign_().mul_(d_sums[..., rows, None] + d_sums.unsqueeze(-2))
            d_atoms[..., rows, :] = -offsets.mul_(slopes.div_(lengths).unsqueeze(-3)).sum(-1).mT
        return d_atoms, None, None


def _count_pairs(exists: Tensor, bonded: Tensor) -> Tensor:
    """How many pairs of atoms could clash."""
    per_residue, in_sulfur_slot = exists.sum(-1), exists[..., _SG].sum(-1)
    apart = per_residue.sum(-1).square() - per_residue.square().sum(-1)
    peptide_bonds = (bonded * exists[..., _C, None] * exists[..., None, :, _N]).sum((-2, -1))
    return (apart - in_sulfur_slot * (in_sulfur_slot - 1)) / 2 - peptide_bonds


def between_residue_clashes(
    atom14: Float[Tensor, "*batch res 14 3"],
    exists: Float[Tensor, "*batch res 14"],
    aatype: Int[Tensor, "*batch res"],
    bonded: Bool[Tensor, "*batch res res"],
    tolerance: float,
) -> dict[str, Tensor]:
    """`bonded[i, j]` says that a peptide bond joins residue i's C to residue j's N."""
    reach = torch.where(exists > 0, _RADII[aatype] - tolerance / 2, -torch.inf)
    per_atom = _Overlaps.apply(atom14.flatten(-3, -2), reach.flatten(-2), bonded)
    sums, counts = (values.unflatten(-1, (-1, 14)) for values in per_atom)
    return {
        "clashes_mean_loss": sums.sum((-2, -1)) / (2 * _count_pairs(exists, bonded) + 1e-6),
        "clashes_per_atom_loss_sum": sums,
        "clashes_per_atom_num_clash": counts,
        "clashes_per_atom_clash_mask": counts.sign(),
    }
