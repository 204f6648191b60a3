"""Test whether the rows of a grouping share their measurements within a class.

This one test decides whether a candidate grouping identifies subjects, sites or nothing. Each
measurement's ranks get an analysis of variance, adjusted for the label. The mean R² is compared
with a beta distribution whose degrees of freedom allow for correlated measurements (Box 1954).
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import bdtr, betaincc

from search.cohort.columns import FloatArray, TextArray, ValueArray, is_missing, is_number
from search.cohort.joined_table import JoinedTable

IntArray = NDArray[np.int64]

ALPHA = 0.001  # family-wise, over the candidates of one search
MIN_CORRELATION = 0.2  # the intraclass correlation of subjects or relatives
_MIN_MEASUREMENTS, _MAX_MEASUREMENTS = 3, 64
_MIN_SAMPLED_ROWS = 2000
_MIN_WITHIN_DF = 3
_MAX_CATEGORIES = 10  # a column with more distinct numbers is a quantity
_N_ADJACENT = 4  # distinct values of a numeric candidate per stratum


class Sharing(NamedTuple):
    """The result of the test. The defaults mean that it could not be computed."""

    p_value: float = np.nan
    correlation: float = np.nan  # the median intraclass correlation of the measurements
    upper_bound: float = np.inf  # of `correlation`, at about 99% confidence


def sample_column_indices(n_columns: int) -> IntArray:
    """Return evenly spaced indices of enough columns to distinguish subjects."""
    return np.linspace(0, n_columns - 1, min(n_columns, _MAX_MEASUREMENTS)).round().astype(np.int64)


def sample_row_indices(n_rows: int) -> IntArray:
    """Return ascending random indices. If all rows are paired, about 200 pairs or more remain."""
    size = min(n_rows, max(_MIN_SAMPLED_ROWS, int(20 * np.sqrt(n_rows))))
    return np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))


def encode_groups(column: ValueArray) -> IntArray:
    """Return each value's index among the sorted distinct values, or -1 where it is missing."""
    codes, known = np.full(len(column), -1), ~is_missing(column)
    codes[known] = pd.factorize(column[known], sort=True)[0]
    return codes


def has_equal_sizes(column: ValueArray) -> bool:
    """Return whether the groups of equal values are of more equal sizes than chance ties give."""
    sizes = np.bincount(encode_groups(column) + 1)[1:]
    return len(sizes) < 3 or bool(sizes.var() <= 0.2 * (sizes.mean() - 1))


@dataclass(frozen=True)
class Measurements:
    """The ranks of a sample of measurements, and the terms to adjust for."""

    names: list[str]
    ranks: FloatArray  # (n_rows, n_measurements); NaN is missing
    design: FloatArray  # (n_rows, n_terms)

    @classmethod
    def from_columns(
        cls, columns: Iterable[tuple[str, ValueArray]], strata: Sequence[TextArray]
    ) -> Measurements:
        """Keep the finely measured `columns`. `strata` has the label, and any known sites."""
        fine = (item for item in columns if _is_finely_measured(item[1]))
        frame = pd.DataFrame(dict(islice(fine, _MAX_MEASUREMENTS)), range(len(strata[0])))
        design = np.column_stack([encode_terms(stratum) for stratum in strata])
        return cls(list(frame), frame.rank(pct=True).to_numpy(float), design)

    @classmethod
    def from_table(
        cls, table: JoinedTable, labels: TextArray, ignored: Collection[str | None]
    ) -> Measurements:
        """Read the imaging columns or, if they are too few, every column without a role."""
        usable = {
            name: first
            for name, (first, *_) in table.columns.items()
            if first.inferred_role is None and name not in ignored
        }
        names = [name for name, column in usable.items() if column.is_imaging]
        names = names if len(names) >= _MIN_MEASUREMENTS else list(usable)
        names = [names[index] for index in sample_column_indices(len(names))]
        return cls.from_columns(((n, table.read_unchecked_numbers(n)) for n in names), [labels])

    def test(self, column: ValueArray, rows: IntArray | None = None, name: str = "") -> Sharing:
        """Test the groups of equal values in `column`, on `rows`, without the measurement `name`.

        Rows with equal scores are also alike if the score is correlated with the measurements.
        So equal numbers are compared with adjacent numbers, or adjusted for a trend if few.
        """
        rows = np.arange(len(column)) if rows is None else rows
        rows = rows[~is_missing(column[rows])]
        ranks = self.ranks[rows][:, [other != name for other in self.names]]
        ranks = ranks[:, np.isnan(ranks).sum(axis=0) < len(rows) / 2]
        if ranks.shape[1] < _MIN_MEASUREMENTS:
            return Sharing()
        codes, design = encode_groups(column[rows]), self.design[rows]
        strata = np.zeros_like(codes)
        if column.dtype != object and codes.max() >= _N_ADJACENT:
            design = np.column_stack([design, _build_polynomial(column[rows], 2)])
            strata = codes // _N_ADJACENT if codes.max() >= _MAX_CATEGORIES else strata
        return analyze_variance(np.nan_to_num(ranks, nan=0.5), codes, strata, design)


