"""Batches of a given size without any data. Real or fake, as the mode in force makes them."""

from dataclasses import dataclass
from functools import cache

import torch
from ml_collections import ConfigDict
from torch import Tensor

from openfold.data.collate import collate, largest_sizes
from openfold.data.expand import expand
from openfold.data.featurize import featurize
from openfold.data.loading.batches import blank_chain
from openfold.features import EXTRA, FULL_RES, MSA, RES, SCHEMA, TEMPLATE, Axis, Batch
from openfold.geometry.atoms import atom14_masks
from openfold.geometry.labels import structure_labels
from openfold.ops.checking import isolated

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
# A step takes about the same memory without these. Any other feature of the schema is made up too.
_LEFT_OUT = (
    *("chain_index", "extra_deletion_matrix", "template_pseudo_beta", "template_pseudo_beta_mask"),
    *("template_torsion_angles_sin_cos", "template_alt_torsion_angles_sin_cos"),
    *("template_torsion_angles_mask", "gt_all_atom_positions", "gt_all_atom_mask"),
    *("gt_asym_id", "gt_entity_id", "gt_residue_index"),
)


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
    known = {*_INPUTS, *_TRUTH, *_TEMPLATES, *_CHAINS, *_LEFT_OUT, *isolated(_label_names)}
    added = [name for name in SCHEMA if name not in known]
    examples = {}
    if any(set(filter(_is_named, SCHEMA[name].axes)) - sizes.keys() for name in added):
        examples = isolated(_shapes_in_a_real_batch, config)
    batch = {}
    for name in names + [name for name in added if name in examples or not examples]:
        feature = SCHEMA[name]
        example = (
            examples.get(name) or [embedder.msa_dim if name == "msa_feat" else embedder.tf_dim] * 8
        )
        axes = [
            sizes.get(axis, size) if isinstance(axis, str) else axis
            for axis, size in zip(feature.axes, example, strict=False)
        ]
        axes = [shape.batch_size, *axes, *[shape.passes] * feature.per_pass]
        batch[name] = _values(name, axes, device)
    batch["residue_index"] = batch["residue_index"].cumsum(-1) - 1
    batch["seq_length"] *= shape.residues
    if not labels:
        return batch | atom14_masks(batch["aatype"])
    truth = batch["aatype"], batch["all_atom_positions"], batch["all_atom_mask"]
    return batch | structure_labels(*truth)


def _is_named(axis: Axis) -> bool:
    return isinstance(axis, str)


@cache
def _label_names() -> list[str]:
    return list(
        structure_labels(torch.zeros(1, 2).long(), torch.zeros(1, 2, 37, 3), torch.ones(1, 2, 37))
    )


def _shapes_in_a_real_batch(config: ConfigDict) -> dict[str, list[int]]:
    """Only the code that makes a feature knows how many channels it has."""
    batch = expand(collate([featurize([blank_chain()], config, "eval", seed=0)]), config)
    return {name: list(value.shape[1:]) for name, value in batch.items()}


def _values(name: str, axes: list[int], device: torch.device | str) -> Tensor:
    if name.endswith(("aatype", "_msa")):
        return torch.randint(20, axes, device=device)
    if name.endswith(("_feat", "_positions")):
        return torch.randn(axes, device=device)
    return torch.ones(axes, dtype=SCHEMA[name].dtype, device=device)
