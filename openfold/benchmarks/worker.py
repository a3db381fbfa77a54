"""Measurements of one case. They run in a process that does nothing else."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from openfold.benchmarks import workloads
from openfold.benchmarks.case import OURS, Case
from openfold.benchmarks.lifetime import end_with_parent
from openfold.memory.budget import training_shape
from openfold.memory.meters import TensorMeter, allocator_peak
from openfold.memory.plan import Planner
from openfold.ops.policy import COMPUTE_DTYPES

_MATMUL_SIZE = {"cpu": 1024, "cuda": 8192}


def start(case: Case) -> None:
    end_with_parent()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries' greetings must not reach --json
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    torch.set_num_threads(case.threads)
    torch.manual_seed(0)


_run_of = cache(workloads.build)


def timed(run: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - began


def seconds(case: Case) -> float:
    return timed(_run_of(case), case.device)


def peak_bytes(case: Case) -> int:
    """Above the inputs and the weights. As the first run, it is also the warm-up."""
    return allocator_peak(_run_of(case), torch.device(case.device))


def aten_calls(case: Case) -> int:
    run = _run_of(case)
    with TensorMeter() as meter:
        run()
    return meter.calls


def useful_flops(case: Case) -> int:
    """Those of the plain algorithm's matmuls. Recomputation is not useful work."""
    plain = replace(case, implementation=OURS, backend="reference", compile=False, device="cpu")
    with FakeTensorMode():
        run = workloads.build(replace(plain, precision="32"), update=False)
        with FlopCounterMode(display=False) as counter:
            run()
    return counter.get_total_flops()


def matmul_ceiling(case: Case) -> float:
    """FLOP/s of a large square `torch.mm`, at its best of five."""
    size = _MATMUL_SIZE[case.device]
    x = torch.randn(size, size, device=case.device, dtype=COMPUTE_DTYPES[case.precision])
    return 2 * size**3 / min(timed(partial(torch.mm, x, x), case.device) for _ in range(5))


def planned_and_real(case: Case) -> tuple[int, int]:
    """The peak of a whole step with the weights, Adam and the average: by plan, and for real."""
    config = workloads.config_for(case)
    planner = Planner(config, case.device)
    planned = planner.footprint(workloads.policy_for(case, config), training_shape(planner)).total
    return planned, allocator_peak(lambda: workloads.build(case)(), torch.device(case.device))
