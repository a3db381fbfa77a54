"""Runs the real network and losses on fake tensors, which have shapes but no memory."""

import copy
import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)

from openfold.errors import InputError
from openfold.execution.report import edits_in
from openfold.execution.sharding.group import ShardGroup, shard
from openfold.features import SCHEMA, select_pass
from openfold.losses import tiles as loss_tiles
from openfold.losses.total import AlphaFoldLoss
from openfold.memory.meters import size_of, trainable_bytes
from openfold.memory.stand_ins import Ledger, make_fake_, shorten_
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.model.model import AlphaFold
from openfold.model.stack import Stack
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.ops.registry import preferred_backend
from openfold.ops.tiling import tile_bytes
from openfold.weights.finetune import prepare_finetuning_


@dataclass(frozen=True)
class Trace:
    """Bytes at the worst moment of a step, including the batch but not the parameters."""

    activations: int
    with_gradients: int  # of the activations and the gradients that have arrived by then
    offloaded: int  # on the host


def empty_network(config: ConfigDict, train: bool, model: nn.Module | None = None) -> nn.Module:
    """The network on the meta device, frozen and adapted as a training run would have it.

    `model` is one that is already built and prepared. It is copied without its values.
    """
    if model is not None:
        blanks: dict[int, Any] = {id(x): x.to("meta") for x in model.buffers()}
        for x in model.parameters():
            blanks[id(x)] = nn.Parameter(x.detach().to("meta"), x.requires_grad)
        return copy.deepcopy(model, blanks).train(train)
    with torch.device("meta"):
        model = AlphaFold(config)
    if train:
        prepare_finetuning_(model, config.finetune)
    return model.train(train)


class Network(NamedTuple):
    """What the plan knows of a network without a trace."""

    parameter_bytes: int
    trained_bytes: int
    is_stock: bool  # so that its layers keep what the formula of `bound.py` takes them to keep

    @classmethod
    def of(cls, model: nn.Module) -> "Network":
        sizes = size_of(*model.parameters()), trainable_bytes(model)
        return cls(*sizes, not any(edits_in(model)))


_networks: dict[str, Network] = {}


def network_of(config: ConfigDict, train: bool) -> Network:
    """Asked for each target, so remembered."""
    key = repr((config.model.to_dict(), train and config.finetune.to_dict()))
    if key not in _networks:
        _networks[key] = Network.of(empty_network(config, train))
    return _networks[key]


def parameter_bytes(config: ConfigDict, train: bool) -> tuple[int, int]:
    """The bytes of all parameters and of the trained ones."""
    return network_of(config, train)[:2]


class UntraceableError(InputError):
    """The network reads a tensor's values, and those of a plan have none."""


@contextmanager
def _needing_no_values() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        kinds = (
            DataDependentOutputException,
            DynamicOutputShapeException,
            UnsupportedOperatorException,
        )
        if not (isinstance(error, kinds) or "tensor subclasses" in str(error)):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f
            for f in frames
            if "/torch/" not in f.filename and "/openfold/memory/" not in f.filename
        ]
        raise UntraceableError(
            f"Memory cannot be planned, because {own[-1].filename}, line {own[-1].lineno}, needs "
            "the values of a tensor and not only its shape."
        ) from error


def policy_on(device_type: str, policy: ExecutionPolicy) -> ExecutionPolicy:
    """The policy with the back end and the tile size that a device would choose written out."""
    return replace(
        policy,
        backend=preferred_backend(device_type) if policy.backend == "auto" else policy.backend,
        tile_bytes=policy.tile_bytes or tile_bytes(torch.device(device_type)),
    )


class Tracer:
    """Measures training steps or predictions of one network. `shorten` uses stand-in blocks.

    With several `shards`, it is the first of them, whose parts are the largest.
    """

    def __init__(
        self,
        config: ConfigDict,
        device_type: str,
        train: bool,
        shorten: bool = True,
        model: nn.Module | None = None,
        shards: int = 1,
    ) -> None:
        self._config, self._device_type = config, device_type
        # An edited layer may hold a real constant.
        self._mode, self._ledger = FakeTensorMode(allow_non_fake_inputs=True), Ledger()
        self._model = empty_network(config, train, model)
        self._shards = ShardGroup(shards)
        shard(self._model, self._shards)
        with self._faking():
            for module in list(self._model.modules()):
                if shorten and isinstance(module, Stack):
                    shorten_(module, self._ledger)
            make_fake_(self._model)
        for parameter in self._model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._set_gradient_apart)

    def _set_gradient_apart(self, parameter: Tensor) -> None:
        parameter.grad = None
        self._ledger.meter.gradients += size_of(parameter)

    @contextmanager
    def _faking(self) -> Iterator[None]:
        pairs, collecting = loss_tiles.CPU_PAIRS, gc.isenabled()
        if self._device_type != "cpu":  # fake tensors are on the CPU whatever they stand for
            loss_tiles.CPU_PAIRS = loss_tiles.ACCELERATOR_PAIRS
        gc.disable()  # or the result would depend on when the collector happens to run
        try:
            with torch.inference_mode(False), self._mode:
                yield
        finally:
            loss_tiles.CPU_PAIRS = pairs
            if collecting:
                gc.enable()

    def trace(self, policy: ExecutionPolicy, shape: Shape) -> Trace:
        """Only the last pass runs. The others need less, and leave a pair representation."""
        model, config, ledger = self._model, self._config, self._ledger
        ledger.restart(policy.offload_activations)
        eager = replace(policy, compile=False, autotune=False, offload_activations=False)
        eager = replace(eager, first_tiles_only=True)
        set_policy(model, policy_on(self._device_type, eager))
        with self._faking(), torch.set_grad_enabled(model.training):
            batch = synthetic_batch(config, shape, labels=model.training)
            rows = self._shards.lengths(shape.residues)[0]
            pairs = shape.batch_size * rows * shape.residues * (shape.passes > 1)
            recycled = torch.empty(pairs, config.globals.c_z, dtype=policy.compute_dtype)
            ledger.meter.count(recycled, *batch.values())
            labels = select_pass(batch, -1)
            one_pass = {k: x[..., -1:] if SCHEMA[k].per_pass else x for k, x in batch.items()}
            with ledger.meter, _needing_no_values():
                if model.training:
                    AlphaFoldLoss(config.loss, strict=False)(model(one_pass), labels).backward()
                else:
                    model(one_pass)
        return Trace(ledger.meter.peak, ledger.meter.peak_with_gradients, ledger.offloaded)
