"""From a config, a user's settings and a DeepSpeed file to what a training step is."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from openfold.allowed import AUTO
from openfold.config import settle_auto
from openfold.errors import InputError
from openfold.execution.sharding.settings import check_shardable
from openfold.files import PathLike
from openfold.settings.keys import leaves
from openfold.settings.overrides import apply_overrides
from openfold.settings.repeats import latest_values
from openfold.training.planning.deepspeed_config import (
    BATCH_SIZE,
    DeepSpeedConfig,
    read_deepspeed_config,
)
from openfold.training.planning.options import Setup
from openfold.training.ranks.cluster import Placement
from openfold.training.ranks.hardware import best_precision, device_type

log = logging.getLogger(__name__)

PRECISION = "globals.precision"
_WITH_CHECKPOINTING = ("globals.checkpointed_share", "globals.offload_activations")


class _Groups(NamedTuple):
    """The ranks, or groups of shards, that have samples of their own."""

    number: int
    shards: int

    def __str__(self) -> str:
        if self.shards == 1:
            return f"{self.number} rank(s) (--devices, --num_nodes)"
        return f"{self.number} group(s) of {self.shards} ranks (--sample_shards)"


def resolve_setup(
    config: ConfigDict,
    settings: Mapping[str, Any],
    placement: Placement,
    *,
    accelerator: str = "auto",
    accumulate_grad_batches: int | None = None,
    deepspeed_config_path: PathLike | None = None,
    memory_budget: int | None = None,
    origins: Mapping[str, str] | None = None,
    default_precision: str | None = None,
    global_batch_size: int | None = None,
    sample_shards: int = 1,
) -> Setup:
    """Put `settings` on `config`, and settle each "auto". `origins` says how each was given."""
    settings = latest_values(leaves(settings))
    deepspeed = (
        read_deepspeed_config(Path(deepspeed_config_path)) if deepspeed_config_path else None
    )
    apply_overrides(config, settings)
    origins = {k: f"the setting {k}={v}" for k, v in settings.items()} | dict(origins or {})
    if config[PRECISION] == AUTO:
        origins.pop(PRECISION, None)
    if deepspeed:
        _apply_deepspeed(config, deepspeed, origins)
    kind = device_type(accelerator)
    if config[PRECISION] == AUTO:
        best = default_precision or best_precision(kind)
        config.globals.precision = (
            "32" if deepspeed and best in deepspeed.disabled_precisions else best
        )
    is_chosen = config.globals.blocks_per_ckpt != AUTO or any(
        map(settings.__contains__, _WITH_CHECKPOINTING)
    )
    settle_auto(config, train=True)
    check_shardable(config, sample_shards)
    accumulation, (ranks, rest) = (
        accumulate_grad_batches,
        divmod(placement.world_size, sample_shards),
    )
    if rest:
        raise InputError(
            f"--sample_shards {sample_shards} does not divide the {placement.world_size} rank(s) "
            "of this job. Start a multiple of it (--devices, --num_nodes)."
        )
    groups = _Groups(ranks, sample_shards)
    if deepspeed:
        accumulation = _accumulation(deepspeed, accumulation, config[BATCH_SIZE], groups)
    if global_batch_size:
        accumulation = _for_global_batch(
            global_batch_size,
            config[BATCH_SIZE],
            groups,
            accumulate_grad_batches,
            deepspeed,
        )
    return Setup(
        config,
        kind,
        placement.devices,
        placement.num_nodes,
        accumulation or 1,
        deepspeed,
        memory_budget,
        keep_checkpointing=is_chosen,
        sample_shards=sample_shards,
    )


def _apply_deepspeed(config: ConfigDict, file: DeepSpeedConfig, origins: Mapping[str, str]) -> None:
    for key, value in file.settings.items():
        if key in origins and config[key] != value:
            raise InputError(
                f"{file.path}: {file.origins[key]} makes {key} {value}, which conflicts with "
                f"{origins[key]}. Remove one of the two."
            )
    if PRECISION in origins and config[PRECISION] in file.disabled_precisions:
        raise InputError(
            f"{file.path} disables {'fp16' if config[PRECISION] == '16' else 'bf16'}, which "
            f"conflicts with {origins[PRECISION]}. Remove one of the two."
        )
    chosen, wanted = config[PRECISION], file.settings.get(PRECISION)
    if chosen != AUTO and (wanted not in (None, chosen) or chosen in file.disabled_precisions):
        config.globals.precision = wanted or "32"
        log.warning(
            "%s makes the precision %s, in place of %s.", file.path, config[PRECISION], chosen
        )
    try:
        apply_overrides(config, file.settings)
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from error
    for note in file.notes:
        log.info("%s", note)


def _for_global_batch(
    wanted: int, batch: int, groups: _Groups, flag: int | None, file: DeepSpeedConfig | None
) -> int:
    """The accumulation that gives `wanted` samples a step."""
    accumulation, rest = divmod(wanted, batch * groups.number)
    if rest:
        raise InputError(
            f"--global_batch_size {wanted} is not a multiple of {groups} x --batch_size {batch}. "
            "Change the ranks or --batch_size."
        )
    conflict = None
    if flag not in (None, accumulation):
        conflict = f"--accumulate_grad_batches {flag}"
    elif file and file.global_batch_size not in (None, wanted):
        conflict = f"train_batch_size {file.global_batch_size} in {file.path}"
    elif file and file.accumulation not in (None, 1, accumulation):  # templates ship with a 1
        conflict = f"gradient_accumulation_steps {file.accumulation} in {file.path}"
    if conflict:
        raise InputError(
            f"--global_batch_size {wanted} needs an accumulation of {accumulation} here, which "
            f"conflicts with {conflict}. Remove one of the two."
        )
    return accumulation


def _accumulation(
    file: DeepSpeedConfig, flag: int | None, batch: int, groups: _Groups
) -> int | None:
    if flag and file.accumulation and flag != file.accumulation:
        raise InputError(
            f"{file.path}: gradient_accumulation_steps {file.accumulation} conflicts with "
            f"--accumulate_grad_batches {flag}. Remove one of the two."
        )
    if file.global_batch_size is None:
        return flag or file.accumulation
    derived, rest = divmod(file.global_batch_size, batch * groups.number)
    # A 1 in the file is what templates ship with; the batch size beside it is what was meant.
    stated = flag or (file.accumulation if file.accumulation != 1 else None)
    if rest or (stated and stated != derived):
        source = "--accumulate_grad_batches" if flag else "gradient_accumulation_steps"
        times = f"{source} {stated}" if stated else "a whole number of micro-batches"
        raise InputError(
            f"{file.path}: train_batch_size {file.global_batch_size} is not {groups} "
            f"x --batch_size {batch} x {times}. Change one of them."
        )
    replaced = " in place of its gradient_accumulation_steps" * (
        file.accumulation not in (None, derived)
    )
    log.info(
        "%s: train_batch_size %d gives an accumulation of %d%s.",
        *(file.path, file.global_batch_size, derived, replaced),
    )
    return derived
