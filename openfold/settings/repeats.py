"""A setting that is given twice: dotted and nested, or under two of its names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from openfold.allowed import shown
from openfold.config import Settings
from openfold.errors import InputError
from openfold.settings.legacy import RENAMED, say_once
from openfold.settings.limits import MAX_KEYS
from openfold.settings.rules import linked_keys

Pairs = Iterable[tuple[str, Any]]
Links = Mapping[str, list[str]]


def unique_values(pairs: Pairs, links: Links | None = None) -> Settings:
    """For a file, whose order means nothing: two values of one setting are refused."""
    pairs = list(pairs)
    if len(pairs) > MAX_KEYS:
        raise InputError(f"{len(pairs):,} settings are over the limit of {MAX_KEYS:,}.")
    for repeat in _repeats(pairs, links or {}):
        raise InputError(f"{repeat}. Give it one value.")
    return dict(pairs)


def latest_values(pairs: Pairs, base: Settings | None = None) -> Settings:
    """The last of a setting's values counts, and a line says so. All go over those of `base`."""
    pairs, links = list(pairs), linked_keys()
    for repeat in _repeats(pairs, links):
        say_once(f"{repeat}. The later one is taken.")
    # Every name of a setting gets that value, so that their order no longer matters.
    last = {_main_key(key, links): value for key, value in pairs}
    merged = (base or {}) | dict(pairs)
    return {key: last.get(_main_key(key, links), value) for key, value in merged.items()}


def _main_key(key: str, links: Links) -> str:
    key = RENAMED.get(key, key)
    return links[key][0] if key in links else key


def _repeats(pairs: Pairs, links: Links) -> Iterator[str]:
    seen: dict[str, tuple[str, Any]] = {}
    for key, value in pairs:
        first, before = seen.get(main := _main_key(key, links), (key, value))
        seen[main] = key, value
        if before is not value and before != value:
            who = shown(key) if first == key else f"One setting, as {first} and as {key},"
            yield f"{who} is given twice, with different values: {shown(before)} and {shown(value)}"
