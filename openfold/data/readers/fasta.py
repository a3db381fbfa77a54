"""FASTA files and tables of sequences, as people type and paste them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from openfold.data.readers import not_protein
from openfold.data.readers.blob import Blob
from openfold.data.readers.tables import Table
from openfold.files import PathLike
from openfold.np.protein import PDB_MAX_CHAINS

MAX_FASTA_BYTES = 1 << 30
MAX_RESIDUES = 50_000  # The longest known protein has 45,212.
MAX_CHAINS = PDB_MAX_CHAINS + PDB_MAX_CHAINS**2  # as many as ids of one or two characters

_ILLEGAL = re.compile(r"[^A-Za-z:]")
_INVISIBLE = re.compile("[\0\x1a\u200b\ufeff]")
_SEQUENCE_COLUMN = r"(?:aa|protein)?(?:seq|sequences?)|seqres"
_NAME_COLUMN = r"(?:job|target|seq|sequence|design|protein)?(?:id|name)|entry|header"


@dataclass
class _Record:
    """Takes a sequence a line at a time, so that an endless one is refused early."""

    blob: Blob
    line: int
    header: str
    parts: list[str] = field(default_factory=list)
    size: int = 0

    def add(self, text: str, number: int) -> None:
        if not_protein.is_three_letter_code(text):
            raise self.blob.error("this is three-letter code; give one letter a residue", number)
        residues = text.replace(" ", "").replace("/", ":")
        if illegal := _ILLEGAL.search(residues.replace("*:", ":").removesuffix("*")):
            raise self.blob.error(f"illegal character {illegal[0]!r} in a sequence", number)
        self.parts.append(residues.upper())
        self.size += len(residues) - residues.count(":") - residues.count("*")
        if self.size > MAX_RESIDUES:
            raise self._error(f"is over the limit of {MAX_RESIDUES:,} residues")

    def finish(self) -> tuple[str, str]:
        chains = [chain.removesuffix("*") for chain in "".join(self.parts).split(":")]
        if not all(chains):
            raise self._error("has an empty sequence or chain")
        if any("*" in chain for chain in chains):
            raise self._error("has a stop ('*') inside its sequence")
        if len(chains) > MAX_CHAINS:
            raise self._error(f"has {len(chains):,} chains, over the limit of {MAX_CHAINS:,}")
        if any(map(not_protein.is_nucleic_acid, chains)):
            raise self._error("is DNA or RNA; only proteins are predicted, so translate or drop it")
        return self.header, ":".join(chains)

    def _error(self, cause: str) -> Exception:
        return self.blob.error(f"{self.header[:60]!r} {cause}", self.line)


def read_fasta(file: PathLike | Blob) -> list[tuple[str, str]]:
    """(header, sequence) of each record, in upper case, with `:` between chains.

    A file that holds a bare sequence is one record, named after the file.
    """
    blob = Blob.of(file)
    records: list[_Record] = []
    headerless = False
    above: tuple[int, str] | None = None
    for number, raw in blob.filled_lines(MAX_FASTA_BYTES):
        line = _INVISIBLE.sub("", raw).strip()
        if kind := not_protein.other_format(line):
            raise blob.error(f"this is {kind}; give the sequence as FASTA", number)
        if line.startswith(">"):
            if headerless:
                raise blob.error("text before the first '>' header", records[0].line)
            if not_protein.names_other_molecule(header := line[1:].strip()):
                raise blob.error(f"{header[:60]!r} is no protein, and cannot be predicted", number)
            records.append(_Record(blob, number, header))
            above = None
        elif not line.startswith((";", "#")) and (text := _without_positions(line)):
            if not records:
                headerless = True
                records.append(_Record(blob, number, Path(blob.name.removesuffix(".gz")).stem))
            elif above and not_protein.is_title(above[1], text, above[0] == records[0].line):
                cause = f"{above[1][:60]!r} looks like a title; a record starts with '>' and a name"
                raise blob.error(cause, above[0])
            records[-1].add(text, number)
            above = number, text
    if not records:
        raise blob.error("holds no sequence")
    return [record.finish() for record in records]


def _without_positions(line: str) -> str:
    """GenBank and UniProt print a position at the start or the end of each line."""
    words = line.split()
    if len(words) > 1 and words[0].isdecimal():
        del words[0]
    if len(words) > 1 and words[-1].isdecimal():
        del words[-1]
    return " ".join(words)


def is_sequence_table(file: PathLike | Blob) -> bool:
    blob = Blob.of(file)
    table = Table.of(blob, _SEQUENCE_COLUMN)
    has_cells = table.delimiter != " " or ".csv" in blob.name.lower()
    is_fasta = blob.head().startswith((b">", b";"))
    return has_cells and not is_fasta and bool(table.find(_SEQUENCE_COLUMN))


def read_sequence_table(file: PathLike | Blob) -> list[tuple[str, str]]:
    """As `read_fasta`, for ColabFold's `id,sequence` and its like. A row may have no name."""
    blob = Blob.of(file)
    table = Table.of(blob, _SEQUENCE_COLUMN)
    sequences, names = table.find(_SEQUENCE_COLUMN), table.find(_NAME_COLUMN)
    if len(sequences) != 1:
        raise blob.error(f"needs one column named 'sequence', and has {len(sequences)}")
    records = []
    for number, cells in table.rows(MAX_FASTA_BYTES):
        record = _Record(blob, number, cells[names[0]] if names else "")
        record.add(_without_positions(_INVISIBLE.sub("", cells[sequences[0]])), number)
        records.append(record.finish())
    if not records:
        raise blob.error("holds no sequence")
    return records
