"""What `assets/viewer.js` draws: structures, turned to face the reader, and their colours."""

from dataclasses import replace
from typing import Any

import numpy as np

from openfold.metrics.tm_score import fit, rmsd
from openfold.np.prediction import Prediction
from openfold.np.protein import PDB_CHAIN_IDS, Protein, to_pdb
from openfold.np.residue_constants import atom_order
from openfold.reports.style import BLUE, CHAIN_COLOURS, GREY, PLDDT_BANDS

View = dict[str, Any]

_CA = atom_order["CA"]
# What the columns of a PDB file hold, once a structure is centred.
_MOST_RESIDUES, _MOST_ATOMS, _FARTHEST = 9999, 99_990, 999.0


def confidence_view(prediction: Prediction) -> View | None:
    """None if there is nothing that can be drawn."""
    protein = _finite_part(prediction.protein)
    if protein is None:
        return None
    return {
        "models": [_model(_moved(protein, *_facing(protein)), prediction.plddt)],
        "bands": [band._asdict() for band in PLDDT_BANDS],
        "chainIds": prediction.chain_ids,
        "chainColours": CHAIN_COLOURS,
    }


def superposed_view(predicted: Protein | None, true: Protein | None) -> View | None:
    """The prediction fitted onto the truth by their Cα atoms, or whichever can be drawn."""
    predicted, true = _finite_part(predicted), _finite_part(true)
    models, deviation = [], None
    if true is not None:
        true = _moved(true, *_facing(true))
        models.append(_model(true) | {"label": "True", "colour": GREY})
    if predicted is not None:
        predicted, deviation = _superposed(_moved(predicted, *_facing(predicted)), true)
        models.append(_model(predicted) | {"label": "Predicted", "colour": BLUE})
    return {"models": models, "rmsd": deviation, "chainIds": PDB_CHAIN_IDS} if models else None


def _finite_part(protein: Protein | None) -> Protein | None:
    if protein is None:
        return None
    mask = (protein.atom_mask > 0.5) & np.isfinite(protein.atom_positions).all(-1)
    if not mask[:, _CA].any() or len(mask) > _MOST_RESIDUES or mask.sum() > _MOST_ATOMS:
        return None
    positions = np.where(mask[..., None], protein.atom_positions, 0).astype(np.float64)
    return replace(protein, atom_positions=positions, atom_mask=mask)


def _facing(protein: Protein) -> tuple[np.ndarray, np.ndarray]:
    """The rotation and shift that centre a structure and lay its long axes on the screen."""
    points = protein.atom_positions[protein.atom_mask]
    centre = points.mean(0)
    axes = np.linalg.eigh((points - centre).T @ (points - centre))[1][:, ::-1]
    rotation = axes * np.sign(np.linalg.det(axes))
    return rotation, -centre @ rotation


def _moved(protein: Protein, rotation: np.ndarray, shift: np.ndarray) -> Protein:
    return replace(protein, atom_positions=protein.atom_positions @ rotation + shift)


def _superposed(predicted: Protein, true: Protein | None) -> tuple[Protein, float | None]:
    if true is None or not (shared := predicted.atom_mask[:, _CA] & true.atom_mask[:, _CA]).any():
        return predicted, None
    target = true.atom_positions[shared, _CA]
    predicted = _moved(predicted, *fit(predicted.atom_positions[shared, _CA], target))
    return predicted, rmsd(predicted.atom_positions[shared, _CA], target)


def _model(protein: Protein, plddt: np.ndarray | None = None) -> View:
    """One PDB chain numbered from 0, so that each atom's residue number is a row of `residues`."""
    length = len(protein.aatype)
    chains = np.zeros(length, int) if protein.chain_index is None else protein.chain_index
    breaks = (np.diff(chains) != 0) | (np.diff(protein.residue_index) != 1)
    drawn = Protein(
        atom_positions=protein.atom_positions,
        aatype=protein.aatype,
        atom_mask=protein.atom_mask & (np.abs(protein.atom_positions) < _FARTHEST).all(-1),
        residue_index=np.arange(length),
        b_factors=np.zeros(protein.atom_mask.shape),
    )
    columns = (
        chains.tolist(),
        protein.residue_index.tolist(),
        [None] * length if plddt is None else np.nan_to_num(plddt).astype(float).round(1).tolist(),
        np.append(0, breaks.cumsum()).tolist(),
    )
    return {"pdb": to_pdb(drawn), "residues": list(zip(*columns, strict=True))}
