import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from openfold.reports.confidence_plots import chain_borders, draw_coverage, draw_pae
from openfold.reports.figures import render_png
from openfold.reports.target_page import write_target_report
from tests.reports.example_predictions import MARKUP, haemoglobin, part, prediction_of


def test_pae_plot_shows_the_chain_borders():
    prediction = prediction_of(haemoglobin())
    pae = np.triu(prediction.pae)
    draw_pae(pae, ("L", "H"), chain_borders(prediction), figure := Figure())
    axes = figure.axes[0]
    across, down = axes.lines
    assert list(across.get_ydata()) == list(down.get_xdata()) == [141.5, 141.5]
    assert [label.get_text() for label in axes.child_axes[0].get_xticklabels()] == ["L", "H"]
    np.testing.assert_array_equal(axes.images[0].get_array(), pae)


def test_coverage_counts_every_row_but_draws_a_bounded_number():
    msa = np.zeros((5000, 4), np.uint8)
    msa[1000:, 2:] = 21
    msa[1000:, 0] = 1
    draw_coverage(msa, ("A",), np.array([0.5, 4.5]), figure := Figure())
    axes = figure.axes[0]
    assert list(axes.lines[0].get_ydata()) == [5000, 5000, 1000, 1000]
    image = axes.images[0].get_array()
    assert image.shape == (1000, 4)
    assert (image[0].tolist(), image[-1].tolist()) == ([0.5, 0.5, None, None], [1.0] * 4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_title_is_neither_mathtext_nor_latex():
    with matplotlib.rc_context({"text.usetex": True}):
        assert render_png(lambda figure: None, MARKUP, (9, 1)).startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_report_has_only_the_plots_that_apply(tmp_path):
    (tmp_path / "one.v2_pae.png").write_text("of an earlier prediction")
    prediction = prediction_of([part(haemoglobin()[0], slice(1))], pae=None, ptm=None, msa=None)
    page = write_target_report("../../name", prediction, tmp_path / "one.v2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one.v2.html", "one.v2_plddt.png"]
    assert page.read_text().count("data:image/png") == 1
