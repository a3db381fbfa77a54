"""The cross-entropy losses of the auxiliary heads (supplement 1.9.6 to 1.9.10).

Each takes the model's outputs, the labels, its own settings and the term that guards its mean.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from ml_collections import ConfigDict
from torch import Tensor

from openfold.geometry.atoms import CA
from openfold.geometry.rigid import Rigid
from openfold.geometry.vectors import masked_mean, pair_mask, squared_distances
from openfold.losses.fape import as_frames
from openfold.metrics.lddt import lddt_ca

Outputs = Mapping[str, Any]
Labels = Mapping[str, Tensor]


def cross_entropy(
    logits: Float[Tensor, "*batch classes"], target: Int[Tensor, "*batch"], classes: int
) -> Float[Tensor, "*batch"]:
    if logits.shape[-1] != classes:
        raise ValueError(f"the loss is set for {classes} classes; the head has {logits.shape[-1]}")
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    return -log_probabilities.gather(-1, target.long().unsqueeze(-1)).squeeze(-1)


def _distance_bins(squared: Tensor, first_edge: float, last_edge: float, bins: int) -> Tensor:
    edges = torch.linspace(first_edge, last_edge, bins - 1, device=squared.device)
    return torch.bucketize(squared.contiguous(), edges * edges)


def _well_resolved(batch: Labels, config: ConfigDict) -> Tensor:
    """Confidence is learnt from sharp experimental structures only: NMR and predictions have 0."""
    resolution = batch["resolution"]
    return (resolution >= config.min_resolution) & (resolution <= config.max_resolution)


def distogram_loss(out: Outputs, batch: Labels, config: ConfigDict, eps: float) -> Tensor:
    squared = squared_distances(batch["pseudo_beta"], batch["pseudo_beta"])
    target = _distance_bins(squared, config.min_bin, config.max_bin, config.no_bins)
    errors = cross_entropy(out["distogram_logits"], target, config.no_bins)
    return masked_mean(pair_mask(batch["pseudo_beta_mask"]), errors, (-2, -1), eps)


def masked_msa_loss(out: Outputs, batch: Labels, config: ConfigDict, eps: float) -> Tensor:
    mask = batch["bert_mask"]
    target = batch["true_msa"] * (mask > 0)  # elsewhere it may be a token with no class
    errors = cross_entropy(out["masked_msa_logits"], target, config.num_classes)
    return masked_mean(mask, errors, (-2, -1), eps)


def plddt_loss(out: Outputs, batch: Labels, config: ConfigDict, eps: float) -> Tensor:
    mask = batch["all_atom_mask"]
    score = lddt_ca(out["final_atom_positions"], batch["all_atom_positions"], mask, config.cutoff)
    target = (score * config.no_bins).long().clamp(0, config.no_bins - 1)
    errors = cross_entropy(out["lddt_logits"], target, config.no_bins)
    return masked_mean(mask[..., CA], errors, -1, eps) * _well_resolved(batch, config)


def experimentally_resolved_loss(
    out: Outputs, batch: Labels, config: ConfigDict, eps: float
) -> Tensor:
    errors = F.binary_cross_entropy_with_logits(
        out["experimentally_resolved_logits"].float(),
        batch["all_atom_mask"].float(),
        reduction="none",
    )
    loss = masked_mean(batch["atom37_atom_exists"], errors, (-2, -1), eps)
    return loss * _well_resolved(batch, config)


def _relative_origins(frames: Rigid) -> Float[Tensor, "*batch res res 3"]:
    return frames.unsqueeze(-1).invert_apply(frames.get_trans().unsqueeze(-3))


def tm_loss(out: Outputs, batch: Labels, config: ConfigDict, eps: float) -> Tensor:
    predicted = _relative_origins(as_frames(out["sm"]["frames"][-1].detach()))
    true = _relative_origins(Rigid.from_tensor_4x4(batch["backbone_rigid_tensor"]))
    target = _distance_bins((predicted - true).square().sum(-1), 0, config.max_bin, config.no_bins)
    errors = cross_entropy(out["tm_logits"], target, config.no_bins)
    loss = masked_mean(pair_mask(batch["backbone_rigid_mask"]), errors, (-2, -1), eps)
    return loss * _well_resolved(batch, config)
