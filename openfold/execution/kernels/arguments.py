"""What a sublayer's kernel is given, beside its activations."""

from typing import NamedTuple

from torch import Tensor

from openfold.ops.portable.layer_norm import Affine


class AttentionWeights(NamedTuple):
    norm: Affine
    qkv: Affine  # [query | key | value], the query already scaled by 1 / sqrt(head size)
    gate: Affine
    out: Affine


class TransitionWeights(NamedTuple):
    norm: Affine
    expand: Affine
    contract: Affine


class TriangleWeights(NamedTuple):
    norm_in: Affine
    edges: Affine  # [a | b | gate of a | gate of b]
    norm_out: Affine
    gate: Affine
    out: Affine


class Residual(NamedTuple):
    """Asks a sublayer for `x + keep * update` in place of the bare update."""

    keep: Tensor | None = None  # dropout factors [batch, 1, length, channel], shared by the rows
    overwrite: bool = False  # the result may take the memory of x; only without gradients
    # In place of `keep`: uniform numbers of its shape, and the rate below which they drop a value.
    draws: Tensor | None = None
    rate: float = 0.0

    def factors(self, x: Tensor) -> Tensor | None:
        if self.draws is None:
            return self.keep
        return (self.draws >= self.rate).to(x.dtype) / (1 - self.rate)

    def transposed(self) -> "Residual":
        keep, draws = (None if x is None else x.transpose(-3, -2) for x in (self.keep, self.draws))
        return Residual(keep, self.overwrite, draws, self.rate)
