"""Elastic-net logistic regression along a path of penalties, with every fold's exact refit.

Folds are solved by `batched` if they are many and small, and else by `newton` from the full fit.
Fits with far more coefficients than rows are solved in the dual.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.special import expit, logit

from trials.dataset import BoolArray, FloatArray, IntArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners.base import (
    ClassificationData,
    ConvergenceError,
    CrossValidationResult,
    GroupedFoldClassifier,
    GroupedFolds,
    fill_row_costs,
    get_positive_classes,
)
from trials.learners.elastic_net.batched import (
    BatchedFoldSolver,
    Expansion,
    has_many_folds,
    prefers_batched,
)
from trials.learners.elastic_net.newton import (
    OUT_OF_SLOTS,
    SOLVED,
    LogisticFit,
    LogisticObjective,
    LogisticWorkspace,
    minimize_objective,
)
from trials.learners.linalg import (
    LARGE_FLOAT,
    add_outer,
    allocating_entry,
    allocating_kernel,
    copy_block,
    copy_vector,
    dot,
    kernel,
    matvec,
)
from trials.learners.scorers import LinearScorer, RowSpace, center_rows

_FIT_TOLERANCE = 1e-8
_FOLD_TOLERANCE = 2e-6
_MAX_DUAL_STEPS = 500

type _PathSolution = tuple[int, int, FloatArray, FloatArray]


@allocating_kernel
def _allocate_fit(n_columns: int, n_rows: int, n_slots: int, dense: bool) -> LogisticFit:
    """Return the state w = 0. If `dense`, every column is permanently active."""
    fit = LogisticFit(
        np.zeros(1, np.int64),
        np.zeros(n_slots, np.int64),
        np.zeros(n_slots),
        np.zeros(n_slots),
        np.empty((n_slots, n_slots)),
        np.zeros(n_rows),
        np.zeros(n_rows),
        np.zeros(n_rows),
        np.zeros(n_columns),
    )
    fit.size[0] = n_columns if dense else 1
    for slot in range(fit.size[0]):
        fit.active[slot], fit.kkt_slack[slot] = slot, LARGE_FLOAT
    return fit


@kernel
def _copy_fit(source: LogisticFit, target: LogisticFit) -> None:
    """Set target = source."""
    size = target.size[0] = source.size[0]
    copy_vector(source.active, target.active, size)
    copy_vector(source.weights, target.weights, size)
    copy_vector(source.sides, target.sides, size)
    copy_block(source.inverse, target.inverse, size, size)
    copy_vector(source.row_weights, target.row_weights, len(source.row_weights))
    copy_vector(source.scores, target.scores, len(source.scores))
    copy_vector(source.residuals, target.residuals, len(source.residuals))
    copy_vector(source.kkt_slack, target.kkt_slack, len(source.kkt_slack))


@kernel
def _reset_kkt_slack(fit: LogisticFit) -> None:
    """Set kkt_slack = 0 for the inactive columns, so that all are evaluated again."""
    for index in range(len(fit.kkt_slack)):
        if fit.kkt_slack[index] < LARGE_FLOAT:
            fit.kkt_slack[index] = 0.0


@kernel
def _is_empty(problem: LogisticObjective, fit: LogisticFit) -> bool:
    """Return whether Σ |w| · ‖column‖ < 1e-12, so that no coefficient affects a score."""
    bound = 0.0
    for slot in range(1, fit.size[0]):
        bound += abs(fit.weights[slot]) * problem.norms[fit.active[slot]]
    return bound < 1e-12


@kernel
def _remove_rows(
    problem: LogisticObjective, fit: LogisticFit, work: LogisticWorkspace, rows: IntArray
) -> bool:
    """Set H⁻¹ = (H − h x xᵀ)⁻¹ for each row, by Sherman–Morrison. Return False if unstable."""
    size = fit.size[0]
    for row in rows:
        for slot in range(size):
            work.column[slot] = problem.columns[fit.active[slot], row]
        matvec(fit.inverse, size, work.column, work.solved)
        remainder = 1 - fit.row_weights[row] * dot(work.column, work.solved, size)
        if remainder < 1e-4:
            return False
        add_outer(fit.inverse, size, work.solved, fit.row_weights[row] / remainder)
        fit.row_weights[row] = 0.0
    return True


@allocating_entry
def _solve_path(
    columns: FloatArray,
    labels: IntArray,
    positive: int,
    balanced: bool,
    folds: GroupedFolds,
    path: FloatArray,
    l1_ratio: float,
    n_slots: int,
) -> _PathSolution:
    """Minimise the objective of `positive` against the rest, for each C of the ascending `path`.

    Return the status, the number of C values solved, the full fits' coefficients (n_path,
    n_columns), intercept first, and the out-of-fold scores (n_path, n_rows). `columns` may be
    zero-padded.
    """
    n_columns, n_padded = columns.shape
    norms, signs, costs = np.zeros(n_columns), np.zeros(n_padded), np.zeros(n_padded)
    for index in range(n_columns):
        norms[index] = np.sqrt(dot(columns[index], columns[index], n_padded))
    for i in range(len(labels)):
        signs[i] = 1.0 if labels[i] == positive else -1.0
    problem = LogisticObjective(columns, norms, signs, costs, l1_ratio, 1 - l1_ratio)
    full = _allocate_fit(n_columns, n_padded, n_slots, l1_ratio == 0)
    start = _allocate_fit(n_columns, n_padded, n_slots, l1_ratio == 0)
    fit = _allocate_fit(n_columns, n_padded, n_slots, l1_ratio == 0)
    w = np.zeros((9, max(n_columns, n_padded) + 1))
    work = LogisticWorkspace(
        w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], np.zeros(len(w[0]), np.int64)
    )
    coefficients, scores = np.zeros((len(path), n_columns)), np.zeros((len(path), len(labels)))

    rebuild = np.bool_(True)  # a literal would make numba compile the solver again
    for point in range(len(path)):
        fill_row_costs(labels, positive, folds.counts[0], balanced, path[point], costs)
        status = minimize_objective(problem, full, work, rebuild, _FIT_TOLERANCE)
        if status != SOLVED:
            return status, point, coefficients, scores
        if not _is_empty(problem, full):
            for slot in range(full.size[0]):
                coefficients[point, full.active[slot]] = full.weights[slot]
        if len(folds.starts) == 0:
            continue
        _copy_fit(full, start)
        _reset_kkt_slack(start)
        minimize_objective(problem, start, work, rebuild, _FOLD_TOLERANCE)
        for fold in range(len(folds.starts)):
            held_out = folds.rows[folds.starts[fold] : folds.stops[fold]]
            counts = folds.counts[folds.patterns[fold]]
            fill_row_costs(labels, positive, counts, balanced, path[point], costs)
            for row in held_out:
                costs[row] = 0.0
            _copy_fit(start, fit)
            # A large fold scales the Hessian almost uniformly, so it needs no downdate.
            stale = len(held_out) <= 16 and not _remove_rows(problem, fit, work, held_out)
            status = minimize_objective(problem, fit, work, stale, _FOLD_TOLERANCE)
            if status != SOLVED:
                return status, point, coefficients, scores
            if not _is_empty(problem, fit):
                for row in held_out:
                    scores[point, row] = fit.scores[row]
    return SOLVED, len(path), coefficients, scores


def _solve_path_batched(
    columns: FloatArray,
    labels: IntArray,
    positive: int,
    balanced: bool,
    folds: GroupedFolds,
    path: FloatArray,
    l1_ratio: float,
    n_slots: int,
) -> _PathSolution:
    """Solve as `_solve_path` does, but in a batch; only folds that fail are solved separately."""

    def solve_folds(selected: BoolArray, costs: FloatArray) -> _PathSolution:
        task = labels, positive, balanced, folds.select(selected)
        return _solve_path(columns, *task, costs, l1_ratio, n_slots)

    status, n_solved, coefficients, scores = solve_folds(np.zeros(len(folds.starts), bool), path)
    unpadded = np.ascontiguousarray(columns[:, : len(labels)])
    unit_costs = np.empty((len(folds.counts), len(labels)))
    for counts, row_costs in zip(folds.counts, unit_costs, strict=True):
        fill_row_costs(labels, positive, counts, balanced, 1.0, row_costs)
    solver, is_positive = BatchedFoldSolver(unpadded, folds, _FOLD_TOLERANCE), labels == positive
    priors = np.where(
        balanced, 0.5, folds.counts[:, [positive]] / folds.counts.sum(axis=1)[:, None]
    )
    # An upper bound on any fold's partial derivatives at C = 1 and w = 0.
    gradients = np.abs((unit_costs * (priors - is_positive)) @ unpadded.T).max(axis=0)
    bounds = gradients + solver.max_fold_size * unit_costs.max() * solver.column_max
    max_gradient = bounds[1:].max()
    # An empty fit is returned without its intercept, which the expansion needs.
    fits = coefficients[:n_solved].copy()
    fits[~fits.any(axis=1), 0] = logit(priors[0, 0])
    for point in np.flatnonzero(path[:n_solved] * max_gradient >= l1_ratio).tolist():
        probabilities = expit(fits[point] @ unpadded)
        loss = path[point] * unit_costs, probabilities - is_positive, probabilities
        scores[point], unsolved = solver.solve(
            Expansion(fits[point], *loss, l1_ratio, 1 - l1_ratio)
        )
        if unsolved.any():
            fold_status, _, _, fold_scores = solve_folds(unsolved, path[point : point + 1])
            if fold_status != SOLVED:
                return fold_status, point, coefficients, scores
            scores[point] += fold_scores[0]
    return status, n_solved, coefficients, scores


def _minimize_dual(
    rows: FloatArray, signs: FloatArray, costs: FloatArray, l1_ratio: float, margins: FloatArray
) -> tuple[FloatArray, float, FloatArray]:
    """Return the optimal coefficients, intercept and margins, by Newton's method on the dual.

    With α = sign · cost · expit(−margin), the optimum has w = soft(Xᵀα, l1) / l2, Σα = 0 and
    sign · margin = Xw + b. Rows of cost 0 are ignored.
    """
    is_train = costs > 0
    l2, signs, costs = 1 - l1_ratio, signs[is_train], costs[is_train]
    p_error, duals = expit(-margins[is_train]).clip(1e-200, 1 - 1e-12), np.zeros(len(rows))
    class_sums = np.array([costs[signs == sign] @ p_error[signs == sign] for sign in (-1, 1)])
    p_error *= class_sums.min() / class_sums[(signs > 0).astype(int)]

    def soft_threshold(correlations: FloatArray) -> FloatArray:
        return (correlations - correlations.clip(-l1_ratio, l1_ratio)) / l2

    def to_margins(p_error: FloatArray) -> FloatArray:
        return np.log1p(-p_error) - np.log(p_error)

    duals[is_train] = signs * costs * p_error
    correlations = duals @ rows
    for _ in range(_MAX_DUAL_STEPS):
        weights = soft_threshold(correlations)
        active = np.flatnonzero(weights)
        active_columns = rows.take(active, axis=1)
        scores = active_columns @ weights[active]
        gradient = scores[is_train] - signs * to_margins(p_error)
        curvatures = 1 / (costs * p_error * (1 - p_error))
        gram = (active_columns @ active_columns.T)[np.ix_(is_train, is_train)]
        hessian = gram / l2 + np.diag(curvatures)
        solved = np.linalg.solve(hessian, np.column_stack([gradient, np.ones(len(signs))]))
        intercept = -solved[:, 0].sum() / solved[:, 1].sum()
        duals[is_train] = step = -solved[:, 0] - intercept * solved[:, 1]
        if np.abs(gradient + intercept).max() < 1e-7:
            margins = margins.copy()
            margins[is_train] = to_margins(p_error)
            return weights, intercept if len(active) else 0.0, margins
        change, drift = step * signs / costs, duals @ rows
        to_bound = np.where(change < 0, p_error, 1 - p_error)
        max_lengths = to_bound / np.maximum(np.abs(change), 1e-300)
        length, descent = min(1.0, 0.99 * max_lengths.min()), (gradient + intercept) @ step
        for _ in range(60):
            slope = soft_threshold(correlations + length * drift) @ drift
            slope += step @ (intercept - signs * to_margins(p_error + length * change))
            if slope <= -0.1 * descent:
                break
            length *= 0.7
        p_error, correlations = p_error + length * change, correlations + length * drift
    raise ConvergenceError(
        f"The elastic net's dual solver did not converge in {_MAX_DUAL_STEPS} iterations at "
        f"l1_ratio = {l1_ratio:g}. Try a smaller C."
    )


def _solve_dual_folds(
    rows: FloatArray,
    labels: IntArray,
    positive: int,
    balanced: bool,
    folds: GroupedFolds,
    cost: float,
    l1_ratio: float,
) -> tuple[FloatArray, FloatArray]:
    """Return the full fit's coefficients, intercept first, and out-of-fold scores (n_rows,)."""
    signs = np.where(labels == positive, 1.0, -1.0)
    costs, scores = np.empty(len(rows)), np.zeros(len(rows))
    fill_row_costs(labels, positive, folds.counts[0], balanced, cost, costs)
    weights, intercept, margins = _minimize_dual(
        rows, signs, costs, l1_ratio, np.full(len(rows), 4.0)
    )
    coefficients = np.append(intercept, weights)
    for start, stop, pattern in zip(folds.starts, folds.stops, folds.patterns, strict=True):
        held_out = folds.rows[start:stop]
        fill_row_costs(labels, positive, folds.counts[pattern], balanced, cost, costs)
        costs[held_out] = 0
        weights, intercept, _ = _minimize_dual(rows, signs, costs, l1_ratio, margins)
        scores[held_out] = rows[held_out] @ weights + intercept
    return coefficients, scores


