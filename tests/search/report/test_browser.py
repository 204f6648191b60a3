"""The report in Chromium: layout, navigation and downloads."""

import csv
import io
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from tests.search.report.pages import UNSAFE_CLASSES

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
expect = playwright.expect
# Embeds HTML as MLflow's artifact viewer does.
MLFLOW_VIEWER_SCRIPT = """html => {
    const frame = document.createElement("iframe");
    frame.sandbox = "allow-scripts";
    frame.style = "width: 1000px; height: 700px";
    frame.src = URL.createObjectURL(new Blob([html], {type: "text/html"}));
    document.body.append(frame);
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens a copy of report.html. Any error or further request fails."""
    page, errors = browser.new_page(offline=True), []
    copy = tmp_path / "report.html"
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    allowed_urls = (copy.as_uri(), "data:", "blob:")
    page.on(
        "request",
        lambda request: request.url.startswith(allowed_urls) or errors.append(request.url),
    )

    def open_report(results, width=1280, anchor=""):
        shutil.copy(results.folder / "report.html", copy)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(copy.as_uri() + anchor)
        return page

    yield open_report
    page.close()
    assert not errors


def download_file(page, figure, link):
    with page.expect_download() as download:
        figure.get_by_text(link).click()
    return Path(download.value.path()).read_bytes()


def test_first_screen_shows_verdicts_for_held_out_sites(open_report, site_study):
    page = open_report(site_study)
    for phrase in (
        "with whole sites held out",
        "LLE helps: +0.",
        "permutation p = 0.05",
        "Within site",
    ):
        expect(page.locator("#summary").get_by_text(phrase).first).to_be_in_viewport(ratio=1)
    expect(page.locator("figure", has_text="Permutation test.")).to_be_visible()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_figures_and_tables_download_without_study_directory(open_report, site_study):
    page = open_report(site_study)
    assert page.locator("figure").count() == page.locator("figure:has(a[download])").count()
    figure = page.locator("figure", has_text="ROC curves.")
    svg = ElementTree.fromstring(download_file(page, figure, "Save as SVG"))
    inches = float(svg.get("width").removesuffix("pt")) / 72
    png = Image.open(io.BytesIO(download_file(page, figure, "Save as PNG for print")))
    assert png.width / inches == pytest.approx(600, abs=1)
    assert 0.01 < (np.asarray(png.convert("L")) < 128).mean() < 0.2
    content = download_file(
        page, page.locator("figure", has_text="Nested leave").first, "Save as CSV"
    )
    first = next(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert first["Method"] == "Ensemble"
    assert float(first["AUC"]) == pytest.approx(site_study.results["auc"].iloc[0], abs=5e-4)


def test_user_text_is_not_executed_in_page_or_csv(open_report, unsafe_study):
    page = open_report(unsafe_study)
    content = download_file(
        page, page.locator("figure", has_text="Summed confusion"), "Save as CSV"
    )
    names = [row[0] for row in csv.reader(io.StringIO(content.decode("utf-8-sig")))]
    assert {UNSAFE_CLASSES[0], UNSAFE_CLASSES[1], "'" + UNSAFE_CLASSES[2]} <= set(names)


def test_menu_stays_visible_and_opens_collapsed_search(open_report, full_study):
    page = open_report(full_study, anchor="#search-2-model")
    expect(page.locator("#search-2-model p").first).to_be_in_viewport()
    expect(page.locator("nav")).to_be_in_viewport(ratio=1)
    page.get_by_text("Searches", exact=True).click()
    page.locator(".menu p", has_text="CN vs cMCI vs AD").get_by_text("caudate").click()
    expect(page.locator("#search-5 .lead")).to_be_in_viewport()
    expect(page.locator(".menu")).to_be_hidden()
    heading, header = (
        page.locator(selector).bounding_box() for selector in ("#search-5 > summary", "header")
    )
    assert heading["y"] >= header["y"] + header["height"]


def test_row_link_opens_section_in_mlflow_viewer(browser, full_study):
    page = browser.new_page(offline=True)
    page.evaluate(
        MLFLOW_VIEWER_SCRIPT, (full_study.folder / "report.html").read_text(encoding="utf-8")
    )
    frame = page.frame_locator("iframe")
    expect(frame.locator("a.svg").last).to_have_attribute(
        "href", re.compile("^data:"), timeout=60_000
    )
    expect(frame.locator("#search-3 .lead")).to_be_hidden()
    frame.locator("#summary").get_by_role("link", name="CN vs AD · confounds").click()
    expect(frame.locator("#search-3 .lead")).to_be_in_viewport()
    page.close()


def test_narrow_viewport_enlarges_figures_and_keeps_row_labels(open_report, site_study):
    page = open_report(site_study, width=390)
    figure = page.locator("figure", has_text="A map of")
    small = figure.locator("img").bounding_box()["width"]
    figure.get_by_text("Enlarge").click()
    assert figure.locator("img").bounding_box()["width"] > 2 * small
    table = page.locator("figure", has_text="Nested leave").first
    table.scroll_into_view_if_needed()
    assert table.locator(".scroll").evaluate("box => (box.scrollLeft = 9999, box.scrollLeft)") > 100
    expect(table.get_by_role("cell", name="Ensemble")).to_be_in_viewport(ratio=0.95)
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("study", ["full_study", "site_study"])
def test_print_layout_expands_sections_and_fits_tables(open_report, request, study):
    page = open_report(request.getfixturevalue(study), width=700)  # A4, less its margins
    page.emulate_media(media="print")
    expect(page.locator("nav")).to_be_hidden()
    edges = page.locator("table, img").evaluate_all(
        "nodes => nodes.map(n => n.checkVisibility() ? n.getBoundingClientRect().right : 9999)"
    )
    assert max(edges) <= 700
