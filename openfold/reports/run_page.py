"""A training run's `report.html`, from the files in its folder."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from openfold.np.protein import Protein
from openfold.reports import charts
from openfold.reports.chain_table import chain_table, confidence_scatters, structure_choices
from openfold.reports.charts import Chart, constant_value, line_chart, short_number
from openfold.reports.history import Series
from openfold.reports.metric_names import SECTIONS, SPLITS, metrics_among, title_of
from openfold.reports.pages import write_page
from openfold.reports.run_record import UNKNOWN, RunRecord, read_run, score_text
from openfold.reports.standing import Standing
from openfold.reports.style import BLUE, ORANGE
from openfold.reports.validated import ValidatedChain
from openfold.reports.viewer import choice_view

_COLOURS = {"train": BLUE, "val": ORANGE}
_LATEST = {
    "train/lddt_ca": "Training lDDT-Cα",
    "train/loss": "Training loss",
    "train/samples_per_second": "Samples per second",
}
_MOST_CARDS = 6


class _Card(NamedTuple):
    label: str
    value: str
    note: str = ""


def write_run_report(
    run_dir: str | Path,
    predicted: Protein | None = None,
    true: Protein | None = None,
    name: str | None = None,
    history: dict[str, Series] | None = None,
    chains: Sequence[ValidatedChain] = (),
) -> Path:
    """Write `report.html` from the run's summary, metrics and config, and return its path.

    `chains` are those of the latest validation. Where none has a structure, `predicted` and `true`
    are shown: the sample called `name`, residue for residue. Whatever is missing or not finite is
    left out, so that the page of a failing run still gets written.
    """
    run_dir = Path(run_dir)
    run = read_run(run_dir, history)
    choices = structure_choices(chains)
    sample = ValidatedChain(name or "Latest sample", {}, predicted, true)
    scenes = list((choices or structure_choices([sample])).values())
    sections, constants = _curves(run)
    cards = _cards(run)
    page = run_dir / "report.html"
    write_page(
        "run.html",
        page,
        title=run_dir.resolve().name,
        viewer=choice_view(scenes),
        facts=["Training run", f"written {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"],
        verdict=_verdict(run.standing),
        take=run.standing.take,
        mood=_mood(run.standing),
        cards={card.label: card.value for card in cards},
        card_notes={card.label: card.note for card in cards},
        table=chain_table(chains, list(choices), run.standing.metric),
        scatters=confidence_scatters(chains, list(choices.values())),
        sections=sections,
        constants=constants,
        frame=charts,
        settings=[
            (k, json.dumps(v, ensure_ascii=False)) for k, v in (run.origin | run.settings).items()
        ],
    )
    return page


def _verdict(standing: Standing) -> tuple[str, str]:
    """What comes before and after "Take <file>", which gets a line of its own."""
    finding, _, remark = standing.verdict.partition(f"Take {standing.take}")
    return finding.strip(), remark


def _gain(standing: Standing) -> float | None:
    """By how much the best score beats the start's."""
    if standing.start is None or standing.best is None:
        return None
    return (standing.best.value - standing.start.value) * (1 if standing.higher_is_better else -1)


def _mood(standing: Standing) -> str:
    if standing.status == "failed":
        return "bad"
    if (gain := _gain(standing)) is None or standing.last is None or standing.last.step == 0:
        return "plain"
    if gain > 0:
        return "good" if round(gain, 3) else "plain"  # too small to show on the cards
    return "poor"


def _cards(run: RunRecord) -> list[_Card]:
    standing = run.standing
    if standing.status == UNKNOWN:
        cards = [_Card("Step", run.steps)]
    else:
        note = ", ".join(filter(None, [f"step {run.steps}", run.outlook]))
        cards = [_Card("Status", standing.status.capitalize(), note)]
    start, metric = standing.start, title_of(standing.metric)
    for label, score in (("Start", start), ("Best", standing.best), ("Last", standing.last)):
        if score is None:
            continue
        note = f"validation, step {score.step:,}"
        if standing.from_weights and score.step == 0:
            note = "the starting weights"
        elif start is not None and score.step != start.step:
            note = f"{score.value - start.value:+.3f} at step {score.step:,}"
        cards.append(_Card(f"{label} {metric}", score_text(score.value), note))
    cards += [
        _Card(label, short_number(run.history[name].values[-1]))
        for name, label in _LATEST.items()
        if name in run.history
    ]
    if len(cards) > _MOST_CARDS:
        cards = [card for card in cards if card.label != _LATEST["train/lddt_ca"]]
    return cards


def _curves(run: RunRecord) -> tuple[dict[str, list[Chart]], list[str]]:
    """The charts of each section, and in words the metrics that never changed."""
    sections: dict[str, list[Chart]] = {section: [] for section in SECTIONS}
    constants, best = [], run.standing.best
    for key, metric in metrics_among(run.history).items():
        curves = [
            (label, _COLOURS[split], Series(series.steps, series.values / metric.unit))
            for split, label in SPLITS.items()
            if (series := run.history.get(f"{split}/{key}")) is not None
        ]
        values = {label: constant_value([series]) for label, _, series in curves}
        if None not in values.values() and any(len(s.steps) > 1 for *_, s in curves):
            told = {label: short_number(value or 0) for label, value in values.items()}
            if len(set(told.values())) > 1:
                constants += [f"{metric.title} in {label} {text}" for label, text in told.items()]
            else:
                constants.append(f"{metric.title} {told.popitem()[1]}")
            continue
        marked = best.step if best and key == run.standing.metric else None
        sections[metric.section].append(
            line_chart(metric.title, curves, run.last_logged_step, metric.may_use_log, marked)
        )
    return {section: drawn for section, drawn in sections.items() if drawn}, constants
