"""Linear discriminant analysis with a shrunk covariance (Friedman 1989).

Each fold's covariance is a low-rank downdate of the scatter of all rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from trials.dataset import FloatArray, IntArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners.base import (
    ClassificationData,
    CrossValidationResult,
    GroupedFoldClassifier,
    GroupedFolds,
)
from trials.learners.linalg import allocating_entry, allocating_kernel, copy_block, dot, kernel
from trials.learners.scorers import LinearScorer, RowSpace, center_rows

# The minimum shrinkage: in any fit, and in one with too few rows for a full-rank covariance.
_MIN_SHRINKAGE = 1e-10
_MIN_SHRINKAGE_IF_WIDE = 1e-6
# An eigendecomposition costs about as much as this many Cholesky factorisations.
_FITS_PER_EIGENBASIS = 12


class _LdaProblem(NamedTuple):
    labels: IntArray
    weights: FloatArray  # (n_patterns, n_classes)
    shrinkages: FloatArray
    n_dimensions: int  # before the projection on the row space
    variance: float  # summed over columns; the scale for rounding tolerances


def _compute_scatter_weights(counts: IntArray, balanced: bool) -> FloatArray:
    """Return prior / count, shape (n_patterns, n_classes): each class scatter's weight in Σ."""
    if balanced:
        return 1 / (counts.shape[1] * counts)
    return np.ones(counts.shape) / counts.sum(axis=1, keepdims=True)


@kernel
def _hold_out_rows(
    rows: FloatArray,
    labels: IntArray,
    held_out: IntArray,
    means: FloatArray,
    class_counts: IntArray,
    counts: IntArray,
    weights: FloatArray,
    train_means: FloatArray,
    downdate: FloatArray,
) -> float:
    """Fill the class means without `held_out`, and U for the downdate UᵀU. Return tr UᵀU.

    A class of n rows that loses m, at offsets e from its mean, loses the scatter Σ e eᵀ + (Σ e)(Σ
    e)ᵀ / (n − m), which is Σ u uᵀ for u = e + γ Σ e with (1 + γm)² = n / (n − m).
    """
    size = rows.shape[1]
    copy_block(means, train_means, len(means), size)
    for row in held_out:
        label = labels[row]
        fraction = 1 / counts[label]
        for j in range(size):
            train_means[label, j] -= fraction * (rows[row, j] - means[label, j])
    trace = 0.0
    for k in range(len(held_out)):
        row, label = held_out[k], labels[held_out[k]]
        n_train, root = counts[label], np.sqrt(weights[label])
        gamma = (
            (np.sqrt(class_counts[label] / n_train) - 1) * n_train / (class_counts[label] - n_train)
        )
        for j in range(size):
            mean = means[label, j]
            downdate[k, j] = root * (rows[row, j] - mean + gamma * (mean - train_means[label, j]))
            trace += downdate[k, j] * downdate[k, j]
    return trace


@kernel
def _solve_diagonal(
    spectrum: FloatArray,
    scale: float,
    ridge: float,
    downdate: FloatArray,
    rank: int,
    means: FloatArray,
    work: FloatArray,
    out: FloatArray,
) -> None:
    """Set out = means · (scale · (diag(spectrum) − UᵀU) + ridge · I)⁻¹, by Sherman–Morrison."""
    size = len(spectrum)
    for j in range(size):
        work[rank, j] = 1 / (scale * spectrum[j] + ridge)
    for k in range(rank + len(means)):
        source, target = (downdate[k], work[k]) if k < rank else (means[k - rank], out[k - rank])
        for j in range(size):
            target[j] = source[j] * work[rank, j]
        for earlier in range(min(k, rank)):
            overlap = dot(work[earlier], source, size)
            for j in range(size):
                target[j] += overlap * work[earlier, j]
        if k < rank:
            norm = np.sqrt(scale / (1 - scale * dot(source, target, size)))
            for j in range(size):
                target[j] *= norm


