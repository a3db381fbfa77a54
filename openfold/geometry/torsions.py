"""The seven torsion angles of a residue: pre-omega, phi, psi and chi1 to chi4."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from openfold.geometry.atoms import take_atoms
from openfold.geometry.rigid import Rigid
from openfold.geometry.tables import Table
from openfold.geometry.vectors import normalize
from openfold.np import residue_constants as rc

# The previous residue's CA and C are appended to a residue's own 37 atoms.
_SLOTS = rc.atom_order | {"-CA": 37, "-C": 38}
_BACKBONE_TORSIONS = [["-CA", "-C", "N", "CA"], ["-C", "N", "CA", "C"], ["N", "CA", "C", "O"]]


def _torsion_tables() -> tuple[Table, Table]:
    slots, exists = np.zeros((21, 7, 4), np.int64), np.zeros((21, 7))
    for row, name in enumerate(rc.resnames):
        for i, atoms in enumerate(_BACKBONE_TORSIONS + rc.chi_angles_atoms.get(name, [])):
            slots[row, i], exists[row, i] = [_SLOTS[atom] for atom in atoms], 1
    return Table(slots.reshape(21, 28)), Table(exists)


_ATOMS, _EXISTS = _torsion_tables()
# Psi is measured to O, which lies half a turn from the next residue's N.
_PSI_SIGN = Table(np.array([1.0, 1, -1, 1, 1, 1, 1])[:, None])
# -1 for the torsions where a half turn gives the same structure, else 1.
HALF_TURN_SIGN = Table(1 - 2 * np.pad(rc.chi_pi_periodic, ((0, 0), (3, 0)))[..., None])


def _with_previous_residue(atoms: Tensor) -> Tensor:
    previous = F.pad(atoms[..., :-1, 1:3, :], (0, 0, 0, 0, 1, 0))
    return torch.cat([atoms, previous], dim=-2)


def torsion_angles(
    aatype: Int[Tensor, "*batch res"],
    positions: Float[Tensor, "*batch res 37 3"],
    mask: Float[Tensor, "*batch res 37"],
) -> dict[str, Tensor]:
    """Sines and cosines [*, res, 7, 2], the same under the other atom naming, and their mask.

    As in AlphaFold, whose template features depend on it, a masked angle is not set to zero.
    """
    aatype = aatype.clamp(max=rc.unk_restype_index)  # templates have gaps too
    atoms = torch.cat([positions.float(), mask.float().unsqueeze(-1)], dim=-1)
    atoms = take_atoms(_with_previous_residue(atoms), _ATOMS[aatype]).unflatten(-2, (7, 4))
    first, second, third, fourth = atoms[..., :3].unbind(-2)
    local = Rigid.from_3_points(second, third, first).invert_apply(fourth)
    sin_cos = normalize(local[..., 1:].flip(-1), 1e-8) * _PSI_SIGN.beside(local)
    return {
        "torsion_angles_sin_cos": sin_cos,
        "alt_torsion_angles_sin_cos": sin_cos * HALF_TURN_SIGN[aatype],
        "torsion_angles_mask": atoms[..., 3].amin(-1) * _EXISTS[aatype],
    }
