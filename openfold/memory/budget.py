"""The fastest execution policy that fits a memory budget."""

import json
import logging
from functools import lru_cache
from typing import NoReturn

import torch
from ml_collections import ConfigDict
from torch import nn

from openfold.errors import InputError
from openfold.execution.stacks import checkpointed_blocks
from openfold.memory.capacity import device_budget, format_bytes, host_memory
from openfold.memory.layout import Layout
from openfold.memory.plan import Planner
from openfold.memory.synthetic import Shape
from openfold.memory.trace import UntraceableError
from openfold.ops.policy import ExecutionPolicy
from openfold.settings.crop import crop_in_effect
from openfold.settings.legacy import say_once
from openfold.settings.storage import config_from_dict, config_to_dict

logger = logging.getLogger(__name__)

# Without a crop, the size of a step depends on the chain. The plan then takes one of this length.
UNCROPPED_RESIDUES = 384


def training_shape(planner: Planner) -> Shape:
    crop, longest = crop_in_effect(planner.config, "train"), planner.longest
    if crop is None:
        return planner.shape(longest or UNCROPPED_RESIDUES)
    # Under --compile, every batch is padded to the crop.
    return planner.shape(crop if planner.policy.compile else min(crop, longest or crop))


def fit_training(
    config: ConfigDict,
    budget: int | None,
    device: torch.device,
    layout: Layout | None = None,
    keep_checkpointing: bool = False,
    longest: int | None = None,
    model: nn.Module | None = None,
) -> ExecutionPolicy:
    """Recompute no more than the budget requires, which by default is the device's memory.

    Checkpointing that the user set up is kept: say so with `keep_checkpointing`, unless it already
    differs from what `model_config(train=True)` gives. `longest` is the length of the set's
    longest sample, which bounds a step where there is no crop or a larger one.
    """
    planner = Planner(config, device.type, layout, model=model, longest=longest)
    budget = budget or device_budget(device, planner.layout.local_ranks)
    try:
        policy = fastest_policy(planner, budget, keep_checkpointing)
    except UntraceableError as error:
        policy = planner.policy
        logger.warning("%s Training takes the config's own checkpointing.", error)
    if policy is None:
        _refuse(planner, _choices(planner, keep_checkpointing)[-1], budget)
    blocks = config.model.evoformer_stack.no_blocks
    logger.info("For %s of memory: %s.", format_bytes(budget), describe(policy, blocks))
    return policy


def describe(policy: ExecutionPolicy, blocks: int) -> str:
    count = checkpointed_blocks(policy, blocks)
    parts = [f"{count} of {blocks} Evoformer blocks checkpointed" if count else "no checkpointing"]
    if policy.keep_intermediates:
        parts.append("intermediates kept")
    if policy.tile_bytes:
        parts.append(f"tiles of {policy.tile_bytes >> 20} MiB")
    if count and policy.offload_activations:
        parts.append("their inputs offloaded to the host")
    return ", ".join(parts)


def _choices(planner: Planner, keep_checkpointing: bool) -> list[ExecutionPolicy]:
    given = planner.policy
    is_default = (given.blocks_per_ckpt, given.checkpointed_share) == (1, 1)
    # With no bound on a step, stay lean.
    uncropped = not (crop_in_effect(planner.config, "train") or planner.longest)
    if uncropped:
        return planner.tile_sizes(given)
    if keep_checkpointing or not is_default or given.offload_activations:
        return list(dict.fromkeys([planner.keeping(given), *planner.tile_sizes(given)]))
    return list(planner.levels().values())


def fastest_policy(
    planner: Planner, budget: int, keep_checkpointing: bool
) -> ExecutionPolicy | None:
    shape, choices = training_shape(planner), _choices(planner, keep_checkpointing)
    policy = next((choice for choice in choices if planner.fits(choice, shape, budget)), None)
    if policy == planner.checkpointing(1) and choices[0] == planner.checkpointing(0):
        return _fewest_checkpoints(planner, shape, budget)
    return policy


