"""Every setting and every preset. This is the file to edit.

The `_*_settings` functions hold the defaults, which are `initial_training`. `PRESETS` lists what
each other preset changes, and `RECIPES` names optimizer settings that go on top of any. A key is
declared here and nowhere else: with a bare default, which allows any value of that type, or inside
a word from `allowed.py`, such as `count(256)`.
"""

from typing import Any

from ml_collections import ConfigDict, FieldReference

from openfold.allowed import (
    AUTO,
    Setting,
    as_setting,
    below_one,
    choice,
    count,
    factors_by_pattern,
    linked,
    list_of,
    non_negative,
    non_positive,
    or_auto,
    or_null,
    percent,
    positive,
    share,
)
from openfold.errors import InputError, nearest

Settings = dict[str, Any]


class _Linked:
    """Each is one value under several keys: setting any of the keys sets them all."""

    def __init__(self) -> None:
        self.c_m = linked(count(256))  # width of the MSA representation
        self.c_z = linked(count(128))  # pair representation
        self.c_s = linked(count(384))  # single representation
        self.c_t = linked(count(64))  # template pair representation
        self.c_e = linked(count(64))  # extra-MSA representation
        self.is_multimer = linked(False)
        self.use_templates = linked(True)
        self.template_torsions = linked(True)
        self.fused_triangle_weights = linked(False)
        self.opm_first = linked(False)
        self.tm_enabled = linked(False)
        self.plddt_bins = linked(count(50, least=2))
        self.distogram_bins = linked(count(64, least=2))
        self.tm_bins = linked(count(64, least=2))
        self.tm_max_bin = linked(positive(31.0))  # Å
        self.masked_msa_classes = linked(count(23))
        self.eps = linked(positive(1e-8))


def _global_settings(link: _Linked) -> Settings:
    return {
        # With "auto", training takes the best that the hardware has, and all else is in fp32.
        "precision": choice("auto", among=("auto", "32", "bf16", "16")),
        # "portable" runs on any device, "triton" on CUDA, and "reference" runs all as written.
        "backend": choice("auto", among=("auto", "portable", "triton", "reference")),
        "dropout": True,
        # Rows in a tile. None sizes the tiles for the hardware.
        "chunk_size": or_null(count(None)),
        # Blocks between stored activations. None stores every sublayer's input instead. With
        # "auto", training recomputes as few blocks as its memory allows.
        "blocks_per_ckpt": or_auto(or_null(count("auto"))),
        "checkpointed_share": share(1.0),  # of each stack's blocks, when blocks_per_ckpt is set
        # Fused layers keep their intermediates for backward instead of recomputing them in tiles.
        # With "auto", training does so on a GPU that has the memory.
        "keep_intermediates": or_auto(choice("auto", among=(True, False))),
        "offload_activations": False,  # keep the checkpointed blocks' inputs on the host
        "compile": False,  # torch.compile for the blocks, embedders, structure module and losses
        "cuda_graphs": False,  # training on a GPU replays what is compiled as CUDA graphs
        "autotune": False,  # pick tile sizes by timing; runs no longer repeat exactly
        # NVIDIA's kernels for the triangle layers, if cuequivariance-torch is installed.
        "use_cuequivariance_attention": False,
        "use_cuequivariance_multiplicative_update": False,
        # Upstream's kernel switches. Each maps to the nearest back end.
        "use_lma": False,
        "use_flash": False,
        "use_deepspeed_evo_attention": False,
        "offload_inference": False,
        "is_multimer": link.is_multimer,
        "c_m": link.c_m,
        "c_z": link.c_z,
        "c_s": link.c_s,
        "c_t": link.c_t,
        "c_e": link.c_e,
        "eps": link.eps,
    }


