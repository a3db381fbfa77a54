"""Which chain, which sequence and which copy each residue of a complex belongs to."""

from collections.abc import Sequence

import numpy as np

from openfold.data.records import ChainData


def group_copies(chains: Sequence[ChainData]) -> list[list[int]]:
    """The positions of the chains of each entity (distinct sequence), by first appearance."""
    entities: dict[str, list[int]] = {}
    for position, chain in enumerate(chains):
        entities.setdefault(chain.sequence, []).append(position)
    return list(entities.values())


def multimer_ids(chains: Sequence[ChainData]) -> dict[str, np.ndarray]:
    """Ids count from 1, leaving 0 for padding; `residue_index` restarts in every chain."""
    lengths = [len(chain.sequence) for chain in chains]
    entity, copy = np.zeros((2, len(chains)), dtype=np.int32)
    for number, copies in enumerate(group_copies(chains), start=1):
        entity[copies] = number
        copy[copies] = np.arange(1, len(copies) + 1)
    return {
        "asym_id": chain_index(chains) + 1,
        "entity_id": np.repeat(entity, lengths),
        "sym_id": np.repeat(copy, lengths),
        "residue_index": np.concatenate([np.arange(n, dtype=np.int32) for n in lengths]),
    }


def chain_index(chains: Sequence[ChainData]) -> np.ndarray:
    lengths = [len(chain.sequence) for chain in chains]
    return np.repeat(np.arange(len(chains), dtype=np.int32), lengths)


def gapped_residue_index(chains: Sequence[ChainData], gap: int) -> np.ndarray:
    """A monomer model sees a chain break only as a jump in the numbering."""
    index = chain_index(chains)
    return np.arange(len(index), dtype=np.int32) + gap * index
