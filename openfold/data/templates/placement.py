"""Laying a template chain on a query, and the filters that a hit must pass (supplement 1.2.3)."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from jaxtyping import Int

from openfold.data.cache.structures import EntryInfo
from openfold.data.matching import Match, match_at, match_closely, match_exactly
from openfold.data.readers.hits import Hit
from openfold.data.records import ATOMS_PER_RESIDUE, GAP, ChainStructure, Templates, encode_aligned
from openfold.np.residue_constants import atom_order

MIN_ALIGNED_SHARE = 0.1
MIN_RESIDUES = 10
MAX_DUPLICATE_SHARE = 0.95
MIN_ATOMS = 5
MAX_CA_STEP = 150.0  # Å
# Unrelated chains of a few hundred residues reach this BLOSUM62 score about once in a hundred.
MIN_HOMOLOGY_SCORE = 50


class Cause(StrEnum):
    """Why a hit is not used."""

    SMALL_SHARE = "covers a tenth of the query or less"
    SHORT = "under 10 residues"
    DUPLICATE = "a copy of the query"
    OTHER_QUERY = "found for another query"
    OWN_ENTRY = "the target's own entry"
    WITHDRAWN = "obsolete, with no successor"
    TOO_NEW = "released too late"
    MISSING = "structure not in the template folder"
    UNREADABLE = "unreadable structure"
    OTHER_SEQUENCE = "no chain of the structure has its sequence"
    NOT_AS_LISTED = "does not align to the query as the table says"
    NO_ATOMS = "under 5 resolved atoms"
    TORN = "neighbouring residues over 150 Å apart"


class Rejected(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.value)


@dataclass(frozen=True, eq=False)
class Placement:
    """`residues` gives, for each residue of the query, that of the chain, or -1."""

    entry_id: str
    chain: ChainStructure
    residues: Int[np.ndarray, " res"]
    sum_probs: float


def check_hit(hit: Hit, sequence: str) -> None:
    """The filters that need no structure."""
    fragment = hit.template.replace("-", "")
    if hit.aligned_cols / len(sequence) <= MIN_ALIGNED_SHARE:
        raise Rejected(Cause.SMALL_SHARE)
    if len(fragment) < MIN_RESIDUES:
        raise Rejected(Cause.SHORT)
    if fragment in sequence and len(fragment) / len(sequence) > MAX_DUPLICATE_SHARE:
        raise Rejected(Cause.DUPLICATE)


def match_query(hit: Hit, sequence: str) -> Match:
    """By position if the lengths agree, so that a wild type's hits serve its mutants."""
    fragment = hit.query.replace("-", "")
    if hit.query_length == len(sequence):
        match = match_at(fragment, sequence, hit.query_start)
        if 2 * match.mismatches <= len(fragment):
            return match
    elif fragment.strip("X") and (close := match_closely(fragment, sequence, hit.query_start)):
        return close
    raise Rejected(Cause.OTHER_QUERY)


def chains_in_order(named_chain: str, info: EntryInfo) -> list[str]:
    """A chain of each sequence: the author's of that name, the label's, then the others."""
    order = sorted(info.sequences, key=lambda c: (c != named_chain, info.labels[c] != named_chain))
    first_with = {info.sequences[chain_id]: chain_id for chain_id in reversed(order)}
    return [chain_id for chain_id in order if first_with[info.sequences[chain_id]] == chain_id]


def match_chain(hit: Hit, named_chain: str, info: EntryInfo) -> tuple[str, Match]:
    """The chain that has the hit's sequence."""
    fragment, candidates = hit.template.replace("-", ""), chains_in_order(named_chain, info)
    for matcher in (match_exactly, match_closely):
        for chain_id in candidates:
            match = matcher(fragment, info.sequences[chain_id], hit.template_start)
            if match and match.paired >= min(MIN_RESIDUES, len(fragment) - 1):
                return chain_id, match
    raise Rejected(Cause.OTHER_SEQUENCE)


def compose(hit: Hit, on_query: Match, on_chain: Match, length: int) -> Int[np.ndarray, " res"]:
    """Query residue to column of the hit to residue of the chain."""
    in_query = np.frombuffer(hit.query.encode(), np.uint8) != ord("-")
    in_template = np.frombuffer(hit.template.encode(), np.uint8) != ord("-")
    query_places = on_query.places[in_template[in_query]]
    chain_places = on_chain.places[in_query[in_template]]
    residues = np.full(length, -1)
    residues[query_places[query_places >= 0]] = chain_places[query_places >= 0]
    return residues


def check_atoms(chain: ChainStructure, residues: Int[np.ndarray, " res"]) -> None:
    if chain.mask[residues[residues >= 0]].sum() < MIN_ATOMS:
        raise Rejected(Cause.NO_ATOMS)
    positions, resolved = chain.positions[:, atom_order["CA"]], chain.mask[:, atom_order["CA"]]
    steps = np.linalg.norm(np.diff(positions, axis=0), axis=-1)
    if (steps[resolved[1:] & resolved[:-1]] > MAX_CA_STEP).any():
        raise Rejected(Cause.TORN)


def assemble(
    placements: list[Placement], length: int, rejected: list[tuple[str, str]]
) -> Templates:
    shape = (len(placements), length, ATOMS_PER_RESIDUE)
    aatype = np.full(shape[:2], GAP, np.uint8)
    positions, mask = np.zeros((*shape, 3), np.float32), np.zeros(shape, bool)
    for slot, placement in enumerate(placements):
        covered = np.flatnonzero(placement.residues >= 0)
        chain, residues = placement.chain, placement.residues[covered]
        aatype[slot, covered] = encode_aligned(chain.sequence)[residues]
        positions[slot, covered] = chain.positions[residues]
        mask[slot, covered] = chain.mask[residues]
    return Templates(
        aatype,
        positions,
        mask,
        np.array([placement.sum_probs for placement in placements], np.float32),
        tuple(f"{p.entry_id}_{p.chain.chain_id}" for p in placements),
        tuple(rejected),
    )
