"""The atom14 and atom37 layouts, and the atom that stands for a residue in distograms."""

from collections.abc import Mapping
from typing import overload

import torch
from jaxtyping import Float, Int
from torch import Tensor

from openfold.geometry.tables import Table
from openfold.np import residue_constants as rc

CA = rc.atom_order["CA"]  # the same slot in both layouts, as are N and C
_CB = rc.atom_order["CB"]

ATOM14_EXISTS = Table(rc.restype_atom14_mask)
_ATOM37_EXISTS = Table(rc.restype_atom37_mask)
_ATOM14_TO_ATOM37 = Table(rc.RESTYPE_ATOM14_TO_ATOM37)
_ATOM37_TO_ATOM14 = Table(rc.RESTYPE_ATOM37_TO_ATOM14)


def atom14_masks(aatype: Int[Tensor, "*batch res"]) -> dict[str, Tensor]:
    """Which atoms each residue has in the two layouts, and the maps between them."""
    return {
        "atom14_atom_exists": ATOM14_EXISTS[aatype],
        "atom37_atom_exists": _ATOM37_EXISTS[aatype],
        "residx_atom14_to_atom37": _ATOM14_TO_ATOM37[aatype],
        "residx_atom37_to_atom14": _ATOM37_TO_ATOM14[aatype],
    }


def take_atoms(
    positions: Float[Tensor, "... res atoms channel"], slots: Int[Tensor, "... res taken"]
) -> Float[Tensor, "... res taken channel"]:
    """The atoms in `slots` of each residue. `positions` may have more leading axes."""
    index = slots.long().unsqueeze(-1).expand(*positions.shape[:-2], -1, positions.shape[-1])
    return positions.gather(-2, index)


def atom14_to_atom37(
    atom14: Float[Tensor, "... res 14 3"], batch: Mapping[str, Tensor]
) -> Float[Tensor, "... res 37 3"]:
    """`batch` holds the result of `atom14_masks`. Absent atoms are zero."""
    atom37 = take_atoms(atom14, batch["residx_atom37_to_atom14"])
    return atom37 * batch["atom37_atom_exists"].unsqueeze(-1)


@overload
def pseudo_beta(aatype: Tensor, positions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]: ...
@overload
def pseudo_beta(aatype: Tensor, positions: Tensor, mask: None = None) -> tuple[Tensor, None]: ...
def pseudo_beta(
    aatype: Tensor, positions: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Position and mask of each residue's CB, or CA for glycine, from atom37 arrays."""
    is_glycine = aatype == rc.restype_order["G"]
    xyz = torch.where(is_glycine.unsqueeze(-1), positions[..., CA, :], positions[..., _CB, :])
    return xyz, None if mask is None else torch.where(is_glycine, mask[..., CA], mask[..., _CB])
