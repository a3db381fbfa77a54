"""The accuracy figures that training and validation log."""

import torch
from jaxtyping import Float
from torch import Tensor

from openfold.geometry.atoms import CA
from openfold.metrics.deviation import GDT_HA_CUTOFFS, GDT_TS_CUTOFFS, drmsd, gdt, superimpose
from openfold.metrics.lddt import lddt


@torch.no_grad()
def structure_metrics(
    pred_atom37: Float[Tensor, "*batch res 37 3"],
    true_atom37: Float[Tensor, "*batch res 37 3"],
    mask37: Float[Tensor, "*batch res 37"],
    superpose: bool,
) -> dict[str, Float[Tensor, "*batch"]]:
    """Cα metrics of each sample; all 0 for a sample with no resolved atom.

    `superpose` adds those that need the least-squares fit, which makes a GPU wait for the host.
    """
    predicted, true = pred_atom37[..., CA, :].float(), true_atom37[..., CA, :].float()
    mask = mask37[..., CA].float()
    metrics = {
        "lddt_ca": lddt(predicted, true, mask, per_residue=False) * (mask.sum(-1) > 1),
        "drmsd_ca": drmsd(predicted, true, mask),
    }
    if superpose:
        moved, metrics["alignment_rmsd"] = superimpose(true, predicted, mask)
        metrics["gdt_ts"] = gdt(moved, true, mask, GDT_TS_CUTOFFS)
        metrics["gdt_ha"] = gdt(moved, true, mask, GDT_HA_CUTOFFS)
    return metrics
