"""The identity of two chains: the identities of their best local alignment over the shorter length.

Scores are BLOSUM62's, with gaps "11 and 1". Programs read that in two ways, and several alignments
can share the best score, so the highest count among all of those is taken.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyopal
from jaxtyping import Int64
from scoring_matrices import ScoringMatrix

LETTERS = "ARNDCQEGHILKMFPSTWYVX"
# What a gap's first residue costs to Biopython, and to BLAST. Each further one costs 1.
_GAP_OPENINGS = (11, 12)
# With scores times this and a point for each identity, the best total holds the best score and the
# most identities of any alignment that has it. Below this length it fits 32 bits.
_SCALE = 8192
# Karlin and Altschul's parameters for these scores.
_LAMBDA, _K = 0.267, 0.041
_MAX_E_VALUE = 1e-3
_NEAR_COPY = 0.8
_OTHER_LETTER = re.compile(f"[^{LETTERS}]")

Counts = Int64[np.ndarray, " targets"]


@dataclass(frozen=True, slots=True)
class Likeness:
    identities: int
    score: int
    shorter: int
    longer: int

    @property
    def identity(self) -> float:
        return self.identities / max(self.shorter, 1)

    def is_significant(self, searched_residues: int) -> bool:
        """Whether chance does not explain it. Peptides score too low, but can be near copies."""
        e_value = _K * self.shorter * searched_residues * math.exp(-_LAMBDA * self.score)
        return e_value < _MAX_E_VALUE or self.identities >= _NEAR_COPY * self.longer


def standard_letters(sequence: str) -> str:
    """As the functions here need it."""
    return _OTHER_LETTER.sub("X", sequence.upper()) or "X"


def database_of(sequences: Iterable[str]) -> pyopal.Database:
    return pyopal.Database(sequences, LETTERS)


def compare(first: str, second: str) -> Likeness:
    identities, scores = count_identities(first, database_of([second]), np.array([len(second)]))
    return Likeness(int(identities[0]), int(scores[0]), *sorted((len(first), len(second))))


def count_identities(
    query: str, targets: pyopal.Database, lengths: Counts
) -> tuple[Counts, Counts]:
    """The identities and the score of each target. Between two giants, the most there can be."""
    shorter = np.minimum(lengths, len(query))
    identities, scores = np.zeros((2, len(lengths)), np.int64)
    if len(usual := np.flatnonzero(shorter < _SCALE)):
        part = targets.extract(usual.tolist())
        totals = [_totals(query, part, _SCALE, 1, opening) for opening in _GAP_OPENINGS]
        scores[usual], identities[usual] = np.max(np.divmod(totals, _SCALE), axis=1)
    if len(giants := np.flatnonzero(shorter >= _SCALE)):
        part = targets.extract(giants.tolist())
        scores[giants] = least_score(query, part)
        most = most_score_and_identities(query, part) - scores[giants]
        identities[giants] = np.minimum(most, shorter[giants])
    return identities, scores


def most_score_and_identities(query: str, targets: pyopal.Database) -> Counts:
    """No alignment's score and identities add up to more. Several times faster than counting."""
    return _totals(query, targets, 1, 1, min(_GAP_OPENINGS))


def least_score(query: str, targets: pyopal.Database) -> Counts:
    """The best alignment scores at least this, however the gaps are read."""
    return _totals(query, targets, 1, 0, max(_GAP_OPENINGS))


@cache
def blosum62() -> Int64[np.ndarray, "letters letters"]:
    matrix = ScoringMatrix.from_name("BLOSUM62")
    return np.array([[matrix[a, b] for b in LETTERS] for a in LETTERS], np.int64)


def _totals(query: str, targets: pyopal.Database, scale: int, bonus: int, opening: int) -> Counts:
    results = _aligner(scale, bonus, opening).align(query, targets, mode="score", overflow="simple")
    return np.array([result.score for result in results], np.int64)


@cache
def _aligner(scale: int, bonus: int, opening: int) -> pyopal.Aligner:
    table = blosum62() * scale + bonus * np.eye(len(LETTERS), dtype=np.int64)
    matrix = ScoringMatrix(table.tolist(), LETTERS)
    return pyopal.Aligner(matrix, gap_open=opening * scale, gap_extend=scale)
