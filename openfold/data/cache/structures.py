"""Structures, parsed once and then read a chain at a time."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from openfold.data.cache.feature_cache import Entry, FeatureCache, cache_key
from openfold.data.readers.blob import Blob
from openfold.data.readers.structure import read_structure
from openfold.data.records import ChainStructure, Structure


@dataclass(slots=True)
class EntryInfo:
    """What is known of a structure without its atoms. The dicts are keyed by author chain id.

    The date is in ISO form. Only a cache JSON can lack the resolution or have cluster sizes.
    """

    resolution: float | None
    release_date: str | None
    sequences: dict[str, str] = field(default_factory=dict)
    entities: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    cluster_sizes: dict[str, int] = field(default_factory=dict)


def listed_chains(chain_ids: Collection[str], shown: int = 30) -> str:
    names = [*map(repr, list(chain_ids)[:shown]), *["..."] * (len(chain_ids) > shown)]
    return f"the protein chain(s) {', '.join(names)}" if names else "no protein chain"


class StructureLoader:
    """Keeps the last parsed file, since its other chains are usually wanted next."""

    def __init__(self, cache: FeatureCache) -> None:
        self.cache = cache
        self._last: tuple[str, Structure] | None = None

    def cached_info(self, blob: Blob) -> EntryInfo | None:
        entry = self.cache.get(cache_key("info", blob.fingerprint()))
        return EntryInfo(**entry.facts) if entry else None

    def info(self, blob: Blob) -> EntryInfo:
        if info := self.cached_info(blob):
            return info
        fingerprint = blob.fingerprint()
        structure = self._parse(blob, fingerprint)
        chains = structure.chains.items()
        info = EntryInfo(
            structure.resolution,
            structure.release_date.isoformat() if structure.release_date else None,
            sequences={chain_id: chain.sequence for chain_id, chain in chains},
            entities={chain_id: chain.entity_id for chain_id, chain in chains},
            labels={chain_id: chain.label_id for chain_id, chain in chains},
        )
        self.cache.put(cache_key("info", fingerprint), Entry(asdict(info)))
        return info

    def chain(self, blob: Blob, chain_id: str) -> ChainStructure:
        fingerprint = blob.fingerprint()
        key = cache_key("chain", fingerprint, chain_id)
        if entry := self.cache.get(key):
            return _from_entry(entry)
        chains = self._parse(blob, fingerprint).chains
        if chain_id not in chains:
            raise blob.error(f"has no protein chain {chain_id!r}; it has {listed_chains(chains)}")
        self.cache.put(key, entry := _to_entry(chains[chain_id]))
        return _from_entry(entry)

    def _parse(self, blob: Blob, fingerprint: str) -> Structure:
        if self._last is None or self._last[0] != fingerprint:
            self._last = (fingerprint, read_structure(blob))
        return self._last[1]


def _to_entry(chain: ChainStructure) -> Entry:
    assert chain.residue_numbers is not None
    names = ("chain_id", "sequence", "label_id", "entity_id")
    arrays = {
        "atoms": chain.positions[chain.mask],
        "mask": chain.mask.copy(),
        "b_factors": chain.b_factors.copy(),
        "residue_numbers": chain.residue_numbers.copy(),
    }
    return Entry({name: getattr(chain, name) for name in names}, arrays)


def _from_entry(entry: Entry) -> ChainStructure:
    arrays: dict[str, Any] = dict(entry.arrays)
    positions = np.zeros((*arrays["mask"].shape, 3), np.float32)
    positions.reshape(-1, 3)[np.flatnonzero(arrays["mask"])] = arrays.pop("atoms")
    return ChainStructure(positions=positions, **entry.facts, **arrays)
