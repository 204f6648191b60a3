"""The scikit-learn estimators SearchClassifier and SearchRegressor."""

import doctest
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from search import SearchClassifier, SearchRegressor, Study, StudyError, estimators, load_model
from tests.studies import SMALL_SPACE, generate_table, make_data_options, run_in_process

CLASSIFICATION_SPACE = {"embeddings": {"none": {}, "pca": {"dimensions": 1}}, "classifiers": "lda"}
REGRESSION_SPACE = CLASSIFICATION_SPACE | {"classifiers": "ridge"}


def generate_data(n_subjects=40, visits=1, seed=0):
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=n_subjects).repeat(visits)
    values = rng.normal(size=(n_subjects, 5)).repeat(visits, axis=0) + latent[:, None]
    table = pd.DataFrame(values + 0.1 * rng.normal(size=values.shape), columns=list("abcde"))
    return table, latent, np.arange(n_subjects).repeat(visits)


@pytest.mark.parametrize(
    "search", [SearchClassifier(CLASSIFICATION_SPACE), SearchRegressor(REGRESSION_SPACE)], ids=type
)
def test_scikit_learn_estimator_checks_pass(search):
    check_estimator(search)
    check_dataframe_column_names_consistency(type(search).__name__, search)


def test_docstring_examples_run():
    n_failed, n_attempted = doctest.testmod(estimators)
    assert n_attempted > 0
    assert n_failed == 0


@pytest.mark.parametrize("has_ids", [True, False])
def test_estimator_matches_the_final_model_of_a_study(tmp_path, has_ids):
    table = generate_table((("A", 14), ("B", 12)), visits=1 + has_ids)
    table.loc[2, "m3"] = np.nan
    features, groups = table.filter(regex="^m"), table["subject"] if has_ids else None
    data = make_data_options(table) if has_ids else {"tables": [table.iloc[:, 2:]], "label": "dx"}
    space = SMALL_SPACE | {"embeddings": SMALL_SPACE["embeddings"] | {"trees": {}}}
    evaluation = {"outer": 2, "inner": 4, "repeats": 0, "importance": False}
    study = Study(data=data, tasks=[["A", "B"]], space=space, evaluation=evaluation, seed=7)
    run_in_process(study, tmp_path)
    search = SearchClassifier(space, inner=4, random_state=7).fit(features, table["dx"], groups)
    expected = load_model(tmp_path).decision_function(features)
    np.testing.assert_allclose(search.decision_function(features), expected, atol=1e-9)


def test_groups_prevent_leakage_between_rows_of_a_subject():
    table, _, subjects = generate_data(visits=3)
    noise = np.random.default_rng(1).permutation(np.arange(40) % 2)[subjects]
    search = SearchClassifier({"embeddings": "trees"})
    assert search.fit(table, noise, np.arange(len(table))).candidates_["inner_auc"].max() > 0.9
    assert search.fit(table, noise, groups=subjects).candidates_["inner_auc"].max() < 0.7


def test_groups_are_routed_by_default():
    table, latent, subjects = generate_data(visits=2)
    with sklearn.config_context(enable_metadata_routing=True):
        folds = cross_validate(
            SearchRegressor(REGRESSION_SPACE), table, latent, params={"groups": subjects},
            cv=GroupKFold(2), return_estimator=True, return_indices=True,
        )  # fmt: skip
    train = folds["indices"]["train"][0]
    direct = SearchRegressor(REGRESSION_SPACE).fit(
        table.iloc[train], latent[train], subjects[train]
    )
    np.testing.assert_array_equal(folds["estimator"][0].predict(table), direct.predict(table))


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_text_columns_and_missing_values_are_supported(dtype):
    table, _, _ = generate_data()
    labels = np.tile(["CN", "AD"], 20)
    table["gene"] = pd.Series(np.where(labels == "AD", "e4", "e3")).mask(table["a"] > 1.5)
    table["count"] = pd.array([None, *range(39)], dtype="Int64")
    table["flag"] = table["b"] > 0
    table.loc[3, "c"] = np.nan
    search = SearchClassifier(CLASSIFICATION_SPACE).fit(table.astype({"gene": dtype}), labels)
    assert search.score(table, labels) > 0.85
    unseen, missing = (search.predict_proba(table.assign(gene=level)) for level in ("e2", np.nan))
    np.testing.assert_allclose(unseen, missing)


def test_linear_model_exposes_its_coefficients():
    table, latent, _ = generate_data()
    table = table.assign(a=1000 * table["a"], sex=["F", "M"] * 20)
    classifier = SearchClassifier(CLASSIFICATION_SPACE).fit(table, latent > 0)
    terms = classifier.terms(table)
    assert list(terms) == [*"abcde", "sex=F", "sex=M"]
    np.testing.assert_allclose(terms["a"], table["a"])
    scores = terms.to_numpy() @ classifier.coef_.T + classifier.intercept_
    np.testing.assert_allclose(scores[:, 0], classifier.decision_function(table))
    regressor = SearchRegressor(REGRESSION_SPACE).fit(table, latent)
    predicted = regressor.terms(table) @ regressor.coef_ + regressor.intercept_
    np.testing.assert_allclose(predicted, regressor.predict(table))
    assert not hasattr(SearchRegressor({"embeddings": "trees"}).fit(table, latent), "coef_")


def test_probabilities_and_ranges_are_calibrated_on_new_rows():
    (table, latent, _), (new, truth, _) = generate_data(200), generate_data(2000, seed=1)
    low, high = SearchRegressor(REGRESSION_SPACE).fit(table, latent).predict_range(new).T
    assert 0.85 < np.mean((low < truth) & (truth < high)) < 0.95
    probabilities = SearchClassifier(CLASSIFICATION_SPACE).fit(table, latent > 0).predict_proba(new)
    assert probabilities.max(axis=1).mean() == pytest.approx(
        np.mean(probabilities.argmax(1) == (truth > 0)), abs=0.05
    )


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"inner": 1}, {}, "inner: 1 is neither"),
        ({"model": "best"}, {}, "model: input should be"),
        ({"space": {"embedding": "pca"}}, {}, "Did you mean 'embeddings'"),
        ({}, {"a": [1.5, "n/a"] * 20}, "'a' has mixed"),
        ({}, {"a": pd.Timestamp("2020-01-01")}, "'a' has datetime"),
    ],
)
def test_invalid_input_is_rejected(options, change, message):
    table, latent, _ = generate_data()
    with pytest.raises(StudyError, match=message):
        SearchClassifier(**options).fit(table.assign(**change), latent > 0)


def test_neither_ray_nor_mlflow_is_imported():
    code = (
        "import sys; from search import SearchClassifier; print({'ray', 'mlflow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("noise", [0.0, 0.05], ids=["exact", "near"])
@pytest.mark.parametrize("estimator_class", [SearchClassifier, SearchRegressor])
def test_duplicate_rows_share_an_inner_fold_without_groups(estimator_class, noise):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(40, 60)).repeat(2, axis=0) + noise * rng.normal(size=(80, 60))
    y = (np.arange(40) % 2).repeat(2)
    is_classifier = estimator_class is SearchClassifier
    space = {"embeddings": "none", "classifiers": "lda" if is_classifier else "ridge"}

    def compute_best_metric(groups):
        candidates = estimator_class(space).fit(X, y, groups).candidates_
        return candidates.filter(like="inner_").to_numpy().max()

    assert compute_best_metric(None) == pytest.approx(compute_best_metric(np.arange(80) // 2))
    assert compute_best_metric(np.arange(80)) > compute_best_metric(None) + 0.2
