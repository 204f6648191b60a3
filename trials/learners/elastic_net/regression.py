"""Elastic-net least squares, with every fold warm-started from the full fit.

The solver is coordinate descent with covariance updates (Friedman, Hastie and Tibshirani 2010).
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from embeddings.compilation import compile_kernel
from trials.dataset import FloatArray, IntArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners.base import (
    ConvergenceError,
    CrossValidationResult,
    GroupedFolds,
    Learner,
    TrainingData,
    group_folds,
)
from trials.learners.elastic_net.batched import BatchedFoldSolver, Expansion, prefers_batched
from trials.learners.scorers import LinearScorer, center_rows

_TOLERANCE, _MAX_SWEEPS = 1e-8, 25_000


class LinearElasticNetHyperparameters(Hyperparameters):
    alpha: float = Field(
        0.1,
        gt=0,
        description="The penalty, for a target in standard deviations. A larger value gives a "
        "simpler model.",
    )
    l1_ratio: float = Field(
        0.5, ge=0, le=1, description="The L1 fraction of the penalty, which zeroes coefficients."
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (-self.alpha, -self.l1_ratio)


class LinearElasticNet(Learner[LinearElasticNetHyperparameters]):
    name = "elastic_net"
    title = "elastic-net regression"
    hyperparameters_type = LinearElasticNetHyperparameters
    scorer_type = LinearScorer
    default_grid: ClassVar[ParameterGrid] = {"alpha": [0.03, 0.1, 0.3], "l1_ratio": [0.5]}

    def cross_validate(
        self,
        data: TrainingData,
        folds: IntArray,
        settings: Sequence[LinearElasticNetHyperparameters],
    ) -> CrossValidationResult:
        rows, mean = center_rows(data.coordinates)
        columns, unit = np.array(rows.T, order="C"), data.target.score_unit
        y = data.target.compute_responses()[0][:, 0] / unit
        grouped = group_folds(folds, np.zeros(len(folds), np.int64), np.array([len(folds)]))
        l1s = np.array([setting.alpha * setting.l1_ratio for setting in settings])
        l2s = np.array([setting.alpha for setting in settings]) - l1s
        solve = _solve_batched if prefers_batched(grouped, len(columns)) else _solve_sequential
        weights, scores = solve(columns, y, grouped, l1s, l2s)
        scorers = [LinearScorer(w, -mean @ w) for w in unit * weights[:, :, None]]
        return CrossValidationResult(scorers, unit * scores[:, :, None])

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        size = min(n_rows, n_dimensions)
        sweep = 2e-9 * size * (10 + n_dimensions + n_rows / max(1, n_folds))
        return 5e-5 + 2e-10 * n_rows * size * n_dimensions + (1 + n_folds) * sweep


def _solve_sequential(
    columns: FloatArray, y: FloatArray, folds: GroupedFolds, l1s: FloatArray, l2s: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return coefficients (n_settings, n_columns) and out-of-fold scores (n_settings, n_rows)."""
    # An empty fold comes first: it is the full fit.
    starts, stops = np.append(0, folds.starts), np.append(0, folds.stops)
    converged, weights, scores = _solve_folds(columns, y, folds.rows, starts, stops, l1s, l2s)
    if not converged:
        raise ConvergenceError(
            f"The elastic net did not converge in {_MAX_SWEEPS} sweeps; the smallest alpha is "
            f"{(l1s + l2s).min():g}. Try a larger alpha."
        )
    return weights, scores


