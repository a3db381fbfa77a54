"""Residue crops: supplement 1.2.8, and Algorithms 1 and 2 of AlphaFold-Multimer.

Each function returns the positions to keep, in order, for an input longer than `size`.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

Crop = Int[np.ndarray, " crop"]


def chain_crop(length: int, size: int, clamped: bool, rng: np.random.Generator) -> Crop:
    """One stretch of a chain; samples with unclamped FAPE lean towards the N-terminus."""
    last_start = length - size
    if not clamped:
        last_start -= int(rng.integers(last_start + 1))
    return rng.integers(last_start + 1) + np.arange(size)


def contiguous_crop(lengths: Sequence[int], size: int, rng: np.random.Generator) -> Crop:
    """One stretch of each chain, possibly empty, `size` residues in all."""
    offsets = np.cumsum([0, *lengths])
    budget, unvisited = size, sum(lengths)
    stretches = []
    for chain in rng.permutation(len(lengths)):
        length = lengths[chain]
        unvisited -= length
        taken = int(rng.integers(max(0, budget - unvisited), min(budget, length) + 1))
        budget -= taken
        stretches.append(offsets[chain] + rng.integers(length - taken + 1) + np.arange(taken))
    return np.sort(np.concatenate(stretches))


def spatial_crop(
    ca: Float[np.ndarray, "res 3"],
    resolved: Bool[np.ndarray, " res"],
    chain_index: Int[np.ndarray, " res"],
    size: int,
    threshold: float,
    rng: np.random.Generator,
) -> Crop | None:
    """The residues nearest to a random interface residue; None if no two chains touch."""
    known = np.flatnonzero(resolved)
    pairs = known[KDTree(ca[known]).query_pairs(threshold, output_type="ndarray")]
    interface = np.unique(pairs[chain_index[pairs[:, 0]] != chain_index[pairs[:, 1]]])
    if not len(interface):
        return None
    distance = np.linalg.norm(ca - ca[rng.choice(interface)], axis=-1)
    return np.sort(np.argsort(np.where(resolved, distance, np.inf), kind="stable")[:size])
