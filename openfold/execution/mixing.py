"""Checking that an edited method still gives in tiles what it gives whole."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from openfold.execution.independent import METHODS, POSITIONS, Independent, call_by_name, tiles_of
from openfold.execution.layer import LAYER_OF_KIND
from openfold.execution.trials import on_trial
from openfold.ops import checking
from openfold.ops.checking import Place, Samples
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.registry import REFERENCE
from openfold.settings.legacy import say_once
from openfold.tracing import constant_when_compiled

_FEW, _LONGEST_CHECKED = 5, 512
# An edit may round to fp32 on its way, or refuse double precision altogether.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-3}
_MOST_VERDICTS = 4096

Spec = tuple[tuple[str, Any], ...]  # each argument: (shape, dtype) for a tensor, else (None, it)

# By kind, method and whether it may draw: why it cannot be cut, and the sizes that were checked.
_verdicts: dict[tuple[str, int, bool], tuple[str | None, dict[str, int]]] = {}


@constant_when_compiled
def may_tile(kind: str, number: int, spec: Spec, device: torch.device) -> bool:
    if fault := _fault(kind, number, spec, device, may_draw=True):
        name = METHODS[number].name
        say_once(f"{name} runs whole, not in tiles, and needs more memory: {fault}.")
    return not fault


def may_shard(kind: str, number: int, spec: Spec, device: torch.device) -> bool:
    """Random numbers drawn for a part would depend on the number of ranks."""
    if fault := _fault(kind, number, spec, device, may_draw=False):
        name = METHODS[number].name
        say_once(f"{name} is not sharded, so every rank gathers its inputs and runs it: {fault}.")
    return not fault


def _fault(kind: str, number: int, spec: Spec, device: torch.device, may_draw: bool) -> str | None:
    """Checked once, and again for longer inputs, on which alone an edit may act."""
    declared, layer = METHODS[number], LAYER_OF_KIND[kind]
    sizes: dict[str, int] = {}
    for argument, (shape, _) in spec:
        for at, axis in declared.axes.get(argument, {}).items():
            if shape is not None and axis in POSITIONS and len(shape) >= -at:
                sizes[axis] = max(sizes.get(axis, 0), min(shape[at], _LONGEST_CHECKED))
    fault, checked = _verdicts.get((kind, number, may_draw), (None, {}))
    if not fault and any(size > checked.get(axis, 0) for axis, size in sizes.items()):
        if len(_verdicts) > _MOST_VERDICTS:
            _verdicts.clear()
        fault = checking.isolated(_find_mixing, layer, declared, spec, sizes, device, may_draw)
        largest = {axis: max(size, checked.get(axis, 0)) for axis, size in sizes.items()}
        _verdicts[kind, number, may_draw] = fault, largest
    return fault


def _find_mixing(
    layer: nn.Module,
    declared: Independent,
    spec: Spec,
    sizes: dict[str, int],
    device: torch.device,
    may_draw: bool,
) -> str | None:
    """Each axis in turn has its real size while the others are short, so no trial is N³."""
    for long_axis in sizes:
        shortened = {
            axis: size if axis == long_axis else min(size, _FEW) for axis, size in sizes.items()
        }
        compare = partial(_compare, layer, declared, spec, shortened, may_draw)
        try:
            try:
                fault = compare(Place(device, torch.float64))
            except RuntimeError:
                fault = compare(Place(device, torch.float32))
        except Exception as error:  # the run itself shows a real bug, with its traceback
            fault = f"on a part of its {declared.axis} axis {checking.describe_error(error)}"
        if fault:
            return fault
    return None


def _argument(
    new: Samples, name: str, axes: dict[int, str], sizes: dict[str, int], described: Any
) -> Any:
    shape, dtype = described
    if shape is None:
        return dtype
    shape = [
        min(size, sizes.get(axes.get(at, ""), size)) for at, size in enumerate(shape, -len(shape))
    ]
    if "mask" in name or not dtype.is_floating_point:
        values = new.mask(1, 1, *shape)[0, 0] if len(shape) > 1 else new.constant(*shape) > -0.8
        return values.to(new.place.dtype if dtype.is_floating_point else dtype)
    return new.leaf(*shape)


def _compare(
    layer: Any,
    declared: Independent,
    spec: Spec,
    sizes: dict[str, int],
    may_draw: bool,
    place: Place,
) -> str | None:
    results, draws = [], []
    for most in (sizes[declared.axis], max(1, sizes[declared.axis] // 2)):
        new = Samples(place)
        with (
            on_trial(layer, new, ExecutionPolicy(REFERENCE, dropout=layer.policy.dropout)),
            _FixedDraws() as noise,
        ):
            arguments = {
                name: _argument(new, name, declared.axes.get(name, {}), sizes, described)
                for name, described in spec
            }
            before = _attributes(layer)
            call = partial(call_by_name, declared.method, layer, list(arguments))
            tiles = tiles_of(declared, arguments, most)
            noise.active = True
            outputs = [call(*tile) for tile in tiles]
            noise.active = False
            if not all(isinstance(output, Tensor) for output in outputs):
                return "it does not return one tensor"
            if kept := [k for k, x in _attributes(layer).items() if x is not before.get(k)]:
                return f"it sets {kept[0]}, which would hold only the last tile's value"
            results.append(new.results(partial(torch.cat, outputs, declared.cut["return"])))
            draws.append(noise.count)
    if draws[0] and not may_draw:
        return "it draws random numbers"
    if draws[0] != draws[1]:
        return f"its {declared.axis} axis shares random numbers"
    if results[0][0].shape != results[1][0].shape or not all(
        error <= _TOLERANCES[place.dtype] for error in checking.errors(*results)
    ):
        return f"it mixes its {declared.axis} axis"
    return None


def _attributes(layer: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in layer.named_modules()
        for name, value in vars(part).items()
        if name not in ("_survey", "_route")
    }


class _FixedDraws(TorchDispatchMode):
    """Makes random draws constant and counts them, so that dropout does not pass for mixing."""

    _RANDOM = frozenset(
        {
            "bernoulli",
            "bernoulli_",
            "rand",
            "rand_like",
            "randn",
            "randn_like",
            "uniform_",
            "normal_",
        }
    )

    def __init__(self) -> None:
        super().__init__()
        self.active, self.count = False, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if self.active and name == "native_dropout":
            self.count += args[0].numel()
            return args[0] / (1 - args[1]), result[1].fill_(True)
        if self.active and name in self._RANDOM:
            self.count += result.numel()
            result.fill_(1)
        return result
