"""The side-chain torsion loss (Algorithm 27), averaged over the structure module's layers."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from ml_collections import ConfigDict
from torch import Tensor

from openfold.geometry.torsions import HALF_TURN_SIGN
from openfold.geometry.vectors import masked_mean, norm

_LAYERS_RESIDUES_ANGLES = (0, -2, -1)


def chi_loss(
    angles: Float[Tensor, "layers *batch res 7 2"], batch: Mapping[str, Tensor]
) -> Float[Tensor, "*batch"]:
    predicted, true = angles[..., 3:, :].float(), batch["chi_angles_sin_cos"]
    equivalent = true * HALF_TURN_SIGN[batch["aatype"]][..., 3:, :]
    error = torch.minimum(*((predicted - chi).square().sum(-1) for chi in (true, equivalent)))
    return masked_mean(batch["chi_mask"], error, _LAYERS_RESIDUES_ANGLES)


def angle_norm_loss(
    unnormalized: Float[Tensor, "layers *batch res 7 2"], seq_mask: Float[Tensor, "*batch res"]
) -> Float[Tensor, "*batch"]:
    """Keeps each predicted (sine, cosine) near the unit circle."""
    error = (norm(unnormalized.float(), 1e-6) - 1).abs()
    return masked_mean(seq_mask.unsqueeze(-1), error, _LAYERS_RESIDUES_ANGLES)


def supervised_chi_loss(
    structure: Mapping[str, Tensor], batch: Mapping[str, Tensor], config: ConfigDict
) -> Float[Tensor, "*batch"]:
    chi = chi_loss(structure["angles"], batch)
    angle_norm = angle_norm_loss(structure["unnormalized_angles"], batch["seq_mask"])
    return config.chi_weight * chi + config.angle_norm_weight * angle_norm
