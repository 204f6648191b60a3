"""Normal scores against SciPy's ranks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from trials.families.featurewise import MAX_QUANTILES, NormalScores


def make_skewed_rows(n_rows, seed=0):
    return np.random.default_rng(seed).lognormal(size=(n_rows, 5))


def compute_expected_scores(rows):
    return stats.norm.ppf(stats.rankdata(rows, axis=0) / (len(rows) + 1))


@pytest.mark.parametrize("decimals", [12, 1, 0, -3], ids=["distinct", "ties", "few", "constant"])
@pytest.mark.parametrize("n_rows", [1, 2, 41, MAX_QUANTILES])
def test_training_rows_get_the_normal_quantiles_of_their_ranks(n_rows, decimals):
    rows = make_skewed_rows(n_rows).round(decimals)
    assert_allclose(
        NormalScores.from_rows(rows).transform(rows), compute_expected_scores(rows), atol=1e-12
    )


def test_new_values_get_bounded_midpoint_ranks():
    scores = NormalScores.from_rows(np.array([[1.0], [2], [4]]))
    actual = scores.transform(np.array([[-1e300], [1.1], [1.9], [2], [3], [1e300]]))
    assert_allclose(stats.norm.cdf(actual[:, 0]) * 4, [0.5, 1.5, 1.5, 2, 2.5, 3.5])


def test_rounding_error_preserves_ties():
    rows = make_skewed_rows(50).round()
    scores = NormalScores.from_rows(rows + 1e-13 * make_skewed_rows(50, seed=1))
    assert_array_equal(scores.transform(rows), NormalScores.from_rows(rows).transform(rows))


def test_large_samples_use_evenly_spaced_quantiles():
    rows = make_skewed_rows(9 * MAX_QUANTILES)
    scores = NormalScores.from_rows(rows)
    assert scores.quantiles.shape == (5, MAX_QUANTILES)
    probabilities = stats.norm.cdf([scores.transform(rows), compute_expected_scores(rows)])
    assert_allclose(*probabilities, atol=2 / MAX_QUANTILES)
