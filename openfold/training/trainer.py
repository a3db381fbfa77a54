"""`train`: from a plan to the files in the run's folder."""

import dataclasses
import logging
import pickle
import shlex
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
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
from openfold.execution.sharding.group import ALONE, shard
from openfold.files import write_json
from openfold.losses.total import Loss
from openfold.notices import show_notices_unless_handled, speak_as_rank, with_times
from openfold.reports.standing import Standing, read_standing
from openfold.settings.storage import RUN_SECTION, config_to_dict
from openfold.training.assembly import Additions, build_model, build_module
from openfold.training.callbacks import Validation
from openfold.training.checkpointing import Checkpointing
from openfold.training.learning import GradientWatch, check_learning
from openfold.training.loop import fit
from openfold.training.module import AlphaFoldModule, Steps
from openfold.training.optimizers.strategies import OptimizerFactory
from openfold.training.planning.length import say_if_too_short
from openfold.training.planning.plan import Plan
from openfold.training.planning.start import Start
from openfold.training.ranks import torchrun
from openfold.training.ranks.cluster import Placement
from openfold.training.ranks.group import joined
from openfold.training.ranks.hardware import claim_device
from openfold.training.ranks.launch import launch_ranks
from openfold.training.ranks.mesh import FromFirstShard, with_shards
from openfold.training.ranks.signals import STOP_SIGNALS, StopRequest, handling, requeue_under_slurm
from openfold.training.ranks.slurm import own_job
from openfold.training.ranks.strategy import tell_loggers_the_rank
from openfold.training.selection.best_model import BestModel
from openfold.training.selection.metric import check_scorable, choose_metric
from openfold.training.selection.scores import Scoreboard, conditions_of
from openfold.training.selection.verdict import with_full_path
from openfold.training.storage.description import describe_data, describe_run, list_changes
from openfold.training.storage.journal import FirstStepDtypes, Journal
from openfold.training.storage.nonfinite import SkippedSteps
from openfold.training.storage.origin import INIT_WEIGHTS, describe_origin, write_origin
from openfold.training.storage.profiler import StepProfiler
from openfold.training.storage.run_folder import RunFolder, read_rows
from openfold.training.storage.weight_files import WeightFiles
from openfold.training.storage.writing import needed
from openfold.training.validation import Validator
from openfold.training.watchdog import Watchdog
from openfold.weights.identity import identify

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: int  # 0, or 128 plus the signal that stopped the run
    folder: Path
    weights: Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl
    standing: Standing | None = None  # summary.json

    @property
    def best_weights(self) -> Path:
        """The file to take: the best that were validated, or else the last."""
        take = self.standing and self.standing.take
        return self.folder / take if take else self.weights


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
    rows, standing = read_rows(folder.metrics), read_standing(folder.root)
    return Outcome(status, folder.root, folder.weights, rows, standing)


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
    is_on_a_cluster = plan.placement.launcher != "local" or own_job() is not None
    with with_times() if is_on_a_cluster else nullcontext():
        return _run_rank(plan.thawed(), additions)


