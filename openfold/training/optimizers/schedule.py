"""The learning-rate schedule (supplement, section 1.11.3)."""

from dataclasses import dataclass

from ml_collections import ConfigDict


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then a fixed factor at regular intervals. It has no state to resume."""

    peak: float
    warmup_steps: int
    start_decay_after_n_steps: int
    decay_every_n_steps: int
    decay_factor: float

    @classmethod
    def from_config(cls, optimizer: ConfigDict) -> "Schedule":
        return cls(
            optimizer.learning_rate,
            optimizer.warmup_steps,
            optimizer.start_decay_after_n_steps,
            optimizer.decay_every_n_steps,
            optimizer.decay_factor,
        )

    def rate(self, updates: int) -> float:
        """The rate of the update that follows `updates` applied ones."""
        warmup = min(1.0, (updates + 1) / max(self.warmup_steps, 1))
        decays = (updates - self.start_decay_after_n_steps) // self.decay_every_n_steps + 1
        return self.peak * warmup * self.decay_factor ** max(decays, 0)
