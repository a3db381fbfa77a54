"""FASTA files, as people type and paste them."""

from __future__ import annotations

import re
from pathlib import Path

from openfold.data.readers.blob import Blob
from openfold.files import PathLike

MAX_FASTA_BYTES = 1 << 30

_ILLEGAL = re.compile(r"[^A-Za-z:]")
# GenBank and UniProt print a position at the start or the end of each line.
_POSITION = re.compile(r"^\d+\s+|\s+\d+$")
_INVISIBLE = re.compile("[\\s\0\x1a\u200b\ufeff]")


def read_fasta(file: PathLike | Blob) -> list[tuple[str, str]]:
    """(header, sequence) of each record, in upper case. A `:` between chains is kept.

    A file that holds a bare sequence is one record, named after the file.
    """
    blob = Blob.of(file)
    records: list[tuple[int, str, list[str]]] = []
    headerless = False
    for number, raw in enumerate(blob.lines(MAX_FASTA_BYTES), 1):
        line = raw.strip().lstrip("\ufeff")
        if line.startswith(">"):
            if headerless:
                raise blob.error("text before the first '>' header", records[0][0])
            records.append((number, line[1:].strip(), []))
        elif not line.startswith((";", "#")) and (residues := _residues(blob, line, number)):
            if not records:
                headerless = True
                records.append((number, Path(blob.name.removesuffix(".gz")).stem, []))
            records[-1][2].append(residues)
    if not records:
        raise blob.error("holds no sequence")
    return [(header, _sequence(blob, line, header, parts)) for line, header, parts in records]


def _residues(blob: Blob, line: str, number: int) -> str:
    residues = _INVISIBLE.sub("", _POSITION.sub("", line))
    if illegal := _ILLEGAL.search(residues.replace("*:", ":").removesuffix("*")):
        raise blob.error(f"illegal character {illegal[0]!r} in a sequence", number)
    return residues.upper()


def _sequence(blob: Blob, line: int, header: str, parts: list[str]) -> str:
    chains = [chain.removesuffix("*") for chain in "".join(parts).split(":")]
    if not all(chains):
        raise blob.error(f"{header[:60]!r} has an empty sequence or chain", line)
    if any("*" in chain for chain in chains):
        raise blob.error(f"{header[:60]!r} has a stop ('*') inside its sequence", line)
    return ":".join(chains)
