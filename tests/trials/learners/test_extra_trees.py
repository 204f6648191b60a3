"""Extra trees on synthetic rows: against scikit-learn's, and on noise."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.metrics import r2_score, roc_auc_score

from trials.learners import LEARNERS
from trials.learners.base import TrainingData
from trials.learners.extra_trees import MAX_LEAVES, ExtraTreesHyperparameters
from trials.targets import ClassificationTarget, RegressionTarget

SETTINGS = [ExtraTreesHyperparameters(trees=100)]

pytestmark = pytest.mark.filterwarnings("error")


def fit_forests(data, settings):
    return LEARNERS[data.target.target_type]["extra_trees"].fit(data, settings)


def cross_validate(data, folds, settings):
    return LEARNERS[data.target.target_type]["extra_trees"].cross_validate(data, folds, settings)


def make_nonlinear_data(n_rows, seed):
    """Return rows, and a target that is uncorrelated with every column."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n_rows, 12))
    return rows, np.abs(rows[:, 0]) + (rows[:, 1] * rows[:, 2] > 0) + 0.3 * rng.normal(size=n_rows)


def make_regression_data(rows, values, **options):
    return TrainingData(rows, RegressionTarget(values), **options)


@pytest.mark.parametrize("bin_edges", [[1.3], [2.0], [0.9, 1.7]], ids=["even", "uneven", "three"])
def test_classification_auc_matches_scikit_learn(bin_edges):
    (rows, values), (new_rows, new_values) = (
        make_nonlinear_data(400, 0),
        make_nonlinear_data(2000, 1),
    )
    labels, truth = np.digitize(values, bin_edges), np.digitize(new_values, bin_edges)
    (forest,) = fit_forests(
        TrainingData(rows, ClassificationTarget(labels, len(bin_edges) + 1)), SETTINGS
    )
    reference = ExtraTreesClassifier(100, class_weight="balanced", random_state=0).fit(rows, labels)
    actual, expected = forest.score(new_rows), reference.predict_proba(new_rows)
    for k in range(-actual.shape[1], 0):
        members = truth == len(bin_edges) + 1 + k
        assert roc_auc_score(members, actual[:, k]) > roc_auc_score(members, expected[:, k]) - 0.02


def test_regression_r2_is_close_to_scikit_learn():
    (rows, values), (new_rows, truth) = make_nonlinear_data(400, 0), make_nonlinear_data(2000, 1)
    (forest,) = fit_forests(make_regression_data(rows, values), SETTINGS)
    actual = forest.score(new_rows)[:, 0] + values.mean()
    reference = ExtraTreesRegressor(100, max_features=7, min_samples_split=5, random_state=0)
    expected = reference.fit(rows, values).predict(new_rows)
    assert r2_score(truth, actual) > r2_score(truth, expected) - 0.05 > 0.3
    assert np.corrcoef(actual, expected)[0, 1] > 0.95


def test_out_of_bag_auc_estimates_test_auc():
    differences = []
    for seed in range(0, 12, 2):  # the AUC of a single cohort varies by 0.02
        (rows, values), (new_rows, new_values) = (
            make_nonlinear_data(800, seed),
            make_nonlinear_data(2000, seed + 1),
        )
        data = TrainingData(rows, ClassificationTarget((values > 1.3).astype(int), 2))
        result = cross_validate(data, np.arange(800), [ExtraTreesHyperparameters()])
        test_auc = roc_auc_score(new_values > 1.3, result.scorers[0].score(new_rows))
        differences.append(roc_auc_score(data.target.values, result.scores[0]) - test_auc)
    assert abs(np.mean(differences)) < 0.04


@pytest.mark.parametrize("n_visits", [1, 4])
@pytest.mark.parametrize("is_regression", [False, True])
def test_neither_other_visits_nor_the_held_out_target_leak_on_noise(n_visits, is_regression):
    subjects, correlations = np.arange(40).repeat(n_visits), []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        rows = rng.normal(size=(40, 8))[subjects] + 0.05 * rng.normal(size=(len(subjects), 8))
        values = (rng.normal(size=40) if is_regression else np.arange(40) < 13)[subjects]
        data = TrainingData(
            rows, ClassificationTarget(values.astype(int), 2), subjects=subjects, seed=seed
        )
        if is_regression:
            data = make_regression_data(rows, values, subjects=subjects, seed=seed)
        scores = cross_validate(data, subjects, SETTINGS).scores[0, :, 0]
        correlations.append(np.corrcoef(scores, values)[0, 1])
    assert abs(np.mean(correlations)) < 0.08


