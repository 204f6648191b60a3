"""The steps that are fitted to a split's training rows before any learner."""

from dataclasses import dataclass, replace

import numpy as np

from trials.dataset import Dataset, FloatArray, IntArray
from trials.families.base import EmbeddingData, EmbeddingFit, Projection
from trials.model_selection.splits import create_rng
from trials.preprocessing import (
    CONTROL_LABEL,
    align_new_sites,
    estimate_control_means,
    fit_preprocessor,
)
from trials.problem import EmbeddingConfig
from trials.targets.base import HIDDEN_LABEL


@dataclass(frozen=True)
class ScaledEmbedding:
    """An embedding with standardised axes, so that a penalty is comparable across cohorts."""

    projection: Projection
    center: FloatArray
    std: FloatArray

    def transform(self, rows: FloatArray) -> FloatArray:
        coordinates = self.projection.transform(rows)
        # The identity projection returns rows that preprocessing has already standardised.
        return rows if coordinates is rows else self.standardise(coordinates)

    def standardise(self, coordinates: FloatArray) -> FloatArray:
        coordinates = coordinates - self.center
        coordinates /= self.std
        return coordinates


@dataclass(frozen=True)
class EmbeddedSplit:
    fit: EmbeddingFit
    embedding: ScaledEmbedding
    train: FloatArray  # (n_train, n_dimensions)
    test: FloatArray  # (n_test, n_dimensions)


class Fold:
    """The preprocessor and embeddings of one split.

    Test rows enter only through `transform`, and labels only if a family uses them. The exception
    is a held-out site that the study requests to align: see `relabel`.
    """

    def __init__(self, dataset: Dataset, train: IntArray, test: IntArray, seed: int) -> None:
        feature_data = dataset.feature_data.take(train)
        self.preprocessor = fit_preprocessor(feature_data)
        self.train_rows = self.preprocessor.transform(feature_data)
        self._held_out, self._train, self._test = dataset.take(test), train, test
        self.test_rows = self._unaligned = self.preprocessor.transform(self._held_out.feature_data)
        self.subjects = dataset.subjects[train]
        self.seed = int(create_rng(seed, self.subjects, "embedding").integers(2**31))
        hidden = np.full(len(train), HIDDEN_LABEL)
        self._unlabelled = EmbeddingData(self.train_rows, hidden, self.subjects, self.seed)
        self._labelled: dict[bytes, EmbeddingData] = {}
        self._unsupervised_splits: dict[EmbeddingConfig, EmbeddedSplit] = {}
        self.relabel(dataset.strata)

    def relabel(self, labels: IntArray) -> None:
        """Clear the label-dependent caches, and align held-out sites under the dataset's `labels`.

        The labels define the controls, so a permutation must also permute control status.
        """
        self._labelled.clear()
        feature_data, subjects = self._held_out.feature_data, self._held_out.subjects
        correction = self.preprocessor.correction
        if feature_data.sites is None or correction is None or correction.sites is None:
            return
        is_control = labels == CONTROL_LABEL
        means = estimate_control_means(self.train_rows, is_control[self._train], self.subjects)
        self.preprocessor = replace(self.preprocessor, control_means=means)
        if feature_data.new_sites == "as_is" or not len(subjects):
            return
        controls = is_control[self._test] if feature_data.new_sites == "controls" else None
        is_new = ~np.isin(feature_data.sites, correction.sites)
        self.test_rows = align_new_sites(
            self.preprocessor, self._unaligned, is_new, feature_data, subjects, controls
        )
        self._unsupervised_splits = {
            config: replace(embedded, test=embedded.embedding.transform(self.test_rows))
            for config, embedded in self._unsupervised_splits.items()
        }

    def embed(self, config: EmbeddingConfig, labels: IntArray) -> EmbeddedSplit | None:
        """Return the embedded split, or None if there are too few training rows for `config`."""
        if config.family.uses_labels:
            return self._fit_embedding(config, self.get_embedding_data(labels))
        if config not in self._unsupervised_splits:
            embedded = self._fit_embedding(config, self._unlabelled)
            if embedded is None:
                return None
            self._unsupervised_splits[config] = embedded
        return self._unsupervised_splits[config]

    def get_embedding_data(self, labels: IntArray) -> EmbeddingData:
        """Return the training rows with `labels`, including the results cached for these labels."""
        if (key := labels.tobytes()) not in self._labelled:
            self._labelled[key] = self._unlabelled.with_labels(labels)
        return self._labelled[key]

    def _fit_embedding(self, config: EmbeddingConfig, data: EmbeddingData) -> EmbeddedSplit | None:
        family = config.family
        max_dimensions = family.get_max_dimensions(config.hyperparameters, *data.rows.shape)
        if max_dimensions == 0:
            return None
        n_dimensions = (
            min(config.dimensions[-1], max_dimensions) if family.has_dimensions else max_dimensions
        )
        fit = family.fit(data, config.hyperparameters, n_dimensions)
        if fit.coordinates.shape[1] == 0:
            return None
        center, std = fit.coordinates.mean(axis=0), fit.coordinates.std(axis=0)
        embedding = ScaledEmbedding(fit.projection, center, np.where(std > 0, std, 1.0))
        train = embedding.standardise(fit.coordinates)
        test = embedding.transform(self.test_rows) if len(self.test_rows) else train[:0]
        return EmbeddedSplit(fit, embedding, train, test)


def select_dimensions(
    config: EmbeddingConfig, coordinates: FloatArray, n_dimensions: int
) -> FloatArray | None:
    """Return the columns that a candidate uses, or None if the embedding has too few."""
    if not config.family.has_dimensions:
        return np.ascontiguousarray(coordinates)
    if coordinates.shape[1] < n_dimensions:
        return None
    return np.ascontiguousarray(coordinates[:, :n_dimensions])
