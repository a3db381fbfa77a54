"""Running a stack of blocks with as much recomputation as the policy asks for."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from openfold.execution.compiling import as_policy_says, replays_graphs
from openfold.execution.fusions.blocks import FUSIONS
from openfold.execution.layer import Route, following, observed, recomputed
from openfold.execution.padding import State, without_padding
from openfold.execution.routes import route_of
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.execution.sharding.tensor import COLUMNS, ROWS, checkpointed, spread
from openfold.ops.checking import Place
from openfold.ops.policy import ExecutionPolicy

Step = tuple[Callable[..., State], bool]  # a block's call, and whether it may work in place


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


def _call_block(block: Any, recompute: bool, overwrite: bool, *tensors: Tensor) -> State:
    route = block._route
    if route.direct:
        run = partial(FUSIONS[route.fusion].run, block, recompute=recompute, overwrite=overwrite)
        return observed(block, route, run, *tensors)
    if route.takes_recompute:
        return block(*tensors, recompute=recompute)
    return recomputed(block, block, *tensors) if recompute else block(*tensors)


def run_block(block: nn.Module, *tensors: Tensor, recompute: bool) -> State:
    """One block, as a stack runs it."""
    route = route_of(block, Place.of(tensors[0]))
    return following(block, route, _call_block)(block, recompute, False, *tensors)


def run_stack(
    blocks: Sequence[nn.Module],
    state: State,
    masks: State,
    policy: ExecutionPolicy,
    shards: ShardGroup = ALONE,
) -> State:
    """Thread `state` through blocks that are called as `block(*state, *masks)` and return it.

    Each tensor is [batch, rows, res, channel] and has a mask. The caller's are left alone.
    """
    if torch.compiler.is_compiling():  # a caller's own compiler, which fuses the sums itself
        for index, block in enumerate(blocks):
            if torch.is_grad_enabled() and index < checkpointed_blocks(policy, len(blocks)):
                state = checkpoint(block, *state, *masks, use_reentrant=False)
            else:
                state = block(*state, *masks)
        return state
    routed = [(block, route_of(block, Place.of(state[0]))) for block in blocks]
    run = partial(_run_routed, routed, policy=policy, shards=shards)
    state = _at_rest(state, shards)
    # An edited layer may read the padding, so it gets all of it.
    if all(route.wholly_fused for _, route in routed):
        return without_padding(run, state, masks, policy)
    return run(state, masks)


def _at_rest(state: State, shards: ShardGroup) -> State:
    """An MSA by columns and the pairs by rows, even if an edited block has gathered them."""
    *msa, pair = state
    return *(spread(x, shards, COLUMNS) for x in msa), spread(pair, shards, ROWS)


def _run_routed(
    blocks: Sequence[tuple[nn.Module, Route]],
    state: State,
    masks: State,
    policy: ExecutionPolicy,
    shards: ShardGroup,
) -> State:
    steps: list[Step] = [
        (
            following(block, route, partial(as_policy_says(_call_block, policy, block), block)),
            # A CUDA graph may not write into its inputs.
            route.wholly_fused and not replays_graphs(policy, block),
        )
        for block, route in blocks
    ]

    def run(group: Sequence[Step], recompute: bool, *tensors: Tensor) -> State:
        is_ours = False  # nothing else refers to the tensors, so they may be overwritten
        for call, may_overwrite in group:
            overwrite = may_overwrite and not torch.is_grad_enabled()
            if overwrite and not is_ours:
                tensors = tuple(x.clone() for x in tensors)
            tensors = _at_rest(call(recompute, overwrite, *tensors, *masks), shards)
            is_ours = overwrite
        return tensors

    count = checkpointed_blocks(policy, len(blocks)) if torch.is_grad_enabled() else 0
    size = policy.blocks_per_ckpt or 1
    storage: AbstractContextManager[Any] = nullcontext()
    if count and policy.offload_activations:
        storage = _HostOffload()
    with storage:
        for start in range(0, count, size):
            group = steps[start : min(start + size, count)]
            if len(group) == 1:  # It checkpoints itself, in parts, which needs less in backward.
                state = run(group, True, *state)
            else:
                state = checkpointed(partial(run, group, False), *state)
    return run(steps[count:], False, *state)
