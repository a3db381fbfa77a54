"""`openfold plan`: the peak memory of a run, before it starts and without a GPU."""

import argparse
import json

from openfold.cli.options import positive_int
from openfold.cli.train_setup import add_setup_arguments, setup_from
from openfold.errors import InputError

ABSENT_GPU_BYTES = 80 * 10**9
_TRAINING_ONLY = ("batch_size", "accumulate_grad_batches", "freeze", "lora_rank")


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
    group.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    import torch

    from openfold.memory.capacity import device_budget, usable_gpu_memory
    from openfold.memory.plan import Planner
    from openfold.memory.report import format_report, prediction_report, training_report

    for flag in (*_TRAINING_ONLY, "deepspeed_config_path") if args.predict else ():
        if getattr(args, flag):
            raise InputError(f"--{flag} is for training, so it cannot go with --predict.")
    setup = setup_from(args)
    budget = setup.memory_budget
    if budget is None and setup.device_type == "cuda" and not torch.cuda.is_available():
        budget = usable_gpu_memory(ABSENT_GPU_BYTES)
    budget = budget or device_budget(torch.device(setup.device_type), setup.layout.local_ranks)
    if args.predict:
        planner = Planner(setup.config, setup.device_type, mode="predict")
        report = prediction_report(planner, budget, args.predict)
    else:
        planner = Planner(setup.config, setup.device_type, setup.layout)
        report = training_report(planner, budget, setup.keep_checkpointing)
    print(json.dumps(report, indent=2) if args.json else format_report(report))
    return 0
