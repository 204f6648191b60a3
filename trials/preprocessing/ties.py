"""Keep a correction from writing a nuisance variable into tied or missing values.

Subtracting a function of age from a value that many subjects share leaves a residual from which
trees and kernels recover age exactly. So a point mass is not corrected, a discrete value moves by
whole steps of its scale, and a missing value is imputed after the correction.
"""

from dataclasses import dataclass

import numpy as np

from trials.dataset import BoolArray, FloatArray, IntArray

# On a scale with so few levels, a step exceeds most corrections. Every level is a point mass.
MAX_ORDINAL_LEVELS = 7
# Any other point mass is this many times as frequent as each adjacent value, and exceeds its count
# by this many Poisson standard errors.
POINT_MASS_RATIO, POINT_MASS_Z = 2.0, 2.5
MIN_ROWS_PER_LEVEL = 2  # on average, in a discrete column
_SUBDIVISIONS = 100  # of a step; rounding to them makes equal levels equal in floating point


@dataclass(frozen=True)
class TiedValues:
    """The point masses and step sizes of the corrected columns."""

    mass_columns: IntArray  # (n_masses,) ascending
    mass_values: FloatArray  # (n_masses,)
    steps: FloatArray  # (n_columns,) the spacing of a discrete column; 0 for a continuous one

    @property
    def columns(self) -> IntArray:
        """The columns that are discrete or have a point mass."""
        return np.union1d(self.mass_columns, np.flatnonzero(self.steps))

    def drop_columns(self, columns: IntArray) -> TiedValues:
        """Return the ties that remain if `columns` are treated as continuous."""
        kept, steps = ~np.isin(self.mass_columns, columns), self.steps.copy()
        steps[columns] = 0
        return TiedValues(self.mass_columns[kept], self.mass_values[kept], steps)

    def flag_movable(self, values: FloatArray) -> BoolArray:
        """Return a mask of the `values` that are neither NaN nor at a point mass."""
        is_movable = ~np.isnan(values)
        columns, starts = np.unique(self.mass_columns, return_index=True)
        if len(columns):
            matches = values[:, self.mass_columns] == self.mass_values
            is_movable[:, columns] &= ~np.logical_or.reduceat(matches, starts, axis=1)
        return is_movable

    def subtract_shifts(
        self, values: FloatArray, shifts: FloatArray, is_movable: BoolArray
    ) -> FloatArray:
        """Return `values` minus `shifts` where `is_movable`, in whole steps if discrete."""
        shifts = np.where(is_movable, shifts, 0.0)
        shifted, discrete = values - shifts, np.flatnonzero(self.steps)
        steps = self.steps[discrete]
        positions = np.rint(values[:, discrete] / steps * _SUBDIVISIONS)
        positions -= np.rint(shifts[:, discrete] / steps) * _SUBDIVISIONS
        shifted[:, discrete] = positions * steps / _SUBDIVISIONS
        return shifted


def round_to_steps(shifts: FloatArray, steps: FloatArray) -> FloatArray:
    """Return `shifts` (n_rows, n_columns) as multiples of `steps`, or unchanged where that is 0."""
    return np.where(steps > 0, np.rint(shifts / np.where(steps > 0, steps, 1.0)) * steps, shifts)


def find_tied_values(values: FloatArray) -> TiedValues:
    """Return the ties of the training `values` (n_rows, n_columns), in which NaN is missing."""
    ordered = np.sort(values.T, axis=1)
    mass_columns, mass_values, steps = [], [], np.zeros(len(ordered))
    n_present = (~np.isnan(ordered)).sum(axis=1)
    n_repeats = (ordered[:, 1:] == ordered[:, :-1]).sum(axis=1)
    is_discrete = n_present >= MIN_ROWS_PER_LEVEL * (n_present - n_repeats)
    # A point mass has more than POINT_MASS_Z² rows, which rules out most columns at once.
    lag = int(POINT_MASS_Z**2)
    has_run = (ordered[:, lag:] == ordered[:, :-lag]).any(axis=1)
    for column in np.flatnonzero(is_discrete | has_run):
        levels, counts = np.unique(ordered[column, : n_present[column]], return_counts=True)
        padded = np.pad(counts, 1)
        adjacent = np.maximum(padded[:-2], padded[2:])
        is_mass = (counts >= POINT_MASS_RATIO * adjacent) & (
            counts - adjacent > POINT_MASS_Z * np.sqrt(counts + adjacent)
        )
        if is_discrete[column] and len(levels) <= MAX_ORDINAL_LEVELS:
            is_mass[:] = True
        elif counts[~is_mass].sum() >= MIN_ROWS_PER_LEVEL * max(1, int((~is_mass).sum())):
            weights = np.minimum(counts[1:], counts[:-1])
            steps[column] = np.quantile(
                np.diff(levels), 0.5, weights=weights, method="inverted_cdf"
            )
        mass_columns += [column] * is_mass.sum()
        mass_values += levels[is_mass].tolist()
    return TiedValues(np.array(mass_columns, np.int64), np.array(mass_values, np.float64), steps)
