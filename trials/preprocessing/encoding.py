"""Encode raw columns as complete numbers: impute missing values, clip outliers, one-hot encode."""

from dataclasses import dataclass

import numpy as np

from trials.dataset import BoolArray, ColumnData, FloatArray, IntArray

# An outlier is at least this many times as far from the median as any inlier.
OUTLIER_DISTANCE_RATIO = 3.0
# With fewer distinct values the tails are poorly estimated, so that ratio grows in proportion.
MIN_DISTINCT_VALUES = 20
MAX_BULK_RATIO = 5.0  # unit errors are detectable only in a positive bulk with a smaller max / min
# The minimum factors by which a unit error lies below and above the bulk. Disease can multiply a
# marker several times, so the second is larger.
UNIT_ERROR_FACTORS = np.array([[5.0], [30.0]])


@dataclass(frozen=True)
class OutlierBounds:
    """Per-column limits for outliers and for unit errors.

    A value beyond a fence is clipped to the inliers' limit on its side. A unit error, which is many
    times too large or too small, does not even indicate a side, and is treated as missing.
    """

    fences: FloatArray  # (2, n_columns) low and high
    clip_limits: FloatArray  # (2, n_columns)
    unit_error_bounds: FloatArray  # (2, n_columns) positive values beyond these are unit errors

    def flag_unit_errors(self, values: FloatArray) -> BoolArray:
        return _flag_unit_errors(values, self.unit_error_bounds)

    def flag_outliers(self, values: FloatArray) -> BoolArray:
        return self._flag_beyond_fences(values) | self.flag_unit_errors(values)

    def is_clean(self, values: FloatArray) -> bool:
        """Return True only if no value is missing or an outlier, judging by column extremes."""
        extremes = np.array([values.min(0, initial=np.inf), values.max(0, initial=-np.inf)])
        may_hide_errors = (extremes[0] <= 0) & (self.unit_error_bounds[0] > 0)
        return not (np.isnan(extremes) | self.flag_outliers(extremes) | may_hide_errors).any()

    def clip_outliers(self, values: FloatArray, medians: FloatArray) -> None:
        """Replace unit errors with `medians` and clip the other outliers, in place."""
        np.copyto(values, medians, where=self.flag_unit_errors(values))
        if (is_outlier := self._flag_beyond_fences(values)).any():
            np.clip(values, *self.clip_limits, out=values, where=is_outlier)

    def _flag_beyond_fences(self, values: FloatArray) -> BoolArray:
        return (values < self.fences[0]) | (values > self.fences[1])


def _flag_unit_errors(values: FloatArray, unit_bounds: FloatArray) -> BoolArray:
    return ((values < unit_bounds[0]) & (values > 0)) | (values > unit_bounds[1])


def _fit_unit_error_bounds(
    low: FloatArray, high: FloatArray, is_continuous: BoolArray
) -> FloatArray:
    """Return the unit error bounds (2, n_columns) of a bulk that spans `low` to `high`."""
    is_detectable = is_continuous & (low > 0) & (high < MAX_BULK_RATIO * low)
    low, high = np.where(is_detectable, [low, high], 1.0)
    under, over = np.maximum(UNIT_ERROR_FACTORS, (high / low) ** 4)
    # Round to powers of 2^(1/4), so that a shared model discloses no subject's value.
    unit_bounds = np.exp2(np.rint(4 * np.log2([low / under, high * over])) / 4)
    return np.where(is_detectable, unit_bounds, np.array([[0], [np.finfo(np.float64).max]]))


