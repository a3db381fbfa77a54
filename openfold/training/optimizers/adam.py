"""The default optimizer, and the norm of a gradient."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")
_LONGEST_SUM = 1 << 18


class FusedAdam(torch.optim.Adam):
    """Over whole parameters or, under ZeRO, over this rank's flat shard of them."""

    def __init__(self, parameters: Iterable[Any], settings: ConfigDict) -> None:
        super().__init__(
            parameters,
            lr=settings.learning_rate,
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            decoupled_weight_decay=True,
            fused=True,
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for group in self.param_groups for tensor in group["params"]]

    def set_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate * group.get("rate_factor", 1.0)

    def reset_state(self, updates: int) -> None:
        """Zero moments for every tensor, as if `updates` updates had been made."""
        for group in self.param_groups:
            for tensor in group["params"]:
                moments = {key: torch.zeros_like(tensor) for key in moments_of(group)}
                step = torch.tensor(float(updates), device=tensor.device)
                self.state[tensor] = {"step": step} | moments


def moments_of(group: dict[str, Any]) -> tuple[str, ...]:
    return MOMENTS[:1] if group.get("orthogonal") else MOMENTS


def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The sum of squares, in double precision, on the gradients' device."""
    parts: list[Tensor] = []
    for x in gradients:  # A shard has millions of numbers, which fp32 sums badly in one go.
        parts += x.reshape(-1).split(_LONGEST_SUM) if x.numel() > 4 * _LONGEST_SUM else [x]
    return torch.stack(torch._foreach_norm(parts)).double().square().sum()
