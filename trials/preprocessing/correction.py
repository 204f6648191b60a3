"""Remove the effects of site (by ComBat), head size and confounds from the numeric features."""

from dataclasses import dataclass, replace

import numpy as np

from trials.dataset import BoolArray, ColumnData, FeatureData, FloatArray, IntArray
from trials.preprocessing.encoding import ColumnEncoder, fit_column_encoder
from trials.preprocessing.ties import TiedValues, find_tied_values

# A standard deviation below this fraction of the original is the rounding error of an exact fit.
ROUNDING_TOLERANCE = 1e-9
# In standard deviations. Any new cohort has some values just outside the training range.
RANGE_TOLERANCE = 0.5
ASSUMED_RANGE = 3.0  # in standard deviations, for a model that stored no range
# The mean and variance of one or two rows describe those subjects, not their scanner.
MIN_SITE_ROWS = 3
# A column that is mostly tied or missing is corrected only if its other cells are this numerous.
MIN_CELLS_PER_COEFFICIENT = 5
_TOLERANCE, _MAX_ITERATIONS = 1e-10, 1000


@dataclass(frozen=True)
class CovariateEncoder:
    """Encodes head size and confounds as complete, standardised columns.

    Values are clipped to the training range: a slope fitted to the old does not hold for the young.
    """

    encoder: ColumnEncoder
    means: FloatArray  # (n_covariates,)
    stds: FloatArray  # (n_covariates,)
    is_head_size: BoolArray  # (n_covariates,)
    ranges: FloatArray | None  # (2, n_numeric) of the inliers; None in models of format 1

    def transform(self, feature_data: FeatureData) -> FloatArray:
        values = _encode_clipped(self.encoder, _stack_covariates(feature_data).values, self.ranges)
        return (values - self.means) / self.stds

    def flag_out_of_range(self, feature_data: FeatureData) -> BoolArray:
        """Return a mask of values well outside the training range: head size, then confounds."""
        values, numeric = _stack_covariates(feature_data).values, self.encoder.numeric_columns
        means, stds = self.means[: len(numeric)], self.stds[: len(numeric)]
        low, high = means - ASSUMED_RANGE * stds, means + ASSUMED_RANGE * stds
        if self.ranges is not None:
            low, high = self.ranges
        numbers, margin = values[:, numeric], RANGE_TOLERANCE * stds
        outside = np.zeros(values.shape, dtype=bool)
        outside[:, numeric] = (numbers < low - margin) | (numbers > high + margin)
        return outside


def fit_covariate_encoder(feature_data: FeatureData) -> CovariateEncoder:
    columns = _stack_covariates(feature_data)
    encoder = fit_column_encoder(columns)
    inliers = np.where(encoder.flag_outliers(columns.values), np.nan, columns.values)
    inliers = inliers[:, encoder.numeric_columns]
    ranges = np.array([np.fmin.reduce(inliers), np.fmax.reduce(inliers)])
    values = _encode_clipped(encoder, columns.values, ranges)
    is_head_size = (encoder.source_columns == 0) & (feature_data.head_size is not None)
    return CovariateEncoder(encoder, values.mean(axis=0), values.std(axis=0), is_head_size, ranges)


def fit_slopes(
    values: FloatArray,
    used: BoolArray,
    design: FloatArray,
    applies: BoolArray,
    groups: IntArray,
) -> FloatArray:
    """Return the slopes (n_covariates, n_features) of the `used` cells, with group intercepts.

    `applies` (n_covariates, n_features) selects each feature's covariates. They are fitted jointly,
    because removing them in sequence would restore part of the first.
    """
    slopes = np.zeros(applies.shape)
    columns_by_pattern: dict[bytes, list[int]] = {}
    for column, pattern in enumerate(np.packbits(np.vstack([used, applies]).T, axis=1)):
        columns_by_pattern.setdefault(pattern.tobytes(), []).append(column)
    for columns in columns_by_pattern.values():
        rows = np.flatnonzero(used[:, columns[0]])
        covariates = np.flatnonzero(applies[:, columns[0]])
        if len(rows) and len(covariates):
            # The pseudoinverse of a centred design ignores the group means of `values`.
            centered = center_by_group(design[np.ix_(rows, covariates)], groups[rows])
            selected = values[:, columns][rows]
            selected -= selected.mean(axis=0)
            slopes[covariates[:, None], columns] = _compute_pseudoinverse(centered) @ selected
    return slopes


