"""Synthetic classification data for the learners' tests."""

import numpy as np
import pytest

from trials.learners.base import TrainingData
from trials.targets import ClassificationTarget

SCENARIOS = [
    "plain",
    "noise",
    "separable",
    "correlated",
    "duplicate_rows",
    "duplicate_columns",
    "constant_columns",
    "discrete",
    "rare_category",
    "outlier",
]


def _make_data(seed, n_rows, n_dimensions, n_classes=2, scenario="plain", balanced=True):
    """Return standardised rows in unequal classes of at least three rows each."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(n_classes, n_rows, p=rng.dirichlet(np.full(n_classes, 4.0)))
    labels[: 3 * n_classes] = np.arange(3 * n_classes) % n_classes
    rows = rng.normal(size=(n_rows, n_dimensions))
    distance = {"noise": 0, "separable": 8}.get(scenario, 1.5)
    rows += distance * rng.normal(size=(n_classes, n_dimensions))[labels] / np.sqrt(n_dimensions)
    half = n_dimensions // 2
    if scenario == "correlated":
        rows += 3 * rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, n_dimensions))
    if scenario == "duplicate_rows":
        rows = rows[rng.integers(n_rows // 2, size=n_rows)]
    if scenario == "duplicate_columns":
        rows[:, :half] = rows[:, n_dimensions - half :]
    if scenario == "discrete":
        rows = np.sign(rows)
    if scenario == "rare_category":
        rows[:, :half] = np.arange(n_rows)[:, None] == rng.integers(n_rows, size=half)
    if scenario == "outlier":
        rows[0] *= 30
    rows = (rows - rows.mean(axis=0)) / np.maximum(rows.std(axis=0), 1e-9)
    if scenario == "constant_columns":
        rows[:, :half] = np.arange(half) * 0.1
    return TrainingData(rows, ClassificationTarget(labels, n_classes), balanced)


@pytest.fixture(scope="session")
def make_data():
    return _make_data


@pytest.fixture(params=SCENARIOS)
def scenario(request):
    return request.param
