"""Upstream's path to losses and confidence scores.

Callers unpack whole config sections and output dicts into these functions, so, as upstream, they
ignore keywords that they have no use for.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from openfold.losses import violations as _violations
from openfold.losses.aligned_error import compute_fape
from openfold.losses.renaming import compute_renamed_ground_truth
from openfold.losses.total import AlphaFoldLoss
from openfold.metrics import confidence
from openfold.metrics import lddt as _lddt
from openfold.metrics.confidence import compute_plddt
from openfold.metrics.lddt import lddt_ca

__all__ = [
    "AlphaFoldLoss",
    "compute_fape",
    "compute_plddt",
    "compute_predicted_aligned_error",
    "compute_renamed_ground_truth",
    "compute_tm",
    "find_structural_violations",
    "lddt",
    "lddt_ca",
    "violation_loss",
]


def compute_predicted_aligned_error(
    logits: Tensor, max_bin: float = 31, no_bins: int = 64, **_: Any
) -> dict[str, Tensor]:
    return confidence.compute_predicted_aligned_error(logits, max_bin, no_bins)


def compute_tm(
    logits: Tensor,
    residue_weights: Tensor | None = None,
    asym_id: Tensor | None = None,
    interface: bool = False,
    max_bin: float = 31,
    no_bins: int = 64,
    **_: Any,
) -> Tensor:
    """A scalar for one sample, with or without a batch axis; else one value per sample."""
    scores = confidence.compute_tm(logits, residue_weights, asym_id, interface, max_bin, no_bins)
    return scores.reshape(()) if scores.numel() == 1 else scores


def lddt(
    all_atom_pred_pos: Tensor,
    all_atom_positions: Tensor,
    all_atom_mask: Tensor,
    cutoff: float = 15.0,
    eps: float = 1e-10,
    per_residue: bool = True,
) -> Tensor:
    """Positions are [*, n, 3] and the mask is [*, n, 1]."""
    mask = all_atom_mask.squeeze(-1)
    return _lddt.lddt(all_atom_pred_pos, all_atom_positions, mask, cutoff, eps, per_residue)


def find_structural_violations(
    batch: Mapping[str, Tensor],
    atom14_pred_positions: Tensor,
    violation_tolerance_factor: float,
    clash_overlap_tolerance: float,
    legacy_angle_stddev: bool = False,
    **_: Any,
) -> dict[str, Any]:
    return _violations.find_structural_violations(
        batch,
        atom14_pred_positions,
        violation_tolerance_factor,
        clash_overlap_tolerance,
        legacy_angle_stddev,
    )


def violation_loss(
    violations: Mapping[str, Any],
    atom14_atom_exists: Tensor,
    average_clashes: bool = False,
    **_: Any,
) -> Tensor:
    """The mean over the batch."""
    return _violations.violation_loss(violations, atom14_atom_exists, average_clashes).mean()
