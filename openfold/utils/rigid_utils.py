"""Upstream's path to rotations and rigid frames."""

from openfold.geometry.quaternions import (
    invert_quat,
    quat_multiply,
    quat_multiply_by_vec,
    quat_to_rot,
    rot_to_quat,
)
from openfold.geometry.rigid import Rigid
from openfold.geometry.rotation import Rotation
from openfold.geometry.vectors import multiply_matrices as rot_matmul
from openfold.geometry.vectors import multiply_vector as rot_vec_mul

__all__ = [
    "Rigid",
    "Rotation",
    "invert_quat",
    "quat_multiply",
    "quat_multiply_by_vec",
    "quat_to_rot",
    "rot_matmul",
    "rot_to_quat",
    "rot_vec_mul",
]
