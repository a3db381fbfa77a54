"""Validation of the averaged weights on whole chains, each counted once."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np
import torch
from torch import nn

from openfold.data.collate import CompactBatch
from openfold.data.expand import expand
from openfold.data.loading.loaders import ValidationLoader
from openfold.errors import InputError
from openfold.features import Batch
from openfold.losses.total import Loss
from openfold.memory.budget import fit_inference
from openfold.memory.capacity import is_out_of_memory
from openfold.np.protein import Protein
from openfold.ops.policy import set_policy
from openfold.training.objective import Objective
from openfold.training.planning.options import Setup
from openfold.training.ranks.group import Ranks
from openfold.training.tally import Tally, Totals, as_totals, sum_samples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Showcase:
    """One sample for the report to draw."""

    name: str
    predicted: Protein
    true: Protein


class Validator:
    """Runs the EMA's own network, so the training weights are never swapped out."""

    def __init__(
        self,
        model: nn.Module,
        setup: Setup,
        ranks: Ranks,
        loader: ValidationLoader | None,
        extra_losses: Mapping[str, Loss] | None = None,
    ) -> None:
        self.loader = loader
        self.showcase: Showcase | None = None
        self._objective = Objective(model, setup.config, extra_losses)
        self._config, self._ranks = setup.config, ranks
        self._policy_for = cache(
            lambda length: fit_inference(
                setup.config, length, setup.memory_budget, ranks.device, setup.layout
            )
        )

    def run(
        self, interrupted: Callable[[], bool], max_batches: int | None = None
    ) -> dict[str, float] | None:
        """The `val/` metrics over all ranks, or None if a signal has cut any rank short."""
        assert self.loader is not None
        self.begin()
        for index, compact in enumerate(islice(self.loader, max_batches)):
            if interrupted():
                return self.finish(is_complete=False)
            self.add(compact, index)
        return self.finish(is_complete=True)

    def begin(self) -> None:
        self._tally, self._skipped = Tally(), 0

    def add(self, compact: CompactBatch, index: int) -> None:
        real = int(compact.weights.sum())
        totals = self.score(compact, show=index == 0) if real else {}
        self._skipped += compact.skipped + real - int(totals.get("loss", (0, 0))[1])
        self._tally.add(totals)

    def finish(self, *, is_complete: bool) -> dict[str, float] | None:
        shares = self._ranks.collect((self._tally.totals, self._skipped, is_complete))
        if not all(complete for _, _, complete in shares):
            return None
        pooled = Tally()
        for totals, _, _ in shares:
            pooled.add(totals)
        counts = {
            "chains": pooled.totals.get("loss", (0, 0))[1],
            "skipped_chains": sum(skipped for _, skipped, _ in shares),
        }
        return {f"val/{name}": value for name, value in (pooled.means() | counts).items()}

    def score(self, compact: CompactBatch, *, show: bool) -> Totals:
        """A batch that does not fit in memory is reported and left out."""
        try:
            return self._score(compact, show)
        except (RuntimeError, MemoryError, InputError) as error:
            if not (isinstance(error, InputError) or is_out_of_memory(error)):
                raise
            cause = str(error).partition("\n")[0] or type(error).__name__
            log.warning("Validation leaves out %s: %s", ", ".join(compact.names), cause)
            return {}

    @torch.no_grad()
    def _score(self, compact: CompactBatch, show: bool) -> Totals:
        device, model = self._ranks.device, self._objective.model
        batch = expand(compact.to(device), self._config)
        policy = self._policy_for(batch["aatype"].shape[-1])
        # Every chain has a length of its own, so compiling or tuning for it would never pay.
        set_policy(model, replace(policy, compile=False, autotune=False))
        out = model(batch)
        values, labels = self._objective.score(out, batch, superpose=True)
        finite = values["loss"].isfinite()
        for name, is_finite in zip(compact.names, finite.tolist(), strict=True):
            if not is_finite:
                log.warning("Validation leaves out %s: its loss is not finite.", name)
        if show and self._ranks.is_first:
            self.showcase = _showcase(compact.names[0], out, labels)
        sums = sum_samples(values, compact.weights.to(device) * finite)
        return as_totals(values, sums.flatten().tolist())


def _showcase(name: str, out: dict, labels: Batch) -> Showcase:
    def first(tensor: torch.Tensor) -> np.ndarray:
        return tensor[0][labels["seq_mask"][0] > 0].cpu().numpy()

    def protein(positions: torch.Tensor, mask: torch.Tensor) -> Protein:
        return Protein(
            atom_positions=first(positions),
            aatype=first(labels["aatype"]),
            atom_mask=first(mask),
            residue_index=first(labels["residue_index"]) + 1,
            b_factors=first(out["plddt"][..., None] * mask),
            chain_index=first(labels["chain_index"]),
        )

    return Showcase(
        name,
        predicted=protein(out["final_atom_positions"], out["final_atom_mask"]),
        true=protein(labels["all_atom_positions"], labels["all_atom_mask"]),
    )
