"""When a run writes its checkpoints and last weights, and what it saves after an error."""

import io
import logging
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from openfold.errors import InputError
from openfold.settings.baseline import PRESET_VALUES, preset_values_to_store
from openfold.settings.legacy import say_once
from openfold.settings.storage import config_to_dict
from openfold.training.chain_scores import chain_to_store, stored_chain
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.selection.best_model import SCORES, BestModel
from openfold.training.storage.checkpoints import FORMAT_VERSION, saved_step, write_tensors
from openfold.training.storage.kept import KEPT_AS, KeptCheckpoints, give_second_name
from openfold.training.storage.origin import ORIGIN
from openfold.training.storage.run_folder import RunFolder
from openfold.training.storage.weight_files import WeightFiles
from openfold.training.storage.writing import dispensable
from openfold.training.validation import Validator

log = logging.getLogger(__name__)

_CHAINS = "validated_chains"


class Checkpointing(StepCallback):
    """Gathering the state takes every rank; the first one writes it."""

    def __init__(
        self,
        folder: RunFolder,
        module: AlphaFoldModule,
        run: Mapping[str, Any],
        baseline: Mapping[str, Any] | None = None,
        guests: Sequence[pl.Callback] = (),
        best: BestModel | None = None,
        validator: Validator | None = None,
    ) -> None:
        """`baseline` is the preset as it was when the run began. The `guests`' state is stored."""
        self._folder, self._module, self._run = folder, module, dict(run)
        self._baseline, self._guests = baseline, guests
        self._validator = validator
        self.best = best or BestModel(folder, module, WeightFiles(module, {}, baseline))
        self._files = self.best.files
        self._kept_last = KeptCheckpoints(folder.checkpoints, "last", self._files.run_id)
        self._owed = False
        self._first_step = module.progress.step
        self._restart_clock()

    def on_train_batch_end(self, *_: Any) -> None:
        """Not yet: the loop calls `after_step` once the step's validation is done too."""

    def on_save_checkpoint(
        self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]
    ) -> None:
        """What Lightning's own `ModelCheckpoint` writes can be resumed and loaded as ours can."""
        checkpoint.update(self._contents(), openfold_format=FORMAT_VERSION, optimizer_states=[])

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        options, step = module.options, module.progress.step
        if options.checkpoint_every_epoch and module.at_epoch_end:
            self.save_or_warn(f"{step // module.steps_per_epoch - 1}-{step}.ckpt")
        every = options.checkpoint_every_n_steps
        self._owed |= module.at_epoch_end or result.verdict.checkpoint_due
        self._owed |= every is not None and step % every == 0
        # Weights that give nothing but NaN must not replace the last good ones.
        if self._owed and not module.progress.skipped_in_a_row and not module.is_over:
            self.save_or_warn(self._folder.last_checkpoint.name)
            self._owed = False
            self._restart_clock()

    def save_or_warn(self, name: str) -> None:
        contents = self._contents()
        if self._module.ranks.is_first:
            with _going_on():
                self._write(contents, self._folder.checkpoints / name)

    def save_if_among_best(self) -> None:
        """After a validation, on every rank: `best.ckpt`, and the best k by their steps."""
        module, board, kept = self._module, self.best.board, self.best.kept
        step, count = module.progress.step, module.options.keep_best_checkpoints or 0

        def places() -> tuple[bool, bool]:
            rival = saved_step(self._folder.best_checkpoint)
            leads = (
                module.options.checkpoint_best_val and step in board.ranked_steps([rival, step])[:1]
            )
            is_kept = count > 0 and step in board.ranked_steps([*kept.steps(), step])[:count]
            return leads, is_kept and kept.may_write(step)

        leads, is_kept = module.ranks.on_first(places)
        contents = self._contents() if leads or is_kept else {}
        if not module.ranks.is_first:
            return
        with _going_on():
            if is_kept:
                write_tensors(contents | {KEPT_AS: kept.path(step).name}, kept.path(step))
            if is_kept and leads:
                give_second_name(kept.path(step), self._folder.best_checkpoint)
            elif leads:
                write_tensors(contents, self._folder.best_checkpoint)
        if count:
            kept.remove(board.ranked_steps(kept.steps())[count:])

    def save_at_exit(self) -> None:
        """The last checkpoint and the averaged weights. Failing now fails the run."""
        module, folder = self._module, self._folder
        if module.gave_up and any(module.ranks.collect(folder.last_checkpoint.exists())):
            return
        contents = self._last_contents(writes=module.ranks.is_first)
        module.ranks.on_first(lambda: self._write_last(contents))

    def save_after_error(self) -> None:
        """Save what is sound without the other ranks, which may be dead or inside a step."""
        module, folder, step = self._module, self._folder, self._module.progress.step
        if module.is_updating or module.gave_up or step == self._first_step:
            return
        try:
            with folder.one_rank_at_a_time():  # all have the same state; the first to come saves
                saved = saved_step(folder.last_checkpoint)
                if saved < step and module.strategy.is_sharded:
                    # Without a checkpoint, the usual name would keep a restart out of the folder.
                    self._files.write_average(
                        path := folder.weights if saved >= 0 else folder.rescued
                    )
                    log.warning(
                        "Only the averaged weights of step %d are saved, in %s: the optimizer's "
                        "state is spread over the ranks.",
                        *(step, path),
                    )
                    return
                if saved < step:
                    self._write_last(self._last_contents(writes=True))
                elif saved == step:
                    self._files.write_average(folder.weights)
            newest = max(saved, step)  # another rank may have finished one more
            log.warning("Saved at step %d. Continue with --resume_from_ckpt auto.", newest)
        except Exception as error:  # such as a GPU that is lost; the first error is the one to show
            log.warning("No checkpoint of step %d could be saved. %s", step, error)

    def _last_contents(self, *, writes: bool) -> dict[str, Any]:
        """Gathering can fail too: for lack of memory, or in a guest's `state_dict`."""
        try:
            return self._contents()
        except Exception:
            if writes and not self._module.gave_up:
                with dispensable(self._folder.weights):
                    self._files.write_average(self._folder.weights)
                    log.warning("The averaged weights are saved in %s.", self._folder.weights)
            raise

    def _write_last(self, contents: Mapping[str, Any]) -> None:
        """The weights are a quarter of the checkpoint's size, and may fit where it does not."""
        folder, step = self._folder, self._module.progress.step
        try:
            self._write(contents, folder.last_checkpoint)
        except InputError as error:
            if self._module.gave_up:
                raise
            try:
                self._files.write_average(folder.weights)
                outcome = f"The averaged weights of step {step} are saved in {folder.weights}."
            except InputError as second:
                outcome = str(second)
            raise InputError(f"{error} {outcome} Earlier checkpoints are intact.") from error
        try:
            if not self._module.gave_up:
                self._files.write_average(folder.weights)
        except InputError as error:
            raise InputError(
                f"{error} Step {step} is saved in {folder.last_checkpoint}. Make room, and "
                "--resume_from_ckpt auto writes the weights."
            ) from error

    def restore_callbacks(self, state: Mapping[str, Any]) -> None:
        for guest in self._guests:
            if stored := state.get("callbacks", {}).get(guest.state_key):
                guest.load_state_dict(stored)
        if self._validator and self._validator.loader is not None:
            self._validator.chains = [stored_chain(chain) for chain in state.get(_CHAINS, ())]

    def _write(self, contents: Mapping[str, Any], path: Path) -> None:
        """`last.ckpt` gets a second name by its step, if the last n are kept."""
        kept, step = self._kept_last, self._module.progress.step
        count = self._module.options.keep_last_checkpoints
        if count and path == self._folder.last_checkpoint and kept.may_write(step):
            write_tensors({**contents, KEPT_AS: kept.path(step).name}, path)
            give_second_name(path, kept.path(step))
            kept.remove(kept.steps()[:-count])
        else:
            write_tensors(contents, path)

    def _contents(self) -> dict[str, Any]:
        config = self._module.config
        states = ((guest.state_key, guest.state_dict()) for guest in self._guests)
        chains = self._validator.chains if self._validator else ()
        return self._module.training_state() | {
            ORIGIN: self._files.origin,
            SCORES: self.best.state_dict(),
            _CHAINS: [chain_to_store(chain) for chain in chains],
            "config": config_to_dict(config),
            PRESET_VALUES: preset_values_to_store(config, self._baseline),
            "run": self._run,
            "callbacks": {key: state for key, state in states if state and _can_store(key, state)},
        }

    def _restart_clock(self) -> None:
        if self._module.ranks.is_first:  # one clock for the job; its word travels with the verdict
            minutes = self._module.options.checkpoint_every_n_minutes
            self._module.checkpoint_deadline = time.monotonic() + 60 * minutes


@contextmanager
def _going_on() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        log.warning("%s Earlier checkpoints are intact, and training goes on.", error)


def _can_store(key: str, state: Mapping[str, Any]) -> bool:
    """One object that needs unpickling would make the whole checkpoint unreadable."""
    try:
        torch.save(state, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        say_once(f"The state of {key} is not saved: it holds more than tensors and plain values.")
        return False
    return True
