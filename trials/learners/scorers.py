"""Linear and Gaussian-kernel scorers, and the changes of basis that their solvers share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import scipy
from scipy.linalg import lapack, solve_triangular

from embeddings.eigensolvers import ZERO_EIGENVALUE
from embeddings.landmarks import draw_landmarks
from trials.dataset import FloatArray
from trials.learners.base import CrossValidationResult, Scorer, get_positive_classes

NYSTROEM_RANK = 400
_CHUNK_CELLS = 2**22


@dataclass(frozen=True)
class LinearScorer:
    """The score `coordinates @ coefficients + intercepts`."""

    coefficients: FloatArray  # (n_dimensions, n_scores)
    intercepts: FloatArray  # (n_scores,)

    @classmethod
    def zeros(cls, n_dimensions: int, n_classes: int) -> LinearScorer:
        n_scores = len(get_positive_classes(n_classes))
        return cls(np.zeros((n_dimensions, n_scores)), np.zeros(n_scores))

    @classmethod
    def from_scorer(cls, scorer: Scorer) -> LinearScorer | None:
        """Return the linear form of `scorer`, or None if it has none."""
        return getattr(scorer, "linear", None)

    @property
    def linear(self) -> LinearScorer:
        return self

    def score(self, coordinates: FloatArray) -> FloatArray:
        return coordinates @ self.coefficients + self.intercepts


def center_rows(rows: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `rows` minus their mean, and the mean. A constant column becomes exactly 0."""
    centered = rows - rows[0]
    shift = np.full(len(rows), 1 / len(rows)) @ centered
    centered -= shift
    return centered, rows[0] + shift


class RowSpace:
    """The rows in an orthonormal basis of their span, if they have more columns than rows.

    A rotation-invariant fit gives the same scores in this basis, with fewer dimensions.
    """

    def __init__(self, rows: FloatArray) -> None:
        self.coordinates = self._rows = rows
        if rows.shape[1] > len(rows) and rows.any():
            factor, pivots, rank, _ = lapack.dpstrf(rows @ rows.T, lower=True)
            factor = np.tril(factor[:, :rank])
            self._triangle, self._spanning = factor[:rank], pivots[:rank] - 1
            self.coordinates = np.empty(factor.shape)
            self.coordinates[pivots - 1] = factor

    def expand(self, coefficients: FloatArray) -> FloatArray:
        """Return `coefficients` (..., n_basis) in the original basis, (..., n_dimensions)."""
        if self.coordinates is self._rows:
            return coefficients
        flat = coefficients.reshape(-1, coefficients.shape[-1])
        row_weights = np.zeros((len(flat), len(self._rows)))
        row_weights[:, self._spanning] = solve_triangular(self._triangle, flat.T, "T", lower=True).T
        return (row_weights @ self._rows).reshape(*coefficients.shape[:-1], -1)


@dataclass(frozen=True)
class GaussianScorer:
    """The score Σ dual_coefficient · exp(−gamma · ‖x − support_vector‖²) + intercept."""

    support_vectors: FloatArray  # (n_support, n_dimensions) copies of training rows
    dual_coefficients: FloatArray  # (n_support, n_scores)
    intercepts: FloatArray  # (n_scores,)
    gamma: float

    def score(self, coordinates: FloatArray) -> FloatArray:
        scores = np.empty((len(coordinates), len(self.intercepts)))
        step = _CHUNK_CELLS // max(len(self.support_vectors), 1)
        for start in range(0, len(coordinates), step):
            distances = compute_squared_distances(
                coordinates[start : start + step], self.support_vectors
            )
            scores[start : start + step] = np.exp(-self.gamma * distances) @ self.dual_coefficients
        return scores + self.intercepts


def compute_squared_distances(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return |x|² + |y|² − 2x·y as one product; each extra pass would cost as much again."""
    left_norms, right_norms = np.einsum("ij,ij->i", left, left), np.einsum("ij,ij->i", right, right)
    augmented = np.column_stack([-2 * left, left_norms, np.ones(len(left))])
    return augmented @ np.column_stack([right, np.ones(len(right)), right_norms]).T


def solve_nystroem(
    rows: FloatArray,
    seed: int,
    settings: Sequence[Any],
    solve_linear: Callable[[FloatArray, Sequence[Any]], CrossValidationResult],
) -> CrossValidationResult:
    """Cross-validate a kernel learner by the Nyström method (Williams and Seeger 2001).

    With the leading eigenpairs V Λ Vᵀ of the landmarks' kernel, a row's features are its kernel
    values with the landmarks, times V Λ^(−1/2). `solve_linear` cross-validates a linear learner on
    those features. Each setting must have a `gamma`.
    """
    landmarks = rows[draw_landmarks(len(rows), seed)[::2]]  # more did not improve scores
    distances = compute_squared_distances(landmarks, landmarks)
    leading = (max(len(landmarks) - NYSTROEM_RANK, 0), len(landmarks) - 1)
    solved = {}
    for gamma in {setting.gamma for setting in settings}:
        scaled_gamma = gamma / rows.shape[1]
        values, vectors = scipy.linalg.eigh(
            np.exp(-scaled_gamma * distances), subset_by_index=leading
        )
        kept = values > ZERO_EIGENVALUE * values[-1]
        axes = vectors[:, kept] / np.sqrt(values[kept])
        features = GaussianScorer(landmarks, axes, np.zeros(kept.sum()), scaled_gamma).score(rows)
        same_gamma = [setting for setting in settings if setting.gamma == gamma]
        linear = solve_linear(features, same_gamma)
        fits = cast(Sequence[LinearScorer], linear.scorers)
        for setting, fit, scores in zip(same_gamma, fits, linear.scores, strict=True):
            scorer = GaussianScorer(
                landmarks, axes @ fit.coefficients, fit.intercepts, scaled_gamma
            )
            solved[setting] = scorer, scores
    scorers, fold_scores = zip(*(solved[setting] for setting in settings), strict=True)
    return CrossValidationResult(scorers, np.array(fold_scores))


def estimate_nystroem_runtime(n_rows: int, n_dimensions: int) -> float:
    """Return the approximate core-seconds per setting to compute the Nyström features."""
    return 0.05 + n_rows * (1e-5 + 1.5e-8 * n_dimensions)
