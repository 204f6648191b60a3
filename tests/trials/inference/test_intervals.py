"""The expected values are those of R 4 with pROC 1.19.1; its bootstraps used 20,000 draws."""

import numpy as np
import pytest
from scipy import stats

from trials.inference.intervals import (
    SubjectBootstrap,
    adjust_p_values_holm,
    compute_bootstrap_p_value,
    compute_delong_p_value,
    compute_nadeau_bengio_p_value,
    compute_newcombe_interval,
    compute_percentile_interval,
    compute_permutation_p_value,
    compute_wilson_interval,
)
from trials.inference.metrics import compute_auc, compute_auc_and_influence
from trials.targets import ClassificationTarget

ROW = np.arange(70)
LABELS = (ROW % 5 < 2).astype(int)
FIRST = ((ROW * 7 % 11) // 2 + 2.0 * LABELS)[:, None]
SECOND = FIRST // 2 + (ROW * 3 % 7)[:, None]


def test_auc_and_delong_match_proc_with_ties():
    assert compute_auc(LABELS, FIRST) == pytest.approx(0.7653061224490, abs=1e-12)
    assert compute_auc(LABELS, SECOND) == pytest.approx(0.6173469387755, abs=1e-12)
    assert compute_delong_p_value(LABELS, FIRST[:, 0], SECOND[:, 0]) == pytest.approx(
        0.0484997675121, abs=1e-12
    )


def test_bootstrap_matches_proc_within_sampling_error():
    bootstrap = SubjectBootstrap(LABELS, ROW, seed=0)
    first, second = bootstrap.resample_auc(FIRST), bootstrap.resample_auc(SECOND)
    assert compute_percentile_interval(first) == pytest.approx((0.650510, 0.863946), abs=0.01)
    gain = compute_auc(LABELS, FIRST) - compute_auc(LABELS, SECOND)
    assert compute_bootstrap_p_value(gain, first - second) == pytest.approx(0.047901, abs=0.01)


def test_holm_and_wilson_match_r():
    adjusted = adjust_p_values_holm(np.array([0.01, 0.04, 0.03, 0.005, 0.6]))
    assert adjusted == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
    assert compute_wilson_interval(0.9, 20) == pytest.approx((0.698966, 0.972134), abs=1e-5)


def test_duplicate_rows_of_a_subject_do_not_narrow_the_interval():
    once = SubjectBootstrap(LABELS, ROW, 0)
    thrice = SubjectBootstrap(LABELS.repeat(3), ROW.repeat(3), 0)
    np.testing.assert_allclose(
        thrice.resample_auc(FIRST.repeat(3, axis=0)), once.resample_auc(FIRST)
    )


def test_grouped_bootstrap_of_a_large_class_has_the_subject_level_variance():
    rng = np.random.default_rng(0)
    labels = (np.arange(15_000) < 6500).astype(int)
    # Sort the scores, so that groups of adjacent rows would inflate the variance.
    scores = np.r_[np.sort(rng.normal(1, 1, 6500)), np.sort(rng.normal(0, 1, 8500))][:, None]
    draws = SubjectBootstrap(labels, np.arange(len(labels)), 0).resample_auc(scores)
    (auc,), (influence,) = compute_auc_and_influence(labels, scores[None])
    assert draws.mean() == pytest.approx(auc, abs=3e-4)
    assert draws.std() == pytest.approx(np.linalg.norm(influence), rel=0.06)


def test_newcombe_interval_has_width_for_separated_or_tied_scores():
    six = np.array([6])
    low, high = compute_newcombe_interval(1.0, six, six)
    assert 0.5 < low < 0.8
    assert high == pytest.approx(1)
    low, high = compute_newcombe_interval(0.5, six, six)
    assert low < 0.3 < 0.7 < high


def test_nadeau_bengio_is_a_t_test_with_inflated_variance():
    gains = np.random.default_rng(0).normal(0.02, 0.03, 10)
    t = stats.ttest_1samp(gains, 0).statistic / np.sqrt(1 + 10 * 0.25)
    assert compute_nadeau_bengio_p_value(gains, 0.25) == pytest.approx(stats.t.sf(t, 9))
    assert compute_nadeau_bengio_p_value(np.zeros(10), 0.25) == 1


def test_permutation_p_value_counts_the_observed_value_and_ties():
    assert compute_permutation_p_value(0.7, np.array([0.7, 0.8, *[0.5] * 17])) == pytest.approx(
        3 / 20
    )


def test_external_intervals_have_nominal_coverage():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [40, 25])
    truth = {"auc": stats.norm.cdf(1 / np.sqrt(2))}
    truth |= dict.fromkeys(["accuracy", "balanced_accuracy", "sensitivity"], stats.norm.cdf(0.5))
    target, covered = ClassificationTarget(labels, 2), []
    for _ in range(200):
        scores = rng.normal(labels - 0.5)[:, None]
        actual = target.validate_predictions(np.arange(65), target.predict(scores, 0.0), scores)
        covered.append(
            [actual[f"{k}_low"] <= value <= actual[f"{k}_high"] for k, value in truth.items()]
        )
    assert (np.mean(covered, axis=0) > 0.91).all()
    assert (np.mean(covered, axis=0) < 0.995).all()
