"""Every type of study gets a complete report."""

import re
import shutil
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from search import Study, load_results, predict
from search.report import TARGET_REPORTS, write_report
from search.report.selection import build_wins_table, describe_grid_edges
from search.wording.targets import TARGET_WORDINGS
from tests.search.report.pages import (
    MINIMAL_SPACE,
    ReportPage,
    build_search_views,
    parse_number,
    read_figure_index,
    run_and_report,
)
from tests.studies import generate_table, make_data_options, run_in_process
from trials.targets import TARGET_TYPES

FAST_EVALUATION = {"outer": 3, "inner": 3, "repeats": 0}
FORMAT_1 = Path(__file__).parents[1] / "storage/format_1/study"


def add_sites(table):
    return table.assign(site=np.resize(["north", "south"], len(table)))


def test_every_target_type_is_registered_and_defines_the_same_macros():
    assert set(TARGET_REPORTS) == set(TARGET_WORDINGS) == set(TARGET_TYPES)
    templates = files("search.report") / "templates"
    sources = [(templates / t.template).read_text("utf-8") for t in TARGET_REPORTS.values()]
    signatures = [set(re.findall(r"macro (\w+\(.*?\))", source)) for source in sources]
    assert all(macros == signatures[0] for macros in signatures)


def test_regression_report(tmp_path):
    table = add_sites(generate_table((("CN", 40),), effect=0)).drop(columns="dx")
    table["years"] = 70 + 5 * table["m0"] + table["m7"]
    study = Study(
        data=make_data_options(
            table, label="years", site="site", features=["m0", "m1", "m2", "m3"]
        ),
        space={"embeddings": {"none": {}, "pca": {"dimensions": [1, 2]}}, "classifiers": ["ridge"]},
        evaluation=FAST_EVALUATION | {"repeats": 2},
    )
    results = run_and_report(study, tmp_path)
    page, row = ReportPage(results), results.results.iloc[0]
    assert f"R² of {row['r2']:.2f} (95% interval {row['r2_low']:.2f} to" in page.first_screen
    assert not {"AUC", "nan", "None", "Sensitivity"} & set(page.text.replace(".", " ").split())
    kinds = read_figure_index(results).groupby("kind")["shows_subjects"].all()
    assert {"subgroups", "importance", "dimensions", "inner_scores", "cohort_map"} <= set(
        kinds.index
    )
    assert kinds["predicted"]
    assert page.get_table("Feature importance")[1][::4] == ["m0", "larger at higher years"]
    assert "Mean gap" in page.get_table("in subgroups")[1]
    nested = results.predictions.query("features == 'selected' and method == 'ensemble'")
    nested = nested[nested["evaluation"] == "nested"].set_index("id")
    worst = (nested["predicted"] - nested["label"]).abs().idxmax()
    assert page.get_table("The largest errors")[1][0] == worst
    assert "r is of those less their fold's training mean" in page.methods
    assert "Its 90% range" in page.methods


def test_combined_set_shows_results_of_its_parts(tmp_path):
    features = {"whole": {"combine": ["mri", "basic"]}, "mri": ["m0", "m1"], "basic": ["m2"]}
    data = make_data_options(generate_table(effect=1.5), features=features)
    results = run_and_report(
        Study(data=data, space=MINIMAL_SPACE, evaluation=FAST_EVALUATION), tmp_path
    )
    page = ReportPage(results)
    basic = results.results.query("features == 'basic' and method == 'ensemble'").iloc[0]
    assert "Adding mri to basic" in page.first_screen
    assert f"“basic” alone gives {basic['auc']:.2f}" in page.first_screen
    weights = results.weights.query("features == 'whole'")
    shown = {
        row[0]: parse_number(row[1]) for row in page.get_table("The weight that each part")[2:]
    }
    assert shown == pytest.approx(
        dict(zip(weights["part"], 100 * weights["weight"], strict=True)), abs=0.51
    )
    section = page.text.partition("Which features matter")[2].partition("The final model")[0]
    assert f"“mri” has {shown['mri']:.0f}% of the blend's weight" in section
    assert "Feature importance in “mri”" in section
    first = results.importance.query("features == 'mri'").iloc[0]
    assert page.get_table("importance in “mri”")[1][:2] == [
        first.feature,
        f"{first.importance:.4f}",
    ]
    assert sum("Feature importance" in caption for caption in page.tables) == 1


