"""From the training command's flags to one rank's run: where it starts, and with what settings."""

import argparse
import copy
import dataclasses
import importlib.util
import logging
import os
from pathlib import Path

from ml_collections import ConfigDict

from openfold.cli.data_options import sources_from
from openfold.cli.main import show_notices
from openfold.cli.train_setup import DEFAULT_PRESET, setup_from
from openfold.config import model_config
from openfold.errors import InputError
from openfold.settings.overrides import apply_overrides
from openfold.training import example
from openfold.training.assembly import Start
from openfold.training.checkpoints import newest_checkpoint, read_checkpoint
from openfold.training.cluster import Placement
from openfold.training.options import RunOptions
from openfold.training.run import train
from openfold.training.run_folder import RunFolder, read_rows
from openfold.weights.loading import LoadedWeights, adopt_architecture, read_weights

log = logging.getLogger(__name__)

_VALIDATION = "a validation set (--val_data_dir and --val_alignment_dir)"
# Flags that do nothing without another one.
_DEPENDENT_FLAGS = {
    "wandb": ("--wandb", "experiment_name wandb_id wandb_project wandb_entity"),
    "early_stopping": ("--early_stopping", "min_delta patience"),
    "val_data_dir": (_VALIDATION, "val_check_interval num_sanity_val_steps checkpoint_best_val"),
}


def run_rank(args: argparse.Namespace, placement: Placement) -> int:
    show_notices()
    if placement.rank > 0:  # every rank has the same to say while it sets up
        logging.getLogger("openfold").setLevel(logging.ERROR)
    _check_flags(args)
    sources = sources_from(args)
    folder = RunFolder(args.output_dir)
    start = _start_from(args, folder)
    setup = setup_from(
        args,
        placement=placement,
        base=_base_config(args, start),
        default_precision=start.checkpoint.config.globals.precision if start.checkpoint else None,
    )
    if setup.zero_stage:
        _require_package("deepspeed", "--deepspeed_config_path")
    status = train(setup, _options_from(args, start), sources, start, placement)
    if args.example and placement.rank == 0 and status == 0:
        print(example.closing_words(folder.root, read_rows(folder.metrics)))
    return status


def _check_flags(args: argparse.Namespace) -> None:
    if args.early_stopping and not args.val_data_dir:
        raise InputError(f"--early_stopping watches val/lddt_ca, so it needs {_VALIDATION}.")
    for needed, (description, flags) in _DEPENDENT_FLAGS.items():
        for flag in flags.split():
            if getattr(args, flag) and not getattr(args, needed):
                log.warning("--%s has no effect without %s.", flag, description)
    for package in ("tensorboard", "wandb"):
        if getattr(args, package):
            _require_package(package, f"--{package}")


def _require_package(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{flag} needs a package that is not installed: pip install {package}")


def _start_from(args: argparse.Namespace, folder: RunFolder) -> Start:
    resume, weights_path = args.resume_from_ckpt, args.resume_from_jax_params
    if weights_path and resume not in (None, "auto"):
        raise InputError("Give --resume_from_jax_params or --resume_from_ckpt PATH, not both.")
    if args.resume_model_weights_only and not weights_path:
        if resume in (None, "auto"):
            raise InputError("--resume_model_weights_only needs --resume_from_ckpt with a path.")
        resume, weights_path = None, resume
    weights = read_weights(weights_path, args.trust_pickle) if weights_path else None
    checkpoint = None
    # SLURM runs a requeued job's command again as it was, and it is the same run.
    if resume == "auto" or os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        checkpoint = newest_checkpoint(folder.checkpoints)
        if checkpoint is None:
            log.info("There is no checkpoint in %s yet.", folder.checkpoints)
    if checkpoint is None and resume not in (None, "auto"):
        checkpoint = read_checkpoint(Path(resume).expanduser())
    return Start(checkpoint, weights)


def _base_config(args: argparse.Namespace, start: Start) -> ConfigDict:
    """The preset, if one is named; else whatever the run starts from says."""
    if args.config_preset:
        config = model_config(args.config_preset, train=True)
    elif start.checkpoint:
        config = start.checkpoint.config
        config.globals.precision = "32"  # comes back as the default, below a DeepSpeed config's
        return config
    elif start.weights:
        config = _config_for_finetuning(start.weights)
    else:
        config = model_config(example.PRESET if args.example else DEFAULT_PRESET, train=True)
    if args.example:
        apply_overrides(config, example.SETTINGS)
    return adopt_architecture(config, start.weights) if start.weights else config


def _config_for_finetuning(weights: LoadedWeights) -> ConfigDict:
    if not weights.config.preset.startswith("model_"):
        config = copy.deepcopy(weights.config)
        config.globals.blocks_per_ckpt = 1
        return config
    # DeepMind's presets are for prediction: up to 20 recycles, and MSAs of 5,120 rows.
    multimer = weights.config.globals.is_multimer
    config = model_config("multimer_finetuning" if multimer else DEFAULT_PRESET, train=True)
    if weights.config.model.heads.tm.enabled:
        tm = {"model.heads.tm.enabled": True, "loss.tm.weight": weights.config.loss.tm.weight}
        apply_overrides(config, tm)
    return config


def _options_from(args: argparse.Namespace, start: Start) -> RunOptions:
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(RunOptions)}
    if flags["seed"] is None and start.checkpoint:
        flags["seed"] = start.checkpoint.state["run"]["seed"]
    return RunOptions(**{name: value for name, value in flags.items() if value is not None})
