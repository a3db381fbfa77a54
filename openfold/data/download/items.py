"""What a download is made of: the request, and the items that each part turns it into."""

import datetime
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from openfold.data.download import layout
from openfold.data.download.client import Client
from openfold.data.download.mirrors import Mirrors
from openfold.data.download.transfer import RemoteFile, fetch
from openfold.data.readers.lists import read_groups

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Unpacking:
    """`expansion` is the unpacked size over the packed size, as last published."""

    action: Callable[[Sequence[Path], Path], None]
    target: Path
    expansion: float = 1.0


@dataclass(frozen=True, slots=True)
class Item:
    """Files to fetch. An optional item may be absent from the server.

    `local_copy` is the same file, already fetched under another name. A part is whole without
    its extras.
    """

    files: tuple[RemoteFile, ...]
    unpacking: Unpacking | None = None
    optional: bool = False
    local_copy: Path | None = None
    is_extra: bool = False

    @property
    def is_done(self) -> bool:
        if self.unpacking is None:
            return all(file.is_complete for file in self.files)
        marker = layout.unpacked_marker(self.files[0].path)
        return marker.exists() and self.unpacking.target.exists()


@dataclass
class Request:
    """`chains` limits the training set. Planning puts its own small downloads in `plan_dir`."""

    root: Path
    plan_dir: Path
    mirrors: Mirrors
    client: Client
    workers: int
    chains: Sequence[str] | None
    cameo_period: str
    cameo_end_date: datetime.date
    cameo_max_length: int | None
    cameo_targets: Sequence[str] | None = None

    def file(self, source: str, remote_path: str, local_path: str) -> RemoteFile:
        return RemoteFile(self.mirrors.urls(source, remote_path), self.root / local_path)

    def fetch_now(self, urls: tuple[str, ...], local_path: str) -> Path:
        """Get a file on which the plan depends."""
        if (self.root / local_path).exists():
            return self.root / local_path
        fetch(self.client, RemoteFile(urls, self.plan_dir / local_path))
        return self.plan_dir / local_path

    def in_parallel(self, function: Callable[[T], R], values: Iterable[T]) -> list[R]:
        with ThreadPool(self.workers) as pool:
            return list(pool.imap(function, values))

    @cached_property
    def twins(self) -> dict[str, list[str]]:
        """For each chain of OpenProteinSet, all the chains with its sequence."""
        urls = self.mirrors.urls("openproteinset", layout.DUPLICATES)
        groups = read_groups(self.fetch_now(urls, layout.DUPLICATES))
        return {name: group for group in groups for name in group}
