"""DeepSpeed ZeRO stages 1 and 2, with or without optimizer offload.

The engine averages and shards, in fp32. Autocast is the model's; loss scaling, clipping and the
non-finite guard are ours, on the engine's own shard of the gradient. Nothing is compiled.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn, optim

from openfold.errors import InputError
from openfold.training.objective import Objective
from openfold.training.optimizers.adam import MOMENTS, FusedAdam, squared_norm
from openfold.training.optimizers.muon import Muon, orthogonalized_
from openfold.training.optimizers.strategies import (
    Moments,
    OptimizerFactory,
    OptimizerState,
    Strategy,
)
from openfold.training.planning.deepspeed_config import DeepSpeedConfig
from openfold.training.ranks.group import Ranks

_OURS = (FusedAdam, Muon)
_ELEMENTWISE = (
    optim.Adam,
    optim.AdamW,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.SGD,
)


class Zero(Strategy):
    def __init__(
        self,
        objective: Objective,
        settings: ConfigDict,
        ranks: Ranks,
        accumulation: int,
        deepspeed_config: DeepSpeedConfig,
        batch_size: int,
        factory: OptimizerFactory | None = None,
    ) -> None:
        self._config, self._batch_size = deepspeed_config, batch_size
        self.description = deepspeed_config.description
        super().__init__(objective, settings, ranks, accumulation, factory)

    @property
    def is_sharded(self) -> bool:
        return self.ranks.world_size > 1

    def wrap(self, objective: nn.Module) -> nn.Module:
        if type(self.optimizer) not in _OURS + _ELEMENTWISE:
            names = ", ".join(kind.__name__ for kind in _ELEMENTWISE)
            raise InputError(
                f"ZeRO hands the optimizer one flat shard, which is only known to suit {names} "
                f"of torch.optim. Train with {self.own_optimizer} without {self._config.path}."
            )
        deepspeed = _import_deepspeed(self.ranks.device)
        if isinstance(self.optimizer, Muon):
            self.optimizer.orthogonalizer = self._orthogonalize_shard
        size = sum(p.numel() for p in self.parameters.values())
        config = self._config.for_engine(self._batch_size, self.accumulation, size)
        try:
            self._engine, *_ = deepspeed.initialize(
                model=objective, optimizer=self.optimizer, config=config
            )
        except (ValueError, AssertionError) as error:  # how DeepSpeed refuses a setting
            raise InputError(f"DeepSpeed refuses {self._config.path}: {error}") from error
        return self._engine

    def backward(self, loss: Tensor, loss_scale: float, *, last: bool) -> None:
        self._engine.backward(loss * loss_scale)  # it divides by the number of micro-batches
        if not last:
            self._engine.step()  # only counts the micro-batch

    def gradients(self) -> list[Tensor]:
        """DeepSpeed has no public way to a rank's shard between its backward and its step."""
        zero = self._engine.optimizer
        if self._config.offload_optimizer:
            torch.get_device_module(self.ranks.device).synchronize()  # the copies to the host
            return [shard.grad for shard in zero.single_partition_of_fp32_groups]
        return [part for group in zero.averaged_gradients.values() for part in group]

    def step(self) -> None:
        self._engine.step()
        if self._engine.optimizer.overflow:
            raise RuntimeError("DeepSpeed dropped a gradient that the guard had found finite.")

    def skip(self) -> None:
        """The engine's step is what clears its buffers, so it runs around no update."""
        self.optimizer.step = lambda: None
        try:
            self._engine.step()
        finally:
            del self.optimizer.step

    def share_of_squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return squared_norm(gradients)

    @torch.no_grad()
    def moments(self) -> Moments:
        return {key: self._gather(key, self._with_moment(key)) for key in MOMENTS}

    def _gather(self, key: str, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        shards = {p: self._shard_state(p).get(key) for p in parameters.values()}
        return dict(zip(parameters, self._wholes(shards, torch.device("cpu")), strict=True))

    def _wholes(self, shards: Mapping[Any, Tensor | None], device: torch.device) -> list[Tensor]:
        """One collective for all these parameters: each rank fills in its part of a zero buffer."""
        sizes = [p.numel() for p in shards]
        flat = torch.zeros(sum(sizes), device=self.ranks.device)
        for (parameter, shard), whole in zip(shards.items(), flat.split(sizes), strict=True):
            for part, piece in _owned(parameter, shard, whole):
                part.copy_(piece)
        wholes = self.ranks.sum_(flat).to(device).split(sizes)
        return [whole.view(p.shape) for p, whole in zip(shards, wholes, strict=True)]

    def _orthogonalize_shard(
        self, group: dict[str, Any], shards: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Muon needs whole matrices. Each rank makes all the updates, and keeps its part."""
        flats = self._engine.optimizer.single_partition_of_fp32_groups
        members = [p for p, at in self._group_of.items() if flats[at] is group["params"][0]]
        updates = orthogonalized_(self._wholes(dict.fromkeys(members, *shards), self.ranks.device))
        for parameter, update in zip(members, updates, strict=True):
            for part, piece in _owned(parameter, shards[0], update.view(-1)):
                piece.copy_(part)
        return shards

    def load_moment(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        shard = self._shard_state(parameter).get(key)
        for part, piece in _owned(parameter, shard, value.reshape(-1)):
            piece.copy_(part)

    @torch.no_grad()
    def optimizer_state(self) -> OptimizerState:
        """What has a shard's shape is gathered. The rest, such as a count, is each group's own."""
        state: OptimizerState = {name: {} for name in self.parameters}
        shards = [self._shard_state(parameter) for parameter in self.parameters.values()]
        for key in sorted({key for shard in shards for key, x in shard.items() if _is_sharded(x)}):
            for name, whole in self._gather(key, self.parameters).items():
                state[name][key] = whole
        for own, shard in zip(state.values(), shards, strict=True):
            for key in own.keys() - shard.keys():
                del own[key]
            own |= {key: x for key, x in shard.items() if not _is_sharded(x)}
        return state

    @torch.no_grad()
    def load_optimizer_state(self, saved: OptimizerState) -> None:
        known = {p: saved[name] for name, p in self.parameters.items() if name in saved}
        blank: dict[Any, dict[str, Any]] = {}
        for parameter, state in known.items():
            flat = self._shard_of(parameter)
            for key in state.keys() - blank.setdefault(flat, {}).keys():
                blank[flat][key] = torch.zeros_like(flat) if _is_sharded(state[key]) else state[key]
        self._set_state(blank)
        for parameter, state in known.items():
            for key, value in state.items():
                if _is_sharded(value):
                    self.load_moment(parameter, key, value)

    def _shard_of(self, parameter: nn.Parameter) -> Tensor:
        return self.optimizer.param_groups[self._group_of[parameter]]["params"][0]

    def _shard_state(self, parameter: nn.Parameter) -> dict[str, Any]:
        return self.optimizer.state.get(self._shard_of(parameter), {})


def _owned(parameter: Any, shard: Tensor | None, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The part of `whole` that this rank owns, if any, and its place in the rank's shard.

    DeepSpeed's safe_get and safe_set functions read the same mapping, but they take one
    collective for each parameter, and do not work before the first update.
    """
    mapping = parameter._hp_mapping
    if mapping is None or shard is None:
        return []
    inside, sharded = mapping.lp_fragment_address, mapping.hp_fragment_address
    part = whole.narrow(0, inside.start, inside.numel)
    return [(part, shard.narrow(0, sharded.start, sharded.numel))]


def _is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _import_deepspeed(device: torch.device) -> Any:
    if device.type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"  # also on a machine that has GPUs
    import deepspeed

    # Or DeepSpeed compiles a shared-memory all-reduce for CPU ranks; gloo needs no build.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed goes by the exact class, and would call these untested.
    deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS.extend(_OURS + _ELEMENTWISE)
    warnings.filterwarnings("ignore", ".*torch.distributed.* is deprecated", FutureWarning)
    return deepspeed
