"""From when the update asked a gate, inside `optimizer.step`, whether and how to go ahead."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from openfold.training.optimizers.adam import FusedAdam

# Takes this rank's gradients, or None if they are already known to be bad. Returns the factor
# that unscales and clips them, or None to leave the update out.
Gate = Callable[[Sequence[Tensor] | None], float | None]


class GatedAdam(FusedAdam):
    gate: Gate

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


def update(self: Any, gate: Gate) -> None:
    """`Strategy.update`: call `gate` once, update if it says so, and clear the gradients."""
    gradients = self.gradients()
    factor = gate(gradients)
    if factor is None:
        self.skip()
    else:
        torch._foreach_mul_(gradients, factor)
        self.step()


def accumulate(self: Any, batch: Any, loss_scale: float, *, last: bool) -> Any:
    """`Strategy.accumulate`: the forward and the backward pass of one micro-batch."""
    loss, values = self.forward(batch, last=last)
    self.backward(loss, loss_scale, last=last)
    return values
