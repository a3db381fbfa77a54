"""Telling torch.compile what not to trace."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def constant_when_compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