def _solve_batched(
    columns: FloatArray, y: FloatArray, folds: GroupedFolds, l1s: FloatArray, l2s: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Solve as `_solve_sequential` does, but in a batch; only failed folds are solved singly."""
    n_rows, no_folds = len(y), np.zeros(len(folds.starts), bool)
    weights, scores = _solve_sequential(columns, y, folds.select(no_folds), l1s, l2s)
    solver = BatchedFoldSolver(np.vstack([np.ones(n_rows), columns]), folds, _TOLERANCE)
    costs = (1 / folds.counts).repeat(n_rows, axis=1)
    # A score is the prediction minus the training mean of its fold.
    row_folds = np.empty(n_rows, np.int64)
    row_folds[folds.rows] = folds.starts.searchsorted(np.arange(n_rows), "right")
    n_train = n_rows - np.bincount(row_folds)
    train_means = (-np.bincount(row_folds, y) / n_train)[row_folds]
    for point, w in enumerate(weights):
        loss = costs, w @ columns - y, None
        expansion = Expansion(np.append(0, w), *loss, l1s[point], l2s[point])
        scores[point], unsolved = solver.solve(expansion)
        scores[point] -= train_means * (scores[point] != 0)
        if unsolved.any():
            penalty = l1s[point : point + 1], l2s[point : point + 1]
            scores[point] += _solve_sequential(columns, y, folds.select(unsolved), *penalty)[1][0]
    return weights, scores


@compile_kernel(error_model="numpy", fastmath=True)
def _solve_folds(
    columns: FloatArray,
    y: FloatArray,
    order: IntArray,
    starts: IntArray,
    stops: IntArray,
    l1s: FloatArray,
    l2s: FloatArray,
) -> tuple[bool, FloatArray, FloatArray]:
    """Minimise ‖y − Xw − b‖² / 2n + l1 ‖w‖₁ + l2 ‖w‖² / 2 for each penalty and fold.

    Return whether all converged, the full fits' coefficients and the out-of-fold scores. Without a
    fold, the centred Gram matrix XᵀX loses V Vᵀ, where V holds the fold's rows and, last, their sum
    over √n_train. A row of XᵀX is computed when its coefficient first changes.
    """
    n_columns, n_rows = columns.shape
    products = [np.empty(0) for _ in range(n_columns)]
    moments, squares = columns @ y, (columns * columns).sum(axis=1)
    weights, full_gram_w = np.zeros((len(l1s), n_columns)), np.zeros((len(l1s), n_columns))
    scores = np.zeros((len(l1s), n_rows))
    for fold in range(len(stops)):
        held_out = order[starts[fold] : stops[fold]]
        n_train = n_rows - len(held_out)
        downdate, downdate_y = np.zeros((n_columns, len(held_out) + 1)), np.zeros(len(held_out) + 1)
        for k, row in enumerate(held_out):
            downdate_y[k] = y[row]
            downdate_y[-1] += y[row] / np.sqrt(n_train)
            for column in range(n_columns):
                downdate[column, k] = columns[column, row]
                downdate[column, -1] += columns[column, row] / np.sqrt(n_train)
        fold_moments = moments - downdate @ downdate_y
        fold_squares = squares - (downdate * downdate).sum(axis=1)
        for point in range(len(l1s)):
            w, gram_w = weights[point], full_gram_w[point]
            if fold > 0:
                w, gram_w = w.copy(), gram_w.copy()
            fitted = w @ downdate
            l1, l2 = n_train * l1s[point], n_train * l2s[point]
            if not _run_coordinate_descent(
                columns, products, downdate, fold_moments, fold_squares, l1, l2, w, gram_w, fitted
            ):
                return False, weights, scores
            if w.any():
                for k, row in enumerate(held_out):
                    scores[point, row] = fitted[k] + fitted[-1] / np.sqrt(n_train)
    return True, weights, scores


@compile_kernel(error_model="numpy", fastmath=True, inner=True)
def _run_coordinate_descent(
    columns: FloatArray,
    products: list[FloatArray],
    downdate: FloatArray,
    moments: FloatArray,
    squares: FloatArray,
    l1: float,
    l2: float,
    weights: FloatArray,
    gram_w: FloatArray,
    fitted: FloatArray,
) -> bool:
    """Minimise wᵀ(XᵀX − V Vᵀ)w / 2 − moments · w + l1 ‖w‖₁ + l2 ‖w‖² / 2, in place.

    `gram_w` is kept equal to XᵀX w, and `fitted` to Vᵀw. Return whether it converged.
    """
    is_full_sweep = True
    for _ in range(_MAX_SWEEPS):
        max_step = 0.0
        for column in range(len(weights)):
            if not is_full_sweep and weights[column] == 0:
                continue
            slope = moments[column] - gram_w[column] + squares[column] * weights[column]
            for k in range(len(fitted)):
                slope += downdate[column, k] * fitted[k]
            shrunk = np.sign(slope) * max(abs(slope) - l1, 0.0)
            step = (shrunk / (squares[column] + l2) if shrunk else 0.0) - weights[column]
            if step:
                if len(products[column]) == 0:
                    products[column] = columns @ columns[column]
                product = products[column]
                for other in range(len(gram_w)):
                    gram_w[other] += step * product[other]
                for k in range(len(fitted)):
                    fitted[k] += step * downdate[column, k]
                weights[column] += step
                max_step = max(max_step, abs(step))
        if is_full_sweep and max_step < _TOLERANCE:
            return True
        is_full_sweep = max_step < _TOLERANCE
    return False
