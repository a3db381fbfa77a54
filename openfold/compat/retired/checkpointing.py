"""`openfold.ops.checkpointing`, from when blocks were told to recompute themselves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from openfold.execution.padding import State
from openfold.execution.stacks import checkpointed_blocks, run_stack
from openfold.ops.policy import ExecutionPolicy

__all__ = ["State", "checkpointed_blocks", "recomputed", "run_blocks"]


def recomputed(function: Callable[..., Any], *inputs: Tensor | None, enabled: bool = True) -> Any:
    """Call `function`, keeping only its inputs for backward."""
    return checkpoint(function, *inputs, use_reentrant=False) if enabled else function(*inputs)


def run_blocks(
    blocks: Sequence[nn.Module], state: State, masks: State, policy: ExecutionPolicy
) -> State:
    return run_stack(blocks, state, masks, replace(policy, skip_padding=False))
