"""What the layers and their helpers offered while they only gathered weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils.checkpoint import checkpoint

from openfold.compat.retired import sublayers
from openfold.execution.fusions.sublayers import attention_weights
from openfold.execution.kernels.arguments import Residual
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.tiling import one_batch_axis, tiling_for


def attend(
    self: Any,
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    norm: Any,
    policy: ExecutionPolicy,
    residual: Residual | None,
) -> Tensor:
    """Gated self-attention within each row of [*batch, rows, length, channel]."""
    if mask is not None:
        mask = one_batch_axis(mask.expand(x.shape[:-1]), 2)
    rows, weights = one_batch_axis(x, 3), attention_weights(norm, self)
    result = sublayers.attention(rows, mask, bias, weights, self.no_heads, policy, residual)
    return result.view(x.shape)


def policy_with(self: Any, chunk_size: int | None) -> ExecutionPolicy:
    return self.policy if chunk_size is None else replace(self.policy, chunk_size=chunk_size)


def residual(self: Any, x: Tensor, dropout: float = 0.0) -> Residual:
    """The connection around a sublayer. Without gradients it may overwrite `x`."""
    return Residual(self.dropout_factors(x, dropout, -3), overwrite=not torch.is_grad_enabled())


def map_rows(
    function: Callable[..., Tensor], policy: ExecutionPolicy, row_bytes: int, *inputs: Tensor
) -> Tensor:
    """Apply `function` to runs of axis 1 of the inputs, recomputing each run in backward."""
    most = tiling_for(policy, inputs[0].device).rows(row_bytes)
    if policy.backend == "reference" or most >= inputs[0].shape[1]:
        return function(*inputs)
    runs = list(zip(*(tensor.split(most, 1) for tensor in inputs), strict=True))
    if torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    if policy.first_tiles_only and isinstance(inputs[0], FakeTensor):
        first = function(*runs[0])
        rest = first.new_empty((len(first), inputs[0].shape[1] - most, *first.shape[2:]))
        return torch.cat([first, rest], 1)
    return torch.cat([function(*run) for run in runs], 1)
