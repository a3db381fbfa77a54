"""Matching identical chains of the truth to those of the prediction (AlphaFold-Multimer, 7.3).

One predicted chain, the anchor, is laid on each true copy of it in turn. Each such fit suggests an
assignment of all chains, and the assignment that fits best wins. Nothing depends on the order of
the true chains. The search is small and irregular, so it runs on the host.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch._subclasses import FakeTensor

from openfold.features import Batch
from openfold.geometry.atoms import CA
from openfold.geometry.labels import structure_labels
from openfold.geometry.superposition import best_fit

# A crop may leave little of the best anchor, or its true copy may be unresolved, so try a few.
_ANCHORS = 4
_RESIDUES_FOR_A_FIRM_FIT = 8
# The error in Å² that a copy is taken to have when none of the residues in question is resolved.
_UNRESOLVED_ERROR = 100.0


class _Matching:
    """One sample's true chains ("copies") against its predicted chains, with no padding."""

    def __init__(self, sample: Mapping[str, Tensor]) -> None:
        ids = sample["gt_asym_id"]
        rows = (ids > 0).nonzero().squeeze(-1)
        copy_ids, copy_of_row = ids[rows].unique(return_inverse=True)
        numbers, true_numbers = sample["residue_index"], sample["gt_residue_index"][rows]
        row_of = torch.full((len(copy_ids), int(torch.cat([numbers, true_numbers]).max()) + 1), -1)
        row_of[copy_of_row, true_numbers] = rows
        entity = torch.zeros_like(copy_ids).scatter(0, copy_of_row, sample["gt_entity_id"][rows])

        # [copies, res]: what each predicted residue's label would be in each copy.
        self.rows = row_of[:, numbers]
        same_entity = entity.unsqueeze(-1) == sample["entity_id"]
        self.true = sample["true_ca"][self.rows]
        self.resolved = same_entity & (self.rows >= 0) & (sample["true_ca_mask"][self.rows] > 0)
        self.predicted = sample["predicted_ca"].float().nan_to_num(0.0, 0.0, 0.0)

        chain_ids, self.chain_of = sample["asym_id"].unique(return_inverse=True)
        self.members = (chain_ids.unsqueeze(-1) == sample["asym_id"]).double()
        self.allowed = self._per_chain(same_entity) > 0
        self.counts = self._per_chain(self.resolved)

    def _per_chain(self, values: Shaped[Tensor, "copies res"]) -> Float[Tensor, "chains copies"]:
        return self.members @ values.double().T

    def _of_residues(self, values: Tensor, copies: Int[Tensor, "chains"]) -> Tensor:
        return values[copies[self.chain_of], torch.arange(len(self.chain_of))]

    def _costs(self, true: Tensor, mask: Tensor) -> Float[Tensor, "chains copies"]:
        """Each pairing's squared error, once the prediction's masked part lies on `true`."""
        moved = best_fit(self.predicted, true, mask).apply(self.predicted)
        errors = (moved - self.true).square().sum(-1).nan_to_num(1e30, 1e30) * self.resolved
        mean = torch.where(
            self.counts > 0, self._per_chain(errors) / self.counts, _UNRESOLVED_ERROR
        )
        return torch.where(self.allowed, mean * self.members.sum(-1, keepdim=True), torch.inf)

    def _suggestions(self) -> Iterator[tuple[int, ...]]:
        sizes, choices = self.counts.amax(-1).tolist(), self.allowed.sum(-1).tolist()
        anchors = sorted(
            range(len(sizes)),
            key=lambda i: (-min(sizes[i], _RESIDUES_FOR_A_FIRM_FIT), choices[i], -sizes[i]),
        )
        for anchor in anchors[:_ANCHORS]:
            for copy in self.allowed[anchor].nonzero().flatten().tolist():
                costs = self._costs(self.true[copy], self.resolved[copy] * self.members[anchor])
                yield tuple(linear_sum_assignment(costs.numpy())[1].tolist())

    def _total_cost(self, assignment: tuple[int, ...]) -> float:
        copies = torch.tensor(assignment)
        true, mask = self._of_residues(self.true, copies), self._of_residues(self.resolved, copies)
        return float(self._costs(true, mask).gather(1, copies.unsqueeze(-1)).sum())

    def best_rows(self) -> Int[Tensor, "res"]:
        if (self.allowed.sum(-1) == 1).all():
            copies = self.allowed.long().argmax(-1)
        else:
            copies = torch.tensor(min(dict.fromkeys(self._suggestions()), key=self._total_cost))
        return self._of_residues(self.rows, copies)


def _to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In one transfer, since each waits for the device. Double precision holds every value."""
    message = torch.cat([x.double().flatten() for x in tensors.values()]).cpu()
    parts = zip(tensors.items(), message.split([x.numel() for x in tensors.values()]), strict=True)
    return {name: part.view(x.shape).to(x.dtype) for (name, x), part in parts}


def _true_rows(atom37: Tensor, batch: Mapping[str, Tensor]) -> Int[Tensor, "*batch res"]:
    """The row of the whole true complex that labels each residue, or -1."""
    cropped = {name: batch[name] for name in ("asym_id", "entity_id", "residue_index", "seq_mask")}
    cropped["predicted_ca"] = atom37[..., CA, :]
    whole = {name: batch[name] for name in ("gt_asym_id", "gt_entity_id", "gt_residue_index")}
    whole["true_ca"] = batch["gt_all_atom_positions"][..., CA, :]
    whole["true_ca_mask"] = batch["gt_all_atom_mask"][..., CA]
    axes = batch["asym_id"].ndim - 1
    on_host = _to_host({k: x.reshape(-1, *x.shape[axes:]) for k, x in (cropped | whole).items()})
    if isinstance(atom37, FakeTensor):  # a memory plan has shapes, and no values to match
        return torch.zeros_like(batch["asym_id"])
    cropped, whole = ({name: on_host[name] for name in part} for part in (cropped, whole))
    rows = torch.full(cropped["asym_id"].shape, -1)
    for i, real in enumerate(cropped["seq_mask"] > 0):
        if real.any():
            sample = {name: value[i, real] for name, value in cropped.items()}
            sample |= {name: value[i] for name, value in whole.items()}
            rows[i, real] = _Matching(sample).best_rows()
    return rows.reshape(batch["asym_id"].shape).to(atom37.device, non_blocking=True)


@torch.no_grad()
def align_ground_truth(out: Mapping[str, Any], batch: Mapping[str, Tensor]) -> Batch:
    """The batch with every label taken from the true chains that suit the prediction best.

    The result has no `gt_*` features, and a batch without them comes back as it is.
    """
    if "gt_asym_id" not in batch:
        return dict(batch)
    rows = _true_rows(out["final_atom_positions"], batch).unsqueeze(-1)
    index = rows.clamp(min=0)
    mask = batch["gt_all_atom_mask"].take_along_dim(index, dim=-2) * (rows >= 0)
    positions = batch["gt_all_atom_positions"].take_along_dim(index.unsqueeze(-1), dim=-3)
    positions = positions * mask.unsqueeze(-1)
    return {
        **{name: value for name, value in batch.items() if not name.startswith("gt_")},
        **structure_labels(batch["aatype"], positions, mask),
        "all_atom_positions": positions,
        "all_atom_mask": mask,
    }
