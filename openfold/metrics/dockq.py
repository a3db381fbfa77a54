"""DockQ (Basu and Wallner, 2016) of one interface between two protein chains.

Chains are atom37 positions over the true chain's residues, NaN where there is no atom.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from openfold.metrics.tm_score import fit, fitted_rmsd, rmsd
from openfold.np.residue_constants import atom_order

Atoms = Float[np.ndarray, "res 37 3"]

_CONTACT_DISTANCE = 5.0
_INTERFACE_DISTANCE = 10.0
_INTERFACE_RMSD_SCALE = 1.5
_LIGAND_RMSD_SCALE = 8.5
_BACKBONE = [atom_order[name] for name in ("N", "CA", "C", "O")]


class Docking(NamedTuple):
    dockq: float
    fnat: float  # share of the true contacts that are predicted
    irmsd: float  # of the backbone near the interface
    lrmsd: float  # of the smaller chain's backbone, when the larger is superposed


def dockq(predicted: tuple[Atoms, Atoms], true: tuple[Atoms, Atoms]) -> Docking | None:
    """None if the true chains do not touch."""
    contacts = _residue_pairs(*true, _CONTACT_DISTANCE)
    if not contacts.any():
        return None
    fnat = float(_residue_pairs(*predicted, _CONTACT_DISTANCE)[contacts].mean())

    # Only residues that both structures have can be superposed.
    shared = [
        _resolved(mine) & _resolved(theirs) for mine, theirs in zip(predicted, true, strict=True)
    ]
    near = _residue_pairs(*true, _INTERFACE_DISTANCE) & np.outer(*shared)
    interface = np.concatenate([near.any(1), near.any(0)])
    irmsd = np.inf
    if interface.any():
        irmsd = fitted_rmsd(
            *_backbones(np.concatenate(predicted)[interface], np.concatenate(true)[interface])
        )

    receptor, ligand = (0, 1) if _resolved(true[0]).sum() > _resolved(true[1]).sum() else (1, 0)
    rotation, shift = fit(*_backbones(predicted[receptor], true[receptor]))
    predicted_ligand, true_ligand = _backbones(predicted[ligand], true[ligand])
    lrmsd = rmsd(predicted_ligand @ rotation + shift, true_ligand)

    interface_term = 1 / (1 + (irmsd / _INTERFACE_RMSD_SCALE) ** 2)
    ligand_term = 1 / (1 + (lrmsd / _LIGAND_RMSD_SCALE) ** 2)
    return Docking((fnat + interface_term + ligand_term) / 3, fnat, irmsd, lrmsd)


def _resolved(chain: Atoms) -> np.ndarray:
    return np.isfinite(chain[..., 0]).any(-1)


def _residue_pairs(first: Atoms, second: Atoms, distance: float) -> np.ndarray:
    """[res of first, res of second]: whether any two of their atoms are within `distance`."""
    in_first, in_second = np.isfinite(first[..., 0]), np.isfinite(second[..., 0])
    atoms = KDTree(first[in_first]).sparse_distance_matrix(
        KDTree(second[in_second]), distance, output_type="ndarray"
    )
    pairs = np.zeros((len(first), len(second)), bool)
    pairs[in_first.nonzero()[0][atoms["i"]], in_second.nonzero()[0][atoms["j"]]] = True
    return pairs


def _backbones(predicted: Atoms, true: Atoms) -> tuple[np.ndarray, np.ndarray]:
    predicted, true = predicted[:, _BACKBONE], true[:, _BACKBONE]
    in_both = np.isfinite(predicted[..., 0] + true[..., 0])
    return predicted[in_both], true[in_both]
