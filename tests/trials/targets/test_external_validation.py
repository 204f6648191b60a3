import tracemalloc

import numpy as np
import pytest

from trials.inference.intervals import compute_auc_variance
from trials.targets import ClassificationTarget, RegressionTarget


def validate_binary(labels, scores):
    target = ClassificationTarget(labels, 2)
    return target.validate_predictions(np.arange(len(labels)), labels, scores)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_auc_variance_matches_pairwise_delong(n_classes):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % n_classes
    classes = [1] if n_classes == 2 else [0, 1, 2]
    scores = (rng.normal(size=(60, len(classes))) + (labels[:, None] == classes)).round()
    terms = np.zeros((len(classes), 60))
    for term, label, score in zip(terms, classes, scores.T, strict=True):
        positive = labels == label
        concordance = (np.sign(score[positive, None] - score[~positive]) + 1) / 2
        for side, means in (
            (positive, concordance.mean(axis=1)),
            (~positive, concordance.mean(axis=0)),
        ):
            term[side] = (means - concordance.mean()) / np.sqrt(side.sum() * (side.sum() - 1))
    expected = pytest.approx((terms.mean(axis=0) ** 2).sum())
    assert compute_auc_variance(labels, np.arange(60), scores) == expected
    thrice = np.arange(60).repeat(3)
    assert compute_auc_variance(labels[thrice], thrice, scores[thrice]) == expected


def test_separable_classes_get_an_interval():
    labels = np.arange(20) % 2
    actual = validate_binary(labels, labels[:, None] * 1.0)
    assert (actual["auc"], actual["auc_high"]) == pytest.approx((1, 1))
    assert 0.6 < actual["auc_low"] < 0.9


def test_peak_memory_is_linear_in_the_scores():
    labels = np.arange(20_000) % 2
    scores = np.random.default_rng(0).normal(labels)[:, None]
    validate_binary(labels[:9], scores[:9])
    tracemalloc.start()
    validate_binary(labels, scores)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * scores.nbytes


@pytest.mark.parametrize(("n_subjects", "visits"), [(20, 1), (40, 3)])
def test_regression_intervals_have_nominal_coverage(n_subjects, visits):
    rng = np.random.default_rng(0)
    truths = {"r2": 0.5, "mae": np.sqrt(2 / np.pi), "r": np.sqrt(0.5)}
    subjects, covered = np.arange(n_subjects).repeat(visits), []
    for _ in range(500):
        predicted, error = rng.normal(size=(2, n_subjects))[:, subjects]
        bounds = predicted[:, None] + [-1.645, 1.645]
        actual = RegressionTarget(predicted + error).validate_predictions(
            subjects, predicted, bounds
        )
        covered.append(
            [actual[f"{n}_low"] < truth < actual[f"{n}_high"] for n, truth in truths.items()]
        )
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.03)
