"""The command line of `train_openfold.py` and `openfold train`."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from openfold import training
from openfold.cli.flags.common import add_partial_weights_argument, iso_date, positive_int
from openfold.cli.flags.data import add_data_arguments, sources_from
from openfold.cli.flags.legacy import add_legacy_arguments, answer_legacy_flags
from openfold.cli.flags.step import add_setup_arguments, add_switch, devices_from, step_arguments
from openfold.config import RECIPES
from openfold.errors import InputError
from openfold.notices import speak_as_rank
from openfold.training.planning import example
from openfold.training.planning.options import RunOptions
from openfold.training.ranks.cluster import Placement, find_placement

_POSITIONALS: dict[str, tuple[Callable[[str], Any], str]] = {
    "train_data_dir": (Path, "mmCIF or PDB files"),
    "train_alignment_dir": (Path, "a folder of alignments for each chain"),
    "template_mmcif_dir": (Path, "template structures, or 'none'"),
    "output_dir": (Path, "the run's folder"),
    "max_template_date": (iso_date, "latest template release, YYYY-MM-DD"),
}


def _at_least(least: float, kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= kind(text) < math.inf:
                return kind(text)
        except ValueError:
            pass
        whole = "whole " if kind is int else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not a {whole}number of {least:g} or more")

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s {' '.join(_POSITIONALS)} [options]\n       %(prog)s --example"
    for name, (kind, text) in _POSITIONALS.items():
        # Unlike nargs="?", this lets flags stand between them. `run` checks that they are there.
        parser.add_argument(name, type=kind, help=text).required = False
    parser.add_argument(
        "--example", action="store_true", help="train a small network on the bundled structures"
    )
    add_setup_arguments(parser)
    _add_length_arguments(parser.add_argument_group("length and optimizer"))
    _add_start_arguments(parser.add_argument_group("resuming and fine-tuning"))
    _add_validation_arguments(parser.add_argument_group("validation and checkpoints"))
    _add_logging_arguments(parser.add_argument_group("logging"))
    _add_execution_arguments(parser.add_argument_group("speed and clusters"))
    add_data_arguments(parser)
    add_legacy_arguments(parser)


def _add_count(group: Any, flag: str, text: str, least: int = 1) -> None:
    kind = positive_int if least == 1 else _at_least(least, int)
    group.add_argument(flag, type=kind, metavar="N", help=text)


def _add_length_arguments(group: Any) -> None:
    _add_count(group, "--max_steps", "optimizer steps; alone, it lifts the epoch limit", least=0)
    _add_count(group, "--max_epochs", "default: 1")
    _add_count(group, "--train_epoch_len", "samples in an epoch, over all ranks (default: 10000)")
    _add_count(group, "--seed", "default: the checkpoint's, or 0", least=0)
    group.add_argument(
        "--recipe", metavar="NAME", help=f"optimizer settings from config.py: {', '.join(RECIPES)}"
    )
    group.add_argument("--learning_rate", type=float, metavar="RATE", help="the schedule's peak")
    group.add_argument(
        "--gradient_clip_val", type=float, metavar="NORM", help="0 is no clipping (default: 0.1)"
    )


def _add_start_arguments(group: Any) -> None:
    group.add_argument(
        "--init_weights",
        type=Path,
        metavar="WEIGHTS",
        help="start at step 0 from these, in any layout, unless there is a checkpoint to resume",
    )
    group.add_argument(
        "--resume_from_ckpt",
        metavar="PATH",
        help="a checkpoint, or 'auto' for the newest in output_dir, if there is one",
    )
    add_switch(
        group,
        "--resume_model_weights_only",
        help="start at step 0 from the weights in --resume_from_ckpt, in any layout",
    )
    group.add_argument(
        "--resume_from_jax_params", type=Path, metavar="NPZ", help="start from DeepMind's weights"
    )
    group.add_argument(
        "--trust_pickle", action="store_true", help="let a weight file run code as it is read"
    )
    add_partial_weights_argument(group)


def _add_validation_arguments(group: Any) -> None:
    _add_count(group, "--val_check_interval", "steps between validations (default: an epoch)")
    _add_count(group, "--num_sanity_val_steps", "batches to validate first; -1 is all", least=-1)
    group.add_argument(
        "--best_metric",
        metavar="NAME",
        help="what chooses best.safetensors: lddt_ca (default), dockq, loss or another val/ score",
    )
    add_switch(group, "--early_stopping", help="stop when that metric no longer improves")
    group.add_argument(
        "--min_delta", type=_at_least(0, float), metavar="X", help="the least gain (default: 0)"
    )
    _add_count(group, "--patience", "validations without a gain (default: 3)")
    _add_count(group, "--checkpoint_every_n_steps", "also write last.ckpt this often")
    group.add_argument(
        "--checkpoint_every_n_minutes", type=_at_least(0, float), metavar="M", help="default: 30"
    )
    group.add_argument(
        "--checkpoint_every_epoch", action="store_true", help="keep each EPOCH-STEP.ckpt"
    )
    add_switch(group, "--checkpoint_best_val", help="keep best.ckpt (default: true)")
    _add_count(group, "--keep_best_checkpoints", "also keep the best N, as best-STEP.ckpt")
    _add_count(group, "--keep_last_checkpoints", "also keep the last N, as last-STEP.ckpt")


def _add_logging_arguments(group: Any) -> None:
    _add_count(group, "--log_every_n_steps", "steps in a row of metrics.jsonl (default: 25)")
    group.add_argument("--tensorboard", action="store_true", help="also log to TensorBoard")
    group.add_argument("--wandb", action="store_true", help="also log to Weights & Biases")
    for flag in ("--experiment_name", "--wandb_id", "--wandb_project", "--wandb_entity"):
        group.add_argument(flag, metavar="NAME", help="with --wandb")


def _add_execution_arguments(group: Any) -> None:
    group.add_argument("--compile", action="store_const", const=True, help="use torch.compile")
    add_switch(group, "--benchmark", help="choose tile sizes by timing; runs no longer repeat")
    add_switch(group, "--deterministic", help="use only GPU kernels that repeat exactly")
    group.add_argument("--profile", action="store_true", help="trace a step; time each module")
    group.add_argument(
        "--launcher",
        choices=("auto", "local", "slurm", "torchrun", "mpi"),
        default="auto",
        help="who starts the ranks; 'local' ignores a cluster's variables",
    )
    group.add_argument(
        "--mpi_plugin", dest="launcher", action="store_const", const="mpi", help="--launcher mpi"
    )
    # torch.distributed.launch and deepspeed add it, and set LOCAL_RANK too.
    group.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
    group.add_argument(
        "--rank_timeout",
        type=_at_least(1, float),
        metavar="SECONDS",
        help="how long to wait for a silent rank (default: 1800)",
    )


def run(args: argparse.Namespace) -> int:
    answer_legacy_flags(args)
    if args.example:
        _fill_in_example(args)
    elif missing := [name for name in _POSITIONALS if getattr(args, name) is None]:
        raise InputError(
            f"Missing arguments: {', '.join(missing)}. Give all of {' '.join(_POSITIONALS)}, "
            "or try --example."
        )
    # Before torch is imported, so that a launcher that is set up wrongly fails at once.
    placement = find_placement(args.launcher, devices_from(args), args.num_nodes)
    if getattr(args, "local_rank", None) not in (None, -1, placement.local_rank):
        raise InputError(
            f"--local_rank is {args.local_rank}, but this process is local rank "
            f"{placement.local_rank} of the {placement.launcher} launcher. Leave the flag to "
            "torch.distributed.launch or deepspeed; CUDA_VISIBLE_DEVICES chooses the GPUs."
        )
    outcome = training.train(plan_from(args, placement))
    if args.example and placement.rank == 0 and outcome.status == 0:
        print(example.closing_words(outcome.folder, outcome.metrics, outcome.best_weights))
    return outcome.status


def plan_from(args: argparse.Namespace, placement: Placement) -> "training.Plan":
    speak_as_rank(placement.rank, setting_up=True)
    resume, weights = _resume_and_weights(args)
    names = (field.name for field in dataclasses.fields(RunOptions))
    options: dict[str, Any] = {name: getattr(args, name, None) for name in names}
    return training.plan_run(
        sources_from(args),
        preset=args.config_preset,
        recipe=getattr(args, "recipe", None),
        init_weights=weights,
        partial_weights=getattr(args, "partial_weights", False),
        trust_pickle=args.trust_pickle,
        resume_from_ckpt=resume,
        launcher=placement,
        is_example=args.example,
        **step_arguments(args),
        **options,
    )


def _resume_and_weights(args: argparse.Namespace) -> tuple[Any, Any]:
    """Upstream has two other ways to say --init_weights."""
    resume, weights, flag = (
        args.resume_from_ckpt,
        getattr(args, "init_weights", None),
        "--init_weights",
    )
    if args.resume_from_jax_params:
        if weights:
            raise InputError("Give --init_weights or --resume_from_jax_params, not both.")
        weights, flag = args.resume_from_jax_params, "--resume_from_jax_params"
    if weights and resume not in (None, "auto"):
        raise InputError(f"Give {flag} or --resume_from_ckpt PATH, not both.")
    if args.resume_model_weights_only and not weights:
        if resume in (None, "auto"):
            raise InputError("--resume_model_weights_only needs --resume_from_ckpt with a path.")
        return None, resume
    return resume, weights


def _fill_in_example(args: argparse.Namespace) -> None:
    if given := [name for name in (*example.DATA, "output_dir") if getattr(args, name)]:
        raise InputError(f"--example brings its own data and folder; leave out {given[0]}.")
    vars(args).update(example.DATA)
    args.output_dir = example.output_folder(resuming=args.resume_from_ckpt == "auto")
    for flag, value in example.FLAGS.items():
        if getattr(args, flag) is None and not (flag == "max_steps" and args.max_epochs):
            setattr(args, flag, value)
