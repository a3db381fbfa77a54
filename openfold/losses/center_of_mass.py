"""AlphaFold-Multimer's loss that keeps chains from collapsing onto each other."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from openfold.geometry.atoms import CA
from openfold.geometry.vectors import distances, masked_mean, pair_mask

_LENGTH_SCALE = 20.0  # Å


def chain_center_of_mass_loss(
    atom37: Float[Tensor, "*batch res 37 3"], batch: Mapping[str, Tensor], clamp_distance: float
) -> Float[Tensor, "*batch"]:
    """The squared amount by which two chains' centres are too close, over all pairs of chains.

    An error in their distance is free down to `clamp_distance`, which is negative.
    """
    resolved, chain = batch["all_atom_mask"][..., CA], batch["asym_id"]
    # Each residue stands for its chain, with a weight of one over the chain's size. That way
    # no shape depends on the number of chains.
    chain_mates = (chain.unsqueeze(-1) == chain.unsqueeze(-2)) * resolved.unsqueeze(-2)
    share = resolved / chain_mates.sum(-1).clamp(min=1)
    both = torch.stack([atom37[..., CA, :].float(), batch["all_atom_positions"][..., CA, :]])
    weighted = (both * share.unsqueeze(-1)).mT
    centres = (chain_mates.unsqueeze(-3) * weighted.unsqueeze(-2)).sum(-1).mT
    predicted, true = distances(centres, centres)
    shortfall = (predicted - true - clamp_distance).clamp(max=0) / _LENGTH_SCALE
    return masked_mean(pair_mask(share), shortfall.square(), (-2, -1))
