"""A custom estimator keeps its own outputs, and scores noise at chance under leave-one-out."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from search.planning.inner_problem import build_inner_problem
from search.planning.layout import FeatureLayout
from trials.dataset import ColumnData, Dataset, FeatureData
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.refit import ModelRefitter, SelectedModel
from trials.model_selection.results import SplitResults
from trials.model_selection.selection import HeldOutScores, ModelSelector, list_methods
from trials.model_selection.splits import make_outer_splits
from trials.problem import WorkUnit
from trials.targets import ClassificationTarget, RegressionTarget


def build_problem(rows, target, learners, subjects=None, **protocol):
    """Return a problem without embeddings, whose outer splits each leave one subject out."""
    subjects = np.arange(len(rows)) if subjects is None else subjects
    features = FeatureData(ColumnData(rows, np.zeros(rows.shape[1], bool)))
    layout = FeatureLayout(tuple(map(str, range(rows.shape[1]))), {})
    dataset = Dataset.from_target(features, target, subjects)
    space = {"embeddings": "none", "classifiers": learners}
    problem = build_inner_problem(dataset, layout, space, 3, "ensemble", 0)
    splits = tuple(make_outer_splits(subjects))
    return replace(problem, splits=splits, protocol=replace(problem.protocol, **protocol))


def evaluate_methods(problem, permutation=0):
    """Return each method's held-out scores, by name."""
    blocks, target = tuple(range(len(problem.blocks))), problem.permute_target(permutation)
    units = [WorkUnit(0, index, permutation, blocks) for index in range(len(problem.splits))]
    selectors = [
        ModelSelector(problem, split, SplitResults.from_blocks(results), target)
        for split, results in zip(problem.splits, evaluate_units([problem], units), strict=True)
    ]
    return {
        method.name: HeldOutScores(
            problem.splits, [selector.select(method, pool) for selector in selectors]
        )
        for method, pool in list_methods(problem).items()
    }


class RecordingClassifier(DummyClassifier):
    class_counts = []  # noqa: RUF012

    def fit(self, X, y):
        self.class_counts.append(tuple(np.bincount(y).tolist()))
        return super().fit(X, y)


@pytest.mark.parametrize("refit_all", [False, True])
@pytest.mark.parametrize("permutation", [0, 1])
@pytest.mark.parametrize("sizes", [(12, 6), (7, 7, 4)])
def test_class_counts_do_not_reveal_the_held_out_label(sizes, permutation, refit_all):
    labels = np.repeat(range(len(sizes)), sizes).repeat(2)
    rows, subjects = np.random.default_rng(0).normal(size=(36, 2)), np.arange(36) // 2
    target, learners = ClassificationTarget(labels, len(sizes)), {"spy": RecordingClassifier()}
    problem = build_problem(rows, target, learners, subjects, refit_all=refit_all)
    RecordingClassifier.class_counts.clear()
    held_out = evaluate_methods(problem, permutation)["none+spy"]
    outer_counts = tuple(2 * (size - 1) for size in sizes)
    assert RecordingClassifier.class_counts.count(outer_counts) == 18
    if not refit_all:
        assert len(set(RecordingClassifier.class_counts)) == 2  # the outer and the inner fits
    assert held_out.compute_pooled_metrics(problem.permute_target(permutation))["auc"] == 0.5


@pytest.mark.parametrize(
    "estimator", [KNeighborsRegressor(), SVR(), DummyRegressor(strategy="median")], ids=str
)
def test_leave_one_out_regression_equals_scikit_learn(estimator):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(24, 3))
    values = 10 * np.exp(rows[:, 0] + rng.normal(size=24))
    target = RegressionTarget(values)
    held_out = evaluate_methods(build_problem(rows, target, {"usual": estimator, "ridge": {}}))
    pipeline = make_pipeline(StandardScaler(), estimator)
    expected = cross_val_predict(pipeline, rows, values, cv=LeaveOneOut())
    np.testing.assert_allclose(target.predict(*held_out["none+usual"].sort_by_row()), expected)


@pytest.mark.parametrize("estimator", [KNeighborsClassifier(9), SVR(C=0.1)], ids=str)
def test_noise_scores_at_chance(estimator):
    values = []
    for rng in np.random.default_rng(2).spawn(8):
        target = ClassificationTarget(np.arange(20) % 2, 2)
        if is_regressor(estimator):
            target = RegressionTarget(10 * rng.lognormal(size=20))
        problem = build_problem(rng.normal(size=(20, 8)), target, {"usual": estimator})
        metrics = evaluate_methods(problem)["ensemble"].compute_pooled_metrics(target)
        values.append(metrics["r"] / 2 if is_regressor(estimator) else metrics["auc"] - 0.5)
    assert abs(np.mean(values)) < 0.1


@pytest.mark.parametrize("n_classes", [1, 2, 3])
def test_refitted_models_reproduce_the_held_out_scores(n_classes):
    rng = np.random.default_rng(3)
    labels = np.minimum(np.arange(20) % 5, max(1, n_classes - 1))
    rows = rng.normal(size=(20, 3)) + labels[:, None]
    if n_classes == 1:
        target, learners = RegressionTarget(rows[:, 0] ** 2), {"usual": SVR(), "ridge": {}}
    else:
        target, learners = ClassificationTarget(labels, n_classes), {"usual": SVC(), "lda": {}}
    problem = build_problem(rows, target, learners)
    problem = replace(problem, splits=problem.splits[:3])
    for held_out in evaluate_methods(problem).values():
        for index, selection in enumerate(held_out.selections):
            spec = SelectedModel(
                0, index, selection.members, selection.weights, 0, 0, selection.intercepts
            )
            refitter = ModelRefitter(problem, spec)
            scores = refitter.build_pipeline().score_preprocessed(refitter.fold.test_rows)
            np.testing.assert_allclose(scores, selection.scores, atol=1e-9)
