import sys

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from search import SearchClassifier, SearchRegressor, Study, StudyError, load_model, load_results
from search.api.checking import check
from search.api.classifier import _load_pyfunc
from search.cli import main
from search.storage.serialization import _is_trusted_by_default
from tests.studies import generate_table, make_data_options, run_in_process

TABLE = generate_table((("A", 16), ("B", 14)), effect=2.0)
FEATURES = TABLE.filter(regex="^m")
MODULE_SOURCE = """
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

class TanhProjection(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.axes_ = np.random.normal(size=(X.shape[1], 4))
        return self

    def transform(self, X):
        return np.tanh(X @ self.axes_)

class UnserializableWhenFitted(TanhProjection):
    def fit(self, X, y=None):
        self.kernel_ = lambda rows: rows
        return super().fit(X)
"""


@pytest.fixture
def custom_module(tmp_path, monkeypatch):
    (tmp_path / "lab.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("lab")
    sys.modules.pop("lab", None)


def run_study(directory, space, data=None):
    evaluation = {"outer": 2, "repeats": 0, "importance": False}
    tasks = None if data and data.get("continuous") else [["A", "B"]]
    study = Study(
        data=data or make_data_options(TABLE), tasks=tasks, space=space, evaluation=evaluation
    )
    return run_in_process(study, directory)


def fit_decision_function(space):
    return SearchClassifier(space).fit(FEATURES, TABLE["dx"], TABLE["subject"]).decision_function


def test_scikit_learn_estimators_need_no_trust(tmp_path):
    pipeline = make_pipeline(SelectKBest(k=2), RandomForestClassifier(5))
    space = {
        "embeddings": {"select": SelectKBest(k=3)},
        "classifiers": {"pipeline": pipeline, "knn": KNeighborsClassifier()},
    }
    results = run_study(tmp_path, space)
    assert {"none+pipeline", "select+knn"} <= set(results.results["method"])
    assert "select is fitted to the labels" in " ".join(results.manifest.notices)
    decisions = load_model(tmp_path).decision_function(FEATURES)
    np.testing.assert_allclose(decisions, fit_decision_function(space)(FEATURES), atol=1e-9)


def test_custom_regressor_round_trips(tmp_path):
    noise = np.random.default_rng(0).normal(size=len(TABLE))  # an exact sum is target leakage
    table = TABLE.drop(columns="dx").assign(age=70 + 5 * TABLE["m0"] + 3 * TABLE["m5"] + noise)
    boosting = HistGradientBoostingRegressor(max_iter=10, learning_rate=0.3, min_samples_leaf=3)
    space = {"embeddings": "none", "classifiers": {"boosting": boosting}}
    run_study(tmp_path, space, make_data_options(table, label="age", continuous=True))
    search = SearchRegressor(space).fit(FEATURES, table["age"], table["subject"])
    np.testing.assert_allclose(load_model(tmp_path).predict(FEATURES), search.predict(FEATURES))
    assert search.score(FEATURES, table["age"]) > 0.7


@pytest.mark.parametrize("name", ["TanhProjection", "UnserializableWhenFitted"])
def test_custom_code_is_not_imported_without_trust(
    tmp_path, custom_module, name, monkeypatch, capsys
):
    directory, space = (
        tmp_path / "study",
        {"embeddings": {"custom": getattr(custom_module, name)()}},
    )
    space["classifiers"] = "lda"
    run_study(directory, space)
    expected = fit_decision_function(space)(FEATURES)
    del sys.modules["lab"]
    (model_directory,) = (directory / "models").iterdir()
    TABLE.to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", str(directory), str(tmp_path / "new.csv"), "--no-mlflow"]

    assert (
        f"<from Python: {name}()"
        in load_results(directory).study.space.embeddings["custom"]["estimator"][0]
    )
    with pytest.raises(StudyError, match="Run the script or notebook again"):
        check(directory / "study.yaml")
    for load in (
        lambda: load_model(directory, trust=["lab.Other"]),
        lambda: _load_pyfunc(str(model_directory)),
    ):
        with pytest.raises(StudyError, match=f"--trust lab.{name}\n"):
            load()
    assert main(command) == 2
    assert "lab" not in sys.modules

    assert main([*command, "--trust", f"lab.{name}"]) == 0
    decisions = load_model(directory, trust=[f"lab.{name}"]).decision_function(FEATURES)
    np.testing.assert_allclose(decisions, expected, atol=1e-9)
    monkeypatch.setenv("NEUROFOLD_TRUST", f"lab.{name}")
    np.testing.assert_allclose(
        _load_pyfunc(str(model_directory)).predict(FEATURES)["score"], decisions
    )

    monkeypatch.setattr(
        sys.modules["lab"].TanhProjection, "transform", lambda self, X: X @ self.axes_
    )
    with pytest.raises(StudyError, match="no longer gives the outputs"):
        load_model(directory, trust=[f"lab.{name}"])


def test_unserializable_estimator_does_not_prevent_results(tmp_path):
    custom = FunctionTransformer(lambda rows: rows[:, :2])
    results = run_study(tmp_path, {"embeddings": {"custom": custom}, "classifiers": "lda"})
    assert results.manifest.finished
    assert "skops could not save the custom estimator 'custom'" in results.manifest.notices[-1]
    with pytest.raises(StudyError, match="could not save"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["sklearn.datasets._base.load_files", "sklearn.pipeline.Parallel", "sklearn.base.clone"],
)
def test_scikit_learn_utilities_are_not_trusted_by_default(name):
    assert not _is_trusted_by_default(name)


class FailingClassifier(LogisticRegression):
    """Passes the planner's probe fit, which has fewer rows."""

    error = ValueError

    def fit(self, X, y):
        if self.alpha == 2 and len(X) > 14:
            raise self.error("too many rows")
        return super().fit(X, y)


def test_error_in_a_later_fit_names_the_estimator(tmp_path, monkeypatch):
    space = {
        "embeddings": "none",
        "classifiers": {"custom": {"estimator": FailingClassifier, "alpha": [1, 2]}},
    }
    with pytest.raises(
        RuntimeError, match=r"'custom' \(FailingClassifier, alpha 2\) raised ValueError: too many"
    ):
        run_study(tmp_path, space)
    monkeypatch.setattr(FailingClassifier, "error", np.linalg.LinAlgError)
    assert run_study(tmp_path, space).candidates["failed_folds"].tolist() == [0, 3]


def test_feature_set_can_have_its_own_custom_estimators(tmp_path):
    custom = {"embeddings": "none", "classifiers": {"knn": KNeighborsClassifier(3)}}
    features = {"first": {"columns": ["m0", "m1"], "space": custom}, "rest": ["m2", "m3"]}
    features["both"] = {"combine": ["first", "rest"]}
    space = {"embeddings": "none", "classifiers": "lda"}
    run_study(tmp_path, space, make_data_options(TABLE, features=features))
    assert "none+knn" in set(load_results(tmp_path).results["method"])
    assert load_model(tmp_path, features="both").score(TABLE, TABLE["dx"]) > 0.8