def _data_settings(link: _Linked) -> Settings:
    whole_chain = {
        "crop": False,
        "crop_size": or_null(count(None)),
        "max_msa_clusters": count(128),
        "max_extra_msa": count(1024, least=0),
        "masked_msa_replace_fraction": share(0.15),
        "block_delete_msa": False,
        "max_template_hits": count(4, least=0),  # hits that are considered
        "max_templates": count(4, least=0),  # templates that the network sees
        "subsample_templates": False,  # keep a random number of them, possibly none
        "uniform_recycling": False,  # draw the number of recycles for each step or target
    }
    return {
        "common": {
            "max_recycling_iters": count(3, least=0),
            "resample_msa_in_recycling": True,
            "max_msa_rows": count(12_000),  # read for one chain, shared among its files
            "max_pairing_rows": count(50_000),  # complexes: read for one chain, to pair by species
            "max_msa_rows_per_chain": count(2048),  # complexes: kept for one chain, after pairing
            "reduce_msa_clusters_by_max_templates": False,
            "use_templates": link.use_templates,
            "use_template_torsion_angles": link.template_torsions,
            "masked_msa": {
                "profile_prob": share(0.1),
                "same_prob": share(0.1),
                "uniform_prob": share(0.1),
            },
        },
        "train": whole_chain
        | {
            "crop": True,
            "crop_size": or_null(count(256)),
            "block_delete_msa": True,
            "subsample_templates": True,
            # The template hits are drawn from this many.
            "shuffle_top_k_prefiltered": or_null(count(20, least=0)),
            "uniform_recycling": True,
            "distillation_prob": share(0.75),
            "max_distillation_msa_clusters": count(1000),
            "spatial_crop_prob": share(0.5),  # complexes only
            "interface_threshold": positive(10.0),  # Å
        },
        "eval": dict(whole_chain),
        "predict": whole_chain | {"max_msa_clusters": count(512)},
        "block_delete_msa": {
            "num_blocks": count(5, least=0),
            "msa_fraction_per_block": share(0.3),
            "randomize_num_blocks": False,
        },
        "supervised": {"clamp_prob": share(0.9)},
        "filters": {
            "max_resolution": non_negative(9.0),  # Å
            "max_single_aa_share": share(0.8),
            "min_template_age_days": count(60, least=0),  # before the target's own release
            "min_distillation_plddt": percent(50.0),
            "min_multimer_distillation_length": count(200, least=0),
        },
        "data_module": {
            "data_loaders": {
                "batch_size": count(1),  # per rank
                "num_workers": or_null(
                    count(None, least=0)
                ),  # per rank; None follows the cores available
                "bucket_by_length": False,  # put chains of similar length in one step
            },
        },
    }


def _pair_stack_settings(link: _Linked) -> Settings:
    return {
        "c_z": link.c_z,
        "c_hidden_opm": count(32),
        "c_hidden_mul": count(128),
        "c_hidden_pair_att": count(32),
        "no_heads_msa": count(8),
        "no_heads_pair": count(4),
        "transition_n": count(4),
        "msa_dropout": below_one(0.15),
        "pair_dropout": below_one(0.25),
        "opm_first": link.opm_first,
        "fuse_projection_weights": link.fused_triangle_weights,
    }


def _template_settings(link: _Linked) -> Settings:
    return {
        "enabled": link.use_templates,
        "embed_angles": link.template_torsions,
        "use_unit_vector": False,
        "distogram": {
            "min_bin": non_negative(3.25),
            "max_bin": positive(50.75),
            "no_bins": count(39, least=2),
        },
        "template_pair_stack": {
            "c_t": link.c_t,
            "c_hidden_tri_att": count(16),
            "c_hidden_tri_mul": count(64),
            "no_blocks": count(2),
            "no_heads": count(4),
            "pair_transition_n": count(2),
            "dropout_rate": below_one(0.25),
            "tri_mul_first": False,
            "fuse_projection_weights": link.fused_triangle_weights,
        },
        "template_pointwise_attention": {
            "c_t": link.c_t,
            "c_z": link.c_z,
            "c_hidden": count(16),
            "no_heads": count(4),
        },
    }


