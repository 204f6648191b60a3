"""The interface of an embedding family, and the scaling of default grids to the sample size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from trials.dataset import FloatArray, IntArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.targets import Target


class Projection(Protocol):
    """A fitted embedding: a frozen dataclass of arrays, numbers and such dataclasses."""

    def transform(self, rows: FloatArray) -> FloatArray:
        """Return the coordinates (n_rows, n_dimensions) of new rows, each mapped independently."""
        ...


@dataclass(frozen=True)
class EmbeddingFit:
    """An embedding of the training rows. Its first d columns are the embedding in d dimensions."""

    coordinates: FloatArray  # (n_rows, n_dimensions); fewer columns if fewer exist
    projection: Projection
    n_bridges: int = 0  # edges that were added to join a disconnected graph


@dataclass(frozen=True)
class EmbeddingData:
    """Preprocessed training rows, with caches for the work that several fits share."""

    rows: FloatArray  # (n_rows, n_features), standardised and complete
    labels: IntArray  # (n_rows,) from `get_supervision_labels`; hidden rows are still embedded
    subjects: IntArray  # (n_rows,)
    seed: int
    _row_cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    _label_cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def get_or_compute[T](
        self, key: Hashable, compute: Callable[[], T], *, by_labels: bool = False
    ) -> T:
        """Return `compute()`, cached by rows (and labels). `key` must determine the result."""
        cache = self._label_cache if by_labels else self._row_cache
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    def with_labels(self, labels: IntArray) -> EmbeddingData:
        return EmbeddingData(self.rows, labels, self.subjects, self.seed, self._row_cache)


class EmbeddingFamily[S: Hyperparameters](ABC):
    """Each hyperparameter set needs one decomposition, which serves all of its `dimensions`."""

    name: str  # as in the study file
    title: str  # as in a sentence of the report
    hyperparameters_type: type[S]
    projection_type: ClassVar[type]
    uses_labels: bool = False  # if so, inner scores are cross-fitted
    learns_metric: ClassVar[bool] = False  # if so, override `learn_metric` and `get_metric_key`
    has_dimensions: ClassVar[bool] = True
    has_graph: ClassVar[bool] = False  # if so, a large cohort is embedded through landmarks
    # For a family that only adds a model to the ensemble: its one learner, by target type.
    fixed_learners: ClassVar[Mapping[str, str]] = {}

    @property
    def key(self) -> str:
        """The name that identifies this family's stored results."""
        return self.name

    def get_supervision_labels(
        self, target: Target, hidden: np.ndarray | bool = False
    ) -> np.ndarray:
        """Return supervision labels for `target`, masking the `hidden` rows."""
        return target.get_pair_labels(hidden)

    def learn_metric(self, data: EmbeddingData, params: S) -> FloatArray:
        """Return each feature's weight in the squared distances, shape (n_features,)."""
        return np.ones(data.rows.shape[1])

    def get_metric_key(self, params: S) -> Hashable:
        """Return a key that is equal for hyperparameter sets with the same distance metric."""
        return None

    @abstractmethod
    def get_default_grid(self, n_rows: int) -> ParameterGrid:
        """Return the default options, including `dimensions`, for `n_rows` training rows."""

    @abstractmethod
    def get_max_dimensions(self, params: S, n_rows: int, n_features: int) -> int:
        """Return the maximum number of dimensions, or 0 if `params` needs more than `n_rows`."""

    @abstractmethod
    def fit(self, data: EmbeddingData, params: S, n_dimensions: int) -> EmbeddingFit:
        """Embed the training rows."""

    @abstractmethod
    def estimate_runtime(self, params: S, n_rows: int, n_features: int, n_dimensions: int) -> float:
        """Return the approximate single-core seconds of `fit`, excluding metric learning."""

    def estimate_metric_runtime(self, params: S, n_rows: int, n_features: int) -> float:
        """Return the approximate seconds of `learn_metric`, amortised over the sets sharing it."""
        return 0.0


def scale_neighbor_counts(counts: list[int], n_rows: int) -> list[int]:
    """Return `counts`, scaled so that the largest neighbourhood holds at most half of the rows."""
    factor = min(1.0, n_rows / 2 / max(counts))
    return sorted({max(2, int(count * factor)) for count in counts})


def cap_dimension_counts(counts: list[int], n_rows: int) -> list[int]:
    """Return `counts`, capped at one dimension for every three rows."""
    return sorted({min(count, max(1, n_rows // 3)) for count in counts})
