"""Builds the network and the Lightning module: new, from weights, or from a checkpoint."""

import logging
from dataclasses import dataclass

import torch

from openfold.errors import InputError
from openfold.memory.budget import fit_training
from openfold.model.model import AlphaFold
from openfold.ops.policy import set_policy
from openfold.training.checkpoints import Checkpoint
from openfold.training.ema import WeightAverage
from openfold.training.module import AlphaFoldModule
from openfold.training.objective import Objective
from openfold.training.options import RunOptions, Setup
from openfold.training.ranks import Ranks
from openfold.training.signals import StopRequest
from openfold.training.strategies import DataParallel, Strategy
from openfold.training.zero import Zero
from openfold.weights.assign import assign_weights_
from openfold.weights.finetune import prepare_finetuning_
from openfold.weights.loading import LoadedWeights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What a run starts from. A checkpoint goes before weights; with neither, it is new."""

    checkpoint: Checkpoint | None = None
    weights: LoadedWeights | None = None


def build_model(
    setup: Setup, seed: int, start: Start, device: torch.device, longest: int
) -> AlphaFold:
    """The same network on every rank, with the fastest policy that fits the memory."""
    policy = fit_training(
        setup.config, setup.memory_budget, device, setup.layout, setup.keep_checkpointing, longest
    )
    torch.manual_seed(seed)
    model = AlphaFold(setup.config)
    if start.weights and not start.checkpoint:
        assign_weights_(model, start.weights.state_dict, start.weights.source)
        log.info("Starting at step 0 from the weights in %s.", start.weights.source)
    prepare_finetuning_(model, setup.config.finetune)
    if start.checkpoint:
        start.checkpoint.load_weights_(model)
    set_policy(model, policy)
    return model.to(device).train()


def build_module(
    model: AlphaFold,
    setup: Setup,
    options: RunOptions,
    start: Start,
    ranks: Ranks,
    stop_request: StopRequest,
) -> AlphaFoldModule:
    _check_same_start(start, ranks)
    # Before the strategy, which hangs hooks and shards on the parameters.
    average = WeightAverage(model, setup.config.ema.decay)
    strategy = _build_strategy(Objective(model, setup.config), setup, ranks)
    module = AlphaFoldModule(model, average, strategy, setup, options, stop_request)
    if start.checkpoint:
        module.restore(start.checkpoint.state)
    trained = sum(p.numel() for p in strategy.parameters.values())
    log.info(
        "Training %s parameters of %s in precision %s: %s, %d %s rank(s) x batch %d x "
        "accumulation %d = %d samples a step, until step %d.",
        *(f"{trained:,}", setup.config.preset, setup.config.globals.precision),
        *(strategy.description, ranks.world_size, ranks.device.type),
        *(setup.batch_size, setup.accumulation, setup.global_batch_size, module.last_step),
    )
    return module


def _check_same_start(start: Start, ranks: Ranks) -> None:
    steps = ranks.collect(start.checkpoint.step if start.checkpoint else 0)
    if len(set(steps)) > 1:
        raise InputError(
            f"The ranks found checkpoints of different steps ({sorted(set(steps))}). The output "
            "folder must be on a file system that every node shares."
        )


def _build_strategy(objective: Objective, setup: Setup, ranks: Ranks) -> Strategy:
    shared = (objective, setup.config.optimizer, ranks, setup.accumulation)
    if setup.deepspeed and setup.zero_stage:
        return Zero(*shared, setup.deepspeed, setup.batch_size)
    return DataParallel(*shared) if ranks.world_size > 1 else Strategy(*shared)
