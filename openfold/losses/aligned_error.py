"""Frame aligned point error (Algorithm 28), in tiles.

The error of point j seen from frame i is linear in the predicted and the true point together:

    Rᵢᵀ (xⱼ - tᵢ) - R'ᵢᵀ (x'ⱼ - t'ᵢ) = Aᵢ (xⱼ, x'ⱼ, 1),   with Aᵢ a 3 x 7 matrix.

So a tile of errors is one matmul and its gradient two more. The result is a plain sum, so each
tile's gradient is taken on the spot, and nothing of size frames x points is kept or recomputed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.autograd.function import once_differentiable

from openfold.geometry.rigid import Rigid
from openfold.geometry.vectors import exact_matmul, multiply_vector
from openfold.losses.tiles import row_tiles
from openfold.tracing import unaliased


class _ClampedErrorSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        maps: Float[Tensor, "*batch frames 3 7"],
        points: Float[Tensor, "*batch points 7"],
        row_mask: Float[Tensor, "... frames points_or_1"],
        column_mask: Float[Tensor, "... 1 points"],
        clamp: Float[Tensor, "... 1 1"],
        eps: float,
    ) -> Float[Tensor, "*batch"]:
        total = maps.new_zeros(maps.shape[:-3])
        d_maps, d_points = torch.zeros_like(maps), points.new_zeros(points.mT.shape)
        columns = points.mT.contiguous()
        for rows in row_tiles(maps.shape[-3], points[..., 0].numel(), maps):
            tile = maps[..., rows, :, :].flatten(-3, -2)
            errors = exact_matmul(tile, columns).unflatten(-2, (-1, 3))
            x, y, z = errors.unbind(-2)
            lengths = (x * x).addcmul_(y, y).addcmul_(z, z).add_(eps).sqrt_()
            mask = row_mask[..., rows, :] * column_mask
            clamped = torch.minimum(lengths, clamp)
            total += (clamped * mask).sum((-2, -1))
            if any(ctx.needs_input_grad):
                slopes = clamped.lt_(clamp).mul_(mask).div_(lengths)
                d_errors = errors.mul_(slopes.unsqueeze(-2)).flatten(-3, -2)
                d_maps[..., rows, :, :] = exact_matmul(d_errors, points).unflatten(-2, (-1, 3))
                d_points += exact_matmul(tile.mT, d_errors)
        ctx.save_for_backward(d_maps, d_points)
        return unaliased(total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        d_maps, d_points = ctx.saved_tensors
        scale = d_total[..., None, None]
        return d_maps * scale.unsqueeze(-1), d_points.mT * scale, None, None, None, None


def _error_maps(predicted: Rigid, true: Rigid) -> Float[Tensor, "*batch frames 3 7"]:
    to_predicted, to_true = (frames.get_rots().get_rot_mats().mT for frames in (predicted, true))
    offset = multiply_vector(to_true, true.get_trans())
    offset = offset - multiply_vector(to_predicted, predicted.get_trans())
    return torch.cat([*torch.broadcast_tensors(to_predicted, -to_true), offset[..., None]], dim=-1)


def compute_fape(
    pred_frames: Rigid,
    target_frames: Rigid,
    frames_mask: Float[Tensor, "... frames"],
    pred_positions: Float[Tensor, "... points 3"],
    target_positions: Float[Tensor, "... points 3"],
    positions_mask: Float[Tensor, "... points"],
    length_scale: float,
    pair_mask: Shaped[Tensor, "... frames points"] | None = None,
    l1_clamp_distance: float | Tensor | None = None,
    eps: float = 1e-8,
) -> Float[Tensor, "*batch"]:
    """The mean error over all frames and points, in units of `length_scale`.

    Leading axes broadcast, and so does a tensor of clamp distances.
    """
    maps = _error_maps(pred_frames, target_frames)
    both = torch.broadcast_tensors(pred_positions.float(), target_positions.float())
    points = F.pad(torch.cat(both, dim=-1), (0, 1), value=1.0)

    row_mask, column_mask = frames_mask.float().unsqueeze(-1), positions_mask.float().unsqueeze(-2)
    if pair_mask is None:
        count = row_mask.sum((-2, -1)) * column_mask.sum((-2, -1))
    else:
        row_mask = row_mask * pair_mask
        count = (row_mask * column_mask).sum((-2, -1))

    clamp = torch.inf if l1_clamp_distance is None else l1_clamp_distance
    limit = clamp.float() if isinstance(clamp, Tensor) else maps.new_full((), clamp)
    batch = torch.broadcast_shapes(maps.shape[:-3], points.shape[:-2], count.shape, limit.shape)
    maps, points = maps.expand(*batch, -1, -1, -1), points.expand(*batch, -1, -1)
    total = _ClampedErrorSum.apply(maps, points, row_mask, column_mask, limit[..., None, None], eps)
    return total / ((count + eps) * length_scale)
