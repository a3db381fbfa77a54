"""Changing settings by dotted key, from JSON files and from the command line."""

import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from openfold.allowed import Rule
from openfold.config import assign
from openfold.errors import InputError
from openfold.files import PathLike, read_json
from openfold.settings.checks import check_config
from openfold.settings.keys import flatten, unknown_key
from openfold.settings.legacy import RENAMED, accept_if_meaningless, say_once
from openfold.settings.rules import PRECISIONS, declared_rules
from openfold.settings.storage import stored_settings

_WORDS = {"true": True, "false": False, "null": None, "none": None}


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Set dotted (or nested) keys in place, check the whole config, and return it."""
    rules = declared_rules()
    known = rules.keys() & flatten(config).keys()
    for key, value in flatten(overrides).items():
        if key in RENAMED and key not in known:
            say_once(f"Setting {key} is applied as {RENAMED[key]}.")
            key = RENAMED[key]
        if key in known:
            assign(config, key, _checked(key, value, rules[key]))
        elif not accept_if_meaningless(key, value):
            check_config(config)  # a slip in config.py itself is the likelier cause
            raise unknown_key(key, known)
    check_config(config)
    return config


def _checked(key: str, value: Any, rule: Rule) -> Any:
    kind = rule.kind
    if key == "globals.precision":
        value = PRECISIONS.get(str(value).lower(), value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    elif kind is tuple and type(value) in (str, int):
        value = (value,)
    rule.check(key, value)
    return tuple(value) if isinstance(value, list) else value


def parse_assignment(text: str) -> tuple[str, Any]:
    """Read KEY=VALUE. The value is JSON, or a bare word."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set {text}: expected KEY=VALUE, such as data.train.crop_size=128.")
    if value.lower() in _WORDS:
        return key, _WORDS[value.lower()]
    for parse in (int, float, json.loads):
        try:
            return key, parse(value)
        except ValueError:
            continue
    return key, value


def read_overrides(path: PathLike) -> dict[str, Any]:
    """Read a JSON object of dotted or nested keys, or the config.json of a run."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        for key, value in pairs:
            if table[key] is not value and table[key] != value:
                raise InputError(f"{path}: {key!r} is given twice, with different values.")
        return table

    content = read_json(path, object_pairs_hook=refuse_repeats)
    if not isinstance(content, dict):
        raise InputError(
            f'{path}: expected a JSON object, such as {{"data.train.crop_size": 128}}.'
        )
    return stored_settings(content, str(path)) if "format_version" in content else flatten(content)
