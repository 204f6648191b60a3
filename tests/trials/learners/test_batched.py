"""The batched elastic-net solver against a refit of each fold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet

from tests.trials.learners.test_classifiers import assert_equals_refits, expand_grid
from trials.learners import CLASSIFIERS, REGRESSORS
from trials.learners.base import TrainingData
from trials.learners.elastic_net.batched import BatchedFoldSolver
from trials.targets import ClassificationTarget, RegressionTarget

ELASTIC_NET = CLASSIFIERS["elastic_net"]
FOLDS = {
    "rows": np.arange(48),
    "visits": np.append(np.arange(44), np.random.default_rng(0).integers(44, size=46)),
    "some rows": np.where(np.arange(70) % 3, np.arange(70), -1),
}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def unsolved_masks(monkeypatch):
    """Record, for each penalty, the mask of the folds that needed a separate fit."""
    masks, solve = [], BatchedFoldSolver.solve

    def record_solve(*arguments):
        scores, unsolved = solve(*arguments)
        masks.append(unsolved.copy())
        return scores, unsolved

    monkeypatch.setattr(BatchedFoldSolver, "solve", record_solve)
    return masks


@pytest.mark.parametrize("kind", FOLDS)
@pytest.mark.parametrize("n_dimensions", [1, 7, 70])
def test_classification_equals_refits(make_data, unsolved_masks, scenario, kind, n_dimensions):
    seed, folds = sum(map(ord, scenario + kind)) + n_dimensions, FOLDS[kind]
    data = make_data(seed, len(folds), n_dimensions, [2, 2, 3][seed % 3], scenario, seed % 4 > 0)
    settings = expand_grid(ELASTIC_NET, {"C": [1, 0.1, 30], "l1_ratio": [0.5, 0, 1]})
    assert_equals_refits(ELASTIC_NET, data, folds, settings)
    assert not np.all(unsolved_masks)


@pytest.mark.parametrize("kind", FOLDS)
@pytest.mark.parametrize("n_dimensions", [1, 7, 70])
def test_regression_equals_scikit_learn(make_data, unsolved_masks, scenario, kind, n_dimensions):
    folds, regressor = FOLDS[kind], REGRESSORS["elastic_net"]
    rows = make_data(n_dimensions, len(folds), n_dimensions, scenario=scenario).coordinates
    values = rows[:, -1] + np.random.default_rng(1).normal(size=len(rows))
    values /= values.std()
    settings = expand_grid(regressor, {"alpha": [0.05, 0.4, 9], "l1_ratio": [0.5]})
    data = TrainingData(rows, RegressionTarget(values))
    actual = regressor.cross_validate(data, folds, settings).scores[:, :, 0]
    for setting, scores in zip(settings, actual, strict=True):
        model = ElasticNet(**dict(setting), tol=1e-12, max_iter=10**6, warm_start=True)
        for held_out in folds == np.unique(folds[folds >= 0])[::4, None]:
            expected = (
                model.fit(rows[~held_out], values[~held_out]).predict(rows[held_out])
                - values[~held_out].mean()
            )
            assert_allclose(scores[held_out], expected, atol=1e-5)
    assert not actual[-1].any()
    assert not actual[:, folds < 0].any()
    assert not np.all(unsolved_masks)


def test_default_grid_leaves_few_folds_unsolved(make_data, unsolved_masks):
    data = make_data(0, 200, 20, scenario="correlated")
    ELASTIC_NET.cross_validate(
        data, np.arange(200), expand_grid(ELASTIC_NET, ELASTIC_NET.default_grid)
    )
    assert np.mean(unsolved_masks) < 0.02


def test_fold_of_an_influential_row_is_solved_separately(make_data, unsolved_masks):
    data = make_data(0, 60, 4)
    data.coordinates[:, 0] = (2.0 * data.target.values - 1) * np.where(np.arange(60) == 7, -1, 1)
    assert_equals_refits(
        ELASTIC_NET, data, np.arange(60), expand_grid(ELASTIC_NET, {"C": [100], "l1_ratio": [0]})
    )
    assert unsolved_masks[0][7]
    assert not unsolved_masks[0].all()


@pytest.mark.parametrize("balanced", [True, False])
def test_folds_equal_refits_near_the_penalty_that_zeroes_all_coefficients(make_data, balanced):
    data = make_data(1, 50, 3, balanced=balanced)
    settings = expand_grid(ELASTIC_NET, {"C": np.geomspace(0.01, 0.3, 120).tolist()})
    assert_equals_refits(ELASTIC_NET, data, np.arange(50), settings)
    nonzero_fractions = (
        ELASTIC_NET.cross_validate(data, np.arange(50), settings)
        .scores.astype(bool)
        .mean(axis=(1, 2))
    )
    assert (nonzero_fractions[0], nonzero_fractions[-1]) == (0, 1)
    assert ((nonzero_fractions > 0) & (nonzero_fractions < 1)).any()


def test_folds_in_several_chunks_equal_refits(make_data):
    data, settings = make_data(0, 700, 5), expand_grid(ELASTIC_NET, {"C": [0.1]})
    scores = ELASTIC_NET.cross_validate(data, np.arange(700), settings).scores[0]
    for row in range(0, 700, 37):
        train = np.arange(700) != row
        (scorer,) = ELASTIC_NET.fit(
            TrainingData(
                data.coordinates[train], ClassificationTarget(data.target.values[train], 2)
            ),
            settings,
        )
        assert_allclose(scores[[row]], scorer.score(data.coordinates[[row]]), atol=1e-5)
