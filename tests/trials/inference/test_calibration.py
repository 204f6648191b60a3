import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit, log_softmax, logit
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss
from sklearn.utils.class_weight import compute_sample_weight

from trials.inference.metrics import (
    MAX_SLOPE,
    compute_calibration_metrics,
    compute_prevalence,
    compute_probabilities,
    compute_reliability_curve,
    fit_calibration_slope,
    fit_calibration_slopes,
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(2, 4), st.floats(-1, 6), st.sampled_from([0.01, 1, 30]))
def test_each_slope_minimises_the_loss_on_its_rows(seed, n_classes, signal, scale):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(n_classes), rng.integers(n_classes, size=25)]
    logits = scale * (
        signal * np.eye(n_classes)[labels] + rng.normal(size=(3, len(labels), n_classes))
    )
    used = (rng.random((3, len(labels))) < 0.7) | (np.arange(len(labels)) < n_classes)
    margins = logits if n_classes > 2 else logits[..., 1:] - logits[..., :1]
    for slope, fit_logits, rows in zip(
        fit_calibration_slopes(margins, labels, used), logits, used, strict=True
    ):
        sizes = np.bincount(labels[rows])[labels[rows], None]
        weights = (np.eye(n_classes)[labels[rows]] * sizes + 1) / (sizes + n_classes) / sizes

        def compute_loss(value, weights=weights, used_logits=fit_logits[rows]):
            return -(weights * log_softmax(value * used_logits, axis=1)).sum()

        assert 0 <= slope <= MAX_SLOPE
        assert (
            compute_loss(slope) <= minimize_scalar(compute_loss, bounds=(0, MAX_SLOPE)).fun + 1e-9
        )


@pytest.mark.parametrize("fraction", [0.5, 0.1, 0.02])
def test_probabilities_match_the_posterior_at_any_prevalence(fraction):
    rng = np.random.default_rng(0)
    labels = (rng.random(20_000) < 0.1).astype(int)
    scores = (labels - 0.5 + rng.normal(size=len(labels)))[:, None]  # the log likelihood ratio
    prevalence = np.array([1 - fraction, fraction])
    actual = compute_probabilities(scores, fit_calibration_slope(scores, labels), prevalence)
    log_ratios = logit(actual[:, 1:]) - logit(fraction)
    np.testing.assert_allclose(expit(log_ratios), expit(scores), atol=0.02)
    _, expected, observed = zip(
        *compute_reliability_curve(actual, labels, prevalence, 150), strict=True
    )
    np.testing.assert_allclose(expected, observed, atol=0.04)


def test_prevalence_counts_subjects_and_divides_a_changing_label():
    labels, subjects = np.array([0, 0, 1, 1, 1, 0, 1]), np.array(list("abcccdd"))
    assert compute_prevalence(labels, subjects) == pytest.approx([2.5 / 4, 1.5 / 4])


def test_reliability_curve_matches_scikit_learn():
    predicted, labels = (
        np.random.default_rng(0).random(3000),
        (np.arange(3000) % 4 == 0).astype(int),
    )
    observed, expected = calibration_curve(labels, predicted, n_bins=3, strategy="quantile")
    _, *actual = zip(
        *compute_reliability_curve(
            np.c_[1 - predicted, predicted], labels, np.array([0.75, 0.25]), 90
        ),
        strict=True,
    )
    np.testing.assert_allclose(actual, (expected, observed), atol=2e-3)  # a row on an edge


@pytest.mark.parametrize("class_weight", ["balanced", None])
def test_calibration_metrics_match_a_direct_fit(class_weight):
    rng = np.random.default_rng(0)
    labels = (rng.random(200) < 0.25).astype(int)
    predicted = expit(3 * (labels + rng.normal(size=200)))
    weights = compute_sample_weight(class_weight, labels)
    prevalence = np.bincount(labels, weights) / len(labels)
    line = LogisticRegression(alpha=0, tol=1e-10).fit(logit(predicted)[:, None], labels, weights)
    assert compute_calibration_metrics(
        np.c_[1 - predicted, predicted], labels, prevalence
    ) == pytest.approx(
        {
            "brier": brier_score_loss(labels, predicted, sample_weight=weights),
            "calibration_slope": line.coef_.item(),
            "calibration_intercept": brentq(
                lambda a: weights @ (labels - expit(a + logit(predicted))), -9, 9
            ),
        },
        abs=1e-5,
    )


@pytest.mark.parametrize("predicted", [[0.5] * 4, [0.1, 0.2, 0.8, 0.9]])
def test_slope_is_nan_for_tied_or_separable_classes(predicted):
    actual = compute_calibration_metrics(
        np.c_[1 - np.array(predicted), predicted], np.array([0, 0, 1, 1]), np.array([0.5, 0.5])
    )
    assert np.isnan(actual["calibration_slope"])
    assert actual["calibration_intercept"] == pytest.approx(0)
