"""Diagonal PGDM (Xing, Ng, Jordan and Russell 2002): metric learning from pair constraints.

The feature weights w ≥ 0 minimise g(w) = Σ_similar d² − log Σ_dissimilar d, where d² = Σ w (x −
y)². The problem is convex and its optimum is sparse, so Newton's method runs on a working set of
features, which grows until no other feature would lower g.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy

from embeddings.arrays import BoolArray, FloatArray, Int32Array, IntArray
from embeddings.compilation import compile_kernel
from embeddings.neighbors import ReferenceRows, find_neighbors

_CHUNK_CELLS = 2**22
_TOLERANCE = 1e-7  # on each partial derivative, relative to the feature's similar-pair sum
_COARSE_TOLERANCE = 1e-2  # while the working set is still changing
# A feature on which no similar pair differs would take an infinite weight.
_MIN_SIMILAR_RATIO = 1e-9
# Added to each d², whose root has no derivative at 0. At the optimum the mean d² is about 1.
_SMOOTHING = 1e-18
_MAX_NEW_FEATURES = 16
_MAX_STEPS = 200
_PAIRS_PER_CHUNK = 2048
_FEATURES_PER_BLOCK = 256


@dataclass(frozen=True)
class RowPairs:
    """Unordered pairs of rows, each listed once."""

    first: Int32Array
    second: Int32Array

    def __len__(self) -> int:
        return len(self.first)

    def take(self, selected: IntArray) -> RowPairs:
        return RowPairs(self.first[selected], self.second[selected])


@dataclass(frozen=True)
class PairConstraints:
    """Same-class and different-class pairs. None is within a group or has a negative label."""

    similar: RowPairs
    dissimilar: RowPairs


def build_all_constraints(labels: IntArray, groups: IntArray) -> PairConstraints:
    """Return every eligible pair. `labels` and `groups` have shape (n_rows,)."""
    return PairConstraints(*map(_list_pairs, _mask_eligible_pairs(labels, groups)))


def build_random_constraints(
    labels: IntArray, groups: IntArray, n_pairs: int, rng: np.random.Generator
) -> PairConstraints:
    """Return up to `n_pairs` pairs of each kind, drawn uniformly without replacement."""

    def draw_pairs(pairs: RowPairs) -> RowPairs:
        size = min(n_pairs, len(pairs))
        return pairs.take(np.sort(rng.choice(len(pairs), size, replace=False)))

    eligible = build_all_constraints(labels, groups)
    return PairConstraints(draw_pairs(eligible.similar), draw_pairs(eligible.dissimilar))


def build_local_constraints(
    labels: IntArray, groups: IntArray, n_neighbors: int, squared: FloatArray
) -> PairConstraints:
    """Pair each row with its `n_neighbors` nearest in its class, and as many in other classes."""

    def select_nearest(eligible: BoolArray) -> RowPairs:
        nearest = _find_nearest_eligible(squared, eligible, n_neighbors)
        selected = np.zeros_like(eligible)
        rows, others = np.nonzero(nearest >= 0)[0], nearest[nearest >= 0]
        selected[rows, others] = selected[others, rows] = True
        return _list_pairs(selected)

    return PairConstraints(*map(select_nearest, _mask_eligible_pairs(labels, groups)))


def build_sampled_constraints(
    labels: IntArray, groups: IntArray, n_pairs: int, rng: np.random.Generator
) -> PairConstraints:
    """Sample as `build_random_constraints` does, without enumerating all pairs.

    With the rows sorted by label, a row's later partners of either kind are contiguous. A drawn
    pair within one group is dropped and not replaced.
    """
    order = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
    class_ends = np.searchsorted(labels[order], labels[order], side="right")

    def draw_pairs(starts: IntArray, stops: IntArray | int) -> RowPairs:
        offsets = np.append(0, np.cumsum(stops - starts))
        drawn = np.sort(rng.choice(offsets[-1], min(n_pairs, offsets[-1]), replace=False))
        ranks = np.searchsorted(offsets, drawn, side="right") - 1
        partners = starts[ranks] + drawn - offsets[ranks]
        return _list_between_group_pairs(order[ranks], order[partners], groups)

    return PairConstraints(
        draw_pairs(np.arange(len(order)) + 1, class_ends), draw_pairs(class_ends, len(order))
    )


def build_anchored_constraints(
    labels: IntArray, groups: IntArray, n_neighbors: int, rows: FloatArray, anchors: IntArray
) -> PairConstraints:
    """Return the pairs of `build_local_constraints` that start from the row indices `anchors`."""
    reference = ReferenceRows.from_rows(rows)
    chunks_by_kind: tuple[list[IntArray], ...] = [], []
    for chunk in np.array_split(anchors, 1 + len(anchors) * len(rows) // _CHUNK_CELLS):
        squared = reference.compute_squared_distances(rows[chunk])
        for nearest, eligible in zip(
            chunks_by_kind, _mask_eligible_pairs(labels, groups, chunk), strict=True
        ):
            nearest.append(_find_nearest_eligible(squared, eligible, n_neighbors))
    similar, dissimilar = (
        _list_between_group_pairs(
            anchors[np.nonzero(nearest >= 0)[0]], nearest[nearest >= 0], groups
        )
        for nearest in map(np.vstack, chunks_by_kind)
    )
    return PairConstraints(similar, dissimilar)


def _find_nearest_eligible(squared: FloatArray, eligible: BoolArray, n_neighbors: int) -> IntArray:
    return find_neighbors(
        np.where(eligible, squared, np.inf), min(n_neighbors, squared.shape[1])
    ).indices


def _mask_eligible_pairs(
    labels: IntArray, groups: IntArray, rows: IntArray | slice = slice(None)
) -> tuple[BoolArray, BoolArray]:
    is_known = labels >= 0
    allowed = (groups[rows, None] != groups) & is_known[rows, None] & is_known
    is_same = labels[rows, None] == labels
    return allowed & is_same, allowed & ~is_same


def _list_pairs(selected: BoolArray) -> RowPairs:
    first, second = np.empty((2, np.count_nonzero(selected) // 2 + 1), np.int32)
    n_pairs = _list_upper_triangle(selected, first, second)
    return RowPairs(first[:n_pairs], second[:n_pairs])


@compile_kernel()
def _list_upper_triangle(symmetric: BoolArray, first: Int32Array, second: Int32Array) -> int:
    """Fill (first, second) with {(i, j): i < j and symmetric[i, j]}. Return their count."""
    n_pairs = 0
    for row in range(len(symmetric)):
        for other in range(row + 1, len(symmetric)):
            first[n_pairs], second[n_pairs] = row, other
            n_pairs += symmetric[row, other]
    return n_pairs


def _list_between_group_pairs(first: IntArray, second: IntArray, groups: IntArray) -> RowPairs:
    """Return the unique pairs that span two groups, sorted for sequential memory access."""
    kept = groups[first] != groups[second]
    cells = np.unique((np.minimum(first, second) * len(groups) + np.maximum(first, second))[kept])
    return RowPairs(*np.array(np.divmod(cells, len(groups)), np.int32))


def learn_weights(rows: FloatArray, constraints: PairConstraints) -> FloatArray:
    """Return the minimiser of g, shape (n_features,); zeros if the pairs carry no information."""
    similar, dissimilar = constraints.similar, constraints.dissimilar
    weights = np.zeros(rows.shape[1])
    if not len(similar) or not len(dissimilar):
        return weights
    within = _compute_feature_sums(rows, similar, np.ones(len(similar)))
    between = _compute_feature_sums(rows, dissimilar, np.ones(len(dissimilar)))
    if not between.any():
        return weights
    within = np.maximum(within, _MIN_SIMILAR_RATIO * between)
    # In these units the first term of g is Σ u, and the best feature has mean d² = 1.
    units = np.divide(1, within, out=np.zeros_like(within), where=between > 0)
    separation = between * units / len(dissimilar)
    scales = units / separation.max()
    best = np.argsort(-separation, kind="stable")[
        : min(_MAX_NEW_FEATURES, np.count_nonzero(separation))
    ]
    weights[best] = 0.5 / len(best)
    return _minimize_objective(rows, dissimilar, scales, weights) * units


def compute_shrinkage_factors(
    learned: FloatArray, variances: FloatArray, shrinkage: float
) -> tuple[float, float]:
    """Return (a, b) such that a · learned + b shrinks the learned metric toward the Euclidean.

    The learned metric is first scaled to the same total variance, so that `shrinkage` is the
    Euclidean fraction of the mean squared distance. If `learned` is zero, that fraction is 1.
    """
    learned_variance = float(learned @ variances)
    if learned_variance == 0:
        return 0.0, 1.0
    return (1 - shrinkage) * float(variances.sum()) / learned_variance, shrinkage


def _minimize_objective(
    rows: FloatArray, pairs: RowPairs, scales: FloatArray, u: FloatArray
) -> FloatArray:
    """Minimise Σ u − log Σ_pairs √(Σ u · scales · (x − y)²) over u ≥ 0, starting at `u`."""
    distances = _compute_pair_distances(rows.compress(u > 0, axis=1), pairs, (u * scales)[u > 0])
    for _ in range(_MAX_STEPS):
        gradient = 1 - scales * _compute_log_sum_gradient(rows, pairs, distances)
        if _compute_kkt_violation(u, gradient) <= _TOLERANCE:
            return u
        entering = np.flatnonzero((u == 0) & (gradient < _COARSE_TOLERANCE))
        entering = entering[np.argsort(gradient[entering], kind="stable")]
        is_set_complete = (gradient[entering[_MAX_NEW_FEATURES:]] > -_COARSE_TOLERANCE).all()
        working = np.union1d(np.flatnonzero(u), entering[:_MAX_NEW_FEATURES])
        columns = rows.take(working, axis=1) * np.sqrt(scales[working])
        tolerance = (_TOLERANCE if is_set_complete else _COARSE_TOLERANCE) / 2
        u[working], distances = _run_newton(
            columns, pairs, u[working], distances, gradient[working], tolerance
        )
    warnings.warn(
        f"PGDM did not converge in {_MAX_STEPS} iterations: the projected gradient is "
        f"{_compute_kkt_violation(u, gradient):.1e}, above the tolerance {_TOLERANCE:g}.",
        RuntimeWarning,
        stacklevel=2,
    )
    return u


def _compute_kkt_violation(u: FloatArray, gradient: FloatArray) -> float:
    """Return the largest violation of: gradient = 0 where u > 0, and gradient ≥ 0 elsewhere."""
    return float(np.where(u > 0, np.abs(gradient), -gradient).max())


def _run_newton(
    columns: FloatArray,
    pairs: RowPairs,
    u: FloatArray,
    distances: FloatArray,
    gradient: FloatArray,
    tolerance: float,
) -> tuple[FloatArray, FloatArray]:
    """Take Newton steps within u ≥ 0, with backtracking. Return u and the pairs' distances.

    The Hessian costs several gradients, so it gets a BFGS update instead while progress is fast.
    """
    hessian = None
    for _ in range(_MAX_STEPS):
        total, violation = distances.sum(), _compute_kkt_violation(u, gradient)
        if violation <= tolerance:
            break
        # Rounding can make a BFGS update indefinite.
        if hessian is None or scipy.linalg.lapack.dpotrf(hessian)[1]:
            hessian = _compute_curvature(columns, pairs, distances) / (4 * total)
            hessian += np.outer(1 - gradient, 1 - gradient)
            # Duplicate features, or fewer pairs than features, would make it singular.
            np.fill_diagonal(hessian, hessian.diagonal() * (1 + 1e-10) + 1e-16)
        step = _solve_bounded_step(hessian, gradient, u)
        for _ in range(40):
            distances = _compute_pair_distances(columns, pairs, u + step)
            change = step.sum() - np.log(distances.sum() / total)
            if change <= 1e-4 * (gradient @ step) + 1e-14:  # the last term allows for rounding
                break
            step /= 2
        u = u + step
        previous = gradient
        gradient = 1 - _compute_log_sum_gradient(columns, pairs, distances)
        observed, predicted = gradient - previous, hessian @ step
        if (
            _compute_kkt_violation(u, gradient) < violation / 5
            and min(observed @ step, predicted @ step) > 0
        ):
            hessian += np.outer(observed, observed) / (observed @ step)
            hessian -= np.outer(predicted, predicted) / (predicted @ step)
        else:
            hessian = None
    return u, distances


def _solve_bounded_step(hessian: FloatArray, gradient: FloatArray, u: FloatArray) -> FloatArray:
    """Minimise gradient·s + ½ sᵀ hessian s over u + s ≥ 0, as non-negative least squares."""
    scale = np.sqrt(hessian.diagonal())
    factor = scipy.linalg.lapack.dpotrf(hessian)[0] / scale
    descent, _ = scipy.linalg.lapack.dtrtrs(factor, -gradient / scale, trans=1)
    target, _ = scipy.optimize.nnls(factor, factor @ (u * scale) + descent, maxiter=30 * len(u))
    return target / scale - u


def _compute_pair_distances(columns: FloatArray, pairs: RowPairs, u: FloatArray) -> FloatArray:
    squared = np.empty(len(pairs))
    _fill_squared_distances(columns, pairs.first, pairs.second, u, squared)
    return np.sqrt(squared, out=squared)


def _compute_log_sum_gradient(
    rows: FloatArray, pairs: RowPairs, distances: FloatArray
) -> FloatArray:
    """Return the gradient of log Σ_pairs d, shape (n_features,)."""
    return _compute_feature_sums(rows, pairs, 0.5 / distances.sum() / distances)


def _compute_feature_sums(rows: FloatArray, pairs: RowPairs, factors: FloatArray) -> FloatArray:
    """Return Σ_pairs factor · (x − y)² per feature, in blocks that fit the CPU cache."""
    sums = np.zeros(rows.shape[1])
    for start in range(0, rows.shape[1], _FEATURES_PER_BLOCK):
        block = slice(start, start + _FEATURES_PER_BLOCK)
        columns = np.ascontiguousarray(rows[:, block])
        _add_feature_sums(columns, pairs.first, pairs.second, factors, sums[block])
    return sums


def _compute_curvature(columns: FloatArray, pairs: RowPairs, distances: FloatArray) -> FloatArray:
    """Return Σ_pairs a aᵀ / d³, where a is the pair's (x − y)², in bounded chunks."""
    total = np.zeros((columns.shape[1], columns.shape[1]))
    buffer = np.empty((min(len(pairs), _PAIRS_PER_CHUNK), columns.shape[1]))
    for start in range(0, len(pairs), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        d = distances[chunk]
        squares = buffer[: len(d)]
        _fill_squares(
            columns, pairs.first[chunk], pairs.second[chunk], 1 / (d * np.sqrt(d)), squares
        )
        total += squares.T @ squares
    return total


@compile_kernel(fastmath={"reassoc", "contract"})
def _fill_squared_distances(
    rows: FloatArray, first: Int32Array, second: Int32Array, u: FloatArray, squared: FloatArray
) -> None:
    """Set squared[p] = Σ u (x − y)² + _SMOOTHING for the pair p = (x, y)."""
    for p in range(len(first)):
        x, y, total = np.uint32(first[p]), np.uint32(second[p]), 0.0
        for j in range(len(u)):
            difference = rows[x, j] - rows[y, j]
            total += u[j] * difference * difference
        squared[p] = total + _SMOOTHING


@compile_kernel(fastmath={"contract"})
def _add_feature_sums(
    rows: FloatArray, first: Int32Array, second: Int32Array, factors: FloatArray, sums: FloatArray
) -> None:
    """Set sums += Σ_pairs factor · (x − y)², unrolled over four pairs to reduce writes."""
    last = len(first) - 1
    for p in range(0, last + 1, 4):
        q, r, s = min(p + 1, last), min(p + 2, last), min(p + 3, last)
        f_p, f_q = factors[p], factors[q] * (q > p)
        f_r, f_s = factors[r] * (r > q), factors[s] * (s > r)
        x_p, x_q, x_r, x_s = first[p], first[q], first[r], first[s]
        y_p, y_q, y_r, y_s = second[p], second[q], second[r], second[s]
        for j in range(len(sums)):
            a, b = rows[x_p, j] - rows[y_p, j], rows[x_q, j] - rows[y_q, j]
            c, d = rows[x_r, j] - rows[y_r, j], rows[x_s, j] - rows[y_s, j]
            sums[j] += (f_p * a * a + f_q * b * b) + (f_r * c * c + f_s * d * d)


@compile_kernel()
def _fill_squares(
    rows: FloatArray,
    first: Int32Array,
    second: Int32Array,
    factors: FloatArray,
    squares: FloatArray,
) -> None:
    """Set squares[p] = factor · (x − y)² for the pair p = (x, y)."""
    for p in range(len(first)):
        x, y, factor = np.uint32(first[p]), np.uint32(second[p]), factors[p]
        for j in range(rows.shape[1]):
            difference = rows[x, j] - rows[y, j]
            squares[p, j] = factor * difference * difference
