"""The features that the template embedders read, derived from the templates' atoms."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from ml_collections import ConfigDict
from torch import Tensor

from openfold.geometry.atoms import pseudo_beta
from openfold.geometry.rigid import Rigid
from openfold.geometry.torsions import torsion_angles
from openfold.geometry.vectors import exact_matmul, norm, pair_mask
from openfold.model.embedders import distance_bins
from openfold.model.primitives import one_hot

TEMPLATE_LETTERS = 22  # with X and the gap
_TORSION_KEYS = ("torsion_angles_sin_cos", "alt_torsion_angles_sin_cos", "torsion_angles_mask")
_PSI, _CHI1 = 2, 3


class TemplateAtoms(NamedTuple):
    aatype: Int[Tensor, "batch template res"]
    positions: Float[Tensor, "batch template res 37 3"]
    mask: Float[Tensor, "batch template res 37"]

    @classmethod
    def from_batch(cls, batch: Mapping[str, Tensor]) -> "TemplateAtoms":
        """Empty slots and padded residues come out blank, whatever filled them."""
        present = batch["seq_mask"][:, None, :]
        if "template_mask" in batch:
            present = present * batch["template_mask"][:, :, None]
        return cls(
            batch["template_aatype"] * present.long(),
            batch["template_all_atom_positions"] * present[..., None, None],
            batch["template_all_atom_mask"] * present[..., None],
        )


class PairGeometry(NamedTuple):
    """Each is [batch, template, res, res, channel]."""

    distances: Tensor
    beta_mask: Tensor
    directions: Tensor
    backbone_mask: Tensor


def pair_geometry(atoms: TemplateAtoms, config: ConfigDict) -> PairGeometry:
    beta, beta_mask = pseudo_beta(*atoms)
    bins = config.distogram
    distances = distance_bins(beta, bins.min_bin, bins.max_bin, bins.no_bins)
    if config.use_unit_vector:
        n, ca, c = atoms.positions[..., :3, :].unbind(-2)
        axes = Rigid.make_transform_from_reference(n, ca, c).get_rots().get_rot_mats()
        offsets = exact_matmul(ca[..., None, :, :] - ca[..., :, None, :], axes)
        directions = (offsets / norm(offsets, 1e-12, keepdim=True)).to(distances.dtype)
    else:
        directions = distances.new_zeros((*distances.shape[:-1], 3))
    return PairGeometry(
        distances,
        pair_mask(beta_mask)[..., None].to(distances.dtype),
        directions,
        pair_mask(atoms.mask[..., :3].amin(-1))[..., None].to(distances.dtype),
    )


def monomer_row_features(
    atoms: TemplateAtoms, batch: Mapping[str, Tensor]
) -> tuple[Float[Tensor, "batch template res 57"], Float[Tensor, "batch template res"]]:
    torsions = torsion_angles(*atoms)
    angles, alternatives, mask = (batch.get(f"template_{k}", torsions[k]) for k in _TORSION_KEYS)
    letters = one_hot(atoms.aatype, TEMPLATE_LETTERS)
    features = torch.cat([letters, angles.flatten(-2), alternatives.flatten(-2), mask], -1)
    return features, torsions["torsion_angles_mask"][..., _PSI]


def multimer_row_features(
    atoms: TemplateAtoms,
) -> tuple[Float[Tensor, "batch template res 34"], Float[Tensor, "batch template res"]]:
    torsions = torsion_angles(*atoms)
    mask = torsions["torsion_angles_mask"][..., _CHI1:]
    sin, cos = (torsions["torsion_angles_sin_cos"][..., _CHI1:, :] * mask[..., None]).unbind(-1)
    return torch.cat([one_hot(atoms.aatype, TEMPLATE_LETTERS), sin, cos, mask], -1), mask[..., 0]
