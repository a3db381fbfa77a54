"""The network and its loss as one module: what the strategies wrap and validation calls."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from ml_collections import ConfigDict
from torch import Tensor, nn

from openfold.errors import InputError
from openfold.execution.compiling import as_policy_says, replays_graphs
from openfold.features import Batch, select_pass
from openfold.losses.permutation import align_ground_truth
from openfold.losses.total import AlphaFoldLoss, Loss
from openfold.metrics.summary import structure_metrics
from openfold.ops.policy import ExecutionPolicy, policy_of

SampleValues = dict[str, Float[Tensor, " batch"]]


class Objective(nn.Module):
    def __init__(
        self, model: nn.Module, config: ConfigDict, extra_losses: Mapping[str, Loss] | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = AlphaFoldLoss(config.loss, extra_losses)

    @property
    def policy(self) -> ExecutionPolicy:
        return policy_of(self.model)

    def forward(self, batch: Batch) -> tuple[Tensor, SampleValues]:
        """The batch's mean loss, and each sample's losses and metrics without a graph."""
        values, _ = self.score(self.model(batch), batch, superpose=False)
        if replays_graphs(self.policy, self.model):  # the next micro-batch would overwrite them
            values = {name: value.clone() for name, value in values.items()}
        return values["loss"].mean(), {name: value.detach() for name, value in values.items()}

    def score(self, out: dict, batch: Batch, *, superpose: bool) -> tuple[SampleValues, Batch]:
        """Each sample's losses and metrics, and the labels that they were measured against."""
        labels = align_ground_truth(out, select_pass(batch, -1))
        measure = as_policy_says(Objective._measure, self.policy, self.model)
        return measure(self, out, labels, superpose), labels

    def _measure(self, out: dict, labels: Batch, superpose: bool) -> SampleValues:
        losses = self.loss.per_sample(out, labels)
        with torch.no_grad():
            metrics = structure_metrics(
                out["final_atom_positions"],
                labels["all_atom_positions"],
                labels["all_atom_mask"] * labels["seq_mask"][..., None],
                superpose,
            )
        if taken := self.loss.extra.keys() & metrics.keys():
            raise InputError(f"The extra loss {taken.pop()!r} has the name of a metric.")
        return losses | metrics


def dropout_seed(seed: int, step: int, slot: int) -> int:
    """The seed of one micro-batch; `slot` is its place among all those of the step."""
    return int(np.random.SeedSequence([seed, step, slot]).generate_state(1)[0])


def seed_device(seed: int, device: torch.device) -> None:
    """Seed the generators that a pass on `device` uses. torch.manual_seed visits every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
