"""List an S3 bucket over plain HTTPS, page by page."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import urlencode
from xml.etree import ElementTree

from openfold.data.download.client import Client, first_that_works
from openfold.data.download.transfer import BYTE_COUNT
from openfold.errors import InputError

_MAX_PAGES = 20_000  # Of 1,000 files each; the distillation set has about 1,000 pages.


@dataclass(frozen=True, slots=True)
class Listed:
    key: str
    size: int
    md5: str | None

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.key.split("/"))


def is_safe_path(name: str) -> bool:
    """Whether a name chosen by a server stays inside the folder to which it is joined."""
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or re.search(r"[\\\0]", name))


def list_bucket(
    client: Client, bases: tuple[str, ...], prefix: str, allow_empty: bool = True
) -> list[Listed]:
    """Every file whose key starts with `prefix`."""

    def from_mirror(base: str) -> list[Listed]:
        files = _list(client, base, prefix)
        if not files and not allow_empty:
            raise InputError(f"{base} lists no files under {prefix}")
        return files

    return first_that_works(bases, from_mirror)


def _list(client: Client, base: str, prefix: str) -> list[Listed]:
    files: list[Listed] = []
    query = {"list-type": "2", "prefix": prefix}
    tokens: set[str] = set()
    while len(tokens) < _MAX_PAGES:
        url = f"{base}/?{urlencode(query)}"
        page = _parse(url, client.read(url))
        for entry in page.iterfind("{*}Contents"):
            key, size = entry.findtext("{*}Key", ""), entry.findtext("{*}Size", "")
            if not (
                key.startswith(prefix) and is_safe_path(key) and re.fullmatch(BYTE_COUNT, size)
            ):
                raise InputError(f"{url}: the listing has an invalid entry, {key[:200]!r}.")
            if not key.endswith("/"):
                # An ETag is the MD5, except for files that were uploaded in pieces.
                md5 = re.fullmatch(r'"?([0-9a-f]{32})"?', entry.findtext("{*}ETag", ""))
                files.append(Listed(key, int(size), md5[1] if md5 else None))
        if page.findtext("{*}IsTruncated") != "true":
            return files
        token = page.findtext("{*}NextContinuationToken")
        if not token or token in tokens:
            raise InputError(f"{url}: the listing is cut short and names no next page.")
        tokens.add(token)
        query["continuation-token"] = token
    raise InputError(f"{base}: the listing of {prefix} has over {_MAX_PAGES:,} pages.")


def _parse(url: str, body: bytes) -> ElementTree.Element:
    try:
        page = ElementTree.fromstring(body)
        if page.tag.endswith("ListBucketResult"):
            return page
    except (ElementTree.ParseError, LookupError, ValueError):  # The last two: a strange encoding.
        pass
    raise InputError(f"{url}: expected an S3 listing, and got {body[:80]!r}.")
