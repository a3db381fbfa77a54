"""Quaternions (w, x, y, z). Each operation is one contraction with a constant table."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from openfold.geometry.tables import Table
from openfold.geometry.vectors import multiply_vector


def _hamilton_product() -> np.ndarray:
    """[k, i, j]: the coefficient of a_i b_j in component k of ab."""
    table = np.zeros((4, 4, 4))
    table[:, 0, :] = table[:, :, 0] = np.eye(4)
    for i, j, k in ((1, 2, 3), (2, 3, 1), (3, 1, 2)):
        table[0, i, i], table[k, i, j], table[k, j, i] = -1, 1, -1
    return table


_SIGNS = np.array([1.0, -1.0, -1.0, -1.0])
_HAMILTON = _hamilton_product()
# [a, b, i, j]: the coefficient of q_i q_j in entry (a, b) of the matrix of v -> q v q*.
_SANDWICH = np.einsum("akj,kib,j->abij", _HAMILTON[1:], _HAMILTON[:, :, 1:], _SIGNS)
_SANDWICH = (_SANDWICH + _SANDWICH.swapaxes(-1, -2)) / 2

_CONJUGATE = Table(_SIGNS)
_PRODUCT = Table(_HAMILTON.reshape(4, 16))
_PRODUCT_WITH_VECTOR = Table(_HAMILTON[:, :, 1:].reshape(4, 12))
_TO_MATRIX = Table(_SANDWICH.reshape(9, 16))
_FROM_MATRIX = Table(_SANDWICH.reshape(9, 16).T)
_IDENTITY = Table(np.eye(4))


def _bilinear(table: Table, a: Tensor, b: Tensor) -> Tensor:
    products = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return multiply_vector(table.beside(products), products)


def quat_multiply(quat1: Tensor, quat2: Tensor) -> Tensor:
    return _bilinear(_PRODUCT, quat1, quat2)


def quat_multiply_by_vec(quat: Tensor, vec: Tensor) -> Tensor:
    """The product with the pure quaternion (0, vec)."""
    return _bilinear(_PRODUCT_WITH_VECTOR, quat, vec)


def invert_quat(quat: Tensor) -> Tensor:
    return quat * _CONJUGATE.beside(quat) / (quat * quat).sum(-1, keepdim=True)


def quat_to_rot(quat: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 3 3"]:
    return _bilinear(_TO_MATRIX, quat, quat).unflatten(-1, (3, 3))


def rot_to_quat(rot: Float[Tensor, "*batch 3 3"]) -> Float[Tensor, "*batch 4"]:
    """The unit quaternion with w >= 0, by Shepperd's method.

    4 q qᵀ is linear in the matrix. Each of its rows is a multiple of q, and the one with the
    largest diagonal entry is never short, so half turns are as accurate as any other.
    """
    if rot.shape[-2:] != (3, 3):
        raise ValueError(f"rotation matrices must have shape [*, 3, 3], not {list(rot.shape)}")
    outer = multiply_vector(_FROM_MATRIX.beside(rot), rot.flatten(-2)).unflatten(-1, (4, 4))
    outer = outer + _IDENTITY.beside(rot)
    longest = _IDENTITY[outer.diagonal(dim1=-2, dim2=-1).argmax(-1)]
    quat = multiply_vector(outer, longest)
    quat = quat / torch.linalg.vector_norm(quat, dim=-1, keepdim=True)
    return torch.where(quat[..., :1] < 0, -quat, quat)
