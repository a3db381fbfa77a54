"""Which residue of one sequence is which residue of another."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Int64

from openfold.data.records import UNKNOWN, decode_tokens, encode_aligned

MIN_IDENTITY = 0.9


@dataclass(frozen=True, eq=False)
class Match:
    """For each residue of a fragment, its place in a sequence, or -1."""

    places: Int64[np.ndarray, " fragment"]
    mismatches: int
    score: float = 0.0

    @property
    def paired(self) -> int:
        return int((self.places >= 0).sum())

    def is_close(self, length: int) -> bool:
        """Whether all but a tenth of `length` residues, or all but one, have their equal."""
        faults = length - self.paired + self.mismatches
        return faults <= max(1, (1 - MIN_IDENTITY) * length + 1e-6) and faults < length


def match_at(fragment: str, sequence: str, start: int) -> Match:
    """Lay the fragment on the sequence without gaps."""
    places = np.arange(start, start + len(fragment))
    places[(places < 0) | (places >= len(sequence))] = -1
    return Match(places, _mismatches(fragment, sequence, places))


def match_exactly(fragment: str, sequence: str, expected_start: int) -> Match | None:
    """Without gaps or mismatches, preferring the expected place to any repeat of it."""
    for start in (expected_start, sequence.find(fragment)):
        match = match_at(fragment, sequence, start)
        if match.paired == len(fragment) and not match.mismatches:
            return match
    return None


def match_closely(fragment: str, sequence: str, expected_start: int = 0) -> Match | None:
    """Match two versions of one protein, which may differ by mutations, tags or a missing loop."""
    if exact := match_exactly(fragment, sequence, expected_start):
        return exact
    candidates = (match_at(fragment, sequence, expected_start), _align(fragment, sequence, False))
    best = max(candidates, key=lambda match: match.paired - match.mismatches)
    return best if best.is_close(min(len(fragment), len(sequence))) else None


def match_ends_free(fragment: str, sequence: str) -> Match:
    """The best alignment when either may overhang the other at both ends."""
    return _align(fragment, sequence, False)


def match_homologue(fragment: str, sequence: str) -> Match:
    """The best local alignment, with BLAST's scores."""
    return _align(fragment, sequence, True)


def _mismatches(fragment: str, sequence: str, places: np.ndarray) -> int:
    """An unknown residue equals any other."""
    paired = places >= 0
    ours, theirs = encode_aligned(fragment)[paired], encode_aligned(sequence)[places[paired]]
    return int(((ours != theirs) & (ours != UNKNOWN) & (theirs != UNKNOWN)).sum())


def _align(fragment: str, sequence: str, distant: bool) -> Match:
    # A gap within a query, which BLOSUM has no letter for, stands for a residue that is not known.
    standard = (decode_tokens(encode_aligned(x)).replace("-", "X") for x in (fragment, sequence))
    places = np.full(len(fragment), -1)
    alignment = next(iter(_aligner(distant).align(*standard)), None)
    if alignment is None:
        return Match(places, 0)
    for (start, end), (target, target_end) in zip(*alignment.aligned, strict=True):
        places[start:end] = np.arange(target, target_end)
    return Match(places, _mismatches(fragment, sequence, places), alignment.score)


@cache
def _aligner(distant: bool) -> Any:
    from Bio import Align  # Slow to import, and most chains need no alignment.

    aligner = Align.PairwiseAligner(mode="local" if distant else "global")
    aligner.substitution_matrix = Align.substitution_matrices.load("BLOSUM62")
    aligner.open_gap_score = -12 if distant else -8
    aligner.extend_gap_score = -1 if distant else -0.1
    if not distant:
        aligner.end_gap_score = 0
    return aligner
