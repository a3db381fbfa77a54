"""Finding a name's files in every layout: flat, nested, divided, or packed with an index.

Listings are sorted byte arrays. Forked workers share those, whereas they would come to own a copy
of every Python string that they touch.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from openfold.data.readers.alignment_files import alignment_stem
from openfold.data.readers.blob import Blob
from openfold.data.readers.typed_json import read_typed_json
from openfold.errors import InputError

# In order of preference. ProteinNet's .core is listed so that it can be refused with a reason.
_STRUCTURE_RANK = {"cif": 0, "mmcif": 1, "pdb": 2, "ent": 3, "core": 4}
_PREDICTION_SUFFIX = re.compile(r"_model_\d_(?:un)?relaxed$")

_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Span = tuple[str, _Size, _Size]
_INDEX_SHAPE = 'an index, {name: {"db": file, "files": [[file name, offset, length], ...]}}'
_SAMPLED_RECORDS = 200


def pack_names(names: list[str]) -> np.ndarray:
    try:
        return np.array(names, "S")
    except UnicodeEncodeError:
        return np.array([os.fsencode(name) for name in names], "S")


def unpack_names(names: np.ndarray) -> list[str]:
    return os.fsdecode(b"\0".join(names.tolist())).split("\0") if len(names) else []


class NameTable:
    """The rows that a name has in a list."""

    def __init__(self, names: list[str]) -> None:
        packed = pack_names(names)
        self._rows = np.argsort(packed, kind="stable").astype(np.int32)
        self.sorted = packed[self._rows]

    def rows(self, name: str) -> list[int]:
        key = os.fsencode(name)
        if len(key) > self.sorted.itemsize:  # Searching would widen, and so copy, the table.
            return []
        start, end = self.sorted.searchsorted(key), self.sorted.searchsorted(key, "right")
        return self._rows[start:end].tolist()

    def names(self) -> list[str]:
        return unpack_names(self.sorted)


class _IndexRecord(msgspec.Struct):
    db: str
    files: list[_Span]


class PackedFiles:
    """Files that lie end to end in `.db` files, with a single or a super index.

    The index stays JSON text, and only the record of a name that is asked for is decoded.
    """

    def __init__(self, index_path: Path, folder: Path, lower_case: bool = False) -> None:
        self._index_path, self._folder = index_path, folder
        index = read_typed_json(index_path, dict[str, msgspec.Raw], _INDEX_SHAPE)
        self._records = b"".join(index.values())
        self._starts = np.cumsum([0, *map(len, index.values())])
        self.table = NameTable([name.lower() for name in index] if lower_case else list(index))
        # A sample finds a wrong kind of file or a missing shard before training starts.
        for row in range(0, len(index), len(index) // _SAMPLED_RECORDS + 1):
            self._blobs(row)

    def files(self, name: str) -> list[Blob]:
        return [blob for row in self.table.rows(name) for blob in self._blobs(row)]

    def _blobs(self, row: int) -> list[Blob]:
        text = self._records[self._starts[row] : self._starts[row + 1]]
        try:
            record = msgspec.json.decode(text, type=_IndexRecord | list[_Span])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"{self._index_path}: expected {_INDEX_SHAPE} ({error})") from error
        if isinstance(record, list):
            record = _IndexRecord(self._index_path.with_suffix(".db").name, record)
        for path in (self._folder / record.db, self._index_path.parent / record.db):
            if path.is_file():
                return [Blob(str(path), name, (start, size)) for name, start, size in record.files]
        raise InputError(
            f"{self._index_path}: names the database {record.db}, which is not in {self._folder}"
        )


class AlignmentFolders:
    """`<name>/<file>`, OpenProteinSet's `<name>/a3m/<file>`, or ColabFold's `<name>.a3m`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        names, entries = [], []
        for entry in list_folder(root, "alignment folder"):
            stem = alignment_stem(entry.name)
            # A link is taken for a folder unseen: following each one is slow on a cluster.
            if stem or entry.is_symlink() or entry.is_dir():
                names.append(stem or entry.name)
                entries.append(entry.name)
        self.table, self._entries = NameTable(names), pack_names(entries)

    def files(self, name: str) -> list[Blob]:
        paths = (self._root / os.fsdecode(self._entries[row]) for row in self.table.rows(name))
        found = ([str(path)] if alignment_stem(path.name) else _within(path) for path in paths)
        return [Blob.of(path) for path in chain.from_iterable(found)]


