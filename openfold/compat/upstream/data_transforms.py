"""Upstream's dict-in, dict-out transforms, for code that builds its own pipeline.

Each takes one unbatched sample of tensors, updates it and returns it. A curried one is called as
`f(settings)(protein)`. Random ones follow torch's global generator unless given a seed. Training
and prediction use `featurize` and `expand`, which run the same code on a compact form.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from openfold.data.records import GAP, UNKNOWN
from openfold.data.transforms import clustering, crops, encoding, msa
from openfold.data.transforms.templates import random_subset
from openfold.features import Batch
from openfold.geometry import atoms, labels, torsions
from openfold.np import residue_constants as rc

Transform = Callable[[Batch], Batch]

# How upstream's shape tables name the axes.
NUM_RES = "num residues placeholder"
NUM_MSA_SEQ = "msa placeholder"
NUM_EXTRA_SEQ = "extra msa placeholder"
NUM_TEMPLATES = "num templates placeholder"

MSA_FEATURE_NAMES = ["msa", "deletion_matrix", "msa_mask", "msa_row_mask", "bert_mask", "true_msa"]


def curry1(function: Callable[..., Batch]) -> Callable[..., Transform]:
    @wraps(function)
    def with_settings(*args: Any, **kwargs: Any) -> Transform:
        return lambda protein: function(protein, *args, **kwargs)

    return with_settings


def _generator(seed: int | None = None) -> np.random.Generator:
    return np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)


def _update(protein: Batch, features: Mapping[str, Tensor], prefix: str = "") -> Batch:
    protein.update({prefix + name: value for name, value in features.items()})
    return protein


def _structure(protein: Batch, prefix: str = "") -> tuple[Tensor, Tensor, Tensor]:
    aatype, positions = protein[prefix + "aatype"], protein[prefix + "all_atom_positions"]
    return aatype.long(), positions, protein[prefix + "all_atom_mask"].to(positions.dtype)


def _msa_rows(protein: Batch, rows: np.ndarray, prefix: str = "") -> Batch:
    names = [name for name in MSA_FEATURE_NAMES if prefix + name in protein]
    return {name: protein[prefix + name][torch.from_numpy(rows)] for name in names}


def _tokens(tokens: Tensor) -> np.ndarray:
    return tokens.to("cpu", torch.uint8).numpy()


# Raw features


def cast_to_64bit_ints(protein: Batch) -> Batch:
    return _update(protein, {k: v.long() for k, v in protein.items() if v.dtype == torch.int32})


def make_one_hot(x: Tensor, num_classes: int) -> Tensor:
    return encoding.one_hot(x, num_classes)


def squeeze_features(protein: Batch) -> Batch:
    """Turn the one-hot `aatype` into numbers, and values repeated per residue into scalars."""
    protein["aatype"] = protein["aatype"].argmax(dim=-1)
    for name in protein.keys() & {"resolution", "seq_length", "num_alignments"}:
        protein[name] = protein[name].flatten()[0]
    return protein


def _from_hhblits_order(tokens: Tensor) -> Tensor:
    return tokens.new_tensor(rc.MAP_HHBLITS_AATYPE_TO_OUR_AATYPE)[tokens.long()]


def correct_msa_restypes(protein: Batch) -> Batch:
    return _update(protein, {"msa": _from_hhblits_order(protein["msa"])})


def fix_templates_aatype(protein: Batch) -> Batch:
    tokens = protein["template_aatype"].argmax(dim=-1)
    return _update(protein, {"template_aatype": _from_hhblits_order(tokens)})


def _ones(like: Tensor, axes: int) -> Tensor:
    return like.new_ones(like.shape[:axes], dtype=torch.float32)


def make_seq_mask(protein: Batch) -> Batch:
    return _update(protein, {"seq_mask": _ones(protein["aatype"], 1)})


def make_msa_mask(protein: Batch) -> Batch:
    tokens = protein["msa"]
    return _update(protein, {"msa_mask": _ones(tokens, 2), "msa_row_mask": _ones(tokens, 1)})


def make_template_mask(protein: Batch) -> Batch:
    return _update(protein, {"template_mask": _ones(protein["template_aatype"], 1)})


def make_hhblits_profile(protein: Batch) -> Batch:
    if "hhblits_profile" not in protein:
        protein["hhblits_profile"] = encoding.one_hot(protein["msa"], GAP + 1).mean(dim=0)
    return protein


# The MSA of one pass


@curry1
def randomly_replace_msa_with_unknown(protein: Batch, replace_proportion: float) -> Batch:
    for name in ("msa", "aatype"):
        tokens = protein[name]
        chosen = torch.rand(tokens.shape, device=tokens.device) < replace_proportion
        protein[name] = tokens.masked_fill(chosen & (tokens != GAP), UNKNOWN)
    return protein


@curry1
def block_delete_msa(protein: Batch, config: ConfigDict) -> Batch:
    rows = msa.surviving_rows(len(protein["msa"]), config, _generator())
    return _update(protein, _msa_rows(protein, rows))


@curry1
def sample_msa(protein: Batch, max_seq: int, keep_extra: bool, seed: int | None = None) -> Batch:
    order = msa.shuffle_after_query(np.arange(len(protein["msa"])), _generator(seed))
    if keep_extra:
        _update(protein, _msa_rows(protein, order[max_seq:]), "extra_")
    return _update(protein, _msa_rows(protein, order[:max_seq]))


@curry1
def sample_msa_distillation(protein: Batch, max_seq: int) -> Batch:
    return sample_msa(max_seq, False)(protein) if protein["is_distillation"] == 1 else protein


@curry1
def make_masked_msa(
    protein: Batch, config: ConfigDict, replace_fraction: float, seed: int | None = None
) -> Batch:
    rng, true_msa = _generator(seed), protein["msa"]
    sites = rng.random(true_msa.shape) < replace_fraction
    cumulative = protein["hhblits_profile"].cumsum(-1).cpu().numpy()[np.nonzero(sites)[1], :-1]
    from_profile = (cumulative <= rng.random((len(cumulative), 1))).sum(axis=1)
    masked = msa.corrupt(_tokens(true_msa), sites, from_profile, config, rng)
    protein["bert_mask"] = true_msa.new_tensor(sites, dtype=torch.float32)
    return _update(protein, {"true_msa": true_msa, "msa": true_msa.new_tensor(masked)})


@curry1
def nearest_neighbor_clusters(protein: Batch) -> Batch:
    """Masked positions count as gaps, which never agree."""
    extra, centres = (
        _tokens(protein[name].masked_fill(protein[f"{name}_mask"] == 0, GAP))
        for name in ("extra_msa", "msa")
    )
    nearest = clustering.assign(extra, centres, share_ties=False).clusters
    protein["extra_cluster_assignment"] = protein["msa"].new_tensor(nearest, dtype=torch.int64)
    return protein


@curry1
def summarize_clusters(protein: Batch) -> Batch:
    """An extra row that is masked throughout is left out."""
    profile, deletion_mean = encoding.summarize_clusters(
        centres=protein["msa"][None],
        centre_deletions=protein["deletion_matrix"][None].long(),
        members=protein["extra_msa"][None],
        member_deletions=protein["extra_deletion_matrix"][None].long(),
        clusters=protein["extra_cluster_assignment"][None],
        ties=(protein["extra_msa_mask"] != 0).any(dim=-1)[None],
        centre_divisor=protein["msa"].new_ones(1),
    )
    protein["cluster_profile"], protein["cluster_deletion_mean"] = profile[0], deletion_mean[0]
    return protein


@curry1
def crop_extra_msa(protein: Batch, max_extra_msa: int) -> Batch:
    rows = _generator().permutation(len(protein["extra_msa"]))[:max_extra_msa]
    return _update(protein, _msa_rows(protein, rows, "extra_"), "extra_")


def delete_extra_msa(protein: Batch) -> Batch:
    for name in MSA_FEATURE_NAMES:
        protein.pop(f"extra_{name}", None)
    return protein


@curry1
def make_msa_feat(protein: Batch) -> Batch:
    target = encoding.target_feat(protein["aatype"], multimer=False)
    target[..., 0] = protein["between_segment_residues"].clamp(0, 1)
    protein["target_feat"] = target
    names = ("msa", "deletion_matrix", "cluster_profile", "cluster_deletion_mean")
    protein["msa_feat"] = encoding.msa_feat(*(protein[name] for name in names))
    if "extra_deletion_matrix" in protein:
        protein["extra_has_deletion"] = encoding.has_deletion(protein["extra_deletion_matrix"])
        protein["extra_deletion_value"] = encoding.deletion_value(protein["extra_deletion_matrix"])
    return protein


# Shapes


@curry1
def select_feat(protein: Batch, feature_list: Collection[str]) -> Batch:
    return {name: value for name, value in protein.items() if name in feature_list}


@curry1
def crop_templates(protein: Batch, max_templates: int) -> Batch:
    names = [name for name in protein if name.startswith("template_")]
    return _update(protein, {name: protein[name][:max_templates] for name in names})


@curry1
def random_crop_to_size(
    protein: Batch,
    crop_size: int,
    max_templates: int,
    shape_schema: Mapping[str, Sequence[Any]],
    subsample_templates: bool = False,
    seed: int | None = None,
) -> Batch:
    rng, length = _generator(seed), int(protein["seq_length"])
    clamped = bool(protein.get("use_clamped_fape", False))
    residues = crops.chain_crop(length, min(length, crop_size), clamped, rng)
    templates = np.arange(len(protein.get("template_mask", ())))
    if subsample_templates:
        templates = random_subset(templates, rng)
    kept = {NUM_RES: residues, NUM_TEMPLATES: templates[:max_templates]}
    for name in protein.keys() & shape_schema.keys():
        for position, axis in enumerate(shape_schema[name]):
            if axis in kept:
                index = torch.as_tensor(kept[axis], device=protein[name].device)
                protein[name] = protein[name].index_select(position, index)
    return _update(protein, {"seq_length": protein["seq_length"].new_tensor(len(residues))})


@curry1
def make_fixed_size(
    protein: Batch,
    shape_schema: Mapping[str, Sequence[Any]],
    msa_cluster_size: int,
    extra_msa_size: int,
    num_res: int | None = 0,
    num_templates: int = 0,
) -> Batch:
    """Pad with zeros. A size of 0 or None leaves its axis as it is."""
    sizes = {
        NUM_MSA_SEQ: msa_cluster_size,
        NUM_EXTRA_SEQ: extra_msa_size,
        NUM_RES: num_res,
        NUM_TEMPLATES: num_templates,
    }
    for name in protein.keys() - {"extra_cluster_assignment"}:
        value = protein[name]
        padding: list[int] = []
        for axis, size in zip(shape_schema[name], value.shape, strict=True):
            padding[:0] = [0, (sizes.get(axis) or size) - size]
        protein[name] = torch.nn.functional.pad(value, padding)
    return protein


# Labels


def pseudo_beta_fn(
    aatype: Tensor, all_atom_positions: Tensor, all_atom_mask: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    if all_atom_mask is None:
        return atoms.pseudo_beta(aatype, all_atom_positions)[0]
    return atoms.pseudo_beta(aatype, all_atom_positions, all_atom_mask)


@curry1
def make_pseudo_beta(protein: Batch, prefix: str = "") -> Batch:
    position, mask = atoms.pseudo_beta(*_structure(protein, prefix))
    return _update(protein, {"pseudo_beta": position, "pseudo_beta_mask": mask}, prefix)


def make_atom14_masks(protein: Batch) -> Batch:
    return _update(protein, atoms.atom14_masks(protein["aatype"].long()))


def make_atom14_positions(protein: Batch) -> Batch:
    return _update(protein, labels.atom14_labels(*_structure(protein)))


def atom37_to_frames(protein: Batch) -> Batch:
    return _update(protein, labels.rigid_group_labels(*_structure(protein)))


@curry1
def atom37_to_torsion_angles(protein: Batch, prefix: str = "") -> Batch:
    return _update(protein, torsions.torsion_angles(*_structure(protein, prefix)), prefix)


def get_backbone_frames(protein: Batch) -> Batch:
    protein["backbone_rigid_tensor"] = protein["rigidgroups_gt_frames"][..., 0, :, :]
    protein["backbone_rigid_mask"] = protein["rigidgroups_gt_exists"][..., 0]
    return protein


def get_chi_angles(protein: Batch) -> Batch:
    protein["chi_angles_sin_cos"] = protein["torsion_angles_sin_cos"][..., 3:, :]
    protein["chi_mask"] = protein["torsion_angles_mask"][..., 3:]
    return protein
