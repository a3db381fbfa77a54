"""Read a tar file from start to end, in bounded memory."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from openfold.files import open_binary

TAR_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
MAX_MEMBERS = 10_000  # A database or a set of weights is a handful of large files.
_MAX_HEADER_BYTES = 1 << 20


class _Rationed:
    """A stream that gives `left` more bytes, since tarfile reads a header of any size whole."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.left = stream, _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0:
            raise tarfile.ReadError(f"a header of over {_MAX_HEADER_BYTES:,} bytes")
        if content := self.stream.read(size):
            return content
        raise EOFError("it is cut short")


def tar_members(archive: Path) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each member, with its content if it is a file. A damaged archive raises `TAR_DAMAGE`."""
    with open_binary(archive) as stream:
        rationed = _Rationed(stream)
        try:
            with tarfile.open(fileobj=cast(IO[bytes], rationed), mode="r|") as members:
                for count, member in enumerate(members):
                    if count == MAX_MEMBERS:
                        raise tarfile.ReadError(f"over {MAX_MEMBERS:,} members")
                    if member.size < 0:
                        raise tarfile.ReadError("a member of negative size")
                    rationed.left = member.size + _MAX_HEADER_BYTES
                    yield member, members.extractfile(member) if member.isfile() else None
        except (ValueError, IndexError, RecursionError) as error:  # tarfile lets these through.
            raise tarfile.ReadError(f"an invalid header: {error}") from error
        while stream.read(_MAX_HEADER_BYTES):  # gzip checks its CRC at the very end.
            pass
