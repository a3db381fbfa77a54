"""Upstream's path to the functions that build and rearrange atoms."""

import torch.nn.functional as F
from torch import Tensor

from openfold.geometry import side_chains
from openfold.geometry.atoms import atom14_to_atom37, pseudo_beta
from openfold.geometry.rigid import Rigid

__all__ = [
    "atom14_to_atom37",
    "frames_and_literature_positions_to_atom14_pos",
    "pseudo_beta_fn",
    "torsion_angles_to_frames",
]


def pseudo_beta_fn(
    aatype: Tensor, all_atom_positions: Tensor, all_atom_masks: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    """The positions alone when no mask is given, else positions and mask."""
    positions, mask = pseudo_beta(aatype, all_atom_positions, all_atom_masks)
    return positions if mask is None else (positions, mask)


def torsion_angles_to_frames(r: Rigid, alpha: Tensor, aatype: Tensor, rrgdf: Tensor) -> Rigid:
    """`rrgdf` is `restype_rigid_group_default_frame` as a tensor."""
    return side_chains.torsion_angles_to_frames(r, alpha, aatype, rrgdf)


def frames_and_literature_positions_to_atom14_pos(
    r: Rigid,
    aatype: Tensor,
    default_frames: Tensor,
    group_idx: Tensor,
    atom_mask: Tensor,
    lit_positions: Tensor,
) -> Tensor:
    """The last four are the `residue_constants` tables for each residue type, as tensors."""
    atom_in_group = F.one_hot(group_idx[aatype].long(), default_frames.shape[-3])
    return side_chains.place_atoms(r, atom_in_group, lit_positions[aatype], atom_mask[aatype])
