"""`best.safetensors`: the best of all the weights that a run has validated.

The file holds its own score, so it is right whenever the job is killed: before a checkpoint knows
of it, or after.
"""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from openfold.training.module import AlphaFoldModule
from openfold.training.selection.candidates import Candidate, Validate, with_results
from openfold.training.selection.metric import Metric
from openfold.training.selection.scores import Result, Scoreboard
from openfold.training.storage.checkpoints import Checkpoint, saved_step
from openfold.training.storage.kept import KeptCheckpoints
from openfold.training.storage.run_folder import RunFolder
from openfold.training.storage.weight_files import WeightFiles, Weights, set_aside
from openfold.training.storage.writing import dispensable

log = logging.getLogger(__name__)

SCORES = "scores"


class BestModel:
    """The scores of a run and its best weights. Only the first rank knows of the file."""

    def __init__(
        self,
        folder: RunFolder,
        module: AlphaFoldModule,
        files: WeightFiles,
        board: Scoreboard | None = None,
        resumed: Checkpoint | None = None,
    ) -> None:
        self.files, self.board = files, board or Scoreboard(Metric(), {})
        self.kept = KeptCheckpoints(folder.checkpoints, "best", files.run_id)
        self.in_file: Result | None = None
        self.resumed_from = RunFolder(resumed.path.absolute().parent.parent) if resumed else None
        self._folder, self._module = folder, module
        self._stored: dict[str, Any] | None = resumed.state.get(SCORES) if resumed else None
        self._has_chosen = False
        self._unwritten: tuple[Result, Weights] | None = None

    def state_dict(self) -> dict[str, Any] | None:
        """A job without a validation set passes on what it found."""
        return self.board.state_dict() if self._has_chosen else self._stored

    def offer(self, result: Result) -> None:
        """`result` is that of the average as it is now."""
        if not self._module.ranks.is_first:
            return
        leader = self._unwritten[0] if self._unwritten else self.in_file
        if (ranked := self.board.ranked([leader, result])) and ranked[0] is not leader:
            self._unwritten = result, self.files.average()
        self.write_what_is_owed()

    def write_what_is_owed(self) -> None:
        """Weights that the disk had no room for are tried again."""
        if self._unwritten is None:
            return
        (result, weights), path = self._unwritten, self._folder.best_weights
        with dispensable(path):
            if self.in_file is None:
                set_aside(path)
            self.files.write(weights, path, result.step, score=self.board.rule() | asdict(result))
            self.in_file, self._unwritten = result, None

    def choose_among_earlier(self, validate: Validate) -> bool:
        """Before a job's first step, on every rank. False if a validation was cut short.

        Weights whose scores do not hold any more are validated again.
        """
        ranks, now = self._module.ranks, self._module.progress.step
        board = self.board.continuing(self._stored)
        candidates = ranks.on_first(lambda: self._candidates(board)) if self.resumed_from else []
        if any(candidate.result is None for candidate in candidates):
            log.info("%s, so the weights at hand are validated again.", self._why_unscored())
        results = with_results(candidates, self.files, ranks, validate)
        if results is None:
            return False
        for result in results.values():
            if result.step <= now and board.value(board.results.get(result.step)) is None:
                board.results[result.step] = result
        self.board, self._has_chosen = board, True
        ranked = board.ranked(results.values())
        self._carry_patience_over(board.value(ranked[0]) if ranked else None)
        if ranked and ranks.is_first:
            winner = next(c for c in candidates if results.get(c.path) == ranked[0])
            self._put_in_file(winner._replace(result=ranked[0]), results)
        return True

    def _candidates(self, board: Scoreboard) -> list[Candidate]:
        folder, progress = self._folder, self._module.progress
        steps: dict[Path | None, int] = {self.kept.path(step): step for step in self.kept.steps()}
        steps[folder.best_checkpoint] = saved_step(folder.best_checkpoint)
        if self.files.own_notes(folder.start_weights):
            steps[folder.start_weights] = 0
        has_lost_all_scores = self._stored and self._stored["results"] and not board.results
        if progress.validated_step == progress.step or has_lost_all_scores:
            steps[None] = progress.step
        found = self._earlier_best(board)
        if progress.step > 0:  # or the starting weights are about to be validated anyway
            past = {path: step for path, step in steps.items() if 0 <= step <= progress.step}
            found += [Candidate(path, step, board.results.get(step)) for path, step in past.items()]
        return [c._replace(result=None) if board.value(c.result) is None else c for c in found]

    def _earlier_best(self, board: Scoreboard) -> list[Candidate]:
        """A branch into a new folder does not inherit what came after the point where it left."""
        for folder in filter(None, (self._folder, self.resumed_from)):
            score = self.files.own_notes(folder.best_weights).get("score")
            if score and (folder == self._folder or score["step"] <= self._module.progress.step):
                result = board.carried_over(score, score["conditions"])
                return [Candidate(folder.best_weights, score["step"], result)]
        return []

    def _why_unscored(self) -> str:
        if changed := self._stored and self.board.differences(self._stored["conditions"]):
            return f"Earlier scores do not hold, since {changed[0].rstrip('.')} has changed"
        return f"The checkpoint lacks scores of {self.board.metric}"

    def _carry_patience_over(self, best: float | None) -> None:
        """It starts again if the metric or what it is measured on has changed."""
        board, stored, progress = self.board, self._stored, self._module.progress
        if stored is None and board.metric == Metric():  # also as earlier releases stored it
            board.to_beat = progress.lddt_to_beat
        elif stored and board.follows(stored):
            board.to_beat = stored["to_beat"]
        else:
            board.to_beat, progress.validations_without_gain = best, 0

    def _put_in_file(self, winner: Candidate, results: Mapping[Path | None, Result]) -> None:
        """The file is written again if it holds other weights, or a score by another rule."""
        path = self._folder.best_weights
        score = self.files.own_notes(path).get("score")
        is_same_rule = bool(score and self.board.follows(score))
        # What was the best by another rule is set aside, and not replaced.
        self.in_file = results.get(path) if is_same_rule or winner.path == path else None
        if is_same_rule and winner.path == path:
            return
        if winner.result and (weights := winner.read(self.files)) is not None:
            self._unwritten = winner.result, weights
            self.write_what_is_owed()