@allocating_kernel
def _solve_dense(
    covariance: FloatArray,
    removed: FloatArray,
    scale: float,
    ridge: float,
    means: FloatArray,
    out: FloatArray,
) -> None:
    """Set out = means · (scale · (covariance − removed) + ridge · I)⁻¹, by Cholesky."""
    size = len(covariance)
    shrunk = np.empty((size, size))
    for i in range(size):
        for j in range(size):
            shrunk[i, j] = scale * (covariance[i, j] - removed[i, j])
        shrunk[i, i] += ridge
    upper = np.linalg.cholesky(shrunk).T
    copy_block(means, out, len(means), size)
    for solution in out:
        for i in range(size):
            solution[i] /= upper[i, i]
            for j in range(i + 1, size):
                solution[j] -= solution[i] * upper[i, j]
        for i in range(size - 1, -1, -1):
            for j in range(i + 1, size):
                solution[i] -= upper[i, j] * solution[j]
            solution[i] /= upper[i, i]


@allocating_entry
def _fill_discriminants(
    problem: _LdaProblem,
    folds: GroupedFolds,
    pattern: int,
    rows: FloatArray,
    means: FloatArray,
    covariance: FloatArray,
    is_diagonal: bool,
    values: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Set values[setting, row] = xᵀΣ⁻¹μ − μᵀΣ⁻¹μ / 2 + log prior, for the folds of `pattern`.

    `covariance` is the scatter of all rows under this pattern's class weights. Return the
    coefficients and intercepts of the last fit, which for pattern 0 is the full fit.
    """
    n_classes, size = means.shape
    class_counts, counts = folds.counts[0], folds.counts[pattern]
    weights = problem.weights[pattern]
    n_train, trace = 0, 0.0
    log_priors, spectrum = np.zeros(n_classes), np.zeros(size)
    for label in range(n_classes):
        n_train += counts[label]
        log_priors[label] = np.log(weights[label] * counts[label])
    for j in range(size):
        spectrum[j] = covariance[j, j]
        trace += spectrum[j]
    is_wide = n_train - n_classes < problem.n_dimensions
    min_shrinkage = _MIN_SHRINKAGE_IF_WIDE if is_wide else _MIN_SHRINKAGE
    rank = len(rows) - n_train
    downdate, work = np.zeros((rank, size)), np.zeros((rank + 1, size))
    train_means, removed = np.zeros((n_classes, size)), np.zeros((size, size))
    coefficients = np.zeros((len(problem.shrinkages), n_classes, size))
    intercepts = np.zeros((len(problem.shrinkages), n_classes))

    for fold in range(len(folds.starts) if pattern else 1):
        if pattern and folds.patterns[fold] != pattern:
            continue
        start = folds.starts[fold] if pattern else 0
        held_out = folds.rows[start : start + rank]
        within = trace - _hold_out_rows(
            rows,
            problem.labels,
            held_out,
            means,
            class_counts,
            counts,
            weights,
            train_means,
            downdate,
        )
        between = 0.0
        for label in range(1, n_classes):
            for j in range(size):
                between += (train_means[label, j] - train_means[0, j]) ** 2
        if between <= 1e-24 * problem.variance:
            continue
        if rank and not is_diagonal:
            removed = np.dot(downdate.T, downdate)
        for setting in range(len(problem.shrinkages)):
            shrinkage = max(problem.shrinkages[setting], min_shrinkage)
            scale, ridge = 1 - shrinkage, shrinkage * within / problem.n_dimensions
            if within <= 1e-12 * problem.variance:
                scale, ridge = 0.0, 1.0
            solved = coefficients[setting]
            if is_diagonal:
                _solve_diagonal(spectrum, scale, ridge, downdate, rank, train_means, work, solved)
            else:
                _solve_dense(covariance, removed, scale, ridge, train_means, solved)
            for label in range(n_classes):
                intercept = log_priors[label] - dot(solved[label], train_means[label], size) / 2
                intercepts[setting, label] = intercept
                for row in held_out:
                    values[setting, row, label] = dot(solved[label], rows[row], size) + intercept
    return coefficients, intercepts


class LdaHyperparameters(Hyperparameters):
    shrinkage: float = Field(
        0.5,
        ge=0,
        le=1,
        description="Shrinkage of the covariance toward a multiple of the identity: 0 uses the "
        "sample correlations, 1 ignores them. Use more when there are few subjects per dimension.",
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (-self.shrinkage,)


@dataclass(frozen=True)
class LdaScorer:
    """The one-vs-rest log-odds of each class."""

    coefficients: FloatArray  # (n_dimensions, n_classes)
    intercepts: FloatArray  # (n_classes,)

    @property
    def linear(self) -> LinearScorer | None:
        if len(self.intercepts) > 2:
            return None
        return LinearScorer(np.diff(self.coefficients), np.diff(self.intercepts))

    def score(self, coordinates: FloatArray) -> FloatArray:
        return _compute_log_odds(coordinates @ self.coefficients + self.intercepts)


def _compute_log_odds(values: FloatArray) -> FloatArray:
    """Return scores from discriminants (..., n_classes). Those of an empty fit stay 0."""
    n_classes = values.shape[-1]
    if n_classes == 2:
        return values[..., 1:] - values[..., :1]
    scores = np.empty_like(values)
    for label in range(n_classes):
        rest = np.stack([values[..., other] for other in range(n_classes) if other != label])
        largest = rest.max(axis=0)
        scores[..., label] = (
            values[..., label] - largest - np.log(np.exp(rest - largest).sum(axis=0))
        )
    return np.where(values.any(axis=-1, keepdims=True), scores, 0.0)


class Lda(GroupedFoldClassifier[LdaHyperparameters]):
    name = "lda"
    title = "linear discriminant analysis"
    hyperparameters_type = LdaHyperparameters
    scorer_type = LdaScorer
    default_grid: ClassVar[ParameterGrid] = {"shrinkage": [0.1, 0.5, 0.9]}

    def make_zero_scorer(self, n_dimensions: int, n_classes: int) -> LdaScorer:
        return LdaScorer(np.zeros((n_dimensions, n_classes)), np.zeros(n_classes))

    def solve(
        self, data: ClassificationData, folds: GroupedFolds, settings: Sequence[LdaHyperparameters]
    ) -> CrossValidationResult:
        centered, mean = center_rows(data.coordinates)
        space = RowSpace(centered)
        rows = space.coordinates
        n_rows, size = rows.shape
        means, scatters = np.empty((data.n_classes, size)), np.empty((data.n_classes, size * size))
        for label in range(data.n_classes):
            offsets, means[label] = center_rows(rows[data.labels == label])
            scatters[label] = (offsets.T @ offsets).ravel()
        shrinkages = np.array([setting.shrinkage for setting in settings], np.float64)
        variance = float(np.vdot(rows, rows)) / n_rows
        weights = _compute_scatter_weights(folds.counts, data.balanced)
        problem = _LdaProblem(data.labels, weights, shrinkages, len(mean), variance)
        values = np.zeros((len(settings), n_rows, data.n_classes))

        def solve_pattern(pattern: int) -> tuple[FloatArray, FloatArray]:
            counts = folds.counts[pattern]
            covariance = (weights[pattern] @ scatters).reshape(size, size)
            n_fits = folds.pattern_sizes[pattern] * len(settings)
            if n_fits < _FITS_PER_EIGENBASIS or n_rows - counts.sum() > max(10, size // 4):
                return _fill_discriminants(
                    problem, folds, pattern, rows, means, covariance, False, values
                )
            # The ridge depends on each fold's trace, so only an eigenbasis can be shared.
            spectrum, basis = np.linalg.eigh(covariance)
            rotated = rows @ basis, means @ basis, np.diag(spectrum)
            return _fill_discriminants(problem, folds, pattern, *rotated, True, values)

        for pattern in range(1, len(folds.counts)):
            solve_pattern(pattern)
        coefficients, intercepts = solve_pattern(0)
        coefficients = space.expand(coefficients)
        intercepts -= coefficients @ mean
        scorers = [LdaScorer(w.T.copy(), b) for w, b in zip(coefficients, intercepts, strict=True)]
        return CrossValidationResult(scorers, _compute_log_odds(values))

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        size = min(n_rows, n_dimensions)
        shared = 7e-5 + (6e-9 + 5e-11 * size) * n_rows * n_dimensions + 3e-11 * size**3
        factorisations = min(n_folds, 5 * n_classes) * (2e-6 + 5e-9 * size**2 + 2e-11 * size**3)
        return shared + factorisations + 2e-9 * n_folds * n_classes * (50 + size)
