"""How gradients are averaged and where the optimizer's state lives: one device, or DDP."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from openfold.errors import InputError
from openfold.features import Batch
from openfold.training.objective import Objective, SampleValues
from openfold.training.optimizers.adam import MOMENTS, FusedAdam, moments_of, squared_norm
from openfold.training.optimizers.clipping import ClippedPerSample
from openfold.training.optimizers.groups import build_optimizer
from openfold.training.optimizers.schedule import Schedule
from openfold.training.ranks.group import Ranks
from openfold.weights.names import summarize

Moments = dict[str, dict[str, Tensor]]  # moment -> parameter name -> whole tensor
OptimizerState = dict[str, dict[str, Any]]  # parameter name -> what an optimizer keeps for it
OptimizerFactory = Callable[[nn.Module], torch.optim.Optimizer]


class Strategy:
    """What the training step needs. As it stands, this class trains on one device."""

    description = "one device"

    def __init__(
        self,
        objective: Objective,
        settings: ConfigDict,
        ranks: Ranks,
        accumulation: int,
        factory: OptimizerFactory | None = None,
    ) -> None:
        self.objective, self.ranks = objective, ranks
        self.accumulation = accumulation
        self.extra_losses = objective.loss.extra
        self.parameters = {
            name: p for name, p in objective.model.named_parameters() if p.requires_grad
        }
        self.optimizer: Any = (
            factory(objective.model) if factory else build_optimizer(objective.model, settings)
        )
        # The name of a user's own optimizer. Its state is stored apart from Adam's moments.
        self.own_optimizer = type(self.optimizer).__name__ if factory else None
        self._keep_to_trained_parameters()
        self._peaks = [float(group["lr"]) for group in self.optimizer.param_groups]
        groups = enumerate(self.optimizer.param_groups)
        self._group_of = {p: index for index, group in groups for p in group["params"]}
        self._clips_samples = settings.get("clip_per_sample") and settings.clip_norm is not None
        self.network = self.wrap(
            ClippedPerSample(objective, settings.clip_norm, ranks.shards)
            if self._clips_samples
            else objective
        )
        if isinstance(self.optimizer, FusedAdam):
            self.optimizer.reset_state(0)

    def _keep_to_trained_parameters(self) -> None:
        groups = self.optimizer.param_groups
        for group in groups:
            kept = [index for index, p in enumerate(group["params"]) if p.requires_grad]
            for key in {"params", "param_names"} & group.keys():
                group[key] = [group[key][index] for index in kept]
        groups[:] = [group for group in groups if group["params"]]
        held = {p for group in groups for p in group["params"]}
        if left_out := [name for name, p in self.parameters.items() if p not in held]:
            raise InputError(
                f"The optimizer lacks {summarize(left_out)}. Build it for the network that it is "
                "given, and freeze what should not be trained (finetune.freeze)."
            )

    @property
    def is_sharded(self) -> bool:
        """Whether it takes every rank to gather the optimizer's state."""
        return False

    def wrap(self, objective: nn.Module) -> nn.Module:
        return objective

    def forward(
        self, batch: Batch, *, last: bool, loss_scale: float = 1.0
    ) -> tuple[Tensor, SampleValues]:
        """`last` says that this is the step's last micro-batch."""
        return self.network(batch, loss_scale) if self._clips_samples else self.network(batch)

    def backward(self, loss: Tensor, loss_scale: float, *, last: bool) -> None:
        """Add one micro-batch's share of the step's mean gradient, times `loss_scale`."""
        (loss * (loss_scale / self.accumulation)).backward()

    def gradients(self) -> list[Tensor]:
        """This rank's part of the averaged gradient. `step` uses what is made of it in place."""
        for parameter in self.parameters.values():
            if parameter.grad is None:  # no loss reaches it: ZeRO gives zeros, so everyone does
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in self.parameters.values()]  # type: ignore[misc]

    def set_rates(self, schedule: Schedule, updates: int) -> float:
        """Each group follows the schedule to its own peak.

        Returns the schedule's rate, or that of the first group of a user's own optimizer.
        """
        if not self.own_optimizer:
            self.optimizer.set_rate(rate := schedule.rate(updates))
            return rate
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = replace(schedule, peak=peak).rate(updates)
        return self.optimizer.param_groups[0]["lr"]

    def step(self) -> None:
        """Update the weights and clear the gradients."""
        self.optimizer.step()
        self.optimizer.zero_grad()

    def skip(self) -> None:
        """Clear the gradients without an update. Every rank calls this, or every rank `step`."""
        self.optimizer.zero_grad()

    def share_of_squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """A number whose sum over the ranks is the squared norm of the whole gradient."""
        return squared_norm(gradients) / self.ranks.world_size

    def moments(self) -> Moments:
        """Adam's moments by parameter, whatever the number of ranks. Call it on every rank."""
        state = self.optimizer.state
        return {
            key: {name: state[p][key] for name, p in self._with_moment(key).items()}
            for key in MOMENTS
        }

    def _with_moment(self, key: str) -> dict[str, nn.Parameter]:
        kept = [moments_of(group) for group in self.optimizer.param_groups]
        return {name: p for name, p in self.parameters.items() if key in kept[self._group_of[p]]}

    @torch.no_grad()
    def load_moments(self, moments: Mapping[str, Mapping[str, Tensor]], updates: int) -> None:
        """Parameters that were frozen when the moments were saved start from zero."""
        first, second = MOMENTS
        known = self.parameters.keys() & moments[first].keys()
        if switched := known & (self._with_moment(second).keys() ^ moments[second].keys()):
            raise InputError(
                f"Adam and Muon would trade {summarize(sorted(switched))}, and neither can use "
                "the other's state. Resume with the checkpoint's optimizer.name and "
                "optimizer.muon, or start a new run from its weights (--init_weights)."
            )
        self.optimizer.reset_state(updates)
        for key, saved in moments.items():
            for name in self.parameters.keys() & saved.keys():
                self.load_moment(self.parameters[name], key, saved[name])

    def load_moment(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)

    def optimizer_state(self) -> OptimizerState:
        """The same for a user's own optimizer, whatever it keeps."""
        state = self.optimizer.state
        return {name: dict(state[p]) for name, p in self.parameters.items() if p in state}

    def load_optimizer_state(self, saved: OptimizerState) -> None:
        self._set_state({p: saved[name] for name, p in self.parameters.items() if name in saved})

    def _set_state(self, by_tensor: Mapping[Any, Mapping[str, Any]]) -> None:
        """Through torch, which knows what belongs on the device and in which dtype."""
        tensors = (p for group in self.optimizer.param_groups for p in group["params"])
        state = {
            index: {k: v.clone() if isinstance(v, Tensor) else v for k, v in by_tensor[p].items()}
            for index, p in enumerate(tensors)
            if p in by_tensor
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


class DataParallel(Strategy):
    """PyTorch's DDP: every rank holds everything."""

    description = "DDP"

    def wrap(self, objective: nn.Module) -> nn.Module:
        warnings.filterwarnings(
            "ignore", "`broadcast_buffers` is"
        )  # its successor needs torch 2.13
        # Looking for unused parameters allows for heads of weight 0. It also keeps DDP from
        # rearranging its buckets after the first step, which would change the order of sums
        # between a resumed run and an unbroken one.
        return DistributedDataParallel(
            objective,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
        )

    def forward(
        self, batch: Batch, *, last: bool, loss_scale: float = 1.0
    ) -> tuple[Tensor, SampleValues]:
        assert isinstance(self.network, DistributedDataParallel)
        with nullcontext() if last else self.network.no_sync():  # which the backward pass obeys
            return super().forward(batch, last=last, loss_scale=loss_scale)
