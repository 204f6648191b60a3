"""A correction must not write a nuisance variable into tied or missing values."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from trials.dataset import ColumnData, FeatureData
from trials.preprocessing import align_new_sites, fit_preprocessor

pytestmark = pytest.mark.filterwarnings("error")
N_ROWS = 240
CORRECTIONS = ["confounds", "head_size", "sites"]


def make_columns(*columns):
    return ColumnData(np.column_stack(columns).astype(float), np.zeros(len(columns), bool))


def make_feature_data(correction, column, nuisance):
    """Return `column` and two features with an effect of `nuisance`, for which it is corrected."""
    noise = np.random.default_rng(1).normal(size=(2, N_ROWS))
    variable = {
        "confounds": make_columns(nuisance),
        "head_size": nuisance,
        "sites": np.digitize(nuisance, [-0.5, 0.5]),
    }[correction]
    return FeatureData(make_columns(column, *(noise + nuisance)), **{correction: variable})


def draw_column(kind, rng):
    """Return a noise column, and a mask of its cells that are equal."""
    values, is_tied = rng.normal(5, 1, N_ROWS), rng.random(N_ROWS) < 0.4
    if kind == "ordinal":
        ratings = rng.integers(0, 4, N_ROWS)
        return ratings, ratings == 2
    if kind == "ceiling":
        return np.where(is_tied, 30, rng.integers(10, 30, N_ROWS)), is_tied
    tied_value = {"zero_inflated": 0.0, "imputed_by_user": 5.0, "missing": np.nan}[kind]
    return np.where(is_tied, tied_value, values), is_tied


KINDS = ["zero_inflated", "ordinal", "ceiling", "imputed_by_user", "missing"]


@pytest.mark.parametrize("correction", CORRECTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_tied_values_stay_tied(correction, kind):
    rng = np.random.default_rng(0)
    column, is_tied = draw_column(kind, rng)
    feature_data = make_feature_data(correction, column, rng.normal(size=N_ROWS))
    rows = fit_preprocessor(feature_data.take(np.arange(200))).transform(feature_data)
    assert rows.shape[1] == 3
    assert len(np.unique(rows[is_tied, 0])) == 1


@pytest.mark.parametrize("use_controls", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_tied_values_stay_tied_at_an_aligned_site(kind, use_controls):
    rng = np.random.default_rng(0)
    column, is_tied = draw_column(kind, rng)
    feature_data = make_feature_data("sites", column, rng.normal(size=N_ROWS))
    is_new, subjects = feature_data.sites == 2, np.arange(N_ROWS)
    fitted = fit_preprocessor(feature_data.take(np.flatnonzero(~is_new)))
    fitted = replace(fitted, control_means=np.zeros(3))
    controls = subjects % 2 == 0 if use_controls else None
    rows = fitted.transform(feature_data)
    aligned = align_new_sites(fitted, rows, is_new, feature_data, subjects, controls)
    assert len(np.unique(aligned[is_tied, 0])) == 1
    assert abs(aligned[is_new, 1].mean()) < 0.3 < rows[is_new, 1].mean()


@pytest.mark.parametrize("tied_value", [0.0, np.nan])
def test_other_cells_are_corrected_by_their_own_regression(tied_value):
    rng = np.random.default_rng(2)
    age, is_tied = rng.normal(size=N_ROWS), rng.random(N_ROWS) < 0.4
    column = np.where(is_tied, tied_value, 10 + age + rng.normal(size=N_ROWS))
    feature_data = make_feature_data("confounds", column, age)
    fitted = fit_preprocessor(feature_data)
    corrected = (fitted.transform(feature_data) * fitted.stds + fitted.means)[:, 0]
    (slope,) = LinearRegression().fit(age[~is_tied, None], column[~is_tied]).coef_
    expected = (column - slope * (age - age.mean()))[~is_tied]
    assert_allclose(corrected[~is_tied], expected)
    assert_allclose(corrected[is_tied], np.median(expected) if np.isnan(tied_value) else 0, 0, 1e-9)


@pytest.mark.parametrize("correction", CORRECTIONS)
def test_rounded_measure_is_corrected_in_whole_steps(correction):
    rng = np.random.default_rng(3)
    nuisance = rng.choice([-1.0, 0.0, 1.0], N_ROWS)
    thickness = (2.5 + 0.3 * nuisance + rng.normal(0, 0.2, N_ROWS)).round(1)
    feature_data = make_feature_data(correction, thickness, nuisance)
    corrected = fit_preprocessor(feature_data).transform(feature_data)[:, 0]
    assert len(np.unique(corrected)) <= len(np.unique(thickness))
    assert abs(np.corrcoef(corrected, nuisance)[0, 1]) < 0.2


def test_model_without_ties_corrects_every_imputed_cell():
    """Models of formats 1 and 2 have no ties, and must keep their numbers."""
    rng = np.random.default_rng(4)
    age, (column, _) = rng.normal(size=N_ROWS), draw_column("missing", rng)
    feature_data = make_feature_data("confounds", column, age)
    fitted = fit_preprocessor(feature_data)
    correction = replace(fitted.correction, ties=None, medians=None, movable_means=None)
    rows = replace(fitted, correction=correction).transform(feature_data)
    imputed = np.nan_to_num(column, nan=np.nanmedian(column))
    expected = imputed - correction.slopes[0, 0] * (age - age.mean()) / age.std()
    assert_allclose(rows[:, 0] * fitted.stds[0] + fitted.means[0], expected)
