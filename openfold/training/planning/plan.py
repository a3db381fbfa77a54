"""The plan of a run: everything about it that is decided before it starts."""

import copy
import dataclasses
import importlib.util
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from openfold.config import Settings, recipe_settings
from openfold.data.sources import DataSource, DataSources
from openfold.errors import InputError, nearest
from openfold.files import PathLike
from openfold.notices import show_notices_unless_handled, speak_as_rank
from openfold.settings.keys import leaves
from openfold.settings.limits import check_size
from openfold.settings.presets import preset_for
from openfold.settings.repeats import unique_values
from openfold.training.planning.idle import say_idle_flags, say_idle_settings
from openfold.training.planning.options import RunOptions, Setup
from openfold.training.planning.setup import resolve_setup
from openfold.training.planning.start import Start, base_for, find_start, say_what_a_resume_ignores
from openfold.training.ranks.cluster import Placement, find_placement
from openfold.training.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_VALIDATION = "a validation set (--val_filter_path, or --val_data_dir and --val_alignment_dir)"
# Options that do nothing without another one.
_DEPENDENT = {
    "--wandb": "experiment_name wandb_id wandb_project wandb_entity",
    "--early_stopping": "min_delta patience",
    _VALIDATION: "val_check_interval num_sanity_val_steps checkpoint_best_val "
    "best_metric keep_best_checkpoints",
}
_LEAST = {
    **dict.fromkeys(["seed", "max_steps", "min_delta", "checkpoint_every_n_minutes"], 0),
    **dict.fromkeys(["train_epoch_len", "max_epochs", "val_check_interval", "patience"], 1),
    **dict.fromkeys(["checkpoint_every_n_steps", "log_every_n_steps", "rank_timeout"], 1),
    **dict.fromkeys(["devices", "num_nodes", "accumulate_grad_batches", "memory_budget"], 1),
    **dict.fromkeys(["global_batch_size", "keep_best_checkpoints", "keep_last_checkpoints"], 1),
    "num_sanity_val_steps": -1,
}
_FRACTIONAL = ("min_delta", "checkpoint_every_n_minutes", "rank_timeout", "memory_budget")
_CHOICES = {
    "accelerator": ("auto", "cpu", "gpu", "cuda"),
    "launcher": ("auto", "local", "slurm", "torchrun", "mpi"),
}


@dataclass(frozen=True)
class Plan:
    """Made by `plan_run`. Code below `train` takes only the part that it needs."""

    setup: Setup
    options: RunOptions
    data: DataSources
    start: Start
    placement: Placement
    baseline: Settings | None = None  # the preset as it was when the run began; None is today's

    @property
    def config(self) -> ConfigDict:
        return self.setup.config

    def thawed(self) -> "Plan":
        """With a config of its own that a callback may change, such as a loss's weight."""
        config = copy.deepcopy(ConfigDict(self.config))
        return dataclasses.replace(self, setup=dataclasses.replace(self.setup, config=config))


