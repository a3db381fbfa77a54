"""Starting a Triton kernel. On fake tensors it is announced instead, for whoever counts them."""

import importlib
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

torch.library.define("openfold::kernel", "(Tensor[] operands, str name, int flops) -> ()")
torch.library.register_fake("openfold::kernel", lambda operands, name, flops: None)


class Strided(NamedTuple):
    """A tensor as a kernel is to walk it. Unlike a view, it costs no call into torch."""

    tensor: Tensor
    strides: tuple[int, ...]


Operand = Tensor | Strided | None


def _with_strides(x: Operand) -> tuple[Tensor, tuple[int, ...]] | None:
    return None if x is None else (x, x.stride()) if isinstance(x, Tensor) else (x[0], x[1])


def launch(
    path: str,
    programs: int,
    tensors: Sequence[Operand],
    *scalars: Any,
    flops: int = 0,
    **constants: Any,
) -> None:
    """`path` is "module.kernel" in this folder. Each tensor is passed with its strides."""
    pairs = [*map(_with_strides, tensors)]
    operands = [pair[0] for pair in pairs if pair is not None]
    module, _, name = path.partition(".")
    if isinstance(operands[0], FakeTensor):
        torch.ops.openfold.kernel(operands, name, flops)
        return
    kernel = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    # Triton launches on the current device, which need not be that of the tensors.
    with torch.cuda.device(operands[0].device) if operands[0].is_cuda else nullcontext():
        kernel[(programs,)](*pairs, *scalars, **constants)
