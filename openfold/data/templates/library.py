"""From a chain's hit files to its templates."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from datetime import date
from functools import lru_cache
from pathlib import Path

import numpy as np

from openfold.data.cache.feature_cache import Entry, cache_key
from openfold.data.cache.structures import EntryInfo, StructureLoader
from openfold.data.catalog.cache_json import read_release_dates
from openfold.data.catalog.layouts import NameTable, Structures, pack_names
from openfold.data.readers.alignment_files import Role, classify
from openfold.data.readers.blob import Blob
from openfold.data.readers.hit_tables import TableHit, read_m8
from openfold.data.readers.hits import Hit, read_hhr, read_hmmsearch
from openfold.data.readers.lists import read_obsolete
from openfold.data.readers.names import entry_spellings, parse_name
from openfold.data.records import Templates
from openfold.data.sources import TemplateSource
from openfold.data.templates import placement as place
from openfold.data.templates.placement import Cause, Placement, Rejected
from openfold.data.templates.table_hits import with_sequences
from openfold.errors import InputError


@dataclass(frozen=True)
class Query:
    """A chain that wants up to `count` templates released on or before `latest`."""

    sequence: str
    count: int
    latest: date | None
    prefers_hmmsearch: bool
    own_entry: str = ""


@dataclass
class _Search:
    """`opened` holds the fingerprint of each structure that the outcome depends on."""

    placements: list[Placement] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)
    opened: dict[str, str] = field(default_factory=dict)


class TemplateLibrary:
    """Caches only where each template lies on its query; the atoms are cached by chain."""

    def __init__(
        self, source: TemplateSource, structures: Structures, loader: StructureLoader
    ) -> None:
        self._structures, self._loader = structures, loader
        self._successors = read_obsolete(source.obsolete_path) if source.obsolete_path else {}
        path = source.release_dates_path
        self._dated, self._dates = _release_dates(path, path and Blob.of(path).fingerprint())
        # By content, so that fetching or writing a table again does not empty the cache.
        tables = self._dated.sorted.tobytes() + self._dates.tobytes()
        self._identity = cache_key(structures.digest(), self._successors, zlib.crc32(tables)).hex()

    def templates(self, blobs: list[Blob], query: Query) -> Templates:
        """`blobs` are all of the chain's alignment files."""
        fingerprints = sorted(blob.fingerprint() for blob in blobs)
        key = cache_key("templates", fingerprints, astuple(query), self._identity)
        entry = self._loader.cache.get(key)
        search = self._restore(entry) if entry else None
        if search is None:
            search = self._search(blobs, query)
            self._loader.cache.put(key, _to_entry(search))
        return place.assemble(search.placements, len(query.sequence), search.rejected)

    def _restore(self, entry: Entry) -> _Search | None:
        blobs = {}
        for entry_id, fingerprint in entry.facts["opened"].items():
            blob = self._structures.find(entry_id)
            if blob is None or blob.fingerprint() != fingerprint:
                return None
            blobs[entry_id] = blob
        used = zip(entry.facts["used"], entry.arrays["residues"], strict=True)
        placements = [
            Placement(entry_id, self._loader.chain(blobs[entry_id], chain_id), residues, sum_probs)
            for (entry_id, chain_id, sum_probs), residues in used
        ]
        return _Search(placements, [(name, cause) for name, cause in entry.facts["rejected"]])

    def _search(self, blobs: list[Blob], query: Query) -> _Search:
        """Use the hits that the model was trained with, and the other kind if those give none."""
        search, files = _Search(), classify(blobs)
        readers = [(Role.HHR, read_hhr), (Role.HMMSEARCH, read_hmmsearch)]
        for role, read in readers[:: -1 if query.prefers_hmmsearch else 1]:
            if not search.placements:
                hits = [hit for file in files if file.role is role for hit in read(file.blob)]
                hits.sort(key=lambda hit: -(hit.sum_probs or 0))
                self._take(hits, query, search, role is Role.HMMSEARCH)
        for file in files:
            if file.role is Role.TABLE and not search.placements:
                try:
                    self._take(read_m8(file.blob), query, search, by_sequence=False)
                except InputError as error:  # Anyone may choose the columns of such a table.
                    search.rejected.append((file.blob.name, str(error)))
        return search

    def _take(
        self, hits: Sequence[Hit | TableHit], query: Query, search: _Search, by_sequence: bool
    ) -> None:
        """hmmsearch reports every copy of a sequence in the PDB; one of them is enough."""
        seen = set()
        for hit in hits:
            if len(search.placements) >= query.count:
                return
            name = "".join(hit.name.split()[:1])
            try:
                if isinstance(hit, TableHit):
                    entry_id, named_chain = self._entry_of(name, query)
                    info = self._info(entry_id, self._file(entry_id), query, search)
                    hit = with_sequences(hit, query.sequence, named_chain, info)
                identity = ("" if by_sequence else name, hit.query_start, hit.template)
                if identity not in seen:
                    search.placements.append(self._place(hit, name, query, search))
                    seen.add(identity)
            except Rejected as rejection:
                search.rejected.append((name, str(rejection)))
            except InputError:
                search.rejected.append((name, Cause.UNREADABLE.value))

    def _place(self, hit: Hit, name: str, query: Query, search: _Search) -> Placement:
        place.check_hit(hit, query.sequence)
        entry_id, named_chain = self._entry_of(name, query)
        blob = self._file(entry_id)
        on_query = place.match_query(hit, query.sequence)
        info = self._info(entry_id, blob, query, search)
        chain_id, on_chain = place.match_chain(hit, named_chain, info)
        chain = self._loader.chain(blob, chain_id)
        residues = place.compose(hit, on_query, on_chain, len(query.sequence))
        place.check_atoms(chain, residues)
        return Placement(entry_id, chain, residues, hit.sum_probs or 0.0)

    def _file(self, entry_id: str) -> Blob:
        if (blob := self._structures.find(entry_id)) is None:
            raise Rejected(Cause.MISSING)
        return blob

    def _info(self, entry_id: str, blob: Blob, query: Query, search: _Search) -> EntryInfo:
        search.opened[entry_id] = blob.fingerprint()
        info = self._loader.info(blob)
        _check_date(info.release_date, query)
        return info

    def _entry_of(self, name: str, query: Query) -> tuple[str, str]:
        """The entry to open and the chain that the hit names. A file that is there is used."""
        named, chain_id = self._structures.locate(name) or parse_name(name)
        entry_id: str | None = named
        if not self._structures.table.rows(named):
            entry_id = self._successors.get(named, named)
        if entry_id is None:
            raise Rejected(Cause.WITHDRAWN)
        entry_id = next(filter(self._structures.table.rows, entry_spellings(entry_id)), entry_id)
        if query.own_entry in (*entry_spellings(named), *entry_spellings(entry_id)):
            raise Rejected(Cause.OWN_ENTRY)
        for row in self._dated.rows(entry_id):
            _check_date(self._dates[row].decode(), query)
        return entry_id, chain_id


def _check_date(released: str | None, query: Query) -> None:
    if released and query.latest and released > query.latest.isoformat():
        raise Rejected(Cause.TOO_NEW)


def _to_entry(search: _Search) -> Entry:
    used = [(p.entry_id, p.chain.chain_id, p.sum_probs) for p in search.placements]
    residues = np.array([p.residues for p in search.placements], np.int32)
    facts = {"used": used, "rejected": search.rejected, "opened": search.opened}
    return Entry(facts, {"residues": residues})


@lru_cache(maxsize=1)
def _release_dates(path: Path | None, fingerprint: str | None) -> tuple[NameTable, np.ndarray]:
    """The fingerprint keeps this current, while the sets of a run share one reading."""
    dates = read_release_dates(path) if path else {}
    return NameTable(list(dates)), pack_names(list(dates.values()))
