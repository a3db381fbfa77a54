"""`openfold plan`: the peak memory of a run, before it starts and without a GPU."""

import argparse
import json

from openfold.cli.flags.common import positive_int
from openfold.cli.flags.step import add_setup_arguments, devices_from, step_arguments
from openfold.errors import InputError
from openfold.settings.idle import PREDICTION, say_what_cannot_act
from openfold.settings.presets import preset_for

_TRAINING_ONLY = (
    *("batch_size", "accumulate_grad_batches", "global_batch_size"),
    *("freeze", "lora_rank"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setup_arguments(parser)
    group = parser.add_argument_group("the plan")
    group.add_argument(
        "--predict",
        type=positive_int,
        nargs="+",
        metavar="RESIDUES",
        help="plan predictions of these lengths instead of training",
    )
    group.add_argument(
        "--longest",
        type=positive_int,
        metavar="RESIDUES",
        help="the longest training sample, which counts without a crop (default: 384) or under it",
    )
    group.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    from openfold.config import preset_config
    from openfold.memory.report import format_report, plan_memory
    from openfold.training.planning.idle import say_idle_settings
    from openfold.training.planning.setup import resolve_setup
    from openfold.training.ranks.cluster import Placement

    for flag in (*_TRAINING_ONLY, "deepspeed_config_path", "longest") if args.predict else ():
        if getattr(args, flag, None):
            raise InputError(f"--{flag} is for training, so it cannot go with --predict.")
    placement = Placement(devices=devices_from(args) or 1, num_nodes=args.num_nodes or 1)
    step = step_arguments(args)
    config = preset_config(preset_for(args.config_preset, step["settings"]) or "initial_training")
    setup = resolve_setup(config, placement=placement, **step)
    if args.predict:
        say_what_cannot_act(setup.config, step["settings"], PREDICTION)
    else:
        say_idle_settings(setup, step["settings"])
    report = plan_memory(
        setup.config,
        setup.device_type,
        setup.layout,
        setup.memory_budget,
        as_configured=setup.keep_checkpointing,
        longest=getattr(args, "longest", None),
        predict=args.predict or (),
    )
    print(json.dumps(report, indent=2) if args.json else format_report(report))
    return 0
