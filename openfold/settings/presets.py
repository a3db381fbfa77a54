"""The key `preset` among a user's settings."""

from collections.abc import Mapping
from typing import Any

from openfold.allowed import shown
from openfold.errors import InputError
from openfold.settings.baseline import version_1
from openfold.settings.keys import flatten
from openfold.settings.legacy import say_once


def is_whole_config(settings: Mapping[str, Any]) -> bool:
    """Whether flat settings leave nothing to a preset, as those that a run has saved."""
    return settings.keys() >= version_1()["defaults"].keys()


def preset_for(named: str | None, settings: Mapping[str, Any] | None) -> str | None:
    """The preset to start from, which the flag (`named`) or the settings may give."""
    flat = flatten(settings or {})
    given = flat.get("preset", named)
    if given == named or not isinstance(given, str):
        return named
    if is_whole_config(flat):
        if named is not None:
            say_once(f"--config_preset {named} has no effect: the settings are a whole config.")
        return named
    if named is not None:
        raise InputError(
            f"--config_preset {named} conflicts with the setting preset={shown(given)}. "
            "Remove one of the two."
        )
    return given
