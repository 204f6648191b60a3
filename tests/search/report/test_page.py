import base64
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_score, recall_score

from search import Study
from search.report import write_report
from search.report.figures.classification import draw_roc_grid, list_binary_references
from search.storage.results import load_results
from tests.search.report.pages import (
    MINIMAL_SPACE,
    UNSAFE_CLASSES,
    UNSAFE_FEATURE,
    ReportPage,
    build_search_views,
    parse_number,
    read_figure_index,
    read_svg_text,
    render_section,
    run_and_report,
)
from tests.studies import generate_table, make_data_options, run_in_process


def test_page_is_self_contained(full_study):
    page = ReportPage(full_study)
    assert all(link.startswith(("#", "data:", "figures/")) for link in page.links)
    assert not page.tags & {"link", "iframe", "object"}
    assert {link[1:] for link in page.links if link.startswith("#")} <= set(page.anchors)
    assert len(set(page.anchors)) == len(page.anchors)
    svgs = [link.partition(",")[2] for link in page.links if link.startswith("data:image/svg")]
    assert len(svgs) > 10
    for svg in svgs:
        ElementTree.fromstring(base64.b64decode(svg))
    assert not {"nan", "None", "NaN"} & set(page.text.split())


def test_index_lists_every_file_and_marks_subject_level_figures(full_study):
    index = read_figure_index(full_study)
    written = {
        path.relative_to(full_study.folder).as_posix()
        for path in full_study.folder.glob("figures/**/*.*")
    }
    assert sorted(index["file"]) == sorted(written - {"figures/index.csv"})
    assert set(index["kind"]) == {
        "summary", "cohort_map", "profiles", "roc_families", "roc", "confusion",
        "dimensions", "learning_curve", "inner_scores", "importance", "metric_weights",
        "calibration", "flow", "subgroups", "effects", "net_benefit",
    }  # fmt: skip
    assert set(index[index["shows_subjects"]]["kind"]) == {"cohort_map", "profiles"}


def test_each_method_has_roc_image_and_each_search_confusion_matrix(full_study):
    index, keys = read_figure_index(full_study), ["task", "features", "method", "evaluation"]
    nested = full_study.results[full_study.results["evaluation"] == "nested"]
    pngs = index[index["file"].str.endswith(".png")]
    for kind, rows in (("roc", nested), ("confusion", nested[nested["method"] == "ensemble"])):
        actual = pngs[pngs["kind"] == kind]
        assert sorted(actual[keys].to_numpy().tolist()) == sorted(rows[keys].to_numpy().tolist())


def test_only_synthetic_data_is_marked_on_figures_and_tables(full_study, unsafe_study):
    for results, marked in ((full_study, True), (unsafe_study, False)):
        for file in read_figure_index(results)["file"]:
            if file.endswith(".svg"):
                assert ("SYNTHETIC DATA" in read_svg_text(results.folder / file)) == marked, file
            else:
                corner = np.asarray(Image.open(results.folder / file))[-18:, -60:]
                assert (corner[..., 0] > corner[..., 2].astype(int) + 100).any() == marked, file
        assert all(
            ("SYNTHETIC DATA" in caption) == marked for caption in ReportPage(results).tables
        )


def test_embedding_table_separates_nested_and_optimistic_rows(full_study):
    rows = {
        row[0]: row[1:5]
        for row in ReportPage(full_study).get_table("with and without an embedding")
    }
    expected = full_study.results.query(
        "task == 'CN vs AD' and features == 'main' and method == 'pca+lda'"
    )
    expected = expected.set_index("evaluation")[["accuracy", "sensitivity", "specificity", "auc"]]
    for title, evaluation in (("PCA", "nested"), ("PCA, optimistic", "paper")):
        actual = list(map(parse_number, rows[title]))
        assert actual == pytest.approx(list(expected.loc[evaluation]), abs=0.00501)