def test_many_tasks_are_summarised_with_verdicts_in_their_sections(tmp_path):
    data = make_data_options(generate_table((("CN", 9), ("MCI", 9), ("AD", 9)), n_features=2))
    tasks = [["CN", "MCI"], ["CN", "AD"], ["MCI", "AD"]]
    results = run_and_report(
        Study(data=data, tasks=tasks, space=MINIMAL_SPACE, evaluation=FAST_EVALUATION), tmp_path
    )
    page, rows = ReportPage(results), results.results.query("method == 'ensemble'")
    assert f"better than chance in {rows['better_than_chance'].sum()} of them" in page.first_screen
    assert page.text.count("permutation p =") == 3
    assert "permutation p =" not in page.first_screen


def test_custom_estimators_are_shown_by_name(tmp_path):
    space = {
        "embeddings": {"axes": {"estimator": "sklearn.decomposition.PCA", "n_components": [2]}},
        "classifiers": {
            "lda": {"shrinkage": 0.5},
            "usual": {"estimator": "sklearn.naive_bayes.GaussianNB"},
        },
    }
    evaluation = FAST_EVALUATION | {"model": "search", "importance": False}
    results = run_and_report(
        Study(data=make_data_options(generate_table()), space=space, evaluation=evaluation),
        tmp_path,
    )
    page = ReportPage(results)
    assert [row[:2] for row in page.get_table("Does an embedding help")[1:]] == [
        ["Axes, blend", "Plain baseline, blend"],
        ["Ensemble", "Usual alone"],
        ["Axes, blend", "Usual alone"],
    ]
    assert ["Axes, blend", "Plain baseline, blend"] in [
        row[:2] for row in page.get_table("Every method")
    ]
    assert "in every fit but those of usual" in page.methods
    assert "on all subjects chose axes + " in page.text


def test_hyperparameter_wins_are_counted_under_their_step(tmp_path):
    space = {
        "embeddings": {"iso": {"estimator": "sklearn.manifold.Isomap", "n_neighbors": [15, 18]}},
        "classifiers": {
            "lda": {"shrinkage": 0.5},
            "knn": {
                "estimator": "sklearn.neighbors.KNeighborsClassifier",
                "n_neighbors": [3, 5],
                "weights": ["uniform", "distance"],
            },
        },
    }
    study = Study(data=make_data_options(generate_table()), space=space, evaluation=FAST_EVALUATION)
    results = run_in_process(study, tmp_path)
    # Each learner wins one fold, so the embedding's hyperparameter spans two columns.
    candidates = results.candidates
    wins = candidates.index.isin(
        candidates.query("embedding == 'iso'").drop_duplicates("classifier").index
    ).astype(int)
    candidates = candidates.assign(wins=wins, family_wins=wins)
    table = build_wins_table(build_search_views(replace(results, candidates=candidates))[0])
    assert [list(row.cells) for row in table.rows] == [
        ["Plain baseline", "cannot win", "–", "–"],
        ["Iso", "2 of 2", "n_neighbors", "15 (2), 18 (0)"],
        ["LDA", "1 of 2", "–", "–"],
        ["Knn", "1 of 2", "n_neighbors", "3 (1), 5 (0)"],
        ["", "", "weights", "distance (0), uniform (1)"],
    ]


