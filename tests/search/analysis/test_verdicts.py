"""The verdicts of studies on simulated cohorts with a known signal."""

import numpy as np
import pytest
from sklearn import metrics

from search import Study
from search.cohort.synthetic import make_subtypes_cohort
from search.wording.verdicts import describe_verdicts
from tests.studies import generate_table, make_data_options, run_in_process

LLE = {"neighbors": [10], "dimensions": [2, 4]}
SPACE = {"embeddings": {"none": {}, "lle": LLE}, "classifiers": ["lda"]}
FAST_EVALUATION = {"outer": 10, "repeats": 0, "importance": False}


def run_study(directory, table, space=SPACE, evaluation=FAST_EVALUATION, **data):
    output = run_in_process(
        Study(data=make_data_options(table, **data), space=space, evaluation=evaluation), directory
    )
    return output, " ".join(describe_verdicts(output, output.manifest.searches[0]))


def test_useful_embedding_gets_the_verdict_helps(tmp_path):
    table = generate_table((("CN", 80), ("AD", 80)), n_features=40, effect=0)
    table.loc[:79, "m0":"m19"] += np.where(np.arange(80) % 4, 1.0, -1.0)[:, None]
    output, text = run_study(tmp_path, table)
    (main,) = output.comparisons.query("main").itertuples()
    assert (main.method, main.baseline, main.verdict) == ("lle_ensemble", "none_ensemble", "helps")
    assert "LLE helps: +0." in text
    assert output.weights.set_index("part")["weight"]["lle"] > 0.7
    assert output.results.set_index("method")["beats_baseline"]["lle_ensemble"]


def test_lossy_embedding_gets_the_verdict_no_useful_gain(tmp_path):
    output, text = run_study(tmp_path, generate_table((("CN", 100), ("AD", 100)), 60, effect=1.3))
    assert "LLE adds nothing useful: −0." in text
    assert "The ensemble is better than chance (permutation p = 0.001)." in text
    assert output.comparisons.query("main")["people_to_decide"].isna().all()


def test_each_of_three_classes_has_its_own_auc(tmp_path):
    table = generate_table((("CN", 30), ("MCI", 30), ("AD", 30)), effect=2)
    output, text = run_study(tmp_path, table)
    rows = output.predictions.query("method == 'ensemble'")
    for name, row in output.classes.query("method == 'ensemble'").set_index("class").iterrows():
        assert row["auc"] == pytest.approx(
            metrics.roc_auc_score(rows["label"] == name, rows[f"score_{name}"])
        )
        assert row["auc_low"] < row["auc"] < row["auc_high"]
        assert f"{name} {row['auc']:.2f} (" in text


def test_empty_models_get_the_widest_interval(tmp_path):
    space = SPACE | {"classifiers": {"elastic_net": {"C": [1e-3], "l1_ratio": [1]}}}
    output, text = run_study(tmp_path, generate_table(effect=0), space)
    row = output.results.iloc[0]
    assert (row["auc_low"], row["auc_high"], row["empty_folds"]) == (0, 1, 1)
    assert not row["better_than_chance"]
    assert set(output.comparisons["verdict"]) == {"undecided"}
    assert "In 100% of the folds its model was empty" in text
    assert "would decide" not in text


def test_site_only_signal_is_not_better_than_chance(tmp_path):
    table = generate_table((("CN", 70), ("AD", 70)), effect=0)
    at_clinic = (table["dx"] == "AD") ^ (np.arange(140) % 7 == 0)
    table.loc[at_clinic, "m0":"m7"] += 1.5
    table["centre"] = np.where(at_clinic, "clinic", "campus")
    output, text = run_study(tmp_path, table, site="centre")
    row = output.results.iloc[0]
    assert row["auc_low"] > 0.6
    assert row["auc_within_sites_low"] < 0.5 < row["auc_within_sites_high"]
    assert not output.results.query("features == @row.features")["better_than_chance"].any()
    assert "Within centre, its AUC is 0." in text


