"""Cross-checking structures, alignments and lists, to find the chains that train."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
from ml_collections import ConfigDict

from openfold.data.cache.structures import EntryInfo, listed_chains
from openfold.data.catalog.cache_json import read_cache_json
from openfold.data.catalog.catalog import (
    Catalog,
    Drop,
    describe_drops,
    set_title,
    some_of,
    unread_notes,
)
from openfold.data.catalog.clusters import Clusters
from openfold.data.catalog.filters import NameFilter, is_monotonous, monotonous_sequences
from openfold.data.catalog.layouts import (
    Alignments,
    Structures,
    chain_names,
    filed_id,
    locate,
    pack_names,
)
from openfold.data.catalog.scan import scan_structures
from openfold.data.readers.lists import read_groups
from openfold.data.readers.names import parse_name
from openfold.data.sources import DataSource
from openfold.errors import InputError

# A sample's name, its chain id, and the name under which its alignments are filed.
Member = tuple[str, str, str]

_EXPLAINED_CHAINS = 3
_EXPECTED_TREE = """Expected:
  {structures}/1abc.cif
  {alignments}/1abc_A/uniref90_hits.a3m   (a folder for each chain, named <id>_<author chain>)
`openfold align` makes the alignments, and `none` in place of their folder does without."""


def build_catalog(source: DataSource, config: ConfigDict, workers: int | None = None) -> Catalog:
    """List a set's chains. Only structures that no cache JSON covers are opened."""
    with _without_garbage_collection():
        return _Builder(source, config).build(workers)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would walk the millions of records of a full index again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def pick_chain(sequences: dict[str, str], wanted: str, names_whole_file: bool) -> str | None:
    """The chain that a name means. Another case will do, and so will a file's only chain."""
    if wanted in sequences:
        return wanted
    if wanted.swapcase() in sequences:
        return wanted.swapcase()
    return next(iter(sequences)) if names_whole_file and len(sequences) == 1 else None


def names_file(name: str, entry_id: str) -> bool:
    return entry_id in (name, name.lower())


def _is_covered(
    entry_id: str, members: list[Member], info: EntryInfo | None, needs_entities: bool
) -> bool:
    if info is None or (needs_entities and not info.entities):
        return False
    if not members:  # The chains are yet to be named, which takes their ids.
        return "" not in info.sequences
    return all(
        chain_id in info.sequences
        or pick_chain(info.sequences, chain_id, names_file(name, entry_id)) is not None
        for name, chain_id, _ in members
    )


