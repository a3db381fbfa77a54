import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from openfold.errors import InputError
from openfold.np.protein import from_pdb_string
from openfold.reports import chain_table, charts
from openfold.reports.history import Series, read_history
from openfold.reports.run_page import write_run_report
from openfold.reports.standing import read_standing
from openfold.reports.viewer import superposed_view
from tests.reports.example_predictions import haemoglobin, part, protein_of
from tests.reports.example_runs import run_folder, validated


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


def cards(run):
    found = re.findall(r"<dt>(.*?)</dt>(.*?)</div>", write_run_report(run).read_text(), re.S)
    return {label: " / ".join(re.findall("<dd.*?>(.*?)</dd>", rest)) for label, rest in found}


def test_a_running_run_shows_its_time_left_and_scores(tmp_path):
    changes = {"status": "running", "last_step": 1000, "seconds_left": 9000}
    shown = cards(run_folder(tmp_path, [0.5, 0.7, 0.4], **changes))
    assert shown["Status"] == "Running / step 20 of 1,000, about 2.5 hours left"
    assert shown["Start lDDT-Cα"] == "0.500 / the starting weights"
    assert shown["Best lDDT-Cα"] == "0.700 / +0.200 at step 10"
    assert shown["Last lDDT-Cα"] == "0.400 / -0.100 at step 20"

    summary = json.loads((path := tmp_path / "summary.json").read_text())
    path.write_text(json.dumps(summary | {"written": "2020-01-01T00:00:00+00:00"}))
    assert re.search("silent for .* days$", cards(tmp_path)["Status"])


@pytest.mark.parametrize(
    ("scores", "changes", "mood"),
    [
        ([0.5, 0.6], {}, "good"),
        ([0.5, 0.4], {}, "poor"),
        ([0.5, 0.6], {"higher_is_better": False}, "poor"),
        ([0.5], {}, "plain"),
        ([0.5, 0.5001], {}, "plain"),
        ([0.5, 0.6], {"status": "failed"}, "bad"),
    ],
)
def test_the_verdict_is_marked_by_what_it_says(tmp_path, scores, changes, mood):
    page = write_run_report(run_folder(tmp_path, scores, **changes)).read_text()
    assert f'class="panel verdict {mood}"' in page


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"openfold_format": 2}, "newer release"),
        ({"best": {"step": "3", "value": 1}}, "step is '3'"),
    ],
)
def test_without_a_readable_summary_the_scores_come_from_the_log(tmp_path, changes, cause):
    path = run_folder(tmp_path, [0.5, 0.7, 0.4]) / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=f"summary.json: .*{cause}"):
        read_standing(tmp_path)
    damaged = cards(tmp_path)
    path.unlink()
    assert cards(tmp_path) == damaged
    assert (damaged["Step"], damaged["Best lDDT-Cα"]) == ("20", "0.700 / +0.200 at step 10")


def test_each_residue_is_scored_as_training_scores_it():
    import torch

    from openfold.metrics.lddt import lddt_ca

    chain = validated("bent", 0.5, 6)
    view = superposed_view(chain.predicted, chain.true)
    *_, errors, lddt = np.array(view["models"][1]["residues"]).T
    arrays = chain.predicted.atom_positions, chain.true.atom_positions, chain.true.atom_mask
    expected = lddt_ca(*(torch.tensor(a).float() for a in arrays), per_residue=True).numpy()
    assert np.ptp(expected) > 0.2
    np.testing.assert_allclose(lddt, 100 * expected, atol=0.06)
    assert np.sqrt((errors**2).mean()) == pytest.approx(view["rmsd"], abs=0.05)


def test_a_large_validation_set_keeps_its_worst_and_best(monkeypatch):
    monkeypatch.setattr(chain_table, "MOST_RESIDUES", 80)
    chains = [validated(f"c{i}", i / 5000, 0 if i % 500 == 0 else None) for i in range(4001)][::-1]
    views = chain_table.structure_choices(chains)
    assert [view["name"] for view in views.values()] == ["c0", "c4000"]
    table = chain_table.chain_table(chains, list(views), "lddt_ca")
    assert len(table.rows) == chain_table.MOST_ROWS
    assert [(row.name, row.scene) for row in (table.rows[0], table.rows[-1])] == [
        ("c0", 0),
        ("c4000", 1),
    ]
    (scatter,) = chain_table.confidence_scatters(chains, [])
    assert len(scatter.dots) == chain_table.MOST_DOTS
    assert scatter.note == "pLDDT is 20.0 too high on average"
