"""Upstream's moving average: a dict of tensors. The trainer's own is in training/ema.py."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


class ExponentialMovingAverage:
    """`params` follows a model's state dict: params = decay * params + (1 - decay) * state."""

    params: OrderedDict[str, torch.Tensor]

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.load_state_dict({"params": model.state_dict(), "decay": decay})

    def to(self, device: torch.device | str) -> None:
        self.params = OrderedDict((name, t.to(device)) for name, t in self.params.items())
        self.device = torch.device(device)

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        for name, value in model.state_dict().items():
            average = self.params[name]
            if average.is_floating_point():
                average.lerp_(value.to(average), 1 - self.decay)
            else:  # a counter or an index
                average.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {"params": self.params, "decay": self.decay}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.decay = state_dict["decay"]
        self.params = OrderedDict((name, _copy(t)) for name, t in state_dict["params"].items())
        self.device = next(iter(self.params.values())).device


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """In 16 bits, a step of a thousandth would round to nothing."""
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to(torch.float32 if narrow else tensor.dtype, copy=True)
