"""The MSA as each pass of the network sees it (supplement 1.2.7 and 1.11.2), in compact form."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from openfold.data.multimer.alignment import Alignment
from openfold.data.transforms import msa
from openfold.data.transforms.clustering import assign

NO_ROW = -1
_ROW_NUMBERS = ("centre_rows", "extra_rows", "member_rows")

Arrays = dict[str, np.ndarray]


def draw_pass(
    alignment: Alignment, config: ConfigDict, mode: str, rng: np.random.Generator
) -> Arrays:
    """Delete blocks, pick and mask the cluster centres, and cluster the other rows.

    This works on every column: which centre is nearest depends on those outside the crop too.
    """
    data, settings = config.data, config.data[mode]
    multimer = config.globals.is_multimer
    rows = np.arange(len(alignment.tokens))
    if settings.block_delete_msa:
        rows = msa.surviving_rows(len(rows), data.block_delete_msa, rng)
    centres, others = np.split(msa.shuffle_after_query(rows, rng), [cluster_count(config, mode)])

    tokens = alignment.tokens[centres]
    sites = rng.random(tokens.shape, dtype=np.float32) < settings.masked_msa_replace_fraction
    from_profile = msa.draw_from_columns(alignment.tokens, np.nonzero(sites)[1], rng)
    masked = msa.corrupt(tokens, sites, from_profile, data.common.masked_msa, rng)
    members = assign(alignment.tokens[others], masked, share_ties=multimer)
    return {
        "centre_rows": centres,
        # DeepMind's multimer code counts a member once for each column and its centre only once.
        # The released weights expect those profiles.
        "centre_divisor": np.array(tokens.shape[1] if multimer else 1, dtype=np.int32),
        "masked_msa": masked,
        "bert_mask": sites & alignment.aligned(centres),
        "extra_rows": others[: settings.max_extra_msa],
        "member_rows": others[members.rows],
        "member_clusters": members.clusters,
        "member_ties": members.ties,
    }


def cluster_count(config: ConfigDict, mode: str) -> int:
    common, settings = config.data.common, config.data[mode]
    shares_rows = common.reduce_msa_clusters_by_max_templates and common.use_templates
    return settings.max_msa_clusters - (settings.max_templates if shares_rows else 0)


def pack_passes(
    alignment: Alignment, passes: Sequence[Arrays], crop: Int[np.ndarray, " crop"]
) -> Arrays:
    """Crop the rows that any pass uses into one table, and point each pass into it."""
    used = np.zeros(len(alignment.tokens), dtype=bool)
    for drawn in passes:
        for name in _ROW_NUMBERS:
            used[drawn[name]] = True
    place = np.cumsum(used, dtype=np.int32) - 1
    # A slice is copied row by row, an index array element by element.
    columns = slice(crop[0], crop[-1] + 1) if crop[-1] - crop[0] < len(crop) else crop
    packed = {
        "msa_tokens": alignment.tokens[:, columns][used],
        "msa_deletions": alignment.deletions[:, columns][used],
        "centre_divisor": np.stack([drawn["centre_divisor"] for drawn in passes]),
    }
    for name in _ROW_NUMBERS:
        packed[name] = _stack([place[drawn[name]] for drawn in passes], NO_ROW)
    for name in ("member_clusters", "member_ties"):
        packed[name] = _stack([drawn[name].astype(np.int32) for drawn in passes], 0)
    for name in ("masked_msa", "bert_mask"):
        packed[name] = _stack([drawn[name][:, columns] for drawn in passes], 0)
    return packed


def _stack(arrays: Sequence[np.ndarray], padding: int) -> np.ndarray:
    """Stack on a trailing axis, with at least one row, so that no axis of a batch is empty."""
    rows = max(1, *map(len, arrays))
    stacked = np.full((rows, *arrays[0].shape[1:], len(arrays)), padding, dtype=arrays[0].dtype)
    for position, array in enumerate(arrays):
        stacked[: len(array), ..., position] = array
    return stacked
