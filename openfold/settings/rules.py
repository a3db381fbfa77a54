"""The values that each setting may take, by the last part of its key."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from openfold.errors import InputError
from openfold.settings.keys import leaf_name

BACKENDS = ("auto", "portable", "triton", "reference")
PRECISIONS = {
    **dict.fromkeys(["32", "32-true", "fp32", "float32"], "32"),
    **dict.fromkeys(["bf16", "bf16-mixed", "bf16-true", "bfloat16"], "bf16"),
    **dict.fromkeys(["16", "16-mixed", "16-true", "fp16", "float16"], "16"),
}


@dataclass(frozen=True)
class Rule:
    expected: str
    accepts: Callable[[Any], bool]
    kind: type = object


def _whole(minimum: int) -> Rule:
    return Rule(
        f"a whole number, {minimum} or more", lambda v: type(v) is int and v >= minimum, int
    )


def _number(expected: str, within: Callable[[float], bool]) -> Rule:
    return Rule(
        expected, lambda v: type(v) in (int, float) and math.isfinite(v) and within(v), float
    )


def _one_of(*choices: object) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda v: v in choices, type(choices[0]))


def _list_of(expected: str, kind: type) -> Rule:
    return Rule(
        expected, lambda v: isinstance(v, list | tuple) and all(type(x) is kind for x in v), tuple
    )


def _optional(rule: Rule) -> Rule:
    return Rule(f"{rule.expected}, or null", lambda v: v is None or rule.accepts(v), rule.kind)


_POSITIVE = _number("a number above 0", lambda v: v > 0)
_NAMES_BY_RULE = {
    Rule("true or false", lambda v: type(v) is bool, bool): """
        dropout offload_activations compile autotune use_lma use_flash use_deepspeed_evo_attention
        offload_inference is_multimer resample_msa_in_recycling reduce_msa_clusters_by_max_templates
        use_templates use_template_torsion_angles crop block_delete_msa subsample_templates
        uniform_recycling randomize_num_blocks bucket_by_length opm_first fuse_projection_weights
        enabled embed_angles use_unit_vector tri_mul_first use_chain_relative no_column_attention
        average_clashes legacy_angle_stddev dynamic""",
    _whole(1): """
        c_m c_z c_s c_t c_e c_in c_out c_hidden c_hidden_opm c_hidden_mul c_hidden_pair_att
        c_hidden_msa_att c_hidden_tri_att c_hidden_tri_mul c_ipa c_resnet no_heads no_heads_msa
        no_heads_pair no_heads_ipa no_qk_points no_v_points no_blocks no_transition_layers
        transition_n pair_transition_n tf_dim msa_dim relpos_k max_relative_chain num_classes
        max_pairing_rows max_msa_rows_per_chain
        max_msa_clusters max_msa_rows max_distillation_msa_clusters batch_size decay_every_n_steps
        loss_scale_window hysteresis max_consecutive_skips max_outer_iterations""",
    _whole(0): """
        max_recycling_iters max_extra_msa max_template_hits max_templates num_blocks
        min_template_age_days min_multimer_distillation_length no_resnet_blocks warmup_steps
        start_decay_after_n_steps saved_batches lora_rank max_iterations""",
    _whole(2): "no_bins",
    _optional(_whole(1)): "chunk_size blocks_per_ckpt crop_size",
    _optional(_whole(0)): "num_workers shuffle_top_k_prefiltered",
    _number("a number from 0 to 1", lambda v: 0 <= v <= 1): """
        checkpointed_share profile_prob same_prob uniform_prob masked_msa_replace_fraction
        distillation_prob spatial_crop_prob msa_fraction_per_block clamp_prob max_single_aa_share
        iptm_weight ptm_weight decay_factor""",
    _number("a number from 0 up to, but not including, 1", lambda v: 0 <= v < 1): """
        msa_dropout pair_dropout dropout_rate beta1 beta2 decay""",
    _number("a number, 0 or more", lambda v: v >= 0): """
        weight chi_weight angle_norm_weight min_bin min_resolution max_resolution
        min_distillation_plddt violation_tolerance_factor clash_overlap_tolerance learning_rate
        weight_decay stiffness""",
    _POSITIVE: """
        eps epsilon interface_threshold max_bin trans_scale_factor loss_unit_distance length_scale
        cutoff initial_scale min_loss_scale tolerance""",
    _optional(_POSITIVE): "clip_norm lora_alpha",
    _number("a number", lambda v: True): "recycle_early_stop_tolerance clamp_distance",
    _one_of(7): "no_angles",
    _one_of("32", "bf16", "16"): "precision",
    _one_of(*BACKENDS): "backend",
    Rule("a name", lambda v: isinstance(v, str), str): "preset",
    _list_of("a list of name patterns", str): "freeze lora_targets",
    _list_of("a list of residue indices", int): "exclude_residues",
}
RULES = {name: rule for rule, names in _NAMES_BY_RULE.items() for name in names.split()}
_SECTION_NAMES = """
    data block_delete_msa common masked_msa data_module data_loaders eval filters predict
    supervised train ema finetune globals guard loss chain_center_of_mass distogram drmsd
    experimentally_resolved fape backbone interface_backbone intra_chain_backbone sidechain
    plddt_loss supervised_chi tm violation loss_scaler model evoformer_stack extra_msa
    extra_msa_embedder extra_msa_stack heads lddt input_embedder recycling_embedder
    structure_module template template_pair_stack template_pointwise_attention optimizer relax"""
SECTIONS = frozenset(_SECTION_NAMES.split())


def check_value(key: str, value: Any) -> None:
    rule = RULES[leaf_name(key)]
    if not rule.accepts(value):
        raise InputError(f"Setting {key} is {value!r}; it must be {rule.expected}.")
