"""The dual problem of the support vector machine, and its solution by SMO.

Minimise αᵀKα / 2 − signsᵀα over low ≤ α ≤ high with Σα = 0. A row's score is (Kα)ᵢ + b. Sequential
minimal optimisation (Platt 1998) serves when the margin has too many rows to invert.
"""

from typing import NamedTuple

import numpy as np

from trials.dataset import FloatArray, IntArray
from trials.learners.linalg import (
    LARGE_FLOAT,
    add_rows,
    copy_block,
    copy_vector,
    entry,
    kernel,
    multiply_rows,
)

NO_BASIS = -1
_TOLERANCE = 1e-7
# With a numerically singular kernel, the last digits would take millions of steps.
RELAXED_TOLERANCE = 4e-6


class GramMatrix(NamedTuple):
    """The kernel matrix K, or its factor X with K = XXᵀ if that is much smaller."""

    linear: bool
    factored: bool
    rows: FloatArray  # K or X
    columns: FloatArray  # Xᵀ if factored
    diagonal: FloatArray  # of K
    rank: int  # a bound on the rank of K
    all_columns: IntArray  # arange(n_columns of X)
    weights: FloatArray  # scratch, one for each column of X


class SvmDual(NamedTuple):
    signs: FloatArray  # ±1
    levels: FloatArray  # the signs, perturbed by under 1e-8 so that no two rows tie on the margin
    low: FloatArray  # −cost in the negative class, else 0
    high: FloatArray  # cost in the positive class, else 0; both are 0 in a held-out row


class SvmFit(NamedTuple):
    """A solution and, unless `size` is NO_BASIS, its active set: the rows on the margin."""

    duals: FloatArray  # α
    scores: FloatArray  # Kα
    intercept: FloatArray  # (1,) an optimal b
    sides: FloatArray  # 1 where α is high, −1 where it is low, 0 on the margin or if held out
    size: IntArray  # (1,) slots in use: none, or the intercept's and one for each margin row
    margin: IntArray  # the row in each slot after the first
    inverse: FloatArray  # of [[0, 1ᵀ], [1, K]] over the slots


class SvmWorkspace(NamedTuple):
    """Scratch arrays, each long enough for every row and twice every slot."""

    vectors: FloatArray
    indices: IntArray
    breakpoints: IntArray


def make_dense_gram(matrix: FloatArray, rank: int, linear: bool) -> GramMatrix:
    all_columns = np.arange(0)
    return GramMatrix(
        linear, False, matrix, matrix, matrix.diagonal().copy(), rank, all_columns, np.zeros(0)
    )


def make_linear_gram(rows: FloatArray, factored: bool) -> GramMatrix:
    rank = rows.shape[1]
    if not factored:
        return make_dense_gram(rows @ rows.T, rank, linear=True)
    diagonal = np.einsum("ij,ij->i", rows, rows)
    return GramMatrix(
        True, True, rows, rows.T.copy(), diagonal, rank, np.arange(rank), np.zeros(rank)
    )


def allocate_fit(n_rows: int, n_slots: int) -> SvmFit:
    """Return the state α = 0. `n_slots` = 0 selects SMO, which has no active set."""
    return SvmFit(
        np.zeros(n_rows),
        np.zeros(n_rows),
        np.zeros(1),
        np.zeros(n_rows),
        np.array([0 if n_slots else NO_BASIS]),
        np.zeros(n_slots, np.int64),
        np.empty((n_slots, n_slots)),
    )


@kernel
def copy_fit(source: SvmFit, target: SvmFit) -> None:
    """Set target = source."""
    size = target.size[0] = source.size[0]
    target.intercept[0] = source.intercept[0]
    copy_vector(source.duals, target.duals, len(source.duals))
    copy_vector(source.scores, target.scores, len(source.scores))
    copy_vector(source.sides, target.sides, len(source.sides))
    copy_vector(source.margin, target.margin, size)
    copy_block(source.inverse, target.inverse, size, size)


@kernel
def _combine_rows(
    gram: GramMatrix, indices: IntArray, count: int, coefficients: FloatArray
) -> None:
    """Set gram.weights = coefficients[:count] @ X[indices[:count]]."""
    for j in range(len(gram.weights)):
        gram.weights[j] = 0.0
    add_rows(gram.rows, indices, count, coefficients, gram.weights)


