"""The model's confidence from its heads' logits: pLDDT, PAE, pTM and ipTM (supplement 1.9.6-7)."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from openfold.geometry.vectors import masked_mean, pair_mask


def compute_plddt(logits: Float[Tensor, "*batch res bins"]) -> Float[Tensor, "*batch res"]:
    """The expected lDDT-Cα, from 0 to 100."""
    bins = logits.shape[-1]
    centres = (torch.arange(bins, device=logits.device) + 0.5) * (100 / bins)
    return (logits.softmax(-1, dtype=torch.float32) * centres).sum(-1)


def _error_bin_centres(logits: Tensor, max_bin: float, no_bins: int) -> Tensor:
    """Bins of equal width from 0; the last one starts at `max_bin`."""
    if logits.shape[-1] != no_bins:
        raise ValueError(f"no_bins is {no_bins}, but the logits have {logits.shape[-1]} bins")
    return (torch.arange(no_bins, device=logits.device) + 0.5) * (max_bin / (no_bins - 2))


def compute_predicted_aligned_error(
    logits: Float[Tensor, "*batch res res bins"], max_bin: float = 31, no_bins: int = 64
) -> dict[str, Tensor]:
    """The expected error in Å of residue j when the structures are aligned on residue i."""
    centres = _error_bin_centres(logits, max_bin, no_bins)
    probabilities = logits.softmax(-1, dtype=torch.float32)
    return {
        "aligned_confidence_probs": probabilities,
        "predicted_aligned_error": (probabilities * centres).sum(-1),
        "max_predicted_aligned_error": centres[-1],
    }


def compute_tm(
    logits: Float[Tensor, "*batch res res bins"],
    residue_weights: Float[Tensor, "*batch res"] | None = None,
    asym_id: Int[Tensor, "*batch res"] | None = None,
    interface: bool = False,
    max_bin: float = 31,
    no_bins: int = 64,
) -> Float[Tensor, "*batch"]:
    """pTM, or with `interface` ipTM, which is 0 for one chain. Give padding a weight of 0."""
    if interface and asym_id is None:
        raise ValueError("the interface score needs asym_id")
    probabilities = logits.softmax(-1, dtype=torch.float32)
    chains = asym_id if interface else None
    return expected_tm(probabilities, residue_weights, chains, max_bin, no_bins)


def expected_tm(
    probabilities: Float[Tensor, "*batch res res bins"],
    residue_weights: Float[Tensor, "*batch res"] | None,
    chains: Int[Tensor, "*batch res"] | None,
    max_bin: float,
    no_bins: int,
) -> Float[Tensor, "*batch"]:
    """pTM, or with `chains` ipTM. Scores that share one softmax keep nothing more for backward."""
    if residue_weights is None:
        residue_weights = torch.ones(probabilities.shape[-2], device=probabilities.device)
    weights = residue_weights.float().expand(probabilities.shape[:-2])
    pairs = pair_mask(weights)
    if chains is not None:
        pairs = pairs * (chains.unsqueeze(-1) != chains.unsqueeze(-2))

    d0 = 1.24 * (weights.sum(-1).clamp(min=19) - 15) ** (1 / 3) - 1.8
    centres = _error_bin_centres(probabilities, max_bin, no_bins)
    bin_scores = 1 / (1 + (centres / d0[..., None, None, None]) ** 2)
    pair_scores = (probabilities * bin_scores).sum(-1)
    by_alignment = masked_mean(pairs, pair_scores, -1, eps=1e-8)
    best = (by_alignment * weights).argmax(-1, keepdim=True)
    return by_alignment.gather(-1, best).squeeze(-1)
