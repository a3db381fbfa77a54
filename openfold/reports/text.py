"""Users' names, made fit for the places where they are shown. Pages escape by themselves."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from openfold.files import atomic_write

_FORMULA_STARTS = ("=", "+", "-", "@")


def one_line(text: str, limit: int | None = None) -> str:
    """`text` without line breaks and control characters, cut to `limit` characters."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if limit is None or len(line) <= limit else line[: limit - 3] + "..."


def ascii_line(text: str, limit: int) -> str:
    """One line for a structure file, whose formats allow only ASCII."""
    return one_line(text, limit).encode("ascii", "replace").decode()


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table for the terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write a table in which no text is a formula to a spreadsheet."""
    with atomic_write(path, "w") as file:
        # Quoted text stays one cell also where a spreadsheet splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_cell(row[column]) for column in columns] for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(float(value), 4) if math.isfinite(value) else ""
    if isinstance(value, str):
        line = one_line(value)
        return "'" + line if line.startswith(_FORMULA_STARTS) else line
    return value
