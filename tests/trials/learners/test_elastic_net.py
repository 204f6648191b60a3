"""Elastic-net logistic regression against its optimality conditions and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils.class_weight import compute_sample_weight

from trials.learners.base import ConvergenceError, TrainingData
from trials.learners.elastic_net.classification import (
    LogisticElasticNet,
    LogisticElasticNetHyperparameters,
)
from trials.targets import ClassificationTarget


def assert_optimal(data, setting, scorer):
    rows, weights = data.coordinates, scorer.coefficients[:, 0]
    costs = setting.C * compute_sample_weight(
        "balanced" if data.balanced else None, data.target.values
    )
    if weights.any():
        fitted = expit(scorer.score(rows)[:, 0])
    else:
        assert scorer.intercepts[0] == 0
        fitted = np.average(data.target.values, weights=costs)
    residuals = costs * (fitted - data.target.values)
    gradient = residuals @ rows + (1 - setting.l1_ratio) * weights
    is_active, tolerance = weights != 0, 1e-6 * max(setting.C, 1)
    assert abs(residuals.sum()) < tolerance
    assert_allclose(
        gradient[is_active], -setting.l1_ratio * np.sign(weights[is_active]), atol=tolerance
    )
    assert np.all(np.abs(gradient[~is_active]) < setting.l1_ratio + tolerance)


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize("n_dimensions", [1, 10, 50, 400])
def test_fit_meets_the_optimality_conditions(make_data, scenario, n_dimensions, balanced):
    data = make_data(0, 50, n_dimensions, 2, scenario, balanced)
    settings = [
        LogisticElasticNetHyperparameters(C=cost, l1_ratio=ratio)
        for cost in (1e-4, 0.1, 1, 1000)
        for ratio in (0, 0.01, 0.5, 1)
    ]
    for setting, scorer in zip(settings, LogisticElasticNet().fit(data, settings), strict=True):
        assert_optimal(data, setting, scorer)


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_fit_equals_scikit_learn(make_data, n_classes, l1_ratio, balanced):
    data = make_data(1, 80, 6, n_classes, balanced=balanced)
    model = LogisticRegression(
        alpha=1 / 0.7,
        l1_ratio=l1_ratio,
        class_weight="balanced" if balanced else None,
        solver="saga",
        tol=1e-11,
        max_iter=100_000,
        random_state=0,
    )
    model = OneVsRestClassifier(model).fit(data.coordinates, data.target.values)
    (scorer,) = LogisticElasticNet().fit(
        data, [LogisticElasticNetHyperparameters(C=0.7, l1_ratio=l1_ratio)]
    )
    expected = model.decision_function(data.coordinates).reshape(80, -1)
    assert_allclose(scorer.score(data.coordinates), expected, atol=1e-6)


def test_far_more_coefficients_than_rows_equal_refits(make_data):
    data, setting = make_data(2, 24, 1500), LogisticElasticNetHyperparameters(C=1, l1_ratio=0.005)
    result = LogisticElasticNet().cross_validate(data, np.arange(24) // 2, [setting])
    assert np.count_nonzero(result.scorers[0].coefficients) > 20 * 24
    for fold in range(12):
        held_out = np.arange(24) // 2 == fold
        train = TrainingData(
            data.coordinates[~held_out], ClassificationTarget(data.target.values[~held_out], 2)
        )
        (scorer,) = LogisticElasticNet().fit(train, [setting])
        assert_optimal(train, setting, scorer)
        assert_allclose(
            result.scores[0, held_out], scorer.score(data.coordinates[held_out]), atol=1e-5
        )


@pytest.mark.parametrize("balanced", [True, False])
def test_a_fit_with_no_coefficient_scores_exactly_zero(make_data, balanced):
    data = make_data(3, 61, 5, balanced=balanced)
    result = LogisticElasticNet().cross_validate(
        data, np.arange(61), [LogisticElasticNetHyperparameters(C=0.003)]
    )
    assert not result.scores.any()
    assert not result.scorers[0].score(data.coordinates).any()


def test_non_convergence_raises(make_data):
    data = make_data(4, 40, 5, scenario="separable")
    with pytest.raises(ConvergenceError, match="smaller C"):
        LogisticElasticNet().fit(data, [LogisticElasticNetHyperparameters(C=1e100)])
