"""`timings.json`: a JSON object with a line for each target, so that only that line is written."""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from openfold.files import atomic_write
from openfold.reports.in_place import replace_end

_START, _BETWEEN, _END = b"{\n", b",\n", b"\n}\n"
_SPARE_BYTES = 32  # for the times of a target that is made again, with relaxation perhaps


class TimingsFile:
    """It is read and written whole at first, and again only if another job has changed it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, tuple[int, int]] = {}  # each line's start and length
        self._as_left: tuple[int, ...] = ()

    def record(self, name: str, seconds: dict[str, float]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as stream:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(stream, fcntl.LOCK_EX)
            # By its path: the job that had the lock may have replaced the file.
            is_as_left = _stamp(self._path.stat()) == self._as_left
            if is_as_left and self._write_line(stream.fileno(), name, seconds):
                self._as_left = _stamp(os.fstat(stream.fileno()))
            else:
                self._write_all(_entries(self._path.read_bytes()) | {name: seconds})

    def _write_line(self, descriptor: int, name: str, seconds: dict[str, float]) -> bool:
        """False if the target's line has no room."""
        line = _line(name, seconds)
        if name not in self._places:
            end = os.fstat(descriptor).st_size - len(_END)
            replace_end(descriptor, end, _BETWEEN + line + _END)
            self._places[name] = end + len(_BETWEEN), len(line)
            return True
        start, length = self._places[name]
        line = line.rstrip().ljust(length)
        return len(line) == length and os.pwrite(descriptor, line, start) == length

    def _write_all(self, entries: dict[str, Any]) -> None:
        lines = {name: _line(name, seconds) for name, seconds in entries.items()}
        with atomic_write(self._path, "wb") as stream:
            stream.write(_START + _BETWEEN.join(lines.values()) + _END)
            stream.flush()
            self._as_left = _stamp(os.fstat(stream.fileno()))
        self._places, start = {}, len(_START)
        for name, line in lines.items():
            self._places[name] = start, len(line)
            start += len(line) + len(_BETWEEN)


def _line(name: str, seconds: Any) -> bytes:
    return f"  {json.dumps(name)}: {json.dumps(seconds)}".encode() + b" " * _SPARE_BYTES


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entries(content: bytes) -> dict[str, Any]:
    """Of a file that a kill has cut short, the lines that are whole."""
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(content))
    entries: dict[str, Any] = {}
    for line in content.splitlines():
        with suppress(ValueError, RecursionError):
            found = json.loads(b"{" + line.rstrip(b", ") + b"}")
            entries |= {name: value for name, value in found.items() if isinstance(value, dict)}
    return entries