def center_by_group(values: FloatArray, groups: IntArray) -> FloatArray:
    """Return `values` (n_rows, n_columns) minus the means of the non-negative `groups`."""
    if values.shape[1] == 1:  # the same sums, several times faster
        sums = np.bincount(groups, values[:, 0])[:, None]
    else:
        sums = np.zeros((groups.max() + 1, values.shape[1]))
        np.add.at(sums, groups, values)
    return values - (sums / np.bincount(groups).clip(1)[:, None]).take(groups, axis=0)


def _compute_pseudoinverse(design: FloatArray) -> FloatArray:
    # The cutoff is absolute, since centring by site may leave only rounding noise in every column.
    left, singular, right = np.linalg.svd(design, full_matrices=False)
    kept = singular > ROUNDING_TOLERANCE * np.sqrt(len(design))
    return (right[kept].T / singular[kept]) @ left[:, kept].T


def _encode_clipped(
    encoder: ColumnEncoder, values: FloatArray, ranges: FloatArray | None
) -> FloatArray:
    if ranges is not None:
        values, numeric = values.copy(), encoder.numeric_columns
        numbers = values[:, numeric]
        if encoder.bounds is not None:
            numbers[encoder.bounds.flag_unit_errors(numbers)] = np.nan
        values[:, numeric] = numbers.clip(ranges[0], ranges[1])
    return encoder.transform(values)


def _stack_covariates(feature_data: FeatureData) -> ColumnData:
    """Return the head size, if any, followed by the confounds."""
    empty = ColumnData(np.empty((len(feature_data.features.values), 0)), np.empty(0, dtype=bool))
    confounds = feature_data.confounds or empty
    if feature_data.head_size is None:
        return confounds
    return ColumnData(
        np.column_stack([feature_data.head_size, confounds.values]),
        np.append(False, confounds.is_category),
    )


@dataclass(frozen=True)
class ComBat:
    """Parametric ComBat: each site's shift and scale, shrunk by empirical Bayes across features.

    Rows from a site that is not in `sites` are unchanged, as if from an average site.
    """

    sites: IntArray  # (n_sites,) ascending
    intercepts: FloatArray  # (n_features,)
    slopes: FloatArray  # (n_covariates, n_features) the effects that are preserved
    shifts: FloatArray  # (n_sites, n_features), in the features' units
    scales: FloatArray  # (n_sites, n_features), relative to the pooled standard deviation

    def transform(self, values: FloatArray, design: FloatArray, sites: IntArray) -> FloatArray:
        site_indices = np.searchsorted(self.sites, sites).clip(max=len(self.sites) - 1)
        expected = self.intercepts + design @ self.slopes
        harmonised = (values - expected - self.shifts[site_indices]) / self.scales[
            site_indices
        ] + expected
        return np.where((self.sites[site_indices] == sites)[:, None], harmonised, values)


def find_estimable_sites(sites: IntArray) -> IntArray:
    codes, counts = np.unique(sites[sites >= 0], return_counts=True)
    return codes[counts >= MIN_SITE_ROWS]


