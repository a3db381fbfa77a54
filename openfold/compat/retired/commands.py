"""From when the commands, and not `plan_run`, worked a run out."""

import argparse

from ml_collections import ConfigDict

from openfold.allowed import AUTO
from openfold.cli.flags.step import devices_from, step_arguments
from openfold.cli.models.train import plan_from
from openfold.config import assign, preset_config
from openfold.data.sources import DataSources
from openfold.notices import show_notices
from openfold.training import trainer
from openfold.training.assembly import Additions
from openfold.training.planning import example
from openfold.training.planning.options import RunOptions, Setup
from openfold.training.planning.plan import Plan
from openfold.training.planning.setup import resolve_setup
from openfold.training.planning.start import CHECKPOINTING, DEFAULT_PRESET, PRECISION, Start
from openfold.training.ranks.cluster import Placement
from openfold.training.storage.run_folder import RunFolder, read_rows


def setup_from(
    args: argparse.Namespace,
    *,
    placement: Placement | None = None,
    base: ConfigDict | None = None,
    default_precision: str | None = None,
) -> Setup:
    """`base` is the config that the user's settings go on top of, in place of the preset."""
    config = preset_config(args.config_preset or DEFAULT_PRESET) if base is None else base
    for key, meant_auto in ((PRECISION, "32"), (CHECKPOINTING, 1)):
        if base is not None and base[key] == meant_auto:
            assign(config, key, AUTO)
    ranks = placement or Placement(devices=devices_from(args) or 1, num_nodes=args.num_nodes or 1)
    return resolve_setup(
        config, placement=ranks, default_precision=default_precision, **step_arguments(args)
    )


def run_rank(args: argparse.Namespace, placement: Placement) -> int:
    show_notices()
    status = trainer.run_rank(plan_from(args, placement), Additions())
    if args.example and placement.rank == 0 and status == 0:
        folder = RunFolder(args.output_dir)
        print(example.closing_words(folder.root, read_rows(folder.metrics)))
    return status


def train(
    setup: Setup, options: RunOptions, sources: DataSources, start: Start, placement: Placement
) -> int:
    """One rank's run. Returns 0, or 128 plus the signal that stopped it."""
    return trainer.run_rank(Plan(setup, options, sources, start, placement), Additions())
