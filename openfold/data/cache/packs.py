"""Byte strings by key, on disk in a fixed number of files, or in a bounded part of memory."""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import struct
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

logger = logging.getLogger(__name__)

KEY_BYTES = 16
_BUCKETS = 256
_LOCATION = struct.Struct("<QQI")  # offset, length, checksum
_RESERVED_BYTES = 1 << 30


class DiskPacks:
    """Each of 256 buckets is a pack and its index, both append-only; the last record wins.

    So millions of entries take 512 inodes. Writers lock a bucket where the file system can, but
    nothing depends on it: a torn or damaged entry fails its checksum and counts as absent.
    """

    def __init__(self, folder: Path, max_bytes: int | None = None, warns: bool = True) -> None:
        self.folder, self._warns = folder, warns
        self._max_pack_bytes = max_bytes // _BUCKETS if max_bytes else None
        self.refusal: str | None = None

    def get(self, key: bytes) -> bytearray | None:
        stem = f"{self.folder}/{key[0]:02x}"
        try:
            with open(f"{stem}.index", "rb", buffering=0) as stream:
                index = stream.read()
            if (record := index.rfind(key)) < 0:
                return None
            offset, length, checksum = _LOCATION.unpack_from(index, record + KEY_BYTES)
            with open(f"{stem}.pack", "rb") as pack:
                if offset + length > os.fstat(pack.fileno()).st_size:
                    return None
                pack.seek(offset)
                pack.readinto(value := bytearray(length))
        except (OSError, struct.error):
            return None
        return value if _checksum(key, value) == checksum else None

    def put(self, key: bytes, value: bytes) -> None:
        """A cache that is read-only or full still serves what it has, after one warning."""
        try:
            self._append(key, value)
        except OSError as error:
            self.refusal = error.strerror or str(error)
            if self._warns:
                self._warns = False
                logger.warning(
                    "Cannot add to the feature cache %s (%s), so files will be parsed at each "
                    "use. Name another folder with --feature_cache_dir.",
                    self.folder,
                    self.refusal,
                )

    def _append(self, key: bytes, value: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(self.folder)
        if disk.free < min(_RESERVED_BYTES, disk.total // 20):
            raise OSError("its disk is nearly full")
        stem = f"{self.folder}/{key[0]:02x}"
        with open(f"{stem}.index", "ab", buffering=0) as index:
            _lock(index)
            with open(f"{stem}.pack", "ab") as pack:
                offset = pack.tell()
                if self._max_pack_bytes and offset > self._max_pack_bytes:
                    raise OSError("it has reached the size limit of the default folder")
                pack.write(value)
            index.write(key + _LOCATION.pack(offset, len(value), _checksum(key, value)))

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """Let one process do a long job while the others wait for its entries."""
        with ExitStack() as stack:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                _lock(stack.enter_context(open(self.folder / f"{name}.lock", "ab")))
            yield


class MemoryPacks:
    """The most recently used entries, for a run without a cache folder."""

    refusal = None

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._free = max_bytes

    def get(self, key: bytes) -> bytearray | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return bytearray(self._entries[key])

    def put(self, key: bytes, value: bytes) -> None:
        self._free += len(self._entries.pop(key, b"")) - len(value)
        self._entries[key] = value
        while self._free < 0:
            self._free += len(self._entries.popitem(last=False)[1])

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        yield


def _checksum(key: bytes, value: bytes | bytearray) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _lock(stream: IO[bytes]) -> None:
    with suppress(OSError):  # Some Lustre and NFS mounts have no locks.
        fcntl.flock(stream, fcntl.LOCK_EX)
