"""The flags that decide what a training step is. `train` and `plan` share them."""

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from openfold.cli.options import (
    add_config_arguments,
    boolean,
    byte_size,
    overrides_from,
    positive_int,
    precision_name,
)
from openfold.config import model_config
from openfold.errors import InputError
from openfold.settings.overrides import apply_overrides
from openfold.training.cluster import Placement
from openfold.training.deepspeed_config import BATCH_SIZE, DeepSpeedConfig, read_deepspeed_config
from openfold.training.options import Setup

log = logging.getLogger(__name__)

DEFAULT_PRESET = "initial_training"
PRECISION = "globals.precision"
_CHECKPOINTING = ("blocks_per_ckpt", "checkpointed_share", "offload_activations")
# Flags that are short for a setting. A command may have only some of them.
_SETTING_FLAGS = {
    "precision": PRECISION,
    "batch_size": BATCH_SIZE,
    "freeze": "finetune.freeze",
    "lora_rank": "finetune.lora_rank",
    "learning_rate": "optimizer.learning_rate",
    "gradient_clip_val": "optimizer.clip_norm",
    "compile": "globals.compile",
    "benchmark": "globals.autotune",
}


def add_switch(group: Any, *flags: str, default: bool | None = None, help: str) -> None:
    """A flag that works alone, and with true or false after it."""
    group.add_argument(
        *flags, type=boolean, nargs="?", const=True, default=default, metavar="BOOL", help=help
    )


def _device_count(text: str) -> int:
    if text in ("auto", "-1", "0"):
        return 0 if text == "0" else -1
    if "," in text:
        raise argparse.ArgumentTypeError("give a count; CUDA_VISIBLE_DEVICES chooses the GPUs")
    return positive_int(text)


def add_setup_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, default_preset=None)
    group = parser.add_argument_group("batch, precision and memory")
    add = group.add_argument
    add("--batch_size", type=positive_int, metavar="N", help="samples in one pass on one rank")
    add(
        "--accumulate_grad_batches",
        type=positive_int,
        metavar="N",
        help="passes in one optimizer step (default: 1)",
    )
    add(
        "--precision",
        type=precision_name,
        metavar="{32,bf16,16}",
        help="default: the DeepSpeed config's, else the best that the hardware has",
    )
    add(
        "--memory_budget",
        type=byte_size,
        metavar="SIZE",
        help="such as 11GB, for each rank (default: the device's memory)",
    )
    add("--freeze", action="append", metavar="PATTERN", help="parameters to keep; may be repeated")
    add("--lora_rank", type=int, metavar="R", help="train low-rank adapters only")

    add = parser.add_argument_group("devices").add_argument
    add("--accelerator", choices=("auto", "cpu", "gpu", "cuda"), default="auto")
    add(
        "--devices",
        "--gpus",
        type=_device_count,
        metavar="N",
        help="ranks on each node, CPU ranks too; -1 is every GPU (default: the launcher's, or 1)",
    )
    add("--num_nodes", type=positive_int, metavar="N", help="default: the launcher's, or 1")
    add("--deepspeed_config_path", type=Path, metavar="FILE", help="train with DeepSpeed ZeRO")


def devices_from(args: argparse.Namespace) -> int | None:
    """The number of ranks on a node that the user asked for, if any."""
    if args.devices == -1:
        import torch

        return 1 if args.accelerator == "cpu" else max(torch.cuda.device_count(), 1)
    return args.devices or None


