"""An array of rigid transformations, with upstream's interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from openfold.geometry.rotation import Rotation, leading_axis, leading_index, map_components
from openfold.geometry.tables import Table
from openfold.geometry.vectors import normalize

_BOTTOM_ROW = Table([[0.0, 0.0, 0.0, 1.0]])


def _orthonormal_axes(x_axis: Tensor, in_xy_plane: Tensor, eps: float) -> Rotation:
    x = normalize(x_axis, eps)
    y = normalize(in_xy_plane - x * (x * in_xy_plane).sum(-1, keepdim=True), eps)
    x, y = torch.broadcast_tensors(x, y)
    return Rotation(torch.stack([x, y, torch.linalg.cross(x, y)], dim=-1))


class Rigid:
    """Behaves like a tensor of shape `[*]` whose elements map x to Rx + t. Always fp32.

    Either of `rots` and `trans` [*, 3] may be None, which stands for the identity.
    """

    def __init__(self, rots: Rotation | None, trans: Tensor | None) -> None:
        if trans is None:
            if rots is None:
                raise ValueError("give at least one of rots and trans")
            trans = torch.zeros(*rots.shape, 3, device=rots.device)
        elif rots is None:
            rots = Rotation.identity(trans.shape[:-1], device=trans.device, requires_grad=False)
        if trans.shape != (*rots.shape, 3) or rots.device != trans.device:
            raise ValueError(
                f"rotations {list(rots.shape)} on {rots.device} do not fit "
                f"translations {list(trans.shape)} on {trans.device}"
            )
        self._rots: Rotation = rots
        self._trans: Tensor = trans.float()

    # Construction and conversion

    @staticmethod
    def identity(
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        requires_grad: bool = True,
        fmt: str = "quat",
    ) -> Rigid:
        trans = torch.zeros(*shape, 3, dtype=dtype, device=device, requires_grad=requires_grad)
        return Rigid(Rotation.identity(shape, dtype, device, requires_grad, fmt), trans)

    @staticmethod
    def from_3_points(
        p_neg_x_axis: Tensor, origin: Tensor, p_xy_plane: Tensor, eps: float = 1e-8
    ) -> Rigid:
        """The frame in which the points lie where their names say (Algorithm 21)."""
        origin = origin.float()
        return Rigid(_orthonormal_axes(origin - p_neg_x_axis, p_xy_plane - origin, eps), origin)

    @staticmethod
    def make_transform_from_reference(
        n_xyz: Tensor, ca_xyz: Tensor, c_xyz: Tensor, eps: float = 1e-20
    ) -> Rigid:
        """The backbone frame: CA at the origin, C on the x axis, N in the xy plane."""
        origin = ca_xyz.float()
        return Rigid(_orthonormal_axes(c_xyz - origin, n_xyz - origin, eps), origin)

    @staticmethod
    def from_tensor_4x4(t: Tensor) -> Rigid:
        if t.shape[-2:] != (4, 4):
            raise ValueError(f"expected shape [*, 4, 4], not {list(t.shape)}")
        return Rigid(Rotation(t[..., :3, :3]), t[..., :3, 3])

    def to_tensor_4x4(self) -> Tensor:
        top = torch.cat([self._rots.get_rot_mats(), self._trans.unsqueeze(-1)], dim=-1)
        return torch.cat([top, _BOTTOM_ROW.beside(top).expand(*self.shape, 1, 4)], dim=-2)

    @staticmethod
    def from_tensor_7(t: Tensor, normalize_quats: bool = False) -> Rigid:
        """From a quaternion (w, x, y, z) followed by a translation."""
        if t.shape[-1:] != (7,):
            raise ValueError(f"expected shape [*, 7], not {list(t.shape)}")
        return Rigid(Rotation(quats=t[..., :4], normalize_quats=normalize_quats), t[..., 4:])

    def to_tensor_7(self) -> Tensor:
        return torch.cat([self._rots.get_quats(), self._trans], dim=-1)

    # Contents

    @property
    def shape(self) -> torch.Size:
        return self._trans.shape[:-1]

    @property
    def dtype(self) -> torch.dtype:
        return self._trans.dtype

    @property
    def device(self) -> torch.device:
        return self._trans.device

    def get_rots(self) -> Rotation:
        return self._rots

    def get_trans(self) -> Tensor:
        return self._trans

    # Algebra

    def apply(self, pts: Tensor) -> Tensor:
        return self._rots.apply(pts) + self._trans

    def invert_apply(self, pts: Tensor) -> Tensor:
        return self._rots.invert_apply(pts - self._trans)

    def invert(self) -> Rigid:
        rots = self._rots.invert()
        return Rigid(rots, -rots.apply(self._trans))

    def compose(self, r: Rigid) -> Rigid:
        """`r` first, then this one."""
        return Rigid(self._rots.compose_r(r._rots), self.apply(r._trans))

    def compose_q_update_vec(
        self, q_update_vec: Tensor, update_mask: Tensor | None = None
    ) -> Rigid:
        """Compose with an update [*, 6]: a quaternion's x, y and z, then a translation.

        This is Algorithm 23. Frames stay where they are if `update_mask` [*, 1] is 0.
        """
        if update_mask is not None:
            q_update_vec = q_update_vec * update_mask
        turn, shift = q_update_vec.split(3, dim=-1)
        return Rigid(self._rots.compose_q_update_vec(turn), self.apply(shift))

    def apply_rot_fn(self, fn: Callable[[Rotation], Rotation]) -> Rigid:
        return Rigid(fn(self._rots), self._trans)

    def apply_trans_fn(self, fn: Callable[[Tensor], Tensor]) -> Rigid:
        return Rigid(self._rots, fn(self._trans))

    def scale_translation(self, trans_scale_factor: float) -> Rigid:
        return Rigid(self._rots, self._trans * trans_scale_factor)

    def stop_rot_gradient(self) -> Rigid:
        return Rigid(self._rots.detach(), self._trans)

    # Tensor-like operations

    def __getitem__(self, index: Any) -> Rigid:
        return Rigid(self._rots[index], self._trans[leading_index(index, 1)])

    def __mul__(self, right: Tensor) -> Rigid:
        """Multiply rotation and translation by a tensor of shape `[*]`, such as a mask."""
        return Rigid(self._rots * right, self._trans * right.unsqueeze(-1))

    __rmul__ = __mul__

    def unsqueeze(self, dim: int) -> Rigid:
        axis = leading_axis(dim, len(self.shape) + 1, 1)
        return Rigid(self._rots.unsqueeze(dim), self._trans.unsqueeze(axis))

    @staticmethod
    def cat(ts: Sequence[Rigid], dim: int) -> Rigid:
        trans = torch.cat([t._trans for t in ts], dim=leading_axis(dim, len(ts[0].shape), 1))
        return Rigid(Rotation.cat([t._rots for t in ts], dim), trans)

    def map_tensor_fn(self, fn: Callable[[Tensor], Tensor]) -> Rigid:
        """Apply `fn` to each component of rotation and translation, a tensor of shape `[*]`."""
        return Rigid(self._rots.map_tensor_fn(fn), map_components(fn, self._trans))

    def cuda(self) -> Rigid:
        return Rigid(self._rots.cuda(), self._trans.cuda())
