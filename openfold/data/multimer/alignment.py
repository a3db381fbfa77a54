"""One MSA across all chains: paired rows on top, the others in blocks along the diagonal."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from jaxtyping import Bool, Int, UInt8
from ml_collections import ConfigDict

from openfold.data.multimer.identity import chain_index, group_copies
from openfold.data.multimer.pairing import ABSENT, pair_rows
from openfold.data.records import GAP, ChainData, Msa

_EVERY_BLOCK = -1


@dataclass(frozen=True, eq=False)
class Alignment:
    """The MSA that the model samples from, and which of its gaps are only filler."""

    tokens: UInt8[np.ndarray, "rows res"]
    deletions: UInt8[np.ndarray, "rows res"]
    row_block: Int[np.ndarray, " rows"]
    column_block: Int[np.ndarray, " res"]
    lacks_pairs: bool = False

    def aligned(self, rows: Int[np.ndarray, " chosen"]) -> Bool[np.ndarray, "chosen res"]:
        """False off the diagonal, where there is nothing for the masked-MSA loss to predict."""
        block = self.row_block[rows, None]
        return (block == _EVERY_BLOCK) | (block == self.column_block)


def build_alignment(chains: Sequence[ChainData], config: ConfigDict) -> Alignment:
    multimer, common = config.globals.is_multimer, config.data.common
    if len(chains) == 1 and not multimer:
        msa = chains[0].msa
        depth, width = msa.tokens.shape
        return Alignment(msa.tokens, msa.deletions, np.zeros(depth, int), np.zeros(width, int))

    entities = group_copies(chains)
    # The multimer model was trained with copies side by side in one block. A monomer model
    # would read those as perfectly coupled columns, so there each copy has its own block.
    blocks = entities if multimer else [[position] for position in range(len(chains))]
    budget = min(common.max_msa_rows_per_chain, max(2, common.max_msa_rows // len(blocks)))
    sources, paired = _paired_rows(chains, entities)
    top: dict[int, Msa] = {}
    unpaired: dict[int, Msa] = {}
    for copies, source, rows in zip(entities, sources, paired.T, strict=True):
        on_top = _rows_or_gaps(source, rows[: max(1, budget // 2)])
        room = budget - int((on_top.tokens != GAP).any(axis=1).sum())
        rest = _without(chains[copies[0]].msa, source.tokens[rows[rows != ABSENT]], room)
        top |= dict.fromkeys(copies, on_top)
        unpaired |= dict.fromkeys(copies, rest)
    spans_entities = (paired[1:] != ABSENT).sum(axis=1) > 1
    lacks_pairs = len(entities) > 1 and not spans_entities.any()
    return _lay_out(chain_index(chains), blocks, top, unpaired, lacks_pairs)


def _paired_rows(
    chains: Sequence[ChainData], entities: list[list[int]]
) -> tuple[list[Msa], Int[np.ndarray, "paired entities"]]:
    """Each entity's MSA for pairing and its paired rows. A lone entity pairs only its query."""
    firsts = [chains[copies[0]] for copies in entities]
    sources = [
        chain.msa.select(slice(1))
        if chain.pairing_msa is None or len(entities) == 1
        else chain.pairing_msa
        for chain in firsts
    ]
    return sources, pair_rows(sources, [len(copies) for copies in entities])


def _rows_or_gaps(msa: Msa, rows: Int[np.ndarray, " paired"]) -> Msa:
    tokens, deletions = msa.tokens[rows], msa.deletions[rows]
    tokens[rows == ABSENT], deletions[rows == ABSENT] = GAP, 0
    return Msa(tokens, deletions)


def _without(msa: Msa, taken: UInt8[np.ndarray, "taken res"], limit: int) -> Msa:
    """The first `limit` rows that are not among `taken`."""
    seen = {row.tobytes() for row in taken}
    fresh = (number for number, row in enumerate(msa.tokens) if row.tobytes() not in seen)
    return msa.select(np.fromiter(islice(fresh, limit), dtype=np.intp))


def _lay_out(
    column_chain: Int[np.ndarray, " res"],
    blocks: list[list[int]],
    top: dict[int, Msa],
    unpaired: dict[int, Msa],
    lacks_pairs: bool,
) -> Alignment:
    depths = [len(top[0]), *(len(unpaired[block[0]]) for block in blocks)]
    edges = np.cumsum(depths)
    tokens = np.full((edges[-1], len(column_chain)), GAP, dtype=np.uint8)
    deletions = np.zeros_like(tokens)
    column_block = np.zeros_like(column_chain)
    for number, block in enumerate(blocks):
        below = slice(edges[number], edges[number + 1])
        for chain in block:
            columns = slice(*np.searchsorted(column_chain, [chain, chain + 1]))
            column_block[columns] = number
            for rows, msa in ((slice(edges[0]), top[chain]), (below, unpaired[chain])):
                tokens[rows, columns], deletions[rows, columns] = msa.tokens, msa.deletions
    row_block = np.repeat([_EVERY_BLOCK, *range(len(blocks))], depths)
    return Alignment(tokens, deletions, row_block, column_block, lacks_pairs)