def analyze_variance(
    values: FloatArray, codes: IntArray, strata: IntArray, design: FloatArray
) -> Sharing:
    """Test the groups `codes`, which are nested in `strata`, on the columns of `values`."""
    total, total_df = _compute_residuals(values, strata, design)
    within, within_df = _compute_residuals(values, codes, design)
    norms, between_df = np.linalg.norm(total, axis=0), total_df - within_df
    if within_df < _MIN_WITHIN_DF or between_df < 1 or not (varies := norms > 1e-8).any():
        return Sharing()
    total, within = total[:, varies] / norms[varies], within[:, varies] / norms[varies]
    unexplained, n_columns = (within**2).sum(axis=0), total.shape[1]
    overlap = ((total.T @ total) ** 2).sum() - n_columns * (n_columns - 1) / total_df
    n_independent = n_columns / max(1.0, overlap / n_columns)
    # Cap each R²: one dependent measurement, like a protein on its gene, must not suffice.
    explained = np.clip(1 - unexplained, 0, (2 * between_df + 8) / total_df).mean()
    p_value = betaincc(n_independent * between_df / 2, n_independent * within_df / 2, explained)
    correlation = 1 - float(np.median(unexplained)) * total_df / within_df
    error = np.sqrt(2 * between_df / (n_independent * within_df * total_df))
    return Sharing(float(p_value), correlation, correlation + 2.5 * error)


def compute_label_p_value(column: ValueArray, labels: TextArray) -> float:
    """Return the probability that so few groups of `column` have mixed labels by chance."""
    codes = encode_groups(column)
    codes, classes = codes[codes >= 0], pd.factorize(labels[codes >= 0])[0]
    sizes, frequencies = np.bincount(codes), np.bincount(classes) / len(classes)
    if not (is_group := sizes > 1).any():
        return 1.0
    n_labels = np.bincount(np.unique(codes * len(frequencies) + classes) // len(frequencies))
    n_mixed = int((n_labels > 1).sum())
    expected = np.clip(1 - (frequencies[:, None] ** sizes[is_group]).sum(axis=0).mean(), 0, 1)
    is_rare = n_mixed < 0.25 * expected * is_group.sum()
    return float(bdtr(n_mixed, int(is_group.sum()), expected)) if is_rare else 1.0


def encode_terms(values: TextArray) -> FloatArray:
    """Return a cubic polynomial of a quantity, or indicators of the most frequent categories."""
    counts = pd.Series(values, dtype=object).value_counts()
    if len(counts) > _MAX_CATEGORIES and all(map(is_number, filter(None, counts.index))):
        numbers = pd.to_numeric(pd.Series(values).str.replace(",", "."), errors="coerce")
        return _build_polynomial(numbers.fillna(numbers.mean()).to_numpy(), 3)
    return (values[:, None] == counts.index[:100].to_numpy(object)).astype(float)


def _is_finely_measured(column: ValueArray) -> bool:
    if column.dtype == object:
        return False
    counts = np.unique(column[np.isfinite(column)], return_counts=True)[1]
    return len(counts) > _MAX_CATEGORIES and bool(counts.max() < counts.sum() / 2)


def _build_polynomial(values: FloatArray, degree: int) -> FloatArray:
    return np.vander((values - values.mean()) / values.std(), degree + 1)[:, ::-1]


def _compute_residuals(
    values: FloatArray, codes: IntArray, design: FloatArray
) -> tuple[FloatArray, int]:
    """Return the residuals on `design` and a mean per code, and their degrees of freedom."""
    sizes, columns = np.bincount(codes), np.column_stack([values, design])
    sums = np.add.reduceat(columns[codes.argsort()], np.cumsum(sizes) - sizes)
    values, design = np.split(columns - (sums / sizes[:, None])[codes], [values.shape[1]], axis=1)
    left, singular_values, _ = np.linalg.svd(design, full_matrices=False)
    basis = left[:, singular_values > 1e-8]
    return values - basis @ (basis.T @ values), len(codes) - len(sizes) - basis.shape[1]
