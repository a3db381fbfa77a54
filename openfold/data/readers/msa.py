"""A chain's MSAs, from all of its alignment files (supplement 1.2.2)."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from openfold.data.matching import Match, match_closely
from openfold.data.readers.a3m import A3m, read_a3m
from openfold.data.readers.alignment_files import AlignmentFile, Role
from openfold.data.readers.fasta import MAX_RESIDUES
from openfold.data.readers.other_msas import as_a3m
from openfold.data.readers.rows import GAP_LETTER, AlignedRows, without_query_gaps
from openfold.data.readers.stockholm import read_stockholm
from openfold.data.records import ALIGNED_TOKENS, Msa
from openfold.errors import InputError

# Species codes are their ASCII names as numbers, which stay below the codes of paired rows.
FIRST_PAIRED_CODE = 1 << 62
_SPECIES = re.compile(
    rb"(?:tr|sp)\|[A-Za-z0-9]{6,10}(?:_\d)?\|[A-Za-z0-9]+_([A-Za-z0-9]{1,5})(?:_\d+)?(?:[/\s]|$)"
)
_CONSENSUS = re.compile(rb"\s*(?:\S*[_-])?consensus(?:\s|$)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ChainMsas:
    """`notes` tells of files that did not quite fit. ColabFold's headers give `copies`."""

    msa: Msa
    pairing: Msa | None
    notes: tuple[str, ...]
    copies: int = 1


@dataclass(frozen=True, eq=False)
class _Rows:
    """Rows in ASCII, with a pairing code for each if they can be paired."""

    letters: np.ndarray
    deletions: np.ndarray
    codes: np.ndarray | None = None
    copies: int = 1

    def select(self, rows: np.ndarray) -> _Rows:
        codes = None if self.codes is None else self.codes[rows]
        return _Rows(self.letters.take(rows, 0), self.deletions.take(rows, 0), codes)


def read_msas(
    files: list[AlignmentFile], sequence: str, max_rows: int, max_pairing_rows: int
) -> ChainMsas:
    """Merge the files, without duplicates. With `max_pairing_rows` 0 there is no MSA for pairing.

    When there are more than `max_rows` rows, each file gives the same number of its first rows,
    and what a short file leaves goes to the others.
    """
    notes: list[str] = []
    main = [file for file in files if file.role in (Role.MSA, Role.PAIRED)]
    by_species = [file for file in files if file.role is Role.SPECIES]
    parts = [part for file in main for part in _read(file, sequence, max_rows, notes)]
    paired = _paired_by_search(parts) if max_pairing_rows else []
    if not parts:
        parts = [part for file in by_species for part in _read(file, sequence, max_rows, notes)]
    if not parts:
        notes.append("no MSA; the sequence stands alone")
    msa, copies = _merge(sequence, parts, max_rows), max((p.copies for p in parts), default=1)
    if max_pairing_rows and not paired:
        paired = [p for file in by_species for p in _read(file, sequence, max_pairing_rows, notes)]
    # Equal rows stay here: they belong to different species, or have different partners.
    pairing = _as_msa(_stack(sequence, paired)).select(slice(max_pairing_rows)) if paired else None
    return ChainMsas(msa, pairing, tuple(dict.fromkeys(notes)), copies)


def _read(file: AlignmentFile, sequence: str, max_rows: int, notes: list[str]) -> list[_Rows]:
    """The file's alignments of this chain, over the chain's columns."""
    if not file.may_be_something_else:
        return _read_alignments(file, sequence, max_rows, notes)
    try:
        parts = _read_alignments(replace(file, blob=as_a3m(file.blob)), sequence, max_rows, notes)
    except InputError as error:
        notes.append(f"not used: {error}")
        return []
    return [part for part in parts if len(part.letters)]  # The query's own FASTA is no MSA.


