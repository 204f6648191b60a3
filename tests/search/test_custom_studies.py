"""Studies of custom estimators give scikit-learn's predictions, in the tables and the model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import StackingClassifier, StackingRegressor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from search import SearchClassifier, SearchRegressor, Study, StudyError, load_model, predict
from search.analysis.output import fit_split_model
from search.analysis.search_results import load_search_results
from search.api.classifier import _load_pyfunc
from search.planning.builder import build_plan
from search.storage.directory import claim_directory
from search.storage.migrations import SHIFTED_ESTIMATOR_NOTICE, read_document, upgrade_manifest
from search.wording.procedures import get_procedure
from search.wording.verdicts import describe_gains
from tests.studies import generate_table, make_data_options, run_in_process

TABLE = generate_table((("A", 32), ("B", 13)), n_features=4)
FEATURES = TABLE.filter(regex="^m")
FORMAT_2 = Path(__file__).with_name("storage") / "format_2"


def make_study(table, learners, embeddings="none", **options):
    return Study(
        data=make_data_options(table, **options),
        tasks=None if "continuous" in options else [sorted(set(table["dx"]))],
        space={"embeddings": embeddings, "classifiers": learners},
        evaluation={"outer": 3, "inner": 3, "repeats": 0, "importance": False},
    )


def run_study(directory, *arguments, **options):
    return run_in_process(make_study(*arguments, **options), directory)


def get_predictions(results, method, table):
    """Return the method's held-out rows in the order of `table`, and their splits."""
    rows = results.predictions.query("method == @method").set_index("id").loc[table["id"]]
    return rows, PredefinedSplit(rows["split"])


def test_regressor_equals_scikit_learn(tmp_path):
    table = TABLE.drop(columns="dx").assign(age=60 + 9 * TABLE["m0"] ** 2)
    results = run_study(
        tmp_path, table, {"knn": KNeighborsRegressor()}, label="age", continuous=True
    )
    expected, y = make_pipeline(StandardScaler(), KNeighborsRegressor()), table["age"]
    rows, splits = get_predictions(results, "ensemble", table)
    np.testing.assert_allclose(
        rows["predicted"], cross_val_predict(expected, FEATURES, y, cv=splits), 1e-5
    )
    np.testing.assert_allclose(
        load_model(tmp_path).predict(FEATURES), expected.fit(FEATURES, y).predict(FEATURES)
    )


@pytest.mark.parametrize("sizes", [(32, 13), (24, 12, 9)])
def test_classifier_equals_scikit_learn(tmp_path, sizes):
    table = generate_table(tuple(zip("ABC", sizes, strict=False)), n_features=4)
    X, y = table.filter(regex="^m"), table["dx"]
    estimator = KNeighborsClassifier(5) if len(sizes) == 2 else GaussianNB()
    results = run_study(tmp_path, table, {"usual": estimator})
    expected = make_pipeline(StandardScaler(), estimator)
    rows, splits = get_predictions(results, "none+usual", table)
    probabilities = cross_val_predict(expected, X, y, cv=splits, method="predict_proba")
    np.testing.assert_allclose(rows.filter(like="probability_"), probabilities, atol=1e-5)
    assert list(rows["predicted"]) == list(cross_val_predict(expected, X, y, cv=splits))
    if len(sizes) == 2:
        auc = roc_auc_score(y, probabilities[:, 1])
        np.testing.assert_allclose(results.results["auc"], auc, atol=1e-5)
    expected.fit(X, y)
    search = SearchClassifier({"embeddings": "none", "classifiers": {"usual": estimator}})
    for model in (load_model(tmp_path), search.fit(X, y)):
        np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-9)
        assert list(model.predict(X)) == list(expected.predict(X))


def test_own_probabilities_move_to_a_prevalence_and_the_text_says_so(tmp_path):
    results = run_study(tmp_path, TABLE, {"usual": GaussianNB()})
    expected = make_pipeline(StandardScaler(), GaussianNB(priors=[0.9, 0.1]))
    prediction = predict(tmp_path, TABLE, prevalence=0.1, validation=False)
    np.testing.assert_allclose(
        prediction.predictions.filter(like="probability_"),
        expected.fit(FEATURES, TABLE["dx"]).predict_proba(FEATURES),
        atol=1e-9,
    )
    assert "own, adjusted for the requested prevalence" in " ".join(prediction.notices)
    assert "classes were the estimator's own" in get_procedure(results, "calibration")


