"""Stockholm alignments whose first row is the query, as jackhmmer writes them."""

from __future__ import annotations

import string

import numpy as np

from openfold.data.readers.blob import Blob
from openfold.data.readers.rows import (
    GAP_LETTER,
    MAX_ALIGNMENT_BYTES,
    AlignedRows,
    split_insertions,
    with_deletions,
)
from openfold.files import PathLike

_ILLEGAL = 0


def _letter(character: str) -> int:
    if character in string.ascii_letters:
        return ord(character.upper())
    return GAP_LETTER if character in "-._~*" else _ILLEGAL


_LETTERS = bytes(_letter(chr(code)) for code in range(256))


def read_stockholm(file: PathLike | Blob, max_rows: int | None = None) -> AlignedRows | None:
    """The first rows over the query's columns, or None if there are none.

    Insert columns, often nine in ten, are dropped as the file streams by, so memory does not
    depend on the file's size.
    """
    reader = _Reader(Blob.of(file), max_rows)
    line = 1
    for chunk in reader.blob.chunks():
        if not reader.can_skip(chunk) and reader.feed(chunk, line):
            break
        line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
    return reader.finish()


class _Reader:
    """Follows the blocks of a file. One begins wherever the query's name occurs."""

    def __init__(self, blob: Blob, max_rows: int | None) -> None:
        self.blob, self.max_rows = blob, max_rows
        self.row_of: dict[bytes, int] = {}
        self.query_name = b""
        self.blocks = 0
        self.block_line = 0
        self.seen: set[int] = set()
        self.keep = np.zeros(0, bool)
        self.offset = 0
        self.size = 0
        self.pending: list[tuple[int, int, bytes]] = []
        self.pieces: list[tuple[np.ndarray, int, np.ndarray]] = []
        self.runs: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def can_skip(self, chunk: bytes) -> bool:
        return len(self.seen) == self.max_rows and self.query_name not in chunk

    def feed(self, chunk: bytes, first_line: int) -> bool:
        """Take whole lines; tell whether the alignment has ended."""
        ended = False
        for number, line in enumerate(chunk.split(b"\n"), first_line):
            if not line or line[0] == 35:  # '#'
                continue
            # Splitting off the name alone avoids a scan of the long rest.
            fields = line.split(None, 1)
            if not fields or fields[0][0] == 35:
                continue
            if ended := fields[0].startswith(b"//"):
                break
            if len(fields) < 2:
                raise self.blob.error("expected a name and an aligned sequence", number)
            self._add(fields[0], fields[1].rstrip(), number)
        self._reduce()
        return ended

    def _add(self, name: bytes, text: bytes, line: int) -> None:
        if name == self.query_name or not self.blocks:
            self._start_block(name, text, line)
        row = self.row_of.get(name)
        if row is None:
            if len(self.row_of) == self.max_rows:
                return
            if self.blocks > 1:
                raise self.blob.error(f"{_shown(name)} is not in the first block", line)
            row = self.row_of[name] = len(self.row_of)
        if row in self.seen:
            raise self.blob.error(f"{_shown(name)} occurs twice in a block", line)
        if len(text) != len(self.keep):
            cause = f"{_shown(name)} has {len(text)} columns, the query {len(self.keep)}"
            raise self.blob.error(cause, line)
        self.seen.add(row)
        self.pending.append((row, line, text))

    def _start_block(self, name: bytes, query: bytes, line: int) -> None:
        self._end_block()
        self.query_name, self.block_line = name, line
        self.blocks += 1
        self.keep = np.frombuffer(query.translate(_LETTERS), np.uint8) != GAP_LETTER

    def _end_block(self) -> None:
        self._reduce()
        if len(self.seen) < len(self.row_of):
            name = next(name for name, row in self.row_of.items() if row not in self.seen)
            raise self.blob.error(f"this block lacks {_shown(name)}; cut short?", self.block_line)
        self.offset += int(self.keep.sum())
        self.seen = set()

    def _reduce(self) -> None:
        if not self.pending:
            return
        rows, lines, texts = zip(*self.pending, strict=True)
        self.pending = []
        joined = b"".join(texts).translate(_LETTERS)
        if (fault := joined.find(_ILLEGAL)) >= 0:
            index, column = divmod(fault, len(self.keep))
            cause = f"illegal character {chr(texts[index][column])!r} in a sequence"
            raise self.blob.error(cause, lines[index])
        letters = np.frombuffer(joined, np.uint8).reshape(len(rows), -1)
        kept, run_rows, run_columns, counts = split_insertions(letters, self.keep)
        row_numbers = np.array(rows)
        self.pieces.append((row_numbers, self.offset, kept))
        self.runs.append((row_numbers[run_rows], run_columns + self.offset, counts))
        self.size += kept.nbytes + row_numbers.nbytes + 3 * counts.nbytes
        if self.size > MAX_ALIGNMENT_BYTES:
            raise self.blob.error(f"the rows to keep pass {MAX_ALIGNMENT_BYTES:,} bytes, the limit")

    def finish(self) -> AlignedRows | None:
        self._end_block()
        if not self.row_of:
            return None
        if not self.offset:
            raise self.blob.error("the first row, which must be the query, holds only gaps")
        letters = np.empty((len(self.row_of), self.offset), np.uint8)
        for rows, offset, piece in self.pieces:
            letters[rows, offset : offset + piece.shape[1]] = piece
        rows, columns, counts = map(np.concatenate, zip(*self.runs, strict=True))
        return with_deletions(letters, rows, columns, counts, list(self.row_of))


def _shown(name: bytes) -> str:
    return repr(name[:60].decode(errors="replace"))