def _model_settings(link: _Linked) -> Settings:
    return {
        # Stop recycling once the Cα distances move less than this (Å). Negative: never.
        "recycle_early_stop_tolerance": -1.0,
        "input_embedder": {
            "tf_dim": count(22),
            "msa_dim": count(49),
            "c_z": link.c_z,
            "c_m": link.c_m,
            "relpos_k": count(32),
            "use_chain_relative": link.is_multimer,
            "max_relative_chain": count(2),
        },
        "recycling_embedder": {
            "c_z": link.c_z,
            "c_m": link.c_m,
            "min_bin": non_negative(3.25),
            "max_bin": positive(20.75),
            "no_bins": count(15, least=2),
        },
        "template": _template_settings(link),
        "extra_msa": {
            "enabled": True,
            "extra_msa_embedder": {"c_in": count(25), "c_out": link.c_e},
            "extra_msa_stack": _pair_stack_settings(link)
            | {"c_m": link.c_e, "c_hidden_msa_att": count(8), "no_blocks": count(4)},
        },
        "evoformer_stack": _pair_stack_settings(link)
        | {
            "c_m": link.c_m,
            "c_s": link.c_s,
            "c_hidden_msa_att": count(32),
            "no_blocks": count(48),
            "no_column_attention": False,
        },
        "structure_module": {
            "c_s": link.c_s,
            "c_z": link.c_z,
            "c_ipa": count(16),
            "c_resnet": count(128),
            "no_heads_ipa": count(12),
            "no_qk_points": count(4),
            "no_v_points": count(8),
            "dropout_rate": below_one(0.1),
            "no_blocks": count(8),
            "no_transition_layers": count(1),
            "no_resnet_blocks": count(2, least=0),
            "no_angles": choice(7, among=(7,)),
            "trans_scale_factor": positive(10.0),
            "epsilon": link.eps,
            "is_multimer": link.is_multimer,
        },
        "heads": {
            "lddt": {"c_in": link.c_s, "c_hidden": count(128), "no_bins": link.plddt_bins},
            "distogram": {"c_z": link.c_z, "no_bins": link.distogram_bins},
            "masked_msa": {"c_m": link.c_m, "c_out": link.masked_msa_classes},
            "experimentally_resolved": {"c_s": link.c_s, "c_out": count(37)},
            "tm": {
                "enabled": link.tm_enabled,
                "c_z": link.c_z,
                "no_bins": link.tm_bins,
                "max_bin": link.tm_max_bin,
                "iptm_weight": share(0.8),  # a complex ranks by this mix of ipTM and pTM
                "ptm_weight": share(0.2),
            },
        },
    }


def _loss_settings(link: _Linked) -> Settings:
    well_resolved = {"min_resolution": non_negative(0.1), "max_resolution": non_negative(3.0)}
    return {
        "fape": {
            "weight": non_negative(1.0),
            "eps": positive(1e-4),
            # A single chain uses `backbone`; a complex uses the two after it.
            "backbone": {
                "weight": non_negative(0.5),
                "clamp_distance": positive(10.0),
                "loss_unit_distance": positive(10.0),
            },
            "intra_chain_backbone": {
                "weight": non_negative(0.5),
                "clamp_distance": positive(10.0),
                "loss_unit_distance": positive(10.0),
            },
            "interface_backbone": {
                "weight": non_negative(0.5),
                "clamp_distance": positive(30.0),
                "loss_unit_distance": positive(20.0),
            },
            "sidechain": {
                "weight": non_negative(0.5),
                "clamp_distance": positive(10.0),
                "length_scale": positive(10.0),
            },
        },
        "supervised_chi": {
            "weight": non_negative(1.0),
            "chi_weight": non_negative(0.5),
            "angle_norm_weight": non_negative(0.01),
        },
        "distogram": {
            "weight": non_negative(0.3),
            "min_bin": non_negative(2.3125),
            "max_bin": positive(21.6875),
            "no_bins": link.distogram_bins,
        },
        "masked_msa": {"weight": non_negative(2.0), "num_classes": link.masked_msa_classes},
        "plddt_loss": {
            "weight": non_negative(0.01),
            "cutoff": positive(15.0),
            "no_bins": link.plddt_bins,
        }
        | well_resolved,
        "experimentally_resolved": {"weight": non_negative(0.0)} | well_resolved,
        "violation": {
            "weight": non_negative(0.0),
            "violation_tolerance_factor": non_negative(12.0),
            "clash_overlap_tolerance": non_negative(1.5),
            "average_clashes": False,  # divide each atom's clash loss by its number of clashes
            # Judge the CA-C-N angle by the bond length's deviation, as upstream does.
            "legacy_angle_stddev": False,
        },
        "tm": {
            "weight": non_negative(0.0),
            "enabled": link.tm_enabled,
            "max_bin": link.tm_max_bin,
            "no_bins": link.tm_bins,
        }
        | well_resolved,
        "chain_center_of_mass": {"weight": non_negative(0.0), "clamp_distance": non_positive(-4.0)},
        "drmsd": {"weight": non_negative(0.0)},
        "eps": link.eps,
    }


