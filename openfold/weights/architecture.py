"""Telling from a state dict's names and shapes which network it belongs to."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from torch import Tensor

from openfold.config import PRESETS, Settings, model_config
from openfold.settings.keys import flatten, leaf_name
from openfold.settings.overrides import apply_overrides
from openfold.weights import names

logger = logging.getLogger(__name__)

TEMPLATES = "model.template.enabled"
TM_HEAD = "model.heads.tm.enabled"
FUSED = "model.evoformer_stack.fuse_projection_weights"
POINTWISE_HEADS = "model.template.template_pointwise_attention.no_heads"
# The structure module's layers share their weights, so no shape counts them.
STRUCTURE_LAYERS = "model.structure_module.no_blocks"
_POINTWISE_WIDTH = "model.template.template_pointwise_attention.c_hidden"
_POINTWISE_QUERY = "template_embedder.template_pointwise_att.mha.linear_q.weight"
# Settings under `model` that weights do not depend on.
_FREE = {
    *("msa_dropout", "pair_dropout", "dropout_rate", "epsilon"),
    *("recycle_early_stop_tolerance", "iptm_weight", "ptm_weight"),
}


class _Module:
    """The parameters under one name."""

    def __init__(self, state: Mapping[str, Tensor], name: str) -> None:
        self._state, self._prefix = state, f"{name}." if name else ""

    def __truediv__(self, child: str) -> "_Module":
        return _Module(self._state, self._prefix + child)

    def __bool__(self) -> bool:
        return any(name.startswith(self._prefix) for name in self._state)

    def count(self, children: str) -> int:
        number = 0
        while self / f"{children}.{number}":
            number += 1
        return number

    def outputs(self, layer: str) -> int:
        return self._state[f"{self._prefix}{layer}.weight"].shape[0]

    def inputs(self, layer: str) -> int:
        return self._state[f"{self._prefix}{layer}.weight"].shape[-1]

    def expansion(self, layer: str) -> int:
        return self.outputs(layer) // self.inputs(layer)


def _msa_stack(stack: _Module) -> Settings:
    block = stack / "blocks.0"
    msa_heads = block.outputs("msa_att_row.linear_z")
    pair_heads = block.outputs("pair_stack.tri_att_start.linear")
    return {
        "no_blocks": stack.count("blocks"),
        "c_m": block.inputs("msa_att_row.mha.linear_q"),
        "no_heads_msa": msa_heads,
        "no_heads_pair": pair_heads,
        "c_hidden_msa_att": block.outputs("msa_att_row.mha.linear_q") // msa_heads,
        "c_hidden_pair_att": block.outputs("pair_stack.tri_att_start.mha.linear_q") // pair_heads,
        "c_hidden_opm": block.outputs("outer_product_mean.linear_1"),
        "c_hidden_mul": block.inputs("pair_stack.tri_mul_out.linear_z"),
        "transition_n": block.expansion("msa_transition.linear_1"),
    }


def _template_stack(stack: _Module) -> Settings:
    block = stack / "blocks.0"
    heads = block.outputs("tri_att_start.linear")
    return {
        "no_blocks": stack.count("blocks"),
        "c_t": stack.outputs("layer_norm"),
        "no_heads": heads,
        "c_hidden_tri_att": block.outputs("tri_att_start.mha.linear_q") // heads,
        "c_hidden_tri_mul": block.inputs("tri_mul_out.linear_z"),
        "pair_transition_n": block.expansion("pair_transition.linear_1"),
    }


def _structure_module(module: _Module, multimer: bool) -> Settings:
    heads = module.outputs("ipa.linear_b")
    query_points = module.outputs("ipa.linear_q_points.linear") // (3 * heads)
    if multimer:
        value_points = module.outputs("ipa.linear_v_points.linear") // (3 * heads)
    else:
        value_points = module.outputs("ipa.linear_kv_points.linear") // (3 * heads) - query_points
    return {
        "c_s": module.outputs("linear_in"),
        "c_z": module.inputs("ipa.linear_b"),
        "no_heads_ipa": heads,
        "c_ipa": module.outputs("ipa.linear_q") // heads,
        "no_qk_points": query_points,
        "no_v_points": value_points,
        "no_transition_layers": module.count("transition.layers"),
        "c_resnet": module.outputs("angle_resnet.linear_in"),
        "no_resnet_blocks": module.count("angle_resnet.layers"),
    }


def _widths(root: _Module, multimer: bool) -> Settings:
    # Offsets -k..k. The multimer adds a bin for other chains, an entity flag and 6 chain offsets.
    offsets = root.inputs("input_embedder.linear_relpos") - (8 if multimer else 0)
    model: Settings = {
        "input_embedder.relpos_k": offsets // 2,
        "recycling_embedder.no_bins": root.inputs("recycling_embedder.linear"),
        "evoformer_stack": _msa_stack(root / "evoformer"),
        "structure_module": _structure_module(root / "structure_module", multimer),
        "heads.lddt.c_hidden": root.outputs("aux_heads.plddt.linear_1"),
        "heads.lddt.no_bins": root.outputs("aux_heads.plddt.linear_3"),
        "heads.distogram.no_bins": root.outputs("aux_heads.distogram.linear"),
    }
    if stack := root / "extra_msa_stack":
        model["extra_msa.extra_msa_stack"] = _msa_stack(stack)
    if head := root / "aux_heads.tm":
        model["heads.tm.no_bins"] = head.outputs("linear")
    if templates := root / "template_embedder":
        model["template.template_pair_stack"] = _template_stack(templates / "template_pair_stack")
        pairs = templates / "template_pair_embedder"
        # The monomer's 49 other channels: two residue types, two masks and a unit vector.
        bins = pairs.inputs("dgram_linear") if multimer else pairs.inputs("linear") - 49
        model["template.distogram.no_bins"] = bins
    return flatten(model, "model.")


def _parts(root: _Module) -> Settings:
    parts = {
        TEMPLATES: bool(root / "template_embedder"),
        TM_HEAD: bool(root / "aux_heads.tm"),
        "model.extra_msa.enabled": bool(root / "extra_msa_stack"),
        "model.evoformer_stack.no_column_attention": not root / "evoformer.blocks.0.msa_att_col",
    }
    if parts[TEMPLATES]:
        angles = root / "template_embedder.template_single_embedder"
        parts["model.template.embed_angles"] = bool(angles)
    return parts


def _preset_named_by(path: Path) -> str | None:
    """`params_model_2_ptm.npz` and `finetuning_ptm_1.pt` name the presets they were made for."""
    stem = path.stem.removeprefix("params_")
    return next((name for name in (stem, re.sub(r"_\d+$", "", stem)) if name in PRESETS), None)


def _has_widths(preset: str, widths: Settings) -> bool:
    config = model_config(preset)
    return all(config[key] == width for key, width in widths.items())


def _nearest_preset(path: Path, found: Settings, widths: Settings, multimer: bool) -> str:
    named = _preset_named_by(path)
    if named and model_config(named).globals.is_multimer == multimer:
        return named
    if _has_widths(tiny := "tiny_multimer" if multimer else "tiny", widths):
        return tiny
    if multimer:
        return "model_1_multimer_v3" if found[FUSED] else "model_1_multimer_v2"
    return ("model_1" if found[TEMPLATES] else "model_3") + ("_ptm" if found[TM_HEAD] else "")


def apply_architecture(config: ConfigDict, architecture: Mapping[str, Any]) -> ConfigDict:
    """Set these settings in place. A network with no pTM head cannot have its loss."""
    if not architecture.get(TM_HEAD, True):
        config.loss.tm.weight = 0.0
    return apply_overrides(config, architecture)


def infer_config(
    state: Mapping[str, Tensor], path: Path, hints: Mapping[str, Any]
) -> tuple[ConfigDict, Settings]:
    """A config for weights that carry none, and the settings in it that are known for certain.

    `hints` are settings that the file records although the shapes do not show them.
    """
    root, multimer = _Module(state, ""), names.is_multimer(state)
    widths = _widths(root, multimer)
    known = widths | _parts(root) | {FUSED: names.is_fused(state), **hints}
    config = model_config(_nearest_preset(path, known, widths, multimer))
    if _POINTWISE_QUERY in state:
        width = len(state[_POINTWISE_QUERY])
        known.setdefault(POINTWISE_HEADS, math.gcd(config[POINTWISE_HEADS], width))
        known[_POINTWISE_WIDTH] = width // known[POINTWISE_HEADS]
    if STRUCTURE_LAYERS not in known and not _has_widths(config.preset, widths):
        logger.warning(
            "%s has the widths of no preset and stores no config. Settings that shapes do not "
            "show, such as %s, are %s's unless you set them",
            *(path, STRUCTURE_LAYERS, config.preset),
        )
    return apply_architecture(config, known), known


def architecture_of(config: ConfigDict) -> Settings:
    """The settings that trained weights are tied to."""
    settings = flatten(config.model, "model.")
    return {key: value for key, value in settings.items() if leaf_name(key) not in _FREE}
