"""Both pages in Chromium, with the network off. Screenshots are left in each test's folder."""

import io
import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv, to_rgb
from PIL import Image

from openfold.reports.run_page import write_run_report
from openfold.reports.style import BLUE, ORANGE, PLDDT_BANDS
from openfold.reports.target_page import write_target_report
from tests.reports.example_predictions import MARKUP, haemoglobin, part, prediction_of, protein_of
from tests.support import require_module, require_program

pytestmark = pytest.mark.slow

CHROMIUM_FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium", "chromium-browser", "google-chrome")
    with require_module("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@contextmanager
def opened(browser, path, before_page=""):
    """Fails if the page logs an error or asks for anything but itself."""
    errors, requests = [], []
    with browser.new_context(offline=True, viewport={"width": 1100, "height": 800}) as context:
        page = context.new_page()
        page.add_init_script(before_page)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
        page.screenshot(path=path.with_suffix(".png"), full_page=True)
    assert errors == []
    assert requests == [path.as_uri()]


def drawing(page):
    """What the 3D view shows, as RGB from 0 to 1."""
    image = Image.open(io.BytesIO(page.locator("#viewer[data-drawn]").screenshot()))
    return np.asarray(image.convert("RGB")) / 255


def pixels_of(image, colour):
    """Lighting changes a colour's brightness, but not its hue."""
    hue, saturation, _ = rgb_to_hsv(image).T
    return ((np.abs(hue - rgb_to_hsv(to_rgb(colour))[0]) < 0.008) & (saturation > 0.3)).sum()


def pixels_that_differ(first, second):
    return (np.abs(first - second).max(-1) > 0.1).sum()


def drag(page):
    box = page.locator("#viewer").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 120, y + 40)
    page.mouse.up()


def test_target_page_draws_rotates_and_keeps_names_as_text(browser, tmp_path):
    chains = [part(chain, slice(40)) for chain in haemoglobin()]
    prediction = prediction_of(chains, chain_names=("alpha", MARKUP), weights=MARKUP)
    with opened(browser, write_target_report(MARKUP, prediction, tmp_path / "target")) as page:
        assert page.title() == f"{MARKUP} · OpenFold"
        assert page.inner_text("h1") == MARKUP
        assert page.locator("td.name").all_inner_texts() == ["alpha", MARKUP]
        assert MARKUP in page.inner_text("header p")
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 500)") == [True] * 3

        first = drawing(page)
        assert all(pixels_of(first, band.colour) > 100 for band in PLDDT_BANDS)
        drag(page)
        assert pixels_that_differ(drawing(page), first) > 3000
        page.click("#reset")
        assert pixels_that_differ(drawing(page), first) < 50

        page.select_option("#colouring", "chain")
        by_chain = drawing(page)
        assert min(pixels_of(by_chain, BLUE), pixels_of(by_chain, ORANGE)) > 1000
        assert pixels_of(by_chain, PLDDT_BANDS[0].colour) < 10
        page.select_option("#colouring", "position")
        assert pixels_of(drawing(page), "lime") > 10
        page.select_option("#colouring", "chain")
        page.check("#side-chains")
        assert pixels_of(drawing(page), BLUE) > 1.2 * pixels_of(by_chain, BLUE)


def test_run_page_draws_curves_and_an_untrained_structure(browser, tmp_path):
    (run := tmp_path / "<b>run").mkdir()
    records = [
        {"step": step, "train/loss": 9 / step, "train/fape": 1 / step, f"train/{MARKUP}": 1}
        | {"train/lddt_ca": step / 50, "val/lddt_ca": step / 60, "train/samples_per_second": 3}
        | {"train/grad_norm": float("nan") if step == 7 else 0.5, "train/skipped_steps": step // 7}
        for step in range(1, 11)
    ]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    (run / "config.json").write_text(json.dumps({"run": {"name": MARKUP}}))
    true = protein_of([part(haemoglobin()[0], slice(40))])
    # Residues this far apart have no peptide bonds.
    spread = true.atom_positions + 0.6 * true.atom_positions[:, 1:2]
    report = write_run_report(run, replace(true, atom_positions=spread), true, MARKUP)

    with opened(browser, report) as page:
        assert (page.inner_text("h1"), page.inner_text("strong.name")) == ("<b>run", MARKUP)
        assert page.locator(".chart figcaption").all_inner_texts() == [
            *("lDDT-Cα", "Total loss", MARKUP, "fape"),
            *("Gradient norm", "Skipped steps", "Samples per second"),
        ]
        widths = page.locator(".chart polyline").evaluate_all(
            "ls => ls.map(l => l.getBBox().width)"
        )
        assert len(widths) == 8
        assert min(widths) > 200
        assert page.inner_text(".alarm") == "1 not finite"
        assert page.locator("img").count() == 0

        both = drawing(page)
        assert pixels_of(both, BLUE) > 1000
        drag(page)
        assert pixels_that_differ(drawing(page), both) > 2000
        page.uncheck('[data-model="1"]')
        truth_alone = drawing(page)
        assert pixels_of(truth_alone, BLUE) == 0
        assert pixels_that_differ(truth_alone, np.ones_like(truth_alone)) > 1000


def test_a_browser_without_webgl_is_told_so(browser, tmp_path):
    true = protein_of([part(haemoglobin()[0], slice(5))])
    no_webgl = "HTMLCanvasElement.prototype.getContext = () => null"
    with opened(browser, write_run_report(tmp_path, true, true), no_webgl) as page:
        assert "needs WebGL" in page.inner_text("#pointed")
