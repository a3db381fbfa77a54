"""Alignment rows as arrays, which the a3m and Stockholm readers share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int64, UInt8

MAX_ALIGNMENT_BYTES = 1 << 30
GAP_LETTER = ord("-")


@dataclass(frozen=True, eq=False)
class AlignedRows:
    """Upper-case ASCII over the query's columns.

    Deletions are sparse: `deletion_counts[i]` residues were removed before the cell whose index
    in the flattened matrix is `deletion_cells[i]`. No cell occurs twice.
    """

    letters: UInt8[np.ndarray, "rows res"]
    deletion_cells: Int64[np.ndarray, " runs"]
    deletion_counts: Int64[np.ndarray, " runs"]
    headers: list[bytes]

    def __len__(self) -> int:
        return len(self.letters)

    @property
    def query(self) -> str:
        return self.letters[0].tobytes().decode()

    def select(self, rows: Int64[np.ndarray, " chosen"]) -> AlignedRows:
        deletions = self.deletions(np.int32)[rows].reshape(-1)
        cells = np.flatnonzero(deletions)
        headers = [self.headers[row] for row in rows]
        return AlignedRows(self.letters[rows], cells, deletions[cells].astype(np.int64), headers)

    def deletions(self, dtype: type[np.integer] = np.uint8) -> np.ndarray:
        matrix = np.zeros(self.letters.size, dtype)
        matrix[self.deletion_cells] = np.minimum(self.deletion_counts, np.iinfo(dtype).max)
        return matrix.reshape(self.letters.shape)


def count_runs(cells: Int64[np.ndarray, " n"]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a sorted array, and how often each occurs."""
    starts = np.flatnonzero(np.diff(cells, prepend=-1))
    return cells[starts], np.diff(starts, append=len(cells))


def split_insertions(
    letters: UInt8[np.ndarray, "rows columns"], keep: Bool[np.ndarray, " columns"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Keep some columns; give row, next kept column and length of each run of other residues."""
    residues = np.flatnonzero((letters > GAP_LETTER) & ~keep)
    rows, columns = np.divmod(residues, len(keep))
    stride = int(keep.sum()) + 1
    cells, counts = count_runs(rows * stride + np.cumsum(keep)[columns])
    return np.compress(keep, letters, axis=1), cells // stride, cells % stride, counts


def with_deletions(
    letters: UInt8[np.ndarray, "rows res"],
    rows: np.ndarray,
    columns: np.ndarray,
    counts: np.ndarray,
    headers: list[bytes],
) -> AlignedRows:
    """Add up runs that meet in one cell. As in AlphaFold, those after the last column are lost."""
    width = letters.shape[1]
    inside = columns < width
    cells, run = np.unique(rows[inside] * width + columns[inside], return_inverse=True)
    totals = np.bincount(run, weights=counts[inside]).astype(np.int64)
    return AlignedRows(letters, cells, totals, headers)


def without_query_gaps(rows: AlignedRows) -> AlignedRows:
    """Aligned FASTA keeps columns that the query lacks; their residues become deletions."""
    keep = rows.letters[0] != GAP_LETTER
    if keep.all():
        return rows
    letters, new_rows, new_columns, new_counts = split_insertions(rows.letters, keep)
    old_rows, old_columns = np.divmod(rows.deletion_cells, len(keep))
    return with_deletions(
        letters,
        np.concatenate([new_rows, old_rows]),
        np.concatenate([new_columns, (np.cumsum(keep) - keep)[old_columns]]),
        np.concatenate([new_counts, rows.deletion_counts]),
        rows.headers,
    )
