"""The a3m format, as HH-suite, MMseqs2 and ColabFold write it."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from openfold.data.readers.blob import Blob
from openfold.data.readers.rows import MAX_ALIGNMENT_BYTES, AlignedRows, count_runs
from openfold.files import PathLike

# ColabFold lists a complex's chains one after another, so a cut would lose the last ones.
_MIN_COMPLEX_ROWS_PER_CHAIN = 50_000
_ANNOTATIONS = (b"ss_dssp", b"ss_pred", b"ss_conf", b"sa_dssp", b"aa_dssp", b"aa_pred")
_ANNOTATED = re.compile(rb">(?:ss|sa|aa)_")
_COLABFOLD_HEADER = re.compile(rb"\s*#(\d{1,9}(?:,\d{1,9})*)[ \t]+(\d{1,9}(?:,\d{1,9})*)[ \t]*\n")
_COMMENT = re.compile(rb"^[ \t]*[#;].*", re.MULTILINE)
_INDENTED_HEADER = re.compile(rb"^[ \t]+>", re.MULTILINE)
_IGNORED = b" \t\n.*\x1a\xc2\xa0"
_LOWER = string.ascii_lowercase.encode()
_LEGAL = string.ascii_letters.encode() + b"-"
_ROW_END = b"\0"
_MARK_ILLEGAL = bytes(code if code in _LEGAL + _ROW_END else ord("?") for code in range(256))


@dataclass(frozen=True, eq=False)
class A3m:
    """One alignment. ColabFold's header gives the chains that lie side by side in it."""

    rows: AlignedRows
    chain_lengths: tuple[int, ...]
    copies: tuple[int, ...]
    truncated: bool


@dataclass
class _Text:
    """The text of one alignment, as far as it was read."""

    first_line: int
    parts: list[bytes] = field(default_factory=list)
    size: int = 0
    headers: int = 0
    truncated: bool = False


def read_a3m(file: PathLike | Blob, max_rows: int | None = None) -> Iterator[A3m]:
    """Yield a file's alignments, which NUL bytes separate, reading no further than it must."""
    blob = Blob.of(file)
    for text in _alignment_texts(blob, max_rows):
        data = b"".join(text.parts)
        text.parts.clear()
        lengths, copies = _colabfold_header(data)
        limit = _row_limit(max_rows, len(lengths))
        rows = _parse(blob, data, text.first_line, limit)
        if rows is None:
            continue
        if len(lengths) > 1 and not all(lengths):
            raise blob.error("the header gives a chain no residues", text.first_line)
        if len(lengths) > 1 and sum(lengths) != rows.letters.shape[1]:
            cause = f"the header gives {sum(lengths)} columns, the query {rows.letters.shape[1]}"
            raise blob.error(cause, text.first_line)
        yield A3m(rows, lengths, copies, text.truncated)


