"""The primitive ops on sharded tensors. Each has an axis that its definition does not mix."""

from typing import Any, NamedTuple

from torch import Tensor

from openfold.execution.sharding.tensor import ROWS, Sharded, group_of, joined, part, spread, whole
from openfold.ops import fingerprint
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.registry import Primitive


class _Axes(NamedTuple):
    arguments: tuple[int | None, ...]  # where each has the axis; None goes whole to every rank
    result: int


_UNMIXED = {
    "attention": _Axes((-4, -4, -4, None, -2), -4),
    # By channel, so that no rank ever holds all the edges.
    "triangle_product": _Axes((-1, -1, None), -1),
    "outer_product": _Axes((-2, None), ROWS),
}


def run_primitive(
    op: Primitive, arguments: tuple[Any, ...], named: dict[str, Any], policy: ExecutionPolicy | None
) -> Tensor:
    """An edited or new op runs its definition, in which whatever mixes the axis gathers."""
    x, group, axes = arguments[0], group_of(arguments), _UNMIXED.get(op.name)
    if op.name == "layer_norm" and isinstance(x, Sharded) and x.axis != -1:
        axes = _Axes((x.axis, None, None, None), x.axis)
    if group is None or axes is None or named or fingerprint.first_edit(op.definition):
        return op.definition(*arguments, **named)
    total = x.shape[axes.arguments[0]]
    parts = [
        whole(each) if axis is None else part(each, group, axis)
        for each, axis in zip(arguments, axes.arguments, strict=True)
    ]
    result = joined(op(*parts, policy=policy), group, axes.result, total)
    return spread(result, group, ROWS) if axes.result == -1 else result
