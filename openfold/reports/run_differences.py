"""The settings in which runs differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from openfold.config import default_config
from openfold.reports.run_record import dotted
from openfold.reports.text import one_line

NOT_RECORDED = "–"
# Last words of keys that name a run or place its by-products, and say nothing of how it trains.
_NOISE = frozenset(
    {"format_version", "output_dir", "cache_dir", "experiment_name"}
    | {"wandb", "wandb_id", "wandb_project", "wandb_entity", "tensorboard"}
)
_LONGEST_VALUE = 300


def differing_settings(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """For each key that differs, every run's value as text. A run may have no settings at all."""
    defaults = dict(dotted(json.loads(json.dumps(default_config().to_dict()))))
    # A run from before a setting existed behaved as its default does.
    filled = [defaults | dict(settings) if settings else {} for settings in runs]
    differing = {}
    for key in sorted({key for settings in runs for key in settings}, key=_order):
        values = [settings.get(key) for settings in filled if settings]
        recorded = [settings[key] for settings in filled if key in settings]
        is_new = len(recorded) < len(values) and not key.startswith("origin.")
        is_new_and_on = is_new and any(recorded)
        differs = is_new_and_on or any(value != recorded[0] for value in recorded[1:])
        if differs and key.rpartition(".")[2] not in _NOISE:
            differing[key] = [_text(s[key]) if key in s else NOT_RECORDED for s in filled]
    return differing


def _order(key: str) -> tuple[int, str]:
    """What people vary on purpose comes before the many keys that follow from a preset."""
    first, section = ("preset", "optimizer", "finetune", "origin", "run"), key.partition(".")[0]
    return first.index(section) if section in first else len(first), key


def _text(value: Any) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    line = one_line(text)
    half = _LONGEST_VALUE // 2
    return line if len(line) <= _LONGEST_VALUE else f"{line[:half]}...{line[-half:]}"
