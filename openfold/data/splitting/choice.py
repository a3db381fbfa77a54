"""Which entries train, which validate, and which can do neither.

Clusters only suggest the candidates. The limit on identity holds because every chain of a candidate
is then aligned to every chain that may train.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import chain

import numpy as np

from openfold.data.homology.exhaustive import Targets
from openfold.data.homology.measure import standard_letters
from openfold.data.identity import (
    MAX_IDENTITY,
    Clusters,
    cluster_sequences,
    is_homology,
    join_clusters,
)
from openfold.errors import InputError

DEFAULT_SHARE, MOST_BY_DEFAULT = 0.1, 100
# Validation is worth more with many families than with one large one.
_FEWEST_GROUPS = 5
# A shorter chain nearly always has a chance match, so its entry is tried last.
_SHORT_CHAIN = 50
# The training entries that a validation entry may cost by chance matches of its own short chains.
_TOLERATED_LOSS = 2
# So much aligning, a few seconds' worth, is spent on finding the candidates that cost least.
_SPARE_CELLS = 1e10
_TRIES_PER_ENTRY, _SPARE_TRIES = 5, 200
# These two bound the memory, since a peptide matches most of an archive.
_GROUPS_PER_BATCH = 128
_HOPELESS_LOSS = 1000


@dataclass(frozen=True)
class Entry:
    sequences: Sequence[str]
    released: date | None = None


@dataclass(frozen=True)
class Rule:
    """`val_size` counts entries, or below 1 is their share. `date_only` lifts `max_identity`."""

    max_identity: float = MAX_IDENTITY
    val_size: float | None = None
    val_after: date | None = None
    date_only: bool = False
    allow_chance_matches: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Split:
    """Indices of entries, and for each entry the clusters of its chains.

    `chance_matches` would have trained, and `unused` are too new for that.
    """

    train: list[int]
    validation: list[int]
    chance_matches: list[int]
    unused: list[int]
    clusters: list[list[int]]
    wanted: int


def split_entries(
    entries: Sequence[Entry], rule: Rule, workers: int = 1, mmseqs: str | None = None
) -> Split:
    return _Splitter(entries, rule, workers, mmseqs).split()


@dataclass
class _Conflicts:
    """What is too like a sequence, or a group. `owed` are those entries that it is to blame for."""

    entries: set[int] = field(default_factory=set)
    owed: set[int] = field(default_factory=set)
    homologues: list[tuple[int, int]] = field(default_factory=list)
    is_hopeless: bool = False


class _Splitter:
    def __init__(
        self, entries: Sequence[Entry], rule: Rule, workers: int, mmseqs: str | None
    ) -> None:
        self.rule, self.workers = rule, workers
        self.later = _released_after(entries, rule.val_after)
        self.may_train = set(range(len(entries))) - self.later
        self.wanted = _wanted_count(rule, len(entries), len(self.later))
        numbers: dict[str, int] = {}
        self.chains = [
            [numbers.setdefault(standard_letters(text), len(numbers)) for text in entry.sequences]
            for entry in entries
        ]
        self.sequences = list(numbers)
        self.trained_in: list[set[int]] = [set() for _ in numbers]
        for entry in self.may_train:
            for sequence in self.chains[entry]:
                self.trained_in[sequence].add(entry)
        self.targets = Targets(self.sequences)
        self.clusters: Clusters = cluster_sequences(
            self.sequences, rule.max_identity, workers=workers, mmseqs=mmseqs
        )

    def split(self) -> Split:
        groups = self._candidates()
        if self.rule.date_only:
            chosen, lost = set(chain.from_iterable(groups[: self.wanted])), set[int]()
        else:
            chosen, lost = self._choose(groups)
        train = self.may_train - chosen - lost
        if not chosen or not train:
            raise InputError(self._explain_failure(groups))
        clusters = [self.clusters[sequences].tolist() for sequences in self.chains]
        unlucky, unused = sorted(lost - chosen), sorted(self.later - chosen)
        return Split(sorted(train), sorted(chosen), unlucky, unused, clusters, self.wanted)

    def _candidates(self) -> list[list[int]]:
        """Groups of entries that must validate together, in the order to try them in."""
        groups = self._new_entries() if self.later else self._families()
        order = np.random.default_rng(self.rule.seed).permutation(len(groups))
        groups = [groups[index] for index in order]
        return groups if self.rule.date_only else sorted(groups, key=self._drawbacks)

    def _new_entries(self) -> list[list[int]]:
        trained = set(self.clusters[[bool(entries) for entries in self.trained_in]].tolist())
        return [
            [entry]
            for entry in sorted(self.later)
            if self.rule.date_only or trained.isdisjoint(self.clusters[self.chains[entry]].tolist())
        ]

    def _families(self) -> list[list[int]]:
        """Complexes tie clusters together. The largest group always trains."""
        partners = [(chains[0], other) for chains in self.chains for other in chains[1:]]
        joined = join_clusters(self.clusters, partners)
        members = defaultdict(list)
        for entry, chains in enumerate(self.chains):
            members[joined[chains[0]]].append(entry)
        groups = sorted(members.values(), key=len)[:-1]
        return [group for group in groups if len(group) <= max(self.wanted, len(groups[0]))]

    def _drawbacks(self, group: list[int]) -> tuple[bool, bool]:
        shortest = min(len(self.sequences[n]) for n in self._sequences_of(group))
        is_short = shortest < _SHORT_CHAIN and not self.rule.allow_chance_matches
        return is_short, len(group) > max(1, self.wanted / _FEWEST_GROUPS)

    def _choose(self, groups: list[list[int]]) -> tuple[set[int], set[int]]:
        """The validation entries, and all that are too like them."""
        chosen: set[int] = set()
        lost: set[int] = set()

        def fits(group: list[int]) -> bool:
            return not chosen or len(chosen) + len(group) <= self.wanted

        tries = _TRIES_PER_ENTRY * self.wanted + _SPARE_TRIES
        while tries > 0 and (groups := list(filter(fits, groups))):
            batch = list(self._next_batch(groups, self.wanted - len(chosen)))
            groups, tries = groups[len(batch) :], tries - len(batch)
            weighed = list(zip(batch, self._conflicts(batch), strict=True))
            weighed.sort(key=lambda w: (self._drawbacks(w[0]), len(w[1].entries - lost)))
            for group, found in weighed:
                is_cheap = len(found.owed - lost) <= _TOLERATED_LOSS * len(group)
                if found.homologues:  # which the clustering missed
                    self.clusters = join_clusters(self.clusters, found.homologues)
                elif fits(group) and is_cheap and not found.is_hopeless:
                    chosen.update(group)
                    lost |= found.entries
        return chosen, lost

    def _next_batch(self, groups: list[list[int]], room: int) -> Iterator[list[int]]:
        cells = 0
        for group in groups[:_GROUPS_PER_BATCH]:
            if room <= 0 and cells > _SPARE_CELLS:
                return
            yield group
            room -= len(group)
            residues = sum(len(self.sequences[n]) for n in self._sequences_of(group))
            cells += residues * self.targets.residues

    def _conflicts(self, groups: list[list[int]]) -> list[_Conflicts]:
        """For each group, with the entries outside it that may train."""
        trains = np.array([bool(entries) for entries in self.trained_in])
        owners = {n: group for group in groups for n in self._sequences_of(group)}
        queries = list(owners)

        def search(index: int) -> _Conflicts:
            among = trains.copy()
            if not self.later:  # A family's sequences occur nowhere else.
                among[self._sequences_of(owners[queries[index]])] = False
            return self._conflicts_of(queries[index], among)

        found = self.targets.for_each(search, [self.sequences[n] for n in queries], self.workers)
        by_sequence = dict(zip(queries, found, strict=True))
        merged = [_Conflicts() for _ in groups]
        for group, total in zip(groups, merged, strict=True):
            for part in map(by_sequence.__getitem__, self._sequences_of(group)):
                total.entries |= part.entries
                total.owed |= part.owed
                total.homologues += part.homologues
                total.is_hopeless |= part.is_hopeless
        return merged

    def _conflicts_of(self, query: int, among: np.ndarray) -> _Conflicts:
        text, found = self.sequences[query], _Conflicts()
        for target, likeness in self.targets.above(text, self.rule.max_identity, among).items():
            if is_homology(text, self.sequences[target], likeness, self.targets.residues):
                found.homologues.append((query, target))
            elif not self.rule.allow_chance_matches:
                found.entries |= self.trained_in[target]
                if len(text) == likeness.shorter:
                    found.owed |= self.trained_in[target]
                if len(found.owed) > _HOPELESS_LOSS:
                    return _Conflicts(is_hopeless=True)
        return found

    def _sequences_of(self, group: list[int]) -> list[int]:
        return sorted({sequence for entry in group for sequence in self.chains[entry]})

    def _explain_failure(self, groups: list[list[int]]) -> str:
        limit = f"{self.rule.max_identity * 100:g}% identity"
        if groups and not self.rule.allow_chance_matches:
            return (
                f"No split was found that stays within {limit}: short chains pass that by chance. "
                "Add --allow_chance_matches, or raise --max_identity."
            )
        if self.later:
            return (
                f"Every entry released after {self.rule.val_after} has an earlier homologue above "
                f"{limit}. Choose an earlier date, raise --max_identity, or add --date_only."
            )
        return (
            f"The {len(self.chains):,} structure(s) cannot be split: homologues above {limit} and "
            "complexes tie them all together. Raise --max_identity, or split by date with "
            "--val_after and --date_only."
        )


def _released_after(entries: Sequence[Entry], cutoff: date | None) -> set[int]:
    if cutoff is None:
        return set()
    dates = {index: entry.released for index, entry in enumerate(entries) if entry.released}
    later = {index for index, released in dates.items() if released > cutoff}
    if not dates:
        raise InputError("--val_after needs release dates, and no structure has one.")
    if not 0 < len(later) < len(entries):
        raise InputError(
            f"--val_after {cutoff} leaves nothing to {'train' if later else 'validate'} on: the "
            f"release dates run from {min(dates.values())} to {max(dates.values())}."
        )
    return later


def _wanted_count(rule: Rule, entries: int, later: int) -> int:
    if rule.val_size is None:
        return later or max(1, min(round(DEFAULT_SHARE * entries), MOST_BY_DEFAULT))
    count = max(1, round(rule.val_size * entries if rule.val_size < 1 else rule.val_size))
    if count >= entries:
        raise InputError(
            f"--val_size {rule.val_size:g} leaves nothing to train on: the set has {entries:,} "
            "structure(s)."
        )
    return count
