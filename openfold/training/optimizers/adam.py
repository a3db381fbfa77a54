"""The default optimizer, and the norm of a gradient."""

from collections.abc import Iterable, Sequence

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")
_LONGEST_SUM = 1 << 18


class FusedAdam(torch.optim.Adam):
    """Over whole parameters or, under ZeRO, over this rank's flat shard of them."""

    def __init__(self, parameters: Iterable[nn.Parameter], settings: ConfigDict) -> None:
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
        return self.param_groups[0]["params"]

    def set_rate(self, rate: float) -> None:
        self.param_groups[0]["lr"] = rate

    def reset_state(self, updates: int) -> None:
        """Zero moments for every tensor, as if `updates` updates had been made."""
        for tensor in self.tensors:
            step = torch.tensor(float(updates), device=tensor.device)
            self.state[tensor] = {"step": step} | {key: torch.zeros_like(tensor) for key in MOMENTS}


def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The sum of squares, in double precision, on the gradients' device."""
    parts: list[Tensor] = []
    for x in gradients:  # A shard has millions of numbers, which fp32 sums badly in one go.
        parts += x.reshape(-1).split(_LONGEST_SUM) if x.numel() > 4 * _LONGEST_SUM else [x]
    return torch.stack(torch._foreach_norm(parts)).double().square().sum()
