"""`openfold plan`: a run's peak memory and its traffic, before it starts and without a GPU."""

import argparse
import json

from openfold.benchmarks.hardware import CARDS, LINKS
from openfold.cli.flags.common import positive_int
from openfold.cli.flags.step import add_setup_arguments, devices_from, step_arguments
from openfold.errors import InputError
from openfold.settings.idle import PREDICTION, say_what_cannot_act
from openfold.settings.presets import preset_for

_LINK = "ib400"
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
        nargs="*",
        metavar="RESIDUES",
        help="plan predictions of these lengths instead of training; alone, find the longest",
    )
    group.add_argument(
        "--longest",
        type=positive_int,
        metavar="RESIDUES",
        help="the longest training sample, which counts without a crop (default: 384) or under it",
    )
    group.add_argument(
        "--card", choices=CARDS, help="plan for this GPU, and estimate a step on 8 to 1,024 of them"
    )
    group.add_argument("--link", choices=LINKS, help=f"between their nodes (default: {_LINK})")
    group.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    from openfold.config import preset_config
    from openfold.memory.capacity import usable_gpu_memory
    from openfold.memory.report import format_report, plan_memory
    from openfold.training.planning.idle import say_idle_settings
    from openfold.training.planning.setup import resolve_setup
    from openfold.training.ranks.cluster import Placement

    card, link, longest = (getattr(args, name, None) for name in ("card", "link", "longest"))
    predicts = args.predict is not None
    for flag in (*_TRAINING_ONLY, "deepspeed_config_path", "longest", "link") if predicts else ():
        if getattr(args, flag, None):
            raise InputError(f"--{flag} is for training, so it cannot go with --predict.")
    step = step_arguments(args)
    if link and not card:
        raise InputError("--link needs --card, the GPU that it joins.")
    if card and step["accelerator"] == "cpu":
        raise InputError(f"--card {card} plans for a GPU, so it cannot go with a CPU.")
    if card:
        step["accelerator"] = "gpu"
        step["memory_budget"] = step["memory_budget"] or usable_gpu_memory(int(CARDS[card].memory))
    devices = devices_from(args) or step["sample_shards"]
    placement = Placement(devices=devices, num_nodes=args.num_nodes or 1)
    config = preset_config(preset_for(args.config_preset, step["settings"]) or "initial_training")
    setup = resolve_setup(config, placement=placement, **step)
    if predicts:
        say_what_cannot_act(setup.config, step["settings"], PREDICTION)
    else:
        say_idle_settings(setup, step["settings"])
    report = plan_memory(
        setup.config,
        setup.device_type,
        setup.layout,
        setup.memory_budget,
        as_configured=setup.keep_checkpointing,
        longest=longest,
        predict=args.predict or (),
        longest_prediction=predicts,
    )
    lines: list[str] = []
    if not predicts and (card or setup.world_size > 1):
        from openfold.benchmarks import projection

        if setup.world_size > 1:
            report["traffic"] = projection.traffic_report(setup, report["budget_bytes"], longest)
            lines += projection.traffic_lines(report["traffic"])
        if card:
            where = card, link or _LINK, step["global_batch_size"], longest
            report["projection"] = projection.projection_report(setup, *where)
            lines += projection.projection_lines(report["projection"])
    print(json.dumps(report, indent=2) if args.json else format_report(report, lines))
    return 0
