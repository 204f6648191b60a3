"""Find the nuisance variables that predict the target, and stratify the rows by them.

The strata are fine subclasses of a propensity score (Rosenbaum and Rubin 1984), within sites.
Comparing rows only within a stratum holds all of the variables equal at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
import scipy

from trials.dataset import BoolArray, ColumnData, FeatureData, FloatArray, IntArray
from trials.inference.intervals import ALPHA
from trials.preprocessing.correction import center_by_group, fit_covariate_encoder
from trials.targets import Target

MISSINGNESS = "missingness"
SECONDARY_ALPHA = 0.01  # for a confound's square, and over all of the columns' missing indicators
MIN_INCOMPLETE_SUBJECTS = 5  # with fewer, the chi-squared approximation fails
MIN_STRATUM_SUBJECTS = 5
# Strata are split until a model that knew the propensity would gain at most this much chi-squared.
MAX_RESIDUAL_NONCENTRALITY = 0.5
SUBJECTS_PER_TERM = 10


@dataclass(frozen=True, eq=False)
class NuisanceAdjustment:
    """The nuisance variables other than site that predict the target."""

    names: tuple[str, ...]
    covariates: FloatArray  # (n_rows, n_columns) their terms in the propensity score
    strata: IntArray  # (n_rows,) nested in sites; a subject's rows at one site share a stratum


class _Term(NamedTuple):
    name: str
    columns: FloatArray | BoolArray  # (n_rows, n_columns) tested jointly
    alpha: float


def find_nuisance_adjustment(
    target: Target,
    subjects: IntArray,
    sites: IntArray | None,
    confounds: Sequence[tuple[str, ColumnData]],
    is_missing: BoolArray,
) -> NuisanceAdjustment | None:
    """Return the adjustment, or None if nothing predicts `target` within `sites`.

    `confounds` are named single columns. `is_missing` is (n_rows, n_features).
    """
    terms = [
        *(term for name, column in confounds for term in _list_confound_terms(name, column)),
        *_list_missingness_terms(is_missing, subjects),
    ]
    if not terms:
        return None
    sites = np.zeros(len(subjects), np.int64) if sites is None else sites
    # A unit is a subject at one site. Visits are not independent, so they are averaged.
    _, first_rows, units = np.unique(
        np.column_stack([sites, subjects]), axis=0, return_index=True, return_inverse=True
    )
    unit_sites, n_visits = np.unique(sites[first_rows], return_inverse=True)[1], np.bincount(units)
    has_sites = unit_sites.any()
    averaging = scipy.sparse.csr_array((1 / n_visits[units], (units, np.arange(len(units)))))

    def center(columns: FloatArray | BoolArray) -> FloatArray:
        means = averaging @ columns
        return center_by_group(means, unit_sites) if has_sites else means - means.mean(axis=0)

    row_responses = target.compute_responses()[0]
    responses = _compute_basis(center(row_responses / (row_responses.std() or 1)))
    n_degrees = len(first_rows) - int(unit_sites.max()) - 1
    significant = []
    for term in terms:
        projections = _project_responses(center(term.columns), responses)
        if projections.size:  # Pillai's trace; for two categories, Pearson's chi-squared
            p_value = scipy.special.chdtrc(projections.size, n_degrees * (projections**2).sum())
            significant += [(p_value, term)] if p_value <= term.alpha else []
    if not significant:
        return None
    significant.sort(key=lambda item: item[0])
    selected = [term for _, term in significant[: max(2, n_degrees // SUBJECTS_PER_TERM)]]
    covariates = np.hstack([term.columns for term in selected], dtype=np.float64)
    basis = _compute_basis(center(covariates))
    propensity = basis @ (basis.T @ responses)
    residual_variance = ((responses - propensity) ** 2).mean()

    min_size = MIN_STRATUM_SUBJECTS
    if (row_responses != row_responses[first_rows][units]).any():
        # Labels that change are permuted only between subjects with equal numbers of visits.
        min_size = round(min_size / ((np.bincount(n_visits) / len(n_visits)) ** 2).sum())
    max_squares = MAX_RESIDUAL_NONCENTRALITY * residual_variance
    strata = _split_strata(propensity.round(12), unit_sites, min_size, max_squares)
    names = {term.name for term in selected}
    ordered_names = dict.fromkeys(term.name for term in terms if term.name in names)
    return NuisanceAdjustment(tuple(ordered_names), covariates, strata[units])


def _list_confound_terms(name: str, column: ColumnData) -> Iterator[_Term]:
    feature_data = FeatureData(column, confounds=column)
    encoded = fit_covariate_encoder(feature_data).transform(feature_data)
    yield _Term(name, encoded, ALPHA)
    if not column.is_category[0] and len(np.unique(encoded)) > 2:
        # Classes of equal mean age may differ in its variance.
        design = np.column_stack([np.ones(len(encoded)), encoded])
        curvature = encoded**2 - design @ np.linalg.lstsq(design, encoded**2)[0]
        yield _Term(name, curvature, SECONDARY_ALPHA)


def _list_missingness_terms(is_missing: BoolArray, subjects: IntArray) -> Iterator[_Term]:
    """Yield each row's number of missing values, then the indicator of each incomplete column."""
    _, subjects, n_visits = np.unique(subjects, return_inverse=True, return_counts=True)

    def count_subjects(mask: BoolArray) -> int:
        incomplete, n_missing = np.unique(subjects[mask], return_counts=True)
        n_never_observed = np.count_nonzero(n_missing == n_visits[incomplete])
        return min(len(incomplete), len(n_visits) - int(n_never_observed))

    counts = is_missing.sum(axis=1)
    values, frequencies = np.unique(counts, return_counts=True)
    if len(np.unique(subjects[counts != values[frequencies.argmax()]])) >= MIN_INCOMPLETE_SUBJECTS:
        yield _Term(MISSINGNESS, (counts / counts.std())[:, None], ALPHA)
    frequent = np.flatnonzero(is_missing.sum(axis=0) >= 2 * MIN_INCOMPLETE_SUBJECTS)
    patterns = {is_missing[:, column].tobytes(): is_missing[:, column] for column in frequent}
    for pattern in patterns.values():
        if count_subjects(pattern) >= 2 * MIN_INCOMPLETE_SUBJECTS:
            yield _Term(MISSINGNESS, pattern[:, None], SECONDARY_ALPHA / len(patterns))