def _training_settings() -> Settings:
    return {
        "optimizer": {
            # "adam" is AdamW. "muon" takes the hidden matrices, and leaves the rest to Adam.
            "name": choice("adam", among=("adam", "muon")),
            "learning_rate": non_negative(1e-3),
            "rate_factors": factors_by_pattern(),  # such as "evoformer=0.1"
            "warmup_steps": count(1000, least=0),
            "warmup_shape": choice("linear", among=("linear", "log")),
            "initial_share": share(0.0),  # of the rate, from which the warm-up starts
            # "steps" multiplies by decay_factor at intervals. "linear" and "cosine" fall to
            # final_share, and "wsd" does so only in the last decay_share of its steps.
            "decay_shape": choice("steps", among=("steps", "constant", "linear", "cosine", "wsd")),
            "decay_share": share(0.2),
            "total_steps": or_null(count(None)),  # where they end; None is the run's last step
            "final_share": share(0.0),
            "start_decay_after_n_steps": count(50_000, least=0),
            "decay_every_n_steps": count(50_000),
            "decay_factor": share(0.95),
            "beta1": below_one(0.9),
            "beta2": below_one(0.999),
            "eps": positive(1e-5),
            "weight_decay": non_negative(0.0),
            "decay_norms_and_biases": True,  # false spares every parameter that is no matrix
            # Of the averaged gradient. None turns clipping off.
            "clip_norm": or_null(positive(0.1)),
            "clip_per_sample": False,  # each sample's gradient instead, as in AlphaFold2's paper
            "muon": {
                "momentum": below_one(0.95),
                "rate_factor": non_negative(1.0),  # its rate over Adam's
                "min_size": count(16),  # thinner matrices are left to Adam
                "exclude": list_of(str, "name patterns"),  # and so are these
            },
        },
        "ema": {"decay": below_one(0.999)},
        # fp16 only. The fp16 block of a DeepSpeed config overrides these.
        "loss_scaler": {
            "initial_scale": positive(65536.0),
            "dynamic": True,
            "loss_scale_window": count(1000),
            "hysteresis": count(2),
            "min_loss_scale": positive(1.0),
        },
        "guard": {
            "max_consecutive_skips": count(25),  # non-finite steps in a row that end the run
            "saved_batches": count(3, least=0),  # the last few of them are kept for replay
            "max_skipped_share": share(0.25),  # of the chains drawn; more than this ends the run
            "max_steps_without_gradient": count(100),  # a job ends if it starts with this many
        },
        "finetune": {
            "freeze": list_of(str, "name patterns"),  # such as "evoformer.blocks.*"
            "lora_rank": count(0, least=0),  # 0 turns LoRA off
            "lora_alpha": or_null(
                positive(None)
            ),  # the update is scaled by alpha / rank; None means 1
            "lora_targets": list_of(str, "name patterns", ("evoformer.*", "structure_module.*")),
        },
    }


def _relax_settings() -> Settings:
    return {
        "tolerance": positive(10.0),  # kJ/mol/nm
        "stiffness": non_negative(10.0),  # kcal/mol/Å²
        "max_iterations": count(0, least=0),  # of one minimisation; 0 is no limit
        "max_outer_iterations": count(20),
        "exclude_residues": list_of(int, "residue indices"),
    }


_FINETUNING: Settings = {
    "data.train.crop_size": 384,
    "data.train.max_msa_clusters": 512,
    "data.train.max_extra_msa": 5120,
    "loss.violation.weight": 1.0,
    "loss.experimentally_resolved.weight": 0.01,
}
_PTM: Settings = {"model.heads.tm.enabled": True, "loss.tm.weight": 0.1}
_NO_TEMPLATES: Settings = {"model.template.enabled": False}


def _msa_sizes(clusters: int, extra: int) -> Settings:
    return {
        f"data.{mode}.{key}": size
        for mode in ("train", "eval", "predict")
        for key, size in (("max_msa_clusters", clusters), ("max_extra_msa", extra))
    }


_DEEP_EXTRA_MSA: Settings = {"data.train.max_extra_msa": 5120, "data.predict.max_extra_msa": 5120}
# DeepMind counts the four template rows among the 512 clusters.
_TEMPLATE_ROWS: Settings = {"data.common.reduce_msa_clusters_by_max_templates": True}
_MONOMER_MODELS: dict[str, Settings] = {
    "model_1": _TEMPLATE_ROWS | _DEEP_EXTRA_MSA,
    "model_2": _TEMPLATE_ROWS,
    "model_3": _NO_TEMPLATES | _DEEP_EXTRA_MSA,
    "model_4": _NO_TEMPLATES | _DEEP_EXTRA_MSA,
    "model_5": _NO_TEMPLATES,
}

