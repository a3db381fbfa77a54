"""Linear layers and LayerNorms applied tile by tile, summing their own gradients in fp32."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from openfold.execution.kernels.arguments import Affine
from openfold.ops.matmul import add_matmul_, matmul
from openfold.ops.portable.layer_norm import Moments, layer_norm_backward, layer_norm_forward
from openfold.ops.precision import LAYER_NORM_EPS, at_least_fp32

aten = torch.ops.aten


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
    """One weight and bias, for use as a linear layer or as a LayerNorm."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, trained: bool = False
    ) -> None:
        if weight.ndim > 1 or not weight.is_cpu:  # a CPU's LayerNorm takes fp32 parameters
            weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        self.weight, self.bias, self.trained = weight, bias, trained
        self._transposed: Tensor | None = None
        self.d_weight: Tensor | None = None
        self.d_bias: Tensor | None = None

    def add_gradients(self, d_weight: Tensor | None, d_bias: Tensor | None) -> None:
        if d_weight is not None:
            self.d_weight = _summed(self.d_weight, d_weight)
        if d_bias is not None:
            self.d_bias = _summed(self.d_bias, d_bias)

    def product(self, x: Tensor) -> Tensor:
        """The linear layer without its bias."""
        if self._transposed is None:
            # A CPU's BLAS is up to a quarter faster when neither factor is a transposed view.
            self._transposed = self.weight.T.contiguous() if x.is_cpu else self.weight.T
        return matmul(x, self._transposed)

    def linear(self, x: Tensor) -> Tensor:
        if not x.is_cpu:  # cuBLAS adds the bias for free
            return F.linear(x, self.weight, self.bias)
        return self.product(x) if self.bias is None else self.product(x).add_(self.bias)

    def linear_by_channel(self, x: Tensor) -> Tensor:
        """The same result, laid out as [channel, position]."""
        result = matmul(self.weight, x.T)
        return result if self.bias is None else result.add_(self.bias[:, None])

    def learn_weight(self, d_out: Tensor, x: Tensor) -> None:
        if self.d_weight is None:
            self.add_gradients(matmul(d_out.T, x), None)
        else:
            add_matmul_(self.d_weight, d_out.T, x)

    def learn(self, d_out: Tensor, x: Tensor) -> None:
        """Add a tile's share to the gradients of the weight and the bias."""
        if self.trained:
            self.learn_weight(d_out, x)
            if self.bias is not None:
                self.add_gradients(None, d_out.sum(0, dtype=at_least_fp32(x.dtype)))

    def input_gradient(self, d_out: Tensor) -> Tensor:
        return matmul(d_out, self.weight)

    def linear_backward(self, d_out: Tensor, x: Tensor, d_x: Tensor | None = None) -> Tensor:
        """Learn, and return the gradient of `x`, added in place to `d_x` if that is given."""
        self.learn(d_out, x)
        return self.input_gradient(d_out) if d_x is None else add_matmul_(d_x, d_out, self.weight)

    def normalize(self, x: Tensor, eps: float = LAYER_NORM_EPS) -> tuple[Tensor, Moments]:
        return layer_norm_forward(x, Affine(self.weight, self.bias), eps)

    def normalize_backward(self, d_out: Tensor, x: Tensor, moments: Moments) -> Tensor:
        norm = Affine(self.weight, self.bias)
        d_x, d_weight, d_bias = layer_norm_backward(d_out, x, moments, norm, self.trained)
        self.add_gradients(d_weight, d_bias)
        return d_x
