"""Families that keep one column for each feature: the identity, and normal scores."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy

from embeddings.compilation import compile_kernel
from trials.dataset import FloatArray, IntArray
from trials.families.base import EmbeddingData, EmbeddingFamily, EmbeddingFit
from trials.hyperparameters import Hyperparameters, ParameterGrid


@dataclass(frozen=True)
class Identity:
    def transform(self, rows: FloatArray) -> FloatArray:
        return rows


class NoEmbedding(EmbeddingFamily[Hyperparameters]):
    name = "none"
    title = "no embedding"
    hyperparameters_type = Hyperparameters
    projection_type: ClassVar[type] = Identity
    has_dimensions = False

    def get_default_grid(self, n_rows: int) -> ParameterGrid:
        return {}

    def get_max_dimensions(self, params: Hyperparameters, n_rows: int, n_features: int) -> int:
        return n_features

    def fit(self, data: EmbeddingData, params: Hyperparameters, n_dimensions: int) -> EmbeddingFit:
        return EmbeddingFit(data.rows, Identity())

    def estimate_runtime(
        self, params: Hyperparameters, n_rows: int, n_features: int, n_dimensions: int
    ) -> float:
        return 1e-6


class TreesFamily(NoEmbedding):
    name = "trees"
    title = "extra trees"
    fixed_learners: ClassVar = {"classification": "extra_trees", "regression": "extra_trees"}


MAX_QUANTILES = 500


@dataclass(frozen=True)
class NormalScores:
    """Maps each feature's training rank to a normal quantile, which removes skew and outliers."""

    quantiles: FloatArray  # (n_features, n_quantiles), ascending

    @classmethod
    def from_rows(cls, rows: FloatArray) -> NormalScores:
        indices = np.linspace(0, len(rows) - 1, min(len(rows), MAX_QUANTILES)).round().astype(int)
        return cls(np.ascontiguousarray(np.sort(rows.T, axis=1)[:, indices]))

    def transform(self, rows: FloatArray) -> FloatArray:
        n_steps = 2 * self.quantiles.shape[1] + 2
        levels = scipy.special.ndtri(np.arange(1, n_steps) / n_steps)
        return levels[_compute_doubled_ranks(self.quantiles.copy(), np.array(rows, order="C"))]


@compile_kernel()
def _compute_doubled_ranks(quantiles: FloatArray, rows: FloatArray) -> IntArray:
    """Return the number of quantiles below each value plus the number at or below it."""
    ranks, n_quantiles = np.empty(rows.shape, np.int64), quantiles.shape[1]
    for column in range(rows.shape[1]):
        ordered = quantiles[column]
        for row in range(len(rows)):
            value = rows[row, column]
            if row and value == rows[row - 1, column]:  # common in permutation importance
                ranks[row, column] = ranks[row - 1, column]
                continue
            # Rounding in the preprocessing must not decide whether two equal values tie.
            tolerance = 1e-9 * (1 + abs(value))
            n_below, span = 0, n_quantiles + 1
            while span > 1:  # branchless binary search
                n_below += (span >> 1) * (
                    ordered[np.uint64(n_below + (span >> 1) - 1)] < value - tolerance
                )
                span -= span >> 1
            n_at_most = n_below
            if n_below < n_quantiles and ordered[n_below] <= value + tolerance:
                n_at_most += 1
                if n_at_most < n_quantiles and ordered[n_at_most] <= value + tolerance:
                    n_at_most = np.searchsorted(ordered, value + tolerance)
            ranks[row, column] = n_below + n_at_most
    return ranks


class NormalScoresFamily(NoEmbedding):
    name = "normal_scores"
    title = "normal scores"
    projection_type = NormalScores
    fixed_learners: ClassVar = {"classification": "lda", "regression": "ridge"}

    def fit(self, data: EmbeddingData, params: Hyperparameters, n_dimensions: int) -> EmbeddingFit:
        projection = NormalScores.from_rows(data.rows)
        return EmbeddingFit(projection.transform(data.rows), projection)

    def estimate_runtime(
        self, params: Hyperparameters, n_rows: int, n_features: int, n_dimensions: int
    ) -> float:
        return 1e-4 + 7e-8 * n_rows * n_features


class KernelFamily(NormalScoresFamily):
    name = "kernel"
    title = "a Gaussian kernel on normal scores"
    fixed_learners: ClassVar = {"classification": "gaussian_svm", "regression": "kernel_ridge"}
