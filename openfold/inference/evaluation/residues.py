"""Which residue of a predicted chain stands for which residue of a true one."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from Bio.Align import PairwiseAligner

from openfold.data.records import ChainStructure
from openfold.np.residue_constants import atom_order

CA = atom_order["CA"]
MIN_IDENTITY = 0.8  # over the aligned residues
_MIN_COVERAGE = 0.5  # of the shorter chain

# Free end gaps let tags and unresolved ends overhang; a missing loop is one cheap gap.
_ALIGNER = PairwiseAligner(
    mode="global",
    match_score=2,
    mismatch_score=-1,
    open_gap_score=-4,
    extend_gap_score=-0.01,
    end_gap_score=0,
)


class ResidueMatch(NamedTuple):
    """`atoms` is the prediction on the true chain's residues, NaN where it has none."""

    atoms: np.ndarray
    mismatches: int


def atoms_of(chain: ChainStructure) -> np.ndarray:
    """[res, 37, 3], with NaN for an absent atom."""
    return np.where(chain.mask[..., None], chain.positions.astype(np.float64), np.nan)


def match_residues(predicted: ChainStructure, true: ChainStructure) -> ResidueMatch | None:
    """None unless the chains are the same protein and share a Cα. Numbering plays no part."""
    in_predicted, in_true, mismatches = _align(predicted.sequence, true.sequence)
    shorter = min(len(predicted.sequence), len(true.sequence))
    if (
        len(in_true) < _MIN_COVERAGE * shorter
        or len(in_true) - mismatches < MIN_IDENTITY * len(in_true)
        or not (predicted.mask[in_predicted, CA] & true.mask[in_true, CA]).any()
    ):
        return None
    atoms = np.full(true.positions.shape, np.nan)
    atoms[in_true] = atoms_of(predicted)[in_predicted]
    return ResidueMatch(atoms, mismatches)


@lru_cache(maxsize=256)
def _align(first: str, second: str) -> tuple[np.ndarray, np.ndarray, int]:
    if first == second:
        return np.arange(len(first)), np.arange(len(first)), 0
    indices = _ALIGNER.align(first, second)[0].indices
    in_first, in_second = indices[:, (indices >= 0).all(0)]
    letters = [(first[i], second[j]) for i, j in zip(in_first, in_second, strict=True)]
    return in_first, in_second, sum(a != b and "X" not in (a, b) for a, b in letters)
