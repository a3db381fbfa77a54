"""Wrong structures of every grade, made from true ones."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from openfold.inference.evaluation.scoring import score_prediction
from openfold.reports.structures import write_structure
from tests.reports.example_predictions import prediction_of


def turned(chain, degrees, shift=0.0, start=0, seed=0):
    """The residues from `start` on, turned about the first one's Cα and shifted."""
    axis = np.random.default_rng(seed).normal(size=3)
    rotation = Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    positions, pivot = chain.positions.copy(), chain.positions[start, 1]
    positions[start:] = (positions[start:] - pivot) @ rotation + pivot + shift
    return replace(chain, positions=positions)


def warped(chain, size, seed=0):
    """Residues displaced smoothly, by about `size` Å along each axis."""
    noise = gaussian_filter1d(np.random.default_rng(seed).normal(size=(len(chain.mask), 3)), 2, 0)
    return replace(chain, positions=chain.positions + (size * noise / noise.std())[:, None])


def save(chains, path):
    ids = tuple(chain.chain_id for chain in chains)
    write_structure(prediction_of(chains, chain_ids=ids), path)
    return path


def scores_of(predicted, true, level="chains"):
    return [s for s in score_prediction("target", "model", predicted, true) if s.level == level]
