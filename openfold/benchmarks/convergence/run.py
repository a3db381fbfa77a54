"""Steps and seconds until `tiny` has learned a chain, for each recipe, beside the preset alone."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from openfold.benchmarks.case import Convergence, Options
from openfold.benchmarks.compare import Row
from openfold.benchmarks.convergence.trial import Trial, run_trial
from openfold.config import RECIPES, Settings, recipe_settings
from openfold.data.sources import DataSource, default_cache_dir

log = logging.getLogger(__name__)

PRESET_ALONE = "tiny"


def run_convergence(options: Options) -> list[Row]:
    task = options.convergence
    recipes: dict[str, Settings] = {PRESET_ALONE: {}}
    recipes |= {name: recipe_settings(name) for name in task.recipes or RECIPES}
    source = DataSource("train", task.structures, task.alignments, cache_dir=default_cache_dir())
    shared: dict[str, Any] = {
        "globals.precision": options.precision,
        "globals.backend": options.backend,
        "globals.compile": options.compile,
        "globals.dropout": not options.no_dropout,
    }
    torch.set_num_threads(options.threads or 1)
    rows = []
    for chain in task.chains:
        trials: dict[str, list[Trial]] = {name: [] for name in recipes}
        for seed in range(task.seeds):  # in turns, so that a busy spell slows all recipes alike
            for name, settings in recipes.items():
                with _only_warnings():
                    trial = run_trial(
                        *(source, chain, settings | shared),
                        seed=seed,
                        target=task.target,
                        max_steps=task.max_steps,
                        accelerator=options.device or "cpu",
                    )
                log.info("%s, %s, seed %d: %s", chain, name, seed, _outcome(trial, task))
                trials[name].append(trial)
        rows += [row | {"chain": chain} for row in summarize(trials)]
    return rows


def summarize(trials: dict[str, list[Trial]]) -> list[Row]:
    """Medians, and their ratios to the first recipe's. A miss counts as slower than any hit."""
    rows: list[Row] = []
    for name, found in trials.items():
        row: Row = {
            "name": name,
            "reached": f"{sum(trial.steps is not None for trial in found)} of {len(found)}",
            "steps": _median([trial.steps for trial in found]),
            "seconds": _median([trial.steps and trial.seconds for trial in found]),
            "trials": [vars(trial) for trial in found],
        }
        if rows and rows[0]["steps"] and row["steps"]:
            row |= {f"{key}_ratio": row[key] / rows[0][key] for key in ("steps", "seconds")}
        rows.append(row)
    return rows


def _median(values: Sequence[float | None]) -> float | None:
    middle = statistics.median(math.inf if value is None else value for value in values)
    return middle if middle < math.inf else None


def _outcome(trial: Trial, task: Convergence) -> str:
    if trial.steps is None:
        best = f"at best {max(trial.curve):.2f}" if trial.curve else "never checked"
        return f"not at {task.target:g} after {task.max_steps} steps ({best})"
    return f"{trial.steps} steps, {trial.seconds:.1f} s"


@contextmanager
def _only_warnings() -> Iterator[None]:
    """Each trial would tell of its start, its steps and a folder that is then deleted."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)
