"""Changing settings by dotted key, from JSON files and from the command line."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ml_collections import ConfigDict

from openfold.allowed import Rule, shown
from openfold.config import Settings, assign
from openfold.errors import InputError
from openfold.files import PathLike, read_json
from openfold.settings import limits
from openfold.settings.checks import check_config
from openfold.settings.keys import flatten, leaves, unknown_key
from openfold.settings.legacy import RENAMED, accept_if_meaningless, say_once
from openfold.settings.presets import is_whole_config
from openfold.settings.repeats import latest_values, unique_values
from openfold.settings.rules import PRECISIONS, declared_rules, linked_keys
from openfold.settings.storage import RUN_SECTION, stored_settings

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_EVAL_CROP, _EVAL_CROP_SIZE = "data.eval.crop", "data.eval.crop_size"


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file or flag in front of what is refused meanwhile."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Set dotted (or nested) keys in place, check the whole config, and return it."""
    rules, flat = declared_rules(), latest_values(unique_values(leaves(overrides)).items())
    known = rules.keys() & flatten(config).keys()
    values = checked_values(flat, rules)
    if values.get("preset", config.preset) != config.preset and not is_whole_config(flat):
        raise InputError(
            f"Setting preset is {shown(flat['preset'])}, but these settings go on top of "
            f"{config.preset!r}. Choose the preset with --config_preset or model_config()."
        )
    for key in flat:
        name = key if key in known else RENAMED.get(key, key)
        if name != key:
            say_once(f"Setting {key} is applied as {name}.")
        if name in known:
            assign(config, name, values[name])
        elif not accept_if_meaningless(key, flat[key]):
            check_config(config)  # a slip in config.py itself is the likelier cause
            raise unknown_key(key, known)
    if _EVAL_CROP_SIZE in flat and _EVAL_CROP not in flat:  # upstream crops by the size alone
        assign(config, _EVAL_CROP, flat[_EVAL_CROP_SIZE] is not None)
    check_config(config)
    return config


def checked_values(flat: Mapping[str, Any], rules: Mapping[str, Rule]) -> Settings:
    """The declared ones of these settings, under our names, each checked on its own."""
    named = ((key if key in rules else RENAMED.get(key, key), x) for key, x in flat.items())
    return {key: _checked(key, value, rules[key]) for key, value in named if key in rules}


def _checked(key: str, value: Any, rule: Rule) -> Any:
    kind = rule.kind
    if key == "globals.precision" and (type(value) is str or value in (16, 32)):
        value = PRECISIONS.get(str(value).lower(), value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    elif kind is tuple and type(value) in (str, int):
        value = (value,)
    rule.check(key, value)
    limits.check_size(key, value, f"Setting {key}")
    return tuple(value) if isinstance(value, list) else value


def parse_assignment(text: str) -> tuple[str, Any]:
    """Read KEY=VALUE. The value is JSON, or a bare word."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(
            f"--set {text[:120]}: expected KEY=VALUE, such as data.train.crop_size=128."
        )
    with naming(f"--set {key[:120]}"):
        return key, _parse_value(value)


def _parse_value(text: str) -> Any:
    if len(text) > limits.MAX_ASSIGNMENT_LENGTH:
        raise InputError(f"over the limit of {limits.MAX_ASSIGNMENT_LENGTH:,} characters.")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(digits := text.lstrip("+-")) > limits.MAX_DIGITS and digits.isdecimal():
        raise InputError(f"the number is over the limit of {limits.MAX_DIGITS:,} digits.")
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    try:
        value = json.loads(text, object_pairs_hook=unique_values)
    except json.JSONDecodeError:
        return text
    except InputError:
        raise
    except RecursionError:
        raise InputError(limits.TOO_DEEP) from None
    except ValueError:
        raise InputError(f"a number is over the limit of {limits.MAX_DIGITS:,} digits.") from None
    limits.check_depth(value)
    return value


def read_overrides(path: PathLike) -> dict[str, Any]:
    """Read a JSON object of dotted or nested keys, or the config.json of a run."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> Settings:
        with naming(path):  # a key that is repeated with the same value has always been let through
            return unique_values(pairs)

    content = read_json(path, limits.MAX_FILE_BYTES, object_pairs_hook=without_conflicts)
    if not isinstance(content, dict):
        raise InputError(
            f'{path}: expected a JSON object, such as {{"data.train.crop_size": 128}}.'
        )
    with naming(path):
        limits.check_depth(content)
        if "format_version" in content:
            stored_settings(content, "the file")
            content = {k: v for k, v in content.items() if k not in ("format_version", RUN_SECTION)}
        return unique_values(leaves(content), linked_keys())


def gather_overrides(path: PathLike | None, assignments: Sequence[str]) -> Settings:
    """The settings of a JSON file, if there is one, with those of `--set` over them."""
    in_file = read_overrides(path) if path else {}
    typed = [pair for text in assignments for pair in leaves(dict([parse_assignment(text)]))]
    if _EVAL_CROP_SIZE in dict(typed) and _EVAL_CROP in in_file:
        in_file[_EVAL_CROP] = dict(typed)[_EVAL_CROP_SIZE] is not None
    settings = latest_values(typed, base=in_file)
    if is_whole_config(in_file) and settings["preset"] != in_file["preset"]:
        raise InputError(f"--set preset cannot act: {path} is a whole config. Remove one of them.")
    return settings


def say_if_replaced(key: str, value: Any, flag: str, assignments: Sequence[str]) -> None:
    """For a flag that gives a setting, which `--set` may have given too."""
    typed = flatten(dict(map(parse_assignment, assignments)))
    if key in typed:
        rule = declared_rules()[key]
        if _checked(key, typed[key], rule) != _checked(key, value, rule):
            say_once(f"--set {key} has no effect: {flag} takes its place.")
