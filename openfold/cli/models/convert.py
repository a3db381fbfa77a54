"""`openfold convert`: rewrite weights in another layout."""

import argparse
import logging
from pathlib import Path

from openfold.cli.flags.common import (
    add_config_arguments,
    add_partial_weights_argument,
    overrides_from,
)
from openfold.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = parser.add_argument_group("files")
    files.add_argument(
        "source",
        type=Path,
        help="a .safetensors, .npz, .pt or .ckpt file, a run's folder or a DeepSpeed folder",
    )
    files.add_argument(
        "destination",
        type=Path,
        help="ends in .safetensors (keeps the settings), .pt (OpenFold) or .npz (DeepMind)",
    )
    files.add_argument("--overwrite", action="store_true", help="replace an existing destination")
    files.add_argument(
        "--no_ema",
        action="store_true",
        help="take a checkpoint's weights as last trained, not their moving average",
    )
    files.add_argument(
        "--trust_pickle",
        action="store_true",
        help="unpickle the source in full, which runs any code in it",
    )
    add_partial_weights_argument(files)
    add_config_arguments(parser, default_preset=None)


def run(args: argparse.Namespace) -> int:
    from openfold.weights.loading import model_from, read_weights
    from openfold.weights.saving import check_suffix, save_weights

    check_suffix(args.destination)
    if args.destination.exists() and not args.overwrite:
        raise InputError(f"{args.destination} exists; pass --overwrite to replace it")
    weights = read_weights(args.source, args.trust_pickle, ema=not args.no_ema)
    model = model_from(
        weights,
        overrides_from(args),
        args.config_preset,
        partial=getattr(args, "partial_weights", False),
    )
    save_weights(model.state_dict(), model.config, args.destination)
    count = sum(parameter.numel() for parameter in model.parameters())
    logger.info("Wrote %s: %s, %s parameters", args.destination, model.config.preset, f"{count:,}")
    return 0
