"""The schema of a batch: each feature's axes, dtype and padding value.

A sample's feature has the axes listed here. A batch adds a leading batch axis, and a feature that
is resampled for each pass of the network adds a trailing pass axis.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from openfold.errors import InputError

Batch = dict[str, Tensor]
Axis = str | int

RES = "res"
MSA = "msa"
EXTRA = "extra"
TEMPLATE = "template"
FULL_RES = "full_res"  # a complex before cropping
CHANNEL = "channel"  # fixed by the config, so never padded


@dataclass(frozen=True)
class Feature:
    axes: tuple[Axis, ...]
    dtype: torch.dtype = torch.float32
    padding: int = 0
    per_pass: bool = False


def _real(*axes: Axis, per_pass: bool = False) -> Feature:
    return Feature(axes, per_pass=per_pass)


def _index(*axes: Axis, per_pass: bool = False) -> Feature:
    return Feature(axes, torch.int64, per_pass=per_pass)


SCHEMA: dict[str, Feature] = {
    # The sequence
    "aatype": _index(RES),
    "target_feat": _real(RES, CHANNEL),
    "residue_index": _index(RES),
    "chain_index": _index(RES),  # from 0, for the output files
    "seq_mask": _real(RES),
    "seq_length": _index(),
    "asym_id": _index(RES),
    "entity_id": _index(RES),
    "sym_id": _index(RES),
    "atom14_atom_exists": _real(RES, 14),
    "atom37_atom_exists": _real(RES, 37),
    "residx_atom14_to_atom37": _index(RES, 14),
    "residx_atom37_to_atom14": _index(RES, 37),
    # Alignments
    "msa_feat": _real(MSA, RES, CHANNEL, per_pass=True),
    "msa_mask": _real(MSA, RES, per_pass=True),
    "bert_mask": _real(MSA, RES, per_pass=True),
    "true_msa": _index(MSA, RES, per_pass=True),
    "extra_msa": _index(EXTRA, RES, per_pass=True),
    "extra_msa_mask": _real(EXTRA, RES, per_pass=True),
    "extra_has_deletion": _real(EXTRA, RES, per_pass=True),
    "extra_deletion_value": _real(EXTRA, RES, per_pass=True),
    # Upstream's multimer batches have this in place of the two above.
    "extra_deletion_matrix": _real(EXTRA, RES, per_pass=True),
    # Templates. The model derives the pseudo-beta and torsion features when they are absent.
    "template_aatype": _index(TEMPLATE, RES),
    "template_all_atom_positions": _real(TEMPLATE, RES, 37, 3),
    "template_all_atom_mask": _real(TEMPLATE, RES, 37),
    "template_mask": _real(TEMPLATE),
    "template_pseudo_beta": _real(TEMPLATE, RES, 3),
    "template_pseudo_beta_mask": _real(TEMPLATE, RES),
    "template_torsion_angles_sin_cos": _real(TEMPLATE, RES, 7, 2),
    "template_alt_torsion_angles_sin_cos": _real(TEMPLATE, RES, 7, 2),
    "template_torsion_angles_mask": _real(TEMPLATE, RES, 7),
    # Labels
    "resolution": _real(),
    "use_clamped_fape": _real(),
    "all_atom_positions": _real(RES, 37, 3),
    "all_atom_mask": _real(RES, 37),
    "pseudo_beta": _real(RES, 3),
    "pseudo_beta_mask": _real(RES),
    "atom14_gt_positions": _real(RES, 14, 3),
    "atom14_gt_exists": _real(RES, 14),
    "atom14_alt_gt_positions": _real(RES, 14, 3),
    "atom14_alt_gt_exists": _real(RES, 14),
    "atom14_atom_is_ambiguous": _real(RES, 14),
    "rigidgroups_gt_frames": _real(RES, 8, 4, 4),
    "rigidgroups_alt_gt_frames": _real(RES, 8, 4, 4),
    "rigidgroups_gt_exists": _real(RES, 8),
    "rigidgroups_group_exists": _real(RES, 8),
    "rigidgroups_group_is_ambiguous": _real(RES, 8),
    "backbone_rigid_tensor": _real(RES, 4, 4),
    "backbone_rigid_mask": _real(RES),
    "torsion_angles_sin_cos": _real(RES, 7, 2),
    "alt_torsion_angles_sin_cos": _real(RES, 7, 2),
    "torsion_angles_mask": _real(RES, 7),
    "chi_angles_sin_cos": _real(RES, 4, 2),
    "chi_mask": _real(RES, 4),
    # The whole true complex, from which identical chains are matched to the prediction
    "gt_all_atom_positions": _real(FULL_RES, 37, 3),
    "gt_all_atom_mask": _real(FULL_RES, 37),
    "gt_asym_id": _index(FULL_RES),
    "gt_entity_id": _index(FULL_RES),
    "gt_residue_index": _index(FULL_RES),
}


def pad_and_stack(
    samples: Sequence[Mapping[str, Tensor]],
    schema: Mapping[str, Feature] = SCHEMA,
    at_least: Mapping[str, int] | None = None,
) -> Batch:
    """Stack samples, padding each named axis to its largest size, or to `at_least`."""
    sizes = dict(at_least or {})
    for sample in samples:
        for name, value in sample.items():
            if name not in schema:
                raise KeyError(f"The feature {name!r} needs an entry in SCHEMA, in {__file__}")
            for axis, size in zip(schema[name].axes, value.shape, strict=False):
                if isinstance(axis, str) and axis != CHANNEL:
                    sizes[axis] = max(sizes.get(axis, 0), size)
    batch = {}
    for name, first in samples[0].items():
        feature = schema[name]
        shape = list(first.shape)
        for position, axis in enumerate(feature.axes):
            shape[position] = sizes.get(str(axis), shape[position])
        batch[name] = first.new_full((len(samples), *shape), feature.padding)
        for row, sample in zip(batch[name], samples, strict=True):
            row[tuple(map(slice, sample[name].shape))] = sample[name]
    return batch


def crop(
    sample: Mapping[str, Tensor], axis: str, keep: Tensor, schema: Mapping[str, Feature] = SCHEMA
) -> Batch:
    """Keep the indices `keep` along one named axis of a single sample."""
    return {
        name: value.index_select(schema[name].axes.index(axis), keep)
        if axis in schema[name].axes
        else value
        for name, value in sample.items()
    }


def count_passes(batch: Mapping[str, Tensor]) -> int:
    return batch["msa_feat"].shape[-1]


def select_pass(batch: Mapping[str, Tensor], index: int) -> Batch:
    """Drop the pass axis. The losses take pass -1."""
    return {
        name: value[..., index] if name in SCHEMA and SCHEMA[name].per_pass else value
        for name, value in batch.items()
    }


def standardize(batch: Mapping[str, Tensor]) -> tuple[Batch, bool]:
    """Bring upstream's layout into ours, and say whether the input had a batch axis.

    There, every feature has the pass axis and the batch axis is optional. Unknown keys are dropped.
    """
    if "msa_feat" not in batch:
        raise InputError("The batch has no 'msa_feat'.")
    batched = batch["msa_feat"].ndim > len(SCHEMA["msa_feat"].axes) + 1
    result = {}
    for name in SCHEMA.keys() & batch.keys():
        feature, value = SCHEMA[name], batch[name]
        if not feature.per_pass and value.ndim == batched + len(feature.axes) + 1:
            value = value[..., -1]
        if value.dtype != feature.dtype:
            value = value.to(feature.dtype)
        result[name] = value if batched else value[None]
    return result, batched


def validate(batch: Mapping[str, Tensor]) -> None:
    """Refuse a batch whose shapes or dtypes disagree with the schema or with each other."""
    seen: dict[str, tuple[int, str]] = {}
    for name, feature in SCHEMA.items():
        if name not in batch:
            continue
        value = batch[name]
        axes = ("batch", *feature.axes, *(["pass"] if feature.per_pass else []))
        found = f"Feature {name!r} has shape {list(value.shape)}"
        if value.dtype != feature.dtype:
            raise InputError(f"Feature {name!r} is {value.dtype}; expected {feature.dtype}.")
        if value.ndim != len(axes) or any(
            isinstance(axis, int) and axis != size
            for axis, size in zip(axes, value.shape, strict=True)
        ):
            raise InputError(f"{found}; expected axes {list(axes)}.")
        for axis, size in zip(axes, value.shape, strict=True):
            if isinstance(axis, str) and axis != CHANNEL:
                expected, source = seen.setdefault(axis, (size, name))
                if size != expected:
                    raise InputError(f"{found}, but the {axis} axis of {source!r} is {expected}.")
