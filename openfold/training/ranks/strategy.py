"""Our process group as Lightning sees it: which rank this is, and the collectives for callbacks."""

from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor

from openfold.training.ranks.group import Ranks

T = TypeVar("T")


class RankStrategy(SingleDeviceStrategy):
    def __init__(self, ranks: Ranks, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(ranks.device)
        self._ranks, self._optimizer = ranks, optimizer
        self.global_rank, self.local_rank = ranks.rank, ranks.local_rank
        self.world_size, self.is_distributed = ranks.world_size, ranks.world_size > 1

    @property
    def is_global_zero(self) -> bool:
        return self._ranks.is_first

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        """Not yet: Lightning would move an offloaded optimizer's state to the GPU."""

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        self.optimizers = [self._optimizer]

    def teardown(self) -> None:
        """Lightning would move the network to the host, but the run's end still needs it."""

    def barrier(self, *arguments: Any, **named: Any) -> None:
        self._ranks.wait_for_all()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._ranks.collect(obj if self.global_rank == src else None)[src]  # type: ignore[return-value]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        own = tensor.detach().to(self.root_device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(parts, own)
        return torch.stack(parts)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        name = str(reduce_op or "sum").rpartition(".")[2].lower()
        reductions: dict[str, Any] = {"sum": Tensor.sum, "max": Tensor.amax, "min": Tensor.amin}
        stacked = self.all_gather(tensor)
        return (
            stacked.sum(0) / self.world_size
            if name in ("mean", "avg")
            else reductions[name](stacked, 0)
        )

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return not self._ranks.any(not decision) if all else self._ranks.any(decision)


def tell_loggers_the_rank(rank: int) -> None:
    """Lightning's loggers write on the rank that this calls 0."""
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
