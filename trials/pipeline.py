"""A fitted model, from raw features to scores, and the thresholds that flag novel rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embeddings.isomap import IsomapProjection
from embeddings.lle import LLEProjection
from embeddings.neighbors import Neighbors
from trials.dataset import BoolArray, FeatureData, FloatArray, IntArray
from trials.families.featurewise import Identity
from trials.families.pca import PCAProjection
from trials.learners.base import Scorer
from trials.learners.scorers import GaussianScorer, LinearScorer
from trials.model_selection.fold import ScaledEmbedding
from trials.preprocessing import Preprocessor

NOVELTY_MARGIN = 1.5
MIN_NOVELTY_Z_SCORE = 6.0
_NeighborProjection = LLEProjection | IsomapProjection


@dataclass(frozen=True)
class Head:
    """A fitted learner on the leading dimensions of an embedding, and its weight in the model."""

    n_dimensions: int
    scorer: Scorer
    weight: float


@dataclass(frozen=True)
class Branch:
    """A fitted embedding, and the heads that score its coordinates."""

    embedding: ScaledEmbedding
    heads: tuple[Head, ...]

    def score_coordinates(self, coordinates: FloatArray) -> FloatArray:
        first, *others = (
            head.scorer.score(coordinates[:, : head.n_dimensions]) * head.weight
            for head in self.heads
        )
        return sum(others, first)

    @property
    def linear_scorer(self) -> LinearScorer | None:
        """The equivalent linear map of the preprocessed rows, or None if a step is nonlinear."""
        embedding, (head, *others) = self.embedding, merge_linear_heads(self.heads)
        projection, scorer = embedding.projection, LinearScorer.from_scorer(head.scorer)
        if others or scorer is None or not isinstance(projection, Identity | PCAProjection):
            return None
        if isinstance(projection, Identity):
            return scorer
        used = slice(head.n_dimensions)
        slopes = scorer.coefficients / embedding.std[used, None]
        origin = (projection.offset + embedding.center)[used]
        return LinearScorer(projection.axes[:, used] @ slopes, scorer.intercepts - origin @ slopes)


@dataclass(frozen=True)
class Pipeline:
    """A fitted preprocessor and branches. Its score is the sum of the branches' scores."""

    preprocessor: Preprocessor
    branches: tuple[Branch, ...]
    offset: float
    calibration: float  # see `Target.fit_calibration`

    def score(self, feature_data: FeatureData) -> FloatArray:
        return self.score_preprocessed(self.preprocessor.transform(feature_data))

    def score_preprocessed(self, rows: FloatArray) -> FloatArray:
        scores, by_reference = [], defaultdict(list)
        for branch in self.branches:
            if isinstance(projection := branch.embedding.projection, _NeighborProjection):
                by_reference[id(projection.reference)].append((branch, projection))
            else:
                scores.append(branch.score_coordinates(branch.embedding.transform(rows)))
        scores += [_score_by_neighbors(rows, group) for group in by_reference.values()]
        return sum(scores[1:], scores[0])

    @property
    def linear_scorer(self) -> LinearScorer | None:
        """The equivalent linear map of the preprocessed rows, or None if a branch is nonlinear."""
        scorers = [
            scorer for branch in self.branches if (scorer := branch.linear_scorer) is not None
        ]
        if len(scorers) < len(self.branches):
            return None
        return LinearScorer(
            np.sum([scorer.coefficients for scorer in scorers], axis=0),
            np.sum([scorer.intercepts for scorer in scorers], axis=0),
        )


def _score_by_neighbors(
    rows: FloatArray, group: Sequence[tuple[Branch, _NeighborProjection]]
) -> FloatArray:
    """Return the summed scores of branches with the same reference rows, searching them once."""

    def score_neighbors(neighbors: Neighbors) -> FloatArray:
        scores = []
        for branch, projection in group:
            embedded = projection.transform_neighbors(
                neighbors.take_nearest(projection.n_neighbors)
            )
            scores.append(branch.score_coordinates(branch.embedding.standardise(embedded)))
        return sum(scores[1:], scores[0])

    max_neighbors = max(projection.n_neighbors for _, projection in group)
    return group[0][1].reference.map_neighbors(rows, max_neighbors, score_neighbors)


def merge_linear_heads(heads: Sequence[Head]) -> tuple[Head, ...]:
    """Return heads with the same summed score, in which all linear heads are merged into one."""
    scorers = [(head, LinearScorer.from_scorer(head.scorer)) for head in heads]
    linear = [(head, scorer) for head, scorer in scorers if scorer is not None]
    if not linear:
        return tuple(heads)
    n_dimensions = max(head.n_dimensions for head, _ in linear)
    intercepts = np.sum([head.weight * scorer.intercepts for head, scorer in linear], axis=0)
    coefficients = np.zeros((n_dimensions, len(intercepts)))
    for head, scorer in linear:
        coefficients[: head.n_dimensions] += head.weight * scorer.coefficients
    merged = Head(n_dimensions, LinearScorer(coefficients, intercepts), 1.0)
    return (merged, *(head for head, scorer in scorers if scorer is None))


def merge_gaussian_heads(heads: Sequence[Head]) -> tuple[Head, ...]:
    """Return heads with the same summed score, with one head for each distinct Gaussian kernel."""
    kernels: dict[tuple[int, float], list[tuple[GaussianScorer, float]]] = {}
    merged = []
    for head in heads:
        if isinstance(scorer := head.scorer, GaussianScorer):
            kernels.setdefault((head.n_dimensions, scorer.gamma), []).append((scorer, head.weight))
        else:
            merged.append(head)
    for (n_dimensions, gamma), group in kernels.items():
        rows = np.vstack([scorer.support_vectors for scorer, _ in group])
        first_indices: dict[bytes, int] = {}
        first_equal = [
            first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(rows)
        ]
        intercepts = np.sum([weight * scorer.intercepts for scorer, weight in group], axis=0)
        duals = np.zeros((len(rows), len(intercepts)))
        weighted = np.vstack([weight * scorer.dual_coefficients for scorer, weight in group])
        np.add.at(duals, first_equal, weighted)
        unique = list(first_indices.values())
        scorer = GaussianScorer(rows[unique], duals[unique], intercepts, gamma)
        merged.append(Head(n_dimensions, scorer, 1.0))
    return tuple(merged)


@dataclass(frozen=True)
class NoveltyThresholds:
    """The range of the training rows, in standard deviations of the preprocessed columns."""

    overall: float  # root mean square over the columns
    by_column: FloatArray

    @classmethod
    def from_rows(cls, rows: FloatArray) -> NoveltyThresholds:
        # Use a quantile, so that one failed training scan does not mask later ones.
        overall = NOVELTY_MARGIN * np.quantile(_compute_row_rms(rows), 0.98)
        # Round up to a power of 2, so that a shared model discloses no subject's extreme value.
        ratio = np.maximum(NOVELTY_MARGIN * np.abs(rows).max(axis=0) / MIN_NOVELTY_Z_SCORE, 1)
        return cls(float(overall), MIN_NOVELTY_Z_SCORE * 2 ** np.ceil(np.log2(ratio)))

    def flag_rows(self, rows: FloatArray) -> tuple[BoolArray, IntArray]:
        """Return whether each row exceeds a threshold, and the index of its most extreme column."""
        excess = np.abs(rows) / self.by_column
        return (_compute_row_rms(rows) > self.overall) | (excess > 1).any(axis=1), excess.argmax(1)


def _compute_row_rms(rows: FloatArray) -> FloatArray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
