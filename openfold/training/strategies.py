"""How gradients are averaged and where Adam's state lives: one device, or DDP. See also zero.py."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from openfold.features import Batch
from openfold.training.objective import Objective, SampleValues
from openfold.training.optimizer import MOMENTS, Gate, GatedAdam, squared_norm
from openfold.training.ranks import Ranks

Moments = dict[str, dict[str, Tensor]]  # moment -> parameter name -> whole tensor


class Strategy:
    """What the training step needs. As it stands, this class trains on one device."""

    description = "one device"

    def __init__(
        self, objective: Objective, settings: ConfigDict, ranks: Ranks, accumulation: int
    ) -> None:
        self.ranks = ranks
        self.accumulation = accumulation
        self.parameters = {
            name: p for name, p in objective.model.named_parameters() if p.requires_grad
        }
        self.optimizer = GatedAdam(self.parameters.values(), settings)
        self.network = self.wrap(objective)
        self.optimizer.reset_state(0)

    def wrap(self, objective: Objective) -> nn.Module:
        return objective

    def accumulate(self, batch: Batch, loss_scale: float, *, last: bool) -> SampleValues:
        """Add one micro-batch's share of the step's mean gradient, times `loss_scale`."""
        loss, values = self.network(batch)
        (loss * (loss_scale / self.accumulation)).backward()
        return values

    def update(self, gate: Gate) -> None:
        """Call `gate` once on every rank, update if it says so, and clear the gradients."""
        self.optimizer.gate = gate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def share_of_squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """A number whose sum over the ranks is the squared norm of the whole gradient."""
        return squared_norm(gradients) / self.ranks.world_size

    def moments(self) -> Moments:
        """Adam's moments by parameter, whatever the number of ranks. Call it on every rank."""
        state = self.optimizer.state
        return {
            key: {name: state[p][key] for name, p in self.parameters.items()} for key in MOMENTS
        }

    @torch.no_grad()
    def load_moments(self, moments: Mapping[str, Mapping[str, Tensor]], updates: int) -> None:
        """Parameters that were frozen when the moments were saved start from zero."""
        self.optimizer.reset_state(updates)
        for key, saved in moments.items():
            for name in self.parameters.keys() & saved.keys():
                self.load_moment(self.parameters[name], key, saved[name])

    def load_moment(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)


class DataParallel(Strategy):
    """PyTorch's DDP: every rank holds everything."""

    description = "DDP"

    def wrap(self, objective: Objective) -> nn.Module:
        # Looking for unused parameters allows for heads of weight 0. It also keeps DDP from
        # rearranging its buckets after the first step, which would change the order of sums
        # between a resumed run and an unbroken one.
        return DistributedDataParallel(
            objective,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
        )

    def accumulate(self, batch: Batch, loss_scale: float, *, last: bool) -> SampleValues:
        assert isinstance(self.network, DistributedDataParallel)
        with nullcontext() if last else self.network.no_sync():
            return super().accumulate(batch, loss_scale, last=last)
