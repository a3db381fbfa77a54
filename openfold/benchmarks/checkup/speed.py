"""Each op, layer and block on each back end: its time, and its distance from the reference."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from openfold.benchmarks.case import Case
from openfold.benchmarks.worker import timed
from openfold.benchmarks.workloads import randomize_
from openfold.config import model_config
from openfold.execution.fusions import cuequivariance
from openfold.execution.routes import route_of
from openfold.execution.stacks import run_block
from openfold.model.evoformer import EvoformerStack
from openfold.ops import registry
from openfold.ops.checking import Place, Samples, describe_error
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.ops.precision import compute_precision

Row = dict[str, Any]
BLOCK = "block"
# The distance from the fp32 reference, as a share of its length. Near 0, rounding flips ReLUs.
TOLERANCE = {"32": 0.01, "16": 0.05, "bf16": 0.15}
_REPEATS = {"cpu": 1, "cuda": 5}


def _policy(case: Case, **settings: Any) -> ExecutionPolicy:
    return ExecutionPolicy(precision=case.precision, dropout=False, **settings)


def _ways(case: Case) -> Iterator[Row]:
    """The settings, under `globals`, by which a layer can run here."""
    for backend in registry.backends_on("attention", torch.device(case.device)):
        for keep in (True, False):
            yield {"backend": backend, "keep_intermediates": keep}


def _results(run: Callable[..., Any], inputs: Sequence[Tensor], case: Case) -> list[Tensor]:
    """The outputs, and the inputs' gradients along a direction that is the same in every call."""
    policy = _policy(case)
    leaves = [x.detach().to(policy.compute_dtype).requires_grad_() for x in inputs]
    with compute_precision(policy, leaves[0].device):
        found = run(*leaves)
    outputs = list(found) if isinstance(found, tuple) else [found]
    torch.autograd.backward(outputs, [_direction(x.shape, x.dtype, x.device) for x in outputs])
    return [*(x.detach() for x in outputs), *(x.grad for x in leaves)]  # type: ignore[list-item]


@lru_cache(4)
def _direction(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def _compare(
    name: str, prepare: Callable[..., Any], inputs: Sequence[Tensor], ways: list[Row], case: Case
) -> Iterator[Row]:
    """`prepare(policy)` gives the function of the inputs that runs under a policy."""
    exact, reference = replace(case, precision="32"), {"backend": registry.REFERENCE}
    expected = _results(prepare(_policy(exact, **reference)), inputs, exact)
    for settings in [*ways, reference]:
        row: Row = {"op": name, "settings": settings}
        try:
            run = partial(_results, prepare(_policy(case, **settings)), inputs, case)
            pairs = zip(run(), expected, strict=True)
            errors = [float((x - truth).norm() / truth.norm()) for x, truth in pairs]
            times = [timed(run, case.device) for _ in range(_REPEATS[case.device])]
        except Exception as error:  # compilers and drivers raise all kinds
            yield row | {"fault": describe_error(error)}
            continue
        if not math.isfinite(sum(errors)):
            yield row | {"fault": "its results are not finite"}
        elif max(errors) > TOLERANCE[case.precision]:
            yield row | {"fault": f"it is off by {max(errors):.2g} of the reference's size"}
        else:
            yield row | {"seconds": statistics.median(times), "error": max(errors)}


def _op_rows(case: Case, z: Tensor, mask: Tensor) -> Iterator[Row]:
    """The ops that edited layers call. Their other arguments are bound."""
    residues, device = case.residues, z.device

    def new(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device=device) * scale

    heads = [new(1, residues, 4, residues, 32, scale=32**-0.25) for _ in range(3)]
    arguments: dict[str, tuple[list[Tensor], tuple[Any, ...]]] = {
        "attention": ([*heads, new(1, 4, residues, residues)], (mask,)),
        "triangle_product": ([z, new(*z.shape)], (True,)),
        "outer_product": ([new(1, case.rows, residues, 32) for _ in range(2)], ()),
        "layer_norm": ([z], (new(z.shape[-1]), new(z.shape[-1]), 1e-5)),
    }

    def prepare(op: str, rest: tuple[Any, ...], policy: ExecutionPolicy) -> Callable[..., Tensor]:
        return lambda *x: registry.PRIMITIVES[op](*x, *rest, policy=policy)

    for op, (inputs, rest) in arguments.items():
        ways = [{"backend": name} for name in registry.backends_on(op, device)]
        yield from _compare(op, partial(prepare, op, rest), inputs, ways, case)


def measure_speed(case: Case) -> dict[str, Any]:
    """Forward and backward at `initial_training`'s widths, with some of the input masked."""
    torch.manual_seed(0)
    settings = model_config("initial_training").model.evoformer_stack
    settings.no_blocks = 1
    with torch.device(case.device):
        block: Any = randomize_(EvoformerStack(**settings)).blocks[0]
        m = torch.randn(1, case.rows, case.residues, settings.c_m)
        z = torch.randn(1, case.residues, case.residues, settings.c_z)
    # No row or column is empty, since attention is not defined there.
    new = Samples(Place(m.device, torch.float32))
    msa_mask, pair_mask = new.mask(*m.shape[:-1]), new.mask(*z.shape[:-1])
    pair = block.pair_stack
    layers: dict[str, tuple[Any, list[Tensor], list[Tensor]]] = {
        "row attention": (block.msa_att_row, [m, z], [msa_mask]),
        "column attention": (block.msa_att_col, [m], [msa_mask]),
        "outer product mean": (block.outer_product_mean, [m], [msa_mask, pair_mask]),
        "triangle multiplication": (pair.tri_mul_out, [z], [pair_mask]),
        "triangle attention": (pair.tri_att_start, [z], [pair_mask]),
        "transition": (block.msa_transition, [m], []),
        BLOCK: (block, [m, z], [msa_mask, pair_mask]),
    }

    def prepare(layer: Any, masks: list[Tensor], policy: ExecutionPolicy) -> Callable[..., Any]:
        set_policy(layer, policy)
        route_of(layer, Place(m.device, policy.compute_dtype))  # raises if a check fails
        call = partial(run_block, layer, recompute=False) if layer is block else layer
        return lambda *x: call(*x, *masks)

    found = [*_op_rows(case, z, pair_mask)]
    for name, (layer, inputs, masks) in layers.items():
        ways, adapter = [*_ways(case)], cuequivariance.ADAPTERS.get(name)
        dtype = _policy(case).compute_dtype
        if adapter and not (cuequivariance.import_fault() or adapter.limit(layer, dtype)):
            ways.append(ways[0] | {adapter.setting: True})
        found += _compare(name, partial(prepare, layer, masks), inputs, ways, case)
    return {"rows": found, "fastest": _fastest(found)}


def _fastest(rows: Sequence[Mapping[str, Any]]) -> Row:
    """The best settings for a block, and cuEquivariance for the layers where it wins."""

    def best(op: str) -> Row:
        sound = [row for row in rows if row["op"] == op and "fault" not in row]
        sound = [row for row in sound if row["settings"]["backend"] != registry.REFERENCE]  # N³
        return min(sound, key=lambda row: row["seconds"])["settings"] if sound else {}

    adapters = cuequivariance.ADAPTERS.items()
    return best(BLOCK) | {a.setting: True for op, a in adapters if a.setting in best(op)}
