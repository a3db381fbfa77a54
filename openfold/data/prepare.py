"""The files that make a large set quick to start and easy on a cluster's file system."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from openfold.data.cache.structures import EntryInfo
from openfold.data.catalog.alignment_db import INDEX_NAME, write_alignment_db
from openfold.data.catalog.build import build_catalog
from openfold.data.catalog.cache_json import write_chain_cache, write_mmcif_cache
from openfold.data.catalog.catalog import Catalog
from openfold.data.catalog.clusters import Clusters
from openfold.data.catalog.layouts import Structures, unpack_names
from openfold.data.catalog.scan import scan_structures
from openfold.data.sources import DataSource, DataSources
from openfold.data.store import ChainStore
from openfold.data.survey import survey
from openfold.errors import InputError

logger = logging.getLogger(__name__)


def write_cache_jsons(
    source: DataSource, catalog: Catalog, folder: Path, workers: int
) -> dict[str, Path]:
    """Describe every structure of the set's folder. Returns the flags that take the files."""
    entries = _describe(catalog.structures, source, workers)
    if source.cluster_path:
        Clusters(source.cluster_path, entries).assign(entries)
    if source.kind == "validation":
        write_mmcif_cache(path := folder / "val_mmcif_cache.json", entries)
        return {"--val_mmcif_data_cache_path": path}
    prefix = "" if source.kind == "train" else "distillation_"
    path = folder / f"{prefix}chain_data_cache.json"
    write_chain_cache(path, entries, unpack_names(catalog.names))
    flags = {f"--{source.kind}_chain_data_cache_path": path}
    if source.kind == "train":
        write_mmcif_cache(dates := folder / "mmcif_cache.json", entries)
        if source.template_dir not in (None, source.structure_dir):
            templates = _describe(Structures(source.template_dir, what="template"), source, workers)
            write_mmcif_cache(dates := folder / "template_mmcif_cache.json", templates)
        if source.template_dir:
            flags["--template_release_dates_cache_path"] = dates
    return flags


def _describe(structures: Structures, source: DataSource, workers: int) -> dict[str, EntryInfo]:
    entry_ids = list(dict.fromkeys(structures.table.names()))
    entries, errors = scan_structures(structures, entry_ids, source.cache_dir, workers)
    for error in errors.values():
        logger.warning("left out of the cache file: %s", error)
    # JSON cannot hold a name that is not Unicode. Such a file is read at each start.
    return {name: info for name, info in entries.items() if info.sequences and name.isprintable()}


def pack_alignments(catalog: Catalog, folder: Path, shards: int) -> Path:
    """Pack every alignment folder, with names for the duplicates. Returns the index."""
    index = folder / INDEX_NAME
    if index.exists():
        logger.warning("%s exists and is kept; remove it to pack the alignments again", index)
        return index
    owners = {name: name for name in catalog.alignments.table.names()}
    owners.update(
        zip(unpack_names(catalog.names), unpack_names(catalog.alignment_names), strict=True)
    )
    for error in write_alignment_db(catalog.alignments, owners, folder, shards):
        logger.warning("left out of the database: %s", error)
    return index


def prepare_sets(
    sources: DataSources,
    config: ConfigDict,
    workers: int,
    *,
    cache_json_dir: Path | None,
    alignment_db_dir: Path | None,
    shards: int,
    skip_features: bool,
) -> dict[str, Path]:
    """Prints its progress, and returns the flags with which training uses what it made."""
    flags: dict[str, Path] = {}
    for source in sources.given():
        catalog = build_catalog(source, config, workers)
        print(catalog.summary(), flush=True)
        if cache_json_dir:
            flags |= write_cache_jsons(source, catalog, cache_json_dir, workers)
        # The feature cache is keyed by the files that training will read.
        if dates := flags.get("--template_release_dates_cache_path"):
            source = replace(source, release_dates_path=dates)
        if alignment_db_dir and source.kind == "train":
            index = pack_alignments(catalog, alignment_db_dir, shards)
            print(f"  packed its alignments: train with {index.parent} as the alignment folder")
            flags["--alignment_index_path"] = index
            source = replace(source, alignment_dir=index.parent, alignment_index_path=index)
            catalog = build_catalog(source, config, workers)
        if not skip_features and source.cache_dir:
            _fill(ChainStore(source, catalog, config), workers)
            flags["--feature_cache_dir"] = source.cache_dir
    return flags


def _fill(store: ChainStore, workers: int) -> None:
    reports = survey(store, workers, needs_cache=True)
    failed = [report for report in reports if report.error]
    for report in failed:
        logger.warning("%s will be skipped: %s", report.name, report.error)
    if len(failed) == len(reports):
        raise InputError(f"No chain of the {store.source.kind} set can be loaded.")
    print(f"  cached {len(reports) - len(failed):,} chain(s); {len(failed):,} cannot be loaded")
