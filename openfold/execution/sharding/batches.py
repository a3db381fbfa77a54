"""Where sharding begins and ends in the network: its features, and its small outputs."""

from typing import Any

import tree

from openfold.execution.sharding.group import ShardGroup
from openfold.execution.sharding.tensor import spread, whole
from openfold.features import RES, SCHEMA, Batch


def spread_features(batch: Batch, group: ShardGroup) -> Batch:
    """One pass's features by residue. So the pairs made from them come out by rows."""
    if group.size == 1:
        return batch
    return {
        name: spread(x, group, SCHEMA[name].axes.index(RES) + 1 - x.ndim)
        if RES in SCHEMA[name].axes and not name.endswith("mask")
        else x
        for name, x in batch.items()
    }


def gather_small(outputs: dict[str, Any], group: ShardGroup) -> dict[str, Any]:
    """Only what has channels for each pair or MSA cell stays sharded."""
    if group.size == 1:
        return outputs
    return {
        name: x if getattr(x, "ndim", 0) > 3 else tree.map_structure(whole, x)
        for name, x in outputs.items()
    }
