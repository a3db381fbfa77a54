"""One sample on 1, 2 and 4 real ranks: each rank's peak beside its plan, and two ranks' speed."""

import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from openfold.benchmarks import worker, workloads
from openfold.benchmarks.case import Case
from openfold.benchmarks.compare import Row
from openfold.errors import InputError
from openfold.execution.sharding.group import ALONE, ShardGroup, shard
from openfold.execution.sharding.mesh import join_on_one_machine
from openfold.execution.sharding.tensor import COLUMNS, ROWS, spread
from openfold.memory.budget import training_shape
from openfold.memory.layout import Layout
from openfold.memory.meters import allocator_peak
from openfold.memory.plan import Planner
from openfold.memory.shortcuts import FakeMeter
from openfold.memory.stand_ins import make_fake_
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.memory.trace import policy_on
from openfold.model.evoformer import EvoformerStack
from openfold.model.model import AlphaFold
from openfold.ops.policy import set_policy
from openfold.ops.wrapped import local
from openfold.training.objective import Objective

SHARDS = (1, 2, 4)
_group = [ALONE]  # of this process


def _prepared(network: nn.Module, group: ShardGroup) -> None:
    """With gradients in place, a peak is that of the activations."""
    shard(network, group)
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)


def _run_stack(stack: EvoformerStack, case: Case, widths: tuple[int, int]) -> None:
    """Its inputs and the gradients of its outputs count too."""
    dtype, group = stack.policy.compute_dtype, stack.shards
    state, masks = [], []
    for rows, width, axis in zip((case.rows, case.residues), widths, (COLUMNS, ROWS), strict=True):
        blank = torch.zeros((), dtype=dtype, device=case.device)
        x = spread(blank.expand(1, rows, case.residues, width), group, axis).contiguous()
        local(x).normal_().requires_grad_()
        state.append(x)
        masks.append(workloads.real_mask(rows, case.residues).to(case.device))
    outputs: list[Tensor] = [local(x) for x in stack.update(*state, *masks)]
    torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])


def _build(case: Case, group: ShardGroup, planning: bool = False) -> Callable[[], object]:
    config = workloads.config_for(case)
    policy, settings = workloads.policy_for(case, config), config.model.evoformer_stack
    with torch.device("meta" if planning else case.device):
        network = EvoformerStack(**settings) if case.work == "stack" else AlphaFold(config)
    if planning:
        policy = replace(policy_on(case.device, policy), first_tiles_only=True)
        case = replace(case, device="cpu")
        make_fake_(network)
    set_policy(workloads.randomize_(network), policy)
    _prepared(network, group)
    if isinstance(network, EvoformerStack):
        return partial(_run_stack, network, case, (settings.c_m, settings.c_z))
    objective, shape = Objective(network, config), Shape.largest(config, "train", case.residues)

    def step() -> None:
        objective(synthetic_batch(config, shape, labels=True, device=case.device))[0].backward()

    return step


@cache
def _run_of(case: Case) -> Callable[[], object]:
    """A first, small run gets the self-checks out of the way."""
    _build(replace(case, residues=8, rows=8), _group[0])()
    return _build(case, _group[0])


def _join(case: Case, meeting: Path, rank: int, shards: int) -> None:
    worker.start(case)
    device = torch.device("cuda", rank) if case.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if shards > 1:
        _group[0] = join_on_one_machine(meeting, rank, shards, device)


def _peak(case: Case) -> int:
    return allocator_peak(_run_of(case), torch.device(case.device))


def _seconds(case: Case) -> float:
    return worker.timed(_run_of(case), case.device)


def _planned(case: Case, shards: int) -> int:
    if case.work == "step":
        config = workloads.config_for(case)
        planner = Planner(config, case.device, Layout.of_shards(shards))
        return planner.trace(
            workloads.policy_for(case, config), training_shape(planner)
        ).activations
    with FakeTensorMode(allow_non_fake_inputs=True):
        run = _build(case, ShardGroup(shards), planning=True)
        with FakeMeter() as meter:
            run()
    return meter.peak


@contextmanager
def _ranks(case: Case, count: int, shards: int) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that measures on all the processes at once, and returns the worst."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting")
        pools = [
            stack.enter_context(
                ProcessPoolExecutor(1, context, _join, (case, meeting, rank, shards))
            )
            for rank in range(count)
        ]
        yield lambda what: max(job.result() for job in [pool.submit(what, case) for pool in pools])


def measure_sharding(case: Case, repeats: int) -> list[Row]:
    """A stack's speed on two ranks is set against two processes with a sample each."""
    most = torch.cuda.device_count() if case.device == "cuda" else max(SHARDS)
    if most < 2 or case.compile or case.edited:
        raise InputError("This benchmark needs two devices, and takes no --compile or --edited.")
    case, is_timed, rows = replace(case, threads=1), case.work == "stack", []
    with ExitStack() as stack:
        teams = {}
        for shards in (count for count in SHARDS if count <= most):
            teams[shards] = stack.enter_context(_ranks(case, max(shards, 1 + is_timed), shards))
            peak, planned = teams[shards](_peak), _planned(case, shards)
            sizes = {"residues": case.residues, "rows": case.rows, "blocks": case.blocks}
            rows.append({"name": f"{shards} rank(s)", "shards": shards, **sizes})
            rows[-1] |= {"peak_bytes": peak, "planned_bytes": planned}
            rows[-1] |= {"plan_error": planned / peak - 1, "of_one": peak / rows[0]["peak_bytes"]}
        if is_timed:
            turns = [(teams[1](_seconds), teams[2](_seconds)) for _ in range(repeats)]
            for row, times in zip(rows, zip(*turns, strict=True), strict=False):
                row |= {"seconds": statistics.median(times), "all_seconds": times}
            rows[1]["throughput"] = statistics.median(apart / 2 / both for apart, both in turns)
    return rows
