"""Template hits in BLAST's table (m8), which MMseqs2, Foldseek and ColabFold write too."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import groupby

from openfold.data.readers.blob import Blob
from openfold.data.readers.hits import MAX_HIT_FILE_BYTES
from openfold.files import PathLike

Runs = tuple[tuple[int, str], ...]

_RUN = re.compile(r"(\d{1,7})([MID=X])")
_CIGAR = re.compile(r"(?:\d{1,7}[MID=X])+")
_ALIGNED = re.compile(r"[A-Za-z-]+")
_COLUMNS = "query, target, identity, length, mismatches, gaps, 4 positions, E-value and score"


@dataclass(frozen=True)
class TableHit:
    """A hit without its sequences. Starts count from 0.

    `runs` is a CIGAR, in which I is a residue of the query alone and D one of the template. It is
    empty if the table does not say where the gaps are.
    """

    name: str
    identity: float
    score: float
    query_start: int
    template_start: int
    runs: Runs


def read_m8(file: PathLike | Blob) -> list[TableHit]:
    """Best first."""
    blob, hits = Blob.of(file), []
    for number, line in blob.filled_lines(MAX_HIT_FILE_BYTES):
        line = line.replace("\0", "").strip(" \t\x1a")  # MMseqs2 ends each query with a NUL.
        fields = [field.strip() for field in line.split("\t")] if "\t" in line else line.split()
        if not fields or fields[0].startswith("#") or fields[1:2] in (["target"], ["sseqid"]):
            continue
        try:
            hits.append(_hit(fields))
        except (ValueError, IndexError):
            raise blob.error(f"expected the 12 columns of m8: {_COLUMNS}", number) from None
    return sorted(hits, key=lambda hit: -hit.score)


def _hit(fields: list[str]) -> TableHit:
    gaps, query_start, query_end, start, end = map(int, fields[5:10])
    identity, score = float(fields[2]), float(fields[11])
    if min(query_start, start) < 1 or not 0 <= identity <= 100 or not fields[1]:
        raise ValueError
    runs = _runs(fields[12:])
    if not runs and not gaps and query_end - query_start == end - start >= 0:
        runs = ((end - start + 1, "M"),)
    share = identity / 100 if identity > 1 else identity
    return TableHit(fields[1].split()[0], share, score, query_start - 1, start - 1, runs)


def _runs(extra: list[str]) -> Runs:
    """From a further column with a CIGAR, or two with the aligned sequences."""
    for field, following in zip(extra, [*extra[1:], ""], strict=False):
        if _CIGAR.fullmatch(field):
            return tuple((int(n), kind if kind in "ID" else "M") for n, kind in _RUN.findall(field))
        if len(field) == len(following) and _ALIGNED.fullmatch(field + following):
            pairs = zip(field, following, strict=True)
            kinds = (
                "D" if ours == "-" else "I" if theirs == "-" else "M" for ours, theirs in pairs
            )
            return tuple((len(list(run)), kind) for kind, run in groupby(kinds))
    return ()
