"""Choosing templates (supplement 1.2.3) and laying them out over the crop."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from openfold.data.multimer.identity import chain_index, group_copies
from openfold.data.records import ATOMS_PER_RESIDUE, GAP, ChainData, Templates


def random_subset(ranks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Every size from none to all is equally likely."""
    return rng.permutation(ranks)[: rng.integers(len(ranks) + 1)]


def choose_templates(available: int, settings: ConfigDict, rng: np.random.Generator) -> list[int]:
    """Which of a chain's templates, ranked best first, a sample gets."""
    ranks = np.arange(available)
    shuffled = settings.get("shuffle_top_k_prefiltered")
    if shuffled:
        rng.shuffle(ranks[:shuffled])
    ranks = ranks[: settings.max_template_hits]
    if settings.subsample_templates:
        ranks = random_subset(ranks, rng)
    return ranks[: settings.max_templates].tolist()


def template_features(
    chains: Sequence[ChainData],
    crop: Int[np.ndarray, " crop"],
    settings: ConfigDict,
    multimer: bool,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """At least one slot, so that every rank runs the same graph; blank slots are masked."""
    # Copies share their sequence and so their templates.
    source: dict[int, Templates] = {}
    chosen: dict[int, list[int]] = {}
    for copies in group_copies(chains):
        templates = chains[copies[0]].templates
        source |= dict.fromkeys(copies, templates)
        chosen |= dict.fromkeys(copies, choose_templates(len(templates), settings, rng))
    slots = _fill_slots(chosen, multimer)[: settings.max_templates]
    # The multimer model averages over its slots, blank ones included.
    count = max(1, settings.max_templates if multimer else len(slots))

    aatype = np.zeros((count, len(crop)), dtype=np.uint8)
    if not multimer:
        aatype[: len(slots)] = GAP
    positions = np.zeros((count, len(crop), ATOMS_PER_RESIDUE, 3), dtype=np.float32)
    mask = np.zeros(positions.shape[:-1], dtype=bool)
    column_chain = chain_index(chains)
    for slot, contents in enumerate(slots):
        for chain, rank in contents:
            inside = column_chain[crop] == chain
            residues = crop[inside] - np.searchsorted(column_chain, chain)
            aatype[slot, inside] = source[chain].aatype[rank, residues]
            positions[slot, inside] = source[chain].positions[rank, residues]
            mask[slot, inside] = source[chain].mask[rank, residues]
    return {
        "template_aatype": aatype,
        "template_all_atom_positions": positions,
        "template_all_atom_mask": mask,
        "template_mask": np.arange(count) < len(slots),
    }


def _fill_slots(chosen: dict[int, list[int]], multimer: bool) -> list[list[tuple[int, int]]]:
    """The (chain, rank) pairs in each slot.

    The multimer model ignores a slot's distances between chains. A monomer model would believe
    them, so there a slot holds one chain, and the chains take turns.
    """
    per_chain = [[(chain, rank) for rank in ranks] for chain, ranks in sorted(chosen.items())]
    rounds = [[pair for pair in turn if pair] for turn in zip_longest(*per_chain)]
    return rounds if multimer else [[pair] for turn in rounds for pair in turn]
