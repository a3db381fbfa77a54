"""A run's `metrics.jsonl` as one series for each metric."""

import json
import math
import sys
from array import array
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Series(NamedTuple):
    """Steps rise strictly. A value that was logged as null is NaN."""

    steps: np.ndarray
    values: np.ndarray


def read_history(path: Path) -> dict[str, Series]:
    """Lines that are cut short or are no record are passed over: the run may be writing."""
    return GrowingHistory(path).read()


class GrowingHistory:
    """For a file of which only the end changes. Each `read` parses only what is new."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._logged: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def read(self) -> dict[str, Series]:
        last = b""  # a run adds to its last line, so that one is read again
        if self._path.is_file():
            if self._path.stat().st_size < self._position:  # someone has removed rows
                self._position = 0
            with self._path.open("rb") as file:
                file.seek(self._position)
                for line in file:
                    _add(last, self._logged)
                    self._position += len(last)
                    last = line
        logged = deepcopy(self._logged)
        _add(last, logged)
        return {k: _latest(*np.frombuffer(pairs).reshape(-1, 2).T) for k, pairs in logged.items()}


def _add(line: bytes, logged: dict[str, "array[float]"]) -> None:
    step, metrics = _parse(line)
    for name, value in metrics.items():
        logged[name].extend((step, value))


def _parse(line: bytes) -> tuple[float, dict[str, float]]:
    try:
        record = json.loads(line, parse_int=float)
    except ValueError:
        return 0, {}
    step = record.pop("step", None) if isinstance(record, dict) else None
    if not isinstance(step, float) or not 0 <= step < sys.maxsize:
        return 0, {}
    return step, {
        name: math.nan if value is None else value
        for name, value in record.items()
        if value is None or isinstance(value, float)
    }


def _latest(steps: np.ndarray, values: np.ndarray) -> Series:
    """Drop what a resumed run went back over: every value at or after a step logged later."""
    earliest_later = np.append(np.minimum.accumulate(steps[::-1])[::-1][1:], np.inf)
    kept = steps < earliest_later
    return Series(steps[kept], values[kept])
