"""PGDM's constraint sets and optimality conditions, on synthetic rows."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import chisquare

from embeddings import PGDM
from embeddings.pgdm import (
    build_all_constraints,
    build_anchored_constraints,
    build_local_constraints,
    build_random_constraints,
    build_sampled_constraints,
    learn_weights,
)

pytestmark = pytest.mark.filterwarnings("error")


def make_cohort(seed, n_rows=40, n_features=6):
    """Return rows, labels and subjects: two visits each, three classes, a few hidden labels."""
    rng = np.random.default_rng(seed)
    subjects = np.arange(n_rows) // 2
    labels = subjects % 3
    rows = rng.normal(size=(n_rows, n_features))
    rows[:, :3] += 0.5 * labels[:, None]
    labels[rng.choice(n_rows, 4)] = -1
    return rows, labels, subjects


def to_set(pairs):
    listed = set(zip(pairs.first.tolist(), pairs.second.tolist(), strict=True))
    assert len(listed) == len(pairs)
    return listed


def list_eligible_pairs(labels, subjects, same):
    return {
        (i, j)
        for i, j in combinations(np.flatnonzero(labels >= 0).tolist(), 2)
        if subjects[i] != subjects[j] and (labels[i] == labels[j]) == same
    }


def assert_optimal(rows, constraints, weights):
    """Assert the KKT conditions, which prove a global minimum of a convex problem."""
    within, between = (
        (rows[pairs.first] - rows[pairs.second]) ** 2
        for pairs in (constraints.similar, constraints.dissimilar)
    )
    between = between[between.any(axis=1)]
    distances = np.sqrt(between @ weights)
    gradient = within.sum(axis=0) - (0.5 / distances) @ between / distances.sum()
    tolerance = 1e-6 * within.sum(axis=0)
    assert (weights >= 0).all()
    assert (gradient >= -tolerance).all()
    assert (np.abs(gradient) <= tolerance)[weights > 0].all()


def test_sampled_pairs_are_eligible_and_uniform():
    _, labels, subjects = make_cohort(0)
    rng = np.random.default_rng(0)
    all_pairs = build_sampled_constraints(labels, subjects, 10**6, rng)
    draws = [build_sampled_constraints(labels, subjects, 50, rng) for _ in range(400)]
    for kind, same in (("similar", True), ("dissimilar", False)):
        assert to_set(getattr(all_pairs, kind)) == list_eligible_pairs(labels, subjects, same)
        counts = Counter(pair for draw in draws for pair in to_set(getattr(draw, kind)))
        assert counts.keys() == list_eligible_pairs(labels, subjects, same)
        assert 40 * 400 < counts.total() <= 50 * 400
        assert chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("label", [-1, 0])
def test_no_dissimilar_pair_is_sampled_without_two_classes(label):
    drawn = build_sampled_constraints(np.full(9, label), np.arange(9), 5, np.random.default_rng(0))
    assert (len(drawn.similar), len(drawn.dissimilar)) == (5 * (label == 0), 0)


def test_anchored_pairs_join_each_anchor_to_its_nearest_of_all_rows():
    rows, labels, subjects = make_cohort(0)
    anchors, distances = np.arange(0, 40, 3), cdist(rows, rows)
    actual = build_anchored_constraints(labels, subjects, 2, rows, anchors)
    for pairs, same in ((actual.similar, True), (actual.dissimilar, False)):
        ranked = sorted(
            list_eligible_pairs(labels, subjects, same), key=lambda pair: distances[pair]
        )
        expected = {pair for anchor in anchors for pair in [p for p in ranked if anchor in p][:2]}
        assert to_set(pairs) == expected


def test_all_lists_each_pair_of_different_labelled_subjects_once():
    _, labels, subjects = make_cohort(0)
    constraints = build_all_constraints(labels, subjects)
    assert to_set(constraints.similar) == list_eligible_pairs(labels, subjects, True)
    assert to_set(constraints.dissimilar) == list_eligible_pairs(labels, subjects, False)


@pytest.mark.parametrize("n_pairs", [50, 10**9])
def test_random_draws_eligible_pairs_without_replacement(n_pairs):
    _, labels, subjects = make_cohort(0)
    constraints = build_random_constraints(labels, subjects, n_pairs, np.random.default_rng(0))
    for pairs, same in ((constraints.similar, True), (constraints.dissimilar, False)):
        all_pairs = list_eligible_pairs(labels, subjects, same)
        assert to_set(pairs) <= all_pairs
        assert len(pairs) == min(n_pairs, len(all_pairs))


@pytest.mark.parametrize("n_neighbors", [3, 15, 10**9])
def test_local_pairs_each_row_with_its_nearest_of_each_kind(n_neighbors):
    rows, labels, subjects = make_cohort(0)
    squared = cdist(rows, rows, "sqeuclidean")
    constraints = build_local_constraints(labels, subjects, n_neighbors, squared)
    for pairs, same in ((constraints.similar, True), (constraints.dissimilar, False)):
        all_pairs, expected = list_eligible_pairs(labels, subjects, same), set()
        for row in range(len(rows)):
            row_pairs = sorted((pair for pair in all_pairs if row in pair), key=squared.__getitem__)
            expected.update(row_pairs[:n_neighbors])
        assert to_set(pairs) == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("n_rows", "n_features"), [(30, 3), (30, 700), (180, 60)])
@pytest.mark.parametrize(
    "distort",
    [
        lambda rows: rows,
        lambda rows: rows * np.logspace(-4, 5, rows.shape[1]),
        np.round,
        lambda rows: rows**5,
        lambda rows: np.hstack([rows, rows[:, :2], np.ones((len(rows), 1))]),
        lambda rows: np.vstack([rows[:-8], rows[:8]]),
    ],
    ids=["plain", "units", "discrete", "outliers", "duplicate features", "duplicate rows"],
)
def test_weights_meet_the_optimality_conditions(seed, n_rows, n_features, distort):
    rows, labels, subjects = make_cohort(seed, n_rows, n_features)
    rows = distort(rows)
    for constraints in (
        build_all_constraints(labels, subjects),
        build_random_constraints(labels, subjects, 100, np.random.default_rng(seed)),
        build_local_constraints(labels, subjects, 5, cdist(rows, rows, "sqeuclidean")),
    ):
        assert_optimal(rows, constraints, learn_weights(rows, constraints))


def test_estimator_excludes_pairs_within_groups():
    rows, _, subjects = make_cohort(0)
    labels = subjects % 2
    model = PGDM().fit(rows, 2 * labels - 1, groups=[f"sub-{subject}" for subject in subjects])
    assert_optimal(rows, build_all_constraints(labels, subjects), model.learned_weights_)


def test_feature_equal_to_the_label_gets_a_dominant_finite_weight():
    rows, _, subjects = make_cohort(0)
    rows[:, 4] = subjects % 2
    weights = PGDM().fit(rows, subjects % 2).weights_
    assert np.isfinite(weights).all()
    assert weights[4] > 0.999 * weights.sum()


@pytest.mark.parametrize("shrinkage", [0.3, 1.0])
def test_shrinkage_blends_squared_distances_of_equal_mean(shrinkage):
    rows, _, subjects = make_cohort(0)
    learned, blended = (
        PGDM(shrinkage=fraction).fit_transform(rows, subjects % 3) for fraction in (0, shrinkage)
    )
    euclidean, learned, blended = (cdist(x, x, "sqeuclidean") for x in (rows, learned, blended))
    assert_allclose(learned.mean(), euclidean.mean())
    assert_allclose(blended, (1 - shrinkage) * learned + shrinkage * euclidean)
