"""The coverage and width of intervals, and the size and power of the association test."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from tests.problems import compute_held_out_scores, make_classification_dataset, make_problem
from trials.inference.association import compute_association_p_value
from trials.inference.estimates import (
    HELPS,
    NO_USEFUL_GAIN,
    UNDECIDED,
    GainEstimate,
    MetricEstimate,
    estimate_metrics,
)
from trials.inference.intervals import compute_delong_p_value
from trials.model_selection.refit import ModelRefitter, SelectedModel
from trials.targets import ClassificationTarget, RegressionTarget
from trials.targets.classification import transform_auc_interval

SPACE = {"embeddings": {"none": {}}, "classifiers": {"lda": {"shrinkage": [0.3, 0.9]}}}


@given(st.integers(0, 10**6), st.sampled_from([2, 3]))
def test_linearised_auc_matches_scikit_learn(seed, n_classes):
    rng, labels = np.random.default_rng(seed), np.arange(30) % n_classes
    target, sites = ClassificationTarget(labels, n_classes), np.arange(30) // 18
    scores = rng.integers(5, size=(30, target.n_scores)).astype(float)
    columns = list(enumerate(range(n_classes)[-target.n_scores :]))
    class_aucs = [
        metrics.roc_auc_score(labels == label, scores[:, index]) for index, label in columns
    ]
    auc = target.linearise_metrics(scores, np.zeros(30))["auc"]
    value, influence = target.score_candidates(scores[None])
    assert auc.value == pytest.approx(np.mean(class_aucs)) == value[0]
    np.testing.assert_allclose(auc.influence(scores, None), influence[0], atol=1e-12)
    by_site = [
        target.take(sites == index).score_candidates(scores[None, sites == index])[0][0]
        for index in (0, 1)
    ]
    within = target.linearise_metrics(scores, np.zeros(30), sites)["auc"].value
    assert within == pytest.approx(np.average(by_site, weights=[18**2, 12**2]))


@given(st.integers(0, 10**6))
def test_regression_metrics_and_influence_match_a_jackknife(seed):
    rng = np.random.default_rng(seed)
    truth = rng.normal(60, 10, 400)
    scores, offsets = (0.6 * (truth - 60) + rng.normal(0, 5, 400))[:, None], np.full(400, 60.0)
    oracles = {
        "r2": metrics.r2_score,
        "mae": metrics.mean_absolute_error,
        "r": lambda a, b: stats.pearsonr(a, b).statistic,
    }
    for name, actual in RegressionTarget(truth).linearise_metrics(scores, offsets).items():
        expected = oracles[name](truth, scores[:, 0] + 60)
        assert actual.value == pytest.approx(expected)
        leave_one_out = oracles[name](truth[1:], scores[1:, 0] + 60)
        assert actual.influence(scores, offsets)[0] == pytest.approx(
            expected - leave_one_out, 0.1, 2e-5
        )


def test_fixed_variance_of_a_gain_matches_delong():
    problem = make_problem(make_classification_dataset((20, 20), effect=0.5))
    pair = [compute_held_out_scores(problem)[name] for name in ("none", "lle")]
    first, second = (
        estimate_metrics(result, problem.target, problem.dataset.subjects)["auc"] for result in pair
    )
    gain = first - second
    expected = compute_delong_p_value(
        problem.dataset.target.values, *(result.sort_by_row()[0][:, 0] for result in pair)
    )
    assert 2 * stats.norm.sf(abs(gain.value) / gain.fixed_variance**0.5) == pytest.approx(expected)


def test_intervals_cover_the_final_model_auc_with_near_minimal_width():
    covered, widths, errors, rejections = [], [], [], []
    for seed in range(150):
        population = make_classification_dataset(
            (1030, 1030), n_features=15, effect=0.75, seed=seed
        )
        cohort = np.r_[:30, 1030:1060]
        problem = make_problem(population.take(cohort), SPACE)
        held_out = compute_held_out_scores(problem)["ensemble"]
        nested = estimate_metrics(held_out, problem.target, problem.dataset.subjects)["auc"]
        selection, new = held_out.selections[0], population.take(np.delete(np.arange(2060), cohort))
        model = ModelRefitter(
            problem, SelectedModel(0, 0, selection.members, selection.weights, 0, 0)
        ).build_pipeline()
        truth = metrics.roc_auc_score(new.target.values, model.score(new.feature_data))
        low, high = nested.compute_interval()
        covered.append(low <= truth <= high)
        widths.append(high - low)
        errors.append(nested.value - truth)
        rejections.append(compute_association_p_value(problem) <= 0.05)
    assert np.mean(covered) >= 0.91
    assert 0.85 < np.mean(widths) / (2 * 1.96 * np.std(errors)) < 1.25
    assert np.mean(rejections) > 0.55


@pytest.mark.parametrize("kind", ["sparse", "curved"])
def test_association_test_detects_sparse_and_nonlinear_signals(kind):
    dataset = make_classification_dataset(
        (40, 40), n_features=300 if kind == "sparse" else 6, effect=0
    )
    values, cases = dataset.feature_data.features.values, dataset.target.values == 1
    if kind == "sparse":
        values[cases, 0] += 1.6
    else:
        values[cases] *= 0.5
    assert compute_association_p_value(make_problem(dataset, SPACE)) < 0.02


def test_association_test_controls_for_sites():
    dataset = make_classification_dataset((40, 40), effect=0)
    sites = dataset.target.values ^ (np.arange(80) % 5 == 0)
    dataset.feature_data.features.values[sites == 1] += 2
    assert compute_association_p_value(make_problem(dataset, SPACE)) < 0.01
    assert compute_association_p_value(make_problem(dataset, SPACE, sites=sites)) > 0.05


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.001, 0.1, HELPS),
        (-0.13, -0.01, NO_USEFUL_GAIN),
        (0.001, 0.015, NO_USEFUL_GAIN),
        (-0.001, 0.021, UNDECIDED),
    ],
)
def test_verdict_follows_the_interval(low, high, verdict):
    assert (
        GainEstimate((low + high) / 2, (high - low) / 2, 100, np.inf).get_verdict(0.02) == verdict
    )


def test_gain_interval_widens_with_comparisons_and_sample_size_matches_a_z_test():
    influence = np.tile([0.005, -0.005], 50)
    difference = MetricEstimate(0.06, influence, np.zeros((100, 100)), np.zeros(0))
    alone, of_four = (
        GainEstimate.from_difference(difference, 50),
        GainEstimate.from_difference(difference, 50, n_main=4),
    )
    assert of_four.low < alone.low < 0
    # A z-test with this standard error of 0.05 needs 100 × (2.8 × 0.05 / margin)² subjects.
    assert alone.estimate_required_subjects(0.02) == pytest.approx(4900, rel=0.1)
    assert alone.estimate_required_subjects(0.05) == pytest.approx(784, rel=0.1)


def test_required_subjects_do_not_depend_on_the_gain_or_on_chance_agreement():
    def estimate_size(gain, disagreement, margin=0.02):
        influence, terms = np.tile([0.005, -0.005], 50), (np.zeros((100, 100)), np.zeros(0))
        noise = disagreement * np.repeat([0.005, -0.005], 50)
        first = MetricEstimate(0.7 + gain, influence + noise, *terms)
        difference = first - MetricEstimate(0.7, influence, *terms)
        return GainEstimate.from_difference(difference, 50).estimate_required_subjects(margin)

    # Standard errors of 0.05 and a correlation of 0.8 need 100 × 0.4 × (2.8 × 0.05 / 0.02)².
    for gain, disagreement in [(-0.03, 0.3), (0.0, 0.01), (0.01, 0.1), (0.05, 0.3)]:
        assert estimate_size(gain, disagreement) == pytest.approx(1960, rel=0.15)
    assert estimate_size(0.01, 0.1, margin=0.3) == 200
    assert np.isnan(estimate_size(0.01, 0.1, margin=0))


def test_heavy_tails_of_either_method_widen_a_gain():
    terms = (np.zeros((100, 100)), np.zeros(0))
    first = MetricEstimate(0.3, np.tile([0.005, -0.005], 50), *terms)
    light, heavy = (
        GainEstimate.from_difference(
            first - MetricEstimate(0.2, np.zeros(100), *terms, tail_weight=weight), 100
        )
        for weight in (0.0, 0.2)
    )
    assert heavy.sampling_half_width == pytest.approx(1.3 * light.sampling_half_width)


def test_association_test_is_exact_when_one_class_has_more_visits():
    rejections = []
    for seed in range(60):
        dataset = make_classification_dataset(
            (40, 10), n_features=30, effect=0, visits=6, seed=seed
        )
        rows = np.flatnonzero((dataset.target.values == 1) | (np.arange(300) % 6 == 0))
        rejections.append(
            compute_association_p_value(make_problem(dataset.take(rows), SPACE)) <= 0.05
        )
    assert np.mean(rejections) <= 0.12  # counting rows gave 0.78


@pytest.mark.parametrize("value", [0.9998, 1 - 1e-16])
def test_nearly_perfect_auc_keeps_a_narrow_interval(value):
    refit_influence = np.full((100, 100), 2e-5)
    estimate = MetricEstimate(
        value, np.zeros(100), refit_influence, np.zeros(0), transform_auc_interval
    )
    low, high = estimate.compute_interval()
    assert 0.98 < low < value <= high + 1e-12


def test_multiclass_estimate_is_the_mean_of_its_class_estimates():
    problem = make_problem(make_classification_dataset((12, 10, 10)), SPACE)
    held_out, labels = compute_held_out_scores(problem)["search"], problem.target.values
    (auc,) = estimate_metrics(held_out, problem.target, problem.dataset.subjects).values()
    scores, _ = held_out.sort_by_row()
    expected = [metrics.roc_auc_score(labels == label, scores[:, label]) for label in range(3)]
    assert [term.value for term in auc.by_class] == pytest.approx(expected)
    mean_influence = np.mean([term.influence for term in auc.by_class], axis=0)
    np.testing.assert_allclose(auc.influence, mean_influence, atol=1e-12)
