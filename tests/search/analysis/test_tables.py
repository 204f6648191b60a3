"""The supplementary tables, checked against direct computations from the input."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import brier_score_loss, precision_score, recall_score, roc_auc_score

from search import Study
from search.analysis import TARGET_ANALYSES
from search.analysis.classification import compute_held_out_probabilities
from search.analysis.description import describe_cohort
from search.analysis.variables import bin_into_tertiles
from search.cohort.synthetic import synthetic_cohort
from search.planning.builder import build_plan
from search.storage.results import get_table_names
from tests.studies import generate_table, make_data_options, run_in_process
from trials.model_selection.selection import HeldOutScores
from trials.model_selection.splits import make_outer_splits
from trials.targets import TARGET_TYPES

SPACE = {"embeddings": ["none"], "classifiers": {"lda": {"shrinkage": 0.5}}}
FAST_EVALUATION = {"outer": 3, "inner": 3, "repeats": 0}


@pytest.fixture(scope="module")
def table():
    table = generate_table((("CN", 40), ("AD", 22), ("other", 6)), n_features=4)
    rng = np.random.default_rng(1)
    table["m1"] *= -1
    table["age"] = (70 + 4 * (table["dx"] == "AD") + 5 * rng.normal(size=len(table))).round(1)
    table["sex"], table["site"] = rng.choice(["F", "M"], len(table)), ["a", "b"] * 34
    table["usable"] = np.where(table.index < 3, "no", "yes")
    table.loc[3, "dx"] = None
    table.loc[[5, 45, 46, 66], "m3"] = np.nan
    table.loc[7, "sex"] = None
    return table


@pytest.fixture(scope="module")
def used(table):
    return table[4:62].set_index("id")


def make_study(table, **sections):
    features = {"plain": ["m*"], "adjusted": {"columns": ["m*"], "confounds": ["age"]}}
    data = make_data_options(table, site="site", where={"usable": "yes"}, features=features)
    evaluation = FAST_EVALUATION | {"repeats": 3}
    return Study(data=data, tasks=[["CN", "AD"]], space=SPACE, evaluation=evaluation, **sections)


@pytest.fixture(scope="module")
def results(table, tmp_path_factory):
    study = make_study(table, report={"prevalence": [22 / 58, 0.05]})
    return run_in_process(study, tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def nested(results, used):
    rows = results.predictions.query("features == 'plain' and method == 'ensemble'")
    return rows[rows["evaluation"] == "nested"].join(used[["age", "sex", "site"]], on="id")


def test_every_target_type_has_an_analysis():
    assert TARGET_ANALYSES.keys() == TARGET_TYPES.keys()


def test_flow_accounts_for_every_row(results, table, used):
    flow = results.flow
    totals = (
        flow[flow["stage"].ne("analysed") | flow["class"].isna()].groupby("stage")["rows"].sum()
    )
    assert dict(totals) == {
        "read": len(table),
        "excluded": 4,
        "eligible": 64,
        "unused": 6,
        "analysed": 58,
    }
    by_site = flow.dropna(subset="site").set_index(["class", "site"])["subjects"]
    assert dict(by_site) == dict(used.value_counts(["dx", "site"]))


def test_missing_values_are_counted_in_used_rows(results):
    actual = results.missing.set_index("column")[
        ["is_feature", "missing", "missing_CN", "missing_AD"]
    ]
    assert actual.T.to_dict("list") == {"m3": [True, 3, 1, 2], "sex": [False, 1, 1, 0]}


def test_probabilities_match_predicted_classes_and_brier_score(results, nested):
    predictions = results.predictions
    np.testing.assert_allclose(predictions["probability_CN"] + predictions["probability_AD"], 1)
    assert ((nested["probability_AD"] > 22 / 58) == (nested["predicted"] == "AD")).all()
    brier = brier_score_loss(nested["label"] == "AD", nested["probability_AD"])
    assert results.results["brier"].iloc[0] == pytest.approx(brier)


def test_held_out_labels_do_not_affect_probabilities_of_their_fold():
    rng, labels = np.random.default_rng(0), np.arange(30) % 2
    scores = (labels - 0.5 + rng.normal(size=30))[:, None]
    splits = make_outer_splits(np.arange(30) // 10)
    selections = [
        SimpleNamespace(
            scores=scores[s.test],
            inner_scores=scores[s.train],
            offset=0.0,
            balancing_shift=0.0,
            link=None,
        )
        for s in splits
    ]
    prevalence = np.array([0.5, 0.5])
    before = compute_held_out_probabilities(HeldOutScores(splits, selections), labels, prevalence)
    labels[:10] = 1 - labels[:10]
    after = compute_held_out_probabilities(HeldOutScores(splits, selections), labels, prevalence)
    np.testing.assert_allclose(before[:10], after[:10], atol=1e-9)
    assert np.abs(before - after).max() > 0.01


def test_rate_intervals_contain_wilson_intervals(results, nested):
    row = results.results.iloc[0]
    for name, label in (("sensitivity", "AD"), ("specificity", "CN")):
        is_correct = nested.loc[nested["label"] == label, "predicted"] == label
        low, high = stats.binomtest(is_correct.sum(), len(is_correct)).proportion_ci(
            method="wilson"
        )
        assert low - 0.1 < row[f"{name}_low"] <= low
        assert high <= row[f"{name}_high"] < high + 0.1


def test_predictive_values_and_net_benefit_match_counts_at_cohort_prevalence(results, nested):
    observed, rare = results.predictive_values.query("features == 'plain'").itertuples()
    label_pair = nested["label"], nested["predicted"]
    assert observed.ppv == pytest.approx(precision_score(*label_pair, pos_label="AD"))
    assert observed.npv == pytest.approx(precision_score(*label_pair, pos_label="CN"))
    assert rare.ppv_low < rare.ppv < rare.ppv_high < observed.ppv
    odds = nested["probability_AD"] / nested["probability_CN"]
    for row in results.net_benefit[9:99:20].itertuples():
        cost = row.threshold / (1 - row.threshold)
        treated = nested.loc[odds >= cost, "label"]
        assert row.net_benefit == pytest.approx(
            ((treated == "AD").sum() - cost * (treated == "CN").sum()) / 58
        )
        assert row.act_on_all == pytest.approx((22 - cost * 36) / 58)


def test_subgroup_metrics_match_scikit_learn(results, nested):
    actual = results.subgroups.query("features == 'plain'")
    assert dict(actual.groupby("variable")["subjects"].sum()) == {"age": 58, "sex": 58, "site": 58}
    for row in actual.dropna(subset="level").itertuples():
        values = nested[row.variable]
        mask = (
            values.between(*map(float, row.level.split(" to ")))
            if row.kind == "age"
            else values == row.level
        )
        members = nested[mask]
        assert row.auc == pytest.approx(roc_auc_score(members["label"] == "AD", members["score"]))
        assert row.sensitivity == pytest.approx(
            recall_score(members["label"], members["predicted"], pos_label="AD")
        )


def test_tertiles_keep_ties_together_and_missing_values_missing():
    assert (
        list(bin_into_tertiles(pd.Series([1, 1, 1, 1, 2, 9, np.nan]))[:-1])
        == ["1"] * 4 + ["2 to 9"] * 2
    )
    assert bin_into_tertiles(pd.Series([1, 2, np.nan])).isna().tolist() == [False, False, True]


def test_confounds_report_their_auc_and_the_sets_that_remove_them(results, used):
    actual = results.confounds.set_index("variable")
    assert dict(actual["removed_from"].fillna("")) == {"age": "adjusted", "sex": "", "site": ""}
    assert actual.loc["age", "auc"] == pytest.approx(roc_auc_score(used["dx"] == "AD", used["age"]))


def test_effect_is_signed_cohens_d(results, used):
    effects = results.importance.query("features == 'plain'").set_index("feature")["effect"]
    assert effects["m1"] < 0 < effects["m0"]
    t = stats.ttest_ind(*(used.loc[used["dx"] == name, "m1"] for name in ("AD", "CN"))).statistic
    assert effects["m1"] == pytest.approx(t * np.sqrt(1 / 22 + 1 / 36))


def test_misclassified_subjects_are_counted_over_folds_and_repeats(results):
    rows = results.predictions.query("features == 'plain' and method == 'ensemble'")
    error_counts = rows[rows["label"] != rows["predicted"]]["subject"].value_counts()
    actual = results.misclassified.query("features == 'plain'").set_index("subject")
    assert dict(actual["wrong"]) == dict(error_counts)
    assert (actual["wrong"] / actual["tested"]).is_monotonic_decreasing


def test_report_options_do_not_change_the_identity(table):
    report = {"prevalence": 0.1, "class_names": {"AD": "ill"}}
    assert (
        build_plan(make_study(table, report=report)).identity
        == build_plan(make_study(table)).identity
    )


def test_regression_subgroups_have_t_intervals_and_effects_are_correlations(table, tmp_path):
    data = make_data_options(table, label="age", site="site", features=["m0", "m1"])
    space = {"embeddings": ["none"], "classifiers": ["ridge"]}
    results = run_in_process(Study(data=data, space=space, evaluation=FAST_EVALUATION), tmp_path)
    rows = results.predictions.query("features == 'selected' and method == 'ensemble'")
    gaps = rows.loc[rows["id"].isin(table.query("site == 'a'")["id"]), "gap"]
    row = results.subgroups.query("level == 'a'").iloc[0]
    expected = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (row["gap_low"], row["gap_high"]) == pytest.approx(tuple(expected))
    effect = results.importance.query("feature == 'm0'")["effect"].item()
    assert effect == pytest.approx(table["m0"].corr(table["age"]))


@pytest.mark.parametrize("head_size", [False, True])
def test_example_volumes_are_adjusted_for_head_size(head_size):
    table = synthetic_cohort(sizes={"CN": 30, "AD": 30})
    volumes = [*table.filter(regex="^(Left|Right)-"), "eTIV"]
    table[volumes] = table[volumes].mul(np.random.default_rng(0).uniform(0.7, 1.3, 60), axis=0)
    data = make_data_options(
        table, label="diagnosis", features=["Left-*", "Right-*"], head_size=head_size
    )
    profiles = describe_cohort(
        build_plan(Study(data=data, space=SPACE, evaluation=FAST_EVALUATION))
    )["profiles"]
    assert set(profiles["adjusted_for"]) == {"eTIV" if head_size else "overall size"}
    table = table.set_index("id")
    overall = np.median(stats.zscore(table[profiles["feature"].unique()]), axis=1)
    size = table["eTIV"] if head_size else overall
    line = stats.linregress(size, table["Left-Putamen"])
    residuals = table["Left-Putamen"] - line.intercept - line.slope * size
    actual = profiles.query("feature == 'Left-Putamen'").set_index("id")["z"]
    np.testing.assert_allclose(actual, (residuals / residuals.std())[actual.index], atol=1e-6)


def test_manual_documents_every_table_and_column(results):
    manual = (Path(__file__).parents[3] / "docs/results.md").read_text(encoding="utf-8")
    for name in get_table_names():
        assert f"{name}.csv" in manual
        columns = getattr(results, name).columns.drop("shrinkage", errors="ignore")
        for column in columns.astype(str).str.replace("_(CN|AD)$", "_CLASS", regex=True):
            assert f"`{column}`" in manual or f"`{re.sub('_(low|high|sd)$', '', column)}`" in manual
