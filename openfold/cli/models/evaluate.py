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
from openfold.cli.flags.data import add_shared_data_arguments, cache_dir_from, source_from
from openfold.errors import InputError

if TYPE_CHECKING:
    from openfold.inference.evaluation.results import Evaluation

_RECORDED = (
    *("structures", "targets", "cluster_file", "alignments"),
    *("template_mmcif_dir", "max_template_date"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to score")
    scored = group.add_mutually_exclusive_group(required=True)
    for flag, text in (
        ("--weights", "weight files of any layout"),
        ("--predictions", "PDB or mmCIF files, or folders of them; each PATH is a set of its own"),
    ):
        scored.add_argument(flag, type=Path, nargs="+", action="extend", metavar="PATH", help=text)
    group.add_argument(
        "--baseline",
        type=Path,
        metavar="PATH",
        help="the weights or predictions to compare with (default: the first of several)",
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
        "--cluster_file",
        type=Path,
        metavar="FILE",
        help="the clusters that a comparison resamples (default: by 30%% sequence identity)",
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
    group.add_argument(
        "--alignments", type=Path, metavar="DIR", help="a folder for each chain, or 'none'"
    )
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
    from openfold.inference.evaluation.clusters import ClusterFile, clusters_by_identity
    from openfold.inference.evaluation.job import evaluate_and_report

    scored = args.weights or args.predictions
    _check_arguments(args, scored)
    given = args.cluster_file and ClusterFile(
        args.cluster_file, args.structures, cache_dir_from(args)
    )
    evaluate_and_report(
        _weights_evaluator(args) if args.weights else _files_evaluator(args),
        scored,
        args.baseline,
        args.output_dir,
        given.clusters_of if given else clusters_by_identity,
        _inputs(args),
    )
    return 0


def _check_arguments(args: argparse.Namespace, scored: list[Path]) -> None:
    """Faults are found now, and not after hours of prediction."""
    if args.weights and args.alignments is None:
        raise InputError("--weights needs --alignments: the validation set's folder, or 'none'")
    if args.predictions:
        _add_weights_arguments(unused := argparse.ArgumentParser())
        for name, default in vars(unused.parse_args([])).items():
            if getattr(args, name, default) != default:
                raise InputError(f"--{name} acts only with --weights, not with --predictions")
    if args.cluster_file and len(scored) == 1 and not args.baseline:
        raise InputError("--cluster_file acts only in a comparison, which takes two sets or more")
    for name in ("baseline", "weights", "predictions"):
        paths = getattr(args, name)
        for path in [paths] if isinstance(paths, Path) else paths or ():
            if not path.expanduser().exists():
                raise InputError(f"--{name} {path}: no such file or folder")


def _inputs(args: argparse.Namespace) -> dict[str, object]:
    def text(value: object) -> str:
        return str(value.resolve() if isinstance(value, Path) and value.exists() else value)

    given = {name: text(value) for name in _RECORDED if (value := getattr(args, name))}
    return {**given, "seed": args.seed} if args.weights else {**given}


def _targets(args: argparse.Namespace) -> list[str] | None:
    from openfold.data.catalog.layouts import Structures, is_exact_name
    from openfold.data.readers.lists import read_names

    if not args.targets:
        return None
    is_filed = Structures(args.structures).table.rows
    return read_names(args.targets, lambda text: is_exact_name(text, is_filed))


def _files_evaluator(args: argparse.Namespace) -> Callable[[Path], Evaluation]:
    from openfold.inference.evaluation.from_files import evaluate_files

    return partial(evaluate_files, structures=args.structures, targets=_targets(args))


def _weights_evaluator(args: argparse.Namespace) -> Callable[[Path], Evaluation]:
    from openfold.inference.evaluation.from_weights import WeightsEvaluator
    from openfold.inference.predictor import Predictor
    from openfold.weights.loading import read_weights

    precision = {"globals.precision": args.precision} if args.precision else {}
    predictor_of = partial(
        Predictor,
        overrides=overrides_from(args) | precision,
        preset=args.config_preset,
        device=args.model_device,
        memory_budget=args.memory_budget,
        partial_weights=getattr(args, "partial_weights", False),
    )
    for path in args.weights[0 if args.baseline else 1 :]:  # a damaged one would be met late
        read_weights(path, args.trust_pickle)
    source = source_from(args, "validation", args.structures, args.alignments)
    return WeightsEvaluator(predictor_of, source, args.seed, _targets(args), args.trust_pickle)
