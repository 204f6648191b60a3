"""Out-of-fold scores against scikit-learn's models, refitted without the fold."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_ridge, linear_model
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer

from trials.learners import REGRESSORS
from trials.learners.base import TrainingData
from trials.targets import RegressionTarget

GRIDS = {
    "ridge": {"alpha": [10, 0.01, 10_000]},
    "elastic_net": {"alpha": [0.1, 0.02, 5], "l1_ratio": [0.5, 0.1, 1]},
    "kernel_ridge": {"alpha": [1, 0.01], "gamma": [0.5, 0.05]},
}
N_ROWS = 36
FOLDS = {
    "rows": np.arange(N_ROWS),
    "subjects": 2**60 + np.random.default_rng(0).integers(14, size=N_ROWS),
    "thirds": np.arange(N_ROWS) % 3,
    "some_rows": np.where(np.arange(N_ROWS) % 5, -1, np.arange(N_ROWS)),
}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=GRIDS)
def regressor(request):
    return REGRESSORS[request.param]


def expand_grid(regressor):
    grid = GRIDS[regressor.name]
    combinations = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    return [regressor.hyperparameters_type(**options) for options in combinations]


def make_regression_data(rows, values):
    return TrainingData(rows, RegressionTarget(values))


def generate_data(n_dimensions, n_rows=N_ROWS):
    rng = np.random.default_rng(n_dimensions)
    rows = rng.normal(size=(n_rows, n_dimensions)) + rng.normal(size=(n_rows, 1)) + 0.5
    return make_regression_data(rows, 70 + 5 * rows[:, 0] + 4 * rng.normal(size=n_rows))


def compute_reference_scores(name, setting, data, train, new_rows):
    """Return scikit-learn's prediction minus the training mean."""
    rows, y = (
        data.coordinates[train],
        data.target.values[train] - data.target.values[train].mean(),
    )
    if name == "ridge":
        return linear_model.Ridge(setting.alpha).fit(rows, y).predict(new_rows)
    if name == "elastic_net":
        model = linear_model.ElasticNet(**setting.model_dump(), tol=1e-11, max_iter=10**6)
        return (
            model.fit(rows, y / data.target.values.std()).predict(new_rows)
            * data.target.values.std()
        )
    train_kernel, new_kernel = (
        rbf_kernel(x, rows, gamma=setting.gamma / rows.shape[1]) for x in (rows, new_rows)
    )
    center = KernelCenterer().fit(train_kernel).transform
    model = kernel_ridge.KernelRidge(setting.alpha, kernel="precomputed")
    return model.fit(center(train_kernel), y).predict(center(new_kernel))


@pytest.mark.parametrize("kind", FOLDS)
@pytest.mark.parametrize("n_dimensions", [1, 6, 80])
def test_out_of_fold_scores_equal_refits(regressor, n_dimensions, kind):
    data, folds, settings = generate_data(n_dimensions), FOLDS[kind], expand_grid(regressor)
    actual = regressor.cross_validate(data, folds, settings).scores
    for setting, scores in zip(settings, actual, strict=True):
        expected = np.zeros(N_ROWS)
        for held_out in folds == np.unique(folds[folds >= 0])[:, None]:
            expected[held_out] = compute_reference_scores(
                regressor.name, setting, data, ~held_out, data.coordinates[held_out]
            )
        assert_allclose(
            scores[:, 0], expected, atol=1e-4 * data.target.values.std(), err_msg=str(setting)
        )


@pytest.mark.parametrize("n_dimensions", [1, 6, 80])
def test_new_rows_are_scored_as_by_scikit_learn(regressor, n_dimensions):
    data, settings = generate_data(n_dimensions), expand_grid(regressor)
    new_rows = np.random.default_rng(1).normal(size=(9, n_dimensions))
    with_folds = regressor.cross_validate(data, FOLDS["thirds"], settings).scorers
    for scorers in (regressor.fit(data, settings), with_folds):
        for setting, scorer in zip(settings, scorers, strict=True):
            assert type(scorer) is regressor.scorer_type
            expected = compute_reference_scores(
                regressor.name, setting, data, slice(None), new_rows
            )
            assert_allclose(
                scorer.score(new_rows)[:, 0], expected, atol=1e-4 * data.target.values.std()
            )


@pytest.mark.parametrize("n_dimensions", [3, 50])
@pytest.mark.parametrize("constant", ["rows", "values"])
def test_constant_rows_or_target_score_zero(regressor, n_dimensions, constant):
    data = generate_data(n_dimensions)
    rows = np.full_like(data.coordinates, 0.1) if constant == "rows" else data.coordinates
    values = np.full(N_ROWS, 2.7) if constant == "values" else data.target.values
    result = regressor.cross_validate(
        make_regression_data(rows, values), FOLDS["rows"], expand_grid(regressor)
    )
    assert not result.scores.any()
    assert not any(scorer.score(data.coordinates).any() for scorer in result.scorers)


def test_a_fold_of_all_rows_scores_zero(regressor):
    folds = np.zeros(N_ROWS, int)
    assert not regressor.cross_validate(
        generate_data(4), folds, expand_grid(regressor)
    ).scores.any()


def test_scores_scale_with_the_target(regressor):
    data, settings = generate_data(6), expand_grid(regressor)
    scores, in_other_units = (
        regressor.cross_validate(
            make_regression_data(data.coordinates, values), FOLDS["rows"], settings
        ).scores
        for values in (data.target.values, 1e-6 * data.target.values + 1)
    )
    assert_allclose(1e6 * in_other_units, scores, atol=1e-5)


def test_read_only_arrays_of_any_layout_are_accepted(regressor):
    data, settings, folds = generate_data(4), expand_grid(regressor), FOLDS["subjects"].copy()
    rows, values = np.asfortranarray(data.coordinates), data.target.values.copy()
    rows.flags.writeable = values.flags.writeable = folds.flags.writeable = False
    assert_allclose(
        regressor.cross_validate(make_regression_data(rows, values), folds, settings).scores,
        regressor.cross_validate(data, folds, settings).scores,
        atol=1e-9,
    )
    assert_array_equal(rows, data.coordinates)
