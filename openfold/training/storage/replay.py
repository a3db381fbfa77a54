"""Reruns a skipped step and names the first module whose output or gradient is not finite."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tree
from ml_collections import ConfigDict
from torch import Tensor, nn

from openfold.data.collate import CompactBatch
from openfold.data.expand import expand
from openfold.errors import InputError
from openfold.execution.layer import Observer
from openfold.features import Batch
from openfold.losses.total import Loss
from openfold.model.model import AlphaFold
from openfold.settings.storage import config_from_dict
from openfold.training.objective import Objective, seed_device
from openfold.training.storage.checkpoints import read_tensors
from openfold.training.storage.nonfinite import STATE_FILE
from openfold.weights.finetune import prepare_finetuning_

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replayed:
    chains: tuple[str, ...]
    finding: str | None  # None if everything was finite this time


def replay(
    path: Path,
    device: torch.device,
    precision: str | None = None,
    *,
    build: Callable[[ConfigDict], nn.Module] = AlphaFold,
    extra_losses: Mapping[str, Loss] | None = None,
) -> Iterator[Replayed]:
    """`path` is a saved step, one batch in it, or a run's folder, for its latest saved step.

    `build` and `extra_losses` are for a run that a script gave its own network or losses.
    """
    folder = _step_folder(path)
    state = read_tensors(folder / STATE_FILE)
    if "dropout_seeds" not in state:
        raise InputError(f"{folder / STATE_FILE} is not the state of a skipped step.")
    config = config_from_dict(state["config"])
    config.globals.update(compile=False, cuda_graphs=False)
    config.globals.precision = precision or config.globals.precision
    if left_out := set(state.get("extra_losses", ())) - set(extra_losses or ()):
        log.warning("The run also had the losses %s, which are left out.", ", ".join(left_out))
    model = build(config)
    prepare_finetuning_(model, config.finetune)
    if model.state_dict().keys() != state["weights"].keys():
        raise InputError(f"{folder} holds another network than this code builds.")
    model.load_state_dict(state["weights"])
    objective = Objective(model, config, extra_losses).to(device).train()
    for name, seed in state["dropout_seeds"].items():
        if path.suffix != ".safetensors" or path.name == name:
            compact = CompactBatch.load(folder / Path(name).name)
            batch = expand(compact.to(device), config)
            seed_device(seed, device)
            yield Replayed(
                compact.names, find_first_nonfinite(objective, batch, state["loss_scale"])
            )


def _step_folder(path: Path) -> Path:
    if path.is_file():
        return path.parent
    for pattern in (STATE_FILE, f"step_*/{STATE_FILE}", f"nonfinite/step_*/{STATE_FILE}"):
        if found := sorted(path.glob(pattern)):
            return found[-1].parent
    raise InputError(f"{path} holds no skipped step. Training saves them in RUN/nonfinite/step_N.")


def find_first_nonfinite(objective: Objective, batch: Batch, loss_scale: float) -> str | None:
    for name, feature in batch.items():
        if not _is_finite(feature):
            return f"the input feature {name} is not finite"
    tracer = _Tracer()
    with ExitStack() as hooks:  # gone before backward, which runs the modules again
        for name, module in objective.model.named_modules():
            name = name or "the model"
            hooks.enter_context(module.register_forward_pre_hook(Observer(tracer.enter, name)))
            hooks.enter_context(module.register_forward_hook(Observer(tracer.leave, name)))
        loss, values = objective(batch)
    if not loss.isfinite():
        terms = ", ".join(name for name, value in values.items() if not _is_finite(value))
        return tracer.forward_finding or f"the model's outputs are finite, but not these: {terms}"
    tracer.claim("the loss", loss)
    objective.zero_grad()
    (loss * loss_scale).backward()
    if _is_finite([parameter.grad for parameter in objective.parameters()]):
        return None
    return tracer.backward_finding or "a parameter's gradient overflows as its parts are summed"


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(nested) if isinstance(leaf, Tensor)]


def _is_finite(nested: Any) -> bool:
    return all(tensor.detach().isfinite().all() for tensor in _tensors(nested))


class _Tracer:
    """Checks each module's output, and labels each graph node with the module that made it."""

    def __init__(self) -> None:
        self.forward_finding: str | None = None
        self.backward_finding: str | None = None
        self._callers: list[str] = []
        self._claimed: set[Any] = set()

    def enter(self, name: str, _module: nn.Module, inputs: Any) -> None:
        if self._callers:
            caller = self._callers[-1]
            self.claim(caller, inputs)
            if self.forward_finding is None and not _is_finite(inputs):
                self.forward_finding = f"{caller} passes a value that is not finite to {name}"
        self._callers.append(name)

    def leave(self, name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        self._callers.pop()
        self.claim(name, output)
        if self.forward_finding is None and not _is_finite(output):
            kind = type(module).__name__
            self.forward_finding = f"the first output that is not finite is that of {name} ({kind})"

    def claim(self, name: str, outputs: Any) -> None:
        nodes = [tensor.grad_fn for tensor in _tensors(outputs)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._claimed:
                self._claimed.add(node)
                node.register_hook(partial(self._check_gradient, name, node.name()))
                nodes.extend(parent for parent, _ in node.next_functions)

    def _check_gradient(self, name: str, operation: str, produced: Any, _received: Any) -> None:
        if self.backward_finding is None and not _is_finite(produced):
            where = f"{name} ({operation})"
            self.backward_finding = f"the first gradient that is not finite comes from {where}"
