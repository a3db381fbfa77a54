"""`openfold benchmark`: speed and memory, beside the Evoformer of openfold3 if it is installed."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from openfold.benchmarks.case import (
    BENCHMARKS,
    PEER_CHUNK_SIZES,
    PEER_INSTALL,
    Convergence,
    Options,
)
from openfold.cli.flags.common import byte_size, positive_int, precision_name
from openfold.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    lines = [f"  {name:<13}{benchmark.summary}" for name, benchmark in BENCHMARKS.items()]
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
    add("--edited", action="store_true", help="edit every layer, so that none is fused")
    add("--keep_intermediates", action=argparse.BooleanOptionalAction, help="default: on a GPU")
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
    add = parser.add_argument_group("for convergence").add_argument
    add("--structures", type=Path, metavar="DIR", help="default: the example's")
    add("--alignments", type=Path, metavar="DIR", help="default: none, or the example's")
    add("--chains", nargs="+", metavar="NAME", help="each is learned alone, uncropped")
    add("--recipes", nargs="+", metavar="NAME", help="from config.py (default: all)")
    add("--seeds", type=positive_int, metavar="N", help="default: 3")
    add("--target", type=float, metavar="LDDT", help="the lDDT-Cα to reach (default: 0.8)")
    add("--max_steps", type=positive_int, metavar="N", help="of one trial (default: 1500)")
    add = parser.add_argument_group("output").add_argument
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON there, or print it")


def run(args: argparse.Namespace) -> int:
    names = args.benchmarks or ["block", "stack", "step", "inference"]
    if unknown := [name for name in names if name not in BENCHMARKS]:
        raise InputError(
            f"No benchmark is called {unknown[0]!r}. Choose from {', '.join(BENCHMARKS)}."
        )
    if args.json in BENCHMARKS:
        raise InputError(f"--json takes a file name. Put {args.json!r} before it.")
    if not 0 < args.data_scale <= 100:
        raise InputError(
            f"--data_scale is {args.data_scale:g}; it must be above 0, and at most 100."
        )
    convergence = _convergence(args, "convergence" in names)
    from openfold.benchmarks.suite import run_benchmarks

    known = {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in vars(args).items() if name in known})
    run_benchmarks(names, replace(options, convergence=convergence), args.json)
    return 0


def _convergence(args: argparse.Namespace, is_run: bool) -> Convergence:
    flags = {field.name: getattr(args, field.name, None) for field in fields(Convergence)}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if given and not is_run:
        raise InputError(f"--{next(iter(given))} is for 'openfold benchmark convergence'.")
    if "structures" in given:
        if "chains" not in given:
            raise InputError("--structures needs --chains, with the names of the chains to learn.")
        given.setdefault("alignments", None)
    task = Convergence(**given)
    if not 0 < task.target <= 1:
        raise InputError(f"--target is {task.target:g}; it must be above 0, and at most 1.")
    return task
