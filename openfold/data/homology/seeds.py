"""Pairs that are likely to be homologues, in a time that grows with the residues, not the pairs.

Spaced words in a coarse alphabet are sorted. Neighbours in that order that start alike are laid
side by side without gaps, and kept if the stretch around the word scores well.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int64
from scipy.sparse import coo_array, csr_array, triu

from openfold.data.homology.measure import LETTERS, blosum62

_CODES = bytes.maketrans(f"{LETTERS}-".encode(), bytes(range(len(LETTERS) + 1)))
_GROUPS = ("AST", "C", "DN", "EQ", "FYW", "G", "H", "ILMV", "KR", "P")
_NO_GROUP = len(_GROUPS)
_GROUP_OF = np.array(
    [
        next((n for n, g in enumerate(_GROUPS) if letter in g), _NO_GROUP)
        for letter in LETTERS + "-"
    ],
    np.uint8,
)
# The first `_SEED` places must agree. The others bring the most alike together.
_WORDS = (
    (0, 1, 2, 3, 4, 5, 6, 7, 8),
    (0, 1, 3, 4, 7, 8, 10, 11, 12),
    (0, 2, 3, 6, 7, 11, 13, 14, 15),
    (0, 1, 4, 6, 9, 12, 13, 15, 16),
)
_SEED = 6
_BEFORE, _WINDOW = 16, 40
_MIN_SCORE = 42
_PAIRS_PER_STEP = 1 << 15


def likely_pairs(sequences: Sequence[str]) -> Int64[np.ndarray, "pairs 2"]:
    """Indices of sequences, the likeliest pair first."""
    text = _Text(sequences)
    found = csr_array((len(sequences),) * 2, dtype=np.int64)
    for word in _WORDS:
        seeds, places = text.sorted_words(word)
        for distance in (1, 2):
            alike = np.flatnonzero(seeds[distance:] == seeds[:-distance])
            found += text.extend(places[alike], places[alike + distance])
    pairs = coo_array(triu(found + found.T, 1))
    return np.stack(pairs.coords, axis=1).astype(np.int64)[np.argsort(-pairs.data, kind="stable")]


class _Text:
    """Sequences end to end, with padding between them."""

    def __init__(self, sequences: Sequence[str]) -> None:
        gap = "-" * (_WINDOW - _BEFORE)
        text = gap.join(["", *sequences, gap])
        self._codes = np.frombuffer(text.encode().translate(_CODES), np.uint8)
        self._ends = np.cumsum([len(sequence) + len(gap) for sequence in sequences])
        self._windows = np.lib.stride_tricks.sliding_window_view(self._codes, _WINDOW)

    def sorted_words(self, word: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The seed and the place of each word."""
        groups = _GROUP_OF[self._codes]
        count, base = len(groups) - word[-1], _NO_GROUP + 1
        keys, is_whole = np.zeros(count, np.uint32), np.ones(count, bool)
        for rank, offset in enumerate(word):
            keys = keys * base + groups[offset : offset + count]
            if rank < _SEED:
                is_whole &= groups[offset : offset + count] != _NO_GROUP
        places = np.flatnonzero(is_whole).astype(np.uint64)
        both = np.sort(keys[places].astype(np.uint64) << 32 | places)
        return (both >> 32).astype(np.uint32) // base ** (len(word) - _SEED), both.astype(np.uint32)

    def extend(self, places: np.ndarray, their_places: np.ndarray) -> coo_array:
        """For each pair of sequences, the sum of the scores of its good stretches."""
        table = np.pad(blosum62(), (0, 1)).astype(np.int8).ravel()
        scores = np.zeros(len(places), np.int16)
        for start in range(0, len(places), _PAIRS_PER_STEP):
            step = slice(start, start + _PAIRS_PER_STEP)
            cells = self._windows[places[step] - _BEFORE] * np.uint16(len(LETTERS) + 1)
            cells += self._windows[their_places[step] - _BEFORE]
            scores[step] = table.take(cells).sum(axis=1, dtype=np.int16)
        good = scores >= _MIN_SCORE
        pairs = self._ends.searchsorted(places[good]), self._ends.searchsorted(their_places[good])
        shape = (len(self._ends),) * 2
        return coo_array((scores[good].astype(np.int64), pairs), shape=shape)
