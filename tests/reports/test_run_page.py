import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from openfold.np.protein import from_pdb_string
from openfold.reports import charts
from openfold.reports.history import Series, read_history
from openfold.reports.run_page import write_run_report
from openfold.reports.viewer import superposed_view
from tests.reports.example_predictions import haemoglobin, part, protein_of


def log(folder, records):
    (path := folder / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return path


def chart_of(values, **options):
    series = Series(np.arange(1.0, len(values) + 1), np.array(values, float))
    return charts.line_chart("title", [("training", "blue", series)], len(values), **options)


def coordinates(points):
    return np.array([pair.split(",") for pair in points.split()], float)


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    steps_and_losses = [(1, 9), (2, 8), (3, 7), (4, 6), (2, 5), (3, 4)]
    path = log(tmp_path, [{"step": step, "train/loss": loss} for step, loss in steps_and_losses])
    series = read_history(path)["train/loss"]
    assert (series.steps.tolist(), series.values.tolist()) == ([1, 2, 3], [9, 5, 4])


def test_lines_that_are_no_records_are_passed_over(tmp_path):
    lines = [b"", b"[1]", b"\xff\0", b'{"a": 1}', b'{"step": NaN, "a": 1}', b'{"step": 3, "a": 0.']
    lines.insert(2, b'{"step": 2, "a": 7, "b": "text", "c": null}')
    (path := tmp_path / "metrics.jsonl").write_bytes(b"\n".join(lines))
    history = read_history(path)
    assert list(history) == ["a", "c"]
    assert history["a"].values.tolist() == [7]


def test_points_lie_where_the_ticks_say():
    chart = chart_of([8, 2, 4, 6])
    x_at, y_at = ({label: at for at, label in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    expected = [[x_at[step], y_at[value]] for step, value in ("18", "22", "34", "46")]
    assert coordinates(chart.lines[0].points).tolist() == expected
    assert y_at["8"] < y_at["2"]


def test_a_loss_that_falls_by_decades_is_drawn_in_decades():
    chart = chart_of([100, 1, 0.01], may_use_log=True)
    assert [label for _, label in chart.y_ticks] == ["0.01", "0.1", "1", "10", "100"]
    assert coordinates(chart.lines[0].points)[1, 1] == chart.y_ticks[2][0]


def test_one_spike_in_a_long_run_stays_visible():
    values = np.ones(100_000)
    values[61_234] = 40
    (line,) = (chart := chart_of(values)).lines
    assert len(coordinates(line.points)) == charts.MOST_POINTS
    assert (coordinates(line.band)[:, 1].min(), "40") in chart.y_ticks


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "lost"),
    [
        ([0], 0),
        ([-3, -3], 0),
        ([np.nan] * 2, 2),
        ([1, np.inf, 2], 1),
        ([1e308, 1], 1),
        ([5e-324], 0),
    ],
)
def test_odd_values_stay_inside_the_chart(values, lost):
    chart = chart_of(values, may_use_log=True)
    assert chart.not_finite == len(chart.not_finite_at) == lost
    assert len(chart.lines[0].dots) == len(values) - lost
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in chart.lines[0].dots)


def test_the_page_of_an_empty_or_damaged_folder_is_still_written(tmp_path):
    (tmp_path / "config.json").write_text("{")
    page = write_run_report(tmp_path).read_text()
    assert "No metrics have been logged yet" in page
    assert "<script" not in page


@pytest.mark.slow
def test_the_page_stays_small_and_needs_no_heavy_library(tmp_path):
    log(tmp_path, ({"step": s, "train/loss": s % 7, "train/fape": None} for s in range(100_000)))
    script = (
        "import sys; from openfold.reports.run_page import write_run_report as write; "
        "write(sys.argv[1]); print({'matplotlib', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "set()\n"
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 30_000
    assert re.findall("<figcaption>([^<]*)", page) == ["Total loss", "fape"]


def test_the_prediction_is_laid_over_the_truth_without_mirroring():
    true = protein_of([part(haemoglobin()[0], slice(20))])
    moved = true.atom_positions @ Rotation.random(random_state=0).as_matrix() + 5000
    moved[3] = np.nan
    view = superposed_view(replace(true, atom_positions=moved), true)
    shown_true, shown_predicted = (from_pdb_string(model["pdb"]) for model in view["models"])
    assert view["rmsd"] < 1e-3
    np.testing.assert_allclose(
        shown_predicted.atom_positions, np.delete(shown_true.atom_positions, 3, 0), atol=2e-3
    )
    handedness = [
        np.linalg.det(p.atom_positions[0, [0, 2, 3]] - p.atom_positions[0, 1])
        for p in (true, shown_true)
    ]
    assert handedness[0] == pytest.approx(handedness[1], abs=0.02)


@pytest.mark.parametrize(("factor", "shown"), [(np.nan, 1), (1e30, 2), (0, 2)])
def test_a_diverged_prediction_does_not_stop_the_page(tmp_path, factor, shown):
    true = protein_of([part(haemoglobin()[0], slice(20))])
    predicted = replace(true, atom_positions=true.atom_positions * factor)
    page = write_run_report(tmp_path, predicted, true, "name").read_text()
    assert len(re.findall('data-model="[01]"', page)) == shown
