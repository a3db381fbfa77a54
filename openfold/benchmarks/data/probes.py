"""The measurements. `python -m` this module runs one in a fresh process and prints its JSON."""

import json
import multiprocessing
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from itertools import count, islice
from pathlib import Path
from typing import Any

from openfold.benchmarks.data.inputs import ENTRY
from openfold.config import model_config
from openfold.data.collate import CompactBatch, collate
from openfold.data.expand import expand
from openfold.data.featurize import featurize
from openfold.data.loading.loaders import ChainSet, Loader, train_loader
from openfold.data.readers.alignment_files import classify
from openfold.data.readers.blob import Blob
from openfold.data.readers.msa import read_msas
from openfold.data.readers.structure import read_structure
from openfold.data.sources import DataSource

Figures = dict[str, Any]

_CONFIG = model_config("initial_training", train=True)


def _chain_set(root: Path, **options: Any) -> ChainSet:
    return ChainSet(DataSource("train", root / "mmcif", root / "alignments", **options), _CONFIG)


def _cached_set(root: Path) -> ChainSet:
    chains = _chain_set(root, template_dir=root / "templates", cache_dir=root / "cache")
    chains.load(0)
    return chains


def _sample(chains: ChainSet, seed: int) -> CompactBatch:
    """With all four passes, though a step runs 2.5 on average."""
    return collate([featurize(chains.load(0), _CONFIG, "train", seed)])


def _loader(chains: ChainSet, workers: int) -> Loader:
    _CONFIG.data.data_module.data_loaders.num_workers = workers
    return train_loader(chains, None, _CONFIG, seed=0)


def _median_ms(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _megabytes(file: str, *fields: str) -> float:
    rows = (line.split() for line in Path("/proc", file).read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0].rstrip(":") in fields) * 1024 / 1e6


def cached_sample(root: Path, repeats: int) -> Figures:
    chains, seeds, sizes = _cached_set(root), count(), []
    (chain,) = chains.load(0)
    time_ms = _median_ms(
        lambda: sizes.append(len(pickle.dumps(_sample(chains, next(seeds))))), repeats
    )
    compact = _sample(chains, 0)
    return {
        "msa_rows": len(chain.msa),
        "residues": len(chain.sequence),
        "templates_loaded": len(chain.templates),
        "sample_ms": time_ms,
        "largest_sample_mb": max(sizes) / 1e6,
        "expansion_on_cpu_ms": _median_ms(lambda: expand(compact, _CONFIG), 5),
    }


def reading(root: Path, repeats: int) -> Figures:
    """One mmCIF, one a3m and one Stockholm file, with no cache."""
    structure = root / "mmcif" / f"{ENTRY}.cif"
    a3m, sto = (next(root.glob(f"alignments/*/*.{kind}")) for kind in ("a3m", "sto"))

    def ours() -> None:
        sequence = read_structure(structure).chains["A"].sequence
        files = classify([Blob.of(a3m), Blob.of(sto)])
        read_msas(files, sequence, _CONFIG.data.common.max_msa_rows, 0)

    figures: Figures = {"ours_ms": _median_ms(ours, repeats)}
    try:
        parsers, mmcif = (
            import_module(f"alphafold.data.{n}") for n in ("parsers", "mmcif_parsing")
        )
    except ImportError as error:
        return figures | {"deepmind": f"not measured: install alphafold-colabfold ({error})"}

    def theirs() -> None:
        mmcif.parse.cache_clear()  # it remembers its last results
        parsed = mmcif.parse(file_id=ENTRY, mmcif_string=structure.read_text())
        if parsed.mmcif_object is None:
            raise RuntimeError(f"DeepMind's parser refused {structure}: {parsed.errors}")
        parsers.parse_a3m(a3m.read_text())
        parsers.parse_stockholm(sto.read_text())

    figures["deepmind_ms"] = _median_ms(theirs, repeats)
    return figures | {"speed_up": figures["deepmind_ms"] / figures["ours_ms"]}


def deep_msa(root: Path, _repeats: int) -> Figures:
    """The first sample of a process, with no cache."""
    baseline, start = _megabytes("self/status", "VmRSS"), time.perf_counter()
    _sample(_chain_set(root), 0)
    return {
        "seconds": time.perf_counter() - start,
        "mb_above_baseline": _megabytes("self/status", "VmHWM") - baseline,
        "file_mb": next(root.glob("alignments/*/*.a3m")).stat().st_size / 1e6,
    }


def worker_scaling(root: Path, repeats: int) -> Figures:
    chains, rates = _cached_set(root), []
    for workers in (1, 2):
        loader = _loader(chains, workers)
        batches = iter(loader)
        list(islice(batches, 16))  # more than the workers prepare ahead
        start = time.perf_counter()
        delivered = sum(len(batch) for batch in islice(batches, repeats))
        rates.append(delivered / (time.perf_counter() - start))
        loader.close()
    return {
        "samples_per_second_1_worker": rates[0],
        "samples_per_second_2_workers": rates[1],
        "ratio": rates[1] / rates[0],
    }


def large_index(root: Path, repeats: int) -> Figures:
    """From reading the index to the first batch, with an empty cache; then the workers' memory."""
    start = time.perf_counter()
    chains = _chain_set(
        root,
        alignment_index_path=root / "alignments.index",
        chain_cache_path=root / "chain_data_cache.json",
        template_dir=root.parent / "typical/templates",
        cache_dir=root / "cache",
    )
    loader = _loader(chains, workers=2)
    batches = iter(loader)
    next(batches)
    figures: Figures = {"chains": len(chains), "first_batch_seconds": time.perf_counter() - start}
    for taken in (repeats, 2 * repeats):
        for _ in islice(batches, repeats):
            pass
        figures[f"worker_own_mb_after_{taken}_batches"] = max(
            _megabytes(f"{worker.pid}/smaps_rollup", "Private_Clean", "Private_Dirty")
            for worker in multiprocessing.active_children()
        )
    loader.close()
    return figures | {"skipped_chains": len(loader.failures)}


if __name__ == "__main__":
    name, folder, repetitions = sys.argv[1:]
    print(json.dumps(globals()[name](Path(folder), int(repetitions))))
