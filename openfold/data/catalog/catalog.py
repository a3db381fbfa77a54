"""The chains of a data set that passed the filters, as flat arrays."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
from jaxtyping import Float32, Int32, Int64

from openfold.data.catalog.layouts import Alignments, Structures
from openfold.data.sources import Kind


class Drop(StrEnum):
    """Why a chain is left out."""

    FILTER = "not in the filter list"
    HELD_OUT = "in the validation list"
    NO_PROTEIN = "no protein chain"
    NO_STRUCTURE = "no structure file"
    UNREADABLE = "unreadable structure"
    NO_CHAIN = "no such protein chain in the structure"
    REPEATED = "a second name for the same chain"
    NO_ALIGNMENT = "no alignment"
    NO_RESOLUTION = "no resolution in the cache file"
    RESOLUTION = "resolution too low"
    COMPOSITION = "mostly one amino acid"
    SHORT_COMPLEX = "too short for multimer distillation"


@dataclass(frozen=True, eq=False)
class Catalog:
    """Chains are ordered by entry: those of entry e are `entry_starts[e]:entry_starts[e + 1]`.

    Names are byte arrays, and so are the entries' ISO dates. `drops` lists what was left out by
    cause, `errors` the message of each unreadable structure, and `notes` anything else that a user
    should know.
    """

    kind: Kind
    names: np.ndarray
    chain_ids: np.ndarray
    alignment_names: np.ndarray
    lengths: Int32[np.ndarray, " chains"]
    cluster_sizes: Int32[np.ndarray, " chains"]
    resolutions: Float32[np.ndarray, " chains"]
    entries: Int32[np.ndarray, " chains"]
    entry_names: np.ndarray
    entry_starts: Int64[np.ndarray, " entries_and_end"]
    residues: bytes
    sequence_starts: Int64[np.ndarray, " chains"]
    structures: Structures
    alignments: Alignments
    drops: dict[str, list[str]]
    errors: list[str]
    notes: list[str]
    release_dates: np.ndarray = field(default_factory=lambda: np.zeros(0, "S"))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def num_entries(self) -> int:
        return len(self.entry_names)

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def index(self, name: str) -> int:
        """The index of a chain; ValueError if there is none."""
        return self.names.tolist().index(os.fsencode(name))

    def entry_name(self, entry: int) -> str:
        return os.fsdecode(self.entry_names[entry])

    def chains_of(self, entry: int) -> range:
        return range(self.entry_starts[entry], self.entry_starts[entry + 1])

    def sequence(self, index: int) -> str:
        start = self.sequence_starts[index]
        return self.residues[start : start + self.lengths[index]].decode()

    def summary(self) -> str:
        lengths = self.lengths
        head = (
            f"{set_title(self.kind)}: {len(self):,} chain(s) of {self.num_entries:,} structure(s), "
            f"{lengths.min()} to {lengths.max()} residues (median {np.median(lengths):.0f})"
        )
        return "\n".join([head, *describe_drops(self.drops, self.errors, self.notes)])


def set_title(kind: Kind) -> str:
    return "Training set" if kind == "train" else f"{kind.capitalize()} set"


def some_of(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (", ..." if len(names) > shown else "")


def unread_notes(structures: Structures) -> list[str]:
    unread = sorted(structures.unread)
    note = f"{len(unread):,} file(s) among the structures are not read: {some_of(unread)}"
    return [note] if unread else []


def describe_drops(drops: dict[str, list[str]], errors: list[str], notes: list[str]) -> list[str]:
    lines = [
        f"  dropped {len(names):,}, {cause}: {some_of(names)}" for cause, names in drops.items()
    ]
    return [*lines, *(f"  {line}" for line in (*errors[:3], *notes))]