def test_feature_sets_are_ranked_by_accuracy(full_study):
    rows = ReportPage(full_study).get_table("feature sets ranked")[2:]
    assert {row[0] for row in rows} == {"main", "caudate", "confounds"}
    assert [row[2] for row in rows] == sorted((row[2] for row in rows), reverse=True)
    assert [row[:2] for row in rows if "the reference" in row] == [["main", "PCA, best"]]


def test_relative_improvement_follows_its_definition(full_study):
    rows = {row[0]: row for row in ReportPage(full_study).get_table("train/test repeats", 3)}
    repeats = full_study.repeats.query("task == 'CN vs cMCI vs AD' and features == 'main'")
    mean = repeats[repeats["evaluation"] == "repeats"].groupby("method")["accuracy"].mean()
    expected = 100 * (mean["pca"] - mean["none"]) / mean["none"]
    assert parse_number(rows["Plain baseline, best"][-1]) == pytest.approx(expected, abs=0.00501)
    assert "PCA, best (= classical MDS), optimistic" in rows


def test_summed_confusion_matrix_matches_sklearn(full_study):
    rows = ReportPage(full_study).get_table("Summed confusion matrices of “PCA, best”", 1)
    start = rows.index(["Train/test repeats"]) + 1
    expected = full_study.predictions.query("task == 'CN vs cMCI vs AD' and method == 'pca'")
    pair = expected[expected["evaluation"] == "repeats"][["label", "predicted"]].to_numpy().T
    options = {"labels": ["CN", "cMCI", "AD"]}
    actual = np.array([list(map(parse_number, row[1:])) for row in rows[start : start + 3]])
    np.testing.assert_array_equal(actual[:, :3], confusion_matrix(*pair, **options))
    for shown, score in ((actual[:, 3], recall_score), (rows[start + 3][1:4], precision_score)):
        shown = [parse_number(str(cell)) for cell in shown]
        np.testing.assert_allclose(shown, 100 * score(*pair, average=None, **options), atol=0.051)


@pytest.mark.parametrize(
    ("best_dimension", "step_wins", "has_notice"),
    [(1, 1, False), (2, 1, False), (3, 1, True), (3, 0, False)],
)
def test_grid_edge_notice_needs_extendable_grid_and_frequent_wins(
    full_study, best_dimension, step_wins, has_notice
):
    wins = 3 * (full_study.candidates["dimensions"] == best_dimension)
    candidates = full_study.candidates.assign(
        wins=wins * step_wins, family_wins=wins, bridged_folds=0, impossible_folds=0
    )
    candidates["wins"] += candidates["embedding"] == "none"
    paragraphs = render_section(replace(full_study, candidates=candidates), "choices").paragraphs
    notes = [text for text in paragraphs if "edge of the grid" in text]
    assert len(notes) == has_notice
    assert all("PCA (dimensions d = 3, its largest)" in note for note in notes)


def test_bridged_and_impossible_candidates_are_counted(full_study):
    is_metric = full_study.candidates["embedding"] == "pgdm_isomap"
    candidates = full_study.candidates.assign(
        bridged_folds=2 * is_metric, impossible_folds=1 * is_metric
    )
    paragraphs = render_section(replace(full_study, candidates=candidates), "choices").paragraphs
    bridged, impossible = (text for text in paragraphs if "in up to" in text)
    assert bridged.startswith("2 candidates (PGDM with Isomap)")
    assert "bridged in up to 2 splits" in bridged
    assert "could not be fitted" in impossible


def test_methods_describe_the_study(full_study, unsafe_study):
    methods, other = (ReportPage(results).methods for results in (full_study, unsafe_study))
    for phrase in ("effects of age were regressed out", "cross-fitted", "3 random splits", "70%"):
        assert phrase in methods
        assert phrase not in other
    assert "shuffled labels between subjects 19 times" in other
    assert "any association between the measures and the label, not this model's AUC" in methods
    assert "any association" not in other
    assert "In “confounds”, nothing was corrected" in methods
    assert "PCA (dimensions d = 1, 2, 3)" in methods
    assert "constraint pairs = random with 100 pairs" in methods


