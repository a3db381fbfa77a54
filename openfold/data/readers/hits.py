"""Template hits: HH-suite's hhr reports and hmmsearch's alignments."""

from __future__ import annotations

import re
from dataclasses import dataclass

from openfold.data.readers.blob import Blob
from openfold.files import PathLike

MAX_HIT_FILE_BYTES = 512 << 20

_HIT_NUMBER = re.compile(r"No +(\d{1,9})$")
_SEGMENT = re.compile(r"([QT]) (.*?\S) ++(\d{1,9}) ++([A-Za-z.-]++) ++(\d+) ++\( *(\d{1,9})\)$")
_NOT_SEQUENCES = tuple(
    f"{side} {name}" for side in "QT" for name in ("Consensus", "ss_", "sa_", "aa_")
)
_RANGE = re.compile(r"(.+)/(\d{1,9})-\d+$")
_ALIGNED_ROW = re.compile(r"[A-Za-z.*-]+")


@dataclass(frozen=True)
class Hit:
    """Two aligned strings of equal length, and where each starts in its sequence, from 0.

    `query_length` is that of the whole query, which hmmsearch gives only as a row of `X`.
    """

    index: int
    name: str
    aligned_cols: int
    sum_probs: float | None
    query: str
    template: str
    query_start: int
    template_start: int
    query_length: int


def read_hhr(file: PathLike | Blob) -> list[Hit]:
    blob = Blob.of(file)
    lines = [line.strip() for line in blob.lines(MAX_HIT_FILE_BYTES)]
    if not next(filter(None, lines), "Query").startswith("Query"):
        raise blob.error("expected an hhr report, which starts with 'Query'", 1)
    starts = [i for i, line in enumerate(lines) if line[:3] == "No " and _HIT_NUMBER.match(line)]
    ends = [*starts[1:], len(lines)]
    return [_hhr_hit(blob, lines[a:b], a + 1) for a, b in zip(starts, ends, strict=False)]


def _hhr_hit(blob: Blob, lines: list[str], first_line: int) -> Hit:
    name, scores = "", {}
    sides: dict[str, list[re.Match[str]]] = {"Q": [], "T": []}
    for number, line in enumerate(lines, first_line):
        if line.startswith(">") and not name:
            name = line[1:]
        elif line.startswith("Probab="):
            scores = dict(re.findall(r"(?<!\S)([^\s=]+)= *(\S+)", line))
        elif line.startswith(("Q ", "T ")) and not line.startswith(_NOT_SEQUENCES):
            if not (segment := _SEGMENT.match(line)):
                raise blob.error("expected a name, a start, a sequence and an end", number)
            parts = sides[segment[1]]
            # Hits may be shown with further members of their profiles; the first is the chain.
            if not parts or parts[0][2] == segment[2]:
                parts.append(segment)
    query, template = ("".join(part[4] for part in sides[side]) for side in "QT")
    if not name or not query or len(query) != len(template):
        raise blob.error("this hit is incomplete; is the file cut short?", first_line)
    try:
        aligned_cols = int(scores["Aligned_cols"])
        sum_probs = float(scores["Sum_probs"]) if "Sum_probs" in scores else None
    except (KeyError, ValueError):
        raise blob.error("this hit has no valid 'Probab=' line", first_line) from None
    return Hit(
        index=int(lines[0].split()[1]),
        name=name,
        aligned_cols=aligned_cols,
        sum_probs=sum_probs,
        query=query.upper().replace(".", "-"),
        template=template.upper().replace(".", "-"),
        query_start=int(sides["Q"][0][3]) - 1,
        template_start=int(sides["T"][0][3]) - 1,
        query_length=int(sides["Q"][0][6]),
    )


@dataclass
class _ProfileRow:
    line: int = 0
    description: str = ""
    text: str = ""


def read_hmmsearch(file: PathLike | Blob) -> list[Hit]:
    """The protein hits of a Stockholm or a3m file, best first. A query row is passed over."""
    blob = Blob.of(file)
    lines = [line.strip() for line in blob.lines(MAX_HIT_FILE_BYTES)]
    is_a3m = next(filter(None, lines), "").startswith(">")
    rows, reference = (_a3m_rows(lines), "") if is_a3m else _stockholm_rows(blob, lines)
    hits: list[Hit] = []
    for name, row in rows.items():
        if not (place := _RANGE.match(name)) or "mol:na" in row.description:
            continue
        if not _ALIGNED_ROW.fullmatch(row.text) or (reference and len(reference) != len(row.text)):
            raise blob.error(f"the row of {name!r} is broken or cut short", row.line)
        hits.append(_profile_hit(len(hits) + 1, place, row.text, reference))
        if hits[-1].query_length != hits[0].query_length:
            raise blob.error(f"{name!r} has another width than the first hit", row.line)
    return hits


def _profile_hit(index: int, place: re.Match[str], text: str, reference: str) -> Hit:
    """Match columns are marked in the reference line, or else by upper case."""
    if reference and "." not in text:
        pairs = zip(text, reference, strict=True)
        text = "".join(c.upper() if r not in ".-" else c.lower().strip("-") for c, r in pairs)
    text = text.replace(".", "").replace("*", "-")
    query = re.sub("[a-z]", "-", re.sub("[A-Z-]", "X", text))
    length = query.count("X")
    aligned_cols = length - text.count("-")
    return Hit(
        index, place[1], aligned_cols, None, query, text.upper(), 0, int(place[2]) - 1, length
    )


def _stockholm_rows(blob: Blob, lines: list[str]) -> tuple[dict[str, _ProfileRow], str]:
    rows: dict[str, _ProfileRow] = {}
    descriptions, reference = {}, ""
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#=GR"):
            continue
        fields = line.split()
        if fields[:2] == ["#=GC", "RF"]:
            reference += fields[-1]
        elif fields[0] == "#=GS" and len(fields) > 2:
            descriptions[fields[1]] = line
        elif line.startswith("//"):
            break
        elif not line.startswith("#"):
            if len(fields) != 2:
                raise blob.error("expected a name and an aligned sequence", number)
            row = rows.setdefault(fields[0], _ProfileRow(number, descriptions.get(fields[0], "")))
            row.text += fields[1]
    return rows, reference


def _a3m_rows(lines: list[str]) -> dict[str, _ProfileRow]:
    rows, row = {}, _ProfileRow()
    for number, line in enumerate(lines, 1):
        if line.startswith(">"):
            row = rows["".join(line[1:].split()[:1])] = _ProfileRow(number, line)
        else:
            row.text += line
    return rows
