"""Upstream's keys that have another name here, or no meaning."""

import logging
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import cache

from ml_collections import ConfigDict

from openfold.errors import InputError

logger = logging.getLogger(__name__)

_SINGLE_EMBEDDER = "model.template.template_single_embedder"
RENAMED = {
    "data.train.clamp_prob": "data.supervised.clamp_prob",
    "model.evoformer_stack.blocks_per_ckpt": "globals.blocks_per_ckpt",
    "model.template.template_pair_stack.blocks_per_ckpt": "globals.blocks_per_ckpt",
    "model.input_embedder.max_relative_idx": "model.input_embedder.relpos_k",
    "model.template.template_pair_embedder.c_out": "globals.c_t",
    f"{_SINGLE_EMBEDDER}.c_out": "globals.c_m",
    "data.common.max_extra_msa": "data.train.max_extra_msa",
}

_TILED = "every sublayer runs in tiles, and --memory_budget sizes them"
_MEANINGLESS = {
    "*clear_cache_between_blocks": "no block leaves large cached allocations behind",
    "*tune_chunk_size": f"{_TILED}; --benchmark picks them by timing",
    "*.average_templates": _TILED,
    "*.offload_templates": _TILED,
    "*.inf": "masks use a value that suits the dtype",
    "model.*.eps": "set globals.eps",
    "loss.*.eps": "each loss guards its own divisions",
    "*extra_msa_stack.ckpt": "globals.blocks_per_ckpt covers every stack",
    "model._mask_trans": "padding never reaches a real residue",
    "data.*.fixed_size": "a batch is padded to its largest sample",
    "data.*.supervised": "labels are built whenever there is a structure",
    "data.common.feat.*": "openfold/features.py holds the schema",
    "data.*_features": "openfold/features.py holds the schema",
    "data.data_module.use_small_bfd": "every alignment in a chain's folder is read",
    "data.data_module.data_loaders.pin_memory": "batches are pinned whenever they go to a GPU",
    f"{_SINGLE_EMBEDDER}.c_in": "the width follows the template features",
    "model.template.template_pair_embedder.c_in": "the width follows the template features",
}
_EMBEDDING_MODE = ("*seqemb_mode*", "model.preembedding_embedder.*")


@cache
def say_once(message: str) -> None:
    logger.warning(message)


def is_upstreams(key: str) -> bool:
    patterns = (*_MEANINGLESS, *_EMBEDDING_MODE)
    return key in RENAMED or any(fnmatchcase(key, pattern) for pattern in patterns)


def accept_if_meaningless(key: str, value: object) -> bool:
    """Say, in one line, that a legacy key has no effect. False for any other key."""
    if any(fnmatchcase(key, pattern) for pattern in _EMBEDDING_MODE):
        if value:
            raise InputError(f"{key}: sequence embeddings are not implemented.")
        return True
    for pattern, reason in _MEANINGLESS.items():
        if fnmatchcase(key, pattern):
            say_once(f"Setting {key} has no effect: {reason}.")
            return True
    return False


def without_meaningless(
    section: ConfigDict, prefix: str, declared: Collection[str] = ()
) -> ConfigDict:
    """A copy of a section that can be passed on as arguments. The `declared` keys stay."""
    kept = {}
    for name, value in section.items():
        if isinstance(value, ConfigDict):
            kept[name] = without_meaningless(value, f"{prefix}.{name}", declared)
        elif (key := f"{prefix}.{name}") in declared or not accept_if_meaningless(key, value):
            kept[name] = value
    return ConfigDict(kept)
