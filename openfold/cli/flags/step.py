"""The flags that decide what a training step is. `train` and `plan` share them."""

import argparse
from pathlib import Path
from typing import Any

from openfold.cli.flags.common import (
    add_config_arguments,
    boolean,
    byte_size,
    overrides_from,
    positive_int,
    precision_name,
)
from openfold.settings.overrides import say_if_replaced
from openfold.training.planning.deepspeed_config import BATCH_SIZE

# Flags that are short for a setting. A command may have only some of them.
_SETTING_FLAGS = {
    "precision": "globals.precision",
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
        "--global_batch_size",
        type=positive_int,
        metavar="N",
        help="samples in one optimizer step on any number of ranks; the passes follow from it",
    )
    add(
        "--precision",
        type=precision_name,
        metavar="{32,bf16,16}",
        help="default: the DeepSpeed config's, else config.py's, else the hardware's best",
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
    add(
        "--sample_shards",
        type=positive_int,
        metavar="K",
        help="ranks that hold one sample together, for larger crops or more GPUs (default: 1)",
    )
    add("--deepspeed_config_path", type=Path, metavar="FILE", help="train with DeepSpeed ZeRO")


def devices_from(args: argparse.Namespace) -> int | None:
    """The number of ranks on a node that the user asked for, if any."""
    if args.devices == -1:
        import torch

        return 1 if args.accelerator == "cpu" else max(torch.cuda.device_count(), 1)
    return args.devices or None


def step_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """These flags as the arguments that `plan_run` and `resolve_setup` share."""
    settings, origins = overrides_from(args), {}
    for flag, key in _SETTING_FLAGS.items():
        value = getattr(args, flag, None)
        if value is not None:
            origins[key] = f"--{flag} {value}"
            value = None if flag == "gradient_clip_val" and value == 0 else value
            say_if_replaced(key, value, origins[key], args.set)
            settings[key] = value
    return {
        "settings": settings,
        "origins": origins,
        "accelerator": "cpu" if args.devices == 0 else args.accelerator,  # --gpus 0
        "accumulate_grad_batches": args.accumulate_grad_batches,
        "global_batch_size": getattr(args, "global_batch_size", None),
        "deepspeed_config_path": args.deepspeed_config_path,
        "memory_budget": args.memory_budget,
        "sample_shards": getattr(args, "sample_shards", None) or 1,
    }
