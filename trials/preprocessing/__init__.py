"""Preprocessing that is fitted inside each fold: encoding, correction and standardisation.

A site that is absent from training can then be aligned by a shift estimated from its own rows.
"""

from dataclasses import dataclass

import numpy as np

from trials.dataset import BoolArray, FeatureData, FloatArray, IntArray
from trials.preprocessing.correction import ROUNDING_TOLERANCE, NuisanceCorrection, fit_correction
from trials.preprocessing.encoding import ColumnEncoder, fit_column_encoder
from trials.preprocessing.ties import round_to_steps

CONTROL_LABEL = 0  # the first class of a task
MIN_ALIGNMENT_SUBJECTS = 3


@dataclass(frozen=True)
class Preprocessor:
    """The fitted preprocessing steps. `transform` does not depend on any label."""

    encoder: ColumnEncoder
    correction: NuisanceCorrection | None
    kept_columns: IntArray  # (n_columns,) the encoded columns that still vary after correction
    means: FloatArray  # (n_columns,)
    stds: FloatArray  # (n_columns,)
    control_means: FloatArray | None = None  # (n_columns,) expected mean of a new site's controls

    @property
    def source_columns(self) -> IntArray:
        """The index of the input feature of each output column."""
        if not len(self.kept_columns):
            return np.zeros(1, dtype=np.int64)
        return self.encoder.source_columns[self.kept_columns]

    def transform(self, feature_data: FeatureData) -> FloatArray:
        """Return complete, standardised rows, mapped independently; zeros if nothing varies."""
        if not len(self.kept_columns):
            return np.zeros((len(feature_data.features.values), 1))
        values = self.encoder.transform(feature_data.features.values)
        if self.correction is not None:
            is_missing = self.encoder.flag_imputed(feature_data.features.values)
            self.correction.apply(values[:, : is_missing.shape[1]], is_missing, feature_data)
        if len(self.kept_columns) < values.shape[1]:
            values = values.take(self.kept_columns, axis=1)
        values -= self.means
        values /= self.stds
        return values


def fit_preprocessor(feature_data: FeatureData) -> Preprocessor:
    """Return the preprocessor fitted to these training rows only."""
    encoder = fit_column_encoder(feature_data.features)
    values = encoder.transform(feature_data.features.values)
    numeric = values[:, : len(encoder.numeric_columns)]
    # Standardising would amplify rounding noise into a feature. Bound the noise of the mean, as
    # StandardScaler does, and that of a column which the correction fully explains.
    noise = len(values) * np.finfo(np.float64).eps * np.abs(values.mean(axis=0))
    correction = None
    nuisance = feature_data.head_size, feature_data.confounds, feature_data.sites
    if any(variable is not None for variable in nuisance):
        noise += ROUNDING_TOLERANCE * values.std(axis=0)
        is_missing = encoder.flag_imputed(feature_data.features.values)
        correction = fit_correction(numeric, is_missing, encoder.numeric_columns, feature_data)
        correction.apply(numeric, is_missing, feature_data)
    means = values.mean(axis=0)
    values -= means
    stds = np.sqrt(np.einsum("ij,ij->j", values, values) / len(values))
    kept_columns = np.flatnonzero(stds > noise)
    return Preprocessor(encoder, correction, kept_columns, means[kept_columns], stds[kept_columns])


def estimate_control_means(rows: FloatArray, controls: BoolArray, subjects: IntArray) -> FloatArray:
    """Return the expected mean of new controls, shape (n_columns,), from standardised `rows`.

    The learner also fits the noise in the controls' mean, so a site aligned to that mean would look
    too healthy. A James–Stein factor removes the fraction that is noise.
    """
    if not controls.any():
        return np.zeros(rows.shape[1])
    means = controls @ rows / controls.sum()
    noise = len(means) * (1 / len(np.unique(subjects[controls])) - 1 / len(np.unique(subjects)))
    squared_norm = means @ means
    return means * (1 - noise / squared_norm) if squared_norm > noise else np.zeros_like(means)


def flag_small_sites(sites: IntArray, subjects: IntArray, used: BoolArray) -> BoolArray:
    """Return a mask of the rows of sites whose `used` rows have too few subjects to align."""
    site_subject_pairs = np.unique([sites[used], subjects[used]], axis=1)
    codes, counts = np.unique(site_subject_pairs[0], return_counts=True)
    return ~np.isin(sites, codes[counts >= MIN_ALIGNMENT_SUBJECTS])


def align_new_sites(
    preprocessor: Preprocessor,
    rows: FloatArray,
    is_new: BoolArray,
    feature_data: FeatureData,
    subjects: IntArray,
    controls: BoolArray | None,
) -> FloatArray:
    """Return a copy of `rows`, the preprocessed `feature_data`, with large new sites shifted.

    The site's `controls` are aligned to the training controls or, if None, all rows to all rows. A
    subject's shift comes from the other controls, so their own label cannot affect their score.
    As in the correction, point masses and missing values are neither used nor shifted.
    """
    correction, sites, encoder = preprocessor.correction, feature_data.sites, preprocessor.encoder
    assert correction is not None
    assert sites is not None
    corrected = np.arange(len(encoder.numeric_columns))[correction.column_index]
    _, columns, sources = np.intersect1d(preprocessor.kept_columns, corrected, return_indices=True)
    raw = feature_data.features.values
    is_movable = correction.flag_movable(
        encoder.transform(raw)[:, : len(encoder.numeric_columns)], encoder.flag_imputed(raw)
    )[:, sources]
    means, stds = preprocessor.means[columns], preprocessor.stds[columns]
    deviations = rows[:, columns]
    if correction.movable_means is not None:
        deviations -= (correction.movable_means[sources] - means) / stds
    if controls is not None:
        assert preprocessor.control_means is not None, "aligning controls needs their means"
        deviations -= preprocessor.control_means[columns]

    shifts = np.zeros(deviations.shape)
    used = np.ones(len(rows), dtype=bool) if controls is None else controls
    for site in np.unique(sites[is_new & ~flag_small_sites(sites, subjects, used)]):
        site_rows = np.flatnonzero(sites == site)
        weights = is_movable[site_rows] & used[site_rows, None]
        terms = np.stack([deviations[site_rows] * weights, weights], axis=1)
        totals = terms.sum(axis=0, keepdims=True)
        if controls is not None:
            _, row_subjects = np.unique(subjects[site_rows], return_inverse=True)
            by_subject = np.zeros((row_subjects.max() + 1, *terms.shape[1:]))
            np.add.at(by_subject, row_subjects, terms)
            totals = totals - by_subject[row_subjects]
        shifts[site_rows] = totals[:, 0] / totals[:, 1].clip(1)
    if correction.ties is not None:
        shifts = round_to_steps(shifts, correction.ties.steps[sources] / stds)
    aligned = rows.copy()
    aligned[:, columns] -= shifts * is_movable
    return aligned
