"""`train`: from a plan to the files in the run's folder."""

import dataclasses
import logging
import pickle
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from ml_collections import ConfigDict
from pytorch_lightning.loggers import Logger
from torch import nn

from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.loaders import train_loader, validation_loader
from openfold.errors import InputError
from openfold.files import write_json
from openfold.losses.total import Loss
from openfold.notices import show_notices_unless_handled, speak_as_rank
from openfold.settings.storage import RUN_SECTION, config_to_dict
from openfold.training.assembly import Additions, build_model, build_module
from openfold.training.callbacks import Checkpointing, Validation
from openfold.training.loop import fit
from openfold.training.module import AlphaFoldModule, Steps
from openfold.training.optimizers.strategies import OptimizerFactory
from openfold.training.planning.plan import Plan
from openfold.training.ranks.cluster import Placement
from openfold.training.ranks.group import joined
from openfold.training.ranks.hardware import claim_device
from openfold.training.ranks.launch import launch_ranks
from openfold.training.ranks.signals import STOP_SIGNALS, StopRequest, handling, requeue_under_slurm
from openfold.training.ranks.strategy import tell_loggers_the_rank
from openfold.training.storage.description import describe_run, list_changes
from openfold.training.storage.journal import FirstStepDtypes, Journal
from openfold.training.storage.nonfinite import SkippedSteps
from openfold.training.storage.profiler import StepProfiler
from openfold.training.storage.run_folder import RunFolder, read_rows
from openfold.training.validation import Validator

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: int  # 0, or 128 plus the signal that stopped the run
    folder: Path
    weights: Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


def train(
    plan: Plan,
    *,
    model: nn.Module | Callable[[ConfigDict], nn.Module] | None = None,
    extra_losses: Mapping[str, Loss] | None = None,
    optimizer: OptimizerFactory | None = None,
    callbacks: Sequence[pl.Callback] = (),
    loggers: Sequence[Logger] = (),
) -> Outcome:
    """Train until the run is over. Where the plan has several local devices, it starts the ranks.

    Args:
        model: A network, or a class or function that builds one from the config.
        extra_losses: By the names under which they are logged.
        optimizer: Builds one for the network. Its rates are the peaks of the usual schedule.
    """
    show_notices_unless_handled()
    additions = Additions(model, dict(extra_losses or {}), optimizer, [*callbacks], [*loggers])
    folder, placement = RunFolder(plan.options.output_dir), plan.placement
    if placement.launcher == "local" and placement.devices > 1:
        status = launch_ranks(partial(_run_launched_rank, _pickled(plan, additions)), placement)
    else:
        status = run_rank(plan, additions)
    return Outcome(status, folder.root, folder.weights, read_rows(folder.metrics))


def _pickled(plan: Plan, additions: Additions) -> bytes:
    """As plain bytes: through multiprocessing, torch would let the ranks share one model."""
    try:
        return pickle.dumps((plan, additions))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"What was passed to train() cannot be sent to the other ranks ({error}). Define its "
            "functions and classes at the top level of a file, or start the script with torchrun."
        ) from error


def _run_launched_rank(pickled: bytes, placement: Placement) -> int:
    logging.disable(logging.WARNING)  # the launcher has said what there is to say of the plan
    plan, additions = pickle.loads(pickled)
    logging.disable(logging.NOTSET)
    show_notices_unless_handled()
    return run_rank(dataclasses.replace(plan, placement=placement), additions)


