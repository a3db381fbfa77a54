"""Cluster sizes, from a file that lists chains (`1AYA_A`) or entities (`1AYA_1`)."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container
from functools import cached_property
from pathlib import Path

from openfold.data.cache.structures import EntryInfo
from openfold.data.catalog.layouts import is_exact_name
from openfold.data.readers.blob import Blob
from openfold.data.readers.lists import read_clusters
from openfold.data.readers.names import parse_name, standard_name
from openfold.errors import InputError

BY_CHAIN = "# by chain"  # As the first line, for chains that have numbers for names.
_COMPUTED_MODEL = re.compile(r"(?:AF|MA)_", re.IGNORECASE)


class Clusters:
    """A cluster's size counts chains, also those that are not in the training set.

    The RCSB lists computed models too. They count only where the set holds them.
    """

    def __init__(self, path: Path, structure_ids: Container[str] = ()) -> None:
        self._is_filed = structure_ids.__contains__
        self._cluster_of: dict[tuple[str, str], int] = {}
        self._uncounted: set[tuple[str, str]] = set()
        groups = read_clusters(path, lambda text: is_exact_name(text, self._is_filed))
        for number, group in enumerate(groups):
            members = {self._parse(name): name for name in group}
            # MMseqs2 gives each member a line, beside its representative. Others give a number.
            number = next((self._cluster_of[m] for m in members if m in self._cluster_of), number)
            self._cluster_of.update(dict.fromkeys(members, number))
            self._uncounted.update(
                m for m, name in members.items() if name.isdigit() or _COMPUTED_MODEL.match(name)
            )
        counted = [member for member in self._cluster_of if member not in self._uncounted]
        self._sizes = Counter(map(self._cluster_of.__getitem__, counted))
        suffixes = [suffix for _, suffix in counted or self._cluster_of if suffix]
        if not suffixes:
            raise InputError(f"{path}: expected a cluster on each line, such as 1AYA_A 1AYB_A")
        # Large entries have chains with digits for names, but never most of an archive.
        numbered = sum(map(str.isdigit, suffixes)) > 0.9 * len(suffixes)
        self.by_entity = numbered and not Blob.of(path).head().startswith(BY_CHAIN.encode())

    def _parse(self, name: str) -> tuple[str, str]:
        entry, _, suffix = name.rpartition("_")
        is_as_filed = self._is_filed(entry) and not entry.startswith("pdb_0000")
        return (entry, suffix) if is_as_filed else parse_name(name)

    @cached_property
    def _a_member_of(self) -> dict[str, tuple[str, str]]:
        return {member[0]: member for member in self._cluster_of}

    def assign(self, entries: dict[str, EntryInfo]) -> None:
        """Set each listed chain's cluster size, and -1 for the others."""
        members = {
            (entry_id, chain_id): self._member(entry_id, chain_id, info)
            for entry_id, info in entries.items()
            for chain_id in info.sequences
        }
        sizes = self._sizes.copy()
        for member, chains in Counter(members.values()).items():
            if member in self._cluster_of:
                sizes[self._cluster_of[member]] += chains - (member not in self._uncounted)
        for (entry_id, chain_id), member in members.items():
            cluster = self._cluster_of.get(member)
            entries[entry_id].cluster_sizes[chain_id] = -1 if cluster is None else sizes[cluster]

    def number_of(self, entry_id: str, chain_id: str, info: EntryInfo) -> int | None:
        """A chain's cluster; None if the file does not list it."""
        return self._cluster_of.get(self._member(entry_id, chain_id, info))

    def _member(self, entry_id: str, chain_id: str, info: EntryInfo) -> tuple[str, str]:
        if not self.by_entity and (entry_id, chain_id) in self._cluster_of:
            return entry_id, chain_id
        entry_id = standard_name(entry_id) if entry_id.startswith("pdb_") else entry_id
        if self.by_entity:
            return entry_id, info.entities.get(chain_id, "")
        if (entry_id, chain_id) in self._cluster_of:
            return entry_id, chain_id
        # Try the other case only where it is not another chain's name.
        other = chain_id if chain_id.swapcase() in info.sequences else chain_id.swapcase()
        file_stem, file_chain = parse_name(entry_id)
        names = [(entry_id, other), (file_stem, file_chain), (file_stem, file_chain.upper())]
        if not chain_id and entry_id in self._a_member_of:  # A cache file has lost the chain's id.
            names.append(self._a_member_of[entry_id])
        return next((name for name in names if name in self._cluster_of), (entry_id, chain_id))
