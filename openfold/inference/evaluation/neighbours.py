"""lDDT-Cα (Mariani et al., 2013) from lists of neighbours.

`metrics.lddt` scores dense padded batches for training. Here the same true pairs are scored under
many mappings of chains, within and between chains, and a residue that was not predicted (NaN)
loses all its distances.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

_RADIUS = 15.0
_TOLERANCES = np.array([[0.5], [1.0], [2.0], [4.0]])


class Neighbours(NamedTuple):
    """The pairs of residues that are close in the true structure."""

    first: np.ndarray
    second: np.ndarray
    distances: np.ndarray

    @classmethod
    def between(cls, first: np.ndarray, second: np.ndarray) -> "Neighbours":
        in_first, in_second = (np.flatnonzero(np.isfinite(ca[:, 0])) for ca in (first, second))
        pairs = KDTree(first[in_first]).sparse_distance_matrix(
            KDTree(second[in_second]), _RADIUS, output_type="ndarray"
        )
        return cls(in_first[pairs["i"]], in_second[pairs["j"]], pairs["v"])

    @classmethod
    def within(cls, chain: np.ndarray) -> "Neighbours":
        pairs = cls.between(chain, chain)
        return cls(*(column[pairs.first < pairs.second] for column in pairs))

    @property
    def size(self) -> int:
        return len(self.distances)

    def preserved(self, first: np.ndarray, second: np.ndarray) -> float:
        """How many of the distances the predicted Cα keep, as a mean over the four tolerances."""
        predicted = np.linalg.norm(first[self.first] - second[self.second], axis=-1)
        return float((np.abs(predicted - self.distances) < _TOLERANCES).sum() / len(_TOLERANCES))


def lddt(preserved: float, pairs: int) -> float:
    return preserved / pairs if pairs else np.nan
