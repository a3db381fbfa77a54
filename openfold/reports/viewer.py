"""What `assets/viewer.js` draws: structures, turned to face the reader, and their colours."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from openfold.metrics.tm_score import fit, rmsd
from openfold.np.prediction import Prediction
from openfold.np.protein import PDB_CHAIN_IDS, Protein, to_pdb
from openfold.np.residue_constants import atom_order
from openfold.reports.style import BLUE, CHAIN_COLOURS, ERROR_BANDS, GREY, PLDDT_BANDS

View = dict[str, Any]

_CA = atom_order["CA"]
# What the columns of a PDB file hold, once a structure is centred.
_MOST_RESIDUES, _MOST_ATOMS, _FARTHEST = 9999, 99_990, 999.0
_LDDT_RADIUS, _LDDT_TOLERANCES = 15.0, np.array([[0.5], [1.0], [2.0], [4.0]])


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
        plddt = predicted.b_factors[:, _CA]
        model = _model(predicted, plddt if plddt.any() else None, *_errors(predicted, true))
        models.append(model | {"label": "Predicted", "colour": BLUE})
    return {"models": models, "rmsd": deviation, "chainIds": PDB_CHAIN_IDS} if models else None


def choice_view(scenes: list[View]) -> View | None:
    """Superposed views, each with a `name`, among which the reader chooses."""
    if not scenes:
        return None
    return {
        "scenes": scenes,
        "bands": [band._asdict() for band in PLDDT_BANDS],
        "errorBands": [band._asdict() for band in ERROR_BANDS],
        "chainIds": PDB_CHAIN_IDS,
    }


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


def _errors(predicted: Protein, true: Protein | None) -> tuple[np.ndarray, np.ndarray]:
    """Each Cα's distance from the true one, and its lDDT from 0 to 100. NaN where there is none."""
    distances, lddt = np.full((2, len(predicted.aatype)), np.nan)
    if true is None:
        return distances, lddt
    rows = np.flatnonzero(predicted.atom_mask[:, _CA] & true.atom_mask[:, _CA])
    ours, theirs = predicted.atom_positions[rows, _CA], true.atom_positions[rows, _CA]
    distances[rows] = np.linalg.norm(ours - theirs, axis=-1)
    pairs = KDTree(theirs).query_pairs(_LDDT_RADIUS, output_type="ndarray")
    now, was = (np.linalg.norm(ca[pairs[:, 0]] - ca[pairs[:, 1]], axis=-1) for ca in (ours, theirs))
    kept = (np.abs(now - was) < _LDDT_TOLERANCES).mean(0)
    sums, counts = (np.bincount(pairs.ravel(), w, len(rows)) for w in (kept.repeat(2), None))
    lddt[rows] = 100 * sums / np.where(counts, counts, np.nan)
    return distances, lddt


def _model(
    protein: Protein,
    plddt: np.ndarray | None = None,
    distances: np.ndarray | None = None,
    lddt: np.ndarray | None = None,
) -> View:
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

    def column(values: np.ndarray | None) -> list[float | None]:
        known = [math.nan] * length if values is None else values.tolist()
        return [round(value, 1) if math.isfinite(value) else None for value in known]

    columns = (
        chains.tolist(),
        protein.residue_index.tolist(),
        column(None if plddt is None else np.nan_to_num(plddt)),
        np.append(0, breaks.cumsum()).tolist(),
        column(distances),
        column(lddt),
    )
    return {"pdb": to_pdb(drawn), "residues": list(zip(*columns, strict=True))}
