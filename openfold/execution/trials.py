"""Running a layer on random parameters. Its own would not do: half of them start at zero."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.utils import parametrize

from openfold.execution.facts import parametrized_shape
from openfold.execution.layer import Observer
from openfold.ops.checking import Samples
from openfold.ops.policy import ExecutionPolicy, PolicyModule
from openfold.ops.precision import at_least_fp32


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for name, child in module.named_children():
        if name != "parametrizations":
            yield from _parts(child)


def _parameter(new: Samples, name: str, shape: tuple[int, ...]) -> Tensor:
    if len(shape) > 1:
        values = new.constant(*shape, scale=0.5 / max(1, shape[-1]) ** 0.5)
    else:
        values = new.constant(*shape, scale=0.1, shift=float(name == "weight"))
    new.leaves.append(values.to(at_least_fp32(values.dtype)).requires_grad_())
    return new.leaves[-1]


def _buffer(new: Samples, old: Tensor) -> Tensor:
    device, dtype = new.place.device, at_least_fp32(new.place.dtype)
    dtype = dtype if old.is_floating_point() else old.dtype
    if old.is_meta or isinstance(old, FakeTensor):
        return torch.ones(old.shape, dtype=dtype, device=device)
    return old.to(device, dtype, copy=True)


def _randomize(module: nn.Module, new: Samples) -> None:
    own: dict[str, Any] = vars(module)
    own["_parameters"] = {
        name: None if old is None else _parameter(new, name, tuple(old.shape))
        for name, old in own["_parameters"].items()
    }
    own["_buffers"] = {
        name: None if old is None else _buffer(new, old) for name, old in own["_buffers"].items()
    }
    if parametrize.is_parametrized(module):
        names = list(own["_modules"]["parametrizations"])
        values = {n: _parameter(new, n, parametrized_shape(module, n)) for n in names}
        own["parametrizations"] = {name: value.clone for name, value in values.items()}


@contextmanager
def on_trial(layer: nn.Module, new: Samples, policy: ExecutionPolicy) -> Iterator[None]:
    """For a while, the layer has random parameters, which are among the leaves of `new`.

    Afterwards it is as it was, whatever the trial set on it, and so are the random generators.
    """
    before = {module: dict(vars(module)) for module in _parts(layer)}
    device = new.place.device
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)
            for module in before:
                _randomize(module, new)
                vars(module).pop("_route", None)
                for table in ("_forward_hooks", "_forward_pre_hooks"):
                    hooks = vars(module)[table].items()
                    kept = (item for item in hooks if not isinstance(item[1], Observer))
                    vars(module)[table] = OrderedDict(kept)
                if isinstance(module, PolicyModule):
                    module.policy = policy
            yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
