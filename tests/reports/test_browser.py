"""The pages in Chromium, with the network off. Screenshots are left in each test's folder."""

import io
import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv, to_rgb
from PIL import Image

from openfold.reports.comparison_page import compare_runs
from openfold.reports.run_page import write_run_report
from openfold.reports.style import BLUE, ERROR_BANDS, ORANGE, PLDDT_BANDS
from openfold.reports.target_page import write_target_report
from tests.reports.example_predictions import MARKUP, haemoglobin, part, prediction_of, protein_of
from tests.reports.example_runs import run_folder, validated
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


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth") == 360


def drag(page):
    page.locator("#viewer").scroll_into_view_if_needed()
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
        {"step": step, "train/loss": 9 / step, "train/fape": 1 / step, f"train/{MARKUP}": step}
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
            *("Gradient norm", "Skipped steps"),
        ]
        assert page.inner_text("#constants").endswith("Samples per second 3")
        widths = page.locator(".chart polyline").evaluate_all(
            "ls => ls.map(l => l.getBBox().width)"
        )
        assert len(widths) == 7
        assert min(widths) > 200
        assert page.inner_text(".alarm") == "1 not finite"
        assert page.locator("img").count() == 0

        both = drawing(page)
        assert pixels_of(both, ERROR_BANDS[3].colour) > 300
        drag(page)
        assert pixels_that_differ(drawing(page), both) > 2000
        page.uncheck('[data-model="1"]')
        truth_alone = drawing(page)
        assert pixels_of(truth_alone, ERROR_BANDS[3].colour) == 0
        assert pixels_that_differ(truth_alone, np.ones_like(truth_alone)) > 1000


def test_run_page_leads_with_the_verdict_and_offers_each_chain(browser, tmp_path):
    chains = [validated("good", 0.9, 0), validated("undrawn", 0.7), validated(MARKUP, 0.4, 30)]
    verdict = f"It worked. {MARKUP} Take <i>best (step 10)."
    run = run_folder(tmp_path, [0.5, 0.7, 0.6], verdict=verdict, take="<i>best")
    with opened(browser, write_run_report(run, chains=chains)) as page:
        said = page.locator("header .verdict.good p").all_inner_texts()
        assert said == [f"It worked. {MARKUP}", "Take <i>best (step 10)."]
        assert page.locator(".chains td:first-child").all_inner_texts() == [
            MARKUP,
            "undrawn",
            "good",
        ]
        assert page.locator(".scatter").first.locator("title").first.text_content().startswith("</")
        assert page.locator("img, .verdict i").count() == 0

        near, far = ERROR_BANDS[0].colour, ERROR_BANDS[-1].colour
        assert page.inner_text("#scene-name") == MARKUP
        assert pixels_of(drawing(page), far) > 300
        page.get_by_label("good").check()
        exact = drawing(page)
        assert (pixels_of(exact, far), pixels_of(exact, near) > 300) == (0, True)
        assert page.inner_text("#rmsd").endswith("0.00 Å")
        page.select_option("#colouring", "confidence")
        assert pixels_of(drawing(page), PLDDT_BANDS[2].colour) > 300
        assert page.locator("[data-colouring]:visible").inner_text().startswith("pLDDT")
        assert fits_a_phone(page)


def test_comparison_overlays_runs_that_can_be_hidden(browser, tmp_path):
    name = MARKUP.replace("/", "")
    runs = [
        run_folder(tmp_path / "plain", [0.5, 0.6, 0.7], {"run": {"global_batch_size": 4}}),
        run_folder(
            tmp_path / name, [0.5, 0.8, 0.6], {"run": {"global_batch_size": 8, MARKUP: MARKUP}}
        ),
    ]
    compare_runs(runs, path := tmp_path / "page.html")
    with opened(browser, path) as page:
        assert page.locator("#runs .run").all_inner_texts() == ["plain", name]
        assert page.inner_text(".leader") == "0.800"
        row = page.locator("#settings .code").first.locator("td").all_inner_texts()
        assert row == [f"run.{MARKUP}", "–", MARKUP]
        assert page.locator("img, script").count() == 0

        lines = page.locator(".chart:visible").first.locator("polyline:visible")
        widths = "lines => lines.map(line => Math.round(line.getBBox().width))"
        assert lines.evaluate_all(widths) == [292, 292]
        page.check("#by-samples")
        assert lines.evaluate_all(widths) == [146, 292]
        page.uncheck("#show-1")
        assert lines.evaluate_all(widths) == [146]
        assert fits_a_phone(page)


def test_a_browser_without_webgl_is_told_so(browser, tmp_path):
    true = protein_of([part(haemoglobin()[0], slice(5))])
    no_webgl = "HTMLCanvasElement.prototype.getContext = () => null"
    with opened(browser, write_run_report(tmp_path, true, true), no_webgl) as page:
        assert "needs WebGL" in page.inner_text("#pointed")
