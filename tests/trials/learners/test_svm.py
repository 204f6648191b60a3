"""Support vector machines against libsvm, and their solvers against each other."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight

from trials.learners.base import ConvergenceError, TrainingData
from trials.learners.svm import path as svm_path
from trials.learners.svm.classification import (
    GaussianSvm,
    GaussianSvmHyperparameters,
    LinearSvm,
    SvmHyperparameters,
)
from trials.targets import ClassificationTarget

# SVC stores its kernel in float32, and on some problems never meets its tolerance.
pytestmark = pytest.mark.filterwarnings("ignore:Solver terminated early")


def find_central_intercept(data, positive, scores):
    """Return the midpoint of the intercepts that minimise the hinge loss, by exhaustive search."""
    signs = np.where(data.target.values == positive, 1, -1)
    costs = compute_sample_weight("balanced" if data.balanced else None, signs)
    breakpoints = signs - scores
    losses = np.maximum(0, 1 - signs * (scores + breakpoints[:, None])) @ costs
    best = breakpoints[losses < losses.min() + 1e-10]
    return (best.min() + best.max()) / 2


def assert_equals_svc(data, scorer, **options):
    weight = "balanced" if data.balanced else None
    model = OneVsRestClassifier(SVC(class_weight=weight, tol=1e-7, max_iter=200_000, **options))
    machines = model.fit(data.coordinates, data.target.values).estimators_
    for k, (machine, scores) in enumerate(
        zip(machines, scorer.score(data.coordinates).T, strict=True)
    ):
        expected = machine.decision_function(data.coordinates) - machine.intercept_
        if machine.kernel == "linear" and np.ptp(expected) < 1e-5:
            assert not scores.any()
            continue
        expected += find_central_intercept(data, 1 if data.target.n_classes == 2 else k, expected)
        assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize(("n_dimensions", "n_classes"), [(1, 2), (6, 2), (6, 3), (100, 2)])
def test_fit_equals_svc_with_a_central_intercept(
    make_data, scenario, n_dimensions, n_classes, balanced
):
    data = make_data(0, 50, n_dimensions, n_classes, scenario, balanced)
    for cost in (0.001, 0.05, 0.5):
        (linear,) = LinearSvm().fit(data, [SvmHyperparameters(C=cost)])
        assert_equals_svc(data, linear, kernel="linear", C=cost)
        (gaussian,) = GaussianSvm().fit(data, [GaussianSvmHyperparameters(C=10 * cost, gamma=0.7)])
        assert_equals_svc(data, gaussian, gamma=0.7 / n_dimensions, C=10 * cost)


@pytest.mark.parametrize("n_dimensions", [4, 40])
def test_active_set_and_smo_agree(make_data, scenario, n_dimensions, monkeypatch):
    data, folds = make_data(1, 50, n_dimensions, 2, scenario), np.arange(50)
    settings = [SvmHyperparameters(C=cost) for cost in (0.001, 0.05, 1)]
    by_active_set = LinearSvm().cross_validate(data, folds, settings).scores
    monkeypatch.setattr(svm_path, "_can_use_active_set", lambda *_: False)
    assert_allclose(
        LinearSvm().cross_validate(data, folds, settings).scores, by_active_set, atol=2e-5
    )


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize(("n_dimensions", "n_classes"), [(1, 2), (5, 3), (30, 2)])
def test_newton_warm_start_changes_no_result(
    make_data, scenario, n_dimensions, n_classes, balanced, monkeypatch
):
    data = make_data(3, 480, n_dimensions, n_classes, scenario, balanced)
    folds, settings = np.arange(480) % 4, [SvmHyperparameters(C=cost) for cost in (1e-4, 0.03, 3)]
    results = []
    for min_work in (0, np.inf):
        monkeypatch.setattr(svm_path, "_MIN_NEWTON_WORK", min_work)
        result = LinearSvm().cross_validate(data, folds, settings)
        results.append([*result.scores, *(fit.score(data.coordinates) for fit in result.scorers)])
    assert_allclose(*results, atol=1e-4)


def test_a_large_fit_equals_svc(make_data):
    data = make_data(4, 600, 12, 3, "correlated")
    assert_equals_svc(
        data, LinearSvm().fit(data, [SvmHyperparameters(C=0.3)])[0], kernel="linear", C=0.3
    )
    assert_equals_svc(
        data, GaussianSvm().fit(data, [GaussianSvmHyperparameters()])[0], gamma=1 / 12
    )


def test_an_interval_of_intercepts_gives_its_midpoint():
    # Every row is inside the margin, so w = C Σ sign · x = 0.09 and b is in [−0.73, 0.55].
    data = TrainingData(
        np.array([[-3.0], [0.0], [1.0], [5.0]]), ClassificationTarget(np.array([0, 0, 1, 1]), 2)
    )
    (scorer,) = LinearSvm().fit(data, [SvmHyperparameters(C=0.01)])
    assert_allclose(scorer.coefficients, [[0.09]])
    assert_allclose(scorer.intercepts, [-0.09])


def test_non_convergence_raises(make_data):
    with pytest.raises(ConvergenceError, match="smaller C"):
        LinearSvm().fit(make_data(2, 30, 2, scenario="noise"), [SvmHyperparameters(C=1e15)])