class LogisticElasticNetHyperparameters(Hyperparameters):
    C: float = Field(
        1.0,
        gt=0,
        description="The inverse of the regularisation strength. A smaller value penalises the "
        "coefficients more, and gives a simpler model.",
    )
    l1_ratio: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The L1 fraction of the penalty, which sets coefficients to zero: 0 is ridge "
        "regression, which keeps them all, and 1 is the lasso.",
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (self.C, -self.l1_ratio)


def _solve_one_vs_rest(
    rows: FloatArray,
    data: ClassificationData,
    folds: GroupedFolds,
    path: FloatArray,
    l1_ratio: float,
) -> tuple[FloatArray, FloatArray]:
    """Return weights (n_path, n_scores, n_columns) and scores (n_path, n_rows, n_scores)."""
    n_rows, n_dimensions = rows.shape
    # Padding to a multiple of the SIMD width avoids the scalar remainder of every inner loop.
    columns = np.zeros((1 + n_dimensions, -(-n_rows // 16) * 16))
    columns[0, :n_rows], columns[1:, :n_rows] = 1.0, rows.T
    n_slots = 1 + (n_dimensions if l1_ratio == 0 else min(n_dimensions, 3 * n_rows + 64))
    solve = _solve_path_batched if prefers_batched(folds, n_dimensions) else _solve_path
    positives = get_positive_classes(data.n_classes)
    coefficients = np.empty((len(path), len(positives), len(columns)))
    scores = np.empty((len(path), n_rows, len(positives)))
    for k, positive in enumerate(positives):
        task = data.labels, positive, data.balanced, folds
        status, n_solved, coefficients[:, k], scores[:, :, k] = solve(
            columns, *task, path, l1_ratio, n_slots
        )
        if not np.isfinite(coefficients[:, k]).all():
            raise ConvergenceError(
                f"The elastic net overflowed at C ≤ {path[-1]:g}. Try a smaller C."
            )
        if status != SOLVED and (status != OUT_OF_SLOTS or l1_ratio == 1):
            raise ConvergenceError(
                f"The elastic net did not converge at C = {path[n_solved]:g} and "
                f"l1_ratio = {l1_ratio:g}. Try a smaller C."
            )
        for point in range(n_solved, len(path)):
            coefficients[point, k], scores[point, :, k] = _solve_dual_folds(
                rows, *task, path[point], l1_ratio
            )
    return coefficients, scores


class LogisticElasticNet(GroupedFoldClassifier[LogisticElasticNetHyperparameters]):
    name = "elastic_net"
    title = "elastic-net logistic regression"
    hyperparameters_type = LogisticElasticNetHyperparameters
    scorer_type = LinearScorer
    costly_option = "C"
    default_grid: ClassVar[ParameterGrid] = {"C": [0.01, 0.1, 1], "l1_ratio": [0, 0.5]}

    def make_zero_scorer(self, n_dimensions: int, n_classes: int) -> LinearScorer:
        return LinearScorer.zeros(n_dimensions, n_classes)

    def solve(
        self,
        data: ClassificationData,
        folds: GroupedFolds,
        settings: Sequence[LogisticElasticNetHyperparameters],
    ) -> CrossValidationResult:
        rows, mean = center_rows(data.coordinates)
        solved: dict[tuple[float, float], tuple[LinearScorer, FloatArray]] = {}
        for l1_ratio in {float(setting.l1_ratio) for setting in settings}:
            path = sorted({setting.C for setting in settings if setting.l1_ratio == l1_ratio})
            space = RowSpace(rows) if l1_ratio == 0 else None
            coefficients, scores = _solve_one_vs_rest(
                space.coordinates if space else rows, data, folds, np.array(path, float), l1_ratio
            )
            weights = space.expand(coefficients[..., 1:]) if space else coefficients[..., 1:]
            intercepts = coefficients[..., 0] - weights @ mean
            for point, cost in enumerate(path):
                scorer = LinearScorer(weights[point].T.copy(), intercepts[point])
                solved[cost, l1_ratio] = scorer, scores[point]
        scorers, fold_scores = zip(*(solved[s.C, s.l1_ratio] for s in settings), strict=True)
        return CrossValidationResult(scorers, np.array(fold_scores))

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        size, cells = min(n_rows, n_dimensions), n_rows * n_dimensions
        full_fit = 2e-5 + 4e-9 * cells + 1.5e-10 * n_rows * size**2
        per_fold = 8e-9 * n_rows + 5e-10 * n_rows * size + 5e-10 * min(cells, 2e5 + cells / 3)
        if n_folds <= 20:
            per_fold += 3e-11 * n_rows * size**2
        elif has_many_folds(n_folds, n_dimensions):
            per_fold = 3e-9 * n_rows + 2e-10 * cells
        return len(get_positive_classes(n_classes)) * (full_fit + n_folds * per_fold)
