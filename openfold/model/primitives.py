"""Linear layers with the supplement's initialisation (section 1.11.4), LayerNorm and dropout."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from openfold.ops.arguments import Affine, Residual
from openfold.ops.layer_norm import layer_norm
from openfold.ops.policy import ExecutionPolicy, PolicyModule
from openfold.ops.precision import LAYER_NORM_EPS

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


class LayerNorm(nn.LayerNorm):
    def __init__(self, c_in: int, eps: float = LAYER_NORM_EPS) -> None:
        super().__init__(c_in, eps)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, affine(self), self.eps)


def affine(*layers: nn.Linear | nn.LayerNorm) -> Affine:
    """The parameters of one layer, or of several fused into one."""
    if len(layers) == 1:
        return Affine(layers[0].weight, layers[0].bias)
    biases = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return Affine(torch.cat([layer.weight for layer in layers]), biases)


def one_batch_axis(x: Tensor, trailing: int) -> Tensor:
    """Reshape any number of leading axes, none included, into exactly one."""
    return x if x.ndim == trailing + 1 else x.reshape(-1, *x.shape[x.ndim - trailing :])


def one_hot(index: Tensor, classes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Unlike torch's, it makes no int64 copy and does not wait for the device to check a range."""
    return (index[..., None] == torch.arange(classes, device=index.device)).to(dtype)


class Sublayer(PolicyModule):
    def policy_with(self, chunk_size: int | None) -> ExecutionPolicy:
        """Downstream projects pass `chunk_size` with each call; our own code never does."""
        return self.policy if chunk_size is None else replace(self.policy, chunk_size=chunk_size)


class ResidualBlock(PolicyModule):
    def residual(self, x: Tensor, dropout: float = 0.0) -> Residual:
        """The connection around a sublayer, with dropout shared by the rows (section 1.11.6).

        Without gradients it lets the sublayer overwrite `x`.
        """
        keep = None
        if dropout and self.training and self.policy.dropout:
            noise = torch.rand((x.shape[0], 1, *x.shape[2:]), device=x.device)
            keep = (noise >= dropout).to(x.dtype) / (1 - dropout)
        return Residual(keep, overwrite=not torch.is_grad_enabled())