class Alignments:
    """Each name's alignment and hit files. A database's only index is found by itself."""

    def __init__(self, root: Path, index_path: Path | None = None) -> None:
        self._layout: PackedFiles | AlignmentFolders
        if index_path is None:
            self._layout = AlignmentFolders(root)
            index_path = None if len(self._layout.table.sorted) else _only_index(root)
        if index_path is not None:
            self._layout = PackedFiles(index_path, root)
        self.table = self._layout.table

    def files(self, name: str) -> list[Blob]:
        return [blob for blob in self._layout.files(name) if alignment_stem(blob.name)]


def _only_index(root: Path) -> Path | None:
    indices = list(root.glob("super.index")) or list(root.glob("*.index"))
    return indices[0] if len(indices) == 1 else None


class Structures:
    """Structure files by lower-case id.

    They lie in one folder, in the PDB's divided `<xy>/` folders, in OpenProteinSet's
    `<id>/pdb/`, or in a database. `root` may also be one file.
    """

    def __init__(self, root: Path, index_path: Path | None = None, what: str = "structure") -> None:
        self.root = root
        self._packed = PackedFiles(index_path, root, lower_case=True) if index_path else None
        if self._packed:
            self.table = self._packed.table
            return
        if root.is_file():
            self.root, found = root.parent, [(root.name.lower().partition(".")[0], 0, root.name)]
        else:
            found = sorted(_list_structures(root, "", f"{what} folder"))
        self.table = NameTable([entry_id for entry_id, _, _ in found])
        self._paths = pack_names([path for _, _, path in found])

    def find(self, entry_id: str) -> Blob | None:
        if self._packed:
            return _best_structure(self._packed.files(entry_id))
        rows = self.table.rows(entry_id)
        if not rows:
            return None
        path = self.root / os.fsdecode(self._paths[rows[0]])
        if path.is_dir():
            return _best_structure(map(Blob.of, _within(path)))
        return Blob.of(path)

    def digest(self) -> str:
        """Changes when an entry comes or goes."""
        return hashlib.sha256(self.table.sorted.tobytes()).hexdigest()


def _structure_name(name: str) -> tuple[str, int] | None:
    """The id in a structure file's name, and the rank of its format."""
    stem, _, extension = name.lower().removesuffix(".gz").rpartition(".")
    if not stem or extension not in _STRUCTURE_RANK:
        return None
    if extension == "ent":
        stem = stem.removeprefix("pdb")
    if stem.endswith("relaxed"):
        stem = _PREDICTION_SUFFIX.sub("", stem)
    return stem, _STRUCTURE_RANK[extension]


def _list_structures(root: Path, prefix: str, what: str) -> Iterable[tuple[str, int, str]]:
    for entry in list_folder(root / prefix, what):
        if named := _structure_name(entry.name):
            yield *named, prefix + entry.name
        elif entry.is_dir():
            if prefix.count("/") < 2 and (len(entry.name) == 2 or entry.name == "mmcif_files"):
                yield from _list_structures(root, f"{prefix}{entry.name}/", what)
            else:
                yield entry.name.lower(), len(_STRUCTURE_RANK), prefix + entry.name


def _best_structure(blobs: Iterable[Blob]) -> Blob | None:
    named = {(name[1], blob.name): blob for blob in blobs if (name := _structure_name(blob.name))}
    return named[min(named)] if named else None


def _within(folder: Path) -> list[str]:
    """The files of a folder and of the folders in it."""
    paths = []
    for entry in list_folder(folder, "folder"):
        inner = list_folder(Path(entry.path), "folder") if entry.is_dir() else [entry]
        paths += [item.path for item in inner]
    return paths


def list_folder(folder: Path, what: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise InputError(f"{folder}: cannot list this {what} ({error.strerror})") from error
