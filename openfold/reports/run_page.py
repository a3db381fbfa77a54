"""A training run's `report.html`, from the files in its folder."""

import json
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from openfold.errors import InputError
from openfold.files import read_json
from openfold.np.protein import Protein
from openfold.reports import charts
from openfold.reports.charts import Chart, line_chart, short_number
from openfold.reports.history import Series, read_history
from openfold.reports.pages import write_page
from openfold.reports.style import BLUE, ORANGE
from openfold.reports.viewer import superposed_view

logger = logging.getLogger(__name__)

_ACCURACY, _LOSSES, _OPTIMIZER, _SPEED = _SECTIONS = (
    "Accuracy",
    "Losses",
    "Optimizer",
    "Speed and data",
)
_SPLITS = {"train": ("training", BLUE), "val": ("validation", ORANGE)}


class _Metric(NamedTuple):
    section: str
    title: str
    unit: float = 1


# In the order shown. Any other `train/` or `val/` metric is a term of the loss.
_METRICS = {
    "lddt_ca": _Metric(_ACCURACY, "lDDT-Cα"),
    "drmsd_ca": _Metric(_ACCURACY, "dRMSD-Cα (Å)"),
    "alignment_rmsd": _Metric(_ACCURACY, "RMSD-Cα (Å)"),
    "gdt_ts": _Metric(_ACCURACY, "GDT-TS"),
    "gdt_ha": _Metric(_ACCURACY, "GDT-HA"),
    "loss": _Metric(_LOSSES, "Total loss"),
    "unscaled_loss": _Metric(_LOSSES, "Total loss before length scaling"),
    "grad_norm": _Metric(_OPTIMIZER, "Gradient norm"),
    "learning_rate": _Metric(_OPTIMIZER, "Learning rate"),
    "skipped_steps": _Metric(_OPTIMIZER, "Skipped steps"),
    "loss_scale": _Metric(_OPTIMIZER, "Loss scale"),
    "samples_per_second": _Metric(_SPEED, "Samples per second"),
    "data_wait_share": _Metric(_SPEED, "Time spent waiting for data (%)", 0.01),
    "peak_memory_bytes": _Metric(_SPEED, "Peak memory (GiB)", 2**30),
    "skipped_chains": _Metric(_SPEED, "Skipped chains"),
}
_CARDS = {
    "train/loss": "Training loss",
    "train/lddt_ca": "Training lDDT-Cα",
    "val/lddt_ca": "Validation lDDT-Cα",
    "val/chains": "Samples validated",
    "train/skipped_steps": "Skipped steps",
    "train/samples_per_second": "Samples per second",
}


def write_run_report(
    run_dir: str | Path,
    predicted: Protein | None = None,
    true: Protein | None = None,
    name: str | None = None,
) -> Path:
    """Write `report.html` from `metrics.jsonl` and `config.json`, and return its path.

    `predicted` and `true` are the sample called `name`, residue for residue. Whatever is missing
    or not finite is left out, so that the page of a failing run still gets written.
    """
    run_dir = Path(run_dir)
    history = read_history(run_dir / "metrics.jsonl")
    last_step = max((series.steps[-1] for series in history.values()), default=0)
    page = run_dir / "report.html"
    write_page(
        "run.html",
        page,
        title=run_dir.resolve().name,
        viewer=superposed_view(predicted, true),
        sample=name,
        facts=["Training run", f"written {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"],
        cards=_cards(history, last_step),
        sections=_sections(history, last_step),
        frame=charts,
        settings=_settings(run_dir / "config.json"),
    )
    return page


def _cards(history: dict[str, Series], last_step: float) -> dict[str, str]:
    cards = {"Step": f"{last_step:,.0f}"}
    for name, label in _CARDS.items():
        if name in history:
            cards[label] = short_number(history[name].values[-1])
    return cards


def _sections(history: dict[str, Series], last_step: float) -> dict[str, list[Chart]]:
    logged = [name.partition("/") for name in history]
    terms = sorted({key for split, _, key in logged if split in _SPLITS} - {*_METRICS, "chains"})
    sections: dict[str, list[Chart]] = {section: [] for section in _SECTIONS}
    for key, metric in (_METRICS | {term: _Metric(_LOSSES, term) for term in terms}).items():
        curves = [
            (label, colour, Series(series.steps, series.values / metric.unit))
            for split, (label, colour) in _SPLITS.items()
            if (series := history.get(f"{split}/{key}")) is not None
        ]
        if curves:
            may_use_log = metric.section == _LOSSES or key in ("grad_norm", "loss_scale")
            sections[metric.section].append(
                line_chart(metric.title, curves, last_step, may_use_log)
            )
    return {section: drawn for section, drawn in sections.items() if drawn}


def _settings(path: Path) -> list[tuple[str, str]]:
    if not path.is_file():
        return []
    try:
        return list(_flatten(read_json(path), ()))
    except InputError as error:
        logger.warning("The report leaves out the settings: %s", error)
        return []


def _flatten(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(inner, (*keys, key))
    else:
        yield ".".join(keys), json.dumps(value, ensure_ascii=False)
