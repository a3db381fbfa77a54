"""Builds the network and the Lightning module: new, from weights, or from a checkpoint."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
import torch
from ml_collections import ConfigDict
from pytorch_lightning.loggers import Logger
from torch import nn

from openfold.errors import InputError
from openfold.execution.report import announce
from openfold.execution.sharding.group import Shardable, shard
from openfold.losses.total import Loss
from openfold.memory.budget import fit_training
from openfold.model.model import AlphaFold
from openfold.ops.policy import ExecutionPolicy, policy_of, set_policy
from openfold.training.module import AlphaFoldModule
from openfold.training.objective import Objective
from openfold.training.optimizers.ema import WeightAverage
from openfold.training.optimizers.strategies import DataParallel, OptimizerFactory, Strategy
from openfold.training.optimizers.zero import Zero
from openfold.training.planning.idle import say_what_an_own_optimizer_replaces
from openfold.training.planning.options import RunOptions, Setup
from openfold.training.planning.start import Start
from openfold.training.ranks.group import Ranks
from openfold.training.ranks.mesh import common_policy
from openfold.training.ranks.signals import StopRequest
from openfold.weights.assign import assign_weights_
from openfold.weights.finetune import prepare_finetuning_
from openfold.weights.names import summarize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Additions:
    """What a script brings to a run. See `train`."""

    model: nn.Module | Callable[[ConfigDict], nn.Module] | None = None
    extra_losses: Mapping[str, Loss] = field(default_factory=dict)
    optimizer: OptimizerFactory | None = None
    callbacks: Sequence[pl.Callback] = ()
    loggers: Sequence[Logger] = ()

    def description(self) -> dict[str, Any]:
        """For the run's record, so that a resume without them is noticed."""
        described = {f"extra_losses.{name}": str(x.weight) for name, x in self.extra_losses.items()}
        if self.model is not None:
            described["model"] = getattr(self.model, "__name__", type(self.model).__name__)
        return described


def build_model(
    setup: Setup,
    seed: int,
    start: Start,
    device: torch.device,
    longest: int,
    given: nn.Module | Callable[[ConfigDict], nn.Module] | None = None,
) -> Any:
    """The same network on every rank, with the fastest policy that fits the memory."""
    config = setup.config
    torch.manual_seed(seed)
    model: Any = given if isinstance(given, nn.Module) else (given or AlphaFold)(config)
    fresh: tuple[str, ...] = ()
    if start.weights and not start.checkpoint:
        state, source = start.weights.state_dict, start.weights.source
        fresh = assign_weights_(model, state, source, start.partial_weights).missing
        log.info("Starting at step 0 from the weights in %s.", source)
    parameters = dict(model.named_parameters())
    prepare_finetuning_(model, config.finetune)
    if frozen := [
        name for name in fresh if name in parameters and not parameters[name].requires_grad
    ]:
        log.warning("These start untrained, and are frozen too: %s.", summarize(frozen))
    if start.checkpoint:
        start.checkpoint.load_weights_(model)
    set_policy(model, policy := ExecutionPolicy.from_config(config.globals))
    announce(model, policy, device)
    own = None if given is None else model
    policy = fit_training(
        config, setup.memory_budget, device, setup.layout, setup.keep_checkpointing, longest, own
    )
    set_policy(model, policy)
    model.policy = policy  # also on a network that only wraps ours
    return model.to(device).train()


def build_module(
    model: nn.Module,
    setup: Setup,
    options: RunOptions,
    start: Start,
    ranks: Ranks,
    stop_request: StopRequest,
    additions: Additions | None = None,
) -> AlphaFoldModule:
    additions = additions or Additions()
    _check_same_start(start, ranks)
    if isinstance(additions.model, nn.Module):  # each rank's script may have drawn other weights
        ranks.copy_from_first_([*model.parameters(), *model.buffers()])
    if ranks.shards.size > 1:
        _shard(model, ranks)
    # Before the strategy, which hangs hooks and shards on the parameters.
    average = WeightAverage(model, setup.config.ema.decay)
    objective = Objective(model, setup.config, additions.extra_losses)
    strategy = _build_strategy(objective, setup, ranks, additions.optimizer)
    module = AlphaFoldModule(model, average, strategy, setup, options, stop_request)
    if start.checkpoint:
        module.restore(start.checkpoint.state)
    trained = sum(p.numel() for p in strategy.parameters.values())
    shards = f" / {setup.sample_shards} shards" * (setup.sample_shards > 1)
    log.info(
        "Training %s parameters of %s in precision %s: %s, %d %s rank(s)%s x batch %d x "
        "accumulation %d = %d samples a step, until step %d.",
        *(f"{trained:,}", setup.config.preset, setup.config.globals.precision),
        *(strategy.description, ranks.world_size, ranks.device.type, shards),
        *(setup.batch_size, setup.accumulation, setup.global_batch_size, module.last_step),
    )
    return module


def _shard(model: nn.Module, ranks: Ranks) -> None:
    if not any(isinstance(part, Shardable) for part in model.modules()):
        raise InputError(
            f"--sample_shards has nothing to spread: {type(model).__name__} holds no AlphaFold and "
            "none of its stacks."
        )
    set_policy(model, common_policy(lambda: policy_of(model), ranks))
    shard(model, ranks.shards)


def _check_same_start(start: Start, ranks: Ranks) -> None:
    steps = ranks.collect(start.checkpoint.step if start.checkpoint else 0)
    if len(set(steps)) > 1:
        raise InputError(
            f"The ranks found checkpoints of different steps ({sorted(set(steps))}). The output "
            "folder must be on a file system that every node shares."
        )


def _build_strategy(
    objective: Objective, setup: Setup, ranks: Ranks, factory: OptimizerFactory | None
) -> Strategy:
    if factory:
        say_what_an_own_optimizer_replaces(setup.config)
    shared = (objective, setup.config.optimizer, ranks, setup.accumulation)
    if setup.deepspeed and setup.zero_stage:
        return Zero(*shared, setup.deepspeed, setup.batch_size, factory)
    return (DataParallel if ranks.world_size > 1 else Strategy)(*shared, factory)
