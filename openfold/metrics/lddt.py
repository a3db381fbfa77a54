"""The local distance difference test (Mariani et al. 2013), without its stereochemical checks."""

import torch
from jaxtyping import Float
from torch import Tensor

from openfold.geometry.atoms import CA
from openfold.geometry.vectors import distances, pair_mask

_THRESHOLDS = (0.5, 1.0, 2.0, 4.0)


@torch.no_grad()
def lddt(
    predicted: Float[Tensor, "*batch n 3"],
    true: Float[Tensor, "*batch n 3"],
    mask: Float[Tensor, "*batch n"],
    cutoff: float = 15.0,
    eps: float = 1e-10,
    per_residue: bool = True,
) -> Tensor:
    """From 0 to 1, for each point or for the whole. As in AlphaFold, 1 where no pair is scored."""
    true_distances = distances(true, true, eps)
    scored = pair_mask(mask.float()) * (true_distances < cutoff)
    scored.diagonal(dim1=-2, dim2=-1).zero_()
    error = (distances(predicted, predicted, eps) - true_distances).abs()
    kept = torch.stack([error < limit for limit in _THRESHOLDS]).mean(0, dtype=torch.float32)
    axes = (-1,) if per_residue else (-2, -1)
    # Times the reciprocal, as AlphaFold has it: scores on a pLDDT bin's edge round the same way.
    return (eps + scored.sum(axes)).reciprocal() * (eps + (scored * kept).sum(axes))


def lddt_ca(
    all_atom_pred_pos: Float[Tensor, "*batch res atoms 3"],
    all_atom_positions: Float[Tensor, "*batch res atoms 3"],
    all_atom_mask: Float[Tensor, "*batch res atoms"],
    cutoff: float = 15.0,
    eps: float = 1e-10,
    per_residue: bool = True,
) -> Tensor:
    """`lddt` of the Cα atoms of atom37 or atom14 arrays."""
    predicted, true = all_atom_pred_pos[..., CA, :], all_atom_positions[..., CA, :]
    return lddt(predicted, true, all_atom_mask[..., CA], cutoff, eps, per_residue)
