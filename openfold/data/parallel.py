"""Mapping a function over many items with forked workers and a progress bar."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

_job: list[Callable[[Any], Any]] = []


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, description: str
) -> Iterator[Result]:
    """Results in order. Workers inherit `function` and all that it holds, so none is pickled."""
    options: dict[str, Any] = {"total": len(items), "delay": 2, "leave": False, "mininterval": 1}
    workers = min(workers, len(items))
    if workers <= 1 or multiprocessing.current_process().daemon:
        yield from tqdm(map(function, items), description, **options)
        return
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _job.append, (function,)
    )
    try:
        batch = max(1, min(64, len(items) // (8 * workers)))
        yield from tqdm(pool.map(_run, items, chunksize=batch), description, **options)
    finally:
        pool.shutdown(cancel_futures=True)


def _run(item: Any) -> Any:
    return _job[-1](item)
