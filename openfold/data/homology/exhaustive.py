"""Every sequence above an identity to a query, with none missed.

Each pair is aligned in full. Two fast scores bound its identities from above, and only the pairs
that they do not clear have their identities counted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Bool

from openfold.data.homology import measure
from openfold.data.homology.measure import Likeness
from openfold.data.parallel import parallel_map

Hits = dict[int, Likeness]
Result = TypeVar("Result")

_FIRST_BLOCK = 64
_CELLS_PER_WORKER = 2e9


class Targets:
    """Sequences to search, in `standard_letters`. Hits are keyed by their indices."""

    def __init__(self, sequences: Sequence[str]) -> None:
        self._database = measure.database_of(sequences)
        self._lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        self._by_length = np.argsort(self._lengths, kind="stable")
        self.residues = int(self._lengths.sum())

    def above(
        self, query: str, identity: float, among: Bool[np.ndarray, " targets"] | None = None
    ) -> Hits:
        indices = self._by_length if among is None else self._by_length[among[self._by_length]]
        return self._search(query, identity, indices)

    def nearest_and_above(self, query: str, identity: float) -> Hits:
        """As `above`, but the nearest target is among the hits however far it is."""
        hits: Hits = {}
        floor = -1.0
        for indices in self._growing_blocks():
            hits |= (found := self._search(query, floor, indices))
            floor = min(identity, max([floor, *(hit.identity for hit in found.values())]))
        return hits

    def for_each(
        self, search: Callable[[int], Result], queries: Sequence[str], workers: int
    ) -> list[Result]:
        """`search` of each query's index, in as many processes as the work repays."""
        cells = self.residues * sum(map(len, queries))
        workers = min(workers, 1 + int(cells / _CELLS_PER_WORKER))
        return list(parallel_map(search, range(len(queries)), workers, "Aligning"))

    def _growing_blocks(self) -> Iterator[np.ndarray]:
        """Short targets reach the highest identities by chance, and so raise the floor early."""
        start = 0
        while start < len(self._by_length):
            yield self._by_length[start : 2 * start + _FIRST_BLOCK]
            start = 2 * start + _FIRST_BLOCK

    def _search(self, query: str, floor: float, indices: np.ndarray) -> Hits:
        most = np.zeros(len(self._lengths), np.int64)
        shorter = np.minimum(self._lengths, len(query))
        for sign, bound in ((1, measure.most_score_and_identities), (-1, measure.least_score)):
            most[indices] += sign * bound(query, self._database.extract(indices.tolist()))
            indices = indices[most[indices] / shorter[indices] > floor]
        part, lengths = self._database.extract(indices.tolist()), self._lengths[indices]
        identities, scores = measure.count_identities(query, part, lengths)
        facts = [indices, identities, scores, shorter[indices], np.maximum(lengths, len(query))]
        rows = np.stack(facts, axis=1)[identities / shorter[indices] > floor]
        return {index: Likeness(*rest) for index, *rest in rows.tolist()}
