"""Running each part in a process of its own, since one CUDA fault spoils all that follows it."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch

from openfold.benchmarks.lifetime import end_with_parent

Findings = dict[str, Any]
Part = Callable[[], Findings]
LATE = "not finished in time; run it again, now that the kernels are compiled, or raise --minutes"
_SECONDS_TO_END = 5


def _serve(part: Part, threads: int, answers: Connection) -> None:
    end_with_parent()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    torch.set_num_threads(threads)
    try:
        answers.send(part())
    except Exception as error:  # whatever goes wrong is a finding
        cause = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
        answers.send({"fault": cause, "traceback": traceback.format_exc()})


def _run_part(part: Part, threads: int, deadline: float) -> Findings:
    if time.monotonic() >= deadline:
        return {"fault": LATE}
    context = multiprocessing.get_context("spawn")
    answers, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(part, threads, sender))
    process.start()
    sender.close()
    try:
        if not answers.poll(deadline - time.monotonic()):
            return {"fault": LATE}
        findings = answers.recv()
        process.join(_SECONDS_TO_END)
        return findings
    except EOFError:
        process.join()
        return {"fault": f"its process died with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def run_parts(
    parts: Mapping[str, Part], at_once: int, threads: int, deadline: float
) -> dict[str, Findings]:
    """A part that raises, dies or outlasts the deadline gives `{"fault": why}`."""
    with ThreadPoolExecutor(at_once) as pool:
        started = {name: pool.submit(_run_part, p, threads, deadline) for name, p in parts.items()}
    return {name: future.result() for name, future in started.items()}
