"""Running benchmarks by name, and showing their tables."""

import importlib.util
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from openfold.benchmarks import compare
from openfold.benchmarks.case import BENCHMARKS, PEER, PEER_INSTALL, Benchmark, Case, Options
from openfold.benchmarks.compare import Row
from openfold.benchmarks.convergence.run import run_convergence
from openfold.benchmarks.data.run import run_data_benchmark
from openfold.benchmarks.gpu_counts import count_calls, gpu_counts
from openfold.benchmarks.sharding import measure_sharding
from openfold.errors import InputError
from openfold.files import write_json
from openfold.memory.capacity import format_bytes
from openfold.memory.report import format_table
from openfold.ops.tiling import GPU_TILE_BYTES

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_WITH_PEER = ("block", "stack", "inference")


def _has_peer(options: Options, names: list[str]) -> bool:
    if options.peer and not (options.peer / PEER).is_dir():
        raise InputError(f"--peer {options.peer} holds no {PEER}. Install it with: {PEER_INSTALL}")
    found = bool(options.peer or importlib.util.find_spec(PEER))
    if not found and set(names) & set(_WITH_PEER):
        logger.info("To compare with the peer, run '%s' and pass --peer DIR.", PEER_INSTALL)
    return found


def _cases(benchmark: Benchmark, options: Options) -> list[Case]:
    keep = options.keep_intermediates
    keep = options.device == "cuda" if keep is None else keep
    return [
        Case(
            benchmark.work,
            residues,
            options.rows or benchmark.rows,
            1 if benchmark is BENCHMARKS["block"] else options.blocks or benchmark.blocks,
            options.precision,
            options.device or "cpu",
            options.threads or 1,
            dropout=not options.no_dropout,
            backend=options.backend,
            compile=options.compile,
            edited=options.edited,
            keep_intermediates=keep and benchmark.work != "inference",
            tile_bytes=options.tile_bytes,
            peer_folder=str(options.peer) if options.peer else None,
        )
        for residues in sorted(set(options.residues or benchmark.residues))
    ]


def _call_counts(case: Case) -> list[Row]:
    (real,) = compare.count_calls([replace(case, tile_bytes=case.tile_bytes or GPU_TILE_BYTES)])
    counted = {
        "a GPU's path, nothing recomputed": count_calls(case, recompute=False),
        "a GPU's path, checkpointed": count_calls(case, recompute=True),
    }
    kernels = "" if case.keep_intermediates else " in tiles"
    return [real | {"name": f"run on {case.device}, checkpointed{kernels}"}] + [
        real | {"name": name, "aten_calls": calls} for name, calls in counted.items()
    ]


def _measure(name: str, options: Options, has_peer: bool) -> list[Row]:
    if name == "convergence":
        return run_convergence(options)
    cases = _cases(BENCHMARKS[name], options)
    if name == "data":
        topics = run_data_benchmark(options.data_scale).items()
        return [
            {"name": f"{t}.{k}", "value": v} for t, figures in topics for k, v in figures.items()
        ]
    if name == "gpu-counts":
        return [row | {"residues": c.residues} for c in cases for row in gpu_counts(c, has_peer)]
    if name in ("shards", "shards-step"):
        return [row for case in cases for row in measure_sharding(case, options.repeats)]
    if name == "calls":
        return [row for case in cases for row in _call_counts(case)]
    if name in ("scaling", "plan"):
        return (compare.memory_growth if name == "scaling" else compare.check_plan)(cases)
    rows = []
    for case in cases[:1] if name == "batching" else cases:
        others = [replace(case, work="singly")] if name == "batching" else []
        if has_peer and name in _WITH_PEER:
            sizes: Sequence[int | None] = (
                options.peer_chunk_sizes if name == "inference" else [None]
            )
            others = [replace(case, implementation=PEER, chunk_size=size) for size in sizes]
        rows += compare.compare([case, *others], options.repeats, not options.no_calls)
    return rows


def _table(rows: list[Row]) -> list[str]:
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        **{key: (key, str) for key in ("chain", "name", "residues", "rows", "blocks", "reached")},
        "steps": ("steps", "{:g}".format),
        "value": ("value", lambda x: f"{x:,.4g}" if isinstance(x, float) else str(x)),
        "seconds": ("seconds", "{:.4g}".format),
        "steps_ratio": ("of tiny's steps", "{:.2f}".format),
        "seconds_ratio": ("of tiny's time", "{:.2f}".format),
        "planned_bytes": ("planned", format_bytes),
        "peak_bytes": ("peak", format_bytes),
        "of_one": ("of one rank's", "{:.2f}".format),
        "throughput": ("of two apart", "{:.2f}".format),
        "aten_calls": ("aten calls", "{:,}".format),
        "launches": ("launches", "{:,}".format),
        "moved_bytes": ("moved", format_bytes),
        "flops": ("GFLOP", lambda x: f"{x / 1e9:,.0f}"),
        "roofline_seconds": ("H100 roofline", lambda x: f"{x * 1e3:,.1f} ms"),
        "share_of_ceiling": ("of ceiling", "{:.0%}".format),
        "speedup": ("our speed", "{:.2f}x".format),
        "memory_ratio": ("our memory", "{:.2f}x".format),
        "exponent": ("grows as", "N^{:.2f}".format),
        "plan_error": ("error", "{:+.1%}".format),
    }
    keys = [key for key in columns if any(row.get(key) is not None for row in rows)]
    cells = [
        [columns[k][1](row[k]) if row.get(k) is not None else "" for k in keys] for row in rows
    ]
    return format_table([[columns[key][0] for key in keys], *cells])


def run_benchmarks(names: list[str], options: Options, json_path: str | None) -> None:
    """`json_path` may be "-", for standard output."""
    has_peer = _has_peer(options, names)
    if options.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"--device cuda: torch {torch.__version__} sees no GPU.")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options = replace(options, device=device, threads=options.threads or torch.get_num_threads())
    on_gpu = options.device == "cuda"
    machine = {
        "device": options.device,
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else torch.backends.cpu.get_cpu_capability(),
        "threads": options.threads,
        "precision": options.precision,
        "dropout": not options.no_dropout,
        "torch": torch.__version__,
    }
    results: dict[str, list[Row]] = {}
    report = {"format_version": FORMAT_VERSION, **machine, "benchmarks": results}
    show: Callable[[str], None] = logger.info if json_path == "-" else print
    show(", ".join(f"{key} {value}" for key, value in machine.items()))
    for name in names:
        results[name] = _measure(name, options, has_peer)
        show("\n".join([f"\n{name}: {BENCHMARKS[name].summary}", *_table(results[name])]))
        if json_path and json_path != "-":  # after each, so that a later failure loses nothing
            write_json(json_path, report)
    if json_path == "-":
        print(json.dumps(report, indent=2))