def setup_from(
    args: argparse.Namespace,
    *,
    placement: Placement | None = None,
    base: ConfigDict | None = None,
    default_precision: str | None = None,
) -> Setup:
    """Resolve the preset, the overrides, the flags and the DeepSpeed config into one setup.

    `base` is the config that the user's settings go on top of, in place of the preset.
    """
    from openfold.training.hardware import best_precision, device_type

    settings, origins = _user_settings(args)
    deepspeed = None
    if args.deepspeed_config_path:
        deepspeed = read_deepspeed_config(args.deepspeed_config_path)
    preset = args.config_preset or DEFAULT_PRESET
    config = model_config(preset, train=True) if base is None else base
    apply_overrides(config, settings)
    if deepspeed:
        _apply_deepspeed(config, deepspeed, origins)

    kind = device_type("cpu" if args.devices == 0 else args.accelerator)  # --gpus 0
    chosen = PRECISION in origins or (deepspeed and PRECISION in deepspeed.settings)
    if not chosen and config.globals.precision == "32":
        config.globals.precision = default_precision or best_precision(kind)
    if deepspeed and not chosen and config.globals.precision in deepspeed.disabled_precisions:
        config.globals.precision = "32"

    ranks = placement or Placement(devices=devices_from(args) or 1, num_nodes=args.num_nodes or 1)
    accumulation = args.accumulate_grad_batches
    if deepspeed:
        accumulation = _accumulation(deepspeed, accumulation, config[BATCH_SIZE], ranks.world_size)
    return Setup(
        config,
        kind,
        ranks.devices,
        ranks.num_nodes,
        accumulation or 1,
        deepspeed,
        args.memory_budget,
        keep_checkpointing=any(f"globals.{key}" in settings for key in _CHECKPOINTING),
    )


def _user_settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings on the command line and, for messages, how each was given."""
    settings = overrides_from(args)
    origins = {key: f"the setting {key}={value}" for key, value in settings.items()}
    for flag, key in _SETTING_FLAGS.items():
        value = getattr(args, flag, None)
        if value is not None:
            origins[key] = f"--{flag} {value}"
            settings[key] = None if flag == "gradient_clip_val" and value == 0 else value
    return settings, origins


def _apply_deepspeed(config: ConfigDict, file: DeepSpeedConfig, origins: Mapping[str, str]) -> None:
    for key, value in file.settings.items():
        if key in origins and config[key] != value:
            raise InputError(
                f"{file.path}: {file.origins[key]} makes {key} {value}, which conflicts with "
                f"{origins[key]}. Remove one of the two."
            )
    if PRECISION in origins and config[PRECISION] in file.disabled_precisions:
        raise InputError(
            f"{file.path} disables {'fp16' if config[PRECISION] == '16' else 'bf16'}, which "
            f"conflicts with {origins[PRECISION]}. Remove one of the two."
        )
    try:
        apply_overrides(config, file.settings)
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from error
    for note in file.notes:
        log.info("%s", note)


def _accumulation(file: DeepSpeedConfig, flag: int | None, batch: int, ranks: int) -> int | None:
    if flag and file.accumulation and flag != file.accumulation:
        raise InputError(
            f"{file.path}: gradient_accumulation_steps {file.accumulation} conflicts with "
            f"--accumulate_grad_batches {flag}. Remove one of the two."
        )
    if file.global_batch_size is None:
        return flag or file.accumulation
    derived, rest = divmod(file.global_batch_size, batch * ranks)
    # A 1 in the file is what templates ship with; the batch size beside it is what was meant.
    stated = flag or (file.accumulation if file.accumulation != 1 else None)
    if rest or (stated and stated != derived):
        source = "--accumulate_grad_batches" if flag else "gradient_accumulation_steps"
        times = f"{source} {stated}" if stated else "a whole number of micro-batches"
        raise InputError(
            f"{file.path}: train_batch_size {file.global_batch_size} is not {ranks} rank(s) "
            f"(--devices, --num_nodes) x --batch_size {batch} x {times}. Change one of them."
        )
    replaced = " in place of its gradient_accumulation_steps" * (
        file.accumulation not in (None, derived)
    )
    log.info(
        "%s: train_batch_size %d gives an accumulation of %d%s.",
        *(file.path, file.global_batch_size, derived, replaced),
    )
    return derived