def plan_run(
    data: DataSources | DataSource,
    output_dir: PathLike,
    *,
    preset: str | None = None,
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    init_weights: PathLike | None = None,
    partial_weights: bool = False,
    trust_pickle: bool = False,
    resume_from_ckpt: PathLike | None = None,
    accelerator: str = "auto",
    devices: int | None = None,
    num_nodes: int | None = None,
    launcher: str | Placement = "auto",
    accumulate_grad_batches: int | None = None,
    global_batch_size: int | None = None,
    deepspeed_config_path: PathLike | None = None,
    memory_budget: int | None = None,
    origins: Mapping[str, str] | None = None,
    is_example: bool = False,
    sample_shards: int = 1,
    **options: Any,
) -> Plan:
    """Resolve a run as `openfold train` does. Most arguments are named after its flags.

    Args:
        settings: Dotted keys of config.py, as for `--set`. They go before the recipe's.
        init_weights: Weights to start from at step 0, unless there is a checkpoint to resume.
        origins: For messages, how each of the settings was given.
        is_example: Put the bundled example's settings under these.
        options: The fields of `RunOptions`, such as `max_steps` and `seed`.
    """
    show_notices_unless_handled()
    settings = unique_values(leaves(settings or {}))
    if recipe is not None:
        added = {k: v for k, v in recipe_settings(recipe).items() if k not in settings}
        settings = added | settings
        origins = dict.fromkeys(added, f"--recipe {recipe}") | dict(origins or {})
    data = data if isinstance(data, DataSources) else DataSources(data)
    options = {name: value for name, value in options.items() if value is not None}
    _check_options(options, has_validation=data.validation is not None)
    _check_values(
        options,
        accelerator=accelerator,
        launcher="auto" if isinstance(launcher, Placement) else launcher,
        devices=devices,
        num_nodes=num_nodes,
        accumulate_grad_batches=accumulate_grad_batches,
        global_batch_size=global_batch_size,
        memory_budget=memory_budget,
    )
    if partial_weights and not init_weights:
        log.warning("--partial_weights has no effect without weights to start from.")
    if init_weights and options.get("num_sanity_val_steps", 0) > 0:
        log.warning("--num_sanity_val_steps has no effect: starting weights are validated in full.")
    if trust_pickle and not init_weights:
        log.warning("--trust_pickle has no effect without weights to start from.")
    placement = (
        launcher
        if isinstance(launcher, Placement)
        else find_placement(launcher, devices, num_nodes)
    )
    speak_as_rank(placement.rank, setting_up=True)
    folder = RunFolder(Path(output_dir))
    start = find_start(folder, resume_from_ckpt, init_weights, partial_weights, trust_pickle)
    base = base_for(start, preset_for(preset, settings), is_example)
    setup = resolve_setup(
        base.config,
        settings,
        placement,
        accelerator=accelerator,
        accumulate_grad_batches=accumulate_grad_batches,
        global_batch_size=global_batch_size,
        deepspeed_config_path=deepspeed_config_path,
        memory_budget=memory_budget and int(memory_budget),
        origins=origins,
        sample_shards=sample_shards,
        default_precision=base.default_precision,
    )
    if setup.zero_stage:
        _require_package("deepspeed", "--deepspeed_config_path")
    if start.checkpoint:
        say_what_a_resume_ignores(setup.config, base.baseline)
        options.setdefault("seed", start.checkpoint.state["run"]["seed"])
    frozen = dataclasses.replace(setup, config=FrozenConfigDict(setup.config))
    run_options = RunOptions(folder.root, **options)
    say_idle_settings(setup, settings, data)
    say_idle_flags(setup, run_options, data)
    return Plan(frozen, run_options, data, start, placement, base.baseline)


def _check_options(options: Mapping[str, Any], has_validation: bool) -> None:
    known = [field.name for field in dataclasses.fields(RunOptions)]
    for name in options.keys() - set(known):
        raise InputError(
            f"plan_run has no argument {name!r}. Did you mean {nearest(name, known)!r}? Keys of "
            "config.py, such as the batch size and the rate, go into `settings`."
        )
    if options.get("early_stopping") and not has_validation:
        raise InputError(f"--early_stopping watches --best_metric, so it needs {_VALIDATION}.")
    for needed, names in _DEPENDENT.items():
        if not (has_validation if needed == _VALIDATION else options.get(needed.lstrip("-"))):
            for name in filter(options.get, names.split()):
                log.warning("--%s has no effect without %s.", name, needed)
    for package in filter(options.get, ("tensorboard", "wandb")):
        _require_package(package, f"--{package}")


def _check_values(options: Mapping[str, Any], **others: Any) -> None:
    for name, value in {**options, **others}.items():
        check_size(name, value, name)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise InputError(f"{name} is {value!r}; it must be one of {', '.join(_CHOICES[name])}.")
        kinds = (int, float) if name in _FRACTIONAL else (int,)
        if (
            name in _LEAST
            and value is not None
            and not (type(value) in kinds and _LEAST[name] <= value < math.inf)
        ):
            number = "number" if name in _FRACTIONAL else "whole number"
            raise InputError(f"{name} is {value!r}; it must be a {number}, {_LEAST[name]} or more.")


def _require_package(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{flag} needs a package that is not installed: pip install {package}")
