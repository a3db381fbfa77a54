"""A file, or a byte range of a database file, read as plain text however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from openfold.errors import InputError
from openfold.files import READ_ERRORS, PathLike, decode_text, join_within

MAX_LINE_BYTES = 8 << 20
MAX_UTF16_BYTES = 1 << 30
# Alignments, which are mostly gaps, compress up to about a hundredfold; a bomb a thousandfold.
MAX_EXPANSION = 400
_EXPANSION_GRACE_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20
_FOREIGN_FORMATS = {
    b"PK\x03\x04": "a zip archive",
    b"BZh9": "bzip2 data",
    b"\xfd7zXZ": "xz data",
    b"\x28\xb5\x2f\xfd": "zstd data",
    b"{\\rtf": "rich text",
}


class _Window(io.RawIOBase):
    """At most `length` bytes of a stream, counted as they are read."""

    def __init__(self, stream: IO[bytes], length: int | None) -> None:
        self._stream, self._length, self.consumed = stream, length, 0

    def read(self, size: int = -1) -> bytes:
        if self._length is not None:
            size = min(size, self._length - self.consumed)
        data = self._stream.read(size)
        if len(data) < size and self._length is not None:
            raise EOFError("the database is shorter than its index says")
        self.consumed += len(data)
        return data


@dataclass(frozen=True)
class Blob:
    """Content with a file name. `span` is (offset, length) inside the database at `path`."""

    path: str
    name: str
    span: tuple[int, int] | None = None
    content: bytes | None = None

    @classmethod
    def of(cls, file: PathLike | Blob) -> Blob:
        return file if isinstance(file, Blob) else cls(os.fspath(file), Path(file).name)

    @classmethod
    def of_text(cls, text: str, label: str) -> Blob:
        return cls(label, label, content=text.encode())

    def __str__(self) -> str:
        return f"{self.path} ({self.name} at byte {self.span[0]})" if self.span else self.path

    def error(self, cause: str, line: int | None = None) -> InputError:
        return InputError(f"{self}, line {line}: {cause}" if line else f"{self}: {cause}")

    def fingerprint(self) -> str:
        """Changes when the file does, and is the same through links and from every node."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self.error(error.strerror or str(error)) from error
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {self.name} {self.span}"

    def head(self) -> bytes:
        """The first lines, enough to tell the format."""
        with closing(self._narrow(8192)) as parts:
            return next(parts, b"").replace(b"\r", b"\n").lstrip()

    def read(self, max_bytes: int) -> bytes:
        return self._whole(self.chunks, max_bytes)

    def read_binary(self, max_bytes: int) -> bytes:
        """Unpacked, and otherwise as it is."""
        return self._whole(partial(self._unpacked, _CHUNK_BYTES), max_bytes)

    def lines(self, max_bytes: int) -> list[str]:
        return decode_text(self.read(max_bytes)).split("\n")

    def filled_lines(self, max_bytes: int) -> Iterator[tuple[int, str]]:
        """The number and the text of each line that is not blank, read as they are asked for."""
        self._check_size(self._size_on_disk(), max_bytes)
        first, size = 1, 0
        for chunk in self.chunks():
            self._check_size(size := size + len(chunk), max_bytes)
            if not chunk.isspace():
                lines = enumerate(decode_text(chunk).split("\n"), first)
                yield from (item for item in lines if item[1].strip())
            first += chunk.count(b"\n")

    def chunks(self) -> Iterator[bytes]:
        """Runs of whole lines, each ending in a plain newline."""
        rest = b""
        for part in self._narrow(_CHUNK_BYTES):
            data = rest + part
            # A carriage return at the very end may be the first half of a line end.
            end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r", 0, -1) + 1)
            rest = data[end:]
            if len(rest) > MAX_LINE_BYTES:
                raise self.error(f"a line is over the limit of {MAX_LINE_BYTES:,} bytes")
            if end:
                yield _plain_newlines(data[:end])
        if rest:
            yield _plain_newlines(rest + b"\n")

    def _whole(self, parts: Callable[[], Iterator[bytes]], max_bytes: int) -> bytes:
        self._check_size(self._size_on_disk(), max_bytes)
        return join_within(parts, max_bytes, self)

    def _size_on_disk(self) -> int:
        is_file = self.span is None and self.content is None and os.path.isfile(self.path)
        return os.path.getsize(self.path) if is_file else 0

    def _check_size(self, size: int, max_bytes: int) -> None:
        if size > max_bytes:
            raise self.error(f"over the limit of {max_bytes:,} bytes, unpacked")

    def _narrow(self, step: int) -> Generator[bytes, None, None]:
        """The parsers work on bytes, which only UTF-16 or 32 hides from them."""
        with closing(self._unpacked(step)) as parts:
            first = next(parts, b"")
            if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                yield decode_text(self.read_binary(MAX_UTF16_BYTES)).encode()
            else:
                yield first.removeprefix(codecs.BOM_UTF8)
                yield from parts

    def _unpacked(self, step: int) -> Generator[bytes, None, None]:
        try:
            stream = open(self.path, "rb") if self.content is None else io.BytesIO(self.content)  # noqa: SIM115
        except OSError as error:
            raise self.error(error.strerror or str(error)) from error
        try:
            with stream:
                yield from self._decompressed(stream, step)
        except READ_ERRORS as error:
            raise self.error(f"damaged or cut short ({error})") from error

    def _decompressed(self, stream: IO[bytes], step: int) -> Iterator[bytes]:
        offset, length = self.span or (0, None)
        stream.seek(offset)
        magic = stream.read(8)
        stream.seek(offset)
        for start, kind in _FOREIGN_FORMATS.items():
            if magic.startswith(start):
                raise self.error(f"this is {kind}; give plain or gzipped text")
        window = _Window(stream, length)
        source = gzip.GzipFile(fileobj=window, mode="rb") if magic[:2] == b"\x1f\x8b" else window
        size = 0
        while part := source.read(step):
            size += len(part)
            if size > max(_EXPANSION_GRACE_BYTES, MAX_EXPANSION * window.consumed):
                raise self.error(f"unpacks to over {MAX_EXPANSION} times its size, the limit")
            yield part


def _plain_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
