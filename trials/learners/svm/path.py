"""Support vector machines along a path of costs, with every fold warm-started from the full fit."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from trials.dataset import FloatArray, IntArray
from trials.learners.base import (
    ClassificationData,
    ConvergenceError,
    GroupedFolds,
    fill_row_costs,
    get_positive_classes,
)
from trials.learners.linalg import copy_vector, entry, kernel, strict_kernel
from trials.learners.svm.active_set import (
    N_VECTORS,
    rebuild_inverse,
    run_active_set,
    warm_start_newton,
)
from trials.learners.svm.dual import (
    NO_BASIS,
    RELAXED_TOLERANCE,
    GramMatrix,
    SvmDual,
    SvmFit,
    SvmWorkspace,
    allocate_fit,
    compute_central_intercept,
    compute_intercept_bounds,
    copy_fit,
    is_empty,
    make_feasible,
    recompute_scores,
    run_smo,
)

# The Newton warm start is faster from this n_rows × rank² on, unless the folds are small.
_MIN_NEWTON_WORK, _MAX_SMALL_FOLD = 2e6, 10
# The typical error of the initial scores: in a new fit, and without a tenth of the rows.
_COLD_BAND_WIDTH, _FOLD_BAND_WIDTH = 3.0, 0.2


class _PathResult(NamedTuple):
    """For each C: α and b of the full fit, and the out-of-fold scores."""

    duals: FloatArray
    intercepts: FloatArray
    scores: FloatArray


class _BinaryTask(NamedTuple):
    """One class against the rest, for each C of `path`."""

    labels: IntArray
    positive: int
    balanced: bool
    folds: GroupedFolds
    path: FloatArray
    costs: FloatArray  # scratch, one for each row


@strict_kernel
def _is_feasible(problem: SvmDual, fit: SvmFit) -> bool:
    """Return whether low ≤ α ≤ high and Σα = 0. Compiled without fastmath, so that NaN fails."""
    total, size, excess = 0.0, 0.0, 0.0
    for i in range(len(fit.duals)):
        dual = fit.duals[i]
        total += dual
        size += abs(dual)
        excess = max(excess, max(dual - problem.high[i], problem.low[i] - dual))
    return abs(total) + excess <= 1e-9 * size + 1e-100 and size < np.inf


@kernel
def _is_optimal(
    gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace, tolerance: float
) -> bool:
    """Return whether the KKT conditions hold, recomputing Kα instead of trusting the solver."""
    recompute_scores(gram, fit, work)
    lower, upper = compute_intercept_bounds(problem, fit)
    return _is_feasible(problem, fit) and lower - upper < tolerance


@entry
def _solve_dual(gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace) -> bool:
    """Minimise αᵀKα / 2 − signsᵀα by the active set, else by SMO. Return whether α is optimal."""
    if fit.size[0] != NO_BASIS:
        for _ in range(3):
            if not run_active_set(gram, problem, fit, work):
                break
            if _is_optimal(gram, problem, fit, work, 5e-7):
                return True
            rebuild_inverse(gram, problem, fit, work)
        # A numerically singular kernel breaks the inverse and may corrupt α, so restart from 0.
        fit.size[0] = NO_BASIS
        for i in range(len(fit.duals)):
            fit.duals[i] = 0.0
    make_feasible(problem, fit.duals)
    recompute_scores(gram, fit, work)
    run_smo(gram, problem, fit, work)
    return _is_optimal(gram, problem, fit, work, 1.25 * RELAXED_TOLERANCE)


@entry
def _set_bounds(problem: SvmDual, costs: FloatArray) -> None:
    """Set low = min(sign · cost, 0) and high = max(sign · cost, 0)."""
    for i in range(len(costs)):
        problem.low[i] = min(problem.signs[i] * costs[i], 0.0)
        problem.high[i] = max(problem.signs[i] * costs[i], 0.0)


@entry
def _solve_path(
    gram: GramMatrix,
    problem: SvmDual,
    fits: tuple[SvmFit, SvmFit, SvmFit],
    work: SvmWorkspace,
    task: _BinaryTask,
    result: _PathResult,
) -> int:
    """Solve the dual for each C and fold. Return the number of C values solved."""
    full, start, fit = fits
    labels, positive, balanced, folds, path, costs = task
    for point in range(len(path)):
        for pattern in range(len(folds.counts)):
            fill_row_costs(labels, positive, folds.counts[pattern], balanced, path[point], costs)
            _set_bounds(problem, costs)
            if pattern == 0:
                if not _solve_dual(gram, problem, full, work):
                    return point
                if not is_empty(gram, problem, full):
                    result.intercepts[point] = compute_central_intercept(problem, full)
                    copy_vector(full.duals, result.duals[point], len(labels))
                continue
            # Folds of one pattern share a start: the fit to all rows at the pattern's costs.
            copy_fit(full, start)
            shared = folds.pattern_sizes[pattern] > 10
            if shared and not _solve_dual(gram, problem, start, work):
                return point
            for fold in range(len(folds.starts)):
                if folds.patterns[fold] != pattern:
                    continue
                held_out, unchanged = folds.rows[folds.starts[fold] : folds.stops[fold]], shared
                _set_bounds(problem, costs)
                for row in held_out:
                    problem.low[row] = problem.high[row] = 0.0
                    unchanged &= start.duals[row] == 0
                if not unchanged:
                    copy_fit(start, fit)
                    if not _solve_dual(gram, problem, fit, work):
                        return point
                solved = start if unchanged else fit
                if not is_empty(gram, problem, solved):
                    intercept = compute_central_intercept(problem, solved)
                    for row in held_out:
                        result.scores[point, row] = solved.scores[row] + intercept
    return len(path)


def _solve_path_with_newton(
    gram: GramMatrix,
    problem: SvmDual,
    fits: tuple[SvmFit, SvmFit, SvmFit],
    work: SvmWorkspace,
    task: _BinaryTask,
    result: _PathResult,
) -> int:
    """Solve as `_solve_path` does, for a few large fits where Python's overhead is negligible."""
    full, folds = fits[0], task.folds

    def solve_fold(fit: SvmFit, cost: float, pattern: int, held_out: IntArray) -> bool:
        fill_row_costs(
            task.labels, task.positive, folds.counts[pattern], task.balanced, cost, task.costs
        )
        task.costs[held_out] = 0.0
        _set_bounds(problem, task.costs)
        if fit.size[0] != NO_BASIS:
            width = _FOLD_BAND_WIDTH if len(held_out) else _COLD_BAND_WIDTH
            warm_start_newton(gram, problem, fit, work, width)
        return _solve_dual(gram, problem, fit, work)

    for point, cost in enumerate(task.path):
        if not solve_fold(full, cost, 0, folds.rows[:0]):
            return point
        if not is_empty(gram, problem, full):
            result.duals[point] = full.duals
            result.intercepts[point] = compute_central_intercept(problem, full)
        for start, stop, pattern in zip(folds.starts, folds.stops, folds.patterns, strict=True):
            fit, held_out = deepcopy(full), folds.rows[start:stop]
            if not solve_fold(fit, cost, pattern, held_out):
                return point
            if not is_empty(gram, problem, fit):
                intercept = compute_central_intercept(problem, fit)
                result.scores[point, held_out] = fit.scores[held_out] + intercept
    return len(task.path)


