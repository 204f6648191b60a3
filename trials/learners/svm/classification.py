"""Support vector classifiers with a linear or a Gaussian kernel."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from embeddings.landmarks import count_landmarks, needs_landmarks
from trials.dataset import FloatArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners.base import (
    ClassificationData,
    CrossValidationResult,
    GroupedFoldClassifier,
    GroupedFolds,
    get_positive_classes,
)
from trials.learners.scorers import (
    NYSTROEM_RANK,
    GaussianScorer,
    LinearScorer,
    center_rows,
    compute_squared_distances,
    estimate_nystroem_runtime,
    solve_nystroem,
)
from trials.learners.svm.dual import make_dense_gram, make_linear_gram
from trials.learners.svm.path import estimate_svm_runtime, is_factored, solve_one_vs_rest


class SvmHyperparameters(Hyperparameters):
    C: float = Field(
        1.0,
        gt=0,
        description="The cost of a training subject inside the margin or beyond it. A smaller "
        "value gives a wider margin and a simpler model.",
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (self.C,)


class LinearSvm(GroupedFoldClassifier[SvmHyperparameters]):
    name = "svm"
    title = "linear support vector machine"
    hyperparameters_type = SvmHyperparameters
    scorer_type = LinearScorer
    costly_option = "C"
    default_grid: ClassVar[ParameterGrid] = {"C": [0.01, 0.1, 1]}

    def make_zero_scorer(self, n_dimensions: int, n_classes: int) -> LinearScorer:
        return LinearScorer.zeros(n_dimensions, n_classes)

    def solve(
        self, data: ClassificationData, folds: GroupedFolds, settings: Sequence[SvmHyperparameters]
    ) -> CrossValidationResult:
        rows, mean = center_rows(data.coordinates)
        costs = [setting.C for setting in settings]
        gram = make_linear_gram(rows, is_factored(*rows.shape))
        duals, intercepts, scores = solve_one_vs_rest(gram, data, folds, costs)
        weights = rows.T @ duals
        scorers = [LinearScorer(w, b - mean @ w) for w, b in zip(weights, intercepts, strict=True)]
        return CrossValidationResult(scorers, scores)

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        return estimate_svm_runtime(n_rows, n_dimensions, n_dimensions, n_classes, n_folds)

    def get_max_matrix_order(self, n_rows: int, n_dimensions: int) -> int:
        return n_dimensions if is_factored(n_rows, n_dimensions) else n_rows


class GaussianSvmHyperparameters(SvmHyperparameters):
    gamma: float = Field(
        1.0,
        gt=0,
        description="The coefficient of the squared distance in the Gaussian kernel, as a multiple "
        "of one over the number of dimensions. A smaller value gives a smoother boundary.",
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (self.C, self.gamma)


class GaussianSvm(GroupedFoldClassifier[GaussianSvmHyperparameters]):
    name = "gaussian_svm"
    title = "Gaussian support vector machine"
    hyperparameters_type = GaussianSvmHyperparameters
    scorer_type = GaussianScorer
    costly_option = "C"
    default_grid: ClassVar[ParameterGrid] = {"C": [0.1, 1, 10], "gamma": [0.1, 1]}
    searched_by_default = False

    def make_zero_scorer(self, n_dimensions: int, n_classes: int) -> GaussianScorer:
        n_scores = len(get_positive_classes(n_classes))
        support, duals = np.zeros((0, n_dimensions)), np.zeros((0, n_scores))
        return GaussianScorer(support, duals, np.zeros(n_scores), 1.0)

    def solve(
        self,
        data: ClassificationData,
        folds: GroupedFolds,
        settings: Sequence[GaussianSvmHyperparameters],
    ) -> CrossValidationResult:
        rows = center_rows(data.coordinates)[0]
        if not rows.any():
            return self.make_zero_result(data, len(settings))
        if needs_landmarks(len(rows)):

            def solve_linear(features: FloatArray, same_gamma: Sequence) -> CrossValidationResult:
                return LinearSvm().solve(data._replace(coordinates=features), folds, same_gamma)

            return solve_nystroem(data.coordinates, data.seed, settings, solve_linear)
        distances = compute_squared_distances(rows, rows)
        gammas = sorted({setting.gamma for setting in settings})
        matrix = distances if len(gammas) == 1 else np.empty_like(distances)
        solved: dict[tuple[float, float], tuple[GaussianScorer, FloatArray]] = {}
        for gamma in gammas:
            scaled_gamma = gamma / rows.shape[1]
            np.exp(np.multiply(distances, -scaled_gamma, out=matrix), out=matrix)
            costs = [setting.C for setting in settings if setting.gamma == gamma]
            gram = make_dense_gram(matrix, len(rows), linear=False)
            machines = solve_one_vs_rest(gram, data, folds, costs)
            for cost, duals, intercepts, scores in zip(costs, *machines, strict=True):
                is_support = duals.any(axis=1)
                scorer = GaussianScorer(
                    data.coordinates[is_support], duals[is_support], intercepts, scaled_gamma
                )
                solved[cost, gamma] = scorer, scores
        scorers, fold_scores = zip(*(solved[s.C, s.gamma] for s in settings), strict=True)
        return CrossValidationResult(scorers, np.array(fold_scores))

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        if needs_landmarks(n_rows):
            linear = LinearSvm().estimate_runtime(n_rows, NYSTROEM_RANK, n_classes, n_folds)
            return estimate_nystroem_runtime(n_rows, n_dimensions) + linear
        similarities = 8e-9 * n_rows**2
        return similarities + estimate_svm_runtime(n_rows, n_dimensions, n_rows, n_classes, n_folds)

    def get_max_matrix_order(self, n_rows: int, n_dimensions: int) -> int:
        return count_landmarks(n_rows)
