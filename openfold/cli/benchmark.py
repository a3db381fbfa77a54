"""`openfold benchmark`: speed and memory, beside the Evoformer of openfold3 if it is installed."""

import argparse
import importlib.util
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from openfold.benchmarks.case import PEER, PEER_INSTALL, Case
from openfold.cli.options import byte_size, positive_int, precision_name
from openfold.errors import InputError
from openfold.files import write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
Row = dict[str, Any]


class Benchmark(NamedTuple):
    summary: str
    work: str
    residues: tuple[int, ...] = (64,)
    rows: int = 32
    blocks: int = 4


BENCHMARKS = {
    "block": Benchmark("one Evoformer block, forward and backward", "block", (128,), 128, 1),
    "stack": Benchmark("checkpointed blocks, forward and backward", "stack", (128, 256), 128, 2),
    "inference": Benchmark("blocks without gradients", "inference", (384,), 128, 1),
    "step": Benchmark("a whole training step with every loss, Adam and the EMA", "step"),
    "calls": Benchmark("aten calls in that step, at a GPU's tile size", "step"),
    "scaling": Benchmark("a stack's peak memory by length", "stack", (256, 512, 1024), 128, 1),
    "batching": Benchmark("four short chains on tiny, as one batch and singly", "batched"),
    "plan": Benchmark("the memory plan against real steps", "step", (48, 96, 160), 32, 3),
    "data": Benchmark("reading, featurizing and loading", "data"),
}
_WITH_PEER = ("block", "stack", "inference")
PEER_CHUNK_SIZES = (4, 16, 64)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    lines = [f"  {name:<11}{benchmark.summary}" for name, benchmark in BENCHMARKS.items()]
    parser.epilog = "\n".join(
        ["benchmarks:", *lines, "", "To install the peer:", f"  {PEER_INSTALL}"]
    )
    parser.add_argument(
        "benchmarks", nargs="*", metavar="NAME", help="default: block stack step inference"
    )
    add = parser.add_argument_group("sizes (each benchmark has its own defaults)").add_argument
    add("--residues", type=positive_int, nargs="+", metavar="N")
    add("--rows", type=positive_int, metavar="N", help="MSA rows")
    add("--blocks", type=positive_int, metavar="N", help="Evoformer blocks")
    add("--data_scale", type=float, default=1.0, metavar="X", help="below 1, shrinks 'data'")
    add = parser.add_argument_group("for both implementations").add_argument
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    add("--precision", type=precision_name, default="32", metavar="{32,bf16,16}")
    add("--threads", type=positive_int, metavar="N", help="default: torch's")
    add("--no_dropout", action="store_true")
    add("--repeats", type=positive_int, default=3, metavar="N", help="timed runs (default: 3)")
    add("--no_calls", action="store_true", help="save the run that counts aten calls")
    add = parser.add_argument_group("for ours").add_argument
    add("--backend", choices=("auto", "portable", "triton"), default="auto")
    add("--compile", action="store_true")
    add("--tile_bytes", type=byte_size, metavar="SIZE", help="default: the device's")
    add = parser.add_argument_group("for the peer").add_argument
    add("--peer", type=Path, metavar="DIR", help="the folder that openfold3 is installed in")
    add(
        "--peer_chunk_sizes",
        type=positive_int,
        nargs="+",
        default=PEER_CHUNK_SIZES,
        metavar="N",
        help="to try in inference (default: 4 16 64)",
    )
    add = parser.add_argument_group("output").add_argument
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON there, or print it")


def _has_peer(args: argparse.Namespace, names: list[str]) -> bool:
    if args.peer and not (args.peer / PEER).is_dir():
        raise InputError(f"--peer {args.peer} holds no {PEER}. Install it with: {PEER_INSTALL}")
    found = bool(args.peer or importlib.util.find_spec(PEER))
    if not found and set(names) & set(_WITH_PEER):
        logger.info("To compare with the peer, run '%s' and pass --peer DIR.", PEER_INSTALL)
    return found


