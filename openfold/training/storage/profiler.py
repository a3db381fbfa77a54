"""--profile: a trace of one step, and the time that each module takes in it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import profile, record_function

from openfold.execution.layer import Observer
from openfold.files import atomic_write
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.storage.writing import dispensable

log = logging.getLogger(__name__)

_WARMUP_STEPS = 2
_LABEL = "module "
_BACKWARD = "autograd::engine::evaluate_function"
_OPTIMIZER = "Optimizer.step"
_REST = "features, losses, guard and EMA"


class StepProfiler(StepCallback):
    """Profiles the third step of this job, or its last if it is shorter."""

    def __init__(self, folder: Path, module: AlphaFoldModule) -> None:
        self._folder = folder
        self._step = min(module.progress.step + _WARMUP_STEPS, module.last_step - 1)
        self._hooks = ExitStack()
        self._open_ranges: list[Any] = []
        self._profile: profile | None = None

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        if module.progress.step != self._step:
            return
        for name, part in module.model.named_modules(prefix="model"):
            # A hook inside a compiled block would break its graph.
            if not (module.config.globals.compile and re.search(r"blocks\.\d+\.", name)):
                label = _LABEL + re.sub(r"\.\d+", ".*", name)
                self._hooks.enter_context(
                    part.register_forward_pre_hook(Observer(self._enter, label))
                )
                self._hooks.enter_context(
                    part.register_forward_hook(Observer(self._leave), always_call=True)
                )
        self._profile = self._hooks.enter_context(profile())

    def _enter(self, label: str, _module: nn.Module, _inputs: Any) -> None:
        self._open_ranges.append(record_function(label).__enter__())

    def _leave(self, _module: nn.Module, _inputs: Any, _output: Any) -> None:
        self._open_ranges.pop().__exit__(None, None, None)

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        if self._profile is None:
            return
        self._hooks.close()
        table = _table(_times(self._profile.events(), module.ranks.device.type == "cuda"))
        log.info("%s", table)
        with dispensable(f"the profile in {self._folder}"):
            with atomic_write(self._folder / "modules.txt") as stream:
                stream.write(table + "\n")
            self._profile.export_chrome_trace(str(self._folder / "trace.json"))
            log.info("This table and the trace of the step are in %s.", self._folder)
        self._profile = None


def _enclosing(event: Any) -> list[str]:
    """The names of an event and of the ranges around it."""
    names = []
    while event is not None:
        names.append(event.name)
        event = event.cpu_parent
    return names


def _times(events: Iterable[Any], on_gpu: bool) -> dict[str, list[float]]:
    """Forward and backward microseconds by module, each with its submodules."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    makers: dict[int, list[str]] = {}  # a backward node has the number of the op that made it
    for event in sorted(events, key=lambda event: event.time_range.start):
        if event.device_type != DeviceType.CPU:
            continue
        spent = event.device_time_total if on_gpu else event.cpu_time_total
        around = _enclosing(event.cpu_parent)
        if any(name.startswith((_BACKWARD, _OPTIMIZER)) for name in around):
            continue  # recomputation counts as the backward that asked for it
        if event.name.startswith(_BACKWARD):
            for name in makers.get(event.sequence_nr) or [_REST]:
                times[name][1] += spent
        elif event.name.startswith(_LABEL):
            times[event.name.removeprefix(_LABEL)][0] += spent
        elif event.name.startswith(_OPTIMIZER):
            times["optimizer"][0] += spent
        elif event.cpu_parent is None:
            times[_REST][0] += spent
        elif event.sequence_nr >= 0:
            modules = [name.removeprefix(_LABEL) for name in around if name.startswith(_LABEL)]
            makers[event.sequence_nr] = modules
    return times


def _table(times: dict[str, list[float]]) -> str:
    total = sum(sum(spent) for name, spent in times.items() if "." not in name) or 1.0
    width = max(map(len, times), default=0)
    lines = [f"{'module (with its parts)':<{width}}  forward ms  backward ms   share"]
    for name, (forward, backward) in sorted(times.items(), key=lambda item: -sum(item[1])):
        share = (forward + backward) / total
        if share >= 0.005:
            lines.append(
                f"{name:<{width}}  {forward / 1e3:10.1f}  {backward / 1e3:11.1f}  {share:6.1%}"
            )
    return "\n".join(lines)
