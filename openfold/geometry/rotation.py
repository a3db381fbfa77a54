"""An array of rotations, held as matrices or as quaternions, with upstream's interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from openfold.geometry import quaternions
from openfold.geometry.vectors import multiply_matrices, multiply_vector, norm


def leading_index(index: Any, trailing_axes: int) -> tuple[Any, ...]:
    """`index`, extended so that it leaves a tensor's last axes alone."""
    return (index if isinstance(index, tuple) else (index,)) + (slice(None),) * trailing_axes


def leading_axis(dim: int, rank: int, trailing_axes: int) -> int:
    """Axis `dim` of `rank` leading axes, as an axis of a tensor that has more after them."""
    if not -rank <= dim < rank:
        raise ValueError(f"dimension {dim} is out of range for {rank} dimensions")
    return dim if dim >= 0 else dim - trailing_axes


def map_components(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    return torch.stack([fn(component) for component in tensor.unbind(-1)], dim=-1)


class Rotation:
    """Behaves like a tensor of shape `[*]` whose elements are rotations. Always fp32.

    Give either `rot_mats` [*, 3, 3] or `quats` [*, 4], in the order w, x, y, z.
    """

    def __init__(
        self,
        rot_mats: Tensor | None = None,
        quats: Tensor | None = None,
        normalize_quats: bool = True,
    ) -> None:
        values = quats if rot_mats is None else rot_mats
        if values is None or (rot_mats is not None and quats is not None):
            raise ValueError("give exactly one of rot_mats and quats")
        self._is_quat = rot_mats is None
        self._axes = 1 if self._is_quat else 2
        if values.shape[-self._axes :] != ((4,) if self._is_quat else (3, 3)):
            raise ValueError(f"rot_mats is [*, 3, 3] and quats is [*, 4], not {list(values.shape)}")
        values = values.float()
        if self._is_quat and normalize_quats:
            values = values / torch.linalg.vector_norm(values, dim=-1, keepdim=True)
        self._values = values

    def _with(self, values: Tensor) -> Rotation:
        return Rotation(quats=values, normalize_quats=False) if self._is_quat else Rotation(values)

    @staticmethod
    def identity(
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        requires_grad: bool = True,
        fmt: str = "quat",
    ) -> Rotation:
        if fmt == "quat":
            quats = torch.eye(1, 4, dtype=dtype, device=device)[0].repeat(*shape, 1)
            return Rotation(quats=quats.requires_grad_(requires_grad), normalize_quats=False)
        if fmt == "rot_mat":
            matrices = torch.eye(3, dtype=dtype, device=device).repeat(*shape, 1, 1)
            return Rotation(matrices.requires_grad_(requires_grad))
        raise ValueError(f"fmt must be 'quat' or 'rot_mat', not {fmt!r}")

    # Contents

    @property
    def shape(self) -> torch.Size:
        return self._values.shape[: -self._axes]

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    def get_rot_mats(self) -> Tensor:
        return quaternions.quat_to_rot(self._values) if self._is_quat else self._values

    def get_quats(self) -> Tensor:
        return self._values if self._is_quat else quaternions.rot_to_quat(self._values)

    def get_cur_rot(self) -> Tensor:
        """The matrices or the quaternions, whichever are held."""
        return self._values

    def get_rotvec(self) -> Tensor:
        """The axis times the angle, which is at most pi."""
        quats = self.get_quats()
        quats = torch.where(quats[..., :1] < 0, -quats, quats)
        sine = norm(quats[..., 1:], 1e-20, keepdim=True)
        return quats[..., 1:] * (2 * torch.atan2(sine, quats[..., :1]) / sine)

    # Algebra

    def apply(self, pts: Tensor) -> Tensor:
        return multiply_vector(self.get_rot_mats(), pts)

    def invert_apply(self, pts: Tensor) -> Tensor:
        return (self.get_rot_mats() * pts.unsqueeze(-1)).sum(-2)

    def invert(self) -> Rotation:
        values = self._values
        return self._with(quaternions.invert_quat(values) if self._is_quat else values.mT)

    def compose_r(self, r: Rotation) -> Rotation:
        """`r` first, then this one, as matrices."""
        return Rotation(multiply_matrices(self.get_rot_mats(), r.get_rot_mats()))

    def compose_q(self, r: Rotation, normalize_quats: bool = True) -> Rotation:
        """`r` first, then this one, as quaternions."""
        quats = quaternions.quat_multiply(self.get_quats(), r.get_quats())
        return Rotation(quats=quats, normalize_quats=normalize_quats)

    def compose_q_update_vec(self, q_update_vec: Tensor, normalize_quats: bool = True) -> Rotation:
        """Compose with the quaternion (1, x, y, z), as in Algorithm 23."""
        quats = self.get_quats()
        quats = quats + quaternions.quat_multiply_by_vec(quats, q_update_vec)
        return Rotation(quats=quats, normalize_quats=normalize_quats)

    # Tensor-like operations

    def __getitem__(self, index: Any) -> Rotation:
        return self._with(self._values[leading_index(index, self._axes)])

    def __mul__(self, right: Tensor) -> Rotation:
        """Multiply the held values by a tensor of shape `[*]`, such as a mask."""
        if not isinstance(right, Tensor):
            raise TypeError(f"can only multiply by a tensor, not by {type(right).__name__}")
        return self._with(self._values * right.reshape(right.shape + (1,) * self._axes))

    __rmul__ = __mul__

    def unsqueeze(self, dim: int) -> Rotation:
        axis = leading_axis(dim, len(self.shape) + 1, self._axes)
        return self._with(self._values.unsqueeze(axis))

    @staticmethod
    def cat(rs: Sequence[Rotation], dim: int) -> Rotation:
        axis = leading_axis(dim, len(rs[0].shape), 2)
        return Rotation(torch.cat([r.get_rot_mats() for r in rs], dim=axis))

    def map_tensor_fn(self, fn: Callable[[Tensor], Tensor]) -> Rotation:
        """Apply `fn` to each of the 9 or 4 held components, a tensor of shape `[*]`."""
        mapped = map_components(fn, self._values.flatten(-self._axes))
        return self._with(mapped.unflatten(-1, self._values.shape[-self._axes :]))

    def detach(self) -> Rotation:
        return self._with(self._values.detach())

    def to(
        self, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> Rotation:
        """Move to `device`. As upstream, the result is fp32 whatever `dtype` is."""
        return self._with(self._values.to(device=device))

    def cuda(self) -> Rotation:
        return self.to("cuda")