def test_failing_candidate_does_not_abort_the_study(tmp_path):
    space = SPACE | {"classifiers": {"elastic_net": {"C": [0.1, 1e300], "l1_ratio": [0.5]}}}
    output, _ = run_study(
        tmp_path, generate_table(effect=1.5), space, FAST_EVALUATION | {"outer": 3}
    )
    failed = output.candidates.query("failed_folds > 0")
    assert set(failed["C"]) == {1e300}
    assert any("failed numerically" in notice for notice in output.manifest.notices)
    assert output.results["auc"][0] > 0.8


def test_regression_reports_metrics_and_an_unbiased_gap(tmp_path):
    table = generate_table((("CN", 150),)).drop(columns="dx")
    table["age"] = 60 + 6 * table["m0"] + np.random.default_rng(1).normal(0, 6, 150)
    output, text = run_study(tmp_path, table, SPACE | {"classifiers": ["ridge"]}, label="age")
    row, rows = output.results.iloc[0], output.predictions.query("method == 'ensemble'")
    assert row["r2"] == pytest.approx(metrics.r2_score(rows["label"], rows["predicted"]))
    assert row["mae"] == pytest.approx(abs(rows["label"] - rows["predicted"]).mean())
    assert all(row[f"{m}_low"] < row[m] < row[f"{m}_high"] for m in ("r2", "mae", "r"))
    assert (rows["predicted"] - rows["label"]).corr(rows["label"]) < -0.5
    assert abs(rows["gap"].corr(rows["label"])) < 0.1
    assert "is better than chance" in text


def test_combined_set_is_compared_with_each_part(tmp_path):
    table = generate_table((("CN", 250), ("AD", 250)), n_features=30, effect=1.2)
    features = {"all": {"combine": ["mri", "clinical"]}, "mri": ["m2*"], "clinical": ["m0", "m1"]}
    output, text = run_study(tmp_path, table, features=features)
    aucs = output.results.query("method == 'ensemble'").set_index("features")["auc"]
    assert aucs["all"] > aucs["clinical"] - 0.01
    assert "Adding clinical to mri helps: +0." in text
    assert "Adding mri to clinical brings nothing useful" in text


def test_embedding_helps_in_the_subtypes_cohort(tmp_path):
    table = make_subtypes_cohort().rename(columns={"diagnosis": "dx"})
    output, text = run_study(tmp_path, table)
    assert output.manifest.synthetic
    assert "LLE helps" in text


def test_model_that_misses_a_signal_is_not_better_than_chance(tmp_path):
    table = generate_table((("CN", 40), ("AD", 40)), effect=0)
    table.loc[:, "m1":"m7"] += 3 * np.random.default_rng(0).normal(size=(80, 1))
    table["m0"] += 1.5 * (table["dx"] == "AD")
    space = {"embeddings": {"pca": {"dimensions": 1}}, "classifiers": ["lda"]}
    _, text = run_study(tmp_path, table, space)
    assert "The features carry a signal" in text
    assert "is better than chance" not in text


def test_family_that_cannot_fit_the_repeats_has_missing_metrics(tmp_path):
    space = {"embeddings": {"lle": {"neighbors": 30, "dimensions": 2}}, "classifiers": ["lda"]}
    output, _ = run_study(tmp_path, generate_table(), space, {"repeats": 5})
    assert output.results.query("evaluation == 'repeats' and family == 'lle'")["auc"].isna().all()
    assert any("lle cannot be fitted" in notice for notice in output.manifest.notices)
    assert len(output.importance) == 8


def test_overfitting_custom_learner_scores_noise_near_chance(tmp_path):
    custom = {"gp": {"estimator": "sklearn.gaussian_process.GaussianProcessClassifier"}}
    table = generate_table((("CN", 15), ("AD", 15)), n_features=40, effect=0)
    space = {"embeddings": {"none": {}, "pca": {"dimensions": 2}}, "classifiers": custom}
    output, text = run_study(tmp_path, table, space, {"repeats": 0, "importance": False})
    assert output.results.set_index("method")["auc"]["none+gp"] < 0.75
    assert "over gp" in text
