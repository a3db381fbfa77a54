"""The backbone and side-chain FAPE losses (Algorithm 20, lines 17 and 28)."""

from collections.abc import Mapping

import torch
from jaxtyping import Float, Shaped
from ml_collections import ConfigDict
from torch import Tensor

from openfold.geometry.rigid import Rigid
from openfold.losses.aligned_error import compute_fape
from openfold.losses.renaming import compute_renamed_ground_truth


def as_frames(frames: Tensor) -> Rigid:
    """The monomer model gives [*, 7] and the multimer model [*, 4, 4]."""
    return Rigid.from_tensor_7(frames) if frames.shape[-1] == 7 else Rigid.from_tensor_4x4(frames)


def backbone_fape(
    trajectory: Rigid,
    batch: Mapping[str, Tensor],
    config: ConfigDict,
    eps: float,
    pair_mask: Shaped[Tensor, "*batch res res"] | None = None,
) -> Float[Tensor, "layers *batch"]:
    """The error of the Cα atoms in the backbone frames, after each layer."""
    true, mask = Rigid.from_tensor_4x4(batch["backbone_rigid_tensor"]), batch["backbone_rigid_mask"]
    clamp = config.clamp_distance
    if "use_clamped_fape" in batch:
        clamp = torch.where(batch["use_clamped_fape"] > 0.5, clamp, torch.inf)
    return compute_fape(
        pred_frames=trajectory,
        target_frames=true,
        frames_mask=mask,
        pred_positions=trajectory.get_trans(),
        target_positions=true.get_trans(),
        positions_mask=mask,
        length_scale=config.loss_unit_distance,
        pair_mask=pair_mask,
        l1_clamp_distance=clamp,
        eps=eps,
    )


def _groups_with_atoms(groups: Tensor, axis: int) -> Tensor:
    """Drop the pre-omega and phi groups, which have no labels, and merge with the residue axis."""
    backbone, _, rest = groups.split([1, 2, 5], dim=axis)
    return torch.cat([backbone, rest], dim=axis).flatten(axis - 1, axis)


def sidechain_fape(
    frames: Float[Tensor, "*batch res 8 4 4"],
    atom14: Float[Tensor, "*batch res 14 3"],
    batch: Mapping[str, Tensor],
    config: ConfigDict,
    eps: float,
) -> Float[Tensor, "*batch"]:
    """The error of all atoms in the frames of all rigid groups. It is always clamped."""
    renamed = compute_renamed_ground_truth(batch, atom14)
    true_frames = torch.where(
        renamed["alt_naming_is_better"][..., None, None, None] > 0,
        batch["rigidgroups_alt_gt_frames"],
        batch["rigidgroups_gt_frames"],
    )
    return compute_fape(
        pred_frames=Rigid.from_tensor_4x4(_groups_with_atoms(frames, -3)),
        target_frames=Rigid.from_tensor_4x4(_groups_with_atoms(true_frames, -3)),
        frames_mask=_groups_with_atoms(batch["rigidgroups_gt_exists"], -1),
        pred_positions=atom14.flatten(-3, -2),
        target_positions=renamed["renamed_atom14_gt_positions"].flatten(-3, -2),
        positions_mask=renamed["renamed_atom14_gt_exists"].flatten(-2),
        length_scale=config.length_scale,
        l1_clamp_distance=config.clamp_distance,
        eps=eps,
    )


def fape_loss(
    structure: Mapping[str, Tensor], batch: Mapping[str, Tensor], config: ConfigDict
) -> Float[Tensor, "*batch"]:
    """`structure` is the model's `out["sm"]`. A complex scores its interfaces on their own."""
    parts: list[tuple[ConfigDict, Tensor | None]] = [(config.backbone, None)]
    if "asym_id" in batch:
        same_chain = batch["asym_id"].unsqueeze(-1) == batch["asym_id"].unsqueeze(-2)
        parts = [
            (config.intra_chain_backbone, same_chain),
            (config.interface_backbone, ~same_chain),
        ]
    frames, atom14 = structure["sidechain_frames"][-1], structure["positions"][-1]
    loss = sidechain_fape(frames, atom14, batch, config.sidechain, config.eps)
    loss = config.sidechain.weight * loss
    trajectory = as_frames(structure["frames"])
    for part, pairs in parts:
        by_layer = backbone_fape(trajectory, batch, part, config.eps, pairs)
        loss = loss + part.weight * by_layer.mean(0)
    return loss
