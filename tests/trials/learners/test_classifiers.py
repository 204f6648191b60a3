"""The contract of every classifier. Its own test module compares its `fit` with a reference."""

import dataclasses
import itertools
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydantic import ValidationError

from trials.learners import CLASSIFIERS, LEARNERS
from trials.learners.base import TrainingData
from trials.targets import TARGET_TYPES, ClassificationTarget

GRIDS = {
    "lda": {"shrinkage": [0.5, 0, 1, 0.01]},
    "elastic_net": {"C": [1, 0.05, 30], "l1_ratio": [0.5, 0, 1]},
    "svm": {"C": [1, 0.001, 0.05, 30]},
    "gaussian_svm": {"C": [1, 0.01, 30], "gamma": [1, 0.1]},
}


# Extra trees score out of bag, not as a refit would, and have their own tests.
@pytest.fixture(params=[name for name in CLASSIFIERS if name != "extra_trees"])
def classifier(request):
    return CLASSIFIERS[request.param]


def expand_grid(classifier, grid=None):
    grid = grid or GRIDS[classifier.name]
    return [
        classifier.hyperparameters_type(**dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]


def make_folds(kind, n_rows, seed):
    rng = np.random.default_rng(seed)
    return {
        "rows": np.arange(n_rows),
        "subjects": rng.integers(2**62, size=n_rows // 3)[rng.integers(n_rows // 3, size=n_rows)],
        "thirds": rng.permutation(n_rows) % 3,
        "some_rows": np.where(rng.random(n_rows) < 0.2, np.arange(n_rows), -1),
    }[kind]


def assert_equals_refits(classifier, data, folds, settings):
    scores = classifier.cross_validate(data, folds, settings).scores
    refit_scores = np.zeros(
        (len(settings), len(folds), 1 if data.target.n_classes == 2 else data.target.n_classes)
    )
    for fold in np.unique(folds[folds >= 0]):
        held_out = folds == fold
        train = TrainingData(
            data.coordinates[~held_out],
            ClassificationTarget(data.target.values[~held_out], data.target.n_classes),
            data.balanced,
        )
        for index, scorer in enumerate(classifier.fit(train, settings)):
            refit_scores[index, held_out] = scorer.score(data.coordinates[held_out])
    for setting, actual, expected in zip(settings, scores, refit_scores, strict=True):
        # Unshrunk LDA with a singular covariance has scores in the millions.
        scale = np.abs(expected).max() if getattr(setting, "shrinkage", 1) == 0 else 1
        assert_allclose(actual, expected, rtol=0, atol=1e-4 * max(scale, 1), err_msg=str(setting))


@pytest.mark.parametrize("kind", ["rows", "subjects", "thirds", "some_rows"])
@pytest.mark.parametrize("n_dimensions", [1, 6, 30, 90])
def test_out_of_fold_scores_equal_refits(classifier, make_data, scenario, kind, n_dimensions):
    seed = sum(map(ord, scenario + kind)) + n_dimensions
    n_rows = 60 if kind == "thirds" else 36
    data = make_data(seed, n_rows, n_dimensions, [2, 2, 3, 2, 4][seed % 5], scenario, seed % 3 > 0)
    assert_equals_refits(classifier, data, make_folds(kind, n_rows, seed), expand_grid(classifier))


@pytest.mark.parametrize(
    ("n_rows", "n_dimensions", "kind"),
    [(190, 162, "some_rows"), (160, 1035, "some_rows"), (900, 20, "thirds"), (520, 520, "thirds")],
)
def test_full_sized_tables_equal_refits(classifier, make_data, n_rows, n_dimensions, kind):
    data = make_data(0, n_rows, n_dimensions, scenario="correlated")
    settings = expand_grid(classifier, classifier.default_grid)
    assert_equals_refits(classifier, data, make_folds(kind, n_rows, 0), settings)


def test_scorers_are_independent_of_the_folds(classifier, make_data):
    data, settings = make_data(0, 50, 8, 3), expand_grid(classifier)
    scorers = classifier.cross_validate(data, np.arange(50), settings).scorers
    for actual, expected in zip(scorers, classifier.fit(data, settings), strict=True):
        assert isinstance(actual, classifier.scorer_type)
        for field in dataclasses.fields(actual):
            assert_array_equal(getattr(actual, field.name), getattr(expected, field.name))


def test_scores_of_a_setting_are_independent_of_the_grid(classifier, make_data):
    data, settings = make_data(1, 50, 8), expand_grid(classifier) * 2
    scores_in_grid = classifier.cross_validate(data, np.arange(50), settings).scores
    assert_array_equal(
        scores_in_grid, classifier.cross_validate(data, np.arange(50), settings).scores
    )
    for setting, scores in zip(settings, scores_in_grid, strict=True):
        scores_alone = classifier.cross_validate(data, np.arange(50), [setting]).scores[0]
        assert_allclose(scores, scores_alone, atol=2e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_fit_that_lacks_a_class_scores_zero(classifier, make_data, n_classes):
    data, settings = make_data(2, 40, 3, n_classes), expand_grid(classifier)
    folds = np.where(data.target.values == 0, 99, np.arange(40))
    scores = classifier.cross_validate(data, folds, settings).scores
    assert not scores[:, data.target.values == 0].any()
    assert scores[0, data.target.values != 0].all()
    missing_class = TrainingData(
        data.coordinates, ClassificationTarget(np.maximum(data.target.values, 1), n_classes)
    )
    for scorer in classifier.fit(missing_class, settings):
        assert_array_equal(scorer.score(data.coordinates), np.zeros(scores.shape[1:]))


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize(("n_dimensions", "n_classes"), [(0, 2), (3, 2), (3, 3), (50, 2)])
def test_constant_rows_score_zero(classifier, n_dimensions, n_classes, balanced):
    labels = np.minimum(np.arange(31) % 4, n_classes - 1)
    data = TrainingData(
        np.full((31, n_dimensions), 0.1), ClassificationTarget(labels, n_classes), balanced
    )
    result = classifier.cross_validate(data, np.arange(31), expand_grid(classifier))
    assert not result.scores.any()
    assert not any(scorer.score(np.ones((2, n_dimensions))).any() for scorer in result.scorers)


@pytest.mark.parametrize("n_positive", [30, 24])
def test_held_out_label_does_not_leak_on_noise(classifier, n_positive):
    strong_penalties = {"lda": {"shrinkage": 1}, "elastic_net": {"C": 1e-4, "l1_ratio": 0}}
    setting = classifier.hyperparameters_type(**strong_penalties.get(classifier.name, {"C": 1e-4}))
    labels, aucs = (np.arange(60) < n_positive).astype(int), []
    for seed in range(200):
        data = TrainingData(
            np.random.default_rng(seed).normal(size=(60, 10)), ClassificationTarget(labels, 2)
        )
        scores = classifier.cross_validate(data, np.arange(60), [setting]).scores[0, :, 0]
        aucs.append(np.mean(scores[:n_positive, None] > scores[n_positive:]))
    assert abs(np.mean(aucs) - 0.5) < 0.05
    assert min(aucs) > 0.02
    assert max(aucs) < 0.95


def test_read_only_arrays_of_any_layout_are_accepted(classifier, make_data):
    data, settings, folds = make_data(3, 30, 4), expand_grid(classifier), np.arange(30)
    rows, labels = np.asfortranarray(data.coordinates), data.target.values.astype(np.int32)
    rows.flags.writeable = labels.flags.writeable = folds.flags.writeable = False
    assert_array_equal(
        classifier.cross_validate(
            TrainingData(rows, ClassificationTarget(labels, 2)), folds, settings
        ).scores,
        classifier.cross_validate(data, folds, settings).scores,
    )


def test_malformed_input_raises(classifier, make_data):
    data, settings = make_data(3, 30, 4), expand_grid(classifier)
    with pytest.raises(ValueError, match="one fold"):
        classifier.cross_validate(data, np.arange(29), settings)
    with pytest.raises(ValueError, match="label below 2"):
        classifier.fit(
            TrainingData(data.coordinates, ClassificationTarget(data.target.values * 2, 2)),
            settings,
        )
    data.coordinates[4, 1] = np.nan
    with pytest.raises(ValueError, match="finite"):
        classifier.fit(data, settings)


def test_settings_are_described_bounded_and_ordered_by_penalty(classifier):
    for name, field in classifier.hyperparameters_type.model_fields.items():
        assert field.description
        with pytest.raises(ValidationError):
            classifier.hyperparameters_type(**{name: -1})
        low, high = (
            classifier.hyperparameters_type(**{name: value}).get_complexity()
            for value in (0.1, 0.9)
        )
        assert high < low if name in ("shrinkage", "l1_ratio") else low < high


def test_runtime_estimate_grows_with_problem_size(classifier):
    estimate = classifier.estimate_runtime
    assert 0 < estimate(190, 15, 2, 0) < estimate(190, 15, 2, 38) < estimate(190, 15, 2, 190)
    assert estimate(190, 15, 2, 190) < estimate(190, 162, 2, 190) < estimate(190, 50_000, 2, 190)


def test_learners_import_neither_scikit_learn_nor_pandas():
    code = "import sys, trials.learners; sys.exit(bool({'sklearn', 'pandas'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_target_type_has_learners():
    assert LEARNERS.keys() == TARGET_TYPES.keys()