@kernel
def add_kernel_rows(
    gram: GramMatrix, indices: IntArray, count: int, coefficients: FloatArray, out: FloatArray
) -> None:
    """Set out += coefficients[:count] @ K[indices[:count]]."""
    if gram.factored:
        _combine_rows(gram, indices, count, coefficients)
        add_rows(gram.columns, gram.all_columns, len(gram.all_columns), gram.weights, out)
    else:
        add_rows(gram.rows, indices, count, coefficients, out)


@kernel
def sum_kernel_rows_at(
    gram: GramMatrix,
    indices: IntArray,
    count: int,
    coefficients: FloatArray,
    columns: IntArray,
    out: FloatArray,
) -> None:
    """Set out = coefficients[:count] @ K[indices[:count]][:, columns]."""
    if gram.factored:
        _combine_rows(gram, indices, count, coefficients)
        multiply_rows(gram.rows, columns, len(columns), gram.weights, out)
        return
    for j in range(len(columns)):
        out[j] = 0.0
    for k in range(count):
        row, coefficient = indices[k], coefficients[k]
        for j in range(len(columns)):
            out[j] += coefficient * gram.rows[row, columns[j]]


@kernel
def recompute_scores(gram: GramMatrix, fit: SvmFit, work: SvmWorkspace) -> None:
    """Set fit.scores = Kα, which discards the rounding error accumulated by updates."""
    count, coefficients = np.int64(0), work.vectors[0]
    for i in range(len(fit.duals)):
        fit.scores[i] = 0.0
        work.indices[count], coefficients[count] = i, fit.duals[i]
        count += fit.duals[i] != 0
    add_kernel_rows(gram, work.indices, count, coefficients, fit.scores)


@kernel
def compute_intercept_bounds(problem: SvmDual, fit: SvmFit) -> tuple[float, float]:
    """Return the bounds on b that the KKT conditions imply. α is optimal if lower ≤ upper."""
    lower, upper = -LARGE_FLOAT, LARGE_FLOAT
    for i in range(len(fit.duals)):
        residual = problem.signs[i] - fit.scores[i]
        lower = max(lower, residual if fit.duals[i] < problem.high[i] else -LARGE_FLOAT)
        upper = min(upper, residual if fit.duals[i] > problem.low[i] else LARGE_FLOAT)
    return lower, upper


@entry
def compute_central_intercept(problem: SvmDual, fit: SvmFit) -> float:
    """Return the midpoint of argmin over b of Σ cost · max(0, 1 − sign · (Kα + b)).

    The loss is flat next to an optimal b if the margin violators of both classes have equal total
    cost. That test on the costs is exact, whereas one on α holds only to the solver's tolerance.
    """
    for offset in (-1e-5, 1e-5):
        probe = fit.intercept[0] + offset
        below, above, slope, total = -LARGE_FLOAT, LARGE_FLOAT, 0.0, 0.0
        for i in range(len(fit.scores)):
            hinge, cost = problem.signs[i] - fit.scores[i], problem.high[i] - problem.low[i]
            slope += problem.low[i] if hinge < probe else problem.high[i]
            total += cost
            below = max(below, hinge if (cost > 0) & (hinge < probe) else -LARGE_FLOAT)
            above = min(above, hinge if (cost > 0) & (hinge >= probe) else LARGE_FLOAT)
        if abs(slope) <= 1e-12 * total:
            return (below + above) / 2
    return fit.intercept[0]


@entry
def is_empty(gram: GramMatrix, problem: SvmDual, fit: SvmFit) -> bool:
    """Return whether max Kα − min Kα over the training rows is within the solvers' tolerance."""
    if not gram.linear:
        # Gaussian fits can be arbitrarily flat, so any cutoff would make scores discontinuous.
        return False
    lowest, highest, bound, imbalance, total = LARGE_FLOAT, -LARGE_FLOAT, 0.0, 0.0, 0.0
    for i in range(len(fit.scores)):
        is_train = problem.high[i] > problem.low[i]
        lowest = min(lowest, fit.scores[i] if is_train else LARGE_FLOAT)
        highest = max(highest, fit.scores[i] if is_train else -LARGE_FLOAT)
        bound += abs(fit.duals[i]) * gram.diagonal[i]
        imbalance += problem.high[i] + problem.low[i]
        total += problem.high[i] - problem.low[i]
    # With equal class costs and a tiny C, no row is on the margin, so tiny scores are exact.
    is_balanced = abs(imbalance) <= 1e-12 * total
    return highest - lowest <= (5e-7 * bound if is_balanced and bound < 1 else 1e-5)


