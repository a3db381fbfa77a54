"""From a compact batch to the model's batch, on the compact batch's device."""

import torch
from jaxtyping import Float, Integer
from ml_collections import ConfigDict
from torch import Tensor

from openfold.data.collate import COMPACT_SCHEMA, CompactBatch
from openfold.data.transforms import encoding
from openfold.data.transforms.passes import NO_ROW
from openfold.features import SCHEMA, Batch
from openfold.geometry.atoms import atom14_masks
from openfold.geometry.labels import structure_labels


@torch.no_grad()
def expand(compact: CompactBatch, config: ConfigDict) -> Batch:
    """One-hot features, cluster profiles and labels, all in fp32. No value is read on the host."""
    tensors = compact.tensors
    batch = {
        name: value.to(SCHEMA[name].dtype)
        for name, value in tensors.items()
        if name in SCHEMA and not SCHEMA[name].per_pass
    }
    aatype, seq_mask = batch["aatype"], batch["seq_mask"]
    target = encoding.target_feat(aatype, config.globals.is_multimer)
    batch["target_feat"] = target * seq_mask[..., None]
    if "all_atom_mask" in batch:
        per_residue = structure_labels(aatype, batch["all_atom_positions"], batch["all_atom_mask"])
    else:
        per_residue = atom14_masks(aatype)
    # Padding has the type of alanine, but no atoms.
    for name in ("atom14_atom_exists", "atom37_atom_exists"):
        per_residue[name] = per_residue[name] * seq_mask[..., None]
    return batch | per_residue | _msa_features(tensors, seq_mask)


def _msa_features(tensors: Batch, seq_mask: Float[Tensor, "batch res"]) -> Batch:
    """Built with the pass axis first and moved last as a view, so each pass is contiguous."""
    lead = {
        name: value.movedim(-1, 0).contiguous()
        for name, value in tensors.items()
        if COMPACT_SCHEMA[name].per_pass
    }
    tokens, deletions = tensors["msa_tokens"], tensors["msa_deletions"]
    centres, extra, masked = lead["centre_rows"], lead["extra_rows"], lead["masked_msa"]
    centre_deletions, extra_deletions = _rows(deletions, centres), _rows(deletions, extra)
    msa_mask = (centres != NO_ROW)[..., None] * seq_mask[:, None]

    msa_feat = seq_mask.new_empty((*masked.shape, encoding.MSA_CHANNELS))
    # One pass at a time, because the sums are larger than the result.
    for index, members in enumerate(lead["member_rows"]):
        own = masked[index], centre_deletions[index]
        summary = encoding.summarize_clusters(
            *own,
            _rows(tokens, members),
            _rows(deletions, members),
            lead["member_clusters"][index],
            lead["member_ties"][index],
            lead["centre_divisor"][index],
        )
        encoding.msa_feat(*own, *summary, out=msa_feat[index]).mul_(msa_mask[index, ..., None])

    features = {
        "msa_feat": msa_feat,
        "msa_mask": msa_mask,
        "extra_msa": _rows(tokens, extra).long(),
        "extra_msa_mask": (extra != NO_ROW)[..., None] * seq_mask[:, None],
        "extra_has_deletion": encoding.has_deletion(extra_deletions),
        "extra_deletion_value": encoding.deletion_value(extra_deletions),
    }
    if "all_atom_mask" in tensors:  # a target without a structure gets no labels at all
        features["bert_mask"] = lead["bert_mask"].float()
        features["true_msa"] = _rows(tokens, centres).long()
    return {name: value.movedim(0, -1) for name, value in features.items()}


def _rows(
    table: Integer[Tensor, "batch rows res"], rows: Integer[Tensor, "*passes batch taken"]
) -> Integer[Tensor, "*passes batch taken res"]:
    """Each sample's own rows of the table, and zeros for `NO_ROW`."""
    batch, depth, width = table.shape
    flat = rows.clamp(min=0) + depth * torch.arange(batch, device=table.device)[:, None]
    taken = table.flatten(0, 1).index_select(0, flat.flatten()).view(*rows.shape, width)
    return taken * (rows != NO_ROW)[..., None]
