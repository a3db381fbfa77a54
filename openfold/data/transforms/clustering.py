"""Assigning MSA rows to their nearest cluster centre (supplement 1.2.7)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from openfold.data.records import GAP
from openfold.data.transforms.msa import TOKENS

_COLUMNS_PER_SUM = 255  # as many matches as a byte can count
_BYTES_PER_BLOCK = 1 << 18  # two blocks fit the L2 cache


class Members(NamedTuple):
    """Row `rows[i]` counts `1 / ties[i]` towards cluster `clusters[i]`."""

    rows: Int[np.ndarray, " members"]
    clusters: Int[np.ndarray, " members"]
    ties: Int[np.ndarray, " members"]


def agreement(
    tokens: UInt8[np.ndarray, "rows res"], centres: UInt8[np.ndarray, "clusters res"]
) -> Int[np.ndarray, "rows clusters"]:
    """Counts the columns where a row equals a centre. Gaps and mask tokens never agree.

    The usual product of one-hot matrices multiplies by zero 22 times out of 23. Here each token
    looks up which centres share it, and the answers add up in bytes.
    """
    total = np.zeros((len(tokens), len(centres)), dtype=np.int32)
    block_rows = max(1, _BYTES_PER_BLOCK // len(centres))
    for start in range(0, tokens.shape[1], _COLUMNS_PER_SUM):
        window = slice(start, start + _COLUMNS_PER_SUM)
        table = _centres_by_token(centres[:, window])
        # Most rows of a complex's block-diagonal MSA are all gaps in any one window.
        covering = np.flatnonzero((tokens[:, window] < GAP).any(axis=1))
        for first in range(0, len(covering), block_rows):
            rows = covering[first : first + block_rows]
            total[rows] += _sum_lookups(table, tokens[rows, window])
    return total


def _centres_by_token(
    centres: UInt8[np.ndarray, "clusters res"],
) -> UInt8[np.ndarray, "res tokens clusters"]:
    clusters, width = centres.shape
    table = np.zeros((width, TOKENS, clusters), dtype=np.uint8)
    table[np.arange(width), centres, np.arange(clusters)[:, None]] = 1
    table[:, GAP:] = 0
    return table


def _sum_lookups(
    table: UInt8[np.ndarray, "res tokens clusters"], tokens: UInt8[np.ndarray, "rows res"]
) -> UInt8[np.ndarray, "rows clusters"]:
    matches = np.zeros((len(tokens), table.shape[-1]), dtype=np.uint8)
    found = np.empty_like(matches)
    for column_table, column in zip(table, tokens.T.astype(np.intp, order="C"), strict=True):
        column_table.take(column, axis=0, out=found, mode="clip")  # "raise" would copy `out`
        matches += found
    return matches


def assign(
    tokens: UInt8[np.ndarray, "rows res"],
    centres: UInt8[np.ndarray, "clusters res"],
    share_ties: bool,
) -> Members:
    """A tie goes to the first centre (AlphaFold2) or is shared equally (AlphaFold-Multimer)."""
    scores = agreement(tokens, centres)
    if not share_ties:
        rows = np.arange(len(tokens))
        return Members(rows, scores.argmax(axis=1), np.ones_like(rows))
    nearest = scores == scores.max(axis=1, keepdims=True)
    rows, clusters = np.nonzero(nearest)
    return Members(rows, clusters, nearest.sum(axis=1)[rows])
