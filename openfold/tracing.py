"""What code needs so that torch.compile traces it rightly."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

T = TypeVar("T")


def constant_when_compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.assume_constant_result`, without the seconds that its import takes.

    Its arguments must be plain values. Give it an object as the `id` of a `Findable`.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unaliased(result: Tensor) -> Tensor:
    """For the result of an autograd function that was filled in place.

    Compiled by torch 2.11, it would get a gradient of 0. The compiler drops the copy.
    """
    return result.clone() if torch.compiler.is_compiling() else result


_BY_ID: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Findable:
    def __new__(cls, *_: Any, **__: Any) -> Any:  # which a copy goes through too
        made = super().__new__(cls)
        _BY_ID[id(made)] = made
        return made


def find(identity: int) -> Any:
    return _BY_ID[identity]
