"""Whether a run has worked, by how much, and which file to take."""

import math
from pathlib import Path

from openfold.reports.standing import Scored, Standing
from openfold.training.module import AlphaFoldModule
from openfold.training.selection.best_model import BestModel
from openfold.training.selection.scores import Result, Scoreboard
from openfold.training.storage.run_folder import RunFolder

_UNFOLDED_LDDT = 0.3


def standing_of(
    module: AlphaFoldModule,
    best: BestModel,
    status: str,
    seconds_left: float | None,
    validates: bool,
) -> Standing:
    board, folder = best.board, RunFolder(module.options.output_dir)

    def scored(result: Result | None) -> Scored | None:
        value = board.value(result)
        return Scored(result.step, value) if result and value is not None else None

    take: Path | None = folder.best_weights
    if best.in_file:
        finding = _finding(board, best.in_file)
        what = f"step {best.in_file.step}" if best.in_file.step else "the starting weights"
    else:
        finding = _why_none(board, validates, status)
        take = folder.weights if status != "running" and folder.weights.is_file() else None
        what = "the last averaged weights"
    history = _history(board)
    return Standing(
        status,
        module.progress.step,
        module.last_step,
        seconds_left,
        board.metric.name,
        board.metric.higher_is_better,
        start=scored(board.results.get(0)),
        best=scored(best.in_file),
        last=scored(history[-1] if history else None),
        from_weights=best.files.from_weights,
        take=take.name if take else None,
        verdict=f"{finding} Take {take.name} ({what})." if take else finding,
    )


def with_full_path(standing: Standing, folder: Path) -> str:
    """The verdict, for a log that is read outside the run's folder."""
    if standing.take is None:
        return standing.verdict
    return standing.verdict.replace(f"Take {standing.take}", f"Take {folder / standing.take}")


def _history(board: Scoreboard) -> list[Result]:
    return sorted(board.ranked(board.results.values()), key=lambda result: result.step)


def _why_none(board: Scoreboard, validates: bool, status: str) -> str:
    if not validates:
        return "Without a validation set, nothing shows whether training helped."
    if _history(board):
        return f"The weights with the best {board.metric} could not be written."
    if board.results or status in ("finished", "stopped early"):
        return f"No validation gave {board.metric}, so nothing shows whether training helped."
    return "No validation has finished yet."


def _finding(board: Scoreboard, best: Result) -> str:
    history, name = _history(board), str(board.metric)
    trained = board.ranked(result for result in (best, *history) if result.step)
    start = next((result for result in (best, *history) if not result.step), None)
    lost = trained[0] if trained and board.ranked([best, trained[0]])[0] != best else None
    if start is None:
        words = f"The best {name} is {best.metrics[name]:.3f}, at step {best.step}"
        words += f", {_over(best)}; step 0 was not validated."
    elif not trained:
        words = f"Only the starting weights have been validated: {name} is "
        words += f"{start.metrics[name]:.3f}, {_over(start)}."
    else:
        rival = best if best.step else trained[0]
        is_better = board.ranked([start, rival])[0] is rival
        words = "Training improved on" if is_better else "Training did not improve on"
        words += f" the starting weights: {_change(name, start, rival, is_better)}"
    if lost:
        words += f" Step {lost.step} scored {lost.metrics[name]:.3f}, but was not kept."
    if name == "val/dockq" and (lddt := best.metrics["val/lddt_ca"]) < _UNFOLDED_LDDT:
        words += f" At an lDDT-Cα of {lddt:.2f} DockQ says little: collapsed chains score too."
    return words


def _change(name: str, start: Result, rival: Result, is_better: bool) -> str:
    before, after = start.metrics[name], rival.metrics[name]
    digits = min(8, max(3, math.ceil(-math.log10(abs(after - before) or 1))))
    words = (
        f"{name} went from {before:.{digits}f} to {'' if is_better else 'at best '}"
        f"{after:.{digits}f} ({after - before:+.{digits}f}, at step {rival.step})"
    )
    if start.chains == rival.chains:
        return f"{words}, {_over(start)}."
    return f"{words}, but on {start.chains} and {rival.chains} structures, so not like for like."


def _over(result: Result) -> str:
    return f"on {result.chains} validation structure{'s' * (result.chains != 1)}"
