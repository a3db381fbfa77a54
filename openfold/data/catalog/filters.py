"""The filters that decide whether a chain can train at all (supplement 1.2.5)."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np

from openfold.data.readers.lists import read_names, split_name

_SEQUENCES_PER_STEP = 8192


class NameFilter:
    """A list of chains and whole entries. Ids match in any case, chains in their own."""

    def __init__(self, path: Path) -> None:
        names = [_without_extension(name) for name in read_names(path)]
        self._entries = {name.lower() for name in names}
        self._chains = set(map(split_name, names))
        self.names = names

    def keeps_entry(self, entry_id: str) -> bool:
        return entry_id in self._entries

    def keeps(self, entry_id: str, chain_id: str, siblings: list[str]) -> bool:
        """`siblings` are the entry's chains: where it has no `a`, a listed `a` means `A`."""
        if self.keeps_entry(entry_id) or (entry_id, chain_id) in self._chains:
            return True
        return (
            chain_id.swapcase() not in siblings
            and f"{entry_id}_{chain_id.lower()}" in self._entries
        )


def _without_extension(name: str) -> str:
    stem, _, extension = name.removesuffix(".gz").rpartition(".")
    return stem if extension.lower() in ("cif", "pdb") else name


def is_monotonous(sequence: str, max_share: float) -> bool:
    return max(Counter(sequence).values(), default=1) > max_share * len(sequence)


def monotonous_sequences(sequences: list[str], max_share: float) -> set[str]:
    """Those in which one letter has more than `max_share`.

    Counting letters in the whole PDB takes seconds. But such a letter must mostly be its own
    neighbour, which array operations check at once, and which leaves only a few to count.
    """
    found = set()
    for start in range(0, len(sequences), _SEQUENCES_PER_STEP):
        part = sequences[start : start + _SEQUENCES_PER_STEP]
        lengths = np.fromiter(map(len, part), np.int64, len(part))
        letters = np.frombuffer("".join(part).encode("ascii", "replace"), np.uint8)
        repeats = np.flatnonzero(letters[1:] == letters[:-1])
        counts = np.diff(np.searchsorted(repeats, np.cumsum(lengths)), prepend=0)
        suspects = np.flatnonzero(counts + 1 >= (2 * max_share - 1) * lengths)
        found |= {part[i] for i in suspects if is_monotonous(part[i], max_share)}
    return found