def fit_combat(
    values: FloatArray, used: BoolArray, design: FloatArray, applies: BoolArray, sites: IntArray
) -> ComBat | None:
    """Return ComBat fitted to the `used` cells, or None if under two sites have enough rows."""
    codes = find_estimable_sites(sites)
    if len(codes) < 2:
        return None
    rows = np.isin(sites, codes)
    values, used, design = values[rows], used[rows], design[rows]
    site_indices = np.searchsorted(codes, sites[rows])
    membership = (site_indices == np.arange(len(codes))[:, None]).astype(np.float64)
    counts = membership @ used  # (n_sites, n_features)
    totals = counts.sum(axis=0).clip(1)

    slopes = fit_slopes(values, used, design, applies, site_indices)
    residuals = (values - design @ slopes) * used
    intercepts = residuals.sum(axis=0) / totals
    site_means = membership @ residuals / counts.clip(1)
    shifts = np.where(counts > 0, site_means - intercepts, 0.0)
    squares = membership @ ((residuals - site_means[site_indices]) ** 2 * used)
    pooled = np.sqrt(squares.sum(axis=0) / totals)

    # A feature that site and covariates determine has no residual variance, and is only shifted.
    scales = np.ones_like(shifts)
    varies = pooled > ROUNDING_TOLERANCE * np.abs(values).max(axis=0)
    if varies.any():
        means, variances = _shrink_site_effects(
            shifts[:, varies] / pooled[varies],
            squares[:, varies] / pooled[varies] ** 2,
            counts[:, varies],
        )
        shifts[:, varies] = means * pooled[varies]
        scales[:, varies] = np.sqrt(variances)
    return ComBat(codes, intercepts, slopes, shifts, scales)


