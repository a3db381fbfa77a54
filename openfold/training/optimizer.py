"""Adam that asks before each update, so that guard and clipping are the same in all strategies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")

# Takes this rank's gradients, or None if they are already known to be bad. Returns the factor
# that unscales and clips them, or None to leave the update out.
Gate = Callable[[Sequence[Tensor] | None], float | None]


class GatedAdam(torch.optim.Adam):
    """Fused Adam over whole parameters or, under ZeRO, over this rank's flat shard of them."""

    gate: Gate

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

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        gradients = []
        for tensor in self.tensors:
            if tensor.grad is None:  # no loss reaches it: ZeRO gives zeros, so everyone does
                tensor.grad = torch.zeros_like(tensor)
            gradients.append(tensor.grad)
        factor = self.gate(gradients)
        if factor is None:
            return
        if factor != 1.0:
            torch._foreach_mul_(gradients, factor)
        super().step()


def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The sum of squares, in double precision, on the gradients' device."""
    if len(gradients) == 1:  # a shard of millions of numbers, which fp32 sums badly in one go
        gradients = gradients[0].reshape(-1).split(1 << 18)
    return torch.stack(torch._foreach_norm(list(gradients))).double().square().sum()
