"""The links of an archive. They are followed by name, before any of them is on the disk."""

import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from openfold.data.download.transfer import link_or_copy
from openfold.errors import InputError

MAX_PATH_BYTES = 4096
_MAX_HOPS = 40  # As in Linux.


class Links:
    def __init__(self, archive: Path) -> None:
        self._archive = archive
        self._paths: dict[PurePosixPath, PurePosixPath] = {}
        self._hard: set[PurePosixPath] = set()

    def add(self, name: PurePosixPath, target: str, is_hard: bool = False) -> None:
        if target.startswith("/") or "\0" in target or len(target) > MAX_PATH_BYTES:
            raise self._refusal(name, "leads out of it")
        # A hard link names its target from the archive's root, a symbolic one from its own folder.
        self._paths[name] = PurePosixPath(target) if is_hard else name.parent / target
        if is_hard:
            self._hard.add(name)

    def targets(self) -> dict[PurePosixPath, PurePosixPath]:
        """Where each link ends, as a path from the archive's root that passes no other link."""
        return {name: self._follow(name) for name in self._paths}

    def create(self, folder: Path, files: Collection[PurePosixPath]) -> None:
        """Make the links in `folder`, which holds the archive's `files`."""
        targets = self.targets()
        for name, target in targets.items():
            if name in files or not self._paths.keys().isdisjoint(name.parents):
                raise self._refusal(name, "takes the place of a file, or lies under another link")
            if name in self._hard and target not in files:
                raise self._refusal(name, "leads to none of its files")
        for name, target in targets.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if name not in self._hard:
                try:
                    path.symlink_to(
                        os.path.relpath(folder.resolve() / target, path.parent.resolve())
                    )
                    continue
                except OSError:  # Some file systems have no symbolic links.
                    if target not in files:
                        raise
            link_or_copy(folder / target, path)

    def _follow(self, name: PurePosixPath) -> PurePosixPath:
        here, ahead, hops = PurePosixPath(), list(reversed(name.parts)), 0
        while ahead:
            part = ahead.pop()
            if part == ".." and not here.parts:
                raise self._refusal(name, "leads out of it")
            here = here.parent if part == ".." else here / part
            if here in self._paths:
                ahead += reversed(self._paths[here].parts)
                here, hops = PurePosixPath(), hops + 1
                if hops > _MAX_HOPS:
                    raise self._refusal(name, "leads round in a circle")
        return here

    def _refusal(self, name: PurePosixPath, cause: str) -> InputError:
        return InputError(f"{self._archive} is not safe to unpack: the link {str(name)!r} {cause}.")
