"""How far two sets of points [*, n, 3] lie apart: dRMSD, RMSD and GDT, one value per sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from openfold.geometry.superposition import best_fit
from openfold.geometry.vectors import distances, masked_mean, norm, pair_mask

GDT_TS_CUTOFFS = (1.0, 2.0, 4.0, 8.0)
GDT_HA_CUTOFFS = (0.5, 1.0, 2.0, 4.0)


def drmsd(structure_1: Tensor, structure_2: Tensor, mask: Tensor | None = None) -> Tensor:
    """The root mean square difference between the two structures' internal distances."""
    mask = torch.ones_like(structure_1[..., 0]) if mask is None else mask
    mask = mask.float()
    error = distances(structure_1, structure_1) - distances(structure_2, structure_2)
    count = mask.sum(-1)
    # Unlike a square root, the norm has a finite gradient at zero.
    total = torch.linalg.vector_norm(error * pair_mask(mask), dim=(-2, -1))
    return total / (count * (count - 1)).clamp(min=1).sqrt()


def superimpose(reference: Tensor, coords: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`coords` laid on `reference`, zero where masked out, and the RMSD that remains."""
    moved = best_fit(coords, reference, mask).unsqueeze(-1).apply(coords) * mask.unsqueeze(-1)
    return moved, masked_mean(mask, (moved - reference).square().sum(-1), -1).sqrt()


def gdt(p1: Tensor, p2: Tensor, mask: Tensor, cutoffs: Sequence[float]) -> Tensor:
    """The share of points within each cutoff as they lie, averaged over the cutoffs."""
    error = norm(p1.float() - p2.float(), 0.0)
    within = torch.stack([error <= cutoff for cutoff in cutoffs]).mean(0, dtype=torch.float32)
    return masked_mean(mask, within, -1)