class _Builder:
    def __init__(self, source: DataSource, config: ConfigDict) -> None:
        self.source = source
        self.limits = config.data.filters.to_dict()
        self.is_multimer = config.globals.is_multimer
        self.structures = Structures(source.structure_dir, source.structure_index_path)
        self.alignments = Alignments(source.alignment_dir, source.alignment_index_path)
        self.structure_ids = set(self.structures.table.names())
        self.listed, self.held_out = (
            NameFilter(path, self.structure_ids) if path else None
            for path in (source.filter_path, source.held_out_path)
        )
        self.drops: dict[str, list[str]] = defaultdict(list)
        self.errors: list[str] = []
        self.notes: list[str] = []

    def build(self, workers: int | None) -> Catalog:
        if self.source.alignment_dir is None:
            infos = self._describe({entry_id: [] for entry_id in self._listed_entries()}, workers)
            wanted = self._apply_lists(self._every_chain(infos))
        else:
            wanted = self._apply_lists(self._group_by_structure(self._alignment_owners()))
            infos = self._describe(wanted, workers)
        entries = {}
        for entry_id in sorted(wanted):
            if entry_id not in infos:
                self._drop(Drop.UNREADABLE, wanted[entry_id])
            elif members := self._resolve_chains(entry_id, infos[entry_id], wanted[entry_id]):
                entries[entry_id] = members
        if self.source.kind != "validation":
            entries = self._apply_quality_filters(entries, infos)
        if not entries:
            raise InputError(self._explain_empty_set())
        return self._pack(entries, infos)

    def _drop(self, cause: Drop, members: list[Member]) -> None:
        self.drops[cause.value] += [member[0] for member in members]

    def _alignment_owners(self) -> dict[str, str]:
        owners = {name: name for name in self.alignments.table.names()}
        if self.source.duplicates_path:
            present = {parse_name(name): name for name in owners}
            for group in read_groups(self.source.duplicates_path):
                keys = list(map(parse_name, group))
                if owner := next((present[key] for key in keys if key in present), None):
                    owners.update({"_".join(key): owner for key in keys if key not in present})
        return owners

    def _group_by_structure(self, owners: dict[str, str]) -> dict[str, list[Member]]:
        wanted = defaultdict(list)
        for name, owner in owners.items():
            if place := self._locate(name):
                wanted[place[0]].append((name, place[1], owner))
            elif name == owner:  # The duplicates file covers the whole PDB, a set need not.
                self.drops[Drop.NO_STRUCTURE.value].append(name)
        if unused := sorted(self.structure_ids - wanted.keys()):
            self.notes.append(f"{len(unused):,} structure(s) have no alignment: {some_of(unused)}")
        self.notes += unread_notes(self.structures)
        return wanted

    def _locate(self, name: str) -> tuple[str, str] | None:
        """Beside design.pdb, `design_2` is design_2.pdb unless the first has a chain 2."""
        is_filed = self.structure_ids.__contains__
        place, whole = locate(name, is_filed), filed_id(name, is_filed)
        if place and whole and whole != place[0]:
            infos = scan_structures(self.structures, [place[0]], self.source.cache_dir)[0]
            if not infos or pick_chain(infos[place[0]].sequences, place[1], False) is None:
                return whole, place[1]
        return place

    def _listed_entries(self) -> list[str]:
        """So that a list of a few does not open every file."""
        entry_ids = sorted(self.structure_ids)
        if self.listed and (others := [e for e in entry_ids if not self.listed.may_keep(e)]):
            self.drops[Drop.FILTER.value] += others
            return sorted(self.structure_ids.difference(others))
        return entry_ids

    def _every_chain(self, infos: dict[str, EntryInfo]) -> dict[str, list[Member]]:
        wanted = {}
        for entry_id in sorted(self.structure_ids.difference(self.drops.get(Drop.FILTER, ()))):
            if entry_id not in infos:
                self.drops[Drop.UNREADABLE.value].append(entry_id)
            elif chain_ids := infos[entry_id].sequences:
                names = chain_names(entry_id, chain_ids, self.structure_ids.__contains__)
                wanted[entry_id] = list(zip(names, chain_ids, names, strict=True))
            else:
                self.drops[Drop.NO_PROTEIN.value].append(entry_id)
        self.notes.append("no alignments: each chain is its own MSA")
        self.notes += unread_notes(self.structures)
        return wanted

    def _apply_lists(self, wanted: dict[str, list[Member]]) -> dict[str, list[Member]]:
        wanted = self._apply_filter_list(wanted)
        if self.held_out:
            for entry_id in list(filter(self.held_out.may_keep, wanted)):
                siblings = [member[1] for member in wanted[entry_id]]
                if any(self.held_out.keeps(entry_id, chain_id, siblings) for chain_id in siblings):
                    self._drop(Drop.HELD_OUT, wanted.pop(entry_id))
        return wanted

    def _apply_filter_list(self, wanted: dict[str, list[Member]]) -> dict[str, list[Member]]:
        if self.listed is None:
            return wanted
        kept, known = defaultdict(list), set(wanted)
        for entry_id, members in wanted.items():
            siblings = [member[1] for member in members]
            for member in members:
                known.add(member[0].lower())
                if self.listed.keeps(entry_id, member[1], siblings):
                    kept[entry_id].append(member)
                else:
                    self._drop(Drop.FILTER, [member])
        if unknown := self.listed.unknown(known):
            self.notes.append(f"{len(unknown):,} listed name(s) match nothing: {some_of(unknown)}")
        return kept

    def _describe(
        self, wanted: dict[str, list[Member]], workers: int | None
    ) -> dict[str, EntryInfo]:
        """From the cache JSONs where they know enough, and otherwise from the files."""
        infos: dict[str, EntryInfo] = {}
        for path in filter(None, (self.source.mmcif_cache_path, self.source.chain_cache_path)):
            infos.update(read_cache_json(path, self.structure_ids))
        cluster_path = self.source.cluster_path
        clusters = Clusters(cluster_path, self.structure_ids) if cluster_path else None
        needs_entities = clusters is not None and clusters.by_entity
        unknown = [
            entry_id
            for entry_id, members in wanted.items()
            if not _is_covered(entry_id, members, infos.get(entry_id), needs_entities)
        ]
        scanned, errors = scan_structures(self.structures, unknown, self.source.cache_dir, workers)
        for entry_id, info in scanned.items():
            info.cluster_sizes = infos.get(entry_id, info).cluster_sizes
        infos.update(scanned)
        self.errors += errors.values()
        if clusters:
            clusters.assign(infos)
        return infos

    def _resolve_chains(self, entry_id: str, info: EntryInfo, named: list[Member]) -> list[Member]:
        """The named chains that exist, in the structure's order."""
        found: dict[str, Member] = {}
        for member in named:
            name, chain_id, owner = member
            if chain_id not in info.sequences:
                picked = pick_chain(info.sequences, chain_id, names_file(name, entry_id))
                if picked is None:
                    self._drop(Drop.NO_CHAIN, [member])
                    if len(self.drops[Drop.NO_CHAIN.value]) <= _EXPLAINED_CHAINS:
                        self.notes.append(f"{name}: {entry_id} has {listed_chains(info.sequences)}")
                    continue
                member = (name, chain_id := picked, owner)
            if found.setdefault(chain_id, member) is not member:
                self._drop(Drop.REPEATED, [member])
        if found and len(found) < len(info.sequences):
            self._account_for_unnamed_chains(entry_id, info, found)
        return [found[chain_id] for chain_id in info.sequences if chain_id in found]

    def _account_for_unnamed_chains(
        self, entry_id: str, info: EntryInfo, found: dict[str, Member]
    ) -> None:
        """A complex keeps the copies that have no folder of their own."""
        if self.listed and not self.listed.keeps_entry(entry_id):
            return
        owners = {info.sequences[chain_id]: member[2] for chain_id, member in found.items()}
        for chain_id, sequence in info.sequences.items():
            if chain_id in found:
                continue
            if self.is_multimer and sequence in owners:
                found[chain_id] = (f"{entry_id}_{chain_id}", chain_id, owners[sequence])
            else:
                self.drops[Drop.NO_ALIGNMENT.value].append(f"{entry_id}_{chain_id}")

    def _apply_quality_filters(
        self, entries: dict[str, list[Member]], infos: dict[str, EntryInfo]
    ) -> dict[str, list[Member]]:
        sequences = list({s for entry_id in entries for s in infos[entry_id].sequences.values()})
        monotonous = monotonous_sequences(sequences, self.limits["max_single_aa_share"])
        kept = {}
        for entry_id, members in entries.items():
            info = infos[entry_id]
            if cause := self._entry_fault(info, members, monotonous):
                self._drop(cause, members)
                continue
            if not self.is_multimer and not monotonous.isdisjoint(info.sequences.values()):
                self._drop(
                    Drop.COMPOSITION, [m for m in members if info.sequences[m[1]] in monotonous]
                )
                members = [m for m in members if info.sequences[m[1]] not in monotonous]
            if members:
                kept[entry_id] = members
        return kept

    def _entry_fault(
        self, info: EntryInfo, members: list[Member], monotonous: set[str]
    ) -> Drop | None:
        """A complex is judged as a whole, so that a short peptide in it does no harm."""
        if info.resolution is None:
            return Drop.NO_RESOLUTION
        if info.resolution > self.limits["max_resolution"]:
            return Drop.RESOLUTION
        if not self.is_multimer:
            return None
        sequences = [info.sequences[member[1]] for member in members]
        share = self.limits["max_single_aa_share"]
        if not monotonous.isdisjoint(sequences) and is_monotonous("".join(sequences), share):
            return Drop.COMPOSITION
        is_short = sum(map(len, sequences)) < self.limits["min_multimer_distillation_length"]
        return Drop.SHORT_COMPLEX if is_short and self.source.kind == "distillation" else None

    def _explain_empty_set(self) -> str:
        source, causes = self.source, describe_drops(self.drops, self.errors, self.notes)
        head = (
            f"{set_title(source.kind)}: no chain is usable (0 chains matched). Found "
            f"{len(self.structure_ids):,} structure(s) in {source.structure_dir}"
        )
        if source.alignment_dir is None:
            return "\n".join([f"{head}.", *causes])
        count = len(self.alignments.table.sorted)
        head += f" and {count:,} alignment name(s) in {source.alignment_dir}."
        tree = _EXPECTED_TREE.format(
            structures=source.structure_dir, alignments=source.alignment_dir
        )
        return "\n".join([head, *causes, tree])

    def _pack(self, entries: dict[str, list[Member]], infos: dict[str, EntryInfo]) -> Catalog:
        members = list(chain.from_iterable(entries.values()))
        described = [(infos[entry_id], group) for entry_id, group in entries.items()]
        sequences = [info.sequences[m[1]] for info, group in described for m in group]
        sizes = [info.cluster_sizes.get(m[1], -1) for info, group in described for m in group]
        if self.source.cluster_path:
            share = np.mean(np.array(sizes) > 0)
            self.notes.append(f"{share:.1%} of the chains are in {self.source.cluster_path}")
        starts, end = dict.fromkeys(sequences, 0), 0
        for sequence in starts:
            starts[sequence], end = end, end + len(sequence)
        counts = list(map(len, entries.values()))
        resolutions = np.array([info.resolution or 0 for info, _ in described], np.float32)
        return Catalog(
            kind=self.source.kind,
            names=pack_names([member[0] for member in members]),
            chain_ids=pack_names([member[1] for member in members]),
            alignment_names=pack_names([member[2] for member in members]),
            lengths=np.fromiter(map(len, sequences), np.int32),
            cluster_sizes=np.maximum(np.array(sizes, np.int32), 1),
            resolutions=np.repeat(resolutions, counts),
            entries=np.repeat(np.arange(len(counts), dtype=np.int32), counts),
            entry_names=pack_names(list(entries)),
            entry_starts=np.cumsum([0, *counts]),
            residues="".join(starts).encode("ascii", "replace"),
            sequence_starts=np.fromiter(map(starts.__getitem__, sequences), np.int64),
            structures=self.structures,
            alignments=self.alignments,
            drops=dict(self.drops),
            errors=self.errors,
            notes=self.notes,
            release_dates=pack_names([info.release_date or "" for info, _ in described]),
        )
