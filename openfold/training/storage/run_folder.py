"""A run's folder: its layout, and the rules that keep one run from overwriting another."""

import json
import logging
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from openfold.errors import InputError
from openfold.reports.in_place import replace_end
from openfold.training.ranks.cluster import is_requeued
from openfold.training.storage.checkpoints import Checkpoint, saved_step
from openfold.training.storage.lock import in_turn, locked
from openfold.training.storage.writing import needed

log = logging.getLogger(__name__)

# A requeued job waits this long for its former self, whose node or lock may be slow to die.
REQUEUE_PATIENCE_SECONDS = 300.0
_TURNS = ".saving"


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
    def best_checkpoint(self) -> Path:
        return self.checkpoints / "best.ckpt"

    @property
    def start_weights(self) -> Path:
        return self.checkpoints / "start.safetensors"

    @property
    def best_weights(self) -> Path:
        return self.root / "best.safetensors"

    @property
    def weights(self) -> Path:
        return self.root / "weights.safetensors"

    @property
    def rescued(self) -> Path:
        return self.root / "rescued.safetensors"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    def check_usable(self, resumed: Checkpoint | None) -> None:
        """Refuse a folder with work that this run would replace. It holds only once `claimed`."""
        self._check_writable()
        checkpoints = list(self.checkpoints.glob("*.ckpt"))
        if not checkpoints and self.weights.exists():
            raise InputError(
                f"{self.root} already holds a run, with weights but no checkpoint. Give another "
                "output folder; to start from them, add --init_weights "
                f"{shlex.quote(str(self.weights))}."
            )
        if not checkpoints:
            if read_rows(self.metrics):
                log.warning("Replacing %s, of a run that saved no checkpoint.", self.metrics)
            return
        if resumed is None or resumed.path.parent.resolve() != self.checkpoints.resolve():
            raise InputError(
                f"{self.root} already holds a run. Continue it with --resume_from_ckpt auto, or "
                "give another output folder."
            )
        # Another job may have moved on since `resumed` was read, even if it was the newest then.
        if resumed.path.name == self.last_checkpoint.name and not resumed.known_to_be_newest:
            checkpoints = [self.last_checkpoint]
        later = (path for path in checkpoints if saved_step(path) > resumed.step)
        reached = max((saved_step(path, verify=True) for path in later), default=-1)
        if reached > resumed.step:
            raise InputError(
                f"{resumed.path} was read at step {resumed.step}, but the run has reached step "
                f"{reached}. Continue it with --resume_from_ckpt auto. To branch from an older "
                "checkpoint, give another output folder."
            )

    def _check_writable(self) -> None:
        existing = next(p for p in (self.root, *self.root.absolute().parents) if p.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"Cannot write the run to {self.root}: {existing} is not a writable folder."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against a second job, and clear what a killed one left half-written.

        A job that writes nothing leaves no folder behind.
        """
        self._check_writable()
        lineage = (self.checkpoints, *self.checkpoints.parents)
        made = list(takewhile(lambda folder: not folder.exists(), lineage))
        patience = REQUEUE_PATIENCE_SECONDS if is_requeued() else 0.0
        with ExitStack() as stack:
            with needed(self.root):
                self.checkpoints.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, made)
                stack.enter_context(locked(self.root / ".lock", patience))
            stack.callback(_remove_turns, self.root)
            for folder in (self.root, self.checkpoints):
                for partial in folder.glob(".*.partial"):
                    partial.unlink(missing_ok=True)
            yield

    def one_rank_at_a_time(self) -> AbstractContextManager[None]:
        return in_turn(self.root / _TURNS)


def _remove_turns(root: Path) -> None:
    with suppress(OSError):
        (root / _TURNS).unlink()


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


class MetricsFile:
    """metrics.jsonl: one object for each logged step, in rising order. Only its end is written."""

    def __init__(self, path: Path, resumed_step: int) -> None:
        """Rows past the checkpoint go, since those steps are about to be made again."""
        self.path = path
        self._last_row: dict[str, Any] = {}
        self._start = self._end = 0  # of the last row's line
        with needed(path), self._opened() as stream:
            position = 0
            for line in stream if resumed_step else ():
                position += len(line)
                if (row := _row(line)) is None:
                    continue
                if row["step"] > resumed_step:
                    break
                self._last_row, self._start, self._end = row, position - len(line), position
            stream.truncate(self._end)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """More values for the last step go into its row. Only that row is written again."""
        row = {"step": step} | {k: v for k, v in metrics.items() if math.isfinite(v)}
        with self._opened() as stream:
            start = size = stream.seek(0, os.SEEK_END)
            if step == self._last_row.get("step"):
                row = self._last_row | row
                start = self._start if size == self._end else size  # unless someone has edited it
            stream.seek(max(0, start - 1))
            separator = b"\n" if start and stream.read(1) != b"\n" else b""
            line = _line(row).encode()
            replace_end(stream.fileno(), start, separator + line)
        self._last_row, self._start = row, start + len(separator)
        self._end = self._start + len(line)

    def _opened(self) -> IO[bytes]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps(row) + "\n"


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of a metrics file, without a line that a killed job left unfinished."""
    return list(filter(None, map(_row, path.read_bytes().splitlines() if path.is_file() else [])))
