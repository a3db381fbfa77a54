"""The naming of symmetric side-chain atoms that suits the prediction best (Algorithm 26)."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from openfold.geometry.atoms import take_atoms
from openfold.geometry.tables import Table
from openfold.geometry.vectors import distances
from openfold.losses.tiles import row_tiles
from openfold.np import residue_constants as rc


def _symmetric_slots() -> np.ndarray:
    """[21, 4]: up to two pairs of atom14 slots. A spare pair is N twice, which nothing changes."""
    slots = np.zeros((21, 4), np.int64)
    for row, other in enumerate(rc.restype_atom14_ambiguous_atoms_swap_idx):
        pairs = [slot for a, b in enumerate(other) if a < b for slot in (a, b)]
        slots[row, : len(pairs)] = pairs
    return slots


_SYMMETRIC_SLOTS = Table(_symmetric_slots())


@torch.no_grad()
def alt_naming_is_better(
    batch: Mapping[str, Tensor], atom14: Float[Tensor, "*batch res 14 3"]
) -> Bool[Tensor, "*batch res"]:
    """Whether exchanging the names brings the distances to all other atoms nearer the truth.

    Only resolved atoms count under either naming, so a missing partner's position never does.
    """
    slots = _SYMMETRIC_SLOTS[batch["aatype"]]
    true, exists = batch["atom14_gt_positions"], batch["atom14_gt_exists"].float()
    unambiguous = (exists * (1 - batch["atom14_atom_is_ambiguous"])).flatten(-2)
    structures = torch.stack([atom14.float(), true.float()])
    candidates, everything = take_atoms(structures, slots), structures.flatten(-3, -2)

    gains = exists.new_empty(slots.shape)
    for rows in row_tiles(slots.shape[-2], 4 * everything[..., 0].numel(), exists):
        both = distances(candidates[..., rows, :, :].flatten(-3, -2), everything)
        predicted, actual = both.unflatten(-2, (-1, 2))
        gain = (predicted - actual).abs_() - (predicted.flip(-2) - actual).abs_()
        per_atom = (gain.flatten(-3, -2) * unambiguous.unsqueeze(-2)).sum(-1)
        gains[..., rows, :] = per_atom.unflatten(-1, (-1, 4))
    return (gains * exists.gather(-1, slots)).sum(-1) > 0


def compute_renamed_ground_truth(
    batch: Mapping[str, Tensor], atom14_pred_positions: Float[Tensor, "*batch res 14 3"]
) -> dict[str, Tensor]:
    rename = alt_naming_is_better(batch, atom14_pred_positions)
    return {
        "alt_naming_is_better": rename.float(),
        "renamed_atom14_gt_positions": torch.where(
            rename[..., None, None], batch["atom14_alt_gt_positions"], batch["atom14_gt_positions"]
        ),
        "renamed_atom14_gt_exists": torch.where(
            rename[..., None], batch["atom14_alt_gt_exists"], batch["atom14_gt_exists"]
        ),
    }
