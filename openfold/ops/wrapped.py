"""What the ops know of a tensor that holds only a part of its values, such as a sharded one."""

from typing import Any

from torch import Tensor


class Wrapped(Tensor):
    local: Tensor  # the values that are here

    @staticmethod
    def run_op(op: Any, arguments: tuple[Any, ...], named: dict[str, Any], policy: Any) -> Tensor:
        """Run a `Primitive` that has such a tensor among its arguments."""
        raise NotImplementedError


def local(x: Tensor) -> Tensor:
    return x.local if isinstance(x, Wrapped) else x