def _shrink_site_effects(
    means: FloatArray, sums_of_squares: FloatArray, n_rows: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return posterior means and variances, each (n_sites, n_features), by fixed-point iteration.

    The priors are normal and inverse gamma, fitted by moments across a site's features. The
    variance update is multiplied through by the prior's variance, which may be zero.
    """
    variances = sums_of_squares / (n_rows - 1).clip(1)
    variances = np.where(variances > ROUNDING_TOLERANCE**2, variances, 1.0)
    is_estimable = n_rows >= MIN_SITE_ROWS
    is_estimable |= ~is_estimable.any(axis=1, keepdims=True)

    def compute_moments(estimates: FloatArray) -> tuple[FloatArray, FloatArray]:
        mean = estimates.mean(axis=1, keepdims=True, where=is_estimable)
        squares = ((estimates - mean) ** 2).sum(axis=1, keepdims=True, where=is_estimable)
        return mean, squares / (is_estimable.sum(axis=1, keepdims=True) - 1).clip(1)

    mean_center, mean_scatter = compute_moments(means)
    center, scatter = compute_moments(variances)
    for _ in range(_MAX_ITERATIONS):
        weight = n_rows * mean_scatter / (n_rows * mean_scatter + variances)
        shrunk = mean_center + weight * (means - mean_center)
        squares = sums_of_squares + n_rows * (means - shrunk) ** 2
        previous = variances
        variances = ((squares / 2 + center) * scatter + center**3) / (
            (n_rows / 2 + 1) * scatter + center**2
        )
        if np.abs(variances / previous - 1).max() < _TOLERANCE:
            break
    return shrunk, variances


@dataclass(frozen=True)
class NuisanceCorrection:
    """ComBat that preserves the covariates' effects, followed by the regression that removes them.

    In the reverse order, the scanner shift of a site with older subjects would bias the age slope.
    """

    covariates: CovariateEncoder
    combat: ComBat | None
    slopes: FloatArray  # (n_covariates, n_corrected)
    columns: IntArray | None  # (n_corrected,) among the numeric features; None is all of them
    sites: IntArray | None  # sites with a known shift, even if only one; None in format 1
    # The rest is None in formats 1 and 2, whose models impute first and then correct every cell.
    ties: TiedValues | None = None
    medians: FloatArray | None = None  # (n_corrected,) after correction, for missing cells
    movable_means: FloatArray | None = None  # (n_corrected,) after correction, for new sites

    @property
    def known_sites(self) -> IntArray | None:
        return self.sites if self.combat is None else self.combat.sites

    @property
    def column_index(self) -> IntArray | slice:
        return slice(None) if self.columns is None else self.columns

    def flag_movable(self, numbers: FloatArray, is_missing: BoolArray) -> BoolArray:
        """Return a mask (n_rows, n_corrected) of the cells that a correction may change."""
        values = numbers[:, self.column_index]
        if self.ties is None:
            return np.ones(values.shape, dtype=bool)
        return self.ties.flag_movable(values) & ~is_missing[:, self.column_index]

    def apply(self, numbers: FloatArray, is_missing: BoolArray, feature_data: FeatureData) -> None:
        """Correct the numeric features in place. `is_missing` marks their imputed cells."""
        values, design = numbers[:, self.column_index], self.covariates.transform(feature_data)
        corrected = values
        if self.combat is not None and feature_data.sites is not None:
            corrected = self.combat.transform(values, design, feature_data.sites)
        corrected = corrected - design @ self.slopes
        if self.ties is not None:
            is_movable = self.flag_movable(numbers, is_missing)
            corrected = self.ties.subtract_shifts(values, values - corrected, is_movable)
        if self.medians is not None:
            np.copyto(corrected, self.medians, where=is_missing[:, self.column_index])
        numbers[:, self.column_index] = corrected


def fit_correction(
    numbers: FloatArray, is_missing: BoolArray, columns: IntArray, feature_data: FeatureData
) -> NuisanceCorrection:
    """Return the correction of `numbers`, the imputed values of the features `columns`."""
    corrected, values, is_observed = None, numbers, ~is_missing
    if feature_data.uncorrected is not None:
        corrected = np.flatnonzero(~feature_data.uncorrected[columns])
        values, is_observed = numbers[:, corrected], is_observed[:, corrected]
        columns = columns[corrected]
    covariates = fit_covariate_encoder(feature_data)
    design = covariates.transform(feature_data)
    applies = np.ones((design.shape[1], len(columns)), dtype=bool)
    if feature_data.scales_with_head is not None:
        applies[covariates.is_head_size] = feature_data.scales_with_head[columns]

    ties = find_tied_values(np.where(is_observed, values, np.nan))
    # A column that the nuisance variables determine is corrected to a constant, and so dropped.
    tied = ties.columns
    groups = np.zeros(len(values), np.int64)
    is_determined = _flag_determined(
        values[:, tied],
        is_observed[:, tied],
        design,
        applies[:, tied],
        groups if feature_data.sites is None else feature_data.sites + 1,
    )
    ties = ties.drop_columns(tied[is_determined])
    is_movable = ties.flag_movable(values) & is_observed
    min_cells = np.minimum(len(values) / 2, MIN_CELLS_PER_COEFFICIENT * (1 + applies.sum(axis=0)))
    used = is_movable & (is_movable.sum(axis=0) >= min_cells)
    combat = sites = None
    if feature_data.sites is not None:
        sites = find_estimable_sites(feature_data.sites)
        combat = fit_combat(values, used, design, applies, feature_data.sites)
        if combat is not None:
            values = combat.transform(values, design, feature_data.sites)
    slopes = fit_slopes(values, used, design, applies, groups)
    correction = NuisanceCorrection(covariates, combat, slopes, corrected, sites, ties)

    numbers = numbers.copy()
    correction.apply(numbers, is_missing, feature_data)
    values = numbers[:, correction.column_index]
    ordered = np.sort(np.where(is_observed, values, np.inf).T, axis=1)
    n_observed = np.count_nonzero(is_observed, axis=0)
    middle = np.column_stack([(n_observed - 1) // 2, n_observed // 2])
    medians = np.take_along_axis(ordered, middle, axis=1).mean(axis=1)
    movable_means = values.sum(axis=0, where=is_movable) / is_movable.sum(axis=0).clip(1)
    return replace(correction, medians=medians, movable_means=movable_means)


def _flag_determined(
    values: FloatArray, used: BoolArray, design: FloatArray, applies: BoolArray, groups: IntArray
) -> BoolArray:
    """Return a mask of the columns whose `used` cells `design` and `groups` fit exactly."""
    residuals = (values - design @ fit_slopes(values, used, design, applies, groups)) * used
    membership = (groups == np.arange(groups.max() + 1)[:, None]).astype(np.float64)
    residuals -= (membership @ residuals / (membership @ used).clip(1))[groups] * used
    return residuals.std(axis=0) <= ROUNDING_TOLERANCE * values.std(axis=0)
