"""The auxiliary heads (Algorithm 29 and sections 1.9.7 to 1.9.10)."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict
from torch import Tensor, nn

from openfold.execution.compiling import compilable
from openfold.metrics.confidence import compute_plddt, compute_predicted_aligned_error, expected_tm
from openfold.model.primitives import LayerNorm, Linear
from openfold.ops.policy import PolicyModule
from openfold.ops.precision import without_autocast


class PerResidueLDDTCaPredictor(nn.Module):
    def __init__(self, no_bins: int, c_in: int, c_hidden: int) -> None:
        super().__init__()
        self.layer_norm = LayerNorm(c_in)
        self.linear_1 = Linear(c_in, c_hidden, init="relu")
        self.linear_2 = Linear(c_hidden, c_hidden, init="relu")
        self.linear_3 = Linear(c_hidden, no_bins, init="final")

    def forward(self, s: Tensor) -> Tensor:
        return self.linear_3(self.linear_2(self.linear_1(self.layer_norm(s)).relu()).relu())


class LinearHead(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.linear = Linear(c_in, c_out, init="final")

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x)


class AuxiliaryHeads(PolicyModule):
    """Built from `config.model.heads`. Logits feed losses, so they are computed in fp32."""

    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        self.config = config
        self.plddt = PerResidueLDDTCaPredictor(**config.lddt)
        self.distogram = LinearHead(config.distogram.c_z, config.distogram.no_bins)
        self.masked_msa = LinearHead(config.masked_msa.c_m, config.masked_msa.c_out)
        resolved = config.experimentally_resolved
        self.experimentally_resolved = LinearHead(resolved.c_s, resolved.c_out)
        self.tm = LinearHead(config.tm.c_z, config.tm.no_bins) if config.tm.enabled else None

    @compilable
    def forward(self, outputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Read "msa", "pair", "single" and "sm", and for pTM "seq_mask" and "asym_id" if given."""
        pair = outputs["pair"].float()
        with without_autocast(pair.device):
            half_distogram = self.distogram(pair)
            lddt_logits = self.plddt(outputs["sm"]["single"].float())
            result = {
                "lddt_logits": lddt_logits,
                "plddt": compute_plddt(lddt_logits),
                "distogram_logits": half_distogram + half_distogram.transpose(-2, -3),
                "masked_msa_logits": self.masked_msa(outputs["msa"].float()),
                "experimentally_resolved_logits": self.experimentally_resolved(
                    outputs["single"].float()
                ),
            }
            del half_distogram
            if self.tm is not None:
                result["tm_logits"] = self.tm(pair)
                result |= self._scores(result["tm_logits"], outputs)
        return result

    def _scores(self, logits: Tensor, outputs: Mapping[str, Any]) -> dict[str, Tensor]:
        mask, asym_id = outputs.get("seq_mask"), outputs.get("asym_id")
        bins = {"max_bin": self.config.tm.get("max_bin", 31.0), "no_bins": logits.shape[-1]}
        scores = compute_predicted_aligned_error(logits, **bins)
        probabilities = scores["aligned_confidence_probs"]
        scores["ptm_score"] = expected_tm(probabilities, mask, None, **bins)
        if asym_id is not None:
            scores["iptm_score"] = expected_tm(probabilities, mask, asym_id, **bins)
            scores["weighted_ptm_score"] = (
                self.config.tm.iptm_weight * scores["iptm_score"]
                + self.config.tm.ptm_weight * scores["ptm_score"]
            )
        return scores