def run_rank(plan: Plan, additions: Additions) -> int:
    """One rank's share of a run. Returns 0, or 128 plus the signal that stopped it."""
    plan = plan.thawed()
    setup, options, start, placement = plan.setup, plan.options, plan.start, plan.placement
    config, folder = setup.config, RunFolder(options.output_dir)
    speak_as_rank(placement.rank, setting_up=True)
    tell_loggers_the_rank(placement.rank)
    folder.check_usable(start.checkpoint)
    device = claim_device(setup.device_type, placement)
    run = describe_run(setup, options, plan.data) | additions.description()
    if start.checkpoint:
        list_changes(start.checkpoint, config, run)
    sets = {source.kind: ChainSet(source, config) for source in plan.data.given()}
    for chains in sets.values():
        log.info("%s", chains.catalog.summary())

    with ExitStack() as stack:
        stop_request = StopRequest()
        stack.enter_context(handling(STOP_SIGNALS, stop_request))
        longest = max(int(sets[kind].lengths.max()) for kind in sets.keys() - {"validation"})
        model = build_model(setup, options.seed, start, device, longest, additions.model)
        ranks = stack.enter_context(
            joined(placement, device, options.rank_timeout, even_alone=setup.zero_stage > 0)
        )
        module = build_module(model, setup, options, start, ranks, stop_request, additions)
        if ranks.is_first:
            stack.enter_context(folder.claimed())
            policy = {"policy": dataclasses.asdict(model.policy)}
            write_json(
                folder.root / "config.json", config_to_dict(config) | {RUN_SECTION: run | policy}
            )
        speak_as_rank(placement.rank, setting_up=False)

        share: dict[str, Any] = {
            "rank": ranks.rank,
            "world_size": ranks.world_size,
            "local_world_size": placement.devices,
            "pin_memory": device.type == "cuda",
        }
        batches = train_loader(
            sets["train"],
            sets.get("distillation"),
            config,
            options.seed,
            start_step=module.progress.step,
            accumulation=setup.accumulation,
            **share,
        )
        stack.enter_context(closing(batches))
        held_out = None
        if "validation" in sets:
            held_out = validation_loader(sets["validation"], config, **share)
            stack.enter_context(closing(held_out))
        validator = Validator(module.average.model, setup, ranks, held_out, additions.extra_losses)
        steps = Steps(batches, setup.accumulation, module.last_step - module.progress.step)
        saver = Checkpointing(folder, module, run, plan.baseline, additions.callbacks)
        if start.checkpoint:
            saver.restore_callbacks(start.checkpoint.state)
        _fit_and_save(module, steps, validator, saver, additions)
    return _conclude(module, folder, placement)


def _fit_and_save(
    module: AlphaFoldModule,
    steps: Steps,
    validator: Validator,
    saver: Checkpointing,
    additions: Additions,
) -> None:
    folder = RunFolder(module.options.output_dir)
    with closing(Journal(folder, module, validator, additions.loggers)) as journal:
        callbacks = list(additions.callbacks)
        if module.ranks.is_first:
            if module.options.profile:
                callbacks.append(StepProfiler(folder.root / "profile", module))
            callbacks.append(FirstStepDtypes())
        callbacks += [SkippedSteps(folder.root / "nonfinite"), journal]
        if validator.loader is not None:
            validation = Validation(validator, journal, saver)
            validation.before_training(module)
            callbacks.append(validation)
        if not module.is_over:
            with journal.showing_progress():
                fit(module, steps, [*callbacks, saver])
        saver.save_at_exit()
        journal.refresh_report()
    module.ranks.wait_for_all()  # a launcher may end the job as soon as one rank has left


def _conclude(module: AlphaFoldModule, folder: RunFolder, placement: Placement) -> int:
    progress = module.progress
    if module.gave_up:
        raise InputError(
            f"Stopped at step {progress.step}, after {progress.skipped_in_a_row} non-finite steps "
            f"in a row (guard.max_consecutive_skips). The last good checkpoint is "
            f"{folder.last_checkpoint}. `openfold replay {folder.root}` looks for the cause."
        )
    if module.skips_too_many:
        skipped, drawn = module.skipped_and_drawn
        raise InputError(
            f"Stopped at step {progress.step} and saved: {skipped} of the {drawn} chains drawn "
            f"could not be used, which is more than guard.max_skipped_share "
            f"({module.config.guard.max_skipped_share:g}). `openfold check-data` lists the causes. "
            "Mend them or raise the limit, and continue with --resume_from_ckpt auto."
        )
    if module.stop_signal:
        name = signal.Signals(module.stop_signal).name
        log.info(
            "Stopped by %s at step %d and saved. Continue with --resume_from_ckpt auto.",
            *(name, progress.step),
        )
        if placement.rank == 0:
            requeue_under_slurm(module.stop_signal)
        return 128 + module.stop_signal
    if module.stopped_by_callback:
        log.info("Stopped early, as a callback asked.")
    elif module.stopped_early:
        stale = progress.validations_without_gain
        log.info("Stopped early: val/lddt_ca has not improved in %d validations.", stale)
    log.info(
        "Finished at step %d (%d skipped steps, %d skipped chains). Weights and report are in %s.",
        *(progress.step, progress.step - progress.updates, progress.skipped_chains, folder.root),
    )
    return 0
