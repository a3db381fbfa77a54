"""The Lightning module. One `training_step` is one optimizer step, over all its micro-batches."""

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from openfold.data.collate import CompactBatch
from openfold.data.expand import expand
from openfold.errors import InputError
from openfold.training.compile_check import CompileCheck
from openfold.training.guard import RankStatus, Verdict, reach_verdict
from openfold.training.objective import SampleValues, dropout_seed, seed_device
from openfold.training.optimizers.ema import WeightAverage
from openfold.training.optimizers.loss_scale import LossScaler
from openfold.training.optimizers.schedule import Schedule
from openfold.training.optimizers.strategies import Strategy
from openfold.training.planning.options import RunOptions, Setup
from openfold.training.ranks.pace import Stopwatch
from openfold.training.ranks.signals import StopRequest
from openfold.training.tally import Tally

# The share of skipped chains is taken of at least this many, or one bad draw would end a run.
_FEWEST_DRAWS_TO_JUDGE = 40


@dataclasses.dataclass
class Progress:
    """Where a run stands. `step` counts skipped steps too: it is the position in the data."""

    step: int = 0
    updates: int = 0  # the position in the schedule
    skipped_in_a_row: int = 0
    skipped_chains: int = 0
    validated_step: int = -1
    # In checkpoints of earlier releases. Today's have a `Scoreboard`.
    best_lddt: float | None = None
    lddt_to_beat: float | None = None
    validations_without_gain: int = 0


