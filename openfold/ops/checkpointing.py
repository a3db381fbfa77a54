"""Running a stack of blocks with as much recomputation as the policy asks for."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from openfold.ops.policy import ExecutionPolicy

State = tuple[Tensor, ...]
# One graph for each kind of block, with and without gradients, for each shape.
_COMPILED_VARIANTS = 256


def recomputed(function: Callable[..., Any], *inputs: Tensor | None, enabled: bool = True) -> Any:
    """Call `function`, keeping only its inputs for backward."""
    return checkpoint(function, *inputs, use_reentrant=False) if enabled else function(*inputs)


def checkpointed_blocks(policy: ExecutionPolicy, blocks: int) -> int:
    """How many of a stack's first blocks are recomputed in backward."""
    if policy.blocks_per_ckpt is None:
        return 0
    return math.ceil(round(policy.checkpointed_share * blocks, 6))


class _HostOffload(torch.autograd.graph.saved_tensors_hooks):
    """Moves saved tensors to the host, once each however often they are saved."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        super().__init__(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> tuple[torch.device, Tensor]:
        known = self._copies.get(id(tensor))
        if known is None or known[0]() is not tensor:
            pinned = tensor.is_cuda
            copy = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
            known = weakref.ref(tensor), copy.copy_(tensor.detach(), non_blocking=pinned)
            self._copies[id(tensor)] = known
        return tensor.device, known[1]

    @staticmethod
    def _unpack(packed: tuple[torch.device, Tensor]) -> Tensor:
        return packed[1].to(packed[0], non_blocking=True)

    def __exit__(self, *error: object) -> None:
        self._copies.clear()
        super().__exit__(*error)


def _call_block(block: nn.Module, recompute: bool, *tensors: Tensor) -> State:
    return block(*tensors, recompute=recompute)


@cache
def _compiled_call() -> Callable[..., State]:
    """Blocks of one kind share a graph, because their parameters are inputs to it.

    Sizes are fixed: symbolic ones make tracing several times slower, and tile loops pin them.
    """
    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _COMPILED_VARIANTS)
    return torch.compile(_call_block, dynamic=False)


def run_blocks(
    blocks: Sequence[nn.Module], state: State, masks: State, policy: ExecutionPolicy
) -> State:
    """Thread `state` through blocks that are called as `block(*state, *masks, recompute=)`."""
    call = _compiled_call() if policy.compile else _call_block

    def run(group: Sequence[nn.Module], recompute: bool, *tensors: Tensor) -> State:
        for block in group:
            tensors = call(block, recompute, *tensors, *masks)
        return tensors

    count = checkpointed_blocks(policy, len(blocks)) if torch.is_grad_enabled() else 0
    size = policy.blocks_per_ckpt or 1
    storage: AbstractContextManager[Any] = nullcontext()
    if count and policy.offload_activations:
        storage = _HostOffload()
    with storage:
        for start in range(0, count, size):
            group = blocks[start : min(start + size, count)]
            # A lone block checkpoints itself, in parts, which needs less memory in backward.
            alone = len(group) == 1
            state = recomputed(partial(run, group, alone), *state, enabled=not alone)
    for block in blocks[count:]:
        state = call(block, False, *state, *masks)
    return state
