"""Preprocessing, compared with scikit-learn and neuroCombat on synthetic features."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from trials.dataset import ColumnData, FeatureData
from trials.preprocessing import fit_preprocessor

pytestmark = pytest.mark.filterwarnings("error")
NAN = np.nan


def make_columns(values, categories=()):
    values = np.array(values, dtype=float)
    return ColumnData(values, np.isin(np.arange(values.shape[1]), categories))


def make_cohort(seed=0, n_rows=90, n_features=8, missing_rate=0.0):
    """Return features that depend on head size, age, sex and site; the last is categorical."""
    rng = np.random.default_rng(seed)
    sites, sex = np.arange(n_rows) % 3, rng.integers(0, 2, n_rows)
    age = rng.normal(70, 5, n_rows) + 4 * sites
    head = rng.normal(1.5e6, 1e5, n_rows) + 1e5 * sex
    values = rng.normal(size=(n_rows, n_features)) * (1 + sites[:, None])
    values += 5 * rng.normal(size=(3, n_features))[sites]
    values += (0.2 * age + sex + 1e-5 * head)[:, None]
    values[:, -1] = rng.integers(0, 3, n_rows)
    confounds = np.column_stack([age, sex])
    for array in (values, head, confounds):
        array[rng.random(array.shape) < missing_rate] = NAN
    scales = np.arange(n_features) < 3
    features = make_columns(values, [n_features - 1])
    return FeatureData(features, head, scales, make_columns(confounds, [1]), sites)


def fit_transform(feature_data):
    return fit_preprocessor(feature_data).transform(feature_data)


@pytest.mark.parametrize("seed", range(8))
def test_numeric_columns_match_median_imputation_and_standard_scaling(seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(30 + seed, 9)) + 50) * np.logspace(-9, 9, 9)
    values[rng.random(values.shape) < 0.2] = NAN
    peer = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit(values[:-10])
    fitted = fit_preprocessor(FeatureData(make_columns(values[:-10])))
    rows = fitted.transform(FeatureData(make_columns(np.asfortranarray(values))))
    assert_allclose(rows, peer.transform(values), atol=1e-11)
    assert rows.flags.c_contiguous


def test_categories_match_one_hot_encoding():
    values = np.array([[2, 0.5, 1], [0, 0.1, 1], [5, 0.7, 0], [2, 0.2, 0], [2, 0.9, 1]])
    feature_data = FeatureData(make_columns(values, [0, 2]))
    indicators = OneHotEncoder(sparse_output=False).fit_transform(values[:, [0, 2]])
    expected = StandardScaler().fit_transform(np.column_stack([values[:, 1], indicators]))
    assert_allclose(fit_transform(feature_data), expected)
    assert fit_preprocessor(feature_data).source_columns.tolist() == [1, 0, 0, 0, 2, 2]


def test_unseen_or_missing_category_encodes_as_the_training_mean():
    fitted = fit_preprocessor(FeatureData(make_columns([[0, 1], [0, 0], [2, 1], [NAN, 1]], [0, 1])))
    rows = fitted.transform(FeatureData(make_columns([[1, 0], [NAN, 0]], [0, 1])))
    assert_allclose(rows[:, :2], 0, atol=1e-12)
    assert rows[:, 2:].all()


def test_constant_and_empty_columns_are_dropped():
    train = [[0.1, NAN, 1, 3, 0.3], [0.1, NAN, 2, NAN, 0.1 + 0.2], [NAN, NAN, 4, 3, 0.3]]
    fitted = fit_preprocessor(FeatureData(make_columns(train, [3])))
    rows = fitted.transform(
        FeatureData(make_columns([[0.1, NAN, 2, 3, 0.3], [9, 9, 2, 1, 9]], [3]))
    )
    assert fitted.source_columns.tolist() == [2]
    assert_array_equal(rows[0], rows[1])


def test_constant_features_give_one_column_of_zeros():
    feature_data = make_cohort()
    fitted = fit_preprocessor(replace(feature_data, features=make_columns(np.ones((90, 8)))))
    assert_array_equal(fitted.transform(feature_data), np.zeros((90, 1)))
    assert fitted.source_columns.tolist() == [0]


def test_head_size_and_confound_correction_matches_least_squares_residuals():
    feature_data = replace(make_cohort(), sites=None)
    feature_data.head_size[[3, 80]] = feature_data.confounds.values[[5, 81], 0] = NAN
    design = np.column_stack([feature_data.head_size, feature_data.confounds.values])
    design = (
        make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
        .fit(design[:70])
        .transform(design)
    )
    design = design.clip(design[:70].min(axis=0), design[:70].max(axis=0))
    residuals = feature_data.features.values[:, :7].copy()
    for part, used in ((residuals[:, :3], design), (residuals[:, 3:], design[:, 1:])):
        part -= LinearRegression().fit(used[:70], part[:70]).predict(used)
    rows = fit_preprocessor(feature_data.take(np.arange(70))).transform(feature_data)
    expected = StandardScaler().fit(residuals[:70]).transform(residuals)
    assert_allclose(rows[:, :7], expected, atol=1e-9)
    uncorrected = fit_preprocessor(FeatureData(feature_data.features.take(np.arange(70))))
    assert_allclose(rows[:, 7:], uncorrected.transform(feature_data)[:, 7:])


def test_feature_fully_explained_by_the_correction_is_dropped():
    feature_data = make_cohort()
    values = feature_data.features.values
    values[:, 0] = feature_data.head_size
    values[:, 4] = 0.1 * feature_data.confounds.values[:, 0]
    values[:, 5] = np.array([1.5, 3.0, 3.0])[feature_data.sites]
    assert fit_preprocessor(feature_data).source_columns.tolist() == [1, 2, 3, 6, 7, 7, 7]


def test_covariates_are_clipped_to_the_training_range():
    feature_data = make_cohort()
    fitted, new = fit_preprocessor(feature_data), feature_data.take(np.zeros(4, dtype=int))
    youngest = feature_data.confounds.values[:, 0].min()
    new.confounds.values[:, 0] = [youngest, youngest - 1, 25, youngest + 5]
    rows = fitted.transform(new)
    assert_allclose(rows[1:3], rows[[0, 0]])
    assert not np.allclose(rows[3], rows[0])
    assert np.argwhere(fitted.correction.covariates.flag_out_of_range(new)).tolist() == [[2, 1]]


def test_confound_used_as_a_feature_is_kept_and_corrects_the_others():
    feature_data = make_cohort()
    age = feature_data.confounds.values[:, 0]
    features = make_columns(np.column_stack([age, feature_data.features.values]), [8])
    scales = np.append(False, feature_data.scales_with_head)
    both = replace(feature_data, features=features, scales_with_head=scales)
    rows = fit_transform(replace(both, uncorrected=np.arange(9) == 0))
    assert_allclose(rows[:, 0], (age - age.mean()) / age.std())
    assert_allclose(rows[:, 1:], fit_transform(feature_data), atol=1e-12)


@pytest.mark.parametrize("factor", [1e3, -1e3, 1e290])
@pytest.mark.parametrize("field", ["features", "confounds", "head_size"])
def test_outlier_barely_affects_other_rows(field, factor):
    clean, corrupted = make_cohort(), make_cohort()
    cells = corrupted.head_size if field == "head_size" else getattr(corrupted, field).values[:, 0]
    cells[[4, 40]] *= factor
    change = np.abs(fit_transform(corrupted) - fit_transform(clean))
    assert np.delete(change, [4, 40], axis=0).mean(axis=0).max() < 0.3
    assert change.max() < 10


def test_only_values_beyond_a_distance_jump_are_outliers():
    rng = np.random.default_rng(0)
    values = rng.normal(2.5, 0.1, (100, 3))
    values[rng.random(values.shape) < 0.3] = NAN
    values[7, 0], values[8, 2] = 2500, 0.0025
    fitted = fit_preprocessor(FeatureData(make_columns(values)))
    assert np.argwhere(fitted.encoder.flag_outliers(values)).tolist() == [[7, 0], [8, 2]]
    rows = fitted.transform(FeatureData(make_columns([[6, -1e6, 2500]])))
    values[7, 0] = NAN
    furthest = np.nanmax(np.abs(values - np.nanmedian(values, axis=0)), axis=0)
    expected = np.nanmedian(values, axis=0)[:2] + furthest[:2] * [1, -1]
    expected = [*expected, np.nanmedian(values[:, 2])]
    assert_allclose(rows[0] * fitted.stds + fitted.means, expected, atol=0.025)


@pytest.mark.parametrize("n_rows", [14, 120])
@pytest.mark.parametrize("factor", [1000, 0.001])
def test_unit_error_is_treated_as_missing(n_rows, factor):
    values = np.random.default_rng(0).normal(3500, 450, (n_rows, 40))
    values[3] *= factor
    expected = values.copy()
    expected[3] = np.median(values, axis=0)
    assert_allclose(
        fit_transform(FeatureData(make_columns(values))), StandardScaler().fit_transform(expected)
    )


@pytest.mark.parametrize("n_rows", [8, 30, 500])
def test_skewed_rare_and_zero_inflated_columns_are_not_clipped(n_rows):
    rng = np.random.default_rng(0)
    shape = (n_rows, 50)
    rare = rng.random(shape) < 0.05
    kinds = [rng.normal(size=shape), rng.lognormal(0, 0.5, shape), rng.poisson(1, shape)]
    values = np.hstack([*kinds, rare, rare * rng.uniform(1, 20, shape)])
    values = values[:, np.ptp(values, axis=0) > 0]
    expected = StandardScaler().fit_transform(values)
    assert_allclose(fit_transform(FeatureData(make_columns(values))), expected, atol=1e-9)


def test_combat_matches_neurocombat():
    table = pd.read_csv(Path(__file__).with_name("neurocombat.csv"), comment="#")
    raw, sites = table.filter(like="raw").to_numpy(), table["site"].to_numpy()
    feature_data = FeatureData(
        make_columns(raw), confounds=make_columns(table[["age", "sex"]], [1]), sites=sites
    )
    correction = fit_preprocessor(feature_data).correction
    harmonised = correction.combat.transform(
        raw, correction.covariates.transform(feature_data), sites
    )
    # neuroCombat stops iterating at a relative change of 1e-4.
    assert_allclose(harmonised, table.filter(like="harmonised"), atol=1e-4, rtol=0)


def test_correlated_site_and_age_are_removed_from_held_out_rows():
    feature_data = make_cohort(n_rows=6000)
    test = feature_data.take(np.arange(3000, 6000))
    rows = fit_preprocessor(feature_data.take(np.arange(3000))).transform(test)[:, :7]
    for site in range(3):
        at_site, ages = rows[test.sites == site], test.confounds.values[test.sites == site, 0]
        assert_allclose(at_site.mean(axis=0), 0, atol=0.2)
        assert_allclose(at_site.std(axis=0), 1, atol=0.2)
        assert_allclose(np.corrcoef(ages, at_site.T)[0, 1:], 0, atol=0.2)


def test_unseen_unknown_and_tiny_sites_are_not_adjusted():
    features, sites = make_columns(make_cohort().features.values[:, :7]), np.arange(90) % 3
    sites[:6] = [7, 8, 8, -1, -1, -1]
    fitted = fit_preprocessor(FeatureData(features, sites=sites))
    assert fitted.correction.combat.sites.tolist() == [0, 1, 2]
    new = FeatureData(features.take(np.zeros(5, dtype=int)), sites=np.array([7, 8, -1, 99, 0]))
    restored = fitted.transform(new) * fitted.stds + fitted.means
    assert_allclose(restored[:4], new.features.values[:4])
    assert not np.allclose(restored[4], new.features.values[4])


def test_single_site_is_not_adjusted():
    features = make_cohort().features
    harmonised = fit_transform(FeatureData(features, sites=np.zeros(90, dtype=int)))
    assert_allclose(harmonised, fit_transform(FeatureData(features)))


def test_site_level_confound_does_not_affect_combat():
    feature_data = FeatureData(make_cohort().features, sites=np.arange(90) % 3)
    field_strength = make_columns(np.array([1.5, 3.0, 7.0])[feature_data.sites, None])
    with_confound = fit_preprocessor(
        replace(feature_data, confounds=field_strength)
    ).correction.combat
    assert_allclose(with_confound.shifts, fit_preprocessor(feature_data).correction.combat.shifts)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("n_rows", "n_features"), [(12, 2), (12, 300), (60, 3), (60, 20)])
def test_full_preprocessing_transforms_rows_independently(seed, n_rows, n_features):
    feature_data = make_cohort(seed, n_rows + 5, n_features, missing_rate=0.15)
    before = feature_data.features.values.copy()
    fitted = fit_preprocessor(feature_data.take(np.arange(n_rows)))
    rows = fitted.transform(feature_data)
    assert_allclose(rows[:n_rows].mean(axis=0), 0, atol=1e-9)
    assert_allclose(rows[:n_rows].std(axis=0), 1)
    assert rows.shape[1] == len(fitted.source_columns)
    for index in range(n_rows, n_rows + 5):
        assert_allclose(fitted.transform(feature_data.take([index]))[0], rows[index], atol=1e-10)
    assert_array_equal(feature_data.features.values, before)