# What makes the network and its losses the multimer variant, at any size.
MULTIMER: Settings = _PTM | {
    "globals.is_multimer": True,
    "model.input_embedder.tf_dim": 21,
    "model.evoformer_stack.opm_first": True,
    "model.evoformer_stack.fuse_projection_weights": True,
    "model.template.use_unit_vector": True,
    "model.template.template_pair_stack.tri_mul_first": True,
    "model.structure_module.trans_scale_factor": 20.0,
    "model.heads.masked_msa.c_out": 22,
    "data.train.block_delete_msa": False,
    "data.supervised.clamp_prob": 1.0,
    "loss.violation.weight": 0.03,
    "loss.violation.average_clashes": True,
    "loss.chain_center_of_mass.weight": 0.05,
    "loss.experimentally_resolved.weight": 0.01,
}
_MULTIMER_PREDICTION: Settings = MULTIMER | {
    "data.common.max_recycling_iters": 20,
    "model.recycle_early_stop_tolerance": 0.5,
}
_MULTIMER_V2: Settings = (
    _MULTIMER_PREDICTION
    | _msa_sizes(252, 1152)
    | {"data.train.crop_size": 384, "model.evoformer_stack.fuse_projection_weights": False}
)


def _multimer_v3(extra: int) -> Settings:
    return _msa_sizes(508, extra) | {"data.train.crop_size": 640}


_TINY: Settings = _msa_sizes(16, 32) | {
    "globals.c_m": 64,
    "globals.c_z": 32,
    "globals.c_s": 128,
    "globals.c_t": 16,
    "globals.c_e": 16,
    "model.evoformer_stack.no_blocks": 2,
    "model.evoformer_stack.c_hidden_msa_att": 16,
    "model.evoformer_stack.c_hidden_opm": 8,
    "model.evoformer_stack.c_hidden_mul": 32,
    "model.evoformer_stack.c_hidden_pair_att": 16,
    "model.evoformer_stack.no_heads_msa": 4,
    "model.evoformer_stack.no_heads_pair": 2,
    "model.evoformer_stack.transition_n": 2,
    "model.extra_msa.extra_msa_stack.no_blocks": 1,
    "model.extra_msa.extra_msa_stack.c_hidden_opm": 4,
    "model.extra_msa.extra_msa_stack.c_hidden_mul": 8,
    "model.extra_msa.extra_msa_stack.c_hidden_pair_att": 8,
    "model.extra_msa.extra_msa_stack.no_heads_msa": 1,
    "model.extra_msa.extra_msa_stack.no_heads_pair": 1,
    "model.extra_msa.extra_msa_stack.transition_n": 1,
    "model.template.template_pair_stack.no_blocks": 1,
    "model.template.template_pair_stack.c_hidden_tri_att": 8,
    "model.template.template_pair_stack.c_hidden_tri_mul": 8,
    "model.template.template_pair_stack.no_heads": 1,
    "model.template.template_pair_stack.pair_transition_n": 1,
    "model.template.template_pointwise_attention.c_hidden": 8,
    "model.template.template_pointwise_attention.no_heads": 1,
    "model.structure_module.no_blocks": 4,
    "model.structure_module.no_heads_ipa": 4,
    "model.structure_module.c_resnet": 64,
    "model.heads.lddt.c_hidden": 32,
    "data.train.crop_size": 64,
    "data.train.max_templates": 2,
    "data.eval.max_templates": 2,
    "data.predict.max_templates": 2,
    "data.common.max_recycling_iters": 1,
    "data.common.max_msa_rows": 1000,
    # A run of minutes wants little dropout, an early pull from distant atoms and a nimble Adam.
    "model.evoformer_stack.msa_dropout": 0.05,
    "model.evoformer_stack.pair_dropout": 0.05,
    "model.structure_module.dropout_rate": 0.0,
    "data.supervised.clamp_prob": 0.5,
    "optimizer.learning_rate": 3e-3,
    "optimizer.beta2": 0.98,
    "optimizer.eps": 1e-8,
    "optimizer.warmup_steps": 20,
    "ema.decay": 0.95,
}

PRESETS: dict[str, Settings] = {
    "initial_training": {},
    "finetuning": _FINETUNING,
    "finetuning_ptm": _FINETUNING | _PTM,
    "finetuning_no_templ": _FINETUNING | _NO_TEMPLATES,
    "finetuning_no_templ_ptm": _FINETUNING | _NO_TEMPLATES | _PTM,
    **_MONOMER_MODELS,
    **{f"{name}_ptm": changes | _PTM for name, changes in _MONOMER_MODELS.items()},
    **{f"model_{n}_multimer{suffix}": _MULTIMER_V2 for n in range(1, 6) for suffix in ("", "_v2")},
    **{
        f"model_{n}_multimer_v3": _MULTIMER_PREDICTION | _multimer_v3(2048 if n <= 3 else 1152)
        for n in range(1, 6)
    },
    "multimer_finetuning": MULTIMER | _multimer_v3(2048),
    "tiny": _TINY,
    "tiny_multimer": MULTIMER | _TINY,
}

