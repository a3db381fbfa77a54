"""The words in which `config.py` says what a setting may be."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from openfold.errors import InputError

AUTO = "auto"
MOST_WHOLE = 2**63 - 1
_MOST_REAL = 3.4e38  # what fp32 holds


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if abs(x) < 10**40 else "a number of over 40 digits"


def shown(value: Any) -> str:
    """A user's value for a message, cut short if it is long or deep."""
    brief = _Brief()
    brief.maxstring, brief.maxlevel = 120, 2
    return brief.repr(value)


@dataclass(frozen=True)
class Rule:
    expected: str
    accepts: Callable[[Any], bool]
    kind: type = object

    def check(self, key: str, value: Any) -> None:
        if self.kind is float and type(value) in (int, float) and abs(value) > _MOST_REAL:
            raise InputError(
                f"Setting {key} is {shown(value)}; it must be a number within ±{_MOST_REAL:g}."
            )
        if not self.accepts(value):
            raise InputError(f"Setting {key} is {shown(value)}; it must be {self.expected}.")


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
        return type(value) in (int, float) and abs(value) <= _MOST_REAL and within(value)

    return Setting(
        float(default) if type(default) is int else default, Rule(expected, accepts, float)
    )


def positive(default: float | None) -> Setting:
    return _number(default, "a number above 0", lambda v: v > 0)


def non_negative(default: float) -> Setting:
    return _number(default, "a number, 0 or more", lambda v: v >= 0)


def non_positive(default: float) -> Setting:
    return _number(default, "a number, 0 or less", lambda v: v <= 0)


def share(default: float) -> Setting:
    return _number(default, "a number from 0 to 1", lambda v: 0 <= v <= 1)


def percent(default: float) -> Setting:
    return _number(default, "a number from 0 to 100", lambda v: 0 <= v <= 100)


def below_one(default: float) -> Setting:
    return _number(default, "a number from 0 up to, but not including, 1", lambda v: 0 <= v < 1)


def choice(default: Any, *, among: tuple[Any, ...]) -> Setting:
    def accepts(value: Any) -> bool:  # 1 equals True, but is not what the code looks for
        return any(value == x and isinstance(value, bool) == isinstance(x, bool) for x in among)

    return Setting(default, Rule(" or ".join(map(repr, among)), accepts, type(among[0])))


def list_of(kind: type, what: str, default: tuple[Any, ...] = ()) -> Setting:
    def accepts(value: Any) -> bool:
        return isinstance(value, list | tuple) and all(type(item) is kind for item in value)

    return Setting(tuple(default), Rule(f"a list of {what}", accepts, tuple))


def split_factor(item: str) -> tuple[str, float]:
    pattern, _, factor = item.rpartition("=")
    return pattern.strip(), float(factor)


def factors_by_pattern() -> Setting:
    """A list, not a mapping, since patterns have dots in them and their order counts."""

    def is_factor(item: str) -> bool:
        try:
            pattern, factor = split_factor(item)
        except ValueError:
            return False
        return bool(pattern) and 0 <= factor < math.inf

    texts = list_of(str, "'PATTERN=FACTOR', with factors of 0 or more").rule
    rule = Rule(texts.expected, lambda v: texts.accepts(v) and all(map(is_factor, v)), tuple)
    return Setting((), rule)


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
