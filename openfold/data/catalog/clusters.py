"""Cluster sizes, from a file that lists chains (`1AYA_A`) or entities (`1AYA_1`)."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from openfold.data.cache.structures import EntryInfo
from openfold.data.readers.lists import read_groups, split_name
from openfold.errors import InputError


class Clusters:
    """A cluster's size counts chains, also those that are not in the training set."""

    def __init__(self, path: Path) -> None:
        self._sizes: list[int] = []
        self._cluster_of: dict[tuple[str, str], int] = {}
        for number, group in enumerate(read_groups(path)):
            members = set(map(split_name, group))
            self._sizes.append(len(members))
            self._cluster_of.update(dict.fromkeys(members, number))
        suffixes = [suffix for _, suffix in self._cluster_of if suffix]
        if not suffixes:
            raise InputError(f"{path}: expected a cluster on each line, such as 1AYA_A 1AYB_A")
        # Large entries have chains with digits for names, but never most of an archive.
        self.by_entity = sum(map(str.isdigit, suffixes)) > 0.9 * len(suffixes)

    def assign(self, entries: dict[str, EntryInfo]) -> None:
        """Set each listed chain's cluster size, and -1 for the others."""
        members = {
            (entry_id, chain_id): self._member(entry_id, chain_id, info)
            for entry_id, info in entries.items()
            for chain_id in info.sequences
        }
        sizes = list(self._sizes)
        for member, chains in Counter(members.values()).items():
            if member in self._cluster_of:
                sizes[self._cluster_of[member]] += chains - 1
        for (entry_id, chain_id), member in members.items():
            cluster = self._cluster_of.get(member)
            entries[entry_id].cluster_sizes[chain_id] = -1 if cluster is None else sizes[cluster]

    def _member(self, entry_id: str, chain_id: str, info: EntryInfo) -> tuple[str, str]:
        if self.by_entity:
            return entry_id, info.entities.get(chain_id, "")
        if (entry_id, chain_id) in self._cluster_of:
            return entry_id, chain_id
        # Try the other case only where it is not another chain's name.
        other = chain_id if chain_id.swapcase() in info.sequences else chain_id.swapcase()
        file_stem, file_chain = split_name(entry_id)
        names = [(entry_id, other), (file_stem, file_chain), (file_stem, file_chain.upper())]
        return next((name for name in names if name in self._cluster_of), (entry_id, chain_id))
