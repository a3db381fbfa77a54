"""Reading files as people save them, and replacing files atomically."""

import codecs
import gzip
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from openfold.errors import InputError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 2 << 30
READ_ERRORS = (OSError, EOFError, zlib.error)
_GZIP_MAGIC = b"\x1f\x8b"
_READ_STEP = 16 << 20


@contextmanager
def atomic_write(path: PathLike, mode: str = "w", *, durable: bool = True) -> Iterator[IO[Any]]:
    """Write beside `path` and rename on success, so that `path` is never partly written.

    `durable` waits for the disk first; files that can be rebuilt may skip that.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:200]}.{uuid.uuid4().hex[:12]}.partial")
    text_options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        with open(partial, mode, **text_options) as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def open_binary(path: PathLike) -> IO[bytes]:
    """Open a file for reading, through gzip if its content is compressed."""
    try:
        with open(path, "rb") as stream:
            compressed = stream.read(2) == _GZIP_MAGIC
        return cast(IO[bytes], gzip.open(path, "rb") if compressed else open(path, "rb"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def read_bytes(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return a file's unpacked content, refusing it as soon as it passes `max_bytes`."""
    parts, size = [], 0
    with open_binary(path) as stream:
        try:
            while part := stream.read(min(_READ_STEP, max_bytes + 1)):
                parts.append(part)
                size += len(part)
                if size > max_bytes:
                    raise InputError(f"{path}: over the limit of {max_bytes:,} bytes, unpacked")
        except READ_ERRORS as error:
            raise InputError(f"{path}: damaged or cut short ({error})") from error
    return b"".join(parts)


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows text, with every line end turned into a newline."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, max_bytes))


def read_json(path: PathLike, **options: Any) -> Any:
    """Parse a JSON file; `options` go to `json.loads`."""
    try:
        return json.loads(read_text(path), **options)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
        ) from error
    except RecursionError as error:
        raise InputError(f"{path}: JSON nested too deeply") from error


def write_json(path: PathLike, content: Any, indent: int | None = 2) -> None:
    with atomic_write(path) as stream:
        json.dump(content, stream, indent=indent)
        stream.write("\n")