def _project_responses(columns: FloatArray, responses: FloatArray) -> FloatArray:
    """Return the coordinates of `responses` in an orthonormal basis of `columns`."""
    # One column needs no SVD, and einsum avoids the overhead of BLAS's threads.
    if columns.shape[1] == 1 and (norm := np.sqrt(np.einsum("ij,ij", columns, columns))) > 1e-8:
        return np.einsum("ij,ik->jk", columns, responses) / norm
    return _compute_basis(columns).T @ responses


def _compute_basis(columns: FloatArray) -> FloatArray:
    """Return an orthonormal basis of `columns`, whose scale must be about 1 before centring."""
    left, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, singular_values > 1e-8]


def _split_strata(
    propensity: FloatArray, sites: IntArray, min_size: int, max_squares: float
) -> IntArray:
    """Return strata in which `propensity` (n_units, n_scores) is nearly constant.

    Starting from the sites, the stratum with the largest sum of squares is halved along its
    principal axis, until the total is at most `max_squares` or no half would have `min_size` units.
    """
    strata = sites.copy()
    queue: list[tuple[float, int]] = []

    def enqueue(stratum: int) -> float:
        values = propensity[strata == stratum]
        squares = float(((values - values.mean(axis=0)) ** 2).sum())
        heappush(queue, (-squares, stratum))
        return squares

    n_strata = int(sites.max()) + 1
    total = sum(map(enqueue, range(n_strata)))
    while queue and total > max_squares:
        negative_squares, stratum = heappop(queue)
        members = np.flatnonzero(strata == stratum)
        values = propensity[members] - propensity[members].mean(axis=0)
        positions = (values @ np.linalg.eigh(values.T @ values)[1][:, -1]).round(10)
        thresholds, counts = np.unique(positions, return_counts=True)
        n_below = counts.cumsum()
        n_smaller = np.minimum(n_below, len(members) - n_below)
        if n_smaller.max() >= min_size:
            strata[members[positions > thresholds[n_smaller.argmax()]]] = n_strata
            total += negative_squares + enqueue(stratum) + enqueue(n_strata)
            n_strata += 1
    return strata
