"""Linear layers and LayerNorms applied tile by tile, summing their own gradients in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from openfold.ops.precision import LAYER_NORM_EPS, at_least_fp32

aten = torch.ops.aten
Moments = tuple[Tensor, Tensor]


def write(target: Tensor, operation: Callable[..., Tensor], *operands: Any) -> None:
    """Compute straight into a slice of a larger tensor. The compiler fuses the copy by itself."""
    if torch.compiler.is_compiling():
        target.copy_(operation(*operands))
    else:
        operation(*operands, out=target)


def flat(x: Tensor) -> Tensor:
    """A tile as a contiguous [position, channel] matrix."""
    return x.contiguous().view(-1, x.shape[-1])


def _summed(total: Tensor | None, part: Tensor) -> Tensor:
    return part.to(at_least_fp32(part.dtype)) if total is None else total.add_(part)


class Layer:
    """One weight and bias in the compute dtype, for use as a linear layer or as a LayerNorm."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, trained: bool = False
    ) -> None:
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.trained = trained
        self.d_weight: Tensor | None = None
        self.d_bias: Tensor | None = None

    def add_gradients(self, d_weight: Tensor | None, d_bias: Tensor | None) -> None:
        if d_weight is not None:
            self.d_weight = _summed(self.d_weight, d_weight)
        if d_bias is not None:
            self.d_bias = _summed(self.d_bias, d_bias)

    def linear(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def linear_by_channel(self, x: Tensor) -> Tensor:
        """The same result, laid out as [channel, position]."""
        result = self.weight @ x.T
        return result if self.bias is None else result.add_(self.bias[:, None])

    def linear_backward(self, d_out: Tensor, x: Tensor, d_x: Tensor | None = None) -> Tensor:
        """Return the gradient of `x`, added in place to `d_x` if that is given."""
        if self.trained:
            if self.d_weight is not None and self.d_weight.dtype == x.dtype:
                self.d_weight.addmm_(d_out.T, x)
            else:
                self.add_gradients(d_out.T @ x, None)
            if self.bias is not None:
                self.add_gradients(None, d_out.sum(0, dtype=at_least_fp32(x.dtype)))
        return d_out @ self.weight if d_x is None else d_x.addmm_(d_out, self.weight)

    def normalize(self, x: Tensor, eps: float = LAYER_NORM_EPS) -> tuple[Tensor, Moments]:
        normed, mean, inverse_std = torch.native_layer_norm(
            x, x.shape[-1:], self.weight, self.bias, eps
        )
        return normed, (mean, inverse_std)

    def normalize_backward(self, d_out: Tensor, x: Tensor, moments: Moments) -> Tensor:
        wanted = [True, self.trained, self.trained and self.bias is not None]
        d_x, d_weight, d_bias = aten.native_layer_norm_backward(
            d_out, x, x.shape[-1:], *moments, self.weight, self.bias, wanted
        )
        if self.trained:
            self.add_gradients(d_weight, d_bias)
        return d_x
