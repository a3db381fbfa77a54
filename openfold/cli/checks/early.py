"""What any command can refuse in its flags and files of settings before it loads torch."""

import argparse
import math

from openfold.allowed import MOST_WHOLE
from openfold.config import Settings, default_config
from openfold.errors import InputError
from openfold.settings.checks import check_config
from openfold.settings.keys import flatten, unknown_key
from openfold.settings.legacy import is_upstreams
from openfold.settings.limits import check_size
from openfold.settings.overrides import checked_values, naming, parse_assignment, read_overrides
from openfold.settings.rules import declared_rules


def check_arguments(args: argparse.Namespace) -> None:
    """Says nothing unless it refuses, since every rank of a job comes here."""
    flags = vars(args)
    for name, value in flags.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"--{name} is {value}; it must be a finite number.")
        check_size(name, value, f"--{name}")
    if (flags.get("max_epochs") or 1) * (flags.get("train_epoch_len") or 10_000) > MOST_WHOLE:
        raise InputError(f"--max_epochs x --train_epoch_len is beyond the limit of {MOST_WHOLE:,}.")
    typed = flatten(dict(map(parse_assignment, flags.get("set") or ())))
    _check_settings(typed)
    if path := flags.get("experiment_config_json"):
        in_file = {key: value for key, value in read_overrides(path).items() if key not in typed}
        with naming(path):
            _check_settings(in_file)
    if path := flags.get("deepspeed_config_path"):
        from openfold.training.planning.deepspeed_config import read_deepspeed_config

        read_deepspeed_config(path)


def _check_settings(settings: Settings) -> None:
    rules = declared_rules()
    checked_values(settings, rules)
    for key in settings:
        if key not in rules and not is_upstreams(key):
            check_config(default_config())  # a slip in config.py itself is the likelier cause
            raise unknown_key(key, rules)
