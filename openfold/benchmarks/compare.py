"""Runs cases in processes of their own, taking turns, so that a busy spell slows them all alike."""

import math
import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from openfold.benchmarks import worker
from openfold.benchmarks.case import Case
from openfold.errors import InputError

Row = dict[str, Any]
T = TypeVar("T")


@dataclass
class _Process:
    case: Case
    pool: ProcessPoolExecutor

    @classmethod
    def start(cls, case: Case, stack: ExitStack) -> "_Process":
        context = multiprocessing.get_context("spawn")
        return cls(
            case, stack.enter_context(ProcessPoolExecutor(1, context, worker.start, (case,)))
        )

    def measure(self, measurement: Callable[[Case], T]) -> T:
        try:
            return self.pool.submit(measurement, self.case).result()
        except BrokenProcessPool:
            raise InputError(
                f"The process for {self.case.label} at {self.case.residues} residues was killed, "
                "probably for lack of memory. Try fewer --residues, --rows or --blocks."
            ) from None


def _sizes(case: Case) -> Row:
    if case.work in ("batched", "singly"):
        return {"name": case.label}
    return {"name": case.label, "residues": case.residues, "rows": case.rows, "blocks": case.blocks}


def compare(cases: Sequence[Case], repeats: int, count_calls: bool) -> list[Row]:
    """A row for each case. The ratios say how the first case does against that row's."""
    with ExitStack() as stack:
        processes = [_Process.start(case, stack) for case in cases]
        # Backwards, so that a peer that is not installed is noticed first.
        peaks = [process.measure(worker.peak_bytes) for process in processes[::-1]][::-1]
        turns = [[p.measure(worker.seconds) for p in processes] for _ in range(repeats)]
        calls = [p.measure(worker.aten_calls) if count_calls else None for p in processes]
        ours = processes[0]
        fastest_possible = ours.measure(worker.useful_flops) / ours.measure(worker.matmul_ceiling)
    rows = []
    for index, case in enumerate(cases):
        times = [turn[index] for turn in turns]
        row = _sizes(case) | {
            "seconds": statistics.median(times),
            "all_seconds": times,
            "peak_bytes": peaks[index],
            "aten_calls": calls[index],
            "share_of_ceiling": fastest_possible / statistics.median(times),
        }
        if index:
            row["speedup"] = statistics.median(turn[index] / turn[0] for turn in turns)
            row["memory_ratio"] = peaks[0] / peaks[index]
        rows.append(row)
    return rows


def _alone(case: Case, measurement: Callable[[Case], T]) -> T:
    with ExitStack() as stack:
        return _Process.start(case, stack).measure(measurement)


def count_calls(cases: Sequence[Case]) -> list[Row]:
    return [_sizes(case) | {"aten_calls": _alone(case, worker.aten_calls)} for case in cases]


def memory_growth(cases: Sequence[Case]) -> list[Row]:
    """Each length's peak, and the power of the length by which it grew from the one before."""
    rows = [_sizes(case) | {"peak_bytes": _alone(case, worker.peak_bytes)} for case in cases]
    for shorter, longer in pairwise(rows):
        growth = longer["peak_bytes"] / shorter["peak_bytes"]
        longer["exponent"] = math.log(growth, longer["residues"] / shorter["residues"])
    return rows


def check_plan(cases: Sequence[Case]) -> list[Row]:
    rows = []
    for case in cases:
        planned, real = _alone(case, worker.planned_and_real)
        figures = {"planned_bytes": planned, "peak_bytes": real, "plan_error": planned / real - 1}
        rows.append(_sizes(case) | figures)
    return rows
