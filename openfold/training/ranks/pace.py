"""Which rank holds the others up.

A step takes every rank equally long, as the backward pass waits for all. So what is compared is
the part that a rank does alone: waiting for its data, and the forward pass.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


class Stopwatch:
    """Times a device's work without waiting for it. A GPU's times can come a step late."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = 0.0
        self._queued: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._on_gpu:
            began = _event()
            yield
            self._queued.append((began, _event()))
        else:
            start = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - start

    def take_seconds(self) -> float:
        """Of the work that has ended since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        while self._queued and self._queued[0][1].query():
            began, ended = self._queued.pop(0)
            seconds += began.elapsed_time(ended) / 1000
        return seconds


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Paces:
    """Each rank's own time, over the steps since the last line of the log."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._totals, self._steps = [0.0] * len(hosts), 0

    def add(self, seconds: Sequence[float]) -> None:
        if len(self._hosts) > 1:
            self._totals = [a + b for a, b in zip(self._totals, seconds, strict=True)]
            self._steps += 1

    def take_slowest(self) -> str:
        """In words, with its lag behind the median rank. Nothing for a single rank."""
        totals, steps = self._totals, self._steps
        self._totals, self._steps = [0.0] * len(totals), 0
        if not steps:
            return ""
        rank = totals.index(max(totals))
        lag = (totals[rank] - statistics.median_low(totals)) / steps
        return f"slowest: rank {rank} on {self._hosts[rank]} (+{lag:.2f} s)"
