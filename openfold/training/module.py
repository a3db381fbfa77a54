"""The Lightning module. One `training_step` is one optimizer step, over all its micro-batches."""

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from openfold.data.collate import CompactBatch
from openfold.data.expand import expand
from openfold.training.ema import WeightAverage
from openfold.training.guard import RankStatus, Verdict, reach_verdict
from openfold.training.loss_scale import LossScaler
from openfold.training.objective import SampleValues, dropout_seed, seed_device
from openfold.training.options import RunOptions, Setup
from openfold.training.schedule import Schedule
from openfold.training.signals import StopRequest
from openfold.training.strategies import Strategy
from openfold.training.tally import Tally


@dataclasses.dataclass
class Progress:
    """Where a run stands. `step` counts skipped steps too: it is the position in the data."""

    step: int = 0
    updates: int = 0  # the position in the schedule
    skipped_in_a_row: int = 0
    skipped_chains: int = 0
    validated_step: int = -1
    best_lddt: float | None = None
    lddt_to_beat: float | None = None  # for early stopping
    validations_without_gain: int = 0


@dataclasses.dataclass(frozen=True)
class StepData:
    """This rank's micro-batches of one step, on the host."""

    micro_batches: list[CompactBatch]
    wait_seconds: float


@dataclasses.dataclass(frozen=True)
class StepResult:
    data: StepData
    values: list[SampleValues]
    dropout_seeds: list[int]
    learning_rate: float
    loss_scale: float
    verdict: Verdict
    seconds: float


class Steps:
    """Groups micro-batches into steps. It has a length so that Lightning does not read ahead."""

    def __init__(self, loader: Iterable[CompactBatch], accumulation: int, count: int) -> None:
        self._loader, self._accumulation, self._count = loader, accumulation, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[StepData]:
        batches = iter(self._loader)
        for _ in range(self._count):
            start = time.perf_counter()
            micro_batches = [next(batches) for _ in range(self._accumulation)]
            yield StepData(micro_batches, time.perf_counter() - start)


class AlphaFoldModule(pl.LightningModule):
    """Owns everything that a checkpoint holds. What happens between steps is in the callbacks."""

    def __init__(
        self,
        model: nn.Module,
        average: WeightAverage,
        strategy: Strategy,
        setup: Setup,
        options: RunOptions,
        stop_request: StopRequest,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.average, self.strategy = model, average, strategy
        self.config, self.options, self.ranks = setup.config, options, strategy.ranks
        self.global_batch_size = setup.global_batch_size
        self.steps_per_epoch = options.steps_per_epoch(setup.global_batch_size)
        self.last_step = options.last_step(setup.global_batch_size)
        self.schedule = Schedule.from_config(self.config.optimizer)
        self.scaler = LossScaler(self.config.loss_scaler, self.config.globals.precision)
        self.progress = Progress()
        self.since_last_log, self.this_epoch = Tally(), Tally()
        self.stop_request = stop_request
        self.stop_signal = 0  # once the ranks have agreed on it
        self.checkpoint_deadline = math.inf
        self.result: StepResult | None = None

    @property
    def gave_up(self) -> bool:
        return self.progress.skipped_in_a_row >= self.config.guard.max_consecutive_skips

    @property
    def stopped_early(self) -> bool:
        stale = self.progress.validations_without_gain >= self.options.patience
        return self.options.early_stopping and stale

    @property
    def is_over(self) -> bool:
        finished = self.progress.step >= self.last_step
        return finished or self.gave_up or self.stopped_early or bool(self.stop_signal)

    @property
    def at_epoch_end(self) -> bool:
        return self.progress.step > 0 and self.progress.step % self.steps_per_epoch == 0

    def configure_optimizers(self) -> None:
        """None for Lightning, which would move an offloaded optimizer's state to the GPU."""

    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        return batch  # micro-batches go to the device one at a time

    def training_step(self, data: StepData, *_: Any) -> None:
        start = time.perf_counter()
        scale, rate = self.scaler.scale, self.schedule.rate(self.progress.updates)
        seeds, values = [], []
        for index, compact in enumerate(data.micro_batches):
            slot = index * self.ranks.world_size + self.ranks.rank
            seeds.append(dropout_seed(self.options.seed, self.progress.step, slot))
            batch = expand(compact.to(self.ranks.device), self.config)
            seed_device(seeds[-1], self.ranks.device)
            last = index == len(data.micro_batches) - 1
            values.append(self.strategy.accumulate(batch, scale, last=last))
        self.strategy.optimizer.set_rate(rate)
        verdict = self._update_unless_bad(data, values, scale)
        self._account_for(verdict)
        seconds = time.perf_counter() - start + data.wait_seconds
        self.result = StepResult(data, values, seeds, rate, scale, verdict, seconds)

    def _update_unless_bad(
        self, data: StepData, values: list[SampleValues], scale: float
    ) -> Verdict:
        verdicts: list[Verdict] = []

        def gate(gradients: Sequence[Tensor] | None) -> float | None:
            status = RankStatus(
                signal=self.stop_request.signal or 0,
                checkpoint_due=time.monotonic() >= self.checkpoint_deadline,
                skipped_chains=sum(batch.skipped for batch in data.micro_batches),
                data_wait_seconds=data.wait_seconds,
            )
            share = (
                torch.tensor(math.inf, dtype=torch.float64)
                if gradients is None
                else self.strategy.share_of_squared_norm(gradients)
            )
            verdict = reach_verdict(self.ranks, values, share, scale, status)
            verdicts.append(verdict)
            if not verdict.is_clean:
                return None
            return verdict.clip_factor(self.config.optimizer.clip_norm) / scale

        self.strategy.update(gate)
        (verdict,) = verdicts
        return verdict

    def _account_for(self, verdict: Verdict) -> None:
        progress = self.progress
        progress.step += 1
        progress.skipped_chains += verdict.skipped_chains
        self.stop_signal = verdict.signal
        if verdict.is_clean:
            progress.updates += 1
            progress.skipped_in_a_row = 0
            self.average.update()
            self.scaler.record_update()
            self.since_last_log.add(verdict.totals | {"grad_norm": (verdict.grad_norm, 1)})
            self.this_epoch.add(verdict.totals)
        elif verdict.loss_is_finite and self.scaler.can_shrink:
            self.scaler.record_overflow()  # fp16 finding its scale is no reason to give up
        else:
            progress.skipped_in_a_row += 1

    def training_state(self) -> dict[str, Any]:
        """All that a resumed run needs, whatever its strategy. Call it on every rank."""
        weights = self.model.state_dict()
        return {
            "global_step": self.progress.step,
            "epoch": self.progress.step // self.steps_per_epoch,
            "state_dict": {f"model.{name}": tensor for name, tensor in weights.items()},
            "ema": self.average.state_dict(),
            "adam": self.strategy.moments(),
            "loss_scaler": self.scaler.state_dict(),
            "progress": dataclasses.asdict(self.progress),
            "tallies": {"log": self.since_last_log.totals, "epoch": self.this_epoch.totals},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """The rest of `training_state`: the weights go in before ZeRO makes its copy of them."""
        self.progress = Progress(**state["progress"] | {"skipped_in_a_row": 0})
        self.average.load_state_dict(state["ema"])
        self.strategy.load_moments(state["adam"], self.progress.updates)
        self.scaler.load_state_dict(state["loss_scaler"])
        self.since_last_log = Tally(state["tallies"]["log"])
        self.this_epoch = Tally(state["tallies"]["epoch"])


class StepCallback(pl.Callback):
    """A callback that acts once a step is complete."""

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        self.after_step(module, module.result)
        trainer.should_stop = module.is_over