def _cases(benchmark: Benchmark, args: argparse.Namespace) -> list[Case]:
    return [
        Case(
            benchmark.work,
            residues,
            args.rows or benchmark.rows,
            1 if benchmark.work == "block" else args.blocks or benchmark.blocks,
            args.precision,
            args.device,
            args.threads,
            dropout=not args.no_dropout,
            backend=args.backend,
            compile=args.compile,
            tile_bytes=args.tile_bytes,
            peer_folder=args.peer and str(args.peer),
        )
        for residues in sorted(set(args.residues or benchmark.residues))
    ]


def _measure(name: str, args: argparse.Namespace, has_peer: bool) -> list[Row]:
    from openfold.benchmarks import compare
    from openfold.benchmarks.data.run import run_data_benchmark
    from openfold.ops.tiling import GPU_TILE_BYTES

    cases = _cases(BENCHMARKS[name], args)
    if name == "data":
        topics = run_data_benchmark(args.data_scale).items()
        return [
            {"name": f"{t}.{k}", "value": v} for t, figures in topics for k, v in figures.items()
        ]
    if name == "calls":
        tile_bytes = args.tile_bytes or GPU_TILE_BYTES
        return compare.count_calls([replace(case, tile_bytes=tile_bytes) for case in cases])
    if name in ("scaling", "plan"):
        return (compare.memory_growth if name == "scaling" else compare.check_plan)(cases)
    rows = []
    for case in cases[:1] if name == "batching" else cases:
        others = [replace(case, work="singly")] if name == "batching" else []
        if has_peer and name in _WITH_PEER:
            sizes = args.peer_chunk_sizes if name == "inference" else [None]
            others = [replace(case, implementation=PEER, chunk_size=size) for size in sizes]
        rows += compare.compare([case, *others], args.repeats, not args.no_calls)
    return rows


def _table(rows: list[Row]) -> list[str]:
    from openfold.memory.capacity import format_bytes
    from openfold.memory.report import format_table

    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        **{key: (key, str) for key in ("name", "residues", "rows", "blocks")},
        "value": ("value", lambda x: f"{x:,.4g}" if isinstance(x, float) else str(x)),
        "seconds": ("seconds", "{:.4g}".format),
        "planned_bytes": ("planned", format_bytes),
        "peak_bytes": ("peak", format_bytes),
        "aten_calls": ("aten calls", "{:,}".format),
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


def run(args: argparse.Namespace) -> int:
    names = args.benchmarks or ["block", "stack", "step", "inference"]
    if unknown := [name for name in names if name not in BENCHMARKS]:
        raise InputError(
            f"No benchmark is called {unknown[0]!r}. Choose from {', '.join(BENCHMARKS)}."
        )
    if args.json in BENCHMARKS:
        raise InputError(f"--json takes a file name. Put {args.json!r} before it.")
    has_peer = _has_peer(args, names)

    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"--device cuda: torch {torch.__version__} sees no GPU.")
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    args.threads = args.threads or torch.get_num_threads()
    on_gpu = args.device == "cuda"
    machine = {
        "device": args.device,
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else torch.backends.cpu.get_cpu_capability(),
        "threads": args.threads,
        "precision": args.precision,
        "dropout": not args.no_dropout,
        "torch": torch.__version__,
    }
    results: dict[str, list[Row]] = {}
    report = {"format_version": FORMAT_VERSION, **machine, "benchmarks": results}
    show: Callable[[str], None] = logger.info if args.json == "-" else print
    show(", ".join(f"{key} {value}" for key, value in machine.items()))
    for name in names:
        results[name] = _measure(name, args, has_peer)
        show("\n".join([f"\n{name}: {BENCHMARKS[name].summary}", *_table(results[name])]))
        if args.json not in (None, "-"):  # after each, so that a later failure loses nothing
            write_json(args.json, report)
    if args.json == "-":
        print(json.dumps(report, indent=2))
    return 0
