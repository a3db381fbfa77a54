"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, flag or setting cannot be used. The message names it and gives the cause."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the choice that is spelt most like `word`."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0.0)[0]
