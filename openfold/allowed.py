"""The words in which `config.py` says what a setting may be."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from openfold.errors import InputError

AUTO = "auto"


@dataclass(frozen=True)
class Rule:
    expected: str
    accepts: Callable[[Any], bool]
    kind: type = object

    def check(self, key: str, value: Any) -> None:
        if not self.accepts(value):
            raise InputError(f"Setting {key} is {value!r}; it must be {self.expected}.")


@dataclass(frozen=True, eq=False)
class Setting:
    default: Any
    rule: Rule
    is_linked: bool = False


def count(default: Any, least: int = 1) -> Setting:
    expected = f"a whole number, {least} or more"
    return Setting(default, Rule(expected, lambda v: type(v) is int and v >= least, int))


def _number(default: Any, expected: str, within: Callable[[float], bool]) -> Setting:
    def accepts(value: Any) -> bool:
        return type(value) in (int, float) and math.isfinite(value) and within(value)

    return Setting(
        float(default) if type(default) is int else default, Rule(expected, accepts, float)
    )


def positive(default: float | None) -> Setting:
    return _number(default, "a number above 0", lambda v: v > 0)


def non_negative(default: float) -> Setting:
    return _number(default, "a number, 0 or more", lambda v: v >= 0)


def share(default: float) -> Setting:
    return _number(default, "a number from 0 to 1", lambda v: 0 <= v <= 1)


def below_one(default: float) -> Setting:
    return _number(default, "a number from 0 up to, but not including, 1", lambda v: 0 <= v < 1)


def choice(default: Any, *, among: tuple[Any, ...]) -> Setting:
    return Setting(
        default, Rule(" or ".join(map(repr, among)), lambda v: v in among, type(among[0]))
    )


def list_of(kind: type, what: str, default: tuple[Any, ...] = ()) -> Setting:
    def accepts(value: Any) -> bool:
        return isinstance(value, list | tuple) and all(type(item) is kind for item in value)

    return Setting(tuple(default), Rule(f"a list of {what}", accepts, tuple))


def _or(setting: Setting, extra: Any, spelt: str) -> Setting:
    rule = setting.rule
    wider = Rule(f"{rule.expected}, or {spelt}", lambda v: v == extra or rule.accepts(v), rule.kind)
    return replace(setting, rule=wider)


def or_null(setting: Setting) -> Setting:
    return _or(setting, None, "null")


def or_auto(setting: Setting) -> Setting:
    return _or(setting, AUTO, repr(AUTO))


def linked(setting: Any) -> Setting:
    """One value under several keys: setting any of the keys sets them all."""
    return replace(as_setting(setting), is_linked=True)


def as_setting(value: Any) -> Setting:
    """A bare default allows any value of its type, and a bare None allows anything."""
    if isinstance(value, Setting):
        return value
    if type(value) is float:
        return _number(value, "a number", lambda v: True)
    if isinstance(value, list | tuple):
        return Setting(tuple(value), Rule("a list", lambda v: isinstance(v, list | tuple), tuple))
    if value is None:
        return Setting(None, Rule("anything", lambda v: True))
    names: dict[type, str] = {bool: "true or false", int: "a whole number", str: "a name"}
    kind = type(value)
    return Setting(value, Rule(names.get(kind, kind.__name__), lambda v: type(v) is kind, kind))
