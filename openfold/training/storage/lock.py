"""One job at a time in a run's folder, also where nodes do not see each other's locks.

The kernel's lock ends with its process, so a killed job blocks nobody. Some shared file systems
have no locks, or only within a node. For those, the holder keeps rewriting the file, and a job that
finds it written by another node watches whether it still changes.
"""

import errno
import fcntl
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from openfold.errors import InputError

log = logging.getLogger(__name__)

BEAT_SECONDS = 3.0
SILENCE_SECONDS = 30.0  # after which a holder counts as dead
_POLL_SECONDS = 0.2
_held_here: set[Path] = set()  # the kernel never refuses a process its own lock


class _Busy(InputError):
    def __init__(self, path: Path, record: bytes = b"") -> None:
        holder = record.decode(errors="replace").split()[:2]
        where = " (on {}, process {})".format(*holder) if len(holder) == 2 else ""
        super().__init__(
            f"Another job is training in {path.parent} right now{where}. Wait for it, or give "
            "another output folder."
        )


@contextmanager
def locked(path: Path, patience_seconds: float = 0.0) -> Iterator[None]:
    """Hold the file at `path`, which exists only meanwhile. A holder is awaited for so long."""
    if (key := path.resolve()) in _held_here:
        raise _Busy(path)
    with ExitStack() as stack:
        _held_here.add(key)
        stack.callback(_held_here.discard, key)
        stream = stack.enter_context(_acquire(path, time.monotonic() + patience_seconds))
        stack.callback(_remove, path, stream)
        _sign(stream, 0)
        done = threading.Event()
        heart = threading.Thread(target=_beat, args=(stream, done), daemon=True)
        heart.start()
        stack.callback(heart.join)
        stack.callback(done.set)
        yield


@contextmanager
def in_turn(path: Path) -> Iterator[None]:
    """Wait for the other processes that are in here, where the file system has locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.lockf(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield


def _acquire(path: Path, deadline: float) -> IO[bytes]:
    silent, has_said = b"", False
    while True:
        try:
            with ExitStack() as stack:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                stream = stack.enter_context(open(descriptor, "r+b", buffering=0))
                record = stream.read()
                has_locks = _take(stream, path, record)
                if not _is_at(path, stream):  # its holder has just removed it
                    continue
                is_local = has_locks and record.startswith(f"{socket.gethostname()} ".encode())
                if is_local or record in (b"", silent):
                    stack.pop_all()
                    return stream
            if not has_said:
                log.info("Watching %s for %g s, in case its job is alive.", path, SILENCE_SECONDS)
            _watch(path, record)
            silent = record
        except _Busy:
            if time.monotonic() >= deadline:
                raise
            if not has_said:
                log.info("Waiting for the job that holds %s to end.", path.parent)
            has_said = True
            time.sleep(_POLL_SECONDS)


def _take(stream: IO[bytes], path: Path, record: bytes) -> bool:
    """False where the file system has no locks."""
    try:
        fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise _Busy(path, record) from None
        return False
    return True


def _watch(path: Path, record: bytes) -> None:
    """Returns if the holder has left or is silent. No two nodes' clocks are compared."""
    deadline = time.monotonic() + SILENCE_SECONDS
    with suppress(FileNotFoundError):
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (now := path.read_bytes()) != record:  # opened anew, or NFS may answer from cache
                raise _Busy(path, now)
        log.info("The job that left %s is silent, so this one takes over.", path)


def _is_at(path: Path, stream: IO[bytes]) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(stream.fileno()))
    except OSError:
        return False


def _remove(path: Path, stream: IO[bytes]) -> None:
    with suppress(OSError):
        if _is_at(path, stream):
            path.unlink()


def _sign(stream: IO[bytes], beat: int) -> None:
    record = f"{socket.gethostname()} {os.getpid()} {beat}\n".encode()
    with suppress(OSError):  # a full disk is reported by the files that matter
        os.pwrite(stream.fileno(), record, 0)
        stream.truncate(len(record))
        os.fsync(stream.fileno())


def _beat(stream: IO[bytes], done: threading.Event) -> None:
    beats = itertools.count(1)
    while not done.wait(BEAT_SECONDS):
        _sign(stream, next(beats))
