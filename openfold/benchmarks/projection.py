"""A model of a training step on many GPUs: what each rank sends, and how long it would take.

Kernels and exchanges are counted on fake tensors. Only their times are assumed, in `hardware.py`.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict

from openfold.benchmarks.gpu_counts import LaunchCounter, as_on_a_gpu, roofline_seconds
from openfold.benchmarks.hardware import (
    CARDS,
    GPUS_PER_NODE,
    LINKS,
    NETWORK_LATENCY,
    NODE_LATENCY,
    Card,
)
from openfold.execution.sharding.group import ShardGroup, shard
from openfold.execution.stacks import checkpointed_blocks
from openfold.features import SCHEMA
from openfold.memory.budget import fastest_policy, training_shape
from openfold.memory.capacity import format_bytes, usable_gpu_memory
from openfold.memory.plan import Planner
from openfold.memory.report import Report, format_table
from openfold.memory.synthetic import synthetic_batch
from openfold.memory.trace import empty_network, parameter_bytes, policy_on
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.ops.wrapped import local
from openfold.training.objective import Objective
from openfold.training.planning.options import Setup

GPU_COUNTS = tuple(8 << doubling for doubling in range(8))
ALPHAFOLD_BATCH = 128
CAVEAT = (
    "This is a model, not a measurement: no run on GPUs has been compared with it. It adds up each "
    "kernel's roofline time and each transfer, with no overlap, and leaves out the host, the data "
    "and slow ranks."
)
_SECONDS, _BYTES, _EXCHANGES = range(3)


def _count_batch(planner: Planner, policy: ExecutionPolicy, card: Card) -> np.ndarray:
    """One rank's seconds of kernels, bytes sent and exchanges, at the mean number of passes.

    The network runs with one Evoformer block, and that block runs again for the others.
    """
    config, shape = copy.deepcopy(ConfigDict(planner.config)), training_shape(planner)
    blocks, config.model.evoformer_stack.no_blocks = config.model.evoformer_stack.no_blocks, 1
    model: Any = empty_network(config, train=True)
    shard(model, group := ShardGroup(planner.layout.sample_shards))
    policy = replace(policy, compile=False, autotune=False, offload_activations=False)
    policy = replace(policy, first_tiles_only=planner.device_type == "cpu")  # never timed
    set_policy(model, policy := policy_on(planner.device_type, policy))
    inputs: list[Any] = []

    def note(_stack: Any, state: Any, masks: dict[str, Any]) -> None:
        inputs[:] = [*(x.detach() for x in state), *masks.values()]

    def counted(work: Callable[[], object], gradients: bool) -> np.ndarray:
        group.traffic.bytes = group.traffic.exchanges = 0
        with torch.set_grad_enabled(gradients), LaunchCounter() as counter:
            work()
        seconds = roofline_seconds(counter.launches, card, policy.precision)
        return np.array([seconds, group.traffic.bytes, group.traffic.exchanges], float)

    def train_block(blocks_per_ckpt: int | None) -> None:
        set_policy(model.evoformer, replace(policy, blocks_per_ckpt=blocks_per_ckpt))
        state = [x.detach().requires_grad_() for x in inputs[:2]]
        outputs = [local(x) for x in model.evoformer.update(*state, *inputs[2:])]
        torch.autograd.backward(outputs, [torch.empty_like(x) for x in outputs])

    model.evoformer.register_forward_pre_hook(note, with_kwargs=True)
    with as_on_a_gpu(model):
        batch = synthetic_batch(config, shape, labels=True)
        batch = {name: x[..., -1:] if SCHEMA[name].per_pass else x for name, x in batch.items()}
        objective = Objective(model, config)
        objective.loss.strict = False
        recycling = counted(lambda: model(batch), False)
        recycling += (blocks - 1) * counted(lambda: model.evoformer.update(*inputs), False)
        last = counted(lambda: objective(batch)[0].backward(), True)
        recomputed = max(0, checkpointed_blocks(policy, blocks) - 1)
        for count, every in ((recomputed, 1), (blocks - 1 - recomputed, None)):
            last += count * counted(lambda every=every: train_block(every), True) if count else 0  # type: ignore[misc]
    return last + recycling * (shape.passes - 1) / (1 + config.data.train.uniform_recycling)


def _ring(size: float, ranks: int) -> float:
    """What each rank sends to sum `size` bytes over all."""
    return 2 * size * (ranks - 1) / ranks


def _averaging_bytes(setup: Setup, ranks: int, accumulation: int) -> float:
    """ZeRO-2 sums every micro-batch's gradient. Both stages then share the new weights."""
    summed = _ring(parameter_bytes(setup.config, True)[1], ranks)
    return summed * {0: 1, 1: 1.5, 2: accumulation + 0.5}[setup.zero_stage]


