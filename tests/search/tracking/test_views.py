"""MLflow's pages in a real browser, on a store of three studies."""

import re
import shutil

import pytest

from search.wording.verdicts import describe_chance_verdict, get_headline_row, select_search_rows

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
TIMEOUT_MS = 120_000
expect = playwright.expect
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def page(ui):
    """A page that signed in through the redirect file, as a user's browser does."""
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport={"width": 1500, "height": 1400})
        context.set_default_timeout(TIMEOUT_MS)
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        page = context.new_page()
        page.goto(ui.browser_url)
        page.wait_for_url("**/runs?*")
        yield page
        browser.close()


def get_column_cells(page, column):
    """Return the text of a column's cells, in row order."""
    cells = page.locator(f".ag-row [col-id$='`{column}`']").evaluate_all(
        "all => all.map(c => [+c.closest('.ag-row').getAttribute('row-index'), c.innerText])"
    )
    return [text for _, text in sorted(cells)]


def open_run(page, ui, results, tab=""):
    page.goto(f"http://{ui.address}/#/experiments/1/runs/{ui.get_run_id(results)}{tab}")
    expect(page.get_by_role("heading", name=results.manifest.name)).to_be_visible()


def follow_link(page, ui, results, title):
    """Click a link in the study's description, in the same tab to avoid reloading the app."""
    open_run(page, ui, results)
    link = page.get_by_role("link", name=title).first
    link.evaluate("link => link.removeAttribute('target')")
    link.click()


def wait_for_runs(page, n_runs):
    expect(page.locator("body")).to_contain_text(
        re.compile(rf"(?<!\d){n_runs} matching runs"), use_inner_text=True
    )


def test_studies_view_lists_every_study_and_survives_a_reload(
    page, ui, simple_study, multi_task_study, regression_study
):
    assert len(ui.client.search_runs(["1"])) > 200
    assert ui.token not in page.url
    studies = [regression_study, multi_task_study, simple_study]
    for attempt in ("first", "after a reload"):
        wait_for_runs(page, 3)
        expect(page.locator(".ag-row [col-id$='`verdict`']")).to_have_count(3)
        expect(page.locator(".ag-row [col-id$='`verdict`']").first).to_be_in_viewport(ratio=0.5)
        for index, results in enumerate(studies):
            search = results.manifest.searches[0]
            for name in (search.metric + suffix for suffix in ("", "_low", "_high")):
                displayed = float(get_column_cells(page, name)[index])
                assert displayed == pytest.approx(get_headline_row(results, search)[name])
            assert get_column_cells(page, "verdict")[index] == " ".join(
                describe_chance_verdict(results, search)
            )
        if attempt == "first":
            page.reload()
            wait_for_runs(page, 3)
            page.goto(ui.url)


def test_methods_view_ranks_the_methods_of_one_search(page, ui, multi_task_study):
    follow_link(page, ui, multi_task_study, "Rank the methods")
    rows = select_search_rows(
        multi_task_study.results, multi_task_study.manifest.searches[0]
    ).query("evaluation == 'nested'")
    wait_for_runs(page, len(rows))
    expect(page.locator(".ag-row [col-id$='`auc`']")).to_have_count(len(rows))
    assert list(map(float, get_column_cells(page, "auc"))) == pytest.approx(
        sorted(rows["auc"])[::-1]
    )


def test_repeats_view_charts_every_repeat(page, ui, regression_study):
    follow_link(page, ui, regression_study, "Chart the repeats")
    bars = page.locator(".js-plotly-plot").first.locator(".bartext")
    expect(bars).to_have_count(10)
    repeats = select_search_rows(regression_study.repeats, regression_study.manifest.searches[0])
    expected = repeats[repeats["method"] == "ensemble"]["r2"]
    displayed = [float(text.replace("−", "-")) for text in bars.all_text_contents()]
    assert sorted(displayed) == pytest.approx(sorted(expected), abs=0.006)


def test_missing_hyperparameters_are_plotted_as_not_applicable(page, ui, multi_task_study):
    follow_link(page, ui, multi_task_study, "Plot the settings")
    axes = page.locator(".parcoords .dimension")
    expect(axes).to_have_count(6)
    ticks = [
        [" ".join(text.split()) for text in axis.locator(".tick text").all_text_contents()]
        for axis in axes.all()
    ]
    assert {"none", "pca", "lle"} < set(ticks[0])
    assert "lda" in ticks[1]
    query = "tags.kind = 'candidate' AND tags.study = 'broad'"
    logged = [run.data.params for run in ui.client.search_runs(["1"], query)]
    logged = [
        params for params in logged if params["task"] == multi_task_study.manifest.searches[0].task
    ]
    for displayed, name in zip(ticks[2:5], ("neighbors", "dimensions", "C"), strict=True):
        numbers = sorted({params[name] for params in logged} - {"n/a"}, key=float, reverse=True)
        assert [text.split()[-1] for text in displayed] == ["n/a", *numbers]

    for classifier in ("+lda", "+svm"):
        page.locator(".ag-row", has_text=classifier).first.locator(".ag-selection-checkbox").click()
    page.get_by_role("button", name="Compare").click()
    c_axis = page.locator(".pcp-plot .y-axis").filter(has=page.locator("[data-unformatted='C']"))
    expect(c_axis.locator(".tick text")).to_have_text(["0.1", "n/a"])


def test_user_defined_names_are_escaped_and_model_params_are_shown(page, ui, multi_task_study):
    open_run(page, ui, multi_task_study)
    search = multi_task_study.manifest.searches[0]
    expect(page.locator("strong", has_text=f"{search.task}, {search.features}:")).to_be_visible()
    page.locator("a[href*='/models/m-']").first.click()
    expect(page.get_by_text("heaviest_embedding")).to_be_visible()


def test_report_links_open_their_section_in_the_artifact_viewer(page, ui, simple_study):
    open_run(page, ui, simple_study, "/artifacts/report.html")
    report = page.frame_locator("iframe")
    expect(report.locator("h1")).to_have_text(simple_study.manifest.name)
    anchors = report.locator("nav .links a").evaluate_all("all => all.map(a => a.hash)")
    assert len(anchors) > 3
    for anchor in reversed(anchors):
        report.locator("main details").evaluate_all("all => all.forEach(d => d.open = false)")
        report.locator(f"nav .links a[href='{anchor}']").click()
        section = report.locator(anchor)
        expect(section).to_be_in_viewport()
        assert section.evaluate("section => !section.closest('details:not([open])')")
