"""Lists of names: filters, clusters, duplicate chains and obsolete entries."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from openfold.data.readers.blob import Blob
from openfold.data.readers.names import (
    as_listed_by_the_system,
    standard_name,
    unescape_name,
    without_extension,
)
from openfold.data.readers.names import split_name as split_name
from openfold.data.readers.tables import Table
from openfold.errors import InputError
from openfold.files import PathLike, decode_text, read_json

MAX_LIST_BYTES = 512 << 20
_MAX_LINE_NAMES = 1_000_000

_SEPARATORS = str.maketrans(dict.fromkeys(",;\"'\ufeff\x1a", " "))
_PDB_ID = re.compile(r"[0-9][a-z0-9]{3}|pdb_[a-z0-9]{8}")
_NAME_COLUMN = r"(?:pdb|entry|structure|target|file)(?:id|code|name)|pdb|pdbchain|chainname|id|name"
_LOOSE_NAME_COLUMN = r"entry|structure|target|file|code|ids"
_CHAIN_COLUMN = r"(?:auth|pdbid|h|l|antigen)?(?:chain|asym)(?:id|name)?s?"
_CLUSTER_COLUMN = r"cluster(?:id|name|number)?"
_HEADER = f"{_NAME_COLUMN}|{_CHAIN_COLUMN}|{_CLUSTER_COLUMN}"
_CD_HIT_MEMBER = re.compile(r">(\S+)\.\.\.")

# Whether a text, just as it stands, names a file or a chain of the set at hand.
IsName = Callable[[str], bool]


def _no_name(text: str) -> bool:
    return False


def read_groups(path: PathLike, is_name: IsName = _no_name) -> list[list[str]]:
    """The names on each line, split at white space or commas. A `#` starts a comment."""
    return list(_groups(Blob.of(path), is_name))


def _unescaped(word: str, is_name: IsName) -> str:
    """A file may have `%20` in its very name."""
    name = unescape_name(word)
    return word if name != word and not is_name(name) and is_name(word) else name


def _groups(blob: Blob, is_name: IsName) -> Iterator[list[str]]:
    is_empty = True
    for number, line in blob.filled_lines(MAX_LIST_BYTES):
        if "\0" in line:
            raise blob.error("this is not a text file", number)
        names = line.partition("#")[0].translate(_SEPARATORS).split(None, _MAX_LINE_NAMES)
        if not line.isascii():
            names = list(map(as_listed_by_the_system, names))
        if names != [whole := as_listed_by_the_system(line.strip())] and is_name(whole):
            names = [whole]
        if names:
            if len(names) > _MAX_LINE_NAMES:
                raise blob.error(f"over the limit of {_MAX_LINE_NAMES:,} names in a line", number)
            is_empty = False
            yield [_unescaped(word, is_name) for word in names] if "%" in line else names
    if is_empty:
        raise blob.error("lists no names")


def read_clusters(path: PathLike, is_name: IsName = _no_name) -> list[list[str]]:
    """A cluster on each line, a table with a `cluster` column, or CD-HIT's `.clstr`."""
    blob = Blob.of(path)
    table = Table.of(blob, _HEADER)
    clusters: dict[str, list[str]] = defaultdict(list)
    if blob.head().startswith(b">Cluster"):
        label = ""
        for _, line in blob.filled_lines(MAX_LIST_BYTES):
            label = line if line.startswith(">Cluster") else label
            clusters[label] += _CD_HIT_MEMBER.findall(line[:1000])
    elif (labels := table.find(_CLUSTER_COLUMN)) and _name_columns(table):
        for names, cells in _named_rows(table):
            clusters[cells[labels[0]]] += names
    return list(clusters.values()) or read_groups(path, is_name)


def read_names(path: PathLike, is_name: IsName = _no_name) -> list[str]:
    """A filter: names as text, in a table, or as the values of a JSON list or mapping."""
    if not (names := list(each_name(path, is_name))):
        raise InputError(f"{path}: lists no names")
    return names


def each_name(path: PathLike, is_name: IsName = _no_name) -> Iterator[str]:
    """Text is read as the names are asked for, so a caller can refuse the first bad one."""
    blob = Blob.of(path)
    if is_name(decode_text(blob.head()).partition("\n")[0].strip()):  # and so no header
        yield from (name for group in _groups(blob, is_name) for name in _join_chains(group))
    elif blob.head().startswith((b"{", b"[")):
        content = read_json(path, MAX_LIST_BYTES)
        names = list(content.values()) if isinstance(content, dict) else content
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: expected a JSON list or mapping whose values are names")
        yield from names
    elif _name_columns(table := Table.of(blob, _HEADER)) and len(table.columns) > 1:
        yield from (name for found, _ in _named_rows(table) for name in found)
    else:
        for group in islice(_groups(blob, is_name), bool(_name_columns(table)), None):
            yield from _join_chains(group)


def _name_columns(table: Table) -> list[int]:
    """The column of the entries or whole names, and those of chains; none without a header."""
    chains = table.find(_CHAIN_COLUMN)
    loose = table.find(_LOOSE_NAME_COLUMN) if chains or table.find(_CLUSTER_COLUMN) else []
    names = table.find(r"pdb(?:id|code)?") + table.find(_NAME_COLUMN) + loose + chains
    return names[:1] + [column for column in chains if column != names[0]]


def _named_rows(table: Table) -> Iterator[tuple[list[str], list[str]]]:
    """The names that each row stands for, and its cells."""
    name_column, *chain_columns = _name_columns(table)
    for number, cells in table.rows(MAX_LIST_BYTES):
        if not (name := cells[name_column].partition("#")[0].strip()):
            raise table.blob.error(f"the column {table.columns[name_column]!r} is empty", number)
        chains = re.findall(r"\w+", " ".join(cells[column] for column in chain_columns))
        if len(chain_columns) > 1:
            chains = [chain for chain in chains if chain != "NA"]  # SAbDab's empty cell
        yield [_chain_name(name, chain) for chain in chains] or [name], cells


def _join_chains(words: list[str]) -> list[str]:
    """Without a header, `1abc,A,B` is two chains: one or two letters after a longer name."""
    names: list[str] = []
    entry = ""
    for word in words:
        if len(entry) > 2 >= len(word) and word.isalpha():
            if names[-1] == entry:
                names.pop()
            names.append(_chain_name(entry, word))
        else:
            names.append(entry := word)
    return names


def _chain_name(entry: str, chain: str) -> str:
    entry = standard_name(without_extension(entry))
    if split_name(chain)[0] == entry.lower():  # The cell repeats the entry.
        return chain
    is_whole = entry.endswith(f"_{chain}") or _PDB_ID.fullmatch(entry.partition("_")[0])
    return entry if is_whole and "_" in entry else f"{entry}_{chain}"


def read_obsolete(path: PathLike) -> dict[str, str | None]:
    """Each obsolete entry's last successor, or None if it was withdrawn."""
    blob = Blob.of(path)
    successors: dict[str, str | None] = {}
    for number, line in blob.filled_lines(MAX_LIST_BYTES):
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
