"""A method that does not mix one of its axes, as its annotations describe it."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from openfold.ops.tiling import even_slices

# The axes that count residues or sequences, by their names in annotations.
POSITIONS = ("rows", "res", "seq", "length")


def _axes(annotation: Any) -> dict[int, str]:
    """The named axes of a jaxtyping annotation, counted from the end."""
    for choice in (annotation, *typing.get_args(annotation)):
        names = [name.lstrip("#") for name in getattr(choice, "dim_str", "").split()]
        if names:
            return {index - len(names): name for index, name in enumerate(names)}
    return {}


@dataclass(frozen=True)
class Independent:
    """A method that treats each index of `axis` alone, with the axes that its annotations name."""

    method: Callable[..., Tensor]
    name: str
    number: int  # its place in `METHODS`, by which compiled code finds it
    axis: str
    attends: bool
    parameters: tuple[str, ...]
    axes: Mapping[str, dict[int, str]]
    cut: Mapping[str, int]  # where each argument that has the axis has it, and "return"

    @classmethod
    def of(cls, method: Callable[..., Tensor], axis: str, attends: bool) -> "Independent":
        annotations = inspect.get_annotations(method, eval_str=True)
        axes = {name: _axes(annotation) for name, annotation in annotations.items()}
        cut = {name: at for name, named in axes.items() for at in named if named[at] == axis}
        if "return" not in cut or len(cut) < 2:
            raise TypeError(
                f"{method.__qualname__} is declared independent along {axis!r}, so the annotations "
                "of its result and of an argument must name that axis. Or remove @independent."
            )
        parameters = tuple(inspect.signature(method).parameters)[1:]
        found = cls(method, method.__qualname__, len(METHODS), axis, attends, parameters, axes, cut)
        METHODS.append(found)
        return found

    def tiled_arguments(self, arguments: Mapping[str, Any]) -> tuple[list[str], int]:
        """The arguments to cut, and their size. One of size 1 is broadcast, so it stays whole."""
        sizes = {
            name: x.shape[self.cut[name]]
            for name, x in arguments.items()
            if name in self.cut and isinstance(x, Tensor) and x.ndim >= -self.cut[name]
        }
        total = max([1, *sizes.values()])
        return [name for name, size in sizes.items() if size == total], total


METHODS: list[Independent] = []


def call_by_name(
    method: Callable[..., Tensor], layer: nn.Module, names: list[str], *values: Any
) -> Any:
    return method(layer, **dict(zip(names, values, strict=True)))


def tiles_of(declared: Independent, arguments: Mapping[str, Any], most: int) -> Iterator[list[Any]]:
    names, total = declared.tiled_arguments(arguments)
    sizes = [run.stop - run.start for run in even_slices(total, most)]
    parts = {name: arguments[name].split(sizes, declared.cut[name]) for name in names}
    for index in range(len(sizes)):
        yield [parts[name][index] if name in parts else x for name, x in arguments.items()]
