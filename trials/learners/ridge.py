"""Ridge regression (Hoerl and Kennard 1970), linear or with a Gaussian kernel.

One eigendecomposition gives the exact out-of-fold residuals (Allen 1974) at every penalty.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from embeddings.landmarks import count_landmarks, needs_landmarks
from trials.dataset import FloatArray, IntArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners.base import CrossValidationResult, Learner, TrainingData
from trials.learners.scorers import (
    NYSTROEM_RANK,
    GaussianScorer,
    LinearScorer,
    center_rows,
    compute_squared_distances,
    estimate_nystroem_runtime,
    solve_nystroem,
)
from trials.learners.svm.classification import GaussianSvmHyperparameters


class RidgeHyperparameters(Hyperparameters):
    alpha: float = Field(
        1.0, ge=1e-8, description="The penalty. A larger value gives a simpler, flatter model."
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (-self.alpha,)


class KernelRidgeHyperparameters(RidgeHyperparameters):
    gamma: float = GaussianSvmHyperparameters.model_fields["gamma"]  # type: ignore[assignment]

    def get_complexity(self) -> tuple[float, ...]:
        return (-self.alpha, self.gamma)


class Ridge(Learner[RidgeHyperparameters]):
    name = "ridge"
    title = "ridge regression"
    hyperparameters_type = RidgeHyperparameters
    scorer_type = LinearScorer
    default_grid: ClassVar[ParameterGrid] = {"alpha": [1, 10, 30, 100, 300, 1000, 10_000]}

    def cross_validate(
        self, data: TrainingData, folds: IntArray, settings: Sequence[RidgeHyperparameters]
    ) -> CrossValidationResult:
        rows, mean = center_rows(data.coordinates)
        if rows.shape[1] > len(rows):
            spectrum, basis = _compute_positive_eigenpairs(rows @ rows.T)
        else:
            spectrum, axes = _compute_positive_eigenpairs(rows.T @ rows)
            basis = rows @ (axes / np.sqrt(spectrum))
        alphas = np.array([setting.alpha for setting in settings])
        duals, scores = _solve_folds(basis, spectrum, data, folds, alphas)
        scorers = [LinearScorer(w[:, None], -mean @ w[:, None]) for w in duals @ rows]
        return CrossValidationResult(scorers, scores)

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        size = min(n_rows, n_dimensions)
        return 3e-5 + 3e-11 * size**3 + n_rows * size * (2e-9 + 5e-11 * size)


class KernelRidge(Learner[KernelRidgeHyperparameters]):
    name = "kernel_ridge"
    title = "ridge regression with a Gaussian kernel"
    hyperparameters_type = KernelRidgeHyperparameters
    scorer_type = GaussianScorer
    default_grid: ClassVar[ParameterGrid] = {"alpha": [0.03, 0.1, 0.3, 1, 3], "gamma": [0.1, 0.5]}
    searched_by_default = False

    def cross_validate(
        self, data: TrainingData, folds: IntArray, settings: Sequence[KernelRidgeHyperparameters]
    ) -> CrossValidationResult:
        rows = data.coordinates
        if needs_landmarks(len(rows)):

            def solve_linear(features: FloatArray, same_gamma: Sequence) -> CrossValidationResult:
                return Ridge().cross_validate(
                    replace(data, coordinates=features), folds, same_gamma
                )

            return solve_nystroem(rows, data.seed, settings, solve_linear)
        distances = compute_squared_distances(rows, rows)
        solved = {}
        for gamma in {setting.gamma for setting in settings}:
            scaled_gamma = gamma / rows.shape[1]
            kernel = np.exp(-scaled_gamma * distances)
            means = kernel.mean(axis=0)
            spectrum, basis = _compute_positive_eigenpairs(
                kernel - means - means[:, None] + means.mean()
            )
            same_gamma = [setting for setting in settings if setting.gamma == gamma]
            alphas = np.array([setting.alpha for setting in same_gamma])
            for setting, dual, scores in zip(
                same_gamma, *_solve_folds(basis, spectrum, data, folds, alphas), strict=True
            ):
                scorer = GaussianScorer(rows, dual[:, None], -means @ dual[:, None], scaled_gamma)
                solved[setting] = scorer, scores
        scorers, fold_scores = zip(*(solved[setting] for setting in settings), strict=True)
        return CrossValidationResult(scorers, np.array(fold_scores))

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        if needs_landmarks(n_rows):
            linear = Ridge().estimate_runtime(n_rows, NYSTROEM_RANK, n_classes, n_folds)
            return estimate_nystroem_runtime(n_rows, n_dimensions) + linear
        return 1e-4 + n_rows**2 * (2e-8 + 4e-11 * n_rows)

    def get_max_matrix_order(self, n_rows: int, n_dimensions: int) -> int:
        return count_landmarks(n_rows)


def _compute_positive_eigenpairs(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    spectrum, vectors = np.linalg.eigh(matrix)
    kept = spectrum > 1e-13 * len(matrix) * max(spectrum[-1], 0)
    return spectrum[kept], vectors[:, kept]


def _solve_folds(
    basis: FloatArray, spectrum: FloatArray, data: TrainingData, folds: IntArray, alphas: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return dual coefficients (n_alphas, n_rows) and out-of-fold scores (n_alphas, n_rows, 1).

    `basis` and `spectrum` are the eigenpairs of the centred kernel. With the hat matrix H = B Bᵀ,
    the out-of-fold residuals of fold f are (I − H_ff)⁻¹ times its residuals in the full fit.
    """
    y = data.target.compute_responses()[0][:, 0]
    n_rows, projections = len(y), y @ basis
    duals = (projections / (spectrum + alphas[:, None])) @ basis.T
    filter_factors = spectrum / (spectrum + alphas[:, None])
    residuals = y - (projections * filter_factors) @ basis.T
    scores = np.zeros((len(alphas), n_rows))
    for held_out in _group_folds_by_size(folds):
        if held_out.shape[1] == 1:
            leverage = 1 / n_rows + filter_factors @ (basis[held_out[:, 0]] ** 2).T
            fold_residuals = residuals[:, held_out] / (1 - leverage[:, :, None])
        else:
            design = np.dstack([np.full(held_out.shape, n_rows**-0.5), basis[held_out]])
            fold_residuals = np.array(
                [
                    _solve_fold_residuals(
                        design * np.sqrt(np.append(1, factors)), full_residuals[held_out]
                    )
                    for factors, full_residuals in zip(filter_factors, residuals, strict=True)
                ]
            )
        train_means = -y[held_out].sum(axis=1, keepdims=True) / (n_rows - held_out.shape[1])
        scores[:, held_out] = y[held_out] - fold_residuals - train_means
    return duals, scores[:, :, None] * bool(len(spectrum))


def _solve_fold_residuals(roots: FloatArray, residuals: FloatArray) -> np.ndarray:
    """Return (I − B Bᵀ)⁻¹ r for a stack of folds; by the Woodbury identity if B is tall."""
    (size, rank), residuals = roots.shape[1:], residuals[:, :, None]
    if size <= rank:
        return np.linalg.solve(np.eye(size) - roots @ roots.mT, residuals)[:, :, 0]
    inner = np.linalg.solve(np.eye(rank) - roots.mT @ roots, roots.mT @ residuals)
    return (residuals + roots @ inner)[:, :, 0]


def _group_folds_by_size(folds: IntArray) -> Iterator[IntArray]:
    """Yield the row indices (n_folds, size) of the folds of each size."""
    order = np.argsort(folds, kind="stable")[np.count_nonzero(folds < 0) :]
    counts = np.unique(folds[order], return_counts=True)[1]
    for size in np.unique(counts[counts < len(folds)]):
        yield order[counts.repeat(counts) == size].reshape(-1, size)
