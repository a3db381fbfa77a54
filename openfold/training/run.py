"""One rank's run, from resolved settings to the files in the run's folder."""

import dataclasses
import logging
import signal
from contextlib import ExitStack, closing
from typing import Any

import pytorch_lightning as pl

from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.loaders import train_loader, validation_loader
from openfold.data.sources import DataSources
from openfold.errors import InputError
from openfold.files import write_json
from openfold.settings.storage import RUN_SECTION, config_to_dict
from openfold.training.assembly import Start, build_model, build_module
from openfold.training.callbacks import Checkpointing, Validation
from openfold.training.checkpoints import Checkpoint
from openfold.training.cluster import Placement
from openfold.training.hardware import claim_device
from openfold.training.journal import FirstStepDtypes, Journal
from openfold.training.loop import fit
from openfold.training.module import AlphaFoldModule, Steps
from openfold.training.nonfinite import SkippedSteps
from openfold.training.options import RunOptions, Setup
from openfold.training.profiler import StepProfiler
from openfold.training.ranks import joined
from openfold.training.run_folder import RunFolder
from openfold.training.signals import STOP_SIGNALS, StopRequest, handling, requeue_under_slurm
from openfold.training.validation import Validator

log = logging.getLogger(__name__)


def train(
    setup: Setup, options: RunOptions, sources: DataSources, start: Start, placement: Placement
) -> int:
    """Train until the run is over. Returns 0, or 128 plus the signal that stopped it."""
    config, folder = setup.config, RunFolder(options.output_dir)
    folder.check_usable(start.checkpoint)
    device = claim_device(setup.device_type, placement)
    run = _describe_run(setup, options, sources)
    if start.checkpoint:
        _list_changes(start.checkpoint, setup, run)
    sets = {source.kind: ChainSet(source, config) for source in sources.given()}
    for chains in sets.values():
        log.info("%s", chains.catalog.summary())

    with ExitStack() as stack:
        stop_request = StopRequest()
        stack.enter_context(handling(STOP_SIGNALS, stop_request))
        longest = max(int(sets[kind].lengths.max()) for kind in sets.keys() - {"validation"})
        model = build_model(setup, options.seed, start, device, longest)
        ranks = stack.enter_context(
            joined(placement, device, options.rank_timeout, even_alone=setup.zero_stage > 0)
        )
        module = build_module(model, setup, options, start, ranks, stop_request)
        if ranks.is_first:
            stack.enter_context(folder.claimed())
            policy = {"policy": dataclasses.asdict(model.policy)}
            write_json(
                folder.root / "config.json", config_to_dict(config) | {RUN_SECTION: run | policy}
            )
        else:  # from here on, what a rank has to warn of is its own
            logging.getLogger("openfold").setLevel(logging.WARNING)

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
        validator = Validator(module.average.model, setup, ranks, held_out)
        steps = Steps(batches, setup.accumulation, module.last_step - module.progress.step)
        _fit_and_save(module, steps, validator, folder, run)
    return _conclude(module, folder, placement)


def _fit_and_save(
    module: AlphaFoldModule,
    steps: Steps,
    validator: Validator,
    folder: RunFolder,
    run: dict[str, Any],
) -> None:
    saver = Checkpointing(folder, module, run)
    with closing(Journal(folder, module, validator)) as journal:
        callbacks: list[pl.Callback] = []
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


def _describe_run(setup: Setup, options: RunOptions, sources: DataSources) -> dict[str, Any]:
    """What config.json and checkpoints record beside the config, as plain values."""
    described = dataclasses.asdict(options) | {
        "device_type": setup.device_type,
        "world_size": setup.world_size,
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


def _list_changes(checkpoint: Checkpoint, setup: Setup, run: dict[str, Any]) -> None:
    log.info("Resuming from %s at step %d.", checkpoint.path, checkpoint.step)
    changes = checkpoint.changes(setup.config, run)
    if changes:
        lines = (f"\n  {name}: {old} -> {new}" for name, (old, new) in changes.items())
        log.warning("These settings differ from the checkpoint's:%s", "".join(lines))
    if "global_batch_size" in changes:
        log.warning(
            "With another global batch the run sees other samples than it would have. To keep "
            "it, change --accumulate_grad_batches or --batch_size along with the ranks."
        )


def _conclude(module: AlphaFoldModule, folder: RunFolder, placement: Placement) -> int:
    progress = module.progress
    if module.gave_up:
        raise InputError(
            f"Stopped at step {progress.step}, after {progress.skipped_in_a_row} non-finite steps "
            f"in a row (guard.max_consecutive_skips). The last good checkpoint is "
            f"{folder.last_checkpoint}. `openfold replay {folder.root}` looks for the cause."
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
    if module.stopped_early:
        stale = progress.validations_without_gain
        log.info("Stopped early: val/lddt_ca has not improved in %d validations.", stale)
    log.info(
        "Finished at step %d (%d skipped steps, %d skipped chains). Weights and report are in %s.",
        *(progress.step, progress.step - progress.updates, progress.skipped_chains, folder.root),
    )
    return 0
