"""The joint model of a combined feature set."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from search import Study, load_model
from search.analysis.output import fit_split_model
from search.analysis.search_results import load_search_results
from search.planning.builder import build_plan
from search.report import write_report
from search.storage.directory import claim_directory
from tests.studies import make_data_options, run_in_process
from trials.model_selection.fold import Fold
from trials.model_selection.joint import create_fold

FEATURES = {"all": {"combine": ["mri", "clinical"]}, "mri": ["m*"], "clinical": ["years"]}
EVALUATION = {"outer": 4, "inner": 4, "repeats": 0, "importance": False}


def make_table(n_subjects, n_features, classes=("CN", "AD"), seed=0):
    """Return features that fall equally with the target and with `years`, which is unrelated."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_subjects) % len(classes) if classes else rng.normal(0, 0.5, n_subjects)
    years = rng.normal(size=n_subjects)
    values = -(y + 2 * years)[:, None] + rng.normal(size=(n_subjects, n_features))
    ids = [f"P{index}x" for index in range(n_subjects)]
    return (
        pd.DataFrame(values)
        .add_prefix("m")
        .assign(
            id=ids,
            subject=ids,
            years=70 + 5 * years,
            dx=np.take(classes, y) if classes else y,
            centre=rng.choice(["north", "south"], n_subjects),
        )
    )


def make_study(table, features=FEATURES, learner="lda", evaluation=EVALUATION, **options):
    data = make_data_options(table, features=features, **options)
    space = {"embeddings": ["none"], "classifiers": [learner]}
    return Study(data=data, space=space, evaluation=evaluation)


def test_one_covariate_adjusts_a_hundred_features(tmp_path):
    study = make_study(make_table(120, 100), evaluation=EVALUATION | {"importance": True})
    results = run_in_process(study, tmp_path)
    aucs = results.results.query("method == 'ensemble'").set_index("features")["auc"]
    assert aucs["mri"] < 0.7 < 0.95 < aucs["all"]
    assert set(results.comparisons.query("features == 'all'")["verdict"]) == {"helps"}
    weights = results.weights.query("features == 'all'").set_index("part")["final_weight"]
    assert weights["mri + clinical"] > 0.9
    new, model = make_table(400, 100, seed=1), load_model(tmp_path)
    assert roc_auc_score(new["dx"] == model.classes_[1], model.decision_function(new)) > 0.95
    write_report(results)
    assert "joint model of all parts" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("classes", "learner", "refit"),
    [
        (("CN", "AD"), "gaussian_svm", "all"),
        (("CN", "MCI", "AD"), "lda", None),
        ((), "ridge", None),
    ],
)
def test_saved_parts_reproduce_the_joint_scores(tmp_path, classes, learner, refit):
    table = make_table(90, 12, classes)
    features = FEATURES | {"mri": {"columns": ["m*"], "harmonize": True}}
    evaluation = EVALUATION | ({"refit": refit} if refit else {})
    options = {"site": "centre", "harmonize": False, "continuous": not classes}
    study = make_study(table, features, learner, evaluation, **options)
    if len(classes) > 2:
        study = Study(**dict(study) | {"tasks": [list(classes)]})
    plan = build_plan(study)
    run_in_process(study, tmp_path)
    with claim_directory(tmp_path, plan.cohort) as store:
        results = load_search_results(plan, store.results)[0]
    model = fit_split_model(plan, results, "ensemble", 0)
    assert model.card.weights["mri + clinical"] > 0.5
    new = plan.cohort.table.iloc[results.search.rows[results.problem.splits[0].test]]
    scores = sum(part.pipeline.score(part.layout.extract_features(new)) for part in model.parts)
    expected = results.select_candidates(["ensemble"], 0)[0].scores
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_each_part_keeps_its_corrections_and_has_the_same_total_variance():
    features = {
        "all": {"combine": ["adjusted", "raw"]},
        "adjusted": {"columns": ["m0", "m1", "m2"], "confounds": ["years"]},
        "raw": ["m3"],
    }
    plan = build_plan(make_study(make_table(60, 4), features))
    train, test = np.arange(50), np.arange(50, 60)
    joint = create_fold(plan.problems[0].dataset, train, test, 0)
    years = plan.cohort.table["years"].to_numpy()[plan.searches[0].rows[train]]
    correlations = np.corrcoef(years, joint.train_rows.T)[0, 1:]
    np.testing.assert_allclose(correlations[:3], 0, atol=1e-9)
    assert correlations[3] < -0.7
    np.testing.assert_allclose(joint.train_rows.var(axis=0), [2 / 3, 2 / 3, 2 / 3, 2])
    raw = Fold(plan.problems[2].dataset, train, test, 0)
    np.testing.assert_allclose(joint.test_rows[:, 3:], raw.test_rows * np.sqrt(2))


def test_joint_results_are_keyed_on_the_corrections_of_the_parts():
    table = make_table(40, 4)
    adjusted = FEATURES | {"mri": {"columns": ["m*"], "confounds": ["years"]}}
    first, second = (
        build_plan(make_study(table, sets)).searches[0] for sets in (FEATURES, adjusted)
    )
    assert first.get_result_key(0, 0, 0) != second.get_result_key(0, 0, 0)
