"""Clustal's blocks, PSICOV's bare rows and Boltz's table, rewritten as a3m."""

from __future__ import annotations

import re
from dataclasses import replace

from openfold.data.readers.blob import Blob
from openfold.data.readers.rows import MAX_ALIGNMENT_BYTES
from openfold.data.readers.tables import Table

_CLUSTAL = re.compile(rb"(?:CLUSTAL|MUSCLE|PROBCONS|Kalign|MSAPROBS)\s")
_BARE_ROW = re.compile(rb"[A-Za-z-]+\s*(?:\n|$)")


def as_a3m(blob: Blob) -> Blob:
    """Any other content is left for the a3m reader to take or refuse."""
    head, table = blob.head(), Table.of(blob, "key|sequence")
    if _CLUSTAL.match(head):
        rows = _clustal_rows(blob)
    elif table.columns == ["key", "sequence"]:
        rows = [cells[1] for _, cells in table.rows(MAX_ALIGNMENT_BYTES)]
    elif _BARE_ROW.match(head) and ".aln" in blob.name.lower():
        rows = [line for _, line in blob.filled_lines(MAX_ALIGNMENT_BYTES)]
    else:
        return blob
    return replace(blob, span=None, content="".join(f">\n{row}\n" for row in rows).encode())


def _clustal_rows(blob: Blob) -> list[str]:
    rows: dict[str, list[str]] = {}
    lines = blob.filled_lines(MAX_ALIGNMENT_BYTES)
    next(lines)
    for number, line in lines:
        if not line.strip(" \t*:.\x1a"):  # the marks of conserved columns
            continue
        fields = line.split()
        if len(fields) not in (2, 3):
            raise blob.error("expected a name and an aligned sequence", number)
        rows.setdefault(fields[0], []).append(fields[1])
    return ["".join(parts).upper() for parts in rows.values()]
