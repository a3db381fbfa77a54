"""The exponential moving average of the weights (supplement, section 1.11.7)."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


class WeightAverage:
    """The average, kept as a second network so that validation never touches the first.

    Frozen parameters are shared between the two. The average starts at the weights that
    `model` has now, so build it after loading them.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        frozen = {id(p): p for p in model.parameters() if not p.requires_grad}
        self.model = copy.deepcopy(model, frozen).eval()
        self._sources = [p for p in model.parameters() if p.requires_grad]
        self._averages = [p for p in self.model.parameters() if p.requires_grad]
        self.model.requires_grad_(False)
        self._trained, self._buffer_names = model, [name for name, _ in model.named_buffers()]

    @torch.no_grad()
    def update(self) -> None:
        torch._foreach_lerp_(list(self._averages), list(self._sources), 1 - self.decay)
        for name in self._buffer_names:  # such as a norm's running statistics
            self.model.get_buffer(name).copy_(self._trained.get_buffer(name))

    def state_dict(self) -> dict[str, Any]:
        return {"params": self.model.state_dict(), "decay": self.decay}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the averages. The decay is a setting and stays as it is."""
        names = {id(p): name for name, p in self.model.named_parameters()}
        for average in self._averages:
            average.copy_(state["params"][names[id(average)]])
