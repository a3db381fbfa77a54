"""Cheap replacements for all but the last block of a stack, for tracing on fake tensors.

Tracing 48 blocks would take minutes, and they are all alike. A stand-in keeps as many bytes for
the backward pass as a real block was measured to, and gives as many bytes of gradients.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from openfold.execution.packing import sharing_weights
from openfold.execution.report import edits_in
from openfold.execution.sharding.tensor import Sharded
from openfold.execution.stacks import run_block
from openfold.memory.meters import TensorMeter, size_of, trainable_bytes
from openfold.memory.shortcuts import FakeMeter
from openfold.model.stack import Stack
from openfold.ops.policy import PolicyModule, set_policy
from openfold.ops.wrapped import local


@dataclass
class Ledger:
    """What the stand-ins share during one trace."""

    meter: TensorMeter = field(default_factory=FakeMeter)
    offload: bool = False
    offloaded: int = 0
    kept: dict[tuple[Any, ...], int] = field(default_factory=dict)

    def restart(self, offload: bool) -> None:
        self.meter, self.offload, self.offloaded, self.kept = FakeMeter(), offload, 0, {}


def make_fake_(root: nn.Module) -> None:
    """Replace meta parameters and buffers. Call it under the fake mode."""
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old.is_meta:
                new = torch.empty(old.shape, dtype=old.dtype)
                setattr(module, name, nn.Parameter(new, old.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        for name, constant in list(vars(module).items()):
            if isinstance(constant, Tensor) and constant.is_meta:
                setattr(module, name, torch.empty(constant.shape, dtype=constant.dtype))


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


class _StandIn(PolicyModule):
    def __init__(self, example: nn.Module, trained: int, ledger: Ledger) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.empty(trained // 4), requires_grad=trained > 0)
        self._example = (example,)  # wrapped, or its parameters would be this module's too
        self._ledger = ledger

    def forward(self, *inputs: Tensor, recompute: bool) -> tuple[Tensor, ...]:
        state, ledger = inputs[: len(inputs) // 2], self._ledger  # a mask follows for each
        needs_gradient = [x.requires_grad for x in (self.weights, *state)]
        if not (torch.is_grad_enabled() and any(needs_gradient)):
            return state
        key = (self._example, recompute, *needs_gradient, *(x.shape for x in state))
        if key not in ledger.kept:
            ledger.kept[key] = self._measure(inputs, recompute)
        extra: int | None = ledger.kept[key]
        if recompute and ledger.offload:
            ledger.offloaded += ledger.kept[key] + size_of(*map(local, state))
            extra = None
        parts = zip(state, _Keep.apply(extra, self.weights, *map(local, state)), strict=True)
        return tuple(x.like(part) if isinstance(x, Sharded) else part for x, part in parts)

    def _measure(self, inputs: tuple[Tensor, ...], recompute: bool) -> int:
        """What a real block keeps for the backward pass, beside its inputs and outputs."""
        meter, (example,) = self._ledger.meter, self._example
        set_policy(example, self.policy)
        copies = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        before = meter.live
        # These hooks hide the measurement from a checkpoint that may be open around it.
        hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with hidden, sharing_weights(self.policy):
            outputs = run_block(example, *copies, recompute=recompute)
        return meter.live - before - size_of(*map(local, outputs))


def shorten_(stack: Stack, ledger: Ledger) -> None:
    """Blocks that are frozen and edited alike share one real block to measure."""
    examples: dict[tuple[Any, ...], nn.Module] = {}
    for index, block in enumerate(list(stack.blocks)[:-1]):
        trained = trainable_bytes(block)
        example = examples.setdefault((trained, *edits_in(block)), block)
        stack.blocks[index] = _StandIn(example, trained, ledger)
    for example in examples.values():
        make_fake_(example)
