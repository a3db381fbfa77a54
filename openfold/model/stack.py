"""What the Evoformer, extra-MSA and template stacks share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from openfold.execution.padding import State
from openfold.execution.sharding.group import Shardable
from openfold.execution.stacks import run_stack
from openfold.ops.policy import PolicyModule, set_policy
from openfold.ops.precision import compute_precision, to_compute
from openfold.ops.tiling import one_batch_axis
from openfold.settings.legacy import accept_if_meaningless


def accept_upstream_options(owner: nn.Module, options: dict[str, Any]) -> None:
    """Take the arguments that upstream's configs hold for a module, and refuse any other."""
    for name, value in options.items():
        if not accept_if_meaningless(f"model.{type(owner).__name__}.{name}", value):
            raise TypeError(f"{type(owner).__name__} got an unexpected argument {name!r}")


class Stack(PolicyModule, Shardable):
    def __init__(self, blocks: Iterable[nn.Module], upstream_options: dict[str, Any]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        blocks_per_ckpt = upstream_options.pop("blocks_per_ckpt", None)
        if upstream_options.pop("ckpt", False) or blocks_per_ckpt:
            set_policy(self, replace(self.policy, blocks_per_ckpt=blocks_per_ckpt or 1))
        accept_upstream_options(self, upstream_options)

    def run(self, state: State, masks: State) -> State:
        """`for block in self.blocks: state = block(*state, *masks)`, with any leading axes."""
        with compute_precision(self.policy, state[0].device):
            results = run_stack(
                list(self.blocks),
                tuple(one_batch_axis(to_compute(x).contiguous(), 3) for x in state),
                tuple(one_batch_axis(mask, 2) for mask in masks),
                self.policy,
                self.shards,
            )
        return tuple(
            result.reshape(*x.shape[:-3], *result.shape[1:])
            for result, x in zip(results, state, strict=True)
        )