def test_fixed_grid_has_no_edge_and_is_not_crossed(tmp_path):
    space = {"embeddings": ["none", "normal_scores"], "classifiers": ["lda"]}
    results = run_and_report(
        Study(data=make_data_options(generate_table()), space=space, evaluation=FAST_EVALUATION),
        tmp_path,
    )
    assert "crossed the features as they are with linear" in ReportPage(results).methods
    assert "It also tried normal scores" in ReportPage(results).methods
    edges = {}
    for family in ("none", "normal_scores"):
        wins = 3 * results.candidates.eval(f"embedding == '{family}' and shrinkage == 0.9")
        assert wins.any()
        candidates = results.candidates.assign(wins=wins, family_wins=wins)
        view = build_search_views(replace(results, candidates=candidates))[0]
        edges[family] = list(describe_grid_edges(view))
    assert "LDA (shrinkage = 0.9, its largest)" in edges["none"][0]
    assert edges["normal_scores"] == []


def test_single_saved_model_is_compared_with_its_nested_estimate(tmp_path):
    table, new = (generate_table((("CN", 30),), seed=seed) for seed in (0, 1))
    table, new = (frame.assign(dx=frame["m0"] + frame.pop("m7")) for frame in (table, new))
    space = {"embeddings": ["none"], "classifiers": {"ridge": {}, "lab": Ridge(alpha=3)}}
    study = Study(
        data=make_data_options(table), space=space, evaluation=FAST_EVALUATION | {"model": "search"}
    )
    results = run_in_process(study, tmp_path)
    new[["id", "subject"]] = "new" + new[["id", "subject"]]
    predict(tmp_path, new, mlflow=False)
    distinct_r2 = np.where(results.results["method"] == "search", 0.11, 0.22)
    write_report(replace(results, results=results.results.assign(r2=distinct_r2)))
    page = ReportPage(results)
    assert "expected an R² of 0.11" in page.text
    assert "The final model was the single best candidate" in page.methods
    assert "lab (Ridge(alpha=3))" in page.methods
    assert "The custom estimators (lab) had at most five inner folds" in page.methods
    assert "lab was centred" not in page.methods


def test_external_validation_is_shown_by_site(tmp_path):
    data = make_data_options(add_sites(generate_table()), site="site")
    results = run_and_report(
        Study(data=data, space=MINIMAL_SPACE, evaluation=FAST_EVALUATION), tmp_path
    )
    assert "External validation" not in ReportPage(results).text
    new = add_sites(generate_table(seed=1))
    new[["id", "subject"]] = "new" + new[["id", "subject"]]
    auc = predict(tmp_path, new, mlflow=False).validation["auc"].iloc[0]
    write_report(results)
    page = ReportPage(results)
    assert f"has an AUC of {auc:.2f}" in page.first_screen
    rows = [row[:2] for row in page.get_table("Validation 1")[2:]]
    assert rows == [["Everyone", "36"], ["site: north", "18"], ["site: south", "18"]]
    assert {"validation_roc", "validation_sites"} <= set(read_figure_index(results)["kind"])


def test_format_1_directory_keeps_its_numbers_and_methods(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "study")
    results = load_results(tmp_path / "study")
    write_report(results)
    page = ReportPage(results)
    assert "AUC of 0.76 (95% interval 0.32 to 1.00)" in page.first_screen
    assert page.get_table("Nested 3-fold")[1][:3] == [
        "Single best candidate",
        "0.760",
        "0.321 to 1.000",
    ]
    assert set(read_figure_index(results)["kind"]) == {
        "summary", "cohort_map", "profiles", "roc_families", "roc", "confusion", "inner_scores",
        "importance", "metric_weights", "calibration",
    }  # fmt: skip
    # The points that the first release drew.
    points = results.calibration.query("task == 'CN vs AD' and features == 'lle'")
    expected = [[0.196295, 0.142857], [0.487543, 0.428571], [0.782634, 1.0]]
    np.testing.assert_allclose(points[["probability", "observed"]], expected, atol=1e-6)
    for phrase in ("2 times the standard error", "averaged the best 4, or all", "in five blocks"):
        assert phrase in page.methods
    assert not any(phrase in page.methods for phrase in ("blended", "any association", "ordinary"))
