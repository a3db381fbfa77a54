"""Cache entries: JSON facts and plain arrays, keyed by all that shapes them."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from openfold.data.cache.fillers import code_digest
from openfold.data.cache.packs import KEY_BYTES, DiskPacks, MemoryPacks
from openfold.data.sources import default_cache_dir
from openfold.settings.legacy import say_once

# Raise this whenever an entry's layout changes. Each version, and each state of the readers, has
# its own folder, so that checkouts can share a directory without reading each other's entries.
FORMAT_VERSION = 1
# Readers with this digest give the entries of release 73d4514, whose folder has no suffix.
RELEASED_READERS = "89261205caf3a38c"
# The default folder is in the user's home, whose quota a full training set would exhaust.
DEFAULT_FOLDER_MAX_BYTES = 10 << 30
_LEAST_BYTES = 1 << 10
_MEMORY_BYTES = 32 << 20
_ALIGNMENT = 8


@dataclass(frozen=True, eq=False)
class Entry:
    facts: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


def cache_key(*parts: object) -> bytes:
    return _digest(json.dumps(parts, default=str).encode())


def folder_name() -> str:
    suffix = "" if code_digest() == RELEASED_READERS else f"-{code_digest()}"
    return f"v{FORMAT_VERSION}{suffix}"


def _room_beside(others: list[Path]) -> int:
    """Two full folders may share the default place, and no more."""
    used = sum(pack.stat().st_size for folder in others for pack in folder.glob("*.pack"))
    return max(_LEAST_BYTES, min(DEFAULT_FOLDER_MAX_BYTES, 2 * DEFAULT_FOLDER_MAX_BYTES - used))


class FeatureCache:
    """Without a folder it holds only the last few entries, in memory.

    `warns` reports a folder that cannot be written.
    """

    def __init__(self, folder: Path | None, warns: bool = True) -> None:
        self.packs: DiskPacks | MemoryPacks = MemoryPacks(_MEMORY_BYTES)
        if folder is not None:
            in_home = folder == default_cache_dir() and not os.environ.get("OPENFOLD_CACHE_DIR")
            own = folder / folder_name()
            others = [path for path in folder.glob(f"v{FORMAT_VERSION}*") if path != own]
            if others and not own.exists():
                say_once(
                    f"The feature cache in {folder} was filled by other readers than this "
                    f"checkout's. It is left as it is, and {own.name} is filled beside it."
                )
            self.packs = DiskPacks(own, _room_beside(others) if in_home else None, warns)

    def get(self, key: bytes) -> Entry | None:
        value = self.packs.get(key)
        return None if value is None else _decode(value)

    def put(self, key: bytes, entry: Entry) -> None:
        self.packs.put(key, _encode(entry))

    def shared(self, key: bytes, build: Callable[[], Entry]) -> Entry:
        """Get or build an entry whose arrays are stored once, however many keys lead to them."""
        link = self.get(key)
        if link and (content := self.get(bytes.fromhex(link.facts["arrays"]))):
            return Entry(link.facts, content.arrays)
        entry = build()
        value = _encode(Entry({}, entry.arrays))
        address = _digest(value)
        if self.packs.get(address) is None:
            self.packs.put(address, value)
        self.put(key, Entry({**entry.facts, "arrays": address.hex()}))
        return entry


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_BYTES]


def _encode(entry: Entry) -> bytes:
    layout = [(name, array.dtype.str, array.shape) for name, array in entry.arrays.items()]
    parts = [json.dumps([entry.facts, layout]).encode() + b"\n"]
    parts += [array.tobytes() for array in entry.arrays.values()]
    return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)))


def _decode(value: bytearray) -> Entry:
    offset = value.index(b"\n") + 1
    facts, layout = json.loads(value[:offset])
    arrays = {}
    for name, dtype, shape in layout:
        offset += -offset % _ALIGNMENT
        arrays[name] = np.frombuffer(value, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    return Entry(facts, arrays)
