"""The selection of nuisance variables, and their strata."""

import numpy as np
import pandas as pd
import pytest

from trials.dataset import ColumnData
from trials.inference.nuisance import find_nuisance_adjustment
from trials.targets import ClassificationTarget

N_ROWS = 300
LABELS = np.arange(N_ROWS) % 2


def find_adjustment(labels=LABELS, subjects=None, sites=None, is_missing=None, **confounds):
    return find_nuisance_adjustment(
        ClassificationTarget(labels, labels.max() + 1),
        np.arange(N_ROWS) if subjects is None else subjects,
        sites,
        [(name, ColumnData(v[:, None], np.array([False]))) for name, v in confounds.items()],
        np.zeros((N_ROWS, 1), bool) if is_missing is None else is_missing,
    )


def test_variables_that_do_not_predict_the_label_are_ignored():
    rng = np.random.default_rng(0)
    assert not find_adjustment(is_missing=rng.random((N_ROWS, 40)) < 0.1, age=rng.random(N_ROWS))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_strata_balance_each_confound(n_classes):
    rng, labels = np.random.default_rng(0), np.arange(N_ROWS) % n_classes
    confounds = {"age": rng.normal(1.6 * (labels == 1)), "education": rng.normal(labels == 0)}
    adjustment = find_adjustment(labels, **confounds)
    assert adjustment.names == ("age", "education")
    table = pd.DataFrame(confounds | {"is_first": labels == 0}).astype(float)
    within = table - table.groupby(adjustment.strata).transform("mean")
    differences = [frame.cov()["is_first"].iloc[:2].abs() for frame in (table, within)]
    assert (differences[1] < 0.2 * differences[0]).all()


def test_confound_with_equal_means_and_unequal_variances_is_found():
    deviations = np.random.default_rng(0).normal(size=N_ROWS // 4).repeat(4)
    age = deviations * (1 + 2 * LABELS) * np.resize([1, 1, -1, -1], N_ROWS)
    assert find_adjustment(age=age).names == ("age",)


def test_pattern_of_missing_values_is_found_at_equal_counts():
    is_first = np.random.default_rng(0).random(N_ROWS) < 0.3 + 0.4 * LABELS
    adjustment = find_adjustment(is_missing=np.column_stack([is_first, ~is_first]))
    assert adjustment.names == ("missingness",)
    assert pd.Series(is_first).groupby(adjustment.strata).nunique().tolist() == [1, 1]


def test_strata_keep_subjects_whole_and_are_nested_in_sites():
    subjects = np.arange(N_ROWS) // 3
    labels, sites = subjects % 2, subjects % 3
    age = np.random.default_rng(0).normal(labels)
    strata = find_adjustment(labels, subjects, sites, age=age).strata
    assert len(set(strata)) > 3
    assert (pd.Series(strata).groupby(subjects).nunique() == 1).all()
    assert (pd.Series(sites).groupby(strata).nunique() == 1).all()
