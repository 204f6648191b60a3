import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from trials.inference.metrics import (
    compute_classification_metrics,
    compute_log_probabilities,
    compute_weighted_auc,
    fit_calibration_slope,
    get_scored_classes,
    iter_roc_curves,
    predict_classes,
)


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_metrics_match_scikit_learn_with_ties(seed, n_classes):
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(n_classes), rng.integers(n_classes, size=30))
    scores = rng.normal(size=(len(labels), 1 if n_classes == 2 else n_classes)).round()
    weights = rng.integers(1, 4, size=len(labels)).astype(float)
    predicted = predict_classes(scores, 0.0)
    scored = list(get_scored_classes(scores.shape[1]))

    def compute_macro_auc(weights):
        pairs = zip(scored, scores.T, strict=True)
        return np.mean(
            [metrics.roc_auc_score(labels == k, s, sample_weight=weights) for k, s in pairs]
        )

    actual = compute_classification_metrics(labels, scores, predicted)
    assert actual.auc == pytest.approx(compute_macro_auc(None))
    (weighted,) = compute_weighted_auc(labels, scores, weights[:, None], np.arange(len(labels)))
    assert weighted == pytest.approx(compute_macro_auc(weights))
    assert actual.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert actual.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    recalls = [metrics.recall_score(labels == k, predicted == k) for k in scored]
    assert actual.sensitivity == pytest.approx(np.mean(recalls))
    specificities = [metrics.recall_score(labels != k, predicted != k) for k in scored]
    assert actual.specificity == pytest.approx(np.mean(specificities))
    curve = metrics.roc_curve(labels == 1, scores[:, 0], drop_intermediate=False)
    np.testing.assert_allclose(
        next(iter_roc_curves((labels == 1).astype(int), scores[:, :1]))[1:], curve[:2]
    )


def test_slope_matches_balanced_logistic_regression():
    rng = np.random.default_rng(0)
    labels = (rng.random(20_000) < 0.2).astype(int)
    margins = rng.normal(labels - 0.5, 1)[:, None]
    oracle = LogisticRegression(alpha=0, fit_intercept=False, class_weight="balanced")
    oracle.fit(margins, labels)
    probabilities = np.exp(
        compute_log_probabilities(margins, fit_calibration_slope(margins, labels))
    )
    np.testing.assert_allclose(probabilities, oracle.predict_proba(margins), atol=1e-3)


def test_calibration_never_flips_scores_or_gives_probability_one():
    labels = np.repeat([0, 1], 10)
    margins = (2.0 * labels - 1)[:, None]
    assert fit_calibration_slope(-margins, labels) == 0
    assert np.exp(
        compute_log_probabilities(margins, fit_calibration_slope(margins, labels))
    ).max() == pytest.approx(11 / 12)
