"""A user's own structures as templates, aligned to the query in process."""

from __future__ import annotations

from openfold.data.catalog.layouts import Structures
from openfold.data.matching import Match, match_at, match_closely, match_homologue
from openfold.data.readers.structure import read_structure
from openfold.data.records import ChainStructure, Templates
from openfold.data.templates.placement import (
    MIN_RESIDUES,
    Cause,
    Placement,
    Rejected,
    assemble,
    check_atoms,
)
from openfold.errors import InputError

MAX_CUSTOM_FILES = 1000
# Unrelated chains of a few hundred residues reach this BLOSUM62 score about once in a hundred.
MIN_HOMOLOGY_SCORE = 50


class CustomTemplates:
    """Each file offers its best chain. No date or duplicate filter applies: the user chose it."""

    def __init__(self, structures: Structures) -> None:
        entry_ids = structures.table.names()
        if len(entry_ids) > MAX_CUSTOM_FILES:
            raise InputError(
                f"{structures.root}: {len(entry_ids):,} files are too many for custom templates "
                f"(limit {MAX_CUSTOM_FILES:,}). Search a database of them instead."
            )
        blobs = {entry_id: structures.find(entry_id) for entry_id in entry_ids}
        self._chains = {
            entry_id: list(read_structure(blob).chains.values())
            for entry_id, blob in blobs.items()
            if blob
        }
        if not any(self._chains.values()):
            raise InputError(f"{structures.root}: no PDB or mmCIF file with a protein chain")

    def templates(self, sequence: str, count: int) -> Templates:
        placements, rejected = [], []
        for entry_id, chains in self._chains.items():
            try:
                placements.append(_best_chain(entry_id, chains, sequence))
            except Rejected as rejection:
                rejected.append((entry_id, str(rejection)))
        placements.sort(key=lambda placement: -placement.sum_probs)
        return assemble(placements[:count], len(sequence), rejected)


def _best_chain(entry_id: str, chains: list[ChainStructure], sequence: str) -> Placement:
    """The chain with the most identical, resolved residues, which is also its score."""
    candidates = []
    for chain in chains:
        if match := _match(sequence, chain.sequence, alone=len(chains) == 1):
            resolved = chain.mask[match.places[match.places >= 0]].any(axis=1).sum()
            score = resolved * (1 - match.mismatches / match.paired)
            candidates.append(Placement(entry_id, chain, match.places, float(score)))
    if not candidates:
        raise Rejected(Cause.OTHER_SEQUENCE)
    best = max(candidates, key=lambda placement: placement.sum_probs)
    check_atoms(best.chain, best.residues)
    return best


def _match(sequence: str, template: str, alone: bool) -> Match | None:
    close = match_closely(sequence, template)
    if close and close.paired >= min(MIN_RESIDUES, len(sequence)):
        return close
    distant = match_homologue(sequence, template)
    is_related = distant.score >= MIN_HOMOLOGY_SCORE
    if alone and len(sequence) == len(template):
        # A designed sequence on its backbone, or a poly-alanine model, goes by position.
        shifts = {place - i for i, place in enumerate(distant.places.tolist()) if place >= 0}
        if not is_related or shifts == {0}:
            return match_at(sequence, template, 0)
    return distant if is_related else None
