"""Writing to a file that grows with a job, at a cost that does not."""

import os


def replace_end(descriptor: int, start: int, content: bytes) -> None:
    """Put `content` in place of all from `start` on. On a full disk the file stays as it was."""
    old = os.pread(descriptor, os.fstat(descriptor).st_size - start, start)
    try:
        _put(descriptor, start, content)
    except OSError:
        _put(descriptor, start, old)
        raise


def _put(descriptor: int, start: int, content: bytes) -> None:
    written = 0
    while written < len(content):
        written += os.pwrite(descriptor, content[written:], start + written)
    os.ftruncate(descriptor, start + written)
