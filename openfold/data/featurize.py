"""From chains to one compact sample (supplement 1.2), for the monomer and multimer models."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from jaxtyping import UInt8
from ml_collections import ConfigDict

from openfold.data.multimer import identity
from openfold.data.multimer.alignment import build_alignment
from openfold.data.records import ChainData, Msa
from openfold.data.transforms import crops
from openfold.data.transforms.msa import shuffle_after_query
from openfold.data.transforms.passes import Arrays, draw_pass, pack_passes
from openfold.data.transforms.templates import template_features
from openfold.np.residue_constants import atom_order
from openfold.settings.crop import crop_in_effect

logger = logging.getLogger(__name__)

Mode = Literal["train", "eval", "predict"]

_CA = atom_order["CA"]
_WHOLE_COMPLEX = ("all_atom_positions", "all_atom_mask", "asym_id", "entity_id", "residue_index")


@dataclass(frozen=True, eq=False)
class Sample:
    """Small integers and coordinates, with the axes of `collate.COMPACT_SCHEMA`."""

    name: str
    arrays: Arrays
    notices: tuple[str, ...] = ()


def featurize(
    chains: Sequence[ChainData],
    config: ConfigDict,
    mode: Mode,
    seed: int,
    passes: int | None = None,
    *,
    name: str | None = None,
    chain_gap: int = 200,
) -> Sample:
    """Draw a sample's crop, templates and MSA rows from `seed`. Chains keep their order.

    The first passes are the same however many follow. `chain_gap` separates the residue numbers
    of chains for a monomer model.
    Notices are logged in a prediction and left to the loader otherwise.
    """
    common, settings = config.data.common, config.data[mode]
    multimer = config.globals.is_multimer
    name = name or "-".join(chain.name for chain in chains)
    passes = _passes(config, mode, seed) if passes is None else passes
    crop_rng, template_rng, *pass_rngs = np.random.default_rng(seed % 2**64).spawn(2 + passes)

    whole = _residue_features(chains, multimer, chain_gap)
    clamped = mode == "train" and crop_rng.random() < config.data.supervised.clamp_prob
    crop = _choose_crop(whole, config, mode, clamped, crop_rng)
    arrays = {key: value[crop] for key, value in whole.items()}
    arrays["seq_length"] = np.array(len(crop), dtype=np.int32)
    if "all_atom_mask" in whole:
        arrays["resolution"] = np.array(chains[0].resolution, dtype=np.float32)
        arrays["use_clamped_fape"] = np.array(clamped)
        if multimer:
            arrays |= {f"gt_{key}": whole[key] for key in _WHOLE_COMPLEX}
    if common.use_templates:
        arrays |= template_features(chains, crop, settings, multimer, template_rng)

    alignment = build_alignment(_with_sampled_msas(chains, config, seed), config)
    if common.resample_msa_in_recycling:
        drawn = [draw_pass(alignment, config, mode, rng) for rng in pass_rngs]
    else:
        drawn = [draw_pass(alignment, config, mode, pass_rngs[0])] * passes
    arrays |= pack_passes(alignment, drawn, crop)

    if not alignment.lacks_pairs:
        return Sample(name, arrays)
    notice = (
        f"{name}: no MSA rows could be paired between its chains, so they stay unpaired. Pairing "
        "takes a multimer preset and shared species in uniprot_hits.sto, or a paired ColabFold a3m."
    )
    if mode == "predict":
        logger.warning(notice)
    return Sample(name, arrays, (notice,))


def _with_sampled_msas(
    chains: Sequence[ChainData], config: ConfigDict, seed: int
) -> list[ChainData]:
    """Each distillation sample sees other rows, and fewer than its teacher (supplement 1.3)."""
    most, rng = config.data.train.max_distillation_msa_clusters, np.random.default_rng(seed % 2**64)

    def sampled(msa: Msa) -> Msa:
        return msa.select(np.sort(shuffle_after_query(np.arange(len(msa)), rng)[:most]))

    return [replace(c, msa=sampled(c.msa)) if c.is_distillation else c for c in chains]


def _passes(config: ConfigDict, mode: Mode, seed: int) -> int:
    """The most that the config allows, or a draw. Training draws once for a whole step instead."""
    most = config.data.common.max_recycling_iters + 1
    if mode == "train" or not config.data[mode].uniform_recycling:
        return most
    return 1 + int(np.random.default_rng(seed % 2**64).integers(most))


def alignment_tokens(
    chains: Sequence[ChainData], config: ConfigDict
) -> UInt8[np.ndarray, "rows res"]:
    """The whole MSA that the passes sample from."""
    return build_alignment(chains, config).tokens


def _residue_features(chains: Sequence[ChainData], multimer: bool, chain_gap: int) -> Arrays:
    aatype = np.concatenate([chain.aatype for chain in chains])
    features = {
        "aatype": aatype,
        "seq_mask": np.ones(len(aatype), dtype=bool),
        "chain_index": identity.chain_index(chains),
    }
    if multimer:
        features |= identity.multimer_ids(chains)
    else:
        features["residue_index"] = identity.gapped_residue_index(chains, chain_gap)
    structures = [chain.structure for chain in chains if chain.structure is not None]
    if len(structures) == len(chains):
        features["all_atom_positions"] = np.concatenate([s.positions for s in structures])
        features["all_atom_mask"] = np.concatenate([s.mask for s in structures])
    return features


def _choose_crop(
    whole: Arrays, config: ConfigDict, mode: Mode, clamped: bool, rng: np.random.Generator
) -> crops.Crop:
    settings, length, size = config.data[mode], len(whole["aatype"]), crop_in_effect(config, mode)
    if size is None or length <= size:
        return np.arange(length)
    if not config.globals.is_multimer:
        return crops.chain_crop(length, size, clamped, rng)
    chain_index = whole["chain_index"]
    if "all_atom_mask" in whole and rng.random() < settings.get("spatial_crop_prob", 0.0):
        ca, resolved = whole["all_atom_positions"][:, _CA], whole["all_atom_mask"][:, _CA]
        threshold = settings.interface_threshold
        crop = crops.spatial_crop(ca, resolved, chain_index, size, threshold, rng)
        if crop is not None:
            return crop
    return crops.contiguous_crop(np.bincount(chain_index).tolist(), size, rng)