def test_user_text_is_escaped(unsafe_study):
    page = ReportPage(unsafe_study)
    assert (page.n_scripts, "i" in page.tags) == (1, False)
    assert all(link.startswith(("#", "data:", "figures/")) for link in page.links)
    assert all(name in page.text for name in (*UNSAFE_CLASSES, "</title><b>", UNSAFE_FEATURE[:-2]))
    index = read_figure_index(unsafe_study)
    assert index["file"].str.fullmatch(r"figures/(methods/)?[\w+-]+\.(png|svg)").all()
    assert set(index["features"].dropna()) == {"../<i>"}
    svg_texts = {
        row.kind: read_svg_text(unsafe_study.folder / row.file)
        for row in index.itertuples()
        if row.file.endswith("svg")
    }
    assert all(name in svg_texts["calibration"] for name in UNSAFE_CLASSES)
    assert "$x^$" in svg_texts["importance"]
    assert "permutations" in svg_texts


def test_report_is_independent_of_directory_and_rcparams(unsafe_study, tmp_path):
    ignored = shutil.ignore_patterns("figures", "report.html", "models", "units*")
    shutil.copytree(unsafe_study.folder, tmp_path / "moved", ignore=ignored)
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black", "font.size": 30}):
        before = dict(dict.items(matplotlib.rcParams))
        write_report(load_results(tmp_path / "moved"))
        assert dict(dict.items(matplotlib.rcParams)) == before
    assert (tmp_path / "moved/report.html").read_bytes() == (
        unsafe_study.folder / "report.html"
    ).read_bytes()


