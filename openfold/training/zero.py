"""DeepSpeed ZeRO stages 1 and 2, with or without optimizer offload.

The engine averages and shards, in fp32. Autocast is the model's; loss scaling, clipping and the
non-finite guard are ours, through the optimizer's gate. Nothing is compiled.
"""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from openfold.errors import InputError
from openfold.features import Batch
from openfold.training.deepspeed_config import DeepSpeedConfig
from openfold.training.objective import Objective, SampleValues
from openfold.training.optimizer import MOMENTS, Gate, GatedAdam, squared_norm
from openfold.training.ranks import Ranks
from openfold.training.strategies import Moments, Strategy


class Zero(Strategy):
    def __init__(
        self,
        objective: Objective,
        settings: ConfigDict,
        ranks: Ranks,
        accumulation: int,
        deepspeed_config: DeepSpeedConfig,
        batch_size: int,
    ) -> None:
        self._config, self._batch_size = deepspeed_config, batch_size
        self.description = deepspeed_config.description
        super().__init__(objective, settings, ranks, accumulation)

    def wrap(self, objective: Objective) -> nn.Module:
        deepspeed = _import_deepspeed(self.ranks.device)
        size = sum(p.numel() for p in self.parameters.values())
        config = self._config.for_engine(self._batch_size, self.accumulation, size)
        try:
            self._engine, *_ = deepspeed.initialize(
                model=objective, optimizer=self.optimizer, config=config
            )
        except (ValueError, AssertionError) as error:  # how DeepSpeed refuses a setting
            raise InputError(f"DeepSpeed refuses {self._config.path}: {error}") from error
        return self._engine

    def accumulate(self, batch: Batch, loss_scale: float, *, last: bool) -> SampleValues:
        loss, values = self._engine(batch)
        self._engine.backward(loss * loss_scale)  # it divides by the number of micro-batches
        if not last:
            self._engine.step()  # only counts the micro-batch
        return values

    def update(self, gate: Gate) -> None:
        asked = False

        def ask(gradients: Sequence[Tensor] | None) -> float | None:
            nonlocal asked
            asked = True
            return gate(gradients)

        self.optimizer.gate = ask
        self._engine.step()
        if not asked:  # the engine met a non-finite gradient and dropped it on all ranks
            gate(None)

    def share_of_squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return squared_norm(gradients)

    @torch.no_grad()
    def moments(self) -> Moments:
        return {key: self._gather(key) for key in MOMENTS}

    def _gather(self, key: str) -> dict[str, Tensor]:
        """One collective for a whole moment: each rank fills in its part of a zeroed buffer."""
        sizes = [p.numel() for p in self.parameters.values()]
        flat = torch.zeros(sum(sizes), device=self.ranks.device)
        for parameter, whole in zip(self.parameters.values(), flat.split(sizes), strict=True):
            for part, shard in self._owned(parameter, key, whole):
                part.copy_(shard)
        wholes = self.ranks.sum_(flat).cpu().split(sizes)
        return {
            name: whole.view(p.shape)
            for (name, p), whole in zip(self.parameters.items(), wholes, strict=True)
        }

    def load_moment(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        for part, shard in self._owned(parameter, key, value.reshape(-1)):
            shard.copy_(part)

    def _owned(self, parameter: Any, key: str, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The part of `whole` that this rank owns, if any, and its place in the rank's shard.

        DeepSpeed's safe_get and safe_set functions read the same mapping, but they take one
        collective for each parameter, and do not work before the first update.
        """
        mapping = parameter._hp_mapping
        if mapping is None:
            return []
        inside, sharded = mapping.lp_fragment_address, mapping.hp_fragment_address
        moment = self.optimizer.state[self.optimizer.tensors[0]][key]
        part = whole.narrow(0, inside.start, inside.numel)
        return [(part, moment.narrow(0, sharded.start, sharded.numel))]


def _import_deepspeed(device: torch.device) -> Any:
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"  # also on a machine that has GPUs
    import deepspeed

    # Or DeepSpeed compiles a shared-memory all-reduce for CPU ranks; gloo needs no build.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It is torch's Adam, but DeepSpeed goes by the exact class and would call it untested.
    deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS.append(GatedAdam)
    warnings.filterwarnings("ignore", ".*torch.distributed.* is deprecated", FutureWarning)
    return deepspeed
