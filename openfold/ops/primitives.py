"""The four operations under the layers, as plain torch.

These definitions are what the network computes. `registry.py` has faster back ends for them, each
used only while the definition is unedited. Callers pass `policy=`, which names the back end.
"""

import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.ops.precision import at_least_fp32, long_sum, mask_to_bias
from openfold.ops.registry import Primitive


@Primitive
def attention(
    q: Float[Tensor, "*batch rows heads queries dim"],
    k: Float[Tensor, "*batch rows heads keys dim"],
    v: Float[Tensor, "*batch rows heads keys value_dim"],
    bias: Float[Tensor, "*#batch #heads queries keys"] | None,
    mask: Shaped[Tensor, "*#batch #rows keys"] | None,
) -> Float[Tensor, "*batch rows heads queries value_dim"]:
    """`q` is already scaled. The rows share the bias, and `mask` is 0 at the keys to leave out."""
    logits = q @ k.mT
    if bias is not None:
        logits = logits + bias[..., None, :, :, :]
    if mask is not None:
        logits = logits + mask_to_bias(mask, logits.dtype)[..., None, None, :]
    return logits.softmax(-1) @ v


@Primitive
def triangle_product(
    a: Float[Tensor, "*batch res res c"], b: Float[Tensor, "*batch res res c"], outgoing: bool
) -> Float[Tensor, "*batch res res c"]:
    """Line 4 of Algorithm 11 (outgoing edges) or 12 (incoming)."""
    return long_sum("...ikc,...jkc->...ijc" if outgoing else "...kic,...kjc->...ijc", a, b)


@Primitive
def outer_product(
    a: Float[Tensor, "*batch seq rows c"], b: Float[Tensor, "*batch seq res e"]
) -> Float[Tensor, "*batch rows res c*e"]:
    """The outer products of each pair of residues, summed over the sequences and flattened."""
    return long_sum("...sic,...sje->...ijce", a, b).flatten(-2)


@Primitive
def layer_norm(
    x: Float[Tensor, "*batch c"],
    weight: Float[Tensor, " c"] | None,
    bias: Float[Tensor, " c"] | None,
    eps: float,
) -> Float[Tensor, "*batch c"]:
    """It works in fp32 and answers in the dtype of `x`."""
    wide = at_least_fp32(x.dtype)
    weight, bias = (None if part is None else part.to(wide) for part in (weight, bias))
    return F.layer_norm(x.to(wide), x.shape[-1:], weight, bias, eps).to(x.dtype)
