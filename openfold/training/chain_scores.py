"""What a validation keeps of each chain or complex: its scores, and for a few their structures."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openfold.features import Batch
from openfold.metrics.dockq import dockq
from openfold.np.protein import Protein
from openfold.reports.validated import ValidatedChain
from openfold.training.ranks.group import Ranks

_STRUCTURES_AT_EACH_END = 4


def structures_of(out: Mapping[str, Tensor], labels: Batch, place: int) -> tuple[Protein, Protein]:
    """The predicted and the true structure of one sample, without its padding."""

    def own(tensor: Tensor) -> np.ndarray:
        return tensor[place][labels["seq_mask"][place] > 0].cpu().numpy()

    def protein(positions: Tensor, mask: Tensor) -> Protein:
        return Protein(
            atom_positions=own(positions),
            aatype=own(labels["aatype"]),
            atom_mask=own(mask),
            residue_index=own(labels["residue_index"]) + 1,
            b_factors=own(out["plddt"][..., None] * mask),
            chain_index=own(labels["chain_index"]),
        )

    return (
        protein(out["final_atom_positions"], out["final_atom_mask"]),
        protein(labels["all_atom_positions"], labels["all_atom_mask"]),
    )


def validated_chain(
    name: str, values: Mapping[str, Tensor], out: Mapping[str, Tensor], labels: Batch, place: int
) -> ValidatedChain:
    """`labels` are those of the true copies that suit the prediction best."""
    predicted, true = structures_of(out, labels, place)
    metrics = {metric: value[place].item() for metric, value in values.items()}
    metrics["plddt"] = out["plddt"][place][labels["seq_mask"][place] > 0].mean().item()
    metrics["length"] = len(true.aatype)
    if (docked := mean_dockq(predicted, true)) is not None:
        metrics["dockq"] = docked
    return ValidatedChain(name, metrics, predicted, true)


def mean_dockq(predicted: Protein, true: Protein) -> float | None:
    """Over the pairs of chains that touch in the true structure. None if there are none."""
    if true.chain_index is None:
        return None
    members = [true.chain_index == chain for chain in np.unique(true.chain_index)]
    mine, theirs = (
        np.where(protein.atom_mask[..., None] > 0, protein.atom_positions.astype(float), np.nan)
        for protein in (predicted, true)
    )
    pairs = itertools.combinations(members, 2)
    dockings = [dockq((mine[a], mine[b]), (theirs[a], theirs[b])) for a, b in pairs]
    scores = [docking.dockq for docking in dockings if docking]
    return float(np.mean(scores)) if scores else None


def with_few_structures(chains: Iterable[ValidatedChain]) -> list[ValidatedChain]:
    """By falling lDDT. Only the best and the worst keep theirs."""
    ranked = sorted(chains, key=_by_falling_lddt)
    between = slice(_STRUCTURES_AT_EACH_END, -_STRUCTURES_AT_EACH_END)
    ranked[between] = map(_without_structures, ranked[between])
    return ranked


def pooled_chains(own: list[ValidatedChain], ranks: Ranks) -> list[ValidatedChain]:
    """`with_few_structures` of all ranks' chains. Only the structures that stay are sent."""
    shares = ranks.collect([_without_structures(chain) for chain in own])
    places = [(rank, index) for rank, share in enumerate(shares) for index in range(len(share))]
    places.sort(key=lambda place: _by_falling_lddt(shares[place[0]][place[1]]))
    ends = {*places[:_STRUCTURES_AT_EACH_END], *places[-_STRUCTURES_AT_EACH_END:]}
    for rank, index in sorted(ends):
        whole = own[index] if rank == ranks.rank else shares[rank][index]
        shares[rank][index] = ranks.from_rank(rank, whole)
    return [shares[rank][index] for rank, index in places]


def chain_to_store(chain: ValidatedChain) -> dict[str, Any]:
    """As tensors and plain values, which a checkpoint can hold."""
    stored: dict[str, Any] = {"name": chain.name, "metrics": dict(chain.metrics)}
    for side, protein in (("predicted", chain.predicted), ("true", chain.true)):
        if protein is not None:
            stored[side] = {k: torch.tensor(v) for k, v in vars(protein).items() if v is not None}
    return stored


def stored_chain(stored: Mapping[str, Any]) -> ValidatedChain:
    sides = {
        side: Protein(**{name: tensor.numpy().copy() for name, tensor in stored[side].items()})
        for side in stored.keys() & {"predicted", "true"}
    }
    return ValidatedChain(stored["name"], stored["metrics"], **sides)


def _by_falling_lddt(chain: ValidatedChain) -> tuple[float, str]:
    return -chain.metrics["lddt_ca"], chain.name


def _without_structures(chain: ValidatedChain) -> ValidatedChain:
    return replace(chain, predicted=None, true=None) if chain.true else chain
