"""The tables of a study directory, checked against its predictions with scikit-learn."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

from search import Study, StudyError, load_results
from search.analysis.performance import build_results_table
from search.config.study import read_study
from search.planning.builder import build_plan
from search.runner import run_rounds
from search.terminal import Terminal
from tests.studies import (
    IN_PROCESS_EXECUTOR,
    SMALL_SPACE,
    generate_table,
    make_data_options,
    run_in_process,
)

LDA = {"lda": {"shrinkage": [0.5]}}
NO_EMBEDDING_SPACE = {"embeddings": ["none"], "classifiers": LDA}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    table = generate_table((("CN", 18), ("MCI", 15), ("AD", 14)), visits=2)
    study = Study(
        data=make_data_options(
            table, features={"every": ["m*"], "one": {"columns": "m7", "space": NO_EMBEDDING_SPACE}}
        ),
        tasks=[["CN", "AD"], ["CN", "MCI", "AD"]],
        space=SMALL_SPACE,
        evaluation={"outer": 4, "inner": 3, "repeats": 5, "learning_curve": {"shares": [0.6]}},
    )
    return run_in_process(study, tmp_path_factory.mktemp("study"))


def compute_expected_metrics(rows):
    if rows["score"].notna().all():
        auc = metrics.roc_auc_score(rows["label"] == "AD", rows["score"])
    else:
        classes = set(rows["label"])
        auc = np.mean(
            [metrics.roc_auc_score(rows["label"] == k, rows[f"score_{k}"]) for k in classes]
        )
    balanced = metrics.balanced_accuracy_score(rows["label"], rows["predicted"])
    return auc, metrics.accuracy_score(rows["label"], rows["predicted"]), balanced


def test_results_match_metrics_of_the_predictions(output):
    keys = ["task", "features", "method", "evaluation"]
    results = output.results.set_index(keys)
    groups = output.predictions.groupby(keys)
    assert len(results) == groups.ngroups == 2 * 2 * (27 + 5)
    for key, rows in groups:
        parts = [split for _, split in rows.groupby("split")] if key[3] == "repeats" else [rows]
        expected = np.mean([compute_expected_metrics(part) for part in parts], axis=0)
        actual = results.loc[key]
        assert tuple(actual[["auc", "accuracy", "balanced_accuracy"]]) == pytest.approx(expected)
        assert actual["auc_low"] <= actual["auc"] <= actual["auc_high"]
        assert actual["rows"] == 2 * actual["subjects"]
        assert key[3] == "repeats" or rows["id"].nunique() == len(rows) == actual["rows"]


def test_repeats_are_compared_with_the_nadeau_bengio_test(output):
    query = "task == 'CN vs AD' and features == 'every'"
    aucs = output.repeats.query(query).pivot(index="split", columns="method", values="auc")
    rows = output.comparisons.query(f"{query} and baseline_features == 'every'").set_index("method")
    assert rows.loc["lle+svm", "baseline"] == "none+svm"
    gains = aucs["lle+svm"] - aucs["none+svm"]
    t = gains.mean() / np.sqrt((1 / 5 + 7 / 25) * gains.var())
    assert rows.loc["lle+svm", "p_nadeau_bengio"] == pytest.approx(stats.t.sf(t, 4))
    assert rows["p_holm"].min() == pytest.approx(min(1, rows["p_nadeau_bengio"].min() * len(rows)))


def test_other_feature_sets_are_compared_with_the_reference(output):
    (row,) = output.comparisons.query(
        "task == 'CN vs AD' and baseline_features == 'one'"
    ).itertuples()
    assert (row.features, row.method, row.baseline) == ("every", "ensemble", "ensemble")
    assert row.auc_gain > 0.2


def test_win_counts_and_learning_curve_are_consistent(output):
    assert (output.candidates.groupby(["task", "features"])["wins"].sum() == 4).all()
    keys = ["task", "features", "method"]
    full = output.learning_curve.query("share == 1").set_index(keys)
    nested = output.results.query("evaluation == 'nested'").set_index(keys)
    pd.testing.assert_series_equal(full["auc"], nested["auc"])
    subsampled = output.learning_curve.query("share == 0.6").set_index(keys)
    assert (subsampled["training_subjects"] / full["training_subjects"]).between(0.55, 0.65).all()


def test_informative_features_rank_first(output):
    for table in (output.importance, output.metric_weights):
        ranked = table.query("task == 'CN vs AD' and features == 'every'")["feature"]
        assert set(ranked[:2]) == {"m0", "m1"}


def test_moved_directory_keeps_its_identity_and_results(output, tmp_path):
    moved = output.folder.rename(tmp_path / "moved")
    try:
        assert str(output.folder) not in (moved / "study.yaml").read_text()
        assert build_plan(read_study(moved / "study.yaml")).identity == output.manifest.identity
        pd.testing.assert_frame_equal(load_results(moved).results, output.results)
    finally:
        moved.rename(output.folder)


@pytest.mark.parametrize(("effect", "significant"), [(0, False), (2, True)])
def test_permutation_test_decides_better_than_chance(tmp_path, effect, significant):
    evaluation = {"outer": 4, "inner": 3, "repeats": 0, "permutations": 39}
    study = Study(
        data=make_data_options(generate_table(effect=effect)),
        space=NO_EMBEDDING_SPACE,
        evaluation=evaluation,
    )
    output = run_in_process(study, tmp_path)
    null, row = output.permutations.query("method == 'ensemble'")["auc"], output.results.iloc[0]
    assert len(null) == 39
    assert abs(null.mean() - 0.5) < 0.08
    assert row["permutation_p"] == pytest.approx((1 + (null >= row["auc"]).sum()) / 40)
    assert row["better_than_chance"] == significant


def test_selection_on_reported_scores_is_measured_as_optimism(tmp_path):
    space = {"embeddings": {"lle": {"neighbors": [5, 7, 9, 12], "dimensions": range(1, 7)}}}
    optimism = []
    for seed in range(6):
        study = Study(
            data=make_data_options(generate_table(effect=0, seed=seed)),
            space=space | {"classifiers": LDA},
            evaluation={"repeats": 0, "importance": False, "paper": {"threshold": "otsu"}},
        )
        rows = run_in_process(study, tmp_path / str(seed)).results.query("method == 'search'")
        nested, paper = rows.itertuples()
        assert (nested.optimistic, paper.optimistic, paper.evaluation) == (False, True, "paper")
        assert paper.auc_optimism == pytest.approx(paper.auc - nested.auc)
        optimism.append(paper.auc_optimism)
    assert np.mean(optimism) > 0.05


def test_splitting_by_row_is_measured_as_optimism(tmp_path):
    table = generate_table(n_features=40, effect=0, visits=3)
    table.loc[:4, "m3"] = np.nan
    paper = {"scores": "repeats", "split_by": "row", "complete_rows": True}
    study = Study(
        data=make_data_options(table),
        space=NO_EMBEDDING_SPACE,
        evaluation={"test_size": 5, "paper": paper},
    )
    output = run_in_process(study, tmp_path)
    row = output.results.query("evaluation == 'paper'").iloc[0]
    assert row["rows"] == len(table) - 5
    assert row["auc_optimism"] > 0.3
    tested = output.predictions.query("method == 'search' and split == 1")[
        "evaluation"
    ].value_counts()
    assert (tested["paper"], tested["repeats"]) == (10, 30)


def test_site_only_signal_is_reported_and_removed_by_harmonization(tmp_path):
    rng = np.random.default_rng(0)
    table = generate_table((("CN", 100), ("AD", 100)), n_features=12, effect=0)
    at_clinic = (table["dx"] == "AD") ^ (rng.random(len(table)) < 0.15)
    table["centre"] = np.where(at_clinic, "clinic", "campus")
    table.loc[at_clinic, "m0":"m11"] += rng.normal(0, 1.5, 12)

    def run_nested(harmonize):
        data = make_data_options(table, site="centre", harmonize=harmonize)
        study = Study(
            data=data, space=NO_EMBEDDING_SPACE, evaluation={"repeats": 0, "importance": False}
        )
        output = run_in_process(study, tmp_path / str(harmonize))
        assert any("centre" in notice for notice in output.manifest.notices)
        return output.results.query("method == 'search'").set_index("features")

    raw, harmonised = run_nested(False), run_nested(True)
    assert raw["auc"].iloc[0] > 0.75
    assert harmonised.loc["confounds", "auc"] > 0.7
    assert harmonised["auc_low"].iloc[0] < 0.5 < harmonised["auc_high"].iloc[0]


def plan_four_sites(seed, effect):
    """Return a plan whose sites differ in feature means and in class proportions."""
    rng = np.random.default_rng(seed)
    table = generate_table((("CN", 60), ("AD", 60)), effect=effect, seed=seed)
    site = np.concatenate([np.repeat(range(4), n) for n in ([24, 18, 12, 6], [6, 12, 18, 24])])
    table.loc[:, "m0":"m7"] += rng.normal(size=(4, 8))[site]
    data = make_data_options(table.assign(centre=[f"c{code}" for code in site]), site="centre")
    evaluation = {"outer": "site", "repeats": 0, "importance": False}
    return build_plan(Study(data=data, space=NO_EMBEDDING_SPACE, evaluation=evaluation))


def run_search(plan):
    store = SimpleNamespace(results={})
    store.add_trial = lambda results, _: store.results.update(results)
    return run_rounds(plan, store, IN_PROCESS_EXECUTOR, Terminal(quiet=True))[0]


def test_site_differences_do_not_inflate_the_false_positive_rate():
    def get_ensemble_row(seed, effect):
        plan = plan_four_sites(seed, effect)
        results = run_search(plan)
        results.methods = {"ensemble": results.methods["ensemble"]}
        return build_results_table(results, plan.cohort, pd.DataFrame()).iloc[0]

    noise = pd.DataFrame([get_ensemble_row(seed, effect=0) for seed in range(100)])
    assert noise["better_than_chance"].mean() <= 0.07
    assert (noise["auc_low"] > 0.5).mean() <= 0.07
    assert get_ensemble_row(0, effect=3)["better_than_chance"]
    problem = plan_four_sites(0, effect=0).problems[0]
    labels = [problem.permute_target(index).values for index in (0, 1)]
    np.testing.assert_array_equal(*(np.bincount(problem.sites, values) for values in labels))
    assert (labels[0] != labels[1]).any()


def test_a_family_that_was_never_fitted_has_no_result(tmp_path):
    table = generate_table(n_features=2).assign(m2=lambda t: t.m0 + t.m1, m3=lambda t: t.m0 - t.m1)

    def make_study(**embeddings):
        space = {"embeddings": embeddings, "classifiers": LDA}
        return Study(data=make_data_options(table), space=space, evaluation={"outer": 3})

    output = run_in_process(make_study(none={}, pca={"dimensions": 4}), tmp_path / "some")
    assert set(output.results["method"]) == {
        "search",
        "ensemble",
        "none",
        "none_ensemble",
        "none+lda",
    }
    assert "pca is left out" in output.manifest.notices[-1]
    with pytest.raises(StudyError, match="No candidate could be fitted"):
        run_in_process(make_study(pca={"dimensions": 4}), tmp_path / "none")


def test_edited_study_file_is_backed_up_and_does_not_change_results(tmp_path):
    data = make_data_options(generate_table(effect=3), include=["m0", "m1"])
    study = Study(data=data, space=NO_EMBEDDING_SPACE, evaluation={"outer": 3})
    results = run_in_process(study, tmp_path).results
    assert (results["auc_low"] < 0.99).all()  # even where every repeat has an AUC of 1
    run_in_process(study, tmp_path)
    assert not list(tmp_path.glob("backups/study-*"))
    edited = (tmp_path / "study.yaml").read_text().replace("seed: 0", "seed: 7")
    (tmp_path / "study.yaml").write_text(edited)
    assert load_results(tmp_path).study.seed == 0
    run_in_process(study, tmp_path)
    assert [path.read_text() for path in tmp_path.glob("backups/study-*")] == [edited]

    manifest = tmp_path / "manifest.json"
    text = re.sub(r'"format_version": \d+', '"format_version": 99', manifest.read_text())
    manifest.write_text(text)
    with pytest.raises(StudyError, match="later neurofold"):
        run_in_process(study, tmp_path)
