"""The command line of `scripts/replay_batch.py` and `openfold replay`."""

import argparse
from pathlib import Path

from openfold.cli.flags.common import precision_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, help="RUN/nonfinite/step_N, one batch in it, or RUN for the latest"
    )
    parser.add_argument(
        "--precision", type=precision_name, metavar="{32,bf16,16}", help="default: the run's"
    )
    parser.add_argument("--accelerator", choices=("auto", "cpu", "gpu", "cuda"), default="auto")


def run(args: argparse.Namespace) -> int:
    from openfold.training.ranks.cluster import Placement
    from openfold.training.ranks.hardware import claim_device, device_type
    from openfold.training.storage.replay import replay

    device = claim_device(device_type(args.accelerator), Placement())
    for batch in replay(args.path, device, args.precision):
        print(f"{', '.join(batch.chains)}: {batch.finding or 'everything is finite'}.")
    return 0