def _run_rank(plan: Plan, additions: Additions) -> int:
    setup, options, start, placement = plan.setup, plan.options, plan.start, plan.placement
    config, folder = setup.config, RunFolder(options.output_dir)
    speak_as_rank(placement.rank, setting_up=True)
    tell_loggers_the_rank(placement.rank)
    metric = choose_metric(options.best_metric, config, additions.extra_losses)
    say_if_too_short(setup, options)
    torchrun.say_if_deaf_to_the_time_limit()
    device = claim_device(setup.device_type, placement)

    with ExitStack() as stack:
        ranks = stack.enter_context(
            joined(placement, device, options.rank_timeout, even_alone=setup.zero_stage > 0)
        )
        ranks = with_shards(ranks, setup.sample_shards, options.rank_timeout)
        # In this order, and before the long scan: a look at a folder that is not held says nothing.
        ranks.on_first(lambda: stack.enter_context(folder.claimed()))
        ranks.on_first(lambda: folder.check_usable(start.checkpoint))
        sets = {source.kind: ChainSet(source, config) for source in plan.data.given()}
        for chains in sets.values():
            log.info("%s", chains.catalog.summary())
        if "validation" in sets:
            check_scorable(metric, sets["validation"])
        contents = ranks.on_first(lambda: describe_data(sets, config))
        run = describe_run(setup, options, plan.data) | additions.description() | contents
        if start.checkpoint:
            list_changes(start.checkpoint, config, run)
        origin = ranks.on_first(lambda: _origin_of(start, contents))

        stop_request = StopRequest(torchrun.caution_at_signal())
        stack.enter_context(handling(STOP_SIGNALS, stop_request))
        longest = max(int(sets[kind].lengths.max()) for kind in sets.keys() - {"validation"})
        model = build_model(setup, options.seed, start, device, longest, additions.model)
        is_scripted = bool(additions.extra_losses or additions.callbacks)
        check_learning(model, config, sets, is_scripted)
        module = build_module(model, setup, options, start, ranks, stop_request, additions)
        stack.callback(shard, model, ALONE)  # a script's network outlives the group
        record = run | {"policy": dataclasses.asdict(model.policy)}
        ranks.on_first(lambda: _write_records(folder, config, record, origin))
        files = WeightFiles(module, origin, plan.baseline)
        board = Scoreboard(metric, conditions_of(config, run))
        best = BestModel(folder, module, files, board, start.checkpoint)
        ranks.on_first(lambda: files.keep_start(folder, best.resumed_from))
        speak_as_rank(placement.rank, setting_up=False)

        share: dict[str, Any] = {
            "rank": ranks.data_rank,
            "world_size": ranks.data_size,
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
        shared = FromFirstShard(batches, ranks.shards)
        steps = Steps(shared, setup.accumulation, module.last_step - module.progress.step)
        saver = Checkpointing(
            folder, module, run, plan.baseline, additions.callbacks, best, validator
        )
        if start.checkpoint:
            saver.restore_callbacks(start.checkpoint.state)
        watchdogs = []
        if placement.launcher != "local" or ranks.world_size > 1:
            watchdog = Watchdog(ranks.rank, options.rank_timeout)
            watchdogs.append(stack.enter_context(closing(watchdog)))
        standing = _fit_and_save(module, steps, validator, saver, additions, watchdogs)
        if standing.status == "stopped":
            return _leave_for_now(module, folder, placement, standing)
    return _conclude(module, folder, standing)


def _origin_of(start: Start, contents: Mapping[str, str]) -> dict[str, Any]:
    weights = identify(start.weights) if start.weights and not start.checkpoint else None
    return describe_origin(start.checkpoint, weights, contents)


def _write_records(
    folder: RunFolder, config: ConfigDict, run: Mapping[str, Any], origin: Mapping[str, Any]
) -> None:
    if weights := origin.get(INIT_WEIGHTS):  # among the flags too, for whoever compares runs
        run = {**run, INIT_WEIGHTS: weights["file"]}
    with needed(path := folder.root / "config.json"):
        write_json(path, config_to_dict(config) | {RUN_SECTION: run})
    write_origin(folder.root, origin)


def _fit_and_save(
    module: AlphaFoldModule,
    steps: Steps,
    validator: Validator,
    saver: Checkpointing,
    additions: Additions,
    watchdogs: Sequence[Watchdog],
) -> Standing:
    folder, first_step = RunFolder(module.options.output_dir), module.progress.step
    journal = Journal(folder, module, validator, additions.loggers, saver.best)
    with closing(journal), _marked_on_failure(journal):
        callbacks = [*additions.callbacks, *watchdogs]
        if module.ranks.is_first:
            if module.options.profile:
                callbacks.append(StepProfiler(folder.root / "profile", module))
            callbacks.append(FirstStepDtypes())
        callbacks += [SkippedSteps(folder.root / "nonfinite"), GradientWatch(), journal]
        try:
            with journal.showing_progress():
                if validator.loader is not None:
                    validation = Validation(validator, journal, saver)
                    validation.before_training(module)
                    callbacks.append(validation)
                journal.write_summary()
                if not module.is_over:
                    _start(steps, module)
                if not module.is_over:
                    fit(module, steps, [*callbacks, saver])
        except Exception:
            saver.save_after_error()
            raise
        if module.failure and module.progress.step == first_step:
            raise module.failure  # nothing to save, and a new run may still use the folder
        saver.save_at_exit()
        journal.conclude(_status_of(module))
    module.ranks.wait_for_all()  # a launcher may end the job as soon as one rank has left
    return journal.standing()


@contextmanager
def _marked_on_failure(journal: Journal) -> Iterator[None]:
    try:
        yield
    except Exception:
        with suppress(Exception):  # the first error is the one to show
            journal.conclude("failed")
        raise


def _status_of(module: AlphaFoldModule) -> str:
    if module.gave_up or module.failure or module.skips_too_many:
        return "failed"
    if module.stop_signal:
        return "stopped"
    return "stopped early" if module.stopped_by_callback or module.stopped_early else "finished"


def _start(steps: Steps, module: AlphaFoldModule) -> None:
    """The first step has no verdict before it, in which a rank could say that it lacks data."""
    failure = None
    try:
        steps.start()
    except Exception as error:
        failure = error
    module.share_failure(failure)


def _leave_for_now(
    module: AlphaFoldModule, folder: RunFolder, placement: Placement, standing: Standing
) -> int:
    """Every rank has saved, and still catches the SIGTERM with which SLURM answers a requeue."""
    log.info(
        "Stopped by %s at step %d and saved. Continue with --resume_from_ckpt auto.",
        *(signal.Signals(module.stop_signal).name, module.progress.step),
    )
    if module.ranks.is_first:
        requeue_under_slurm(module.stop_signal, placement.launcher)
    log.info("%s", with_full_path(standing, folder.root))
    module.ranks.wait_for_all()  # srun --kill-on-bad-exit kills the first rank once another leaves
    return 128 + module.stop_signal


def _conclude(module: AlphaFoldModule, folder: RunFolder, standing: Standing) -> int:
    progress, verdict = module.progress, with_full_path(standing, folder.root)
    if standing.status == "failed" and standing.best:
        log.info("%s", verdict)
    if module.gave_up:
        raise InputError(
            f"Stopped at step {progress.step}, after {progress.skipped_in_a_row} non-finite steps "
            f"in a row (guard.max_consecutive_skips). The last good checkpoint is "
            f"{folder.last_checkpoint}. `openfold replay {shlex.quote(str(folder.root))}` looks "
            "for the cause."
        )
    if module.failure:
        saved = f"Stopped at step {progress.step} and saved; --resume_from_ckpt auto continues."
        if isinstance(module.failure, InputError):
            raise InputError(f"{saved} {module.failure}") from module.failure
        module.failure.add_note(saved)
        raise module.failure
    if module.skips_too_many:
        skipped, drawn = module.skipped_and_drawn
        raise InputError(
            f"Stopped at step {progress.step} and saved: {skipped} of the {drawn} chains drawn "
            f"could not be used, which is more than guard.max_skipped_share "
            f"({module.config.guard.max_skipped_share:g}). `openfold check-data` lists the causes. "
            "Mend them or raise the limit, and continue with --resume_from_ckpt auto."
        )
    if module.stopped_by_callback:
        log.info("Stopped early, as a callback asked.")
    elif module.stopped_early:
        stale = progress.validations_without_gain
        log.info(
            "Stopped early: val/%s has not improved in %d validations.", standing.metric, stale
        )
    log.info(
        "Finished at step %d (%d skipped steps, %d skipped chains). Weights and report are in %s.",
        *(progress.step, progress.step - progress.updates, progress.skipped_chains, folder.root),
    )
    log.info("%s", verdict)
    return 0
