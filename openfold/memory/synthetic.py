"""Batches of a given size without any data. Real or fake, as the mode in force makes them."""

from dataclasses import dataclass

import torch
from ml_collections import ConfigDict
from torch import Tensor

from openfold.data.collate import largest_sizes
from openfold.features import CHANNEL, EXTRA, FULL_RES, MSA, RES, SCHEMA, TEMPLATE, Batch
from openfold.geometry.atoms import atom14_masks
from openfold.geometry.labels import structure_labels

_INPUTS = [
    *("aatype", "target_feat", "residue_index", "seq_mask", "seq_length"),
    *("msa_feat", "msa_mask", "bert_mask", "true_msa"),
    *("extra_msa", "extra_msa_mask", "extra_has_deletion", "extra_deletion_value"),
]
_TEMPLATES = [
    *("template_aatype", "template_mask"),
    *("template_all_atom_positions", "template_all_atom_mask"),
]
_CHAINS = ["asym_id", "entity_id", "sym_id"]
_TRUTH = ["all_atom_positions", "all_atom_mask", "resolution", "use_clamped_fape"]


@dataclass(frozen=True)
class Shape:
    """The sizes of a batch that decide its memory."""

    residues: int
    clusters: int
    extra_rows: int
    templates: int
    passes: int
    batch_size: int = 1

    @classmethod
    def largest(cls, config: ConfigDict, mode: str, residues: int, batch_size: int = 1) -> "Shape":
        """A batch with as many rows and passes as `config.data[mode]` allows."""
        sizes, passes = largest_sizes(config, mode), config.data.common.max_recycling_iters + 1
        return cls(residues, sizes[MSA], sizes[EXTRA], sizes[TEMPLATE], passes, batch_size)


def synthetic_batch(
    config: ConfigDict, shape: Shape, *, labels: bool, device: torch.device | str = "cpu"
) -> Batch:
    """Random features without padding, on which the network and the losses stay finite."""
    sizes = {RES: shape.residues, FULL_RES: shape.residues, MSA: shape.clusters}
    sizes |= {EXTRA: max(1, shape.extra_rows), TEMPLATE: max(1, shape.templates)}
    embedder = config.model.input_embedder
    names = _INPUTS + _TRUTH * labels
    names += _TEMPLATES * config.model.template.enabled + _CHAINS * config.globals.is_multimer
    batch = {}
    for name in names:
        feature = SCHEMA[name]
        sizes[CHANNEL] = embedder.msa_dim if name == "msa_feat" else embedder.tf_dim
        axes = [sizes[axis] if isinstance(axis, str) else axis for axis in feature.axes]
        axes = [shape.batch_size, *axes, *[shape.passes] * feature.per_pass]
        batch[name] = _values(name, axes, device)
    batch["residue_index"] = batch["residue_index"].cumsum(-1) - 1
    batch["seq_length"] *= shape.residues
    if not labels:
        return batch | atom14_masks(batch["aatype"])
    truth = batch["aatype"], batch["all_atom_positions"], batch["all_atom_mask"]
    return batch | structure_labels(*truth)


def _values(name: str, axes: list[int], device: torch.device | str) -> Tensor:
    if name.endswith(("aatype", "_msa")):
        return torch.randint(20, axes, device=device)
    if name.endswith(("_feat", "_positions")):
        return torch.randn(axes, device=device)
    return torch.ones(axes, dtype=SCHEMA[name].dtype, device=device)
