"""OpenFold's chain_data_cache.json and mmcif_cache.json, read and written."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from typing import Any

from openfold.data.cache.structures import EntryInfo
from openfold.data.readers.lists import split_name
from openfold.errors import InputError
from openfold.files import read_json, write_json


def read_cache_json(path: Path, structure_ids: Container[str]) -> dict[str, EntryInfo]:
    """Either cache, told by content. A key that is a whole file's id gives the chain id ""."""
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object with a record for each chain or entry")
    entries: dict[str, EntryInfo] = {}
    for key, record in content.items():
        try:
            if "seqs" in record:
                entries[key.lower()] = _from_entry_record(record)
            else:
                _add_chain_record(entries, key, record, structure_ids)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{path}: the record of {key!r} is not one of chain_data_cache.json (seq, "
                "resolution) or of mmcif_cache.json (chain_ids, seqs, resolution)"
            ) from error
    return entries


def _new_info(record: dict[str, Any]) -> EntryInfo:
    resolution = record.get("resolution")
    return EntryInfo(None if resolution is None else float(resolution), record.get("release_date"))


def _from_entry_record(record: dict[str, Any]) -> EntryInfo:
    info, chain_ids = _new_info(record), list(map(str, record["chain_ids"]))
    info.sequences = dict(zip(chain_ids, map(str.upper, record["seqs"]), strict=True))
    info.entities = dict(zip(chain_ids, record.get("entity_ids", ()), strict=False))
    sizes = map(int, record.get("cluster_sizes", ()))
    info.cluster_sizes = dict(zip(chain_ids, sizes, strict=False))
    return info


def _add_chain_record(
    entries: dict[str, EntryInfo], key: str, record: dict[str, Any], structure_ids: Container[str]
) -> None:
    entry_id, chain_id = split_name(key)
    if entry_id not in structure_ids and key.lower() in structure_ids:
        entry_id, chain_id = key.lower(), ""
    info = entries.get(entry_id)
    if info is None:
        info = entries[entry_id] = _new_info(record)
    info.sequences[chain_id] = record["seq"].strip()
    if "cluster_size" in record:
        info.cluster_sizes[chain_id] = int(record["cluster_size"])
    if "entity_id" in record:
        info.entities[chain_id] = record["entity_id"]


def write_chain_cache(path: Path, entries: dict[str, EntryInfo], names: list[str]) -> None:
    """A file that is one chain is keyed by its name in `names`, not by `<id>_<chain>`.

    `entity_id` is our addition; it lets a later run use clusters that list entities.
    """
    file_names = {name.lower(): name for name in names}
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
