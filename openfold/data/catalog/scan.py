"""Reading the sequences, resolution and date of many structures."""

from __future__ import annotations

from pathlib import Path

from openfold.data.cache.feature_cache import FeatureCache
from openfold.data.cache.structures import EntryInfo, StructureLoader
from openfold.data.catalog.layouts import Structures
from openfold.data.loading.workers import available_cores
from openfold.data.parallel import parallel_map
from openfold.errors import InputError

_FILES_PER_WORKER = 200


def scan_structures(
    structures: Structures, entry_ids: list[str], cache_dir: Path | None, workers: int | None = None
) -> tuple[dict[str, EntryInfo], dict[str, str]]:
    """What each structure holds, and the error of each that cannot be read."""
    loader = StructureLoader(FeatureCache(cache_dir, warns=False))

    def scan(entry_id: str) -> EntryInfo | str:
        try:
            blob = structures.find(entry_id)
            return loader.info(blob) if blob else f"{structures.root}: {entry_id} has no structure"
        except InputError as error:
            return str(error)

    if not entry_ids:
        return {}, {}
    workers = min(workers or available_cores(), 1 + len(entry_ids) // _FILES_PER_WORKER)
    # Ranks start together: the first parses the files, and the others then find them cached.
    with loader.cache.packs.exclusive(f"scan-{structures.digest()[:2]}"):
        results = list(parallel_map(scan, entry_ids, workers, "Reading structures"))
    pairs = list(zip(entry_ids, results, strict=True))
    return (
        {entry_id: result for entry_id, result in pairs if isinstance(result, EntryInfo)},
        {entry_id: result for entry_id, result in pairs if isinstance(result, str)},
    )