def _colabfold_header(data: bytes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    match = _COLABFOLD_HEADER.match(data)
    if not match:
        return (), ()
    return tuple(map(int, match[1].split(b","))), tuple(map(int, match[2].split(b",")))


def _row_limit(max_rows: int | None, chains: int) -> int | None:
    if max_rows is None or chains < 2:
        return max_rows
    return max(max_rows, _MIN_COMPLEX_ROWS_PER_CHAIN) * (chains + 1)


def _alignment_texts(blob: Blob, max_rows: int | None) -> Iterator[_Text]:
    line, limit = 1, max_rows
    text = _Text(line)
    for chunk in blob.chunks():
        for index, part in enumerate(chunk.split(b"\0") if b"\0" in chunk else [chunk]):
            if index:
                if not text.truncated:
                    yield text
                text = _Text(line)
            codes = np.frombuffer(part, np.uint8)
            newlines = np.flatnonzero(codes == ord("\n"))
            line += len(newlines)
            if text.truncated or not part:
                continue
            if not text.parts:
                limit = _row_limit(max_rows, len(_colabfold_header(part)[0]))
            text.parts.append(part)
            text.size += len(part)
            text.headers += int(np.count_nonzero(codes[newlines[:-1] + 1] == ord(">")))
            text.headers += part.startswith(b">")
            if text.size > MAX_ALIGNMENT_BYTES:
                raise blob.error(f"the rows to keep pass {MAX_ALIGNMENT_BYTES:,} bytes, the limit")
            if limit is not None and text.headers > limit + len(_ANNOTATIONS):
                text.truncated = True
                yield text
    if not text.truncated:
        yield text


def _parse(blob: Blob, data: bytes, first_line: int, limit: int | None) -> AlignedRows | None:
    headers, bodies, stray = _split_records(data, limit)
    rows = _to_arrays(headers, bodies) if headers and not stray.strip() else None
    if rows is not None:
        return rows
    # Comments and indentation are rare, so only a text that failed is searched for them.
    data = _INDENTED_HEADER.sub(b">", _COMMENT.sub(b"", data))
    headers, bodies, stray = _split_records(data, limit)
    if not headers and not stray.strip():
        return None
    rows = None if stray.strip() else _to_arrays(headers, bodies)
    if rows is None:
        line, cause = _first_fault(data)
        raise blob.error(cause, first_line + line)
    return rows


def _split_records(data: bytes, limit: int | None) -> tuple[list[bytes], list[bytes], bytes]:
    """Headers, sequences, and any text before them that is no comment."""
    start = 0 if data.startswith(b">") else data.find(b"\n>") + 1 or len(data)
    stray = _COMMENT.sub(b"", data[:start])
    if start == len(data):
        return [], [], stray
    if pairs := _split_line_pairs(data[start:], limit):
        return *pairs, stray
    records = data.split(b"\n>", -1 if limit is None else limit + len(_ANNOTATIONS) + 1)
    records = records[1:] if start else [records[0][1:], *records[1:]]
    if limit is not None:
        del records[limit + len(_ANNOTATIONS) :]
    parts = [record.partition(b"\n") for record in records if not record.startswith(_ANNOTATIONS)]
    parts = parts[:limit]
    return [part[0] for part in parts], [part[2] for part in parts], stray


def _split_line_pairs(data: bytes, limit: int | None) -> tuple[list[bytes], list[bytes]] | None:
    """The usual layout, a line for each header and each sequence, needs no loop over records."""
    lines = data.split(b"\n", -1 if limit is None else 2 * limit)
    rest = lines.pop()
    headers = b"\n".join(lines[::2])
    if len(lines) % 2 or rest[:1] not in b">" or _ANNOTATED.search(headers):
        return None
    names = headers[1:].split(b"\n>")
    return (names, lines[1::2]) if 2 * len(names) == len(lines) else None


def _to_arrays(headers: list[bytes], bodies: list[bytes]) -> AlignedRows | None:
    """All rows at once; None if one is broken."""
    text = _ROW_END.join([*bodies, b""])
    if any(character in text for character in _IGNORED):
        text = text.translate(None, _IGNORED)
    if text[: text.find(_ROW_END)].islower():
        text = text.upper()  # Without a match column, the case carries no meaning.
    columns_text = text.translate(_MARK_ILLEGAL, _LOWER)
    if b"?" in columns_text:
        return None
    aligned = np.frombuffer(columns_text, np.uint8)
    width, remainder = divmod(len(aligned) - len(bodies), len(bodies))
    if remainder or not width or aligned[width :: width + 1].any():
        return None
    inserted = np.flatnonzero(np.frombuffer(text, np.uint8) >= ord("a"))
    cells, counts = count_runs(inserted - np.arange(len(inserted)))
    rows, columns = np.divmod(cells, width + 1)
    inside = columns < width
    letters = aligned.reshape(-1, width + 1)[:, :width]
    return AlignedRows(letters, (cells - rows)[inside], counts[inside], headers)


def _first_fault(data: bytes) -> tuple[int, str]:
    """The line, counted from 0, and the cause of what the array parser refused."""
    records: list[tuple[int, bytes, list[bytes]]] = []
    for number, line in enumerate(data.split(b"\n")):
        if line.startswith(b">"):
            records.append((number, line[1:], []))
        elif line.strip() and not records:
            return number, "expected a '>' header; this is neither a3m nor Stockholm"
        elif line.strip() and not records[-1][1].startswith(_ANNOTATIONS):
            if illegal := line.translate(None, _LEGAL + _IGNORED):
                return number, f"illegal character {chr(illegal[0])!r} in a sequence"
            records[-1][2].append(line.translate(None, _IGNORED + _LOWER))
    widths = [
        (number, header[:40].decode(errors="replace"), sum(map(len, lines)))
        for number, header, lines in records
        if not header.startswith(_ANNOTATIONS)
    ]
    for number, name, width in widths:
        if not width or width != widths[0][2]:
            return number, f"{name!r} has {width} aligned columns, the query {widths[0][2]}"
    return 0, "the alignment has no rows"