def _clipping_bytes(setup: Setup, shards: int) -> float:
    settings = setup.config.optimizer
    if not settings.clip_per_sample or settings.clip_norm is None:
        return 0.0
    return setup.batch_size * _ring(parameter_bytes(setup.config, True)[1], shards)


def _counts_for(
    setup: Setup, device_type: str, budget: int, card: Card, longest: int | None
) -> np.ndarray | None:
    """Under the policy that training would choose. None if nothing fits."""
    planner = Planner(setup.config, device_type, setup.layout, longest=longest)
    policy = fastest_policy(planner, budget, setup.keep_checkpointing)
    if policy is None:
        return None
    counts = _count_batch(planner, policy, card)
    counts[_BYTES] += _clipping_bytes(setup, setup.sample_shards)
    return counts


def traffic_report(setup: Setup, budget: int, longest: int | None = None) -> Report:
    """What each rank of this very job sends in a step."""
    counts: np.ndarray | None = np.zeros(3)
    if setup.sample_shards > 1:
        counts = _counts_for(setup, setup.device_type, budget, CARDS["H100"], longest)
    to_shards = None if counts is None else round(setup.accumulation * counts[_BYTES])
    averaging = _averaging_bytes(setup, setup.world_size, setup.accumulation)
    return {"to_shards_bytes": to_shards, "gradients_bytes": round(averaging)}


def projection_report(
    setup: Setup, card: str, link: str, global_batch: int | None, longest: int | None = None
) -> Report:
    """At one global batch. Beyond a GPU for each sample, the GPUs become further shards."""
    gpu, global_batch = CARDS[card], global_batch or ALPHAFOLD_BATCH
    budget = setup.memory_budget or usable_gpu_memory(int(gpu.memory))
    passes = global_batch / setup.batch_size

    @cache
    def counts_with(shards: int) -> np.ndarray | None:
        node = replace(setup, devices=max(GPUS_PER_NODE, shards), num_nodes=1, sample_shards=shards)
        return _counts_for(node, "cuda", budget, gpu, longest)

    rows = []
    for gpus in GPU_COUNTS:
        shards = max(setup.sample_shards, math.ceil(gpus / passes))
        accumulation = passes * shards / gpus
        row: Report = {"gpus": gpus, "sample_shards": shards, "step_seconds": None}
        rows.append(row)
        if gpus % shards or accumulation % 1 or (counts := counts_with(shards)) is None:
            continue
        averaged, nodes = _averaging_bytes(setup, gpus, int(accumulation)), gpus // GPUS_PER_NODE
        is_inside = shards <= GPUS_PER_NODE
        exchanging = counts[_BYTES] / (gpu.nvlink if is_inside else LINKS[link] / GPUS_PER_NODE)
        exchanging += counts[_EXCHANGES] * (NODE_LATENCY if is_inside else NETWORK_LATENCY)
        averaging = averaged / gpu.nvlink + averaged * (nodes - 1) / nodes / LINKS[link]
        averaging += NODE_LATENCY + 2 * math.log2(nodes) * NETWORK_LATENCY
        row["step_seconds"] = accumulation * (counts[_SECONDS] + exchanging) + averaging
        row["sent_bytes"] = round(accumulation * counts[_BYTES] + averaged)
    known = [row for row in rows if row["step_seconds"]]
    for row in known:
        row["efficiency"] = known[0]["gpus"] * known[0]["step_seconds"]
        row["efficiency"] /= row["gpus"] * row["step_seconds"]
    return {"card": card, "link": link, "global_batch": global_batch, "note": CAVEAT, "rows": rows}


def traffic_lines(traffic: Report) -> list[str]:
    parts = [f"{format_bytes(traffic['gradients_bytes'])} to average the gradients"]
    if traffic["to_shards_bytes"]:
        parts.append(
            f"{format_bytes(traffic['to_shards_bytes'])} to the other shards of its samples"
        )
    elif traffic["to_shards_bytes"] is None:
        parts.append("an unknown amount to the other shards, as no level fits")
    return [f"In a step, each rank sends {' and '.join(parts)}."]


def projection_lines(projection: Report) -> list[str]:
    table = [["GPUs", "shards", "each sends", "step", "efficiency"]]
    for row in projection["rows"]:
        figures = ["", "does not fit or divide", ""]
        if seconds := row["step_seconds"]:
            figures = [
                format_bytes(row["sent_bytes"]),
                f"{seconds:.2f} s",
                f"{row['efficiency']:.0%}",
            ]
        table.append([f"{row['gpus']:,}", str(row["sample_shards"]), *figures])
    title = "{card} nodes of 8 on {link}, at a global batch of {global_batch}:".format(**projection)
    return ["", title, *format_table(table), projection["note"]]
