"""Several training runs on one page: a table, the settings that differ, and overlaid curves."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from openfold.errors import InputError
from openfold.reports import charts
from openfold.reports.charts import Chart, constant_value, line_chart, short_number
from openfold.reports.history import Series
from openfold.reports.labels import distinct_labels
from openfold.reports.metric_names import METRICS, SECTIONS, SPLITS, metrics_among, title_of
from openfold.reports.pages import write_page
from openfold.reports.run_differences import NOT_RECORDED, differing_settings
from openfold.reports.run_record import RunRecord, read_run, score_text
from openfold.reports.standing import SUMMARY_NAME, Scored
from openfold.reports.style import RUN_COLOURS
from openfold.reports.text import aligned, one_line

logger = logging.getLogger(__name__)

_RUN_FILES = ("metrics.jsonl", "config.json", SUMMARY_NAME)
_CHAINS = "run.validation.chains"
_TERMS = "Terms of the loss"
_DASHES = ("none", "6 3", "1.5 2.5", "8 2 2 2")
_MOST_SETTINGS_TOLD = 15


class _Entry(NamedTuple):
    label: str
    colour: str
    dashes: str
    run: RunRecord


def compare_runs(folders: Sequence[str | Path], page: str | Path = "comparison.html") -> str:
    """Write the page, and return its table and the differing settings as text."""
    page = Path(page)
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"{page}: the page must be a file that ends in .html")
    if page.name == "report.html" and _is_run(page.parent):
        raise InputError(f"{page} is a run's own report; give the page another name")
    entries = _entries(_run_folders([Path(folder) for folder in folders]))
    table = _table(entries)
    caveats = _caveats(entries)
    runs = [entry.run for entry in entries]
    settings = differing_settings([run.settings and run.settings | run.origin for run in runs])
    batches = list(map(_global_batch, runs))
    by_step, constants = _curves(entries, [1] * len(entries))
    axes = {"step": by_step}
    if len(set(batches) - {None}) > 1:
        axes["samples"] = _curves(entries, batches)[0]
    write_page(
        "comparison.html",
        page,
        title=f"{len(entries)} runs compared" if len(entries) > 1 else entries[0].label,
        viewer=None,
        facts=["Training runs", f"written {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"],
        cards={},
        entries=entries,
        table=table,
        leaders=[] if caveats else _leaders(entries),
        caveats=caveats,
        settings=settings,
        axes=axes,
        folded=_TERMS,
        constants=constants,
        frame=charts,
    )
    return "\n".join([aligned(table), *caveats, *_told_settings(settings)])


def _is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _RUN_FILES)


def _run_folders(paths: Sequence[Path]) -> list[Path]:
    """A pattern such as `runs/*` may bring other things along, and a link the same run twice."""
    found: dict[Path, Path] = {}
    others = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such folder")
        if _is_run(path):
            found.setdefault(path.resolve(), Path(os.path.abspath(path)))
        else:
            others.append(one_line(str(path)))
    cause = f"not the folder of a training run, which holds {' or '.join(_RUN_FILES[:2])}"
    if not found:
        raise InputError(f"{', '.join(others)}: {cause}")
    if others:
        logger.warning("Left out, as %s: %s", cause, ", ".join(others))
    return list(found.values())


def _entries(folders: Sequence[Path]) -> list[_Entry]:
    entries = []
    for place, (label, folder) in enumerate(zip(distinct_labels(folders), folders, strict=True)):
        lap, colour = divmod(place, len(RUN_COLOURS))
        dashes = _DASHES[lap % len(_DASHES)]
        entries.append(_Entry(label, RUN_COLOURS[colour], dashes, read_run(folder)))
    return entries


def _global_batch(run: RunRecord) -> int | None:
    size = run.settings.get("run.global_batch_size")
    return size if isinstance(size, int) and 0 < size < 2**40 else None


def _table(entries: Sequence[_Entry]) -> list[list[str]]:
    """The head and a row for each run, without the columns that no run fills."""

    def score(scored: Scored | None) -> str:
        return score_text(scored.value) if scored else NOT_RECORDED

    def row(entry: _Entry) -> dict[str, str]:
        run, standing = entry.run, entry.run.standing
        trained, speed = (run.history.get(f"train/{k}") for k in ("lddt_ca", "samples_per_second"))
        return {
            "Run": entry.label,
            "Start": score(standing.start),
            "Best": score(standing.best),
            "At step": f"{standing.best.step:,}" if standing.best else NOT_RECORDED,
            "Last": score(standing.last),
            "Validated by": one_line(title_of(standing.metric)) if standing.best else NOT_RECORDED,
            "Status": ", ".join(filter(None, [standing.status, run.outlook])),
            "Steps": run.steps,
            "Training lDDT-Cα": score_text(trained.values[-1]) if trained else NOT_RECORDED,
            "Batch": str(_global_batch(run) or NOT_RECORDED),
            "Samples/s": short_number(np.median(speed.values)) if speed else NOT_RECORDED,
        }

    rows = [row(entry) for entry in entries]
    columns = [name for name in rows[0] if any(row[name] != NOT_RECORDED for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]


def _caveats(entries: Sequence[_Entry]) -> list[str]:
    """Why the validation scores cannot be set against one another."""
    runs = [entry.run for entry in entries if entry.run.standing.best]
    found = {
        "by different metrics": {run.standing.metric for run in runs},
        "on different chains": {str(r.settings[_CHAINS]) for r in runs if _CHAINS in r.settings},
    }
    return [
        f"The runs were validated {how}, so their scores do not rank them."
        for how, values in found.items()
        if len(values) > 1
    ]


def _leaders(entries: Sequence[_Entry]) -> list[int]:
    """The runs with the best score, if several were validated."""
    standings = {place: entry.run.standing for place, entry in enumerate(entries)}
    scores = {
        place: standing.best.value * (1 if standing.higher_is_better else -1)
        for place, standing in standings.items()
        if standing.best and np.isfinite(standing.best.value)
    }
    if len(scores) < 2:
        return []
    return [place for place, score in scores.items() if score == max(scores.values())]


def _curves(
    entries: Sequence[_Entry], per_step: Sequence[int | None]
) -> tuple[dict[str, list[Chart]], list[str]]:
    """The charts of each section, and in words what is constant and the same in every run."""
    scaled = [(entry, size) for entry, size in zip(entries, per_step, strict=True) if size]
    end = max(entry.run.last_logged_step * size for entry, size in scaled)
    sections: dict[str, list[Chart]] = defaultdict(list)
    constants = []
    logged = {name for entry in entries for name in entry.run.history}
    for key, metric in metrics_among(logged).items():
        splits = [split for split in ("val", "train") if f"{split}/{key}" in logged]
        for split in splits:
            curves = [
                (
                    entry.label,
                    entry.colour,
                    Series(series.steps * size, series.values / metric.unit),
                )
                for entry, size in scaled
                if (series := entry.run.history.get(f"{split}/{key}")) is not None
            ]
            is_plain = (splits == ["train"] and metric.section in SECTIONS[2:]) or key == "chains"
            title = metric.title if is_plain else f"{metric.title}, {SPLITS[split]}"
            every = [series for *_, series in curves]
            value = constant_value(every)
            if value is not None and sum(len(series.steps) for series in every) > 1:
                constants.append(f"{title} {short_number(value)}")
            elif curves:
                chart = line_chart(title, curves, end, metric.may_use_log)
                if len(entries) > 1:  # ranges would hide one another
                    chart = replace(chart, lines=[replace(line, band="") for line in chart.lines])
                sections[metric.section if key in METRICS else _TERMS].append(chart)
    return {name: sections[name] for name in (*SECTIONS, _TERMS) if name in sections}, constants


def _told_settings(settings: dict[str, list[str]]) -> list[str]:
    lines = [f"  {one_line(key)}: {' | '.join(values)}" for key, values in settings.items()]
    if len(lines) > _MOST_SETTINGS_TOLD:
        lines[_MOST_SETTINGS_TOLD:] = [f"  and {len(lines) - _MOST_SETTINGS_TOLD} more on the page"]
    return ["", "Settings that differ, in the order of the runs:", *lines] if lines else []
