"""The training loss (supplement, equation 7): its terms, their weights and the length scale."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxtyping import Float
from ml_collections import ConfigDict
from torch import Tensor, nn

from openfold.errors import InputError
from openfold.features import Batch
from openfold.geometry.atoms import CA
from openfold.losses import heads
from openfold.losses.angles import supervised_chi_loss
from openfold.losses.center_of_mass import chain_center_of_mass_loss
from openfold.losses.fape import fape_loss
from openfold.losses.permutation import align_ground_truth
from openfold.losses.violations import find_structural_violations, violation_loss
from openfold.metrics.deviation import drmsd

# Each loss's name in the config, the output that it needs, and its function.
_HEAD_LOSSES = {
    "distogram": ("distogram_logits", heads.distogram_loss),
    "masked_msa": ("masked_msa_logits", heads.masked_msa_loss),
    "plddt_loss": ("lddt_logits", heads.plddt_loss),
    "experimentally_resolved": (
        "experimentally_resolved_logits",
        heads.experimentally_resolved_loss,
    ),
    "tm": ("tm_logits", heads.tm_loss),
}
_TOTALS = ("unscaled_loss", "loss")
_NOT_ALWAYS_COMPUTED = ("chain_center_of_mass",)  # a batch may have no chain ids
_RESIDUE_MASKS = ("pseudo_beta_mask", "backbone_rigid_mask")
_ATOM_MASKS = (
    "all_atom_mask",
    "atom37_atom_exists",
    "atom14_atom_exists",
    "atom14_gt_exists",
    "atom14_alt_gt_exists",
    "rigidgroups_gt_exists",
    "chi_mask",
)


def mask_padding(batch: Mapping[str, Tensor]) -> Batch:
    """Clear every label mask on the padding, so that no loss has to think about what fills it."""
    real = batch["seq_mask"].float()
    column = real.unsqueeze(-1)
    masked = {name: batch[name] * real for name in _RESIDUE_MASKS}
    masked |= {name: batch[name] * column for name in _ATOM_MASKS}
    if "bert_mask" in batch:
        masked["bert_mask"] = batch["bert_mask"] * batch.get("msa_mask", 1.0) * real.unsqueeze(-2)
    return {**batch, **masked}


class Loss(NamedTuple):
    """A loss that is not in this file. `function(out, batch)` gives one value for each sample.

    Without a `weight`, it has that of its section under `loss` in config.py.
    """

    function: Callable[[Mapping[str, Any], Batch], Float[Tensor, " batch"]]
    weight: float | None = None


class AlphaFoldLoss(nn.Module):
    """Takes `config.loss`. Call it with the model's outputs and a batch with no pass axis.

    If `strict`, a section of the config that has a weight, and that nothing computes, is an error.
    """

    def __init__(
        self, config: ConfigDict, extra: Mapping[str, Loss] | None = None, *, strict: bool = True
    ) -> None:
        super().__init__()
        self.config, self.extra, self.strict = config, dict(extra or {}), strict
        # Listed here, since torch.compile cannot walk a config.
        self._weighted = [
            k for k, x in config.items() if isinstance(x, ConfigDict) and "weight" in x
        ]
        for name, loss in self.extra.items():
            if not isinstance(loss, Loss):
                raise TypeError(f"The extra loss {name!r} must be a Loss(function, weight).")
            if (loss.weight is None) == (name not in config):
                raise InputError(
                    f"The extra loss {name!r} needs a weight in one place: its own, or "
                    f"loss.{name}.weight in config.py."
                )

    def weight(self, name: str) -> float:
        own = self.extra[name].weight if name in self.extra else None
        return self.config[name].weight if own is None else own

    def forward(
        self, out: Mapping[str, Any], batch: Mapping[str, Tensor], _return_breakdown: bool = False
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """The batch's mean loss and, if asked, the detached mean of every term, unweighted."""
        terms = self.per_sample(out, batch, every_term=_return_breakdown)
        loss = terms["loss"].mean()
        if not _return_breakdown:
            return loss
        return loss, {name: value.detach().mean() for name, value in terms.items()}

    def per_sample(
        self, out: Mapping[str, Any], batch: Mapping[str, Tensor], every_term: bool = False
    ) -> dict[str, Tensor]:
        """Each term, their weighted sum `unscaled_loss`, and that times √length, `loss`.

        A loss on the structure with weight 0 is left out unless `every_term` is set. A head's
        loss is always in the sum, so that its parameters have a gradient on every rank.
        """
        batch = mask_padding(align_ground_truth(out, batch))
        terms = self._structure_terms(out, batch, every_term) | self._head_terms(out, batch)
        for name, loss in self.extra.items():
            if name in terms or name in _TOTALS:
                raise InputError(f"The extra loss {name!r} has the name of a built-in one.")
            terms[name] = loss.function(out, batch)
        length = batch["seq_mask"].float().sum(-1)
        self._check(terms, length)
        total = length.new_zeros(length.shape)
        for name, value in terms.items():
            if self.weight(name) or name in _HEAD_LOSSES:
                total = total.add(value, alpha=self.weight(name))
        return terms | dict(zip(_TOTALS, (total, total * length.sqrt()), strict=True))

    def _check(self, terms: Mapping[str, Tensor], length: Tensor) -> None:
        for name, value in terms.items():
            if value.shape != length.shape:
                raise ValueError(
                    f"The loss {name!r} has shape {list(value.shape)}; it must give one value for "
                    f"each sample, {list(length.shape)}."
                )
        for name in self._weighted if self.strict else ():
            if name not in terms and name not in _NOT_ALWAYS_COMPUTED and self.config[name].weight:
                raise InputError(
                    f"loss.{name}.weight is not 0, but nothing computes that loss. Add it in "
                    f"{__file__}, or pass it to train() in extra_losses."
                )

    def _head_terms(self, out: Mapping[str, Any], batch: Batch) -> dict[str, Tensor]:
        terms = {}
        for name, (logits, loss) in _HEAD_LOSSES.items():
            settings = self.config[name]
            if logits in out and ("enabled" not in settings or settings.enabled):
                terms[name] = loss(out, batch, settings, self.config.eps)
            elif settings.weight:
                raise ValueError(f"loss.{name}.weight is above 0, but the model gave no {logits}")
        return terms

    def _structure_terms(
        self, out: Mapping[str, Any], batch: Batch, every_term: bool
    ) -> dict[str, Tensor]:
        config, structure, atom37 = self.config, out["sm"], out["final_atom_positions"]
        terms = {
            "fape": fape_loss(structure, batch, config.fape),
            "supervised_chi": supervised_chi_loss(structure, batch, config.supervised_chi),
        }
        if every_term or config.violation.weight:
            terms["violation"] = self._violation(structure["positions"][-1], batch)
        if every_term or config.drmsd.weight:
            true, mask = batch["all_atom_positions"], batch["all_atom_mask"]
            terms["drmsd"] = drmsd(atom37[..., CA, :], true[..., CA, :], mask[..., CA])
        if "asym_id" in batch and (every_term or config.chain_center_of_mass.weight):
            clamp = config.chain_center_of_mass.clamp_distance
            terms["chain_center_of_mass"] = chain_center_of_mass_loss(atom37, batch, clamp)
        return terms

    def _violation(self, atom14: Tensor, batch: Batch) -> Tensor:
        settings = self.config.violation
        violations = find_structural_violations(
            batch,
            atom14,
            settings.violation_tolerance_factor,
            settings.clash_overlap_tolerance,
            settings.legacy_angle_stddev,
        )
        return violation_loss(violations, batch["atom14_atom_exists"], settings.average_clashes)
