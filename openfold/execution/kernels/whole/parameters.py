"""A sublayer's parameters: cast and packed in one launch, and their gradients unpacked in one."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from openfold.ops.matmul import add_matmul_, is_emulated, matmul
from openfold.ops.portable.layer_norm import Affine
from openfold.ops.precision import LAYER_NORM_EPS, at_least_fp32

Group = Sequence[Affine]  # linear layers of one input, which run as one


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if torch.compiler.is_compiling():  # which joins the copies itself
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(targets, sources)


def _row_ranges(sizes: Sequence[int]) -> list[slice]:
    return [slice(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


def pack(groups: Sequence[Group], dtype: torch.dtype) -> list[Tensor | None]:
    """A weight and a bias for each group. A layer without a bias gets zeros if others have one."""
    packed, targets, sources = [], [], []
    for group in groups:
        first, sizes = group[0].weight, [len(layer.weight) for layer in group]
        if len(group) == 1 and first.dtype == dtype:
            packed += group[0]
            continue
        biased = [layer.bias is not None for layer in group]
        weight, bias = first.new_empty(sum(sizes), first.shape[1], dtype=dtype), None
        if any(biased):
            bias = (weight.new_empty if all(biased) else weight.new_zeros)(sum(sizes))
        for layer, rows in zip(group, _row_ranges(sizes), strict=True):
            for whole, part in zip((weight, bias), layer, strict=True):
                if whole is not None and part is not None:
                    targets.append(whole[rows])
                    sources.append(part)
        packed += [weight, bias]
    _copy_all(targets, sources)
    return packed


class Linear:
    """A packed group. It takes contiguous activations, and holds its own gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None, trained: bool) -> None:
        self.weight, self.bias, self.trained = weight, bias, trained
        self.d_weight: Any = None
        self.d_bias: Any = None

    def __call__(self, x: Tensor, relu: bool = False) -> Tensor:
        rows = x.flatten(0, -2)
        if relu and self.bias is not None and not (is_emulated(x) or torch.compiler.is_compiling()):
            out = torch._addmm_activation(self.bias, rows, self.weight.T)
        else:
            if is_emulated(x):
                out = matmul(rows, self.weight.T)
                out = out if self.bias is None else out.add_(self.bias)
            else:
                out = F.linear(rows, self.weight, self.bias)
            out = out.relu_() if relu else out
        return out.unflatten(0, x.shape[:-1])

    def backward(self, d_out: Tensor, x: Tensor, d_x: Tensor | None = None) -> Tensor:
        """Learn the weight. Return the gradient of `x`, added in place to `d_x` if given."""
        return self.backward_from_rows(d_out.flatten(0, -2), x, d_x)

    def backward_from_rows(self, d_rows: Tensor, x: Tensor, d_x: Tensor | None = None) -> Tensor:
        if self.trained:
            self.d_weight = matmul(d_rows.T, x.flatten(0, -2))
        if d_x is None:
            return matmul(d_rows, self.weight).view(x.shape)
        add_matmul_(d_x.flatten(0, -2), d_rows, self.weight)
        return d_x


class Norm:
    """A LayerNorm. `own` is the module that provides the step."""

    def __init__(self, weight: Tensor, bias: Tensor, own: Any) -> None:
        self.affine, self.own = Affine(weight, bias), own
        self.gradients: Any = None

    def __call__(self, x: Tensor, eps: float = LAYER_NORM_EPS) -> Tensor:
        return self.own.normalize(x, self.affine, eps)

    def backward(
        self, d_out: Tensor, x: Tensor, carried: Tensor | None = None, eps: float = LAYER_NORM_EPS
    ) -> Tensor:
        d_x, self.gradients = self.own.normalize_backward(d_out, x, self.affine, eps, carried)
        return d_x


def unpack_gradients(linears: Sequence[Linear], sizes: Sequence[Sequence[int]]) -> list[Any]:
    """A weight's and a bias's gradient for each layer that was packed, in at least fp32."""
    gradients, targets, sources = [], [], []
    for linear, group in zip(linears, sizes, strict=True):
        d_weight = linear.d_weight
        if d_weight is not None and d_weight.dtype != at_least_fp32(d_weight.dtype):
            sources.append(d_weight)
            targets.append(d_weight := torch.empty_like(d_weight, dtype=torch.float32))
        for rows in _row_ranges(group):
            gradients += [None if x is None else x[rows] for x in (d_weight, linear.d_bias)]
    _copy_all(targets, sources)
    return gradients
