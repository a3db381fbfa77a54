"""Muon (Jordan et al. 2024) for the hidden matrices, and Adam for all else."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from ml_collections import ConfigDict
from torch import Tensor

from openfold.training.optimizers.adam import FusedAdam

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
# The size of Adam's updates, so that one rate and one decay suit both (Liu et al. 2025).
_UPDATE_RMS = 0.2
_SMALLEST_NORM = 1e-12

Orthogonalizer = Callable[[dict[str, Any], Sequence[Tensor]], Sequence[Tensor]]


class Muon(FusedAdam):
    """Takes the groups that are marked `orthogonal`. Their one moment is the momentum.

    torch's own Muon launches its kernels once for each matrix, in bf16, and cannot work on a
    shard. Here the blocks' matrices of one shape go together.
    """

    def __init__(self, groups: Iterable[Any], settings: ConfigDict) -> None:
        super().__init__(groups, settings)
        self.momentum = settings.muon.momentum
        # ZeRO replaces it, since there a group is one flat shard.
        self.orthogonalizer: Orthogonalizer | None = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in groups:
            if group["orthogonal"]:
                self._update(group)
        # Adam sees only its own. Gradients stay, since ZeRO's offloading reuses their memory.
        self.param_groups = [group for group in groups if not group["orthogonal"]]
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups

    def _update(self, group: dict[str, Any]) -> None:
        tensors = group["params"]
        gradients = [tensor.grad for tensor in tensors]
        momenta = [self.state[tensor]["exp_avg"] for tensor in tensors]
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        torch._foreach_lerp_(gradients, momenta, self.momentum)  # Nesterov's look ahead
        sharded = self.orthogonalizer
        updates = sharded(group, gradients) if sharded else orthogonalized_(gradients)
        if group["weight_decay"]:
            torch._foreach_mul_(tensors, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(tensors, list(updates), alpha=-group["lr"])


def orthogonalized_(matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    """Replace each by its Muon update."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for shape, alike in by_shape.items():
        updates = _newton_schulz(torch.stack(alike)) * (_UPDATE_RMS * math.sqrt(max(shape)))
        torch._foreach_copy_(alike, updates.unbind())
    return matrices


def _newton_schulz(x: Float[Tensor, "matrix rows columns"]) -> Float[Tensor, "matrix rows columns"]:
    """Move every singular value that is not tiny to about 1."""
    if x.shape[1] > x.shape[2]:
        return _newton_schulz(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(_SMALLEST_NORM)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
