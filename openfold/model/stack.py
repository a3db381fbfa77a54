"""What the Evoformer, extra-MSA and template stacks share."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from openfold.model.primitives import one_batch_axis
from openfold.ops.backends import remember_backend
from openfold.ops.checkpointing import State, run_blocks
from openfold.ops.matmul import is_concrete
from openfold.ops.padding import without_padding
from openfold.ops.policy import PolicyModule, set_policy
from openfold.ops.precision import compute_dtype, compute_precision, to_compute
from openfold.ops.selfcheck import resolve_backend
from openfold.settings.legacy import accept_if_meaningless


def accept_upstream_options(owner: nn.Module, options: dict[str, Any]) -> None:
    """Take the arguments that upstream's configs hold for a module, and refuse any other."""
    for name, value in options.items():
        if not accept_if_meaningless(f"model.{type(owner).__name__}.{name}", value):
            raise TypeError(f"{type(owner).__name__} got an unexpected argument {name!r}")


class Stack(PolicyModule):
    def __init__(self, blocks: Iterable[nn.Module], upstream_options: dict[str, Any]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        blocks_per_ckpt = upstream_options.pop("blocks_per_ckpt", None)
        if upstream_options.pop("ckpt", False) or blocks_per_ckpt:
            set_policy(self, replace(self.policy, blocks_per_ckpt=blocks_per_ckpt or 1))
        accept_upstream_options(self, upstream_options)

    def run(self, state: State, masks: State, chunk_size: int | None = None) -> State:
        """Run the blocks on tensors with any leading axes. The caller's tensors are left alone."""
        if chunk_size not in (None, self.policy.chunk_size):
            # It stays set, because recomputation runs after this call has returned.
            set_policy(self, replace(self.policy, chunk_size=chunk_size))
        with compute_precision(self.policy, state[0].device):
            self._check_backend(state[0])
            copy = not torch.is_grad_enabled()  # the blocks then work in place
            results = without_padding(
                partial(run_blocks, list(self.blocks), policy=self.policy),
                tuple(one_batch_axis(to_compute(x, copy).contiguous(), 3) for x in state),
                tuple(one_batch_axis(mask, 2) for mask in masks),
                self.policy,
            )
        return tuple(result.view(x.shape) for result, x in zip(results, state, strict=True))

    def _check_backend(self, x: Tensor) -> None:
        if is_concrete(x):
            dtype = compute_dtype(x)
            backend = resolve_backend(self.policy.backend, x.device, dtype)
            if self.policy.backend == "auto":
                remember_backend(x.device, dtype, backend)
