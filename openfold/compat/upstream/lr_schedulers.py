"""AlphaFold's schedule as a PyTorch scheduler, under upstream's name and with its arguments."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from openfold.training.optimizers.schedule import Schedule


class AlphaFoldLRScheduler(LRScheduler):
    """Rises from `base_lr` by `max_lr` over the warm-up, holds `max_lr`, then decays in steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        last_epoch: int = -1,
        verbose: bool = False,  # gone from PyTorch, but callers still pass it
        base_lr: float = 0.0,
        max_lr: float = 0.001,
        warmup_no_steps: int = 1000,
        start_decay_after_n_steps: int = 50000,
        decay_every_n_steps: int = 50000,
        decay_factor: float = 0.95,
    ) -> None:
        if not 0 <= warmup_no_steps <= start_decay_after_n_steps:
            raise ValueError("warmup_no_steps must be from 0 to start_decay_after_n_steps")
        self.base_lr = base_lr
        self.schedule: dict[
            str, Any
        ] = {  # plain values, since a scheduler's attributes are its saved state
            "peak": max_lr,
            "warmup_steps": warmup_no_steps,
            "start_decay_after_n_steps": start_decay_after_n_steps,
            "decay_every_n_steps": decay_every_n_steps,
            "decay_factor": decay_factor,
        }
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        schedule = Schedule(**self.schedule)
        # Upstream's first update has rate 0, where the trainer's is one step up the ramp.
        rate = schedule.rate(self.last_epoch - 1)
        warming = self.last_epoch <= schedule.warmup_steps
        return [rate + self.base_lr * warming for _ in self.optimizer.param_groups]