def _fewest_checkpoints(planner: Planner, shape: Shape, budget: int) -> ExecutionPolicy:
    """The peak falls about evenly with each block that is checkpointed, so start from that line."""
    blocks = planner.config.model.evoformer_stack.no_blocks
    most, least = (planner.footprint(planner.checkpointing(s), shape).total for s in (0, 1))
    first = blocks * (most - budget) // (most - least)
    for count in range(max(1, first), blocks):
        if planner.fits(planner.checkpointing(count / blocks), shape, budget):
            return planner.checkpointing(count / blocks)
    return planner.checkpointing(1)


def _refuse(planner: Planner, leanest: ExecutionPolicy, budget: int) -> NoReturn:
    shape, state = training_shape(planner), planner.state.total
    opening = f"Training does not fit in {format_bytes(budget)} (--memory_budget, or the device's)"
    if state >= budget:
        raise InputError(
            f"{opening}, at any crop or MSA size: parameters, gradients, optimizer and EMA alone "
            f"take {format_bytes(state)}. Shard them with --deepspeed_config_path, or train fewer "
            "with --lora_rank or --freeze."
        )
    remedies = []
    if crop := planner.largest_crop(leanest, shape, budget):
        switch = "" if planner.config.data.train.crop else "--set data.train.crop=true "
        remedies.append(f"{switch}--set data.train.crop_size={crop}")
    if msa := planner.largest_msa(leanest, shape, budget):
        template_rows = planner.config.data.train.max_msa_clusters - shape.clusters
        remedies.append(
            f"--set data.train.max_msa_clusters={msa.clusters + template_rows} "
            f"--set data.train.max_extra_msa={msa.extra_rows}"
        )
    advice = f"It would fit with {', or with '.join(remedies)}" if remedies else "No crop would fit"
    how = describe(leanest, planner.config.model.evoformer_stack.no_blocks)
    raise InputError(
        f"{opening}: a batch of {shape.batch_size} at crop {shape.residues} needs "
        f"{format_bytes(planner.footprint(leanest, shape).total)} with {how}. {advice}"
    )


@lru_cache(maxsize=8)
def _inference_planner(
    settings: str, device_type: str, layout: Layout | None, shards: int
) -> Planner:
    """One planner serves all targets of a run, so that it can reuse its traces."""
    config = config_from_dict(json.loads(settings))
    if layout:
        return Planner(config, device_type, layout, "eval")
    return Planner(config, device_type, Layout.of_shards(shards), "predict")


def fit_inference(
    config: ConfigDict,
    length: int,
    budget: int | None,
    device: torch.device,
    layout: Layout | None = None,
    shards: int = 1,
) -> ExecutionPolicy:
    """The largest tiles in which a target fits. With a `layout`, it is a training run's validation.

    A target is refused if it exceeds the budget that was given, or the host's memory, where running
    out would end the process. On a GPU it is worth a try, because that error can be caught.
    """
    planner = _inference_planner(json.dumps(config_to_dict(config)), device.type, layout, shards)
    shape, choices = planner.shape(length), planner.tile_sizes(planner.policy)
    limit = budget or device_budget(device, planner.layout.local_ranks)
    for policy in choices:
        try:
            if planner.fits(policy, shape, limit):
                return policy
        except UntraceableError as error:
            say_once(f"{error} The smallest tiles are used.")
            return choices[-1]
    needed = planner.footprint(choices[-1], shape).total
    if budget or (device.type == "cpu" and needed * planner.layout.sample_shards > host_memory()):
        raise InputError(
            f"{length:,} residues need {format_bytes(needed)} even in small tiles, and the memory "
            f"budget is {format_bytes(limit)}. Try --precision bf16, more --sample_shards, or "
            f"fewer MSA rows (data.{planner.mode}.max_msa_clusters and max_extra_msa)."
        )
    return choices[-1]
