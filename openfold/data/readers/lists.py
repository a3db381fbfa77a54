"""Lists of names: filters, clusters, duplicate chains and obsolete entries."""

from __future__ import annotations

import re

from openfold.data.readers.blob import Blob
from openfold.errors import InputError
from openfold.files import PathLike, read_json

MAX_LIST_BYTES = 512 << 20

_SEPARATORS = str.maketrans(dict.fromkeys(",;\"'\ufeff\x1a", " "))
_PDB_ID = re.compile(r"[0-9][a-z0-9]{3}|pdb_[a-z0-9]{8}")


def split_name(name: str) -> tuple[str, str]:
    """The lower-case entry id and the chain of `<id>_<chain>`; no chain for a bare id."""
    entry, separator, chain = name.rpartition("_")
    return (entry.lower(), chain) if separator else (name.lower(), "")


def read_groups(path: PathLike) -> list[list[str]]:
    """The names on each line, split at white space or commas. A `#` starts a comment."""
    blob, groups = Blob.of(path), []
    for number, line in enumerate(blob.lines(MAX_LIST_BYTES), 1):
        if "\0" in line:
            raise blob.error("this is not a text file", number)
        if names := line.partition("#")[0].translate(_SEPARATORS).split():
            groups.append(names)
    if not groups:
        raise blob.error("lists no names")
    return groups


def read_names(path: PathLike) -> list[str]:
    """A filter: names as text, or as the values of a JSON list or mapping."""
    if Blob.of(path).head().startswith((b"{", b"[")):
        content = read_json(path)
        names = list(content.values()) if isinstance(content, dict) else content
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: expected a JSON list or mapping whose values are names")
    else:
        names = [name for group in read_groups(path) for name in group]
    if not names:
        raise InputError(f"{path}: lists no names")
    return names


def read_obsolete(path: PathLike) -> dict[str, str | None]:
    """Each obsolete entry's last successor, or None if it was withdrawn."""
    blob = Blob.of(path)
    successors: dict[str, str | None] = {}
    for number, line in enumerate(blob.lines(MAX_LIST_BYTES), 1):
        fields = line.lower().split()
        if fields[:1] != ["obslte"]:
            continue
        ids = [field for field in fields[1:] if _PDB_ID.fullmatch(field)]
        if not ids:
            raise blob.error("expected a date, an entry id and its successor", number)
        successors[ids[0]] = ids[1] if len(ids) > 1 else None
    if not successors:
        raise blob.error("has no OBSLTE line; expected the PDB's obsolete.dat")
    return {entry: _last_successor(entry, successors) for entry in successors}


def _last_successor(entry: str, successors: dict[str, str | None]) -> str | None:
    seen: set[str | None] = set()
    current: str | None = entry
    while current is not None and current in successors and current not in seen:
        seen.add(current)
        current = successors[current]
    return current
