"""Tables with named columns, as spreadsheets and scripts write them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from openfold.data.readers.blob import Blob
from openfold.files import decode_text

_MOST_TITLES = 4


@dataclass(frozen=True)
class Table:
    """Column names are in lower case, with nothing but their letters and digits."""

    blob: Blob
    delimiter: str
    columns: list[str]
    titles: int

    @classmethod
    def of(cls, blob: Blob, known: str) -> Table:
        """The names are the early line of several cells with the most `known` ones."""
        lines = map(str.strip, decode_text(blob.head()).replace("\0", "").split("\n"))
        first = [line for line in lines if _has_cells(line)][: _MOST_TITLES + 1]
        tables = [
            cls(blob, delimiter, _plain(cells), titles)
            for titles, line in enumerate(first)
            for delimiter in "\t,;"
            if sum(map(bool, cells := _cells(line, delimiter))) > 1
        ]
        one_line = cls(blob, " ", _plain(_cells("".join(first[:1]), " ")), 0)
        return max(tables, key=lambda table: len(table.find(known)), default=one_line)

    def find(self, pattern: str) -> list[int]:
        return [i for i, name in enumerate(self.columns) if re.fullmatch(pattern, name)]

    def rows(self, max_bytes: int) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each line below the names."""
        lines = (item for item in self.blob.filled_lines(max_bytes) if _has_cells(item[1]))
        for number, line in islice(lines, self.titles + 1, None):
            try:
                cells = _cells(line.strip(" \x1a"), self.delimiter)
            except csv.Error as error:
                raise self.blob.error(f"not a row of a table ({error})", number) from error
            if any(cells[len(self.columns) :]) and not cells[len(self.columns)].startswith("#"):
                cause = f"has {len(cells)} cells, under {len(self.columns)} column name(s)"
                raise self.blob.error(cause, number)
            if any(cells):
                yield number, cells + [""] * (len(self.columns) - len(cells))


def _has_cells(line: str) -> bool:
    """Not a comment, an empty row, a code fence, or the line where Excel names its delimiter."""
    text = line.strip(' \t,;"\x1a\xa0')
    return bool(text) and not text.startswith(("#", "sep=", "```"))


def _plain(names: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", name.lower()) for name in names]


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
