"""Settings and flags that this run's data, devices or length leave without effect."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from openfold.data.sources import DataSources
from openfold.settings.baseline import preset_values_to_store
from openfold.settings.idle import TEMPLATE_DATA, Cause, say_what_cannot_act
from openfold.training.optimizers.schedule import Schedule
from openfold.training.planning.options import RunOptions, Setup

log = logging.getLogger(__name__)


def say_idle_settings(
    setup: Setup, settings: Mapping[str, Any] | None, data: DataSources | None = None
) -> None:
    """`data.predict` and `relax` are never idle: the weights carry them to prediction."""
    given = {**(settings or {}), **(setup.deepspeed.settings if setup.deepspeed else {})}
    causes = [*_step_causes(setup), *(_data_causes(data) if data else ())]
    say_what_cannot_act(setup.config, given, causes)


def _step_causes(setup: Setup) -> Iterator[Cause]:
    if not setup.config.globals.is_multimer:
        yield Cause("data.common.max_msa_rows_per_chain", "on the training of a monomer model")
    if setup.device_type == "cpu" and setup.config.globals.cuda_graphs:
        yield Cause("globals.cuda_graphs", "on a CPU")
    if setup.global_batch_size == 1:
        yield Cause("data.*.bucket_by_length", "with one sample in a step")


def _data_causes(data: DataSources) -> Iterator[Cause]:
    if data.distillation is None:
        yield Cause("data.*distillation*", "without a distillation set (--distillation_data_dir)")
    if data.validation is None:
        yield Cause("data.eval.*", "without a validation set (--val_data_dir)")
    if data.train.template_dir is None:
        yield Cause(TEMPLATE_DATA, "without a template folder", "data.predict.*")


def say_what_an_own_optimizer_replaces(config: ConfigDict) -> None:
    """The schedule's shape and the clipping still act on it."""
    names = "name learning_rate rate_factors beta? eps weight_decay decay_norms_and_biases muon.*"
    cause = Cause(" ".join(f"optimizer.{x}" for x in names.split()), "on a script's own optimizer")
    changed = preset_values_to_store(config)
    say_what_cannot_act(config, {key: config[key] for key in changed if cause.covers(key)}, [cause])


def say_idle_flags(setup: Setup, options: RunOptions, data: DataSources) -> None:
    config, last = setup.config, options.last_step(setup.global_batch_size)
    if data.distillation is not None and config.data.train.distillation_prob == 0:
        log.warning("The distillation set has no effect while data.train.distillation_prob is 0.")
    if data.distillation is not None and config.data.train.distillation_prob == 1:
        log.warning("The training set has no effect while data.train.distillation_prob is 1.")
    tables = {
        "--obsolete_pdbs_file_path": data.train.obsolete_path,
        "--template_release_dates_cache_path": data.train.release_dates_path,
    }
    if data.train.template_dir is None or not config.data.common.use_templates:
        for flag in filter(tables.get, tables):
            log.warning("%s has no effect without templates.", flag)
    if setup.world_size == 1 and options.rank_timeout != RunOptions.rank_timeout:
        log.warning("--rank_timeout has no effect with one rank.")
    if options.deterministic and config.globals.autotune:
        log.warning("--deterministic cannot make runs repeat while --benchmark times the tiles.")
    if config.optimizer.learning_rate == 0:
        log.warning("optimizer.learning_rate is 0, so no parameter will change.")
    schedule = Schedule.from_config(config.optimizer, last)
    end = max(schedule.total_steps or 0, schedule.warmup_steps)
    if schedule.has_end and schedule.final_share == 0 and end < last:
        log.warning(
            "The rate is 0 after step %d (optimizer.total_steps), but the run goes on to step %d.",
            *(end, last),
        )