@kernel
def make_feasible(problem: SvmDual, duals: FloatArray) -> None:
    """Clip α to its bounds and restore Σα = 0, through rows between their bounds if possible."""
    excess = 0.0
    for i in range(len(duals)):
        duals[i] = min(max(duals[i], problem.low[i]), problem.high[i])
        excess += duals[i]
    for only_free in (True, False):
        for i in range(len(duals)):
            if excess != 0 and (problem.low[i] < duals[i] < problem.high[i] or not only_free):
                unclipped = duals[i] - excess
                duals[i] = min(max(unclipped, problem.low[i]), problem.high[i])
                excess = duals[i] - unclipped


@kernel
def _compute_row(gram: GramMatrix, work: SvmWorkspace, index: int, buffer: FloatArray) -> None:
    """Set buffer = K[index]."""
    for i in range(len(buffer)):
        buffer[i] = 0.0
    work.indices[0], work.vectors[0, 0] = index, 1.0
    add_kernel_rows(gram, work.indices, np.int64(1), work.vectors[0], buffer)


@kernel
def _argmax(values: FloatArray, size: int) -> int:
    """Return argmax(values[:size]), in two passes so that the first is vectorised."""
    largest = -LARGE_FLOAT
    for i in range(size):
        largest = max(largest, values[i])
    for i in range(size):
        if values[i] == largest:
            return i
    return 0


@kernel
def run_smo(gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace) -> None:
    """Solve the dual by steps α[up] += δ, α[down] −= δ, with δ optimal within the bounds.

    The pair is chosen by second-order working set selection (Fan, Chen and Lin 2005).
    """
    signs, low, high, diagonal = problem.signs, problem.low, problem.high, gram.diagonal
    duals, scores, merits, n_rows = fit.duals, fit.scores, work.vectors[1], len(fit.duals)
    for step in range(2_000_000 + 5000 * n_rows):
        upper = LARGE_FLOAT
        for i in range(n_rows):
            residual = signs[i] - scores[i]
            merits[i] = residual if duals[i] < high[i] else -LARGE_FLOAT
            upper = min(upper, residual if duals[i] > low[i] else LARGE_FLOAT)
        up = _argmax(merits, n_rows)
        lower = merits[up]
        fit.intercept[0] = (lower + upper) / 2
        if lower - upper < max(
            _TOLERANCE, min(_TOLERANCE * (step / 200_000) ** 2, RELAXED_TOLERANCE)
        ):
            return
        up_row, up_diagonal = work.vectors[2] if gram.factored else gram.rows[up], diagonal[up]
        if gram.factored:
            _compute_row(gram, work, up, up_row)
        for i in range(n_rows):
            violation = max(lower - signs[i] + scores[i], 0.0)
            gain = violation * violation / max(up_diagonal + diagonal[i] - 2 * up_row[i], 1e-12)
            merits[i] = gain if duals[i] > low[i] else 0.0
        down = _argmax(merits, n_rows)
        down_row = work.vectors[3] if gram.factored else gram.rows[down]
        if gram.factored:
            _compute_row(gram, work, down, down_row)
        room_up, room_down = high[up] - duals[up], duals[down] - low[down]
        curvature = max(up_diagonal + diagonal[down] - 2 * up_row[down], 1e-12)
        delta = min((lower - signs[down] + scores[down]) / curvature, min(room_up, room_down))
        duals[up] = high[up] if delta == room_up else duals[up] + delta
        duals[down] = low[down] if delta == room_down else duals[down] - delta
        for i in range(n_rows):
            scores[i] += delta * (up_row[i] - down_row[i])
