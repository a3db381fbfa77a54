"""Flags and argument types that several commands share."""

import argparse
import datetime
import re
from typing import Any

from ml_collections import ConfigDict

from openfold.config import model_config
from openfold.errors import InputError
from openfold.settings.idle import say_what_cannot_act
from openfold.settings.overrides import apply_overrides, gather_overrides, read_overrides
from openfold.settings.presets import preset_for
from openfold.settings.rules import PRECISIONS

_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "0"], False
)
_BYTE_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return _BOOLEANS[text.lower()]


def iso_date(text: str) -> datetime.date:
    try:
        return datetime.datetime.strptime(text.strip(), "%Y-%m-%d").date()
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date in the form YYYY-MM-DD") from None


def byte_size(text: str) -> int:
    """Read 11GB (powers of 1,000), 11GiB (powers of 1,024) or a count of bytes."""
    match = _BYTE_SIZE.fullmatch(text.strip())
    if match and float(match[1]) < 1e30:
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if size >= (1 if match[2] else 1000):  # a small bare number has lost its unit
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 11GB or 500MiB")


def positive_int(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def precision_name(text: str) -> str:
    if text.lower() not in PRECISIONS:
        raise argparse.ArgumentTypeError(f"{text!r} is not 32, bf16 or 16")
    return PRECISIONS[text.lower()]


def add_config_arguments(parser: argparse.ArgumentParser, default_preset: str | None) -> None:
    parser.set_defaults(default_preset=default_preset)
    group = parser.add_argument_group("settings (see openfold/config.py)")
    group.add_argument(
        "--config_preset",
        default=default_preset,
        metavar="NAME",
        help="a preset such as initial_training, finetuning, model_1_ptm or tiny"
        + (f" (default: {default_preset})" if default_preset else ""),
    )
    group.add_argument(
        "--experiment_config_json", metavar="FILE", help="JSON of dotted keys to override"
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override one setting, such as data.train.crop_size=128; may be repeated",
    )


def add_partial_weights_argument(group: Any) -> None:
    group.add_argument(
        "--partial_weights",
        action="store_true",
        help="let parameters that the weights lack, or have in another shape, start untrained",
    )


def overrides_from(args: argparse.Namespace) -> dict[str, Any]:
    """The JSON file's overrides, then those of --set."""
    return gather_overrides(args.experiment_config_json, args.set)


def config_from(args: argparse.Namespace, train: bool = False) -> ConfigDict:
    overrides, default = overrides_from(args), getattr(args, "default_preset", None)
    named = None if args.config_preset == default else args.config_preset
    config = model_config(preset_for(named, overrides) or default or "initial_training", train)
    try:
        apply_overrides(config, overrides)
    except InputError as error:
        path = args.experiment_config_json
        if path and any(key in str(error) for key in read_overrides(path)):
            raise InputError(f"{path}: {error}") from error
        raise
    say_what_cannot_act(config, overrides)
    return config
