"""Reading files as people save them, and replacing files atomically."""

import gzip
import json
import os
import sys
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from charset_normalizer import from_bytes

from openfold.errors import InputError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 2 << 30
READ_ERRORS = (OSError, EOFError, zlib.error)
_GZIP_MAGIC = b"\x1f\x8b"
_READ_STEP = 1 << 20
_KEPT_UNMEASURED_BYTES = 64 << 20
# Sequences and coordinates look like no language, so the library's statistics are turned off,
# and the first of these encodings that fits is taken.
_FIRST_THAT_FITS: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"],
    "preemptive_behaviour": False,
    "threshold": float("inf"),
    "steps": 1,
    "chunk_size": 1,
}


@contextmanager
def atomic_write(path: PathLike, mode: str = "w", *, durable: bool = True) -> Iterator[IO[Any]]:
    """Write beside `path` and rename on success, so that `path` is never partly written.

    `durable` waits for the disk first; files that can be rebuilt may skip that.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".{target.name[:200]}.{uuid.uuid4().hex[:12]}.partial")
    text_options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        with open(unfinished, mode, **text_options) as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        os.replace(unfinished, target)
    finally:
        unfinished.unlink(missing_ok=True)


def open_binary(path: PathLike) -> IO[bytes]:
    """Open a file for reading, through gzip if its content is compressed."""
    try:
        with open(path, "rb") as stream:
            compressed = stream.read(2) == _GZIP_MAGIC
        return cast(IO[bytes], gzip.open(path, "rb") if compressed else open(path, "rb"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def join_within(parts: Callable[[], Iterable[bytes]], max_bytes: int, label: object) -> bytes:
    """All that `parts()` gives. Large content is measured first, so a refusal needs no memory."""
    kept, size = [], 0
    for part in parts():
        size += len(part)
        if size > max_bytes:
            raise InputError(f"{label}: over the limit of {max_bytes:,} bytes, unpacked")
        if size <= _KEPT_UNMEASURED_BYTES:
            kept.append(part)
    return b"".join(kept if size <= _KEPT_UNMEASURED_BYTES else parts())


def read_bytes(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return a file's unpacked content, refusing it as soon as it passes `max_bytes`."""

    def parts() -> Iterator[bytes]:
        with open_binary(path) as stream:
            try:
                yield from iter(partial(stream.read, _READ_STEP), b"")
            except READ_ERRORS as error:
                raise InputError(f"{path}: damaged or cut short ({error})") from error

    return join_within(parts, max_bytes, path)


def decode_text(content: bytes) -> str:
    """Unicode or Windows text, with every line end turned into a newline."""
    text = str(from_bytes(content, **_FIRST_THAT_FITS).best())
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, max_bytes))


def read_json(
    path: PathLike, max_bytes: int = MAX_TEXT_BYTES, unique_keys: bool = False, **options: Any
) -> Any:
    """Parse a JSON file; `options` go to `json.loads`."""
    text = read_text(path, max_bytes)
    if unique_keys:
        options["object_pairs_hook"] = partial(_without_repeats, path)
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
        ) from error
    except RecursionError as error:
        raise InputError(f"{path}: JSON nested too deeply") from error
    except InputError:
        raise
    except ValueError as error:
        most = sys.get_int_max_str_digits()
        raise InputError(f"{path}: a number is over the limit of {most:,} digits") from error


def _without_repeats(path: PathLike, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"{path}: the key {key[:100]!r} is given twice; keep one")
    return dict(pairs)


def write_json(path: PathLike, content: Any, indent: int | None = 2) -> None:
    with atomic_write(path) as stream:
        json.dump(content, stream, indent=indent)
        stream.write("\n")
