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
Sizes = tuple[tuple[int, bool], ...]  # of a group's layers: output channels, and if it has a bias


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if torch.compiler.is_compiling():  # which joins the copies itself
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(targets, sources)


def _parts(whole: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return whole.split(list(sizes)) if len(sizes) > 1 else [whole]


def pack(groups: Sequence[Group], dtype: torch.dtype) -> list[Tensor | None]:
    """A weight and a bias for each group. A layer without a bias gets zeros if others have one."""
    packed: list[Tensor | None] = []
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    for group in groups:
        first, sizes = group[0].weight, [len(layer.weight) for layer in group]
        if len(group) == 1 and first.dtype == dtype:
            packed += [*group[0]]
            continue
        biased = [layer.bias is not None for layer in group]
        weight, bias = first.new_empty(sum(sizes), first.shape[1], dtype=dtype), None
        targets += [*_parts(weight, sizes)]
        sources += [layer.weight for layer in group]
        if any(biased):
            bias = (weight.new_empty if all(biased) else weight.new_zeros)(sum(sizes))
            targets += [x for x, has in zip(_parts(bias, sizes), biased, strict=True) if has]
            sources += [layer.bias for layer in group if layer.bias is not None]
        packed += [weight, bias]
    _copy_all(targets, sources)
    return packed


class Linear:
    """A packed group. It takes [position, channel] matrices, and holds its own gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None, trained: bool) -> None:
        self.weight, self.bias, self.trained = weight, bias, trained
        self.d_weight: Any = None
        self.d_bias: Any = None  # of the layers that have a bias

    def __call__(self, x: Tensor, relu: bool = False) -> Tensor:
        if relu and self.bias is not None and not (is_emulated(x) or torch.compiler.is_compiling()):
            return torch._addmm_activation(self.bias, x, self.weight.T)
        if is_emulated(x):
            out = matmul(x, self.weight.T)
            out = out if self.bias is None else out.add_(self.bias)
        else:
            out = F.linear(x, self.weight, self.bias)
        return out.relu_() if relu else out

    def backward(self, d_out: Tensor, x: Tensor, d_x: Tensor | None = None) -> Tensor:
        """Learn the weight. Return the gradient of `x`, added in place to `d_x` if given."""
        if self.trained:
            self.d_weight = matmul(d_out.T, x)
        return matmul(d_out, self.weight) if d_x is None else add_matmul_(d_x, d_out, self.weight)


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


def unpack_gradients(linears: Sequence[Linear], groups: Sequence[Sizes]) -> list[Any]:
    """A weight's and a bias's gradient for each layer that was packed, in at least fp32."""
    gradients, targets, sources = [], [], []
    for linear, group in zip(linears, groups, strict=True):
        d_weight = linear.d_weight
        if d_weight is not None and d_weight.dtype != at_least_fp32(d_weight.dtype):
            sources.append(d_weight)
            targets.append(d_weight := torch.empty_like(d_weight, dtype=torch.float32))
        d_weights = [] if d_weight is None else [*_parts(d_weight, [size for size, _ in group])]
        d_biases = [*_parts(linear.d_bias, [size for size, biased in group if biased])]
        for _, biased in group:
            gradients += [d_weights.pop(0) if d_weights else None]
            gradients += [d_biases.pop(0) if biased else None]
    _copy_all(targets, sources)
    return gradients