def _read_alignments(
    file: AlignmentFile, sequence: str, max_rows: int, notes: list[str]
) -> list[_Rows]:
    found: list[tuple[int, Match, _Rows]] = []
    queries = []
    for rows, truncated in _alignments(file, sequence, max_rows):
        queries.append(rows.letters[0].tobytes().decode())
        if match := _match_query(sequence, queries[-1]):
            unpaired = len(sequence) + len(queries[-1]) - 2 * match.paired
            found.append((match.mismatches + unpaired, match, rows))
            if truncated:
                break
    if not queries:
        notes.append(f"{file.blob.name} is empty")
        return []
    fewest = min((faults for faults, _, _ in found), default=None)
    if fewest != 0 and len(queries) == 1 and (later := _from_later_row(file, sequence, max_rows)):
        notes.append(f"{file.blob.name}: its first row is not the chain, but a later one is")
        return [later]
    if not found:
        raise file.blob.error(
            f"its query ({_shown(queries[0])}) is not the chain's sequence ({_shown(sequence)})"
        )
    if fewest:
        notes.append(f"{file.blob.name}: its query differs from the chain at {fewest} position(s)")
    return [
        replace(_fit(rows, match, faults), copies=rows.copies)
        for faults, match, rows in found
        if faults == fewest
    ]


def _match_query(sequence: str, query: str) -> Match | None:
    if not query or len(query) > MAX_RESIDUES:
        return None
    match = match_closely(sequence, query)
    return match if match and 2 * match.paired >= len(sequence) else None


def _alignments(file: AlignmentFile, sequence: str, max_rows: int) -> Iterator[tuple[_Rows, bool]]:
    """Each alignment of a single chain, and whether to read no further if it is the right one."""
    for a3m in _as_written(file, max_rows):
        if len(a3m.chain_lengths) > 1:
            yield from ((rows, False) for rows in _split_complex(a3m))
        else:
            rows = _with_codes(
                without_query_gaps(_without_consensus(a3m.rows, sequence)), file.role
            )
            yield replace(rows, copies=max(a3m.copies, default=1)), a3m.truncated


def _as_written(file: AlignmentFile, max_rows: int) -> Iterator[A3m]:
    if not file.is_stockholm:
        yield from read_a3m(file.blob, max_rows)
    elif rows := read_stockholm(file.blob, max_rows):
        yield A3m(rows, (), (), truncated=False)


def _without_consensus(rows: AlignedRows, sequence: str) -> AlignedRows:
    """HH-suite puts a consensus first, which is no protein. It stays only to serve as the query."""
    if len(rows) == 1 or not _CONSENSUS.match(rows.headers[0]):
        return rows
    members = rows.select(np.arange(1, len(rows)))
    if reordered := _chain_first(members, sequence):
        return reordered
    return members if _match_query(sequence, members.query.replace("-", "")) else rows


def _from_later_row(file: AlignmentFile, sequence: str, max_rows: int) -> _Rows | None:
    """Programs such as MAFFT and Clustal put the rows in an order of their own."""
    a3m = next(_as_written(file, max_rows))
    if file.role is Role.PAIRED or not (rows := _chain_first(a3m.rows, sequence)):
        return None
    return _with_codes(without_query_gaps(rows), file.role).select(np.arange(1, len(rows)))


def _chain_first(rows: AlignedRows, sequence: str) -> AlignedRows | None:
    """None if no row is the chain itself."""
    for row in np.flatnonzero((rows.letters != GAP_LETTER).sum(axis=1) == len(sequence)):
        if rows.letters[row].tobytes().replace(b"-", b"") == sequence.encode():
            return rows.select(np.r_[row, :row, row + 1 : len(rows)])
    return None


def _with_codes(rows: AlignedRows, role: Role) -> _Rows:
    codes = None
    if role is Role.PAIRED:
        codes = _paired_codes(np.ones(len(rows), bool))
    elif role is Role.SPECIES:
        names = (match[1] if match else b"" for match in map(_SPECIES.match, rows.headers))
        codes = np.array([int.from_bytes(name.ljust(5, b"\0")) for name in names], np.uint64)
    return _Rows(rows.letters, rows.deletions(), codes)