def test_forest_depends_on_the_seed_and_not_on_the_folds():
    rows, values = make_nonlinear_data(60, 0)
    folds = np.where(np.arange(60) < 20, np.arange(60), -1)
    result = cross_validate(make_regression_data(rows, values, seed=1), folds, SETTINGS)
    same, other = (
        fit_forests(make_regression_data(rows, values, seed=seed), SETTINGS)[0] for seed in (1, 2)
    )
    assert_array_equal(result.scorers[0].score(rows), same.score(rows))
    assert not np.allclose(same.score(rows), other.score(rows))
    assert_array_equal(result.scores[0, :, 0] != 0, folds >= 0)
    assert_array_equal(same.score(np.asfortranarray(rows)[7:8]), same.score(rows)[7:8])


@pytest.mark.parametrize(
    "data",
    [
        TrainingData(np.full((31, 3), 0.1), ClassificationTarget(np.arange(31) % 3 // 2, 2)),
        TrainingData(make_nonlinear_data(31, 0)[0], ClassificationTarget(np.ones(31, int), 2)),
        TrainingData(make_nonlinear_data(31, 0)[0], ClassificationTarget(np.arange(31) % 2, 3)),
        make_regression_data(make_nonlinear_data(31, 0)[0], np.full(31, 0.1)),
    ],
    ids=["constant rows", "one class", "two of three classes", "constant values"],
)
def test_constant_data_or_a_missing_class_scores_zero(data):
    result = cross_validate(data, np.arange(31), SETTINGS)
    assert_allclose(result.scores, 0, atol=0)
    assert not result.scorers[0].score(data.coordinates).any()


def test_tree_size_is_bounded_in_the_row_count():
    (small,), (large,) = (
        fit_forests(
            make_regression_data(*make_nonlinear_data(n_rows, 0)),
            [ExtraTreesHyperparameters(trees=5)],
        )
        for n_rows in (10 * MAX_LEAVES, 50 * MAX_LEAVES)
    )
    assert len(large.threshold) < 1.5 * len(small.threshold)


def test_balanced_option_equalizes_recall_of_unequal_classes():
    rng = np.random.default_rng(0)
    labels = (rng.random(4400) < 0.2).astype(int)
    rows = rng.normal(size=(4400, 12)) + 0.5 * labels[:, None]
    recalls = []
    for balanced in (True, False):
        (forest,) = fit_forests(
            TrainingData(rows[:400], ClassificationTarget(labels[:400], 2), balanced), SETTINGS
        )
        is_correct = (forest.score(rows[400:])[:, 0] > 0) == labels[400:]
        recalls.append([is_correct[labels[400:] == label].mean() for label in (0, 1)])
    assert_allclose(recalls[0], 0.76, atol=0.08)
    assert recalls[1][0] > 0.95 > 0.4 > recalls[1][1]


def test_columns_are_sampled_uniformly_and_constant_ones_are_skipped():
    rng = np.random.default_rng(0)
    rows, labels = np.zeros((60, 300)), np.arange(60) % 2
    rows[:, ::30] = rng.normal(size=(60, 1))
    (forest,) = fit_forests(
        TrainingData(rows, ClassificationTarget(labels, 2)), [ExtraTreesHyperparameters(trees=4000)]
    )
    assert forest.left_child[forest.roots].all()
    counts = np.bincount(forest.feature[forest.roots], minlength=300)
    assert counts[::30].sum() == 4000
    assert_allclose(counts[::30], 400, rtol=0.25)


def test_scores_equal_a_recursive_traversal():
    rows, values = make_nonlinear_data(70, 0)
    (forest,) = fit_forests(
        make_regression_data(rows, values), [ExtraTreesHyperparameters(trees=25)]
    )

    def find_leaf_value(row, node):
        if not forest.left_child[node]:
            return forest.value[node]
        return find_leaf_value(
            row, forest.left_child[node] + (row[forest.feature[node]] > forest.threshold[node])
        )

    new_rows = make_nonlinear_data(70, 1)[0]
    expected = [
        np.mean([find_leaf_value(row, root) for root in forest.roots], axis=0) for row in new_rows
    ]
    assert_allclose(forest.score(new_rows), expected)


@pytest.mark.parametrize("field", ["roots", "feature", "left_child"])
@pytest.mark.parametrize("bad_index", [-1, 10**9])
def test_out_of_bounds_node_index_raises(field, bad_index):
    rows, values = make_nonlinear_data(30, 0)
    (forest,) = fit_forests(make_regression_data(rows, values), SETTINGS)
    corrupted = replace(forest, **{field: np.append(bad_index, getattr(forest, field)[1:])})
    with pytest.raises(IndexError):
        corrupted.score(rows)


def test_threshold_that_rounds_to_the_maximum_adds_no_node():
    rows = 1e9 + 1.2e-7 * np.random.default_rng(0).integers(2, size=(6, 1))
    (forest,) = fit_forests(TrainingData(rows, ClassificationTarget(np.arange(6) % 2, 2)), SETTINGS)
    assert np.diff(forest.roots).max() == 3
