"""Detect duplicate and near-duplicate rows, such as a rescan under a new id.

On normal scores, a row's distance to its nearest neighbour is divided by that to its fifth nearest.
For distinct subjects with intrinsic dimension m, this ratio is below t with probability ~ 4 t^m.

In a small cohort, distances are dominated by a factor that all features share, so m is
underestimated. There the ratio to the second neighbour is more powerful: its probability is t^m,
with m estimated from the directions in which neighbours differ.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from search.cohort.columns import N_THREADS, BoolArray, FloatArray, TextArray
from search.cohort.joins.ids import count_distinct
from search.cohort.joins.sharing import IntArray, sample_column_indices
from search.cohort.joins.subjects import merge_linked_groups
from search.cohort.validation.association import select_discoveries
from search.config.messages import format_count

ScoreArray = NDArray[np.float32]

_MAX_RATIO = 0.5
# If this fraction of rows are duplicates, noisier ones are accepted too.
_DENSE_FRACTION, _MAX_DENSE_RATIO = 0.2, 0.7
_FDR, _ISOLATED_FDR = 0.01, 0.002  # false discovery rates; the second if only a few pairs pass
_MAX_ROW_P_VALUE = 1e-4  # for a row that is tested on its own
_RANK_OFFSET = 4  # neighbour ranks from the last duplicate to the row that it is compared with
_MAX_DUPLICATES = 8  # per row
_MAX_CHANCE_PAIRS = 2  # real cohorts have this many similar pairs of distinct subjects
_N_NEAREST = 20
_MIN_ROWS, _MIN_COLUMNS = 12, 5
_MAX_TIES = 0.1  # fraction of tied row pairs in a column that can identify subjects
_N_KNOTS = 200
_BLOCK_CELLS = 1 << 21
# A larger cohort is searched within parts of similar rows, in several random partitions.
_MAX_EXHAUSTIVE_ROWS, _PART_SIZE, _N_PARTITIONS = 3000, 200, 3


def find_near_duplicates(reference: FloatArray, new: FloatArray) -> BoolArray:
    """Return a mask of the `new` rows near a `reference` row. Both are (n_rows, n_features).

    The rows are tested jointly, so many duplicates among them lower the threshold for each.
    """
    if (transform := _NormalScores.fit(reference)) is None or len(new) == 0:
        return np.zeros(len(new), bool)
    known = transform(reference)
    sq_distances = _find_nearest(transform, known, new)
    return _count_duplicates(sq_distances, len(known), _estimate_dimension(known)) > 0


def find_near_duplicates_by_row(reference: FloatArray, new: FloatArray) -> BoolArray:
    """Return a mask like `find_near_duplicates`, in which no `new` row affects another's result."""
    if (transform := _NormalScores.fit(reference)) is None or len(new) == 0:
        return np.zeros(len(new), bool)
    known, sample = transform(reference), reference[:: max(1, len(reference) // _N_KNOTS)]
    # A reference row's nearest neighbour is the row itself.
    global_dim = _estimate_growth_dimension(
        _find_nearest(transform, known, sample)[:, 1:], len(known)
    )
    logs = np.log(_find_nearest(transform, known, new), dtype=np.float64) / 2
    ranks = np.arange(min(_MAX_DUPLICATES, max(1, len(known) // 20)))
    with np.errstate(invalid="ignore"):
        log_ratios = logs[:, ranks] - logs[:, ranks + _RANK_OFFSET]
        to_next = logs[:, ranks] - logs[:, ranks + 1]
        p_values = np.fmin(
            _RANK_OFFSET * np.exp(global_dim * log_ratios),
            np.exp(_estimate_dimension(known) * to_next),
        )
    is_close = np.isfinite(log_ratios) & (log_ratios < np.log(_MAX_RATIO))
    return (is_close & (p_values <= _MAX_ROW_P_VALUE)).any(axis=1)


def _find_nearest(transform: _NormalScores, known: ScoreArray, rows: FloatArray) -> ScoreArray:
    """Return the ascending squared distances from raw `rows` to their nearest `known` rows."""
    step = max(1, _BLOCK_CELLS // len(known))
    with threadpool_limits(1):
        nearest = [
            _select_nearest(_compute_sq_distances(transform(rows[start : start + step]), known))
            for start in range(0, len(rows), step)
        ]
    return np.concatenate(nearest) + transform.resolution


def find_near_duplicate_pairs(values: FloatArray, subjects: IntArray) -> IntArray:
    """Return index pairs, shape (n_pairs, 2), of near-duplicate rows of different `subjects`."""
    if (transform := _NormalScores.fit(values)) is None:
        return np.zeros((0, 2), np.int64)
    scores = transform(values)

    def compute_distances(queries: IntArray, part: IntArray) -> ScoreArray:
        right = scores[part]
        sq_distances = _compute_sq_distances(right if queries is part else scores[queries], right)
        sq_distances[subjects[queries, None] == subjects[part]] = np.inf
        return sq_distances

    pairs = [np.zeros((0, 2), np.int64)]
    # The products are too small to gain from BLAS's threads, so the parts run in parallel.
    with threadpool_limits(1), ThreadPoolExecutor(N_THREADS) as executor:
        searched = []
        for parts in _generate_partitions(scores):
            blocks = list(executor.map(lambda p: _select_nearest(compute_distances(p, p)), parts))
            searched.append((parts, np.concatenate(blocks) + transform.resolution))
        dimension = _estimate_dimension(scores)
    for parts, nearest in searched:
        counts = _count_duplicates(nearest, int(subjects.max()) + 1, dimension)
        starts = np.cumsum([len(part) for part in parts])[:-1]
        for part, n_duplicates in zip(parts, np.split(counts, starts), strict=True):
            if len(rows := part[n_duplicates > 0]):
                order = compute_distances(rows, part).argsort(axis=1)[:, :_MAX_DUPLICATES]
                limits = n_duplicates[n_duplicates > 0, None]
                row, rank = np.nonzero(np.arange(_MAX_DUPLICATES) < limits)
                pairs.append(np.column_stack([rows[row], part[order[row, rank]]]))
    return np.concatenate(pairs)


class _NormalScores:
    """Map each value to the normal quantile of its rank among the reference rows."""

    def __init__(self, knots: dict[int, tuple[FloatArray, FloatArray]], resolution: float) -> None:
        self._knots = knots
        self.resolution = np.float32(resolution)  # squared distance that rounding may hide

    @classmethod
    def fit(cls, reference: FloatArray) -> _NormalScores | None:
        """Return the transform of the identifying columns, or None if they are too few."""
        knots, steps = {}, []
        sample = reference[:: max(1, len(reference) // _N_KNOTS)]
        for index in sample_column_indices(reference.shape[1]):
            column = sample[:, index]
            values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
            if (n := counts.sum()) < max(_MIN_ROWS, len(sample) / 2):
                continue
            if (ties := (counts * (counts - 1)).sum() / (n * (n - 1))) < _MAX_TIES:
                knots[index] = values, ndtri((np.cumsum(counts) - counts / 2) / n)
                steps.append(2 * np.sqrt(np.pi) * ties)  # between two values of a rounded normal
        if len(knots) < _MIN_COLUMNS:
            return None
        return cls(knots, np.mean(np.square(steps)) + 1e-5)

    def __call__(self, rows: FloatArray) -> ScoreArray:
        columns = [np.interp(rows[:, index], *knots) for index, knots in self._knots.items()]
        return np.ascontiguousarray(np.array(columns, np.float32).T)


def _compute_sq_distances(left: ScoreArray, right: ScoreArray) -> ScoreArray:
    """Return pairwise mean squared differences over shared columns; inf if those are too few."""
    is_symmetric = left is right
    left_known, left = (~np.isnan(left)).astype(np.float32), _fill_zeros(left)
    right_known = left_known if is_symmetric else (~np.isnan(right)).astype(np.float32)
    right = left if is_symmetric else _fill_zeros(right)
    sums = np.hstack([left**2, left_known, -2 * left]) @ np.hstack([right_known, right**2, right]).T
    shared = left_known @ right_known.T
    too_few = shared < max(_MIN_COLUMNS, 0.6 * left.shape[1])
    sq_distances = np.abs(sums, out=sums) / np.maximum(shared, 1, out=shared)
    sq_distances[too_few] = np.inf
    return sq_distances


def _fill_zeros(scores: ScoreArray) -> ScoreArray:
    return np.where(np.isnan(scores), np.float32(0), scores)


def _select_nearest(sq_distances: ScoreArray) -> ScoreArray:
    return np.sort(sq_distances, axis=1)[:, :_N_NEAREST].copy()


def _estimate_dimension(scores: ScoreArray) -> float:
    """Estimate m from neighbour differences: two have a mean squared cosine of 1 / m."""
    sample = _fill_zeros(scores[:: max(1, len(scores) // _N_KNOTS)])
    # The nearest two are the row itself and perhaps its duplicate.
    neighbours = _compute_sq_distances(sample, sample).argsort(axis=1)[:, 2:5]
    first, second, third = sample[neighbours.T]
    left, right = first - sample, second - third
    lengths = (left**2).sum(axis=1) * (right**2).sum(axis=1)
    squared_cosines = (left * right).sum(axis=1) ** 2 / (lengths + 1e-12)
    return 1 / max(float(squared_cosines.mean()), 1 / scores.shape[1])


def _estimate_growth_dimension(sq_distances: ScoreArray, n_subjects: int) -> float:
    """Estimate m from ascending `sq_distances`: r^m rows lie within r. NaN if they are too few."""
    n_nearest = min(_N_NEAREST, max(_MIN_ROWS - 1, n_subjects // 3))
    logs = np.log(sq_distances[:, :n_nearest]) / 2
    start = min(_MAX_DUPLICATES, logs.shape[1] // 2)  # skips possible duplicates
    with np.errstate(invalid="ignore"):
        growth = (logs[:, -1:] - logs[:, start : start + 1]).ravel()
    if n_subjects < _MIN_ROWS or not (known := np.isfinite(growth)).any():
        return np.nan
    return np.log(logs.shape[1] / (start + 1)) / max(float(np.median(growth[known])), 1e-3)


def _count_duplicates(sq_distances: ScoreArray, n_subjects: int, local_dim: float) -> IntArray:
    """Count each row's duplicates from its ascending `sq_distances`, (n_rows, n_nearest)."""
    counts = np.zeros(len(sq_distances), np.int64)
    if np.isnan(global_dim := _estimate_growth_dimension(sq_distances, n_subjects)):
        return counts
    with np.errstate(invalid="ignore"):
        logs = np.log(sq_distances) / 2
        for n_duplicates in range(1, min(_MAX_DUPLICATES, max(1, n_subjects // 20)) + 1):
            log_ratio = logs[:, n_duplicates - 1] - logs[:, n_duplicates - 1 + _RANK_OFFSET]
            log_ratio[~np.isfinite(log_ratio)] = 0
            p_values = _RANK_OFFSET * np.exp(global_dim * log_ratio.astype(np.float64))
            to_next = np.nan_to_num(logs[:, n_duplicates - 1] - logs[:, n_duplicates], neginf=0)
            # Correct for the cohort's size, so that a few new rows face the same threshold.
            next_p_values = np.exp(local_dim * to_next.astype(np.float64))
            p_values = np.minimum(p_values, next_p_values * max(1, n_subjects / len(sq_distances)))
            is_duplicate = select_discoveries(p_values, _FDR)
            if is_duplicate.sum() <= 2 * _MAX_CHANCE_PAIRS:
                is_duplicate = select_discoveries(p_values, _ISOLATED_FDR)
            is_duplicate &= log_ratio < np.log(_MAX_DENSE_RATIO)
            if is_duplicate.mean() < _DENSE_FRACTION:
                is_duplicate &= log_ratio < np.log(_MAX_RATIO)
            counts[is_duplicate] = n_duplicates
    return counts


def _generate_partitions(scores: ScoreArray) -> Iterator[list[IntArray]]:
    """Yield recursive bisections along random directions, which rarely separate duplicates."""
    if len(scores) <= _MAX_EXHAUSTIVE_ROWS:
        yield [np.arange(len(scores))]
        return
    rng, filled = np.random.default_rng(0), _fill_zeros(scores)
    for _ in range(_N_PARTITIONS):
        parts = [np.arange(len(scores))]
        while len(parts[0]) > _PART_SIZE:
            projection = filled @ rng.standard_normal(scores.shape[1], np.float32)
            ordered = (part[projection[part].argsort()] for part in parts)
            parts = [half for part in ordered for half in np.array_split(part, 2)]
        yield parts


@dataclass(frozen=True)
class DuplicateSubjects:
    subjects: TextArray  # after merging duplicates
    pairs: IntArray  # (n_pairs, 2): rows that must stay on one side of every split
    flags: dict[str, BoolArray]
    notices: list[str]


def find_duplicate_subjects(
    subjects: TextArray, kinship_groups: TextArray, table: pd.DataFrame, features: Sequence[str]
) -> DuplicateSubjects:
    """Merge subjects with duplicate features. Near duplicates among relatives stay distinct."""
    names = sorted(features, key=str.casefold)
    exact = _find_exact_pairs(subjects, table, names)
    merged = merge_linked_groups(subjects, exact)
    numeric = set(table.columns[table.dtypes == np.float64].tolist())
    names = [name for name in names if name in numeric]
    sampled = [names[index] for index in sample_column_indices(len(names))]
    values = table[sampled].to_numpy(np.float64)
    near = find_near_duplicate_pairs(values, pd.factorize(merged)[0])
    near = near[kinship_groups[near[:, 0]] != kinship_groups[near[:, 1]]]
    notices = []
    if n_exact := count_distinct(subjects) - count_distinct(merged):
        notices.append(
            f"Exact duplicates of another subject's features: {format_count(n_exact, 'subject')}. "
            "They count as the same subject."
        )
    linked = merge_linked_groups(merged, near)
    if len(near):
        n_near = count_distinct(merged) - count_distinct(linked)
        consequence = "They stay on one side of every split."
        if len(set(linked[near[:, 0]])) > _MAX_CHANCE_PAIRS:
            merged, consequence = linked, "They count as the same subject."
        notices.append(
            f"Near duplicates of another subject, as from a rescan: "
            f"{format_count(n_near, 'subject')}. {consequence}"
        )
    rows = np.arange(len(subjects))
    flags = {
        "the same measures as another subject": np.isin(rows, exact),
        "nearly the same measures as another subject": np.isin(rows, near),
    }
    return DuplicateSubjects(merged, np.concatenate([exact, near]), flags, notices)


def _find_exact_pairs(subjects: TextArray, table: pd.DataFrame, names: list[str]) -> IntArray:
    """Return index pairs of identical rows, unless chance explains them in such coarse data."""
    sample = table[[names[index] for index in sample_column_indices(len(names))]]
    # Fast path: a few columns usually show that all rows differ.
    repeated = sample.iloc[:, :8].duplicated(keep=False).to_numpy()
    pairs = []
    if repeated.any():
        probability = np.ones(len(sample))
        for _, values in sample.items():
            probability *= values.map(values.value_counts() / len(values)).fillna(1).to_numpy(float)
        rows = np.flatnonzero(
            sample.duplicated(keep=False).to_numpy() & (len(sample) * probability < 1e-4)
        ).tolist()
        first_rows: dict[tuple, int] = {}
        for row, values in zip(rows, table.iloc[rows][names].to_numpy(object), strict=True):
            key = tuple(None if value != value else value for value in values)  # NaN as None
            first = first_rows.setdefault(key, row)
            if subjects[first] != subjects[row]:
                pairs.append((first, row))
    return np.array(pairs, np.int64).reshape(-1, 2)