def _paired_codes(is_paired: np.ndarray, partners: bytes = b"") -> np.ndarray:
    """`partners` keeps apart the rows that were paired for different complexes."""
    rows, first = np.arange(len(is_paired)), FIRST_PAIRED_CODE + (zlib.crc32(partners) << 28)
    return np.where(is_paired & (rows > 0), first + rows, 0).astype(np.uint64)


def _split_complex(a3m: A3m) -> Iterator[_Rows]:
    """ColabFold's chains lie side by side; a row with residues in several of them is paired."""
    rows, lengths = a3m.rows, a3m.chain_lengths
    starts = np.cumsum([0, *lengths[:-1]])
    present = np.logical_or.reduceat(rows.letters != GAP_LETTER, starts, axis=1)
    whole = _Rows(
        rows.letters,
        rows.deletions(),
        _paired_codes(present.sum(axis=1) > 1, rows.letters[0].tobytes()),
    )
    for chain, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        columns = slice(start, start + length)
        part = _Rows(whole.letters[:, columns], whole.deletions[:, columns], whole.codes)
        if present[:, chain].any():
            copies = max(a3m.copies[chain : chain + 1], default=1)
            yield replace(part.select(np.flatnonzero(present[:, chain])), copies=copies)


def _fit(rows: _Rows, match: Match, faults: int) -> _Rows:
    """Move the columns to the chain's residues, and leave out the file's own query."""
    codes = None if rows.codes is None else rows.codes[1:]
    if not faults:
        return _Rows(rows.letters[1:], rows.deletions[1:], codes)
    absent = match.places < 0
    letters, deletions = rows.letters[1:, match.places], rows.deletions[1:, match.places]
    letters[:, absent], deletions[:, absent] = GAP_LETTER, 0
    return _Rows(letters, deletions, codes).select(np.flatnonzero((letters != GAP_LETTER).any(1)))


def _stack(sequence: str, parts: list[_Rows]) -> _Rows:
    """The chain's own sequence, then the parts."""
    query = np.frombuffer(sequence.encode(), np.uint8)[None]
    parts = [_Rows(query, np.zeros_like(query), np.zeros(1, np.uint64)), *parts]
    codes = [part.codes for part in parts if part.codes is not None]
    return _Rows(
        np.ascontiguousarray(np.concatenate([part.letters for part in parts])),
        np.concatenate([part.deletions for part in parts]),
        np.concatenate(codes) if len(codes) == len(parts) else None,
    )


def _merge(sequence: str, parts: list[_Rows], max_rows: int) -> Msa:
    rows = _stack(sequence, parts)
    texts = rows.letters.view(f"V{len(sequence)}")[:, 0].tolist()
    first_with = dict(zip(reversed(texts), reversed(range(len(texts))), strict=True))
    kept = np.fromiter(first_with.values(), np.int64)
    if len(kept) > max_rows:
        firsts = np.fromiter(map(first_with.__getitem__, texts), np.int64)
        depths = np.concatenate([[0], *(np.arange(len(part.letters)) for part in parts)])
        in_turn = firsts[np.argsort(depths, kind="stable")]
        kept = in_turn[np.sort(np.unique(in_turn, return_index=True)[1])[:max_rows]]
    return _as_msa(_Rows(rows.letters, rows.deletions).select(np.sort(kept)))


def _paired_by_search(parts: list[_Rows]) -> list[_Rows]:
    """The paired rows of the first part that has codes."""
    for part in parts:
        if part.codes is not None:
            has_residues = (part.letters != GAP_LETTER).any(axis=1)
            return [part.select(np.flatnonzero((part.codes > 0) & has_residues))]
    return []


def _as_msa(rows: _Rows) -> Msa:
    tokens = np.frombuffer(bytearray(rows.letters.data).translate(ALIGNED_TOKENS), np.uint8)
    return Msa(tokens.reshape(rows.letters.shape), rows.deletions, rows.codes)


def _shown(sequence: str) -> str:
    return f"{sequence[:20]}{'...' if len(sequence) > 20 else ''}, {len(sequence)} residues"