def _can_use_active_set(n_rows: int, rank: int) -> bool:
    """Return whether the margin is certain to hold few enough rows to maintain their inverse."""
    return min(n_rows, rank) <= 500 or is_factored(n_rows, rank)


def is_factored(n_rows: int, rank: int) -> bool:
    """Return whether a linear kernel is stored as its factor X instead of as XXᵀ."""
    return 4 * rank <= n_rows


def solve_one_vs_rest(
    gram: GramMatrix, data: ClassificationData, folds: GroupedFolds, costs: Sequence[float]
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return α (n_rows, n_scores), b (n_scores,) and out-of-fold scores, stacked over `costs`."""
    path, n_rows = np.array(sorted(set(costs)), float), len(data.labels)
    n_slots = min(gram.rank + 1, n_rows) + 1 if _can_use_active_set(n_rows, gram.rank) else 0
    length = 2 * (n_rows + n_slots) + 4
    work = SvmWorkspace(np.zeros((N_VECTORS, length)), *np.zeros((2, length), np.int64))
    is_large = gram.factored and n_rows * gram.rank**2 >= _MIN_NEWTON_WORK
    has_small_folds = (folds.stops - folds.starts).sum() < _MAX_SMALL_FOLD * len(folds.starts)
    solve = _solve_path_with_newton if is_large and not has_small_folds else _solve_path
    perturbations = 1 + 1e-8 * (np.sin(1.0 + np.arange(n_rows) ** 2) * 1e4 % 1 - 0.5)
    results = []
    for positive in get_positive_classes(data.n_classes):
        signs = np.where(data.labels == positive, 1.0, -1.0)
        problem = SvmDual(signs, signs * perturbations, np.zeros(n_rows), np.zeros(n_rows))
        full = allocate_fit(n_rows, n_slots)._replace(sides=signs.copy())
        fits = full, allocate_fit(n_rows, n_slots), allocate_fit(n_rows, n_slots)
        task = _BinaryTask(data.labels, positive, data.balanced, folds, path, np.zeros(n_rows))
        shape = (len(path), n_rows)
        results.append(_PathResult(np.zeros(shape), np.zeros(len(path)), np.zeros(shape)))
        n_solved = solve(gram, problem, fits, work, task, results[-1])
        if n_solved < len(path):
            raise ConvergenceError(
                f"The support vector machine did not converge at C = {path[n_solved]:g}. "
                "Try a smaller C."
            )
    points = np.searchsorted(path, costs)
    duals, intercepts, scores = (np.stack(arrays, axis=-1) for arrays in zip(*results, strict=True))
    return duals[points], intercepts[points], scores[points]


def estimate_svm_runtime(
    n_rows: int, n_dimensions: int, rank: int, n_classes: int, n_folds: int
) -> float:
    """Return the approximate core-seconds per C. A step passes over all rows per margin row."""
    gram = (3e-9 + 4e-11 * min(n_rows, n_dimensions)) * n_rows * n_dimensions
    full_fit = 6e-5 + 4e-8 * n_rows * min(rank, n_rows, 100) * max(1.0, n_rows / 1000) ** 0.5
    per_fold = full_fit * (0.3 if n_folds <= 20 and n_rows > 200 else 0.05)
    if n_rows > 500:
        per_fold *= 1 + min(rank, 200) / 60
    if n_rows * rank**2 >= _MIN_NEWTON_WORK and is_factored(n_rows, rank):
        gram, full_fit = 0.0, 1e-4 + n_rows * (1.2e-7 + 2e-8 * rank) + 3e-9 * rank**3
        per_fold = 0.55 * full_fit if n_rows > 10 * n_folds else per_fold
    return gram + len(get_positive_classes(n_classes)) * (full_fit + n_folds * per_fold)
