"""Pairing the MSA rows of different chains by species (AlphaFold-Multimer, section 2.1)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from openfold.data.records import Msa

ABSENT = -1
# With more paralogues than this, matching them by rank is guesswork.
_MAX_ROWS_PER_SPECIES = 600


class _SpeciesIndex(NamedTuple):
    """`rows` holds each species' rows in one run, the closest to the query first."""

    rows: np.ndarray
    species: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


def pair_rows(msas: Sequence[Msa], copies: Sequence[int]) -> Int[np.ndarray, "paired entities"]:
    """For each paired row, its row in each entity's MSA, or `ABSENT`.

    The queries come first, then the rows that cover the most chains, then the best hits. Every
    copy counts as a chain, as in DeepMind's code, so the rows of a species that only a repeated
    entity has are "paired" too.
    """
    indexes = [_index_by_species(msa) for msa in msas]
    species = np.unique(np.concatenate([index.species for index in indexes]))
    starts, counts = np.zeros((2, len(species), len(msas)), dtype=np.int64)
    for entity, index in enumerate(indexes):
        where = np.searchsorted(species, index.species)
        starts[where, entity], counts[where, entity] = index.starts, index.counts

    chains = (counts > 0) @ np.asarray(copies)
    usable = (chains > 1) & (counts.max(axis=1) <= _MAX_ROWS_PER_SPECIES)
    pairs = counts.min(axis=1, where=counts > 0, initial=_MAX_ROWS_PER_SPECIES) * usable
    owner = np.repeat(np.arange(len(species)), pairs)
    rank = np.arange(len(owner)) - (np.cumsum(pairs) - pairs)[owner]

    paired = np.full((len(owner), len(msas)), ABSENT)
    for entity, index in enumerate(indexes):
        present = counts[owner, entity] > 0
        paired[present, entity] = index.rows[(starts[owner, entity] + rank)[present]]
    log_row_product = np.log(np.abs(paired)) @ np.asarray(copies)
    order = np.lexsort((log_row_product, -chains[owner]))
    return np.concatenate([np.zeros((1, len(msas)), dtype=paired.dtype), paired[order]])


def _index_by_species(msa: Msa) -> _SpeciesIndex:
    codes = np.zeros(len(msa), dtype=np.uint64) if msa.species is None else msa.species
    rows = 1 + np.flatnonzero(codes[1:])
    identity = np.count_nonzero(msa.tokens == msa.tokens[0], axis=1)
    rows = rows[np.lexsort((-identity[rows], codes[rows]))]
    species, starts, counts = np.unique(codes[rows], return_index=True, return_counts=True)
    return _SpeciesIndex(rows, species, starts, counts)
