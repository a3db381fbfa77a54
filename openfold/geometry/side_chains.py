"""All atoms from backbone frames and torsion angles (Algorithm 24)."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from openfold.geometry.atoms import ATOM14_EXISTS
from openfold.geometry.rigid import Rigid
from openfold.geometry.rotation import Rotation
from openfold.geometry.tables import Table
from openfold.geometry.vectors import multiply_matrices
from openfold.np import residue_constants as rc

_DEFAULT_FRAMES = Table(rc.restype_rigid_group_default_frame)
_IDEAL_POSITIONS = Table(rc.restype_atom14_rigid_group_positions)
_ATOM_IN_GROUP = Table(np.eye(8)[rc.restype_atom14_to_rigid_group])


def torsion_angles_to_frames(
    backbone: Rigid,
    angles: Float[Tensor, "*batch res 7 2"],
    aatype: Int[Tensor, "... res"],
    default_frames: Float[Tensor, "21 8 4 4"] | None = None,
) -> Rigid:
    """The global frames [*, res, 8] of the rigid groups, from sines and cosines of the torsions."""
    default = _DEFAULT_FRAMES[aatype] if default_frames is None else default_frames[aatype]
    x, y, z, origin = default[..., :3, :].unbind(-1)
    sin, cos = angles.float().split(1, dim=-1)
    # The backbone group does not turn.
    sin, cos = F.pad(sin, (0, 0, 1, 0)), F.pad(cos, (0, 0, 1, 0), value=1.0)
    y, z = cos * y + sin * z, cos * z - sin * y
    turned = Rigid(Rotation(torch.stack([x.expand_as(y), y, z], dim=-1)), origin.expand_as(y))

    groups = list(turned.to_tensor_4x4().unbind(-3))
    for group in (5, 6, 7):  # chi2 to chi4 each hang on the one before
        groups[group] = multiply_matrices(groups[group - 1], groups[group])
    in_backbone = torch.stack(groups, dim=-3)
    to_global = backbone.to_tensor_4x4().unsqueeze(-3)
    return Rigid.from_tensor_4x4(multiply_matrices(to_global, in_backbone))


def place_atoms(
    frames: Rigid,
    atom_in_group: Float[Tensor, "... res 14 8"],
    local_positions: Float[Tensor, "... res 14 3"],
    exists: Float[Tensor, "... res 14"],
) -> Float[Tensor, "*batch res 14 3"]:
    # A one-hot product rather than a gather, whose backward pass is not deterministic on CUDA.
    own_frames = multiply_matrices(atom_in_group, frames.to_tensor_4x4().flatten(-2))
    own_frames = own_frames.unflatten(-1, (4, 4))
    return Rigid.from_tensor_4x4(own_frames).apply(local_positions) * exists.unsqueeze(-1)


def frames_to_atom14(
    frames: Rigid, aatype: Int[Tensor, "... res"]
) -> Float[Tensor, "*batch res 14 3"]:
    """Each atom at its ideal position in its group's frame. Absent atoms are zero."""
    return place_atoms(
        frames, _ATOM_IN_GROUP[aatype], _IDEAL_POSITIONS[aatype], ATOM14_EXISTS[aatype]
    )