def test_minimal_report_imports_no_pyplot_ray_or_mlflow(tmp_path):
    table = generate_table((("CN", 5), ("AD", 5)), n_features=1, effect=0)
    study = Study(data=make_data_options(table), space=MINIMAL_SPACE, evaluation={"repeats": 1})
    results = run_in_process(study, tmp_path)
    script = (
        "import sys; from search.storage.results import load_results; import search.report;"
        "search.report.write_report(load_results(sys.argv[1]));"
        "assert not {'matplotlib.pyplot', 'ray', 'mlflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script, tmp_path], check=True)
    assert "No embedding was searched" in ReportPage(results).text


def test_roc_grid_draws_each_task_with_and_without_embedding(tmp_path):
    study = Study(
        data=make_data_options(generate_table((("CN", 12), ("MCI", 12), ("AD", 12)), effect=0.4)),
        tasks=[["CN", "MCI"], ["CN", "AD"]],
        space=MINIMAL_SPACE | {"embeddings": {"pca": {"dimensions": 1}}},
        evaluation={"outer": 3, "inner": 3, "repeats": 0},
    )
    results = run_in_process(study, tmp_path)
    figure = draw_roc_grid(list_binary_references(build_search_views(results)))
    expected = results.results.set_index(["task", "method"])["auc"]
    for panel, task in zip(figure.axes, ["CN vs MCI", "CN vs AD"], strict=True):
        assert panel.get_title() == f"{task}: PCA"
        areas = {
            line.get_linestyle(): np.trapezoid(line.get_ydata(), line.get_xdata())
            for line in panel.lines[:2]
        }
        assert areas == pytest.approx({"-": expected[task, "pca"], "--": expected[task, "none"]})


def test_exclusions_are_listed_by_reason(unsafe_study):
    rows = pd.DataFrame({"table": "t", "id": list("abc"), "reason": ["blank", "failed", "failed"]})
    table = render_section(replace(unsafe_study, excluded_rows=rows), "data").get_table(
        "were excluded"
    )
    assert table[1:] == [["failed", "b and c", "2"], ["blank", "a", "1"]]


def test_unused_rows_and_changing_labels_are_reported(tmp_path):
    table = generate_table((("CN", 10), ("AD", 10), ("other", 5)), visits=2)
    table.loc[1, "dx"] = "AD"
    study = Study(
        data=make_data_options(table),
        tasks=[["CN", "AD"]],
        space=MINIMAL_SPACE,
        evaluation={"outer": 3},
    )
    text = ReportPage(run_and_report(study, tmp_path)).text
    assert "The tasks use 40 rows. A further 10 are of a class that is in no task" in text
    assert "No task used 10 rows of class other" in text
    assert "Labels changed between visits" in text


def test_site_confounding_is_reported_when_sites_are_held_out(tmp_path):
    table = generate_table()
    table["site"] = np.where(table["dx"] == "CN", ["a", "b"] * 18, ["c", "d"] * 18)
    evaluation = {"outer": "site", "repeats": 2}
    study = Study(
        data=make_data_options(table, site="site"), space=MINIMAL_SPACE, evaluation=evaluation
    )
    text = ReportPage(run_and_report(study, tmp_path)).text
    assert "which mix the sites, they give 1.00" in text
    assert "Labels were shuffled within site" in text
    assert "Labels changed" not in text


def test_unfittable_family_is_omitted(tmp_path):
    table = generate_table(n_features=2)
    table = table.assign(**{f"sum{k}": k * table["m0"] + table["m1"] for k in (2, 3, 4)})
    embeddings = {"none": {}, "pca": {"dimensions": 4}, "lle": {"neighbors": 6, "dimensions": 2}}
    study = Study(
        data=make_data_options(table),
        space={"embeddings": embeddings, "classifiers": ["lda", "svm"]},
        evaluation={"outer": 3, "inner": 3, "repeats": 2},
    )
    page = ReportPage(run_and_report(study, tmp_path))
    assert "pca is left out" in page.text
    methods = {row[0] for row in page.get_table("Nested 3-fold")}
    assert "LLE, blend" in methods
    assert not any("PCA" in name for name in methods)


def test_features_are_not_ranked_when_all_importances_are_zero(full_study):
    zeros = full_study.importance.assign(importance=0.0, importance_low=0.0, importance_high=0.0)
    section = render_section(replace(full_study, importance=zeros), "features")
    assert "No feature can be ranked" in section.paragraphs[0]
    assert not section.tables


@pytest.mark.parametrize("separates", [False, True])
def test_importance_has_caveat_unless_better_than_chance(full_study, separates):
    results = replace(full_study, results=full_study.results.assign(better_than_chance=separates))
    assert ("may be noise" in render_section(results, "features").text) != separates


def test_repeats_table_states_test_size(full_study):
    tested = full_study.predictions.query(
        "task == 'CN vs AD' and evaluation == 'repeats' and split == 1"
    )
    text = render_section(full_study, "performance").text
    assert f"each of which tests {tested['subject'].nunique()} subjects" in text


def test_importance_table_shows_effect_direction(full_study):
    rows = {row[0]: row[-1] for row in ReportPage(full_study).get_table("Feature importance")}
    assert rows["Left-Hippocampus"] == "smaller in AD"


def test_outdated_figures_are_deleted_and_user_files_kept(unsafe_study, tmp_path):
    shutil.copytree(unsafe_study.folder, tmp_path / "study")
    results = load_results(tmp_path / "study")
    (results.folder / "figures/user.png").touch()
    write_report(replace(results, permutations=pd.DataFrame()))
    assert not list(results.folder.glob("figures/*permutations*"))
    assert (results.folder / "figures/user.png").exists()


def test_checklist_links_only_to_existing_sections(full_study, unsafe_study):
    with_subgroups, without = (
        {row[1]: row[2] for row in ReportPage(r).get_table("The checklist")}
        for r in (full_study, unsafe_study)
    )
    item = "Performance in subgroups and centres"
    assert with_subgroups[item] == "Subgroups"
    assert with_subgroups["Performance on external data"] == without[item] == "yours to write"