def test_decision_function_is_kept_and_calibrated():
    search = SearchClassifier({"embeddings": "none", "classifiers": {"usual": SVC(C=0.2)}})
    search.fit(FEATURES, TABLE["dx"])
    expected = make_pipeline(StandardScaler(), SVC(C=0.2)).fit(FEATURES, TABLE["dx"])
    np.testing.assert_allclose(
        search.decision_function(FEATURES), expected.decision_function(FEATURES)
    )
    assert search.predict_proba(FEATURES)[:, 1].mean() == pytest.approx(13 / 45, abs=0.1)


def test_ensemble_is_compared_with_each_custom_estimator(tmp_path):
    embeddings = {"none": {}, "scaled": StandardScaler()}
    results = run_study(tmp_path, TABLE, {"lda": {}, "bayes": GaussianNB()}, embeddings)
    rows = results.comparisons.query("method == 'ensemble' and main").set_index("baseline")
    auc = results.results.set_index("method")["auc"]
    assert list(rows.index) == ["none+bayes", "scaled_ensemble"]
    np.testing.assert_allclose(rows["auc_gain"], auc["ensemble"] - auc[rows.index], atol=1e-5)
    sentences = describe_gains(results, results.manifest.searches[0])
    about_ensemble = [text for text in sentences if text.startswith("The ensemble")]
    assert "over bayes" in about_ensemble[0]
    assert "over scaled" in about_ensemble[1]


def test_stacking_with_the_default_final_estimator_is_accepted():
    for search_class, estimator, y in (
        (SearchClassifier, StackingClassifier([("a", GaussianNB())], cv=2), TABLE["dx"]),
        (SearchRegressor, StackingRegressor([("a", KNeighborsRegressor())], cv=2), TABLE["m0"]),
    ):
        search = search_class({"embeddings": "none", "classifiers": {"stack": estimator}}, inner=2)
        expected = make_pipeline(StandardScaler(), estimator).fit(FEATURES, y)
        method = "predict_proba" if search_class is SearchClassifier else "predict"
        actual = getattr(search.fit(FEATURES, y), method)(FEATURES)
        np.testing.assert_allclose(actual, getattr(expected, method)(FEATURES), atol=1e-6)


def test_shifted_model_of_format_2_keeps_its_scores_and_asks_for_a_rerun():
    """Release 0.2.0 saved this model and the next from generated data, under scikit-learn 1.7.2."""
    directory = FORMAT_2 / "logistic_scikit_learn_1_7"
    with pytest.warns(UserWarning, match="Run the study again to remove the shift") as caught:
        model = _load_pyfunc(str(directory))
    assert len(caught) == 1
    expected = pd.read_csv(directory / "expected.csv")
    np.testing.assert_allclose(
        model.predict(expected.drop(columns="score"))["score"], expected["score"]
    )


def test_incompatible_model_names_its_scikit_learn_version():
    with pytest.raises(StudyError, match=r"saved with scikit-learn==1\.7\.2.* run its study again"):
        _load_pyfunc(str(FORMAT_2 / "forest_scikit_learn_1_7"))


def test_results_of_format_2_state_the_shift_only_with_a_custom_learner():
    manifest = read_document(FORMAT_2 / "quantity" / "manifest.json")
    manifest["study"]["space"] = {"classifiers": {"ridge": {}}}
    assert SHIFTED_ESTIMATOR_NOTICE not in upgrade_manifest(manifest)["notices"]
    manifest["study"]["space"]["classifiers"]["svr"] = {"estimator": ["sklearn.svm.SVR"]}
    assert SHIFTED_ESTIMATOR_NOTICE in upgrade_manifest(manifest)["notices"]


def test_combined_set_centres_a_custom_part_and_saves_its_intercept(tmp_path):
    features = {
        "first": ["m0", "m2"],
        "second": ["m1", "m3"],
        "both": {"combine": ["first", "second"]},
    }
    study = make_study(TABLE, {"bayes": GaussianNB()}, features=features)
    run_in_process(study, tmp_path)
    plan = build_plan(study)
    with claim_directory(tmp_path, plan.cohort) as store:
        combined = load_search_results(plan, store.results)[-1]
    model = fit_split_model(plan, combined, "ensemble", 0)
    rows = plan.cohort.table.iloc[combined.search.rows[combined.problem.splits[0].test]]
    scores = sum(part.pipeline.score(part.layout.extract_features(rows)) for part in model.parts)
    (selection,) = combined.select_candidates(["ensemble"], 0)
    np.testing.assert_allclose(scores, selection.scores, atol=1e-4)
    assert model.fitted.link is None
