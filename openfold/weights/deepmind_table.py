"""Which of DeepMind's arrays is which of our parameters, and how its axes are laid out."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator

ROOT = "alphafold/alphafold_iteration/"
BLOCK = "{}"  # Stands for the block number; DeepMind stacks the blocks on a leading axis.
MAX_RESNET_BLOCKS = 16


class Layout(enum.Enum):
    """DeepMind's axes for one block. Our matrices are always [out, in]."""

    VECTOR = "[out]"
    MATRIX = "[in, out]"
    SCALAR_INPUT = "[out], for a layer with one input"
    GROUPED_VECTOR = "[groups, out / groups]"
    GROUPED_OUTPUT = "[in, groups, out / groups]"
    GROUPED_INPUT = "[groups, in / groups, out]"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One array of a DeepMind file."""

    theirs: str
    ours: str
    layout: Layout
    # Our parameter whose first axis counts the groups (attention heads, mostly).
    groups_from: str | None = None
    swap_halves: bool = False


def _linear(theirs: str, ours: str, layout: Layout = Layout.MATRIX) -> Iterator[Entry]:
    yield Entry(f"{theirs}//weights", f"{ours}.weight", layout)
    yield Entry(f"{theirs}//bias", f"{ours}.bias", Layout.VECTOR)


def _layers(
    theirs: str, ours: str, linears: dict[str, str], norms: dict[str, str] | None = None
) -> Iterator[Entry]:
    for their_name, our_name in linears.items():
        yield from _linear(f"{theirs}/{their_name}", f"{ours}.{our_name}")
    for their_name, our_name in (norms or {}).items():
        scope, module = f"{theirs}/{their_name}", f"{ours}.{our_name}"
        yield Entry(f"{scope}//scale", f"{module}.weight", Layout.VECTOR)
        yield Entry(f"{scope}//offset", f"{module}.bias", Layout.VECTOR)


def _attention(
    theirs: str, ours: str, heads_from: str | None, key_layout: Layout = Layout.GROUPED_OUTPUT
) -> Iterator[Entry]:
    for array, parameter, layout in (
        ("query_w", "linear_q.weight", Layout.GROUPED_OUTPUT),
        ("key_w", "linear_k.weight", key_layout),
        ("value_w", "linear_v.weight", key_layout),
        ("gating_w", "linear_g.weight", Layout.GROUPED_OUTPUT),
        ("gating_b", "linear_g.bias", Layout.GROUPED_VECTOR),
        ("output_w", "linear_o.weight", Layout.GROUPED_INPUT),
        ("output_b", "linear_o.bias", Layout.VECTOR),
    ):
        yield Entry(f"{theirs}/attention//{array}", f"{ours}.{parameter}", layout, heads_from)


def _transition(theirs: str, ours: str) -> Iterator[Entry]:
    linears = {"transition1": "linear_1", "transition2": "linear_2"}
    return _layers(theirs, ours, linears, {"input_layer_norm": "layer_norm"})


def _triangle_attention(theirs: str, ours: str) -> Iterator[Entry]:
    bias = f"{ours}.linear.weight"
    yield Entry(f"{theirs}//feat_2d_weights", bias, Layout.MATRIX)
    yield from _layers(theirs, ours, {}, {"query_norm": "layer_norm"})
    yield from _attention(theirs, f"{ours}.mha", bias)


def _triangle_product(theirs: str, ours: str, fused: bool, incoming: bool) -> Iterator[Entry]:
    # DeepMind's incoming product is sum_k left[k, j] right[k, i]; the supplement's, and ours,
    # is sum_k a[k, i] b[k, j]. So its left and right change places.
    linears = {"gating_linear": "linear_g", "output_projection": "linear_z"}
    if fused:
        norms = {"left_norm_input": "layer_norm_in", "center_norm": "layer_norm_out"}
        for entry in _layers(theirs, ours, {"projection": "linear_ab_p", "gate": "linear_ab_g"}):
            yield dataclasses.replace(entry, swap_halves=incoming)
    else:
        norms = {"layer_norm_input": "layer_norm_in", "center_layer_norm": "layer_norm_out"}
        for side, letter in zip(("left", "right"), "ba" if incoming else "ab", strict=True):
            linears[f"{side}_projection"] = f"linear_{letter}_p"
            linears[f"{side}_gate"] = f"linear_{letter}_g"
    yield from _layers(theirs, ours, linears, norms)


def _pair_stack(theirs: str, ours: str, fused: bool) -> Iterator[Entry]:
    product = f"{theirs}/triangle_multiplication"
    yield from _triangle_product(f"{product}_outgoing", f"{ours}.tri_mul_out", fused, False)
    yield from _triangle_product(f"{product}_incoming", f"{ours}.tri_mul_in", fused, True)
    attention = f"{theirs}/triangle_attention"
    yield from _triangle_attention(f"{attention}_starting_node", f"{ours}.tri_att_start")
    yield from _triangle_attention(f"{attention}_ending_node", f"{ours}.tri_att_end")
    yield from _transition(f"{theirs}/pair_transition", f"{ours}.pair_transition")


def _outer_product(theirs: str, ours: str) -> Iterator[Entry]:
    linears = {"left_projection": "linear_1", "right_projection": "linear_2"}
    yield from _layers(theirs, ours, linears, {"layer_norm_input": "layer_norm"})
    out = f"{ours}.linear_out"
    width_from = f"{ours}.linear_1.weight"
    yield Entry(f"{theirs}//output_w", f"{out}.weight", Layout.GROUPED_INPUT, width_from)
    yield Entry(f"{theirs}//output_b", f"{out}.bias", Layout.VECTOR)


def _msa_stack(theirs: str, ours: str, fused: bool, global_columns: bool) -> Iterator[Entry]:
    ours = f"{ours}.blocks.{BLOCK}"
    scope, row = f"{theirs}/msa_row_attention_with_pair_bias", f"{ours}.msa_att_row"
    bias = f"{row}.linear_z.weight"
    yield Entry(f"{scope}//feat_2d_weights", bias, Layout.MATRIX)
    norms = {"query_norm": "layer_norm_m", "feat_2d_norm": "layer_norm_z"}
    yield from _layers(scope, row, {}, norms)
    yield from _attention(scope, f"{row}.mha", bias)
    if global_columns:
        scope, column = f"{theirs}/msa_column_global_attention", f"{ours}.msa_att_col"
        yield from _attention(scope, f"{column}.global_attention", bias, Layout.MATRIX)
    else:
        scope, column = f"{theirs}/msa_column_attention", f"{ours}.msa_att_col._msa_att"
        yield from _attention(scope, f"{column}.mha", bias)
    yield from _layers(scope, column, {}, {"query_norm": "layer_norm_m"})
    yield from _transition(f"{theirs}/msa_transition", f"{ours}.msa_transition")
    yield from _outer_product(f"{theirs}/outer_product_mean", f"{ours}.outer_product_mean")
    yield from _pair_stack(theirs, f"{ours}.pair_stack", fused)


def _embedders(multimer: bool) -> Iterator[Entry]:
    relative = "~_relative_encoding/position_activations" if multimer else "pair_activiations"
    inputs = {
        "left_single": "linear_tf_z_i",
        "right_single": "linear_tf_z_j",
        "preprocess_1d": "linear_tf_m",
        "preprocess_msa": "linear_msa_m",
        relative: "linear_relpos",
    }
    yield from _layers("evoformer", "input_embedder", inputs)
    norms = {"prev_msa_first_row_norm": "layer_norm_m", "prev_pair_norm": "layer_norm_z"}
    yield from _layers("evoformer", "recycling_embedder", {"prev_pos_linear": "linear"}, norms)
    yield from _linear("evoformer/extra_msa_activations", "extra_msa_embedder.linear")


def _multimer_template_pairs(theirs: str, ours: str) -> Iterator[Entry]:
    layers = (
        ("dgram_linear", Layout.MATRIX),
        ("pseudo_beta_mask_linear", Layout.SCALAR_INPUT),
        ("aatype_linear_1", Layout.MATRIX),
        ("aatype_linear_2", Layout.MATRIX),
        ("x_linear", Layout.SCALAR_INPUT),
        ("y_linear", Layout.SCALAR_INPUT),
        ("z_linear", Layout.SCALAR_INPUT),
        ("backbone_mask_linear", Layout.SCALAR_INPUT),
        ("query_embedding_linear", Layout.MATRIX),
    )
    for number, (name, layout) in enumerate(layers):
        yield from _linear(f"{theirs}/template_pair_embedding_{number}", f"{ours}.{name}", layout)
    yield from _layers(theirs, ours, {}, {"query_embedding_norm": "query_embedding_layer_norm"})


def _templates(multimer: bool, fused: bool) -> Iterator[Entry]:
    theirs, ours = "evoformer/template_embedding", "template_embedder"
    each, pairs = f"{theirs}/single_template_embedding", f"{ours}.template_pair_embedder"
    if multimer:
        first, second = "template_single_embedder", "template_projector"
        blocks = f"{each}/template_embedding_iteration"
        yield from _multimer_template_pairs(each, pairs)
        yield from _linear(f"{theirs}/output_linear", f"{ours}.linear_t")
    else:
        first, second = "linear_1", "linear_2"
        blocks = f"{each}/template_pair_stack/__layer_stack_no_state"
        yield from _linear(f"{each}/embedding2d", f"{pairs}.linear")
        # No parameter's shape tells this attention's head count.
        yield from _attention(theirs, f"{ours}.template_pointwise_att.mha", heads_from=None)
    singles = {"template_single_embedding": first, "template_projection": second}
    yield from _layers("evoformer", f"{ours}.template_single_embedder", singles)
    stack = f"{ours}.template_pair_stack"
    yield from _pair_stack(blocks, f"{stack}.blocks.{BLOCK}", fused)
    yield from _layers(each, stack, {}, {"output_layer_norm": "layer_norm"})


def _point_attention(theirs: str, ours: str, multimer: bool) -> Iterator[Entry]:
    heads = f"{ours}.head_weights"
    yield Entry(f"{theirs}//trainable_point_weights", heads, Layout.VECTOR)
    linears = {"attention_2d": "linear_b", "output_projection": "linear_out"}
    if multimer:
        for role in "qkv":
            scalar, layer = f"{theirs}/{role}_scalar_projection", f"{ours}.linear_{role}"
            yield Entry(f"{scalar}//weights", f"{layer}.weight", Layout.GROUPED_OUTPUT, heads)
            point = f"{theirs}/{role}_point_projection/point_projection"
            layer = f"{layer}_points.linear"
            yield Entry(f"{point}//weights", f"{layer}.weight", Layout.GROUPED_OUTPUT, heads)
            yield Entry(f"{point}//bias", f"{layer}.bias", Layout.GROUPED_VECTOR, heads)
    else:
        for role in ("q", "kv"):
            linears[f"{role}_scalar"] = f"linear_{role}"
            linears[f"{role}_point_local"] = f"linear_{role}_points.linear"
    yield from _layers(theirs, ours, linears)


def _structure_module(multimer: bool) -> Iterator[Entry]:
    ours = "structure_module"
    norms = {"single_layer_norm": "layer_norm_s", "pair_layer_norm": "layer_norm_z"}
    yield from _layers("structure_module", ours, {"initial_projection": "linear_in"}, norms)
    theirs = "structure_module/fold_iteration"
    yield from _point_attention(f"{theirs}/invariant_point_attention", f"{ours}.ipa", multimer)
    linears = {
        "transition": "transition.layers.0.linear_1",
        "transition_1": "transition.layers.0.linear_2",
        "transition_2": "transition.layers.0.linear_3",
        "quat_rigid/rigid" if multimer else "affine_update": "bb_update.linear",
    }
    norms = {
        "attention_layer_norm": "layer_norm_ipa",
        "transition_layer_norm": "transition.layer_norm",
    }
    yield from _layers(theirs, ours, linears, norms)
    angles = {
        "input_projection": "linear_in",
        "input_projection_1": "linear_initial",
        "unnormalized_angles": "linear_out",
    }
    for block in range(MAX_RESNET_BLOCKS):
        suffix = f"_{block}" if block else ""
        angles |= {f"resblock{n}{suffix}": f"layers.{block}.linear_{n}" for n in (1, 2)}
    yield from _layers(f"{theirs}/rigid_sidechain", f"{ours}.angle_resnet", angles)


def _heads() -> Iterator[Entry]:
    linears = {"act_0": "linear_1", "act_1": "linear_2", "logits": "linear_3"}
    norms = {"input_layer_norm": "layer_norm"}
    yield from _layers("predicted_lddt_head", "aux_heads.plddt", linears, norms)
    for theirs, ours in (
        ("distogram_head/half_logits", "distogram"),
        ("masked_msa_head/logits", "masked_msa"),
        ("experimentally_resolved_head/logits", "experimentally_resolved"),
        ("predicted_aligned_error_head/logits", "tm"),
    ):
        yield from _linear(theirs, f"aux_heads.{ours}.linear")


def table(multimer: bool, fused: bool) -> list[Entry]:
    """Every array that a file of this variant can hold; a given file may lack whole parts."""
    parts: list[Iterable[Entry]] = [
        _embedders(multimer),
        _templates(multimer, fused),
        _msa_stack("evoformer/extra_msa_stack", "extra_msa_stack", fused, global_columns=True),
        _msa_stack("evoformer/evoformer_iteration", "evoformer", fused, global_columns=False),
        _linear("evoformer/single_activations", "evoformer.linear"),
        _structure_module(multimer),
        _heads(),
    ]
    return [dataclasses.replace(e, theirs=ROOT + e.theirs) for part in parts for e in part]
