"""The versioned JSON form of a config, as stored in run folders, checkpoints and weights."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from openfold.allowed import shown
from openfold.config import assign, default_config
from openfold.errors import InputError
from openfold.settings.checks import check_config
from openfold.settings.keys import flatten, unknown_key
from openfold.settings.legacy import accept_if_meaningless, say_once
from openfold.settings.rules import declared_rules

FORMAT_VERSION = 1
# Files may hold any value of these, and a slip in one is no reason to refuse the weights.
_ONCE_UNBOUNDED = (".clamp_distance", ".min_distillation_plddt")
# A run's config.json keeps its command line under this key, beside the settings.
RUN_SECTION = "run"


def config_to_dict(config: ConfigDict) -> dict[str, Any]:
    """Return nested plain data that JSON and `torch.load(weights_only=True)` both take."""

    def plain(value: Any) -> Any:
        if isinstance(value, ConfigDict):
            return {name: plain(item) for name, item in value.items()}
        return list(value) if isinstance(value, tuple) else value

    return {"format_version": FORMAT_VERSION, **plain(config)}


def stored_settings(stored: Mapping[str, Any], source: str = "The stored config") -> dict[str, Any]:
    version = stored.get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {shown(version)}; this release reads {FORMAT_VERSION}. "
            "Update OpenFold to open it."
        )
    return flatten({k: v for k, v in stored.items() if k not in ("format_version", RUN_SECTION)})


def config_from_dict(stored: Mapping[str, Any]) -> ConfigDict:
    """Rebuild a config. Settings added since it was stored take their defaults."""
    config = default_config()
    known = declared_rules()
    for key, value in stored_settings(stored).items():
        if key in known and key.endswith(_ONCE_UNBOUNDED) and not known[key].accepts(value):
            say_once(f"The stored {key}, {shown(value)}, is out of range; {config[key]} is used.")
        elif key in known:
            known[key].check(key, value)
            assign(config, key, tuple(value) if isinstance(value, list) else value)
        elif not accept_if_meaningless(key, value):
            raise unknown_key(key, known)
    check_config(config)
    return config


def config_differences(old: ConfigDict, new: ConfigDict) -> dict[str, tuple[Any, Any]]:
    """Map each key whose value changed to its old and new values."""
    before, after = flatten(old), flatten(new)
    return {
        key: (before.get(key), after.get(key))
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    }
