"""Search hits as a3m rows, and the two text formats in which they are written."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from openfold.errors import InputError
from openfold.files import READ_ERRORS, atomic_write, open_binary

MAX_ROW_BYTES = 4 << 20
_INSERTION_THEN_COLUMN = re.compile(r"([a-z]*)([A-Z-]|$)")


@dataclass(frozen=True, slots=True)
class Row:
    """`aligned` has a capital or `-` for each query residue, and insertions in lower case."""

    name: str
    aligned: str
    description: str = ""


def row_from_pairwise(query: str, target: str, start: int, length: int) -> str:
    """The a3m row of a local alignment that begins at `start` (from 0) in a query of `length`."""
    letters = []
    for query_letter, letter in zip(query, re.sub(r"[^A-Za-z-]", "X", target), strict=True):
        letters.append(letter.lower() if query_letter in ".-" else letter.upper())
    columns = len(query) - query.count(".") - query.count("-")
    return "-" * start + "".join(letters) + "-" * (length - start - columns)


def read_a3m(path: Path) -> Iterator[Row]:
    """Stream the rows of an a3m file that a search wrote."""
    header = None
    parts: list[str] = []
    size = 0
    with open_binary(path) as stream:
        try:
            while raw_line := stream.readline(MAX_ROW_BYTES + 1):
                line = raw_line.decode(errors="replace").strip("\ufeff\0 \r\n")
                if line.startswith(">"):
                    if header is not None:
                        yield _row(header, parts)
                    header, parts, size = line[1:], [], 0
                else:
                    parts.append(line)
                size += len(raw_line)
                if size > MAX_ROW_BYTES:
                    raise InputError(f"{path}: a row is over the limit of {MAX_ROW_BYTES:,} bytes.")
        except READ_ERRORS as error:
            raise InputError(f"{path}: damaged or cut short ({error})") from error
    if header is not None:
        yield _row(header, parts)


def _row(header: str, parts: list[str]) -> Row:
    name, _, description = header.strip().replace("\t", " ").partition(" ")
    return Row(name, "".join(parts).replace(".", ""), description)


def write_a3m(path: Path, rows: Sequence[Row], preamble: str = "") -> None:
    with atomic_write(path, "w") as stream:
        stream.write(preamble)
        for row in rows:
            stream.write(f">{row.name} {row.description}".rstrip() + f"\n{row.aligned}\n")


def write_stockholm(path: Path, rows: Sequence[Row], length: int) -> None:
    """Write one block as HMMER does: `.` pads insertions, and `RF` marks the query's columns."""
    unique: dict[str, Row] = {}
    for row in rows:  # Stockholm would join two rows of one name into a single sequence.
        unique.setdefault(row.name, row)
    widths = [0] * (length + 1)
    for row in unique.values():
        for column, (inserted, _) in enumerate(_columns(row.aligned, length)):
            widths[column] = max(widths[column], len(inserted))
    margin = max(map(len, ["#=GC RF", *unique]))

    def padded(aligned: str) -> str:
        columns = zip(_columns(aligned, length), widths, strict=True)
        return "".join(inserted.ljust(width, ".") + letter for (inserted, letter), width in columns)

    with atomic_write(path, "w") as stream:
        stream.write("# STOCKHOLM 1.0\n\n")
        for row in unique.values():
            if row.description:
                stream.write(f"#=GS {row.name} DE {row.description}\n")
        stream.write("\n")
        for row in unique.values():
            stream.write(f"{row.name:<{margin}} {padded(row.aligned)}\n")
        stream.write(f"{'#=GC RF':<{margin}} {padded('X' * length).lower()}\n//\n")


def _columns(aligned: str, length: int) -> list[tuple[str, str]]:
    """Each column's letter with the insertion before it, then the trailing insertion."""
    return _INSERTION_THEN_COLUMN.findall(aligned)[: length + 1]
