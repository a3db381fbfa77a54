"""The filters that decide whether a chain can train at all (supplement 1.2.5)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from pathlib import Path

import numpy as np

from openfold.data.catalog.layouts import filed_id, is_exact_name
from openfold.data.readers.lists import read_names
from openfold.data.readers.names import (
    entry_spellings,
    file_stem,
    split_name,
    standard_name,
    without_extension,
)

_SEQUENCES_PER_STEP = 8192


class NameFilter:
    """A list of chains and whole entries. Ids match in any case, chains in their own.

    The name of one of the set's files means just that file, though it may look like a chain's.
    """

    def __init__(self, path: Path, structure_ids: Container[str] = ()) -> None:
        is_filed = structure_ids.__contains__
        listed = read_names(path, lambda text: is_exact_name(text, is_filed))
        self.names = list(map(without_extension, listed))
        self._files: set[str] = set()
        self._chains: set[tuple[str, str]] = set()
        self._loose: list[str] = []
        for text, name in zip(listed, self.names, strict=True):
            stem, (entry, _, chain_id) = file_stem(text.rpartition("/")[2]), name.rpartition("_")
            if stem and (filed := filed_id(stem, is_filed)):
                self._files.add(filed)
            elif name != name.lower() and is_filed(name):
                self._files.add(name)
            elif entry != entry.lower() and is_filed(entry):
                self._chains.add((entry, chain_id))
            else:
                self._loose.append(name)
        spellings = {*self._loose, *map(standard_name, self._loose)}
        self._entries = {name.lower() for name in spellings}
        self._chains.update(map(split_name, spellings))
        self._with_chains = {entry for entry, _ in self._chains}

    def keeps_entry(self, entry_id: str) -> bool:
        return entry_id in self._files or not self._entries.isdisjoint(entry_spellings(entry_id))

    def may_keep(self, entry_id: str) -> bool:
        """Whether the entry is listed, or something that may be one of its chains."""
        in_part = not self._with_chains.isdisjoint(entry_spellings(entry_id))
        return in_part or self.keeps_entry(entry_id)

    def keeps(self, entry_id: str, chain_id: str, siblings: list[str]) -> bool:
        """`siblings` are the entry's chains: where it has no `a`, a listed `a` means `A`."""
        in_any_case = chain_id.swapcase() not in siblings
        return self.keeps_entry(entry_id) or any(
            (entry, chain_id) in self._chains
            or (in_any_case and f"{entry}_{chain_id.lower()}" in self._entries)
            for entry in entry_spellings(entry_id)
        )

    def unknown(self, known: set[str]) -> list[str]:
        """The listed names that are no spelling of a known one."""
        known = {standard_name(name).lower() for name in known}
        return [name for name in self._loose if standard_name(name).lower() not in known]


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
