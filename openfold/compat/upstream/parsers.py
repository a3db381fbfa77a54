"""OpenFold's text parsers, for code that imports them. The package itself uses `readers`."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

import numpy as np

from openfold.data.readers.a3m import read_a3m
from openfold.data.readers.blob import Blob
from openfold.data.readers.hits import read_hhr
from openfold.data.readers.rows import AlignedRows
from openfold.data.readers.stockholm import read_stockholm


@dataclass(frozen=True)
class Msa:
    """Rows without their insertions, and the number of residues removed before each column."""

    sequences: list[str]
    deletion_matrix: list[list[int]]
    descriptions: list[str]

    def __len__(self) -> int:
        return len(self.sequences)

    def truncate(self, max_seqs: int) -> Msa:
        rows = slice(max_seqs)
        return Msa(self.sequences[rows], self.deletion_matrix[rows], self.descriptions[rows])


@dataclass(frozen=True)
class TemplateHit:
    """The indices give each column's residue, from 0, and -1 for a gap."""

    index: int
    name: str
    aligned_cols: int
    sum_probs: float | None
    query: str
    hit_sequence: str
    indices_query: list[int]
    indices_hit: list[int]


def parse_fasta(fasta_string: str) -> tuple[list[str], list[str]]:
    """Sequences and descriptions, unchecked and in their own case, so a3m text passes too."""
    descriptions: list[str] = []
    sequences: list[list[str]] = []
    for line in map(str.strip, fasta_string.lstrip("\ufeff").splitlines()):
        if line.startswith(">"):
            descriptions.append(line[1:])
            sequences.append([])
        elif sequences and not line.startswith("#"):
            sequences[-1].append(line)
    return ["".join(lines) for lines in sequences], descriptions


def parse_a3m(a3m_string: str) -> Msa:
    """Every row, also of alignments that follow a NUL byte."""
    return _as_lists([a3m.rows for a3m in read_a3m(Blob.of_text(a3m_string, "a3m text"))])


def parse_stockholm(stockholm_string: str) -> Msa:
    """Every row, over the columns in which the first has a residue."""
    rows = read_stockholm(Blob.of_text(stockholm_string, "Stockholm text"))
    return _as_lists([rows] if rows else [])


def parse_hhr(hhr_string: str) -> list[TemplateHit]:
    return [
        TemplateHit(
            hit.index,
            hit.name,
            hit.aligned_cols,
            hit.sum_probs,
            hit.query,
            hit.template,
            _indices(hit.query, hit.query_start),
            _indices(hit.template, hit.template_start),
        )
        for hit in read_hhr(Blob.of_text(hhr_string, "hhr text"))
    ]


def _as_lists(alignments: list[AlignedRows]) -> Msa:
    return Msa(
        [row.tobytes().decode() for rows in alignments for row in rows.letters],
        [row for rows in alignments for row in rows.deletions(np.int32).tolist()],
        [text.decode(errors="replace").rstrip() for rows in alignments for text in rows.headers],
    )


def _indices(aligned: str, start: int) -> list[int]:
    places = count(start)
    return [-1 if letter == "-" else next(places) for letter in aligned]
