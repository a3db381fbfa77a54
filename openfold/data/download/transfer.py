"""Fetch one file: resumed where it stopped, verified, and only then given its name."""

import base64
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import requests

from openfold.data.download.client import Client, NotFoundError, TransientError, first_that_works
from openfold.errors import InputError
from openfold.files import atomic_write

BYTE_COUNT = r"[0-9]{1,18}"
_CONTENT_RANGE = re.compile(rf"bytes ({BYTE_COUNT})-\d+/({BYTE_COUNT}|\*)")
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """`urls` are mirrors of one file. Size and MD5 come from a listing, where there is one."""

    urls: tuple[str, ...]
    path: Path
    size: int | None = None
    md5: str | None = None

    @property
    def partial(self) -> Path:
        return self.path.with_name(f".{self.path.name}.part")

    @property
    def version_note(self) -> Path:
        """Holds the ETag or date of the partial file, so that two releases are never joined."""
        return self.path.with_name(f".{self.path.name}.version")

    @property
    def is_complete(self) -> bool:
        return self.path.exists() and self.size in (None, self.path.stat().st_size)

    def bytes_received(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0


def fetch(client: Client, file: RemoteFile, report: Callable[[int], object] = int) -> None:
    """Download `file` unless it is there. `report` is told the size of each piece that arrives."""
    if file.is_complete:
        return
    file.path.parent.mkdir(parents=True, exist_ok=True)

    def from_mirror(url: str) -> None:
        client.retrying(url, lambda: _attempt(client, url, file, report), file.bytes_received)

    first_that_works(file.urls, from_mirror)
    os.replace(file.partial, file.path)
    file.version_note.unlink(missing_ok=True)


def remote_size(client: Client, file: RemoteFile) -> int | None:
    """The size that the server announces, if it does. A file that no mirror has is an error."""

    def from_mirror(url: str) -> int | None:
        try:
            response = client.retrying(url, lambda: client.request("HEAD", url))
        except NotFoundError:
            raise
        except InputError:  # Some servers refuse HEAD and still serve the file.
            response = client.retrying(url, lambda: client.request("GET", url))
        with response:
            return _extent(response)[1]

    return first_that_works(file.urls, from_mirror)


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link where the file system has them, since it costs no space and no inode."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        with open(source, "rb") as original, atomic_write(target, "wb") as copy:
            shutil.copyfileobj(original, copy)


def _attempt(client: Client, url: str, file: RemoteFile, report: Callable[[int], object]) -> None:
    headers = {}
    if received := file.bytes_received():
        version = file.version_note.read_text() if file.version_note.exists() else ""
        if file.md5 or version:
            # One byte again, so that the range is valid even if the partial file is whole.
            headers = {"Range": f"bytes={received - 1}-"}
            if not file.md5:
                headers["If-Range"] = version
    with client.request("GET", url, headers=headers) as response:
        start, size = _extent(response)
        if response.status_code == 416 or start > received:
            raise _start_over(file, "the server cannot continue the partial file")
        if file.size is not None and size not in (None, file.size):
            raise InputError(f"{url}: it has {size:,} bytes, and {file.size:,} were listed.")
        with open(file.partial, "ab") as stream:
            stream.truncate(start)
            if not file.md5 and not start:
                file.version_note.write_text(_version(response))
            for chunk in response.raw.stream(_CHUNK_BYTES, decode_content=False):
                if client.stopped.is_set():
                    raise TransientError("interrupted")
                stream.write(chunk)
                report(len(chunk))
    _verify(url, file, size if file.size is None else file.size, file.md5 or _md5(response))


def _verify(url: str, file: RemoteFile, size: int | None, md5: str | None) -> None:
    received = file.bytes_received()
    if size is not None and received < size:
        raise TransientError(f"the transfer stopped at {received:,} of {size:,} bytes")
    if size is not None and received > size:
        raise _start_over(file, f"it is longer than its {size:,} bytes")
    with open(file.partial, "rb") as stream:
        is_page = stream.read(64).lstrip().lower().startswith((b"<!doctype html", b"<html"))
        stream.seek(0)
        if md5 and hashlib.file_digest(stream, _new_md5).hexdigest() != md5:
            raise _start_over(file, "its MD5 checksum is wrong")
    if not md5 and (is_page or not received):
        file.partial.unlink()
        file.version_note.unlink(missing_ok=True)
        raise InputError(
            f"{url}: got {'a web page' if is_page else 'nothing'} instead of the file."
        )


def _new_md5() -> "hashlib._Hash":
    return hashlib.md5(usedforsecurity=False)


def _start_over(file: RemoteFile, reason: str) -> TransientError:
    file.partial.unlink(missing_ok=True)
    return TransientError(reason)


def _extent(response: requests.Response) -> tuple[int, int | None]:
    """Where the body starts in the file, and the whole file's size."""
    if response.status_code == 206:
        match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if match is None:
            raise InputError(f"{response.url}: got part of the file without its position.")
        return int(match[1]), None if match[2] == "*" else int(match[2])
    length = response.headers.get("Content-Length", "")
    return 0, int(length) if re.fullmatch(BYTE_COUNT, length) else None


def _version(response: requests.Response) -> str:
    etag = response.headers.get("ETag", "")
    is_strong = etag.startswith('"')
    return etag if is_strong else response.headers.get("Last-Modified", "")


def _md5(response: requests.Response) -> str | None:
    """Google's storage, which holds DeepMind's files, sends their checksums in a header."""
    match = re.search(r"md5=([A-Za-z0-9+/]{22}==)", response.headers.get("x-goog-hash", ""))
    return base64.b64decode(match[1]).hex() if match else None