def fit_outlier_bounds(
    ordered: FloatArray, n_present: IntArray, medians: FloatArray
) -> OutlierBounds:
    """Return the bounds of `ordered` (n_columns, n_rows): sorted, non-constant, with NaN last.

    Outliers are separated by a jump in distance from the median, not by a multiple of the standard
    deviation, since a skewed tail thins out without a jump. Values at the median are not counted,
    so a rare 1 among zeros is never an outlier.
    """
    n_distinct = 1 + (ordered[:, 1:] > ordered[:, :-1]).sum(axis=1)
    ratios = OUTLIER_DISTANCE_RATIO * np.maximum(1, MIN_DISTINCT_VALUES / n_distinct)
    n_off_median = n_present - (ordered == medians[:, None]).sum(axis=1)
    max_outliers = np.minimum(2 + n_off_median // 20, n_off_median // 2)

    columns, ranks = np.arange(len(ordered)), np.arange(max_outliers.max(initial=0) + 1)
    depths = np.minimum(ranks, n_present[:, None] - 1)
    lowest = ordered[columns[:, None], depths]
    highest = ordered[columns[:, None], n_present[:, None] - 1 - depths]
    min_distinct = np.clip(n_present / 2, MIN_DISTINCT_VALUES / 2, MIN_DISTINCT_VALUES)
    bulk = lowest[columns, max_outliers], highest[columns, max_outliers]
    unit_bounds = _fit_unit_error_bounds(*bulk, is_continuous=n_distinct > min_distinct)
    extremes = np.hstack([lowest, highest])
    distances = np.hstack([medians[:, None] - lowest, highest - medians[:, None]])
    distances[_flag_unit_errors(extremes.T, unit_bounds).T] = 0
    furthest = np.sort(distances, axis=1)[:, ::-1][:, : len(ranks)]
    is_jump = furthest[:, :-1] / ratios[:, None] > furthest[:, 1:]
    is_jump &= ranks[1:] <= max_outliers[:, None]
    n_outliers = (ranks[1:] * is_jump).max(axis=1, initial=0)

    # Round, so that a shared model discloses no subject's extreme value.
    unit = furthest[columns, max_outliers]
    radii = np.floor(8 * (furthest[columns, n_outliers] / unit)) / 8 * unit * np.array([[-1], [1]])
    return OutlierBounds(medians + ratios * radii, medians + radii, unit_bounds)


@dataclass(frozen=True)
class ColumnEncoder:
    """Outputs the numeric columns that vary in training, then one indicator for each category.

    A missing number becomes the training median. A missing or unseen category becomes the training
    frequency of each category, so that it favours none of them.
    """

    numeric_columns: IntArray  # (n_numeric,)
    medians: FloatArray  # (n_numeric,)
    category_columns: IntArray  # (n_indicators,) ascending
    categories: FloatArray  # (n_indicators,)
    frequencies: FloatArray  # (n_indicators,)
    bounds: OutlierBounds | None  # of the numeric columns; models of format 1 have none

    @property
    def source_columns(self) -> IntArray:
        return np.concatenate([self.numeric_columns, self.category_columns])

    def transform(self, values: FloatArray) -> FloatArray:
        """Return a new array of shape (n_rows, n_numeric + n_indicators)."""
        keeps_all = len(self.numeric_columns) == values.shape[1]  # a copy is much faster than take
        numbers = values.copy() if keeps_all else values.take(self.numeric_columns, axis=1)
        # A DataFrame's values are column-major, which makes their column extremes faster.
        if self.bounds is None or not self.bounds.is_clean(values if keeps_all else numbers):
            np.copyto(numbers, self.medians, where=np.isnan(numbers))
            if self.bounds is not None:
                self.bounds.clip_outliers(numbers, self.medians)
        if not len(self.categories):
            return numbers
        matches = values[:, self.category_columns] == self.categories
        _, starts, source_indices = np.unique(
            self.category_columns, return_index=True, return_inverse=True
        )
        is_seen = np.logical_or.reduceat(matches, starts, axis=1)[:, source_indices]
        return np.hstack([numbers, np.where(is_seen, matches, self.frequencies)])

    def flag_imputed(self, values: FloatArray) -> BoolArray:
        """Return a mask (n_rows, n_numeric) of the numbers that `transform` imputes."""
        numbers = values.take(self.numeric_columns, axis=1)
        if self.bounds is None:
            return np.isnan(numbers)
        return np.isnan(numbers) | self.bounds.flag_unit_errors(numbers)

    def flag_outliers(self, values: FloatArray) -> BoolArray:
        """Return a mask of the `values` that `transform` replaces as outliers."""
        is_outlier = np.zeros(values.shape, dtype=bool)
        if self.bounds is not None:
            is_outlier[:, self.numeric_columns] = self.bounds.flag_outliers(
                values[:, self.numeric_columns]
            )
        return is_outlier


def fit_column_encoder(columns: ColumnData) -> ColumnEncoder:
    """Return the encoder of `columns`, without those that have fewer than two distinct values."""
    ordered = columns.values.T.copy()
    ordered.sort(axis=1)  # NaN goes last; one sort gives the tails, median and categories
    n_present = len(columns.values) - np.isnan(ordered).sum(axis=1)
    varies = ordered[:, 0] < ordered[np.arange(len(ordered)), n_present - 1]

    numeric = np.flatnonzero(varies & ~columns.is_category)
    below = ordered[numeric, (n_present[numeric] - 1) // 2]
    above = ordered[numeric, n_present[numeric] // 2]
    medians = (below + above) / 2
    numbers = ordered if len(numeric) == len(ordered) else ordered[numeric]
    bounds = fit_outlier_bounds(numbers, n_present[numeric], medians)

    categorical = np.flatnonzero(varies & columns.is_category)
    codes = ordered[categorical]
    source_indices, starts = np.nonzero(np.diff(codes, axis=1, prepend=-np.inf) > 0)
    sources = categorical[source_indices]
    categories = codes[source_indices, starts]
    counts = (columns.values[:, sources] == categories).sum(axis=0)
    return ColumnEncoder(numeric, medians, sources, categories, counts / n_present[sources], bounds)