# For --recipe. Both were tuned alike, for short runs of `tiny`; see docs/optimizers.md.
RECIPES: dict[str, Settings] = {
    "quick_muon": {
        "optimizer.name": "muon",
        "optimizer.learning_rate": 1e-3,
        "optimizer.muon.rate_factor": 10.0,
        "optimizer.muon.momentum": 0.8,
        "optimizer.warmup_steps": 5,
        "ema.decay": 0.8,
    },
    "quick_adam": {
        "optimizer.name": "adam",
        "optimizer.learning_rate": 1.2e-2,
        "optimizer.rate_factors": ("structure_module=0.15",),
        "optimizer.beta1": 0.8,
        "optimizer.clip_norm": None,
        "ema.decay": 0.8,
    },
}


def declarations() -> Settings:
    """Every setting as it is declared above, nested by section."""
    link = _Linked()
    return {
        "preset": "initial_training",
        "globals": _global_settings(link),
        "data": _data_settings(link),
        "model": _model_settings(link),
        "loss": _loss_settings(link),
        "relax": _relax_settings(),
        **_training_settings(),
    }


def _defaults(declared: Any, links: dict[Setting, FieldReference]) -> Any:
    if isinstance(declared, dict):
        return {name: _defaults(item, links) for name, item in declared.items()}
    setting = as_setting(declared)
    if setting.is_linked:
        return links.setdefault(setting, FieldReference(setting.default))
    if setting.default == AUTO:  # or the config would hold it to being a string
        return FieldReference(AUTO, field_type=object)
    return setting.default


def assign(config: ConfigDict, key: str, value: Any) -> None:
    """Set one dotted key, unchecked. `settings.overrides.apply_overrides` is the checked way."""
    *sections, name = key.split(".")
    for section in sections:
        config = config[section]
    if name in config and AUTO in (value, config[name]):
        del config[name]  # or it would be held to the type of what it replaces
    config[name] = value


def preset_config(name: str) -> ConfigDict:
    """A preset as this file defines it, with "auto" where it leaves a choice to the run."""
    if name.startswith("seq") and name not in PRESETS:
        raise InputError(
            f"Preset {name!r} takes ESM embeddings in place of alignments, which is not "
            "implemented. The other presets accept a single sequence as its own alignment."
        )
    if name not in PRESETS:
        raise InputError(f"Unknown preset {name!r}. Did you mean {nearest(name, PRESETS)!r}?")
    config = ConfigDict(_defaults(declarations(), {}))
    config.preset = name
    for key, value in PRESETS[name].items():
        try:
            assign(config, key, value)
        except (KeyError, TypeError) as error:
            raise InputError(f"{__file__}: preset {name!r} cannot set {key}: {error}") from error
    return config


def recipe_settings(name: str) -> Settings:
    if name not in RECIPES:
        raise InputError(f"Unknown recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return dict(RECIPES[name])


def settle_auto(config: ConfigDict, train: bool = False) -> ConfigDict:
    """What "auto" is outside a training run: fp32 and, for `train`, every block checkpointed."""
    settings = config.globals
    if settings.precision == AUTO:
        settings.precision = "32"
    if settings.blocks_per_ckpt == AUTO:
        needed = train or settings.offload_activations or settings.checkpointed_share < 1
        assign(config, "globals.blocks_per_ckpt", 1 if needed else None)
    return config


def default_config() -> ConfigDict:
    return settle_auto(ConfigDict(_defaults(declarations(), {})))


def model_config(
    name: str,
    train: bool = False,
    low_prec: bool = False,
    long_sequence_inference: bool = False,
    use_deepspeed_evoformer_attention: bool = False,
) -> ConfigDict:
    """Return the settings of a preset. `train` checkpoints every block."""
    config = settle_auto(preset_config(name), train)
    if low_prec:
        config.globals.eps = 1e-4
    if long_sequence_inference:
        config.globals.offload_inference = True
    if use_deepspeed_evoformer_attention:
        config.globals.use_deepspeed_evo_attention = True
    return config
