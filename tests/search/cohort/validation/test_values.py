"""Near duplicates, informative missingness and outliers."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from search.cohort import find_near_duplicates
from search.cohort.validation.duplicates import find_near_duplicate_pairs


def append_rescans(table, rows, error=0.15, seed=1):
    rescans = table.iloc[rows].copy()
    features = rescans.columns[2:]
    rescans[features] += np.random.default_rng(seed).normal(0, error, (len(rescans), len(features)))
    return pd.concat([table, rescans.assign(id=[f"R{n:04d}" for n in range(len(rescans))])])


@pytest.mark.parametrize("n_duplicates", [1, 2, 6])
def test_rescans_under_new_ids_are_one_subject(n_duplicates, make_noise_table, load_tables):
    rows = np.repeat(np.arange(30), n_duplicates)
    table = append_rescans(make_noise_table(60, 30), rows)
    table.iloc[::7, 5] = np.nan
    cohort = load_tables(table)
    assert list(cohort.subjects) == list(cohort.groups) == list(cohort.ids[[*range(60), *rows]])


@pytest.mark.parametrize("n_rescans", [0, 3, 15])
def test_rescans_are_found_in_small_cohorts_with_a_shared_factor(n_rescans):
    n_subjects, pairs = 30 - n_rescans, []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        values = rng.normal(size=(n_subjects, 34)) + 1.5 * rng.normal(size=(n_subjects, 1))
        rescans = values[:n_rescans] + rng.normal(0, 0.25, (n_rescans, 34))
        pairs += {
            tuple(sorted(pair))
            for pair in find_near_duplicate_pairs(np.vstack([values, rescans]), np.arange(30))
        }
    n_true = sum(second - first == n_subjects for first, second in pairs)
    assert n_true >= 0.9 * 20 * n_rescans
    assert len(pairs) - n_true <= 5


def test_single_pair_is_grouped_but_not_merged(make_noise_table, load_tables):
    cohort = load_tables(append_rescans(make_noise_table(60, 30), [4]))
    assert (len(set(cohort.subjects)), cohort.groups[-1]) == (61, "P0004")
    assert set(cohort.flagged_rows["id"]) == {"P0004", "R0000"}


@pytest.mark.parametrize("shape", [(20, 6), (300, 5), (100, 12), (60, 200)])
@pytest.mark.parametrize(
    "transform", [np.positive, np.exp, np.rint, lambda x: x + 3 * np.sign(x[:, :1])]
)
def test_distinct_subjects_are_not_near_duplicates(shape, transform):
    n_false_positives = 0
    for seed in range(5):
        first, second = map(transform, 3 * np.random.default_rng(seed).normal(size=(2, *shape)))
        n_false_positives += (
            len(find_near_duplicate_pairs(first, np.arange(len(first))))
            + find_near_duplicates(first, second).sum()
        )
    assert n_false_positives == 0


def test_partitioned_search_finds_duplicates_in_a_large_cohort():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3300, 30))
    values[:100] = values[100:200] + rng.normal(0, 0.1, (100, 30))
    pairs = {
        tuple(sorted(pair)) for pair in find_near_duplicate_pairs(values, np.arange(3300)).tolist()
    }
    assert pairs <= {(row, row + 100) for row in range(100)}
    assert len(pairs) >= 98


def test_memory_is_linear_in_new_rows():
    rng = np.random.default_rng(0)
    known, new = rng.normal(size=(600, 20)), rng.normal(size=(40_000, 20))
    new[:50] = known[:50] + rng.normal(0, 0.05, (50, 20))
    new[::2, 3] = new[60] = np.nan
    tracemalloc.start()
    is_duplicate = find_near_duplicates(known, new)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert is_duplicate[:50].all()
    assert is_duplicate.sum() <= 52
    assert peak < 4 * 600 * 40_000 / 2  # half of one matrix of all distances


@pytest.mark.parametrize(("patient_rate", "control_rate"), [(1, 0), (0.7, 0.1), (0.05, 0.4)])
def test_columns_with_informative_missingness_are_excluded(
    patient_rate, control_rate, make_noise_table, load_tables, get_column_reasons
):
    table, rng = make_noise_table(), np.random.default_rng(0)
    missing_rate = np.where(table["group"] == "AD", patient_rate, control_rate)
    for index in range(12):
        table.loc[rng.random(120) < (missing_rate if index < 4 else 0.3), f"m{index}"] = np.nan
    cohort = load_tables(table)
    assert cohort.feature_sets["all"] == tuple(f"m{index}" for index in range(4, 12))
    assert get_column_reasons(cohort)["m0"] == "its blanks follow the label"
    requested = load_tables(table, include="m[01]")
    assert len(requested.feature_sets["all"]) == 10
    assert any("m0, m1. They were requested" in notice for notice in requested.notices)


@pytest.mark.parametrize("factor", [10, 1e4, 1e-3, -100])
def test_outlier_cell_is_reported(factor, make_noise_table, load_tables):
    table = make_noise_table().assign(skewed=np.random.default_rng(1).lognormal(size=120))
    assert load_tables(table).flagged_rows.empty
    table.loc[7, "m3"] = 10.0 * factor
    cohort = load_tables(table)
    flag = ["P0007", f"an outlier (m3 is {10 * factor:g})"]
    assert cohort.flagged_rows.to_numpy().tolist() == [flag]
    assert cohort.notices[0].startswith("Column 'm3' of table 1, in data row 8,")


def test_outlier_in_a_confound_is_reported(make_noise_table, load_tables):
    table = make_noise_table().assign(age=np.linspace(60, 80, 120))
    table.loc[3, "age"] *= 365
    assert (
        "Column 'age' of table 1, in data row 4" in load_tables(table, confounds="age").notices[0]
    )
