"""`openfold evaluate`: scores of weights or of predicted files, alone or against a baseline."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from openfold.cli.flags.common import (
    add_config_arguments,
    add_partial_weights_argument,
    byte_size,
    iso_date,
    overrides_from,
    precision_name,
)
from openfold.cli.flags.data import add_shared_data_arguments, source_from
from openfold.errors import InputError

if TYPE_CHECKING:
    from openfold.inference.evaluation.results import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to score")
    scored = group.add_mutually_exclusive_group(required=True)
    scored.add_argument("--weights", type=Path, metavar="PATH", help="weights of any layout")
    scored.add_argument(
        "--predictions", type=Path, metavar="PATH", help="a PDB or mmCIF file, or a folder of them"
    )
    group.add_argument(
        "--baseline", type=Path, metavar="PATH", help="other weights or predictions to compare with"
    )
    group.add_argument(
        "--structures", type=Path, required=True, metavar="PATH", help="the true structures"
    )
    group.add_argument(
        "--targets",
        type=Path,
        metavar="FILE",
        help="the chains or entries to score, one per line; a missing one is an error",
    )
    group.add_argument(
        "--output_dir",
        type=Path,
        default=Path("evaluation"),
        metavar="DIR",
        help="where to write tables and plots (default: evaluation)",
    )
    _add_weights_arguments(parser)


def _add_weights_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --weights")
    group.add_argument("--alignments", type=Path, metavar="DIR", help="a folder for each chain")
    group.add_argument("--template_mmcif_dir", type=Path, metavar="DIR", help="template structures")
    group.add_argument(
        "--max_template_date", type=iso_date, metavar="DATE", help="latest template release"
    )
    group.add_argument("--seed", type=int, default=0, help="for MSA sampling (default: 0)")
    group.add_argument(
        "--model_device",
        default="auto",
        metavar="DEVICE",
        help="such as cpu or cuda:0 (default: a GPU where there is one)",
    )
    group.add_argument("--precision", type=precision_name, help="32 (default), bf16 or 16")
    group.add_argument("--memory_budget", type=byte_size, metavar="SIZE", help="such as 11GB")
    group.add_argument(
        "--trust_pickle", action="store_true", help="load a checkpoint that can run code"
    )
    add_partial_weights_argument(group)
    add_config_arguments(parser, default_preset=None)
    add_shared_data_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from openfold.inference.evaluation.job import evaluate_and_report

    evaluate_and_report(
        _evaluator(args), args.weights or args.predictions, args.baseline, args.output_dir
    )
    return 0


def _evaluator(args: argparse.Namespace) -> Callable[[Path], Evaluation]:
    from openfold.data.readers.lists import read_names

    targets = read_names(args.targets) if args.targets else None
    if args.weights:
        if args.alignments is None:
            raise InputError("--weights needs --alignments, the validation set's alignment folder")
        return partial(_evaluate_weights, args, targets)

    from openfold.inference.evaluation.from_files import evaluate_files

    _add_weights_arguments(unused := argparse.ArgumentParser())
    for name, default in vars(unused.parse_args([])).items():
        if getattr(args, name, default) != default:
            raise InputError(f"--{name} acts only with --weights, not with --predictions")
    return partial(evaluate_files, structures=args.structures, targets=targets)


def _evaluate_weights(
    args: argparse.Namespace, targets: list[str] | None, path: Path
) -> Evaluation:
    from openfold.inference.evaluation.from_weights import evaluate_weights
    from openfold.inference.predictor import Predictor

    precision = {"globals.precision": args.precision} if args.precision else {}
    predictor = Predictor(
        path,
        overrides_from(args) | precision,
        preset=args.config_preset,
        device=args.model_device,
        memory_budget=args.memory_budget,
        trust_pickle=args.trust_pickle,
        partial_weights=getattr(args, "partial_weights", False),
    )
    source = source_from(args, "validation", args.structures, args.alignments)
    return evaluate_weights(predictor, source, args.seed, targets)
