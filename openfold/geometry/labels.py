"""What the losses need to know of a true structure, under upstream's feature names.

Every function takes `aatype` [*, res], atom37 `positions` [*, res, 37, 3] and their `mask`.
"""

import numpy as np
from torch import Tensor

from openfold.geometry.atoms import atom14_masks, pseudo_beta, take_atoms
from openfold.geometry.rigid import Rigid
from openfold.geometry.tables import Table
from openfold.geometry.torsions import torsion_angles
from openfold.np import residue_constants as rc


def _group_tables() -> tuple[Table, Table]:
    """The three atoms that fix each rigid group's frame, and which groups a residue has."""
    slots, exists = np.zeros((21, 8, 3), np.int64), np.zeros((21, 8))
    for row, name in enumerate(rc.resnames):
        chis = {4 + i: atoms[1:] for i, atoms in enumerate(rc.chi_angles_atoms.get(name, []))}
        for group, atoms in {0: ["C", "CA", "N"], 3: ["CA", "C", "O"], **chis}.items():
            slots[row, group], exists[row, group] = [rc.atom_order[atom] for atom in atoms], 1
    return Table(slots.reshape(21, 24)), Table(exists)


_GROUP_ATOMS, _GROUP_EXISTS = _group_tables()
_ambiguous_groups = np.pad(rc.chi_pi_periodic, ((0, 0), (4, 0)))
_GROUP_IS_AMBIGUOUS = Table(_ambiguous_groups)
# Half turns, as signs on the columns of 4 x 4 frames. The backbone's, about y, puts C on +x.
_FLIP_BACKBONE = Table(np.where(np.arange(8)[:, None, None] == 0, [-1.0, 1, -1, 1], 1))
_FLIP_AMBIGUOUS = Table(np.where(_ambiguous_groups[..., None, None], [1.0, -1, -1, 1], 1))
_OTHER_NAME = Table(rc.restype_atom14_ambiguous_atoms_swap_idx)
_ATOM_IS_AMBIGUOUS = Table(rc.restype_atom14_ambiguous_atoms)


def atom14_labels(aatype: Tensor, positions: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """`atom14_masks`, and the true atoms in that layout under both namings of symmetric atoms."""
    labels = atom14_masks(aatype)
    slots, other_name = labels["residx_atom14_to_atom37"], _OTHER_NAME[aatype]
    exists = labels["atom14_atom_exists"] * mask.gather(-1, slots)
    atom14 = take_atoms(positions, slots) * exists.unsqueeze(-1)
    return labels | {
        "atom14_gt_exists": exists,
        "atom14_gt_positions": atom14,
        "atom14_alt_gt_exists": exists.gather(-1, other_name),
        "atom14_alt_gt_positions": take_atoms(atom14, other_name),
        "atom14_atom_is_ambiguous": _ATOM_IS_AMBIGUOUS[aatype],
    }


def rigid_group_labels(aatype: Tensor, positions: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """The true frames [*, res, 8, 4, 4] of the rigid groups, under both namings."""
    slots, group_exists = _GROUP_ATOMS[aatype], _GROUP_EXISTS[aatype]
    frames = Rigid.from_3_points(*take_atoms(positions, slots).unflatten(-2, (8, 3)).unbind(-2))
    matrices = frames.to_tensor_4x4() * _FLIP_BACKBONE.beside(positions)
    resolved = mask.gather(-1, slots).unflatten(-1, (8, 3)).amin(-1)
    return {
        "rigidgroups_gt_frames": matrices,
        "rigidgroups_alt_gt_frames": matrices * _FLIP_AMBIGUOUS[aatype],
        "rigidgroups_gt_exists": group_exists * resolved,
        "rigidgroups_group_exists": group_exists,
        "rigidgroups_group_is_ambiguous": _GROUP_IS_AMBIGUOUS[aatype],
    }


def structure_labels(aatype: Tensor, positions: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Every label that the losses take, apart from the atom37 arrays themselves."""
    positions, mask = positions.float(), mask.float()
    groups = rigid_group_labels(aatype, positions, mask)
    torsions = torsion_angles(aatype, positions, mask)
    beta, beta_mask = pseudo_beta(aatype, positions, mask)
    return {
        **atom14_labels(aatype, positions, mask),
        **groups,
        "backbone_rigid_tensor": groups["rigidgroups_gt_frames"][..., 0, :, :],
        "backbone_rigid_mask": groups["rigidgroups_gt_exists"][..., 0],
        "chi_angles_sin_cos": torsions["torsion_angles_sin_cos"][..., 3:, :],
        "chi_mask": torsions["torsion_angles_mask"][..., 3:],
        "pseudo_beta": beta,
        "pseudo_beta_mask": beta_mask,
    }
