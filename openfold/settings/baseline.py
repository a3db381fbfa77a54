"""What a preset was when a file was saved, which tells a run's own choices from config.py's.

Weights and checkpoints store, beside their settings, the preset's value of each one that differed.
Those of release 73d4514 do not, so `version_1.json` keeps that release's presets. Never edit it.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from openfold import config as config_file
from openfold.config import Settings
from openfold.settings.keys import flatten

PRESET_VALUES = "preset_values"  # the name under which files store them


def _comparable(settings: Mapping[str, Any]) -> Settings:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in settings.items()}


@cache
def version_1() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("version_1.json").read_text(encoding="utf-8"))


def preset_in_version_1(name: str) -> Settings:
    changes = version_1()["presets"].get(name, {})
    return _comparable(version_1()["defaults"] | changes | {"preset": name})


def preset_today(name: str) -> Settings:
    """As config.py defines it now. Empty if config.py has no such preset."""
    return flatten(config_file.preset_config(name)) if name in config_file.PRESETS else {}


def preset_when_saved(
    saved: Mapping[str, Any], preset_values: Mapping[str, Any] | None
) -> Settings:
    """The preset's value, at the time, of each of the flat settings in a file."""
    if preset_values is None:
        preset_values = preset_in_version_1(saved["preset"])
    return _comparable({key: preset_values.get(key, value) for key, value in saved.items()})


def preset_values_to_store(
    config: ConfigDict, baseline: Mapping[str, Any] | None = None
) -> Settings:
    """`baseline` is the preset as it was when the run began; by default, as it is now."""
    baseline = preset_today(config.preset) if baseline is None else baseline
    settings = flatten(config)
    return {k: v for k, v in baseline.items() if k in settings and settings[k] != v}


def edits_since(baseline: Mapping[str, Any]) -> Settings:
    """Today's value of each setting that config.py has changed in a preset since then."""
    today = preset_today(baseline["preset"])
    return {key: today[key] for key, old in baseline.items() if today.get(key, old) != old}


def listed(changes: Mapping[str, tuple[Any, Any]], form: str = "{} -> {}") -> str:
    return "".join(f"\n  {key}: {form.format(*pair)}" for key, pair in changes.items())