@dataclasses.dataclass(frozen=True)
class StepData:
    """This rank's micro-batches of one step, on the host."""

    micro_batches: list[CompactBatch]
    wait_seconds: float
    next_failure: Exception | None = None  # why the next step has none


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
    """Groups micro-batches into steps. It has a length so that Lightning does not read ahead.

    It stays one step ahead itself. So a rank whose data fail can say so in the verdict, and no
    other rank is left waiting for it in a step that it cannot make.
    """

    def __init__(self, loader: Iterable[CompactBatch], accumulation: int, count: int) -> None:
        self._loader, self._accumulation, self._count = loader, accumulation, count
        self._started: tuple[Iterator[CompactBatch], StepData] | None = None

    def __len__(self) -> int:
        return self._count

    def start(self) -> None:
        """Read the first step now, rather than when it is asked for."""
        batches = iter(self._loader)
        self._started = batches, self._read(batches)

    def __iter__(self) -> Iterator[StepData]:
        if self._count < 1:
            return
        if self._started is None:
            self.start()
        assert self._started is not None
        (batches, data), self._started = self._started, None
        for _ in range(self._count - 1):
            try:
                following = self._read(batches)
            except Exception as error:
                yield dataclasses.replace(data, next_failure=error)
                raise
            yield data
            data = following
        yield data

    def _read(self, batches: Iterator[CompactBatch]) -> StepData:
        start = time.perf_counter()
        micro_batches = [next(batches) for _ in range(self._accumulation)]
        return StepData(micro_batches, time.perf_counter() - start)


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
        self.schedule = Schedule.from_config(self.config.optimizer, self.last_step)
        self.scaler = LossScaler(self.config.loss_scaler, self.config.globals.precision)
        self.compile_check = CompileCheck(strategy.objective)
        self.progress = Progress()
        self.since_last_log, self.this_epoch = Tally(), Tally()
        self.stop_request = stop_request
        self.stop_signal = 0  # once the ranks have agreed on it
        self.stopped_by_callback = False
        self.failure: Exception | None = None  # of any rank, once all have heard of it
        self.is_updating = False  # meanwhile the state is of no one step, and must not be saved
        self.skipped_and_drawn = 0, 0  # chains, since this job began
        self.checkpoint_deadline = math.inf
        self.forward_time = Stopwatch(self.ranks.device)
        self.result: StepResult | None = None

    @property
    def gave_up(self) -> bool:
        return self.progress.skipped_in_a_row >= self.config.guard.max_consecutive_skips

    @property
    def skips_too_many(self) -> bool:
        skipped, drawn = self.skipped_and_drawn
        return skipped > self.config.guard.max_skipped_share * max(drawn, _FEWEST_DRAWS_TO_JUDGE)

    @property
    def stopped_early(self) -> bool:
        stale = self.progress.validations_without_gain >= self.options.patience
        return self.options.early_stopping and stale

    @property
    def is_over(self) -> bool:
        failed = self.gave_up or self.skips_too_many or self.failure is not None
        stopped = self.stopped_early or self.stopped_by_callback or bool(self.stop_signal)
        return self.progress.step >= self.last_step or failed or stopped

    @property
    def at_epoch_end(self) -> bool:
        return self.progress.step > 0 and self.progress.step % self.steps_per_epoch == 0

    def configure_optimizers(self) -> None:
        """The strategy has built it."""

    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        return batch  # micro-batches go to the device one at a time

    def training_step(self, data: StepData, *_: Any) -> dict[str, Tensor]:
        """Forward, backward, verdict, clip, update, average."""
        began, strategy, device = time.perf_counter(), self.strategy, self.ranks.device
        scale, rate = self.scaler.scale, strategy.set_rates(self.schedule, self.progress.updates)
        seeds, values = self._dropout_seeds(len(data.micro_batches)), []

        for index, compact in enumerate(data.micro_batches):
            batch, last = expand(compact.to(device), self.config), index == len(seeds) - 1
            self.compile_check.before_step(batch, seeds[index], scale)
            seed_device(seeds[index], device)
            with self.forward_time.running():
                loss, sample_values = strategy.forward(batch, last=last, loss_scale=scale)
            self._tell_callbacks("on_before_backward", loss)
            strategy.backward(loss, scale, last=last)
            self._tell_callbacks("on_after_backward")
            values.append(sample_values)

        gradients = strategy.gradients()
        squared_norm = strategy.share_of_squared_norm(gradients)
        verdict = reach_verdict(self.ranks, values, squared_norm, scale, self._status(data))

        if verdict.is_clean:
            _multiply_(gradients, 1 / scale)
            self._tell_callbacks("on_before_optimizer_step", strategy.optimizer)
            _multiply_(gradients, verdict.clip_factor(self.config.optimizer.clip_norm))
            del gradients
            self.is_updating = True
            strategy.step()
            self.average.update()
        else:
            strategy.skip()

        self._account_for(verdict)
        self.is_updating = False
        if verdict.lacks_data:
            self.share_failure(data.next_failure)
        seconds = time.perf_counter() - began + data.wait_seconds
        self.result = StepResult(data, values, seeds, rate, scale, verdict, seconds)
        return self._publish_step(verdict, rate)

    def validation_step(self, batch: CompactBatch, index: int) -> None:
        """The `Validation` callback scores it, with the averaged weights."""

    def share_failure(self, own: Exception | None) -> None:
        """Call it on every rank. If any has an error, the run is over for all of them."""
        cause = own if isinstance(own, InputError) else f"Rank {self.ranks.rank} failed: {own!r}."
        causes = self.ranks.collect(None if own is None else str(cause))
        heard = next((InputError(cause) for cause in causes if cause is not None), None)
        self.failure = self.failure or own or heard

    def _dropout_seeds(self, micro_batches: int) -> list[int]:
        ranks = self.ranks
        slots = range(ranks.data_rank, micro_batches * ranks.data_size, ranks.data_size)
        return [dropout_seed(self.options.seed, self.progress.step, slot) for slot in slots]

    def _status(self, data: StepData) -> RankStatus:
        counted = () if self.ranks.shards.rank else data.micro_batches  # once for each group
        return RankStatus(
            signal=self.stop_request.signal or 0,
            checkpoint_due=time.monotonic() >= self.checkpoint_deadline,
            skipped_chains=sum(batch.skipped for batch in counted),
            data_wait_seconds=data.wait_seconds,
            lacks_data=data.next_failure is not None,
            forward_seconds=self.forward_time.take_seconds(),
        )

    def _tell_callbacks(self, hook: str, *arguments: Any) -> None:
        for callback in self._trainer.callbacks if self._trainer else ():  # type: ignore[attr-defined]
            getattr(callback, hook)(self._trainer, self, *arguments)

    def _publish_step(self, verdict: Verdict, rate: float) -> dict[str, Tensor]:
        if not verdict.is_clean:
            return {"loss": torch.tensor(math.nan)}
        means = Tally(verdict.totals).means()
        means |= {"grad_norm": verdict.grad_norm, "learning_rate": rate}
        self.publish({f"train/{name}": value for name, value in means.items()})
        return {"loss": torch.tensor(means["loss"])}

    def publish(self, metrics: Mapping[str, float]) -> None:
        """Straight into `callback_metrics`, since `self.log` would copy each to the GPU."""
        if self._trainer:
            tensors = torch.tensor(list(metrics.values()), dtype=torch.float64).unbind()
            self._trainer.callback_metrics.update(zip(metrics, tensors, strict=True))

    def _account_for(self, verdict: Verdict) -> None:
        progress = self.progress
        progress.step += 1
        progress.skipped_chains += verdict.skipped_chains
        skipped, drawn = self.skipped_and_drawn
        drawn += self.global_batch_size + verdict.skipped_chains
        self.skipped_and_drawn = skipped + verdict.skipped_chains, drawn
        self.stop_signal = verdict.signal
        if verdict.is_clean:
            progress.updates += 1
            progress.skipped_in_a_row = 0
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
        own = self.strategy.own_optimizer
        optimizer: dict[str, Any] = {"adam": {} if own else self.strategy.moments()}
        if own:
            optimizer["optimizer"] = {"name": own, "state": self.strategy.optimizer_state()}
        return optimizer | {
            "global_step": self.progress.step,
            "epoch": self.progress.step // self.steps_per_epoch,
            "state_dict": {f"model.{name}": tensor for name, tensor in weights.items()},
            "ema": self.average.state_dict(),
            "loss_scaler": self.scaler.state_dict(),
            "progress": dataclasses.asdict(self.progress),
            "tallies": {"log": self.since_last_log.totals, "epoch": self.this_epoch.totals},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """The rest of `training_state`: the weights go in before ZeRO makes its copy of them."""
        self.progress = Progress(**state["progress"] | {"skipped_in_a_row": 0})
        self.average.load_state_dict(state["ema"])
        stored, own = state.get("optimizer", {}), self.strategy.own_optimizer
        if stored.get("name") != own:
            was, now = (name or "the default Adam" for name in (stored.get("name"), own))
            raise InputError(
                f"The checkpoint holds the state of {was}, and this run has {now}. Resume with "
                "the same optimizer, or start a new run from the checkpoint's weights."
            )
        if own:
            self.strategy.load_optimizer_state(stored["state"])
        else:
            self.strategy.load_moments(state["adam"], self.progress.updates)
        self.scaler.load_state_dict(state["loss_scaler"])
        self.since_last_log = Tally(state["tallies"]["log"])
        self.this_epoch = Tally(state["tallies"]["epoch"])


def _multiply_(gradients: list[Tensor], factor: float) -> None:
    if factor != 1.0:
        torch._foreach_mul_(gradients, factor)


class StepCallback(pl.Callback):
    """A callback that acts once a step is complete."""

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        self.after_step(module, module.result)
