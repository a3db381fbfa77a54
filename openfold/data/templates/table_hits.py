"""Giving a hit of a table its sequences, from the query and the structure."""

from __future__ import annotations

import numpy as np

from openfold.data.cache.structures import EntryInfo
from openfold.data.matching import match_homologue
from openfold.data.readers.hit_tables import TableHit
from openfold.data.readers.hits import Hit
from openfold.data.templates.placement import MIN_HOMOLOGY_SCORE, Cause, Rejected, chains_in_order

_MIN_SHARE_OF_IDENTITY = 0.8


def with_sequences(hit: TableHit, sequence: str, named_chain: str, info: EntryInfo) -> Hit:
    """Where the table says, if that gives about the identity that it states; else realigned.

    The check tells the hits of another query, and structures numbered unlike the database.
    """
    chains = [info.sequences[chain_id] for chain_id in chains_in_order(named_chain, info)]
    for chain in chains:
        places = _places(hit, len(sequence), len(chain))
        identical = sum(sequence[i] == chain[j] for i, j in enumerate(places) if j >= 0)
        stated = hit.identity * sum(count for count, _ in hit.runs)
        if identical and identical >= _MIN_SHARE_OF_IDENTITY * stated:
            return _as_hit(hit.name, sequence, chain, places)
    for chain in chains:
        match = match_homologue(sequence, chain)
        if match.score >= MIN_HOMOLOGY_SCORE:
            return _as_hit(hit.name, sequence, chain, match.places)
    raise Rejected(Cause.NOT_AS_LISTED)


def _places(hit: TableHit, length: int, chain_length: int) -> np.ndarray:
    """For each residue of the query, that of the chain; all -1 if the hit passes an end."""
    places, ours, theirs = np.full(length, -1), hit.query_start, hit.template_start
    for count, kind in hit.runs:
        ours, theirs = ours + count * (kind != "D"), theirs + count * (kind != "I")
        if ours > length or theirs > chain_length:
            return np.full(length, -1)
        if kind == "M":
            places[ours - count : ours] = np.arange(theirs - count, theirs)
    return places


def _as_hit(name: str, sequence: str, chain: str, places: np.ndarray) -> Hit:
    pairs = [(i, j) for i, j in enumerate(places.tolist()) if j >= 0]
    query = template = ""
    ours, theirs = pairs[0]
    for i, j in pairs:
        query += sequence[ours:i] + "-" * (j - theirs) + sequence[i]
        template += "-" * (i - ours) + chain[theirs : j + 1]
        ours, theirs = i + 1, j + 1
    return Hit(0, name, len(pairs), None, query, template, *pairs[0], len(sequence))
