"""Runs the real network and losses on fake tensors, which have shapes but no memory.

Running all 48 blocks that way would take minutes. Since the blocks of a stack are alike, only the
last one runs. Each of the others is replaced by a stand-in that keeps as many bytes for the
backward pass, and gives as many bytes of gradients, as a real block was measured to.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from openfold.features import select_pass
from openfold.losses import tiles as loss_tiles
from openfold.losses.total import AlphaFoldLoss
from openfold.memory.meters import TensorMeter
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.model.model import AlphaFold
from openfold.model.stack import Stack
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.ops.selfcheck import candidates
from openfold.ops.tiling import tile_bytes
from openfold.weights.finetune import prepare_finetuning_

# A pass holds the results of the one before it, and of no earlier one.
PASSES_TRACED = 2


@dataclass(frozen=True)
class Trace:
    """Bytes at the worst moment of a step, including the batch but not the parameters."""

    activations: int
    with_gradients: int  # of the activations and the gradients that have arrived by then
    offloaded: int  # on the host


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def trainable_bytes(module: nn.Module) -> int:
    return size_of(*(p for p in module.parameters() if p.requires_grad))


def empty_network(config: ConfigDict, train: bool) -> AlphaFold:
    """The network on the meta device, frozen and adapted as a training run would have it."""
    with torch.device("meta"):
        model = AlphaFold(config)
    if train:
        prepare_finetuning_(model, config.finetune)
    return model.train(train)


_parameter_bytes: dict[str, tuple[int, int]] = {}


def parameter_bytes(config: ConfigDict, train: bool) -> tuple[int, int]:
    """The bytes of all parameters and of the trained ones. Asked for each target, so remembered."""
    key = repr((config.model.to_dict(), train and config.finetune.to_dict()))
    if key not in _parameter_bytes:
        model = empty_network(config, train)
        _parameter_bytes[key] = size_of(*model.parameters()), trainable_bytes(model)
    return _parameter_bytes[key]


def _make_fake_(root: nn.Module) -> None:
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old.is_meta:
                new = torch.empty(old.shape, dtype=old.dtype)
                setattr(module, name, nn.Parameter(new, old.requires_grad))
        for name, old in list(module.named_buffers(recurse=False)):
            if old.is_meta:
                setattr(module, name, torch.empty(old.shape, dtype=old.dtype))


class _Keep(torch.autograd.Function):
    """New tensors like `state`. It keeps `state` and `extra` more bytes, unless that is None."""

    @staticmethod
    def forward(ctx: Any, extra: int | None, weights: Tensor, *state: Tensor) -> Any:
        ctx.weights = weights
        if extra is not None:
            ctx.save_for_backward(*state, torch.empty(extra, dtype=torch.uint8))
        return tuple(torch.empty_like(x) for x in state)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        _ = ctx.saved_tensors  # makes a checkpoint around several blocks recompute them
        return None, torch.empty_like(ctx.weights), *map(torch.empty_like, gradients)


class _Run:
    """What the stand-ins of one trace share."""

    def __init__(self, offload: bool) -> None:
        self.meter = TensorMeter()
        self.offload = offload
        self.offloaded = 0
        self.kept: dict[tuple[Any, ...], int] = {}

    def bytes_kept(self, block: nn.Module, inputs: tuple[Tensor, ...], recompute: bool) -> int:
        """What a real block keeps for the backward pass, beside its inputs and outputs."""
        meter = self.meter
        copies = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        before, peaks = meter.live, (meter.peak, meter.peak_with_gradients)
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            outputs = block(*copies, recompute=recompute)
        meter.peak, meter.peak_with_gradients = peaks
        return meter.live - before - size_of(*outputs)


class _StandIn(nn.Module):
    def __init__(self, block: nn.Module, run: _Run) -> None:
        super().__init__()
        trained = trainable_bytes(block)
        self.weights = nn.Parameter(torch.empty(trained // 4), requires_grad=trained > 0)
        self._real = (block, run)  # in a tuple, so that the block is no submodule

    def forward(self, *inputs: Tensor, recompute: bool) -> tuple[Tensor, ...]:
        state = inputs[: len(inputs) // 2]  # a mask follows for each
        needs_gradient = [x.requires_grad for x in (self.weights, *state)]
        if not (torch.is_grad_enabled() and any(needs_gradient)):
            return state
        block, run = self._real
        key = (recompute, self.weights.shape, *needs_gradient, *(x.shape for x in state))
        if key not in run.kept:
            run.kept[key] = run.bytes_kept(block, inputs, recompute)
        if recompute and run.offload:
            run.offloaded += run.kept[key] + size_of(*state)
            return _Keep.apply(None, self.weights, *state)
        return _Keep.apply(run.kept[key], self.weights, *state)


def _shorten_(stack: Stack, run: _Run) -> None:
    """Blocks that are frozen alike share one real block to measure."""
    examples: dict[int, nn.Module] = {}
    for index, block in enumerate(list(stack.blocks)[:-1]):
        example = examples.setdefault(trainable_bytes(block), block)
        stack.blocks[index] = _StandIn(example, run)
    for example in examples.values():
        _make_fake_(example)


@contextmanager
def _like_device(device_type: str) -> Iterator[None]:
    """Fake tensors live on the CPU, whose tiles the losses would choose for any device."""
    pairs, collecting = loss_tiles.CPU_PAIRS, gc.isenabled()
    if device_type != "cpu":
        loss_tiles.CPU_PAIRS = loss_tiles.ACCELERATOR_PAIRS
    gc.disable()  # or the result would depend on when the collector happens to run
    try:
        with FakeTensorMode(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            yield
    finally:
        loss_tiles.CPU_PAIRS = pairs
        if collecting:
            gc.enable()


def policy_on(device_type: str, policy: ExecutionPolicy) -> ExecutionPolicy:
    """The policy with the back end and the tile size that a device would choose written out."""
    return replace(
        policy,
        backend=candidates(device_type)[0] if policy.backend == "auto" else policy.backend,
        tile_bytes=policy.tile_bytes or tile_bytes(torch.device(device_type)),
    )


def trace(
    config: ConfigDict,
    policy: ExecutionPolicy,
    shape: Shape,
    device_type: str,
    *,
    train: bool,
    shorten: bool = True,
) -> Trace:
    """Measure one training step, or one prediction. Without `shorten`, every block runs."""
    model, run = empty_network(config, train), _Run(policy.offload_activations)
    plain = replace(policy, compile=False, autotune=False, offload_activations=False)
    set_policy(model, policy_on(device_type, plain))
    with _like_device(device_type), torch.set_grad_enabled(train):
        for stack in [module for module in model.modules() if isinstance(module, Stack)]:
            if shorten:
                _shorten_(stack, run)
        _make_fake_(model)
        run.meter.set_gradients_apart(model.parameters())
        batch = synthetic_batch(config, shape, labels=train)
        run.meter.count(*batch.values())
        with run.meter:
            _step(model, config, batch)
    return Trace(run.meter.peak, run.meter.peak_with_gradients, run.offloaded)


def _step(model: AlphaFold, config: ConfigDict, batch: dict[str, Tensor]) -> None:
    first_passes = select_pass(batch, slice(PASSES_TRACED))
    if model.training:
        AlphaFoldLoss(config.loss)(model(first_passes), select_pass(batch, -1)).backward()
    else:
        model(first_passes)
