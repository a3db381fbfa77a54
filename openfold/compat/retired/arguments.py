"""What each retired argument does: `name(value, method, layer, *inputs)` makes the call with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from openfold.execution.fusions.blocks import FUSIONS
from openfold.execution.kernels.arguments import Residual
from openfold.execution.layer import following, recomputed
from openfold.execution.routes import route_of
from openfold.ops.checking import Place
from openfold.ops.policy import set_policy
from openfold.ops.tiling import one_batch_axis

Method = Callable[..., Any]


def chunk_size(rows: int, method: Method, layer: Any, *inputs: Any) -> Any:
    """A stack keeps it, since recomputation runs after the call. A layer uses it this once."""
    before = layer.policy
    if rows == before.chunk_size:
        return method(layer, *inputs)
    set_policy(layer, replace(before, chunk_size=rows))
    try:
        return method(layer, *inputs)
    finally:
        if not hasattr(layer, "blocks"):
            set_policy(layer, before)


def residual(connection: Residual, method: Method, layer: Any, x: Tensor, *rest: Any) -> Tensor:
    """The input plus the update. The outer product mean adds to `z` instead."""
    update, keep = method(layer, x, *rest), connection.keep
    if hasattr(layer, "linear_out"):
        return update
    if keep is not None:
        by_columns = hasattr(layer, "_msa_att") or not getattr(layer, "starting", True)
        keep = keep.transpose(1, 2) if by_columns else keep
        update = (one_batch_axis(update, 3) * keep).reshape(update.shape)
    return x.to(update.dtype) + update


def z(pair: Tensor, method: Method, layer: Any, *inputs: Any) -> Tensor:
    return method(layer, *inputs) + pair


def mask(positions: Tensor, method: Method, layer: Any, *inputs: Any) -> Tensor:
    result = method(layer, *inputs)
    return result * positions[..., None].to(result.dtype)


def recompute(enabled: bool, method: Method, block: Any, *inputs: Tensor) -> Any:
    if not enabled:
        return method(block, *inputs)
    route = block._route or route_of(block, Place.of(inputs[0]))
    run = partial(recomputed, block, partial(method, block))
    if route.fusion:
        run = partial(FUSIONS[route.fusion].run, block, recompute=True)
    return following(block, route, run)(*inputs)
