"""Validation of the averaged weights on whole chains, each counted once."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor, nn

from openfold.data.collate import CompactBatch
from openfold.data.expand import expand
from openfold.data.loading.loaders import ValidationLoader
from openfold.errors import InputError
from openfold.execution.sharding.group import ALONE, shard
from openfold.losses.total import Loss
from openfold.memory.budget import fit_inference
from openfold.memory.capacity import is_out_of_memory
from openfold.np.protein import Protein
from openfold.ops.policy import set_policy
from openfold.reports.validated import ValidatedChain
from openfold.training import chain_scores
from openfold.training.objective import Objective
from openfold.training.planning.options import Setup
from openfold.training.progress import ValidationProgress
from openfold.training.ranks.group import Ranks
from openfold.training.ranks.mesh import FromFirstShard, common_policy
from openfold.training.tally import Tally, Totals, as_totals, sum_samples
from openfold.weights.finetune import unmerged_state_dict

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
        self.chains: list[ValidatedChain] = []  # of the last whole pass, from all ranks
        self.non_finite = 0  # how many that pass left out for their loss
        self._own_chains: list[ValidatedChain] = []
        self._own_non_finite = 0
        self.failure: Exception | None = None  # what has cut this rank's pass short
        self._stderr = sys.stderr  # before the training bar takes its place
        self._objective = Objective(model, setup.config, extra_losses)
        self._config, self._ranks = setup.config, ranks
        layout, scorers = setup.layout, ranks
        if loader is None:  # then only the first rank scores, a crop for the report
            shard(model, ALONE)
            layout, scorers = replace(layout, sample_shards=1), Ranks(ranks.device)
        self._shards = scorers.shards
        fit = partial(
            fit_inference,
            setup.config,
            budget=setup.memory_budget,
            device=ranks.device,
            layout=layout,
        )
        self._policy_for = cache(lambda length: common_policy(partial(fit, length), scorers))

    def run(
        self, interrupted: Callable[[], bool], max_batches: int | None = None
    ) -> dict[str, float] | None:
        """The `val/` metrics over all ranks, or None if a signal or an error cut any short."""
        self.begin(max_batches)
        for index, compact in enumerate(self.batches(interrupted, max_batches)):
            self.add(compact, index)
        return self.finish()

    @contextmanager
    def holding(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Meanwhile the network has other weights. A second network might not fit the device."""
        model = self._objective.model
        own = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
        try:
            model.load_state_dict(unmerged_state_dict(weights, own))
            yield
        finally:
            model.load_state_dict(own)

    def batches(
        self, interrupted: Callable[[], bool], max_batches: int | None = None
    ) -> Iterator[CompactBatch]:
        """An error ends them and is kept, since the other ranks expect this one in `finish`."""

        def until_interrupted() -> Iterator[CompactBatch]:
            assert self.loader is not None
            for compact in islice(self.loader, max_batches):
                if interrupted() or self.failure is not None:
                    return
                yield compact

        try:
            yield from FromFirstShard(until_interrupted(), self._shards)
        except Exception as error:
            self.failure = error

    def begin(self, max_batches: int | None = None) -> None:
        self._tally, self._skipped = Tally(), 0
        self._own_chains, self._own_non_finite, self._is_whole_set = [], 0, max_batches is None
        self._batches_left = min(len(self.loader or ()), max_batches or sys.maxsize)
        self._progress = ValidationProgress(self._batches_left, self._stderr, self._ranks.is_first)

    def add(self, compact: CompactBatch, index: int) -> None:
        real = int(compact.weights.sum())
        try:
            totals = self.score(compact, show=index == 0) if real else {}
        except Exception as error:
            if self._shards.size > 1:  # the others wait inside the network, and not in `finish`
                raise
            self.failure = error
            return
        if self._shards.rank == 0:
            self._skipped += compact.skipped + real - int(totals.get("loss", (0, 0))[1])
            self._tally.add(totals)
        self._batches_left -= 1
        self._progress.advance()

    def finish(self, *, is_complete: bool = True) -> dict[str, float] | None:
        self._progress.close()
        is_complete = is_complete and not self._batches_left
        shares = self._ranks.collect((self._tally.totals, self._skipped, is_complete))
        if not all(complete for _, _, complete in shares):
            return None
        pooled = Tally()
        for totals, _, _ in shares:
            pooled.add(totals)
        if self._is_whole_set:
            self.chains = chain_scores.pooled_chains(self._own_chains, self._ranks)
            self.non_finite = sum(self._ranks.collect(self._own_non_finite))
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
            # A shard cannot leave a batch alone. A refusal of the plan reaches all of them.
            may_leave = is_out_of_memory(error) and self._shards.size == 1
            if not (isinstance(error, InputError) or may_leave):
                raise
            cause = str(error).partition("\n")[0] or type(error).__name__
            if self._shards.rank == 0:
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
        if self._shards.rank > 0:
            return {}
        finite, weights = values["loss"].isfinite(), compact.weights.to(device)
        is_finite, is_real = torch.stack([finite, weights > 0]).tolist()
        chains = []
        for place, name in enumerate(compact.names):
            if not is_real[place]:  # it only fills the batch
                continue
            if not is_finite[place]:
                log.warning("Validation leaves out %s: its loss is not finite.", name)
                self._own_non_finite += 1
            elif self.loader is not None:
                chains.append(chain_scores.validated_chain(name, values, out, labels, place))
        self._own_chains = chain_scores.with_few_structures([*self._own_chains, *chains])
        if show and self._ranks.is_first:
            self.showcase = Showcase(compact.names[0], *chain_scores.structures_of(out, labels, 0))
        sums = sum_samples(values, weights * finite)
        totals = as_totals(values, sums.flatten().tolist())
        if docked := [chain.metrics["dockq"] for chain in chains if "dockq" in chain.metrics]:
            totals["dockq"] = sum(docked), len(docked)
        return totals
