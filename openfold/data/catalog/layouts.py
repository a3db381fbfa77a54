"""Finding a name's files in every layout: flat, nested, divided, or packed with an index.

Listings are sorted byte arrays. Forked workers share those, whereas they would come to own a copy
of every Python string that they touch.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from openfold.data.readers.alignment_files import alignment_stem, may_hold_alignment
from openfold.data.readers.blob import Blob
from openfold.data.readers.coordinates.formats import STRUCTURE_EXTENSIONS
from openfold.data.readers.names import entry_spellings, file_stem, parse_name, standard_name
from openfold.data.readers.typed_json import read_typed_json
from openfold.errors import InputError

# ProteinNet's .core is listed so that it can be refused with a reason.
_STRUCTURE_RANK = {name: rank for rank, name in enumerate((*STRUCTURE_EXTENSIONS, "core"))}
_PREDICTION_SUFFIX = re.compile(r"_model_\d_(?:un)?relaxed$", re.IGNORECASE)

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
            try:
                is_there = path.is_file()
            except OSError as error:
                cause = f"cannot open its database {record.db[:80]} ({error.strerror})"
                raise InputError(f"{self._index_path}: {cause}") from error
            if is_there:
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

    def __init__(self, root: Path | None, index_path: Path | None = None) -> None:
        self._layout: PackedFiles | AlignmentFolders | None = None
        if root is None:
            self.table = NameTable([])
            return
        if index_path is None:
            self._layout = AlignmentFolders(root)
            index_path = None if len(self._layout.table.sorted) else _only_index(root)
        if index_path is not None:
            self._layout = PackedFiles(index_path, root)
        assert self._layout is not None
        self.table = self._layout.table

    def files(self, name: str) -> list[Blob]:
        return self.sort_files(name)[0]

    def sort_files(self, name: str) -> tuple[list[Blob], list[Blob]]:
        """The files to read, and the others."""
        blobs = self._layout.files(name) if self._layout else []
        read = [blob for blob in blobs if may_hold_alignment(blob.name)]
        return read, [blob for blob in blobs if blob not in read]


def _only_index(root: Path) -> Path | None:
    indices = list(root.glob("super.index")) or list(root.glob("*.index"))
    return indices[0] if len(indices) == 1 else None


class Structures:
    """Structure files by id, which is in lower case unless only case tells two files apart.

    They lie in one folder, in the PDB's divided `<xy>/` folders, in OpenProteinSet's
    `<id>/pdb/`, or in a database. `root` may also be one file. `unread` lists the files
    that have no format of ours, or whose id another file has.
    """

    def __init__(self, root: Path, index_path: Path | None = None, what: str = "structure") -> None:
        self.root = root
        self.unread: list[str] = []
        self._packed = PackedFiles(index_path, root, lower_case=True) if index_path else None
        if self._packed:
            self.table = self._packed.table
            return
        if root.is_file():
            stem = (_structure_name(root.name) or root.name.partition("."))[0]
            self.root, found = root.parent, [(stem.lower(), 0, root.name)]
        else:
            found = _with_ids(list(_list_structures(root, "", f"{what} folder", self.unread)))
            self.unread += _hidden_by_others(found)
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

    def locate(self, name: str) -> tuple[str, str] | None:
        """The id under which a name's structure is filed, and the chain that the name gives."""
        return locate(name, self.table.rows)

    def digest(self) -> str:
        """Changes when an entry comes or goes."""
        return hashlib.sha256(self.table.sorted.tobytes()).hexdigest()


def locate(name: str, is_filed: Callable[[str], object]) -> tuple[str, str] | None:
    stem, chain_id = name.rsplit("_", 1) if "_" in name else (name, "")
    if filed := filed_id(stem, is_filed) or filed_id(name, is_filed):
        return filed, chain_id
    entry_id, chain_id = parse_name(name)
    filed = next(filter(is_filed, entry_spellings(entry_id)), None)
    return (filed, chain_id) if filed else None


def filed_id(stem: str, is_filed: Callable[[str], object]) -> str | None:
    """The id of the file that has this name."""
    return next(filter(is_filed, (stem, stem.lower())), None)


def is_exact_name(text: str, is_filed: Callable[[str], object]) -> bool:
    """Whether a text is a file's name, its id or `<id>_<chain>`, with nothing else in it."""
    stem, _, chain_id = text.rpartition("_")
    ids = (text, file_stem(text.rpartition("/")[2]), stem if chain_id.isalnum() else None)
    return any(filed_id(entry, is_filed) for entry in ids if entry)


def chain_names(
    entry_id: str, chain_ids: Collection[str], is_filed: Callable[[str], object]
) -> list[str]:
    """`<id>_<chain>`, but a file of one chain may carry that name already, as 1abc_A.pdb does."""
    if len(chain_ids) == 1 and entry_id == entry_id.lower():
        (chain_id,) = chain_ids
        stem = entry_id.removesuffix(f"_{chain_id.lower()}")
        name = f"{stem}_{chain_id}" if chain_id.strip() else entry_id
        if (place := locate(name, is_filed)) and place[0] == entry_id:
            return [name]
    return [f"{entry_id}_{chain_id}" for chain_id in chain_ids]


def _structure_name(name: str) -> tuple[str, int] | None:
    """The id in a structure file's name, as it is spelled there, and the rank of its format."""
    stem, _, extension = (name[:-3] if name[-3:].lower() == ".gz" else name).rpartition(".")
    if not stem or (extension := extension.lower()) not in _STRUCTURE_RANK:
        return None
    if extension == "ent" and stem[:3].lower() == "pdb":
        stem = stem[3:] or stem
    if stem[-7:].lower() == "relaxed":
        stem = _PREDICTION_SUFFIX.sub("", stem)
    return stem, _STRUCTURE_RANK[extension]


def _with_ids(files: list[tuple[str, int, str]]) -> list[tuple[str, int, str]]:
    """Sorted. `1ABC` and `1abc` are one entry, whereas `Design` and `design` are two."""
    spellings = defaultdict(set)
    for stem, _, _ in files:
        spellings[stem.lower()].add(stem)
    twins = {
        lower
        for lower, stems in spellings.items()
        if len(stems) > 1 and len(set(map(standard_name, stems))) > 1
    }
    return sorted((s if s.lower() in twins else s.lower(), rank, path) for s, rank, path in files)


def _hidden_by_others(files: list[tuple[str, int, str]]) -> list[str]:
    """Those that share an id and a format with an earlier file, without being its gzipped twin."""
    return [
        path
        for (*earlier, earlier_path), (*this, path) in pairwise(files)
        if this == earlier and path != f"{earlier_path}.gz"
    ]


def _list_structures(
    root: Path, prefix: str, what: str, unread: list[str]
) -> Iterable[tuple[str, int, str]]:
    for entry in list_folder(root / prefix, what):
        if named := _structure_name(entry.name):
            yield *named, prefix + entry.name
        elif entry.is_dir():
            if prefix.count("/") < 2 and (len(entry.name) == 2 or entry.name == "mmcif_files"):
                yield from _list_structures(root, f"{prefix}{entry.name}/", what, unread)
            else:
                yield entry.name, len(_STRUCTURE_RANK), prefix + entry.name
        elif not alignment_stem(entry.name):
            unread.append(prefix + entry.name)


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
