"""What config.json and checkpoints record of a run beside its config, and how two runs differ."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, get_args

from ml_collections import ConfigDict

from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.contents import PARTS, describe_contents
from openfold.data.sources import DataSources, Kind
from openfold.settings.baseline import listed
from openfold.training.planning.options import RunOptions, Setup
from openfold.training.storage.checkpoints import Checkpoint

log = logging.getLogger(__name__)


def describe_run(setup: Setup, options: RunOptions, sources: DataSources) -> dict[str, Any]:
    """As plain values."""
    described = dataclasses.asdict(options) | {
        "device_type": setup.device_type,
        "world_size": setup.world_size,
        "sample_shards": setup.sample_shards,
        "accumulate_grad_batches": setup.accumulation,
        "global_batch_size": setup.global_batch_size,
        "zero_stage": setup.zero_stage,
        "offload_optimizer": setup.offload_optimizer,
        "memory_budget": setup.memory_budget,
    }
    for source in sources.given():
        paths = {name: value for name, value in vars(source).items() if name != "kind"}
        described |= {f"{source.kind}.{name}": value for name, value in paths.items()}
    return {
        name: value if isinstance(value, int | float | None) else str(value)
        for name, value in described.items()
    }


def describe_data(sets: Mapping[Any, ChainSet], config: ConfigDict) -> dict[str, str]:
    return {
        f"{kind}.{part}": value
        for kind, chains in sets.items()
        for part, value in describe_contents(chains, config.data.common.use_templates).items()
    }


def list_changes(checkpoint: Checkpoint, config: ConfigDict, run: dict[str, Any]) -> None:
    log.info("Resuming from %s at step %d.", checkpoint.path, checkpoint.step)
    changes = checkpoint.changes(config, run)
    if changes.get("sample_shards") == (None, 1):  # older checkpoints had no choice
        del changes["sample_shards"]
    contents = {
        name: changes.pop(name)
        for name in [*changes]
        if name in {f"{kind}.{part}" for kind in get_args(Kind) for part in PARTS}
    }
    if changes:
        log.warning("These settings differ from the checkpoint's:%s", listed(changes))
    # Older checkpoints say nothing of their data, and a set that came or went is listed above.
    if contents := {name: pair for name, pair in contents.items() if None not in pair}:
        log.warning(
            "The data differ from the checkpoint's, so the run does not go on as it would have:%s",
            listed(contents),
        )
    if "global_batch_size" in changes:
        log.warning(
            "With another global batch the run sees other samples than it would have. To keep "
            "it, give --global_batch_size %s.",
            changes["global_batch_size"][0],
        )
