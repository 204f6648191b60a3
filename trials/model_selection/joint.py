"""The joint model of a combined feature set: one linear model of all its parts' columns.

A blend of the parts' scores cannot use a covariate that only adjusts another part's features.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trials.dataset import Dataset, FeatureData, IntArray
from trials.families.base import EmbeddingFit
from trials.families.featurewise import Identity
from trials.learners.scorers import LinearScorer
from trials.model_selection.fold import EmbeddedSplit, Fold, ScaledEmbedding
from trials.pipeline import Branch, Head
from trials.problem import EmbeddingConfig


@dataclass(frozen=True)
class JointDataset(Dataset):
    """The rows of a combined set. Models read `parts`, each with its own corrections."""

    parts: tuple[FeatureData, ...]

    @classmethod
    def from_parts(cls, dataset: Dataset, parts: Sequence[Dataset]) -> JointDataset:
        return cls(**vars(dataset), parts=tuple(part.feature_data for part in parts))

    def take(self, rows: IntArray) -> JointDataset:
        parts = tuple(part.take(rows) for part in self.parts)
        return JointDataset(**vars(super().take(rows)), parts=parts)


class JointFold(Fold):
    """The concatenated columns of one fold for each part. It has no preprocessor of its own.

    Each part is scaled to the same total variance, so that a penalty does not shrink one column
    away beside hundreds of others. The mean variance of a column stays 1.
    """

    def __init__(self, dataset: JointDataset, train: IntArray, test: IntArray, seed: int) -> None:
        self._folds = [
            Fold(replace(dataset, feature_data=part, parts=()), train, test, seed)
            for part in dataset.parts
        ]
        self.subjects, self.seed = self._folds[0].subjects, self._folds[0].seed
        widths = np.array([fold.train_rows.shape[1] for fold in self._folds])
        self._scales = np.repeat(np.sqrt(widths.mean() / widths), widths)
        self._boundaries = widths.cumsum()[:-1]
        self.train_rows = np.hstack([fold.train_rows for fold in self._folds]) * self._scales
        self._concatenate_test_rows()

    def relabel(self, labels: IntArray) -> None:
        for fold in self._folds:
            fold.relabel(labels)
        self._concatenate_test_rows()

    def embed(self, config: EmbeddingConfig, labels: IntArray) -> EmbeddedSplit:
        """Return the rows themselves, since standardising them would undo the scaling."""
        embedding = _build_identity_embedding(len(self._scales))
        fit = EmbeddingFit(self.train_rows, embedding.projection)
        return EmbeddedSplit(fit, embedding, self.train_rows, self.test_rows)

    def split_branch(self, branch: Branch) -> list[Branch]:
        """Return one branch for each part's own columns. Their scores sum to that of `branch`."""
        scorer = branch.linear_scorer
        assert scorer is not None, "a joint model has only linear learners"
        intercepts = scorer.intercepts / len(self._folds)
        return [
            Branch(
                _build_identity_embedding(len(slopes)),
                (Head(len(slopes), LinearScorer(slopes, intercepts), 1.0),),
            )
            for slopes in np.split(scorer.coefficients * self._scales[:, None], self._boundaries)
        ]

    def _concatenate_test_rows(self) -> None:
        self.test_rows = np.hstack([fold.test_rows for fold in self._folds]) * self._scales


def _build_identity_embedding(n_columns: int) -> ScaledEmbedding:
    return ScaledEmbedding(Identity(), np.zeros(n_columns), np.ones(n_columns))


def create_fold(dataset: Dataset, train: IntArray, test: IntArray, seed: int) -> Fold:
    """Return the fold of `dataset`, which is a `JointFold` for a combined set."""
    if isinstance(dataset, JointDataset):
        return JointFold(dataset, train, test, seed)
    return Fold(dataset, train, test, seed)
