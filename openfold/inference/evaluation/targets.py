"""A frozen list of targets: an evaluation covers all of them or says which it does not."""

from collections.abc import Iterable, Sequence

from openfold.data.readers.lists import split_name


def is_named(listed: str, target: str) -> bool:
    """Whether a name of the list is the target or its entry. Only chain ids keep their case."""
    entry, chain = split_name(target)
    return split_name(listed) == (entry, chain) or listed.lower() == entry


def is_listed(target: str, names: Sequence[str] | None) -> bool:
    return names is None or any(is_named(name, target) for name in names)


def has_listed_part(entry: str, names: Sequence[str] | None) -> bool:
    """Whether the list has the entry or any chain of it."""
    return is_listed(entry, names) or any(split_name(n)[0] == entry.lower() for n in names or ())


def unmatched(names: Sequence[str] | None, targets: Iterable[str]) -> list[str]:
    found = set(targets)
    return [name for name in names or () if not any(is_named(name, target) for target in found)]
