"""What a write that fails, as on a full disk, means for a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from openfold.errors import InputError

log = logging.getLogger(__name__)


@contextmanager
def needed(target: object) -> Iterator[None]:
    """A failure names the target, which the system's own error does not."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}.") from error


@contextmanager
def dispensable(target: object) -> Iterator[None]:
    """The run goes on after a warning: the disk may have room again before the next checkpoint."""
    try:
        with needed(target):
            yield
    except InputError as error:
        log.warning("%s", error)
