"""A run's folder: its layout, and the rules that keep one run from overwriting another."""

import fcntl
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openfold.errors import InputError
from openfold.files import atomic_write
from openfold.training.storage.checkpoints import Checkpoint, newest_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def last_checkpoint(self) -> Path:
        return self.checkpoints / "last.ckpt"

    @property
    def weights(self) -> Path:
        return self.root / "weights.safetensors"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    def check_usable(self, resumed: Checkpoint | None) -> None:
        """Refuse a folder that cannot be written, or that holds work this run would replace."""
        existing = next(p for p in (self.root, *self.root.absolute().parents) if p.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"Cannot write the run to {self.root}: {existing} is not a writable folder."
            )
        if not (self.weights.exists() or any(self.checkpoints.glob("*.ckpt"))):
            if read_rows(self.metrics):
                log.warning("Replacing %s, of a run that saved no checkpoint.", self.metrics)
            return
        if resumed is None or resumed.path.parent.resolve() != self.checkpoints.resolve():
            raise InputError(
                f"{self.root} already holds a run. Continue it with --resume_from_ckpt auto, or "
                "give another output folder."
            )
        if not resumed.known_to_be_newest and resumed.path.name != self.last_checkpoint.name:
            newest = newest_checkpoint(self.checkpoints)
            if newest is not None and newest.step > resumed.step:
                raise InputError(
                    f"{resumed.path} is at step {resumed.step}, but the run has reached step "
                    f"{newest.step}. To branch from the older one, give another output folder."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against a second job, and clear what a killed one left half-written."""
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        with open(self.root / ".lock", "w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise InputError(f"Another job is training in {self.root} right now.") from None
            except OSError:
                pass  # some cluster file systems have no locks
            for folder in (self.root, self.checkpoints):
                for partial in folder.glob(".*.partial"):
                    partial.unlink(missing_ok=True)
            yield


class MetricsFile:
    """metrics.jsonl: one object for each logged step, in rising order."""

    def __init__(self, path: Path, resumed_step: int) -> None:
        """Rows past the checkpoint go, since those steps are about to be made again."""
        self.path = path
        rows = [row for row in read_rows(path) if resumed_step and row["step"] <= resumed_step]
        with atomic_write(path) as stream:
            stream.writelines(map(_line, rows))
        self._last_row = rows[-1] if rows else {}

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """More values for the last step go into its row. Only that row is written again."""
        row = {"step": step} | {k: v for k, v in metrics.items() if math.isfinite(v)}
        with self.path.open("a+b") as stream:
            if step == self._last_row.get("step"):
                old = _line(self._last_row).encode()
                start = stream.seek(max(0, stream.tell() - len(old)))
                if stream.read() == old:
                    stream.truncate(start)
                row = self._last_row | row
            stream.write(_line(row).encode())
        self._last_row = row


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(row) + "\n"


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of a metrics file, without a line that a killed job left unfinished."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows
