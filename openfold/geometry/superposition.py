"""The rigid motion that best lays one set of points on another (Kabsch's method)."""

import torch
from jaxtyping import Float
from torch import Tensor

from openfold.geometry.rigid import Rigid
from openfold.geometry.rotation import Rotation
from openfold.geometry.vectors import masked_mean, multiply_matrices


@torch.no_grad()
def best_fit(
    moving: Float[Tensor, "*batch n 3"],
    fixed: Float[Tensor, "*batch n 3"],
    mask: Float[Tensor, "*batch n"],
) -> Rigid:
    """The motion [*], never a reflection, that brings `moving` nearest `fixed` where masked in."""
    mask = mask.float().unsqueeze(-1)
    moving_centre, fixed_centre = masked_mean(mask, moving, -2), masked_mean(mask, fixed, -2)
    covariance = multiply_matrices(
        (mask * (fixed - fixed_centre.unsqueeze(-2))).mT, moving - moving_centre.unsqueeze(-2)
    )
    # The SVD raises on NaN. A diverged prediction still shows, as a NaN translation.
    u, _, vh = torch.linalg.svd(covariance.nan_to_num(0.0, 0.0, 0.0))
    handedness = torch.linalg.det(multiply_matrices(u, vh)).sign()
    u[..., 2] *= handedness.unsqueeze(-1)
    rotation = Rotation(multiply_matrices(u, vh))
    return Rigid(rotation, fixed_centre - rotation.apply(moving_centre))
