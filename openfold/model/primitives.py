"""Linear layers with the supplement's initialisation (section 1.11.4), LayerNorm and dropout."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from openfold.execution.layer import Layer
from openfold.ops.policy import PolicyModule
from openfold.ops.precision import LAYER_NORM_EPS
from openfold.ops.primitives import layer_norm

# The mass and the standard deviation of a unit normal that is cut off at ±2.
_TRUNCATED_MASS = math.erf(math.sqrt(2))
_TRUNCATED_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / _TRUNCATED_MASS)


def _truncated_normal_(weight: Tensor, variance: float) -> None:
    std = math.sqrt(variance / max(1, weight.shape[1])) / _TRUNCATED_STD
    weight.uniform_(-_TRUNCATED_MASS, _TRUNCATED_MASS).erfinv_().mul_(std * math.sqrt(2))


_INITIALISERS: dict[str, Callable[[Tensor], object]] = {
    "default": lambda weight: _truncated_normal_(weight, 1.0),  # LeCun
    "relu": lambda weight: _truncated_normal_(weight, 2.0),  # He
    "glorot": nn.init.xavier_uniform_,
    "normal": lambda weight: nn.init.kaiming_normal_(weight, nonlinearity="linear"),
    "gating": nn.init.zeros_,
    "final": nn.init.zeros_,
}


class Linear(nn.Linear):
    def __init__(self, in_dim: int, out_dim: int, bias: bool = True, init: str = "default") -> None:
        if init not in _INITIALISERS:
            raise ValueError(f"init is {init!r}; it must be one of {sorted(_INITIALISERS)}")
        self.init = init
        super().__init__(in_dim, out_dim, bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.weight.is_meta:
            return
        _INITIALISERS[self.init](self.weight)
        if self.bias is not None:
            self.bias.fill_(1.0 if self.init == "gating" else 0.0)

    def forward(self, input: Float[Tensor, "*batch c_in"]) -> Float[Tensor, "*batch c_out"]:
        return F.linear(input, self.weight, self.bias)


class LayerNorm(nn.LayerNorm, PolicyModule):
    def __init__(self, c_in: int, eps: float = LAYER_NORM_EPS) -> None:
        super().__init__(c_in, eps)

    def forward(self, x: Float[Tensor, "*batch c"]) -> Float[Tensor, "*batch c"]:
        return layer_norm(x, self.weight, self.bias, self.eps, policy=self.policy)


def one_hot(index: Tensor, classes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Unlike torch's, it makes no int64 copy and does not wait for the device to check a range."""
    return (index[..., None] == torch.arange(classes, device=index.device)).to(dtype)


class ResidualBlock(Layer):
    """A block of residual updates, with dropout that rows or columns share (section 1.11.6)."""

    def dropout_rowwise(self, x: Float[Tensor, "*batch rows res c"], rate: float) -> Tensor:
        return self.shared_dropout(x, rate, -3)

    def dropout_columnwise(self, x: Float[Tensor, "*batch rows res c"], rate: float) -> Tensor:
        return self.shared_dropout(x, rate, -2)

    def shared_dropout(self, x: Tensor, rate: float, axis: int) -> Tensor:
        factors = self.dropout_factors(x, rate, axis)
        return x if factors is None else x * factors

    def dropout_factors(self, x: Tensor, rate: float, axis: int) -> Tensor | None:
        draws = self.dropout_draws(x, rate, axis)
        return None if draws is None else (draws >= rate).to(x.dtype) / (1 - rate)

    def dropout_draws(self, x: Tensor, rate: float, axis: int) -> Tensor | None:
        if not (rate and self.training and self.policy.dropout):
            return None
        shape = list(x.shape)
        shape[axis] = 1
        return torch.rand(shape, device=x.device)
