import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin, clone
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.random_projection import GaussianRandomProjection
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeClassifier

from search import SearchClassifier, SearchRegressor
from search.planning.custom_estimators import build_custom_learner, serialize_grid
from trials.custom import CustomEstimatorError
from trials.learners.base import TrainingData
from trials.targets import ClassificationTarget, RegressionTarget

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(60, 4))
LABELS = (np.arange(60) % 3 == 0).astype(int)
VALUES = RNG.lognormal(size=60)


def build_learner(estimator, target_type="classification"):
    learner = build_custom_learner(
        "custom", serialize_grid({"estimator": [estimator]}, ""), target_type
    )
    return learner, list(learner.estimators)


def make_training_data(rows=slice(None), target_type="classification", seed=0):
    if target_type == "regression":
        return TrainingData(ROWS[rows], RegressionTarget(VALUES[rows]), seed=seed)
    return TrainingData(ROWS[rows], ClassificationTarget(LABELS[rows], 2), seed=seed)


class PredictOnlyClassifier(ClassifierMixin, BaseEstimator):
    """Draws from NumPy's global generator and modifies its input."""

    def fit(self, X, y):
        self.cut_ = np.random.normal()  # noqa: NPY002
        X[:] = 0
        return self

    def predict(self, X):
        return (X[:, 0] > self.cut_).astype(int)


def test_inner_scores_match_five_direct_fits():
    estimator, folds = Ridge(), np.arange(60) // 2
    learner, param_sets = build_learner(estimator, "regression")
    data = make_training_data(target_type="regression")
    scores = learner.cross_validate(data, folds, param_sets).scores[0, :, 0]
    for part in range(5):
        is_test = folds % 5 == part
        direct = clone(estimator).fit(ROWS[~is_test], VALUES[~is_test])
        expected = direct.predict(ROWS[is_test]) - VALUES[~is_test].mean()
        np.testing.assert_allclose(scores[is_test], expected, atol=1e-12)


def test_held_out_scores_match_the_saved_model():
    learner, param_sets = build_learner(SVC())
    (searched,) = learner.cross_validate(make_training_data(), np.arange(60), param_sets).scorers
    (saved,) = learner.fit(make_training_data(), param_sets)
    np.testing.assert_allclose(searched.score(ROWS[:3] + 1), saved.score(ROWS[:3] + 1), atol=1e-12)


def test_scikit_learn_still_validates_parameters_and_pipeline_outputs():
    learner, param_sets = build_learner(SVC(C=-1))
    with pytest.raises(CustomEstimatorError, match="'C' parameter"):
        learner.cross_validate(make_training_data(), np.arange(60), param_sets)
    insert_nan = FunctionTransformer(lambda rows: np.where(rows > 9, np.nan, rows))
    learner, param_sets = build_learner(make_pipeline(insert_nan, SVC()))
    (scorer,) = learner.cross_validate(make_training_data(), np.arange(60), param_sets).scorers
    with pytest.raises(CustomEstimatorError, match="contains NaN"):
        scorer.score(ROWS + 10)


@pytest.mark.parametrize(
    "estimator",
    [
        PredictOnlyClassifier(),
        make_pipeline(GaussianRandomProjection(2), BaggingClassifier(ExtraTreeClassifier(), 3)),
    ],
    ids=["global", "nested"],
)
def test_fit_is_reproducible_and_has_no_side_effects(estimator):
    learner, param_sets = build_learner(estimator)
    before, rows = np.random.get_state()[1].copy(), ROWS.copy()  # noqa: NPY002
    first, other, repeated = (
        learner.fit(make_training_data(seed=seed), param_sets)[0].score(ROWS + 0.3)
        for seed in (1, 2, 1)
    )
    np.testing.assert_array_equal(first, repeated)
    assert (first != other).any()
    learner.cross_validate(make_training_data(), np.arange(60), param_sets)
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002
    np.testing.assert_array_equal(ROWS, rows)


def test_multiclass_estimator_gives_one_score_per_class():
    labels = np.arange(60) % 3
    rows = ROWS + 8 * np.eye(4)[labels]
    space = {"embeddings": "none", "classifiers": {"custom": SVC(decision_function_shape="ovo")}}
    assert SearchClassifier(space).fit(rows, labels).score(rows, labels) == 1


def test_supervised_feature_selection_is_unbiased_on_noise():
    noise = np.random.default_rng(1).normal(size=(60, 500))
    select = {"select": make_pipeline(SelectKBest(k=10), PCA(5))}
    search = SearchClassifier({"embeddings": select, "classifiers": {"lda": {}, "custom": SVC()}})
    assert search.fit(noise, LABELS).candidates_["inner_auc"].max() < 0.7
    space = {"embeddings": {"select": SelectKBest(f_regression)}, "classifiers": "ridge"}
    assert SearchRegressor(space).fit(noise, VALUES).candidates_["inner_r2"].max() < 0.1


class RecordingTransformer(TransformerMixin, BaseEstimator):
    seen = []  # noqa: RUF012

    def fit(self, X, y=None):
        self.seen.append(y)
        return self

    def transform(self, X):
        return X


@pytest.mark.parametrize("supervised", [{}, {"supervised": True}])
def test_optionally_supervised_transformer_gets_labels_only_on_request(supervised):
    RecordingTransformer.seen.clear()
    space = {
        "embeddings": {"spy": {"estimator": RecordingTransformer, **supervised}},
        "classifiers": "ridge",
    }
    SearchRegressor(space).fit(ROWS, VALUES)
    if supervised:
        assert sorted({len(y) for y in RecordingTransformer.seen}) == [48, 60]
        np.testing.assert_array_equal(RecordingTransformer.seen[-1], VALUES)
    else:
        assert {y is None for y in RecordingTransformer.seen} == {True}
