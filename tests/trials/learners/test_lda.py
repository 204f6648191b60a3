"""Linear discriminant analysis against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from trials.learners.base import TrainingData
from trials.learners.lda import Lda, LdaHyperparameters
from trials.targets import ClassificationTarget


def compute_reference_scores(data, shrinkage, new_rows):
    priors = np.full(data.target.n_classes, 1 / data.target.n_classes) if data.balanced else None
    model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage, priors=priors)
    values = model.fit(data.coordinates, data.target.values).decision_function(new_rows)
    if data.target.n_classes == 2:
        return values[:, None]
    rests = [logsumexp(np.delete(values, k, axis=1), axis=1) for k in range(data.target.n_classes)]
    return values - np.column_stack(rests)


def fit_and_score(data, shrinkage, new_rows):
    return Lda().fit(data, [LdaHyperparameters(shrinkage=shrinkage)])[0].score(new_rows)


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize(("n_dimensions", "n_classes"), [(1, 2), (8, 2), (8, 4), (120, 3)])
def test_fit_equals_scikit_learn(make_data, scenario, n_dimensions, n_classes, balanced):
    data = make_data(0, 60, n_dimensions, n_classes, scenario, balanced)
    new_rows = np.random.default_rng(0).normal(size=(20, n_dimensions))
    for shrinkage in (0.01, 0.5, 1):
        assert_allclose(
            fit_and_score(data, shrinkage, new_rows),
            compute_reference_scores(data, shrinkage, new_rows),
            atol=1e-7,
        )


@pytest.mark.parametrize(
    "scenario", ["plain", "correlated", "duplicate_columns", "constant_columns"]
)
def test_no_shrinkage_equals_scikit_learn_despite_redundant_columns(make_data, scenario):
    data = make_data(1, 60, 10, 3, scenario)
    rows = data.coordinates
    assert_allclose(
        fit_and_score(data, 0, rows), compute_reference_scores(data, 0, rows), atol=1e-5
    )


def test_wide_data_gets_the_minimum_shrinkage(make_data):
    data, new_rows = make_data(2, 30, 80), np.random.default_rng(0).normal(size=(20, 80))
    assert_allclose(
        fit_and_score(data, 0, new_rows), compute_reference_scores(data, 1e-6, new_rows), rtol=1e-5
    )


def test_zero_within_class_variance_predicts_the_nearest_mean():
    labels = np.arange(30) % 2
    data = TrainingData(2.0 * labels[:, None] - 1, ClassificationTarget(labels, 2))
    scores = Lda().cross_validate(data, np.arange(30), [LdaHyperparameters(shrinkage=0)]).scores[0]
    assert_allclose(scores, 2 * data.coordinates)
