"""A user's own structures as templates, aligned to the query in process."""

from __future__ import annotations

from openfold.data.catalog.layouts import Structures
from openfold.data.matching import Match, match_at, match_closely, match_homologue
from openfold.data.readers.structure import read_structure
from openfold.data.records import ChainStructure, Templates
from openfold.data.templates.placement import (
    MIN_HOMOLOGY_SCORE,
    MIN_RESIDUES,
    Cause,
    Placement,
    Rejected,
    assemble,
    check_atoms,
)
from openfold.errors import InputError

MAX_CUSTOM_FILES = 1000
_BACKBONE_ONLY = ("G", "A", "X")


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

    def templates(self, sequence: str, count: int, rank: int = 0) -> Templates:
        """`rank` counts the target's earlier chains of the same length."""
        placements, rejected = [], []
        for entry_id, chains in self._chains.items():
            try:
                placements.append(_best_chain(entry_id, chains, sequence, rank))
            except Rejected as rejection:
                rejected.append((entry_id, str(rejection)))
        placements.sort(key=lambda placement: -placement.sum_probs)
        return assemble(placements[:count], len(sequence), rejected)


def _best_chain(entry_id: str, chains: list[ChainStructure], sequence: str, rank: int) -> Placement:
    """The chain with the most identical, resolved residues, which is also its score."""
    candidates, backbone = [], _backbone_for(chains, len(sequence), rank)
    for chain in chains:
        if match := _match(sequence, chain.sequence, by_position=chain is backbone):
            resolved = chain.mask[match.places[match.places >= 0]].any(axis=1).sum()
            score = resolved * (1 - match.mismatches / match.paired)
            candidates.append(Placement(entry_id, chain, match.places, float(score)))
    if not candidates:
        raise Rejected(Cause.OTHER_SEQUENCE)
    best = max(candidates, key=lambda placement: placement.sum_probs)
    check_atoms(best.chain, best.residues)
    return best


def _backbone_for(chains: list[ChainStructure], length: int, rank: int) -> ChainStructure | None:
    """The chain that a design of this length was made for, if the file can be such a backbone."""
    is_one_protein = len({chain.sequence for chain in chains}) == 1
    fitting = [
        chain
        for chain in chains
        if len(chain.sequence) == length and (is_one_protein or _is_mostly_blank(chain.sequence))
    ]
    return fitting[rank % len(fitting)] if fitting else None


def _is_mostly_blank(sequence: str) -> bool:
    """A scaffolded motif keeps its residues among the glycines."""
    return 2 * max(map(sequence.count, _BACKBONE_ONLY)) > len(sequence)


def _match(sequence: str, template: str, by_position: bool) -> Match | None:
    close = match_closely(sequence, template)
    if close and close.paired >= min(MIN_RESIDUES, len(sequence)):
        return close
    distant = match_homologue(sequence, template)
    is_related = distant.score >= MIN_HOMOLOGY_SCORE
    if by_position:
        # A designed sequence on its backbone, or a poly-alanine model, goes by position.
        shifts = {place - i for i, place in enumerate(distant.places.tolist()) if place >= 0}
        if not is_related or shifts == {0}:
            return match_at(sequence, template, 0)
    return distant if is_related else None
