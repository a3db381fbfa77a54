"""The numbered checkpoints of `--keep_best_checkpoints` and `--keep_last_checkpoints`."""

import logging
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from openfold.errors import InputError
from openfold.files import atomic_write
from openfold.training.storage.checkpoints import read_checkpoint
from openfold.training.storage.origin import ORIGIN, RUN_ID
from openfold.training.storage.writing import dispensable

log = logging.getLogger(__name__)

KEPT_AS = "kept_as"


class KeptCheckpoints:
    """The files `KIND-STEP.ckpt` of one run.

    Each holds the name that it was written under and its run's id. A user's copy or another run's
    file does not, so it is neither deleted nor replaced.
    """

    def __init__(self, folder: Path, kind: str, run_id: str | None) -> None:
        self._folder, self._kind, self._run_id = folder, kind, run_id
        self._steps: dict[tuple[Path, int, int], int | None] = {}  # opening one takes a second

    def path(self, step: int) -> Path:
        return self._folder / f"{self._kind}-{step}.ckpt"

    def steps(self) -> list[int]:
        found = map(self._own_step, self._folder.glob(f"{self._kind}-*.ckpt"))
        return sorted(step for step in found if step is not None)

    def may_write(self, step: int) -> bool:
        path = self.path(step)
        if os.path.lexists(path) and self._own_step(path) is None:
            log.warning("%s is not this run's, so it stays and step %d is not kept.", path, step)
            return False
        return True

    def remove(self, steps: Collection[int]) -> None:
        for step in set(self.steps()).intersection(steps):
            with dispensable(self.path(step)):
                self.path(step).unlink()

    def _own_step(self, path: Path) -> int | None:
        try:
            status = path.stat()
            version = path, status.st_ino, status.st_mtime_ns
            if version not in self._steps:
                checkpoint = read_checkpoint(path, verify=False)
                is_own = checkpoint.state.get(KEPT_AS) == path.name
                is_own &= checkpoint.state.get(ORIGIN, {}).get(RUN_ID) == self._run_id
                self._steps[version] = checkpoint.step if is_own else None
            return self._steps[version]
        except (OSError, InputError):
            return None


def give_second_name(source: Path, target: Path) -> None:
    """Replace `target` atomically. It takes no room where the file system has hard links."""
    unfinished = target.with_name(f".{target.name}.partial")
    with dispensable(target):
        try:
            os.link(source, unfinished)
        except OSError:
            with open(source, "rb") as original, atomic_write(target, "wb") as copy:
                shutil.copyfileobj(original, copy)
        else:
            try:
                os.replace(unfinished, target)
            finally:
                unfinished.unlink(missing_ok=True)
