"""OpenFold's chain_data_cache.json and mmcif_cache.json, read and written."""

from __future__ import annotations

import re
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import msgspec

from openfold.data.cache.structures import EntryInfo
from openfold.data.catalog.layouts import filed_id, locate
from openfold.data.readers.lists import split_name
from openfold.data.readers.typed_json import read_typed_json
from openfold.errors import InputError
from openfold.files import write_json

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_Sequence = Annotated[str, msgspec.Meta(min_length=1)]


class _Record(msgspec.Struct, gc=False):
    """A chain's record has `seq`, an entry's the parallel lists."""

    resolution: float | None = None
    release_date: str | None = None
    seq: _Sequence | None = None
    cluster_size: int | None = None
    entity_id: str | None = None
    chain_ids: tuple[str, ...] = ()
    seqs: tuple[_Sequence, ...] | None = None
    cluster_sizes: tuple[int, ...] = ()
    entity_ids: tuple[str, ...] = ()


def read_cache_json(path: Path, structure_ids: Container[str]) -> dict[str, EntryInfo]:
    """Either cache, told by content. A key that is a whole file's id gives the chain id ""."""
    entries: dict[str, EntryInfo] = {}
    is_filed = structure_ids.__contains__
    for key, record in _read_records(path).items():
        if record.seq is not None:
            entry_id, chain_id = split_name(key)
            if filed := filed_id(key.rpartition("_")[0] or key, is_filed):
                entry_id = filed
            elif filed := filed_id(key, is_filed):
                entry_id, chain_id = filed, ""
            if (info := entries.get(entry_id)) is None:
                info = entries[entry_id] = EntryInfo(record.resolution, record.release_date)
            info.sequences[chain_id] = record.seq
            if record.cluster_size is not None:
                info.cluster_sizes[chain_id] = record.cluster_size
            if record.entity_id is not None:
                info.entities[chain_id] = record.entity_id
        elif record.seqs is not None and len(record.seqs) == len(record.chain_ids):
            entries[filed_id(key, is_filed) or key.lower()] = EntryInfo(
                record.resolution,
                record.release_date,
                sequences=dict(zip(record.chain_ids, record.seqs, strict=True)),
                entities=dict(zip(record.chain_ids, record.entity_ids, strict=False)),
                cluster_sizes=dict(zip(record.chain_ids, record.cluster_sizes, strict=False)),
            )
        else:
            raise InputError(f"{path}: {key!r} has neither 'seq' nor as many 'seqs' as 'chain_ids'")
    return entries


def read_release_dates(path: Path) -> dict[str, str]:
    """The dates in ISO form of an mmcif_cache.json; any other is left to the structure file."""
    dates = {key.lower(): record.release_date or "" for key, record in _read_records(path).items()}
    return {key: text[:10] for key, text in dates.items() if _ISO_DATE.match(text)}


def _read_records(path: Path) -> dict[str, _Record]:
    return read_typed_json(path, dict[str, _Record], "chain_data_cache.json or mmcif_cache.json")


def write_chain_cache(path: Path, entries: dict[str, EntryInfo], names: list[str]) -> None:
    """A file that is one chain is keyed by its name in `names`, not by `<id>_<chain>`.

    `entity_id` is our addition; it lets a later run use clusters that list entities.
    """
    places = ((locate(name, entries.__contains__), name) for name in names)
    file_names = {place[0]: name for place, name in places if place and place[0] == name.lower()}
    records = {}
    for entry_id, info in entries.items():
        for chain_id, sequence in info.sequences.items():
            record = {**_header(info), "seq": sequence, "entity_id": info.entities.get(chain_id)}
            if info.cluster_sizes:
                record["cluster_size"] = info.cluster_sizes.get(chain_id, -1)
            name = file_names.get(entry_id) if len(info.sequences) == 1 else None
            records[name or f"{entry_id}_{chain_id}"] = record
    write_json(path, records, indent=None)


def write_mmcif_cache(path: Path, entries: dict[str, EntryInfo]) -> None:
    records = {}
    for entry_id, info in entries.items():
        chain_ids = list(info.sequences)
        records[entry_id] = {
            **_header(info),
            "chain_ids": chain_ids,
            "seqs": list(info.sequences.values()),
            "no_chains": len(chain_ids),
            "entity_ids": [info.entities.get(chain_id) for chain_id in chain_ids],
        }
        if info.cluster_sizes:
            records[entry_id]["cluster_sizes"] = [info.cluster_sizes.get(c, -1) for c in chain_ids]
    write_json(path, records, indent=None)


def _header(info: EntryInfo) -> dict[str, Any]:
    dated = {"release_date": info.release_date} if info.release_date else {}
    return {**dated, "resolution": info.resolution}
