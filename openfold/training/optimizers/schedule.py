"""The learning-rate schedule. The default is AlphaFold's (supplement, section 1.11.3)."""

import math
from dataclasses import dataclass

from ml_collections import ConfigDict


@dataclass(frozen=True)
class Schedule:
    """A warm-up, then a decay. It has no state to resume. The fields are those of the config."""

    peak: float
    warmup_steps: int
    start_decay_after_n_steps: int
    decay_every_n_steps: int
    decay_factor: float
    warmup_shape: str = "linear"
    initial_share: float = 0.0
    decay_shape: str = "steps"
    total_steps: int | None = None
    final_share: float = 0.0
    decay_share: float = 0.2

    @classmethod
    def from_config(cls, optimizer: ConfigDict, last_step: int | None = None) -> "Schedule":
        """A smooth decay ends at `last_step`, unless the config says where."""
        return cls(
            optimizer.learning_rate,
            optimizer.warmup_steps,
            optimizer.start_decay_after_n_steps,
            optimizer.decay_every_n_steps,
            optimizer.decay_factor,
            optimizer.warmup_shape,
            optimizer.initial_share,
            optimizer.decay_shape,
            optimizer.total_steps or last_step,
            optimizer.final_share,
            optimizer.decay_share,
        )

    @property
    def has_end(self) -> bool:
        return self.decay_shape not in ("steps", "constant")

    def rate(self, updates: int) -> float:
        """The rate of the update that follows `updates` applied ones."""
        return self.peak * self._warmup(updates + 1) * self._decay(updates)

    def _warmup(self, update: int) -> float:
        if update >= self.warmup_steps:
            return 1.0
        if self.warmup_shape == "log":
            done = math.log(update + 1, self.warmup_steps)
        else:
            done = update / self.warmup_steps
        return self.initial_share + (1 - self.initial_share) * done

    def _decay(self, updates: int) -> float:
        if self.decay_shape == "constant":
            return 1.0
        if self.decay_shape == "steps":
            decays = (updates - self.start_decay_after_n_steps) // self.decay_every_n_steps + 1
            return self.decay_factor ** max(decays, 0)
        if self.total_steps is None:
            raise ValueError(f"A {self.decay_shape} decay needs total_steps.")
        if updates < self.warmup_steps:
            return 1.0
        length = max(1, self.total_steps - self.warmup_steps)
        if self.decay_shape == "wsd":
            length = min(length, max(1, round(self.decay_share * self.total_steps)))
        if self.decay_shape in ("linear", "wsd"):
            left = min(1.0, max(0, self.total_steps - updates) / length)
        else:  # DeepSpeed's cosine is one step ahead of its line
            done = min(1.0, (updates + 1 - self.warmup_steps) / length)
            left = (1 + math.cos(math.pi * done)) / 2
        return self.final_share + (1 - self.final_share) * left
