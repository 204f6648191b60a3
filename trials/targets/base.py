"""The interface through which shared code uses a prediction target of any type."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from trials.dataset import FloatArray, IntArray

HIDDEN_LABEL = -1
# Maps a metric's value and the (-half_width, half_width) of a symmetric interval to bounds on a
# scale on which the metric's variance does not depend on its value.
type IntervalTransform = Callable[[float, FloatArray], FloatArray]


class LinearisedMetric(NamedTuple):
    """The value of a metric and its influence function.

    `influence` maps scores (..., n_rows, n_scores) and offsets (..., n_rows) to each row's
    contribution to the metric. At the scores that gave `value`, the contributions sum to 0.
    """

    value: float
    influence: Callable[[FloatArray, FloatArray], FloatArray]
    transform_interval: IntervalTransform
    by_class: tuple[LinearisedMetric, ...] = ()  # the one-vs-rest terms of a macro average


@dataclass(frozen=True)
class Target(ABC):
    """The ground truth of some rows, with the metric and loss that evaluate scores against it.

    Scores have shape (n_rows, n_scores), and 0 is uninformative. A margin is a score plus its
    offset. Shared code only indexes and compares `values`, so their dtype may be structured.
    """

    values: np.ndarray  # (n_rows,)

    target_type: ClassVar[str]  # the key of every layer's registry, stored with results
    metric: ClassVar[str]  # the column name of the metric that selects and weights candidates
    metric_title: ClassVar[str]
    chance: ClassVar[float]  # the metric of an uninformative model
    # A candidate whose metric is lower by temperature / √n_subjects gets 1 / e of the weight.
    temperature: ClassVar[float]
    # The total weight of an ensemble whose stacking weights are all 0.
    weight_without_evidence: ClassVar[float]
    # Whether scores are in the target's units, so that neither scaling nor a shift is arbitrary.
    scores_have_units: ClassVar[bool] = False

    def estimate_tail_weight(
        self, scores: FloatArray, offsets: FloatArray, n_subjects: int
    ) -> float:
        """Return how much heavy tails widen the intervals; 0 for a metric with bounded terms."""
        return 0.0

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(self, values=self.values[rows])

    @property
    @abstractmethod
    def n_scores(self) -> int: ...

    @property
    @abstractmethod
    def strata(self) -> IntArray:
        """Each row's stratum for stratified splits, shape (n_rows,)."""

    @property
    def class_indices(self) -> IntArray:
        """Each row's class. A target without classes has all rows in class 0."""
        return np.zeros(len(self.values), np.int64)

    @property
    def is_learnable(self) -> bool:
        """Whether a model can be fitted to these rows."""
        return True

    @property
    def score_unit(self) -> float:
        """The typical magnitude of an informative score."""
        return 1.0

    @property
    def score_baseline(self) -> float:
        """The prediction for which a model that is fitted to these rows has a score of 0."""
        return 0.0

    def list_untested_classes(self, test: np.ndarray) -> tuple[int, ...]:
        """Return the classes that the rows `test` lack; none if `test` is empty."""
        tested = self.class_indices[test]
        return tuple(np.setdiff1d(self.class_indices, tested).tolist()) if len(tested) else ()

    @abstractmethod
    def get_pair_labels(self, hidden: np.ndarray | bool = False) -> IntArray:
        """Return labels for metric learning: equal for similar rows, -1 for `hidden` rows."""

    @abstractmethod
    def compute_responses(self) -> tuple[FloatArray, FloatArray]:
        """Return centred least-squares responses (n_rows, n_scores) and weights that sum to 1."""

    @abstractmethod
    def score_candidates(self, scores: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the metrics (n_candidates,) and the rows' influence (n_candidates, n_rows)."""

    @abstractmethod
    def compute_scale(self, std: FloatArray) -> FloatArray:
        """Return the factors that make scores comparable, given the inner scores' `std`."""

    @abstractmethod
    def compute_offsets(self, scores: FloatArray, otsu: bool) -> FloatArray:
        """Return each candidate's offset from inner `scores` (n_candidates, n_rows, n_scores)."""

    @abstractmethod
    def predict(self, scores: FloatArray, offsets: FloatArray | float) -> np.ndarray: ...

    @abstractmethod
    def compute_metrics(self, scores: FloatArray, offsets: FloatArray | float) -> dict[str, float]:
        """Return every reported metric, by column name."""

    @abstractmethod
    def linearise_metrics(
        self, scores: FloatArray, offsets: FloatArray, within: IntArray | None = None
    ) -> dict[str, LinearisedMetric]:
        """Return the metrics that get an interval, comparing rows only `within` strata if given."""

    @abstractmethod
    def validate_predictions(
        self, subjects: IntArray, predicted: np.ndarray, outputs: FloatArray
    ) -> dict[str, float]:
        """Return a fixed model's metrics on new subjects, with 95% bounds as `<metric>_low/_high`.

        `outputs` (n_rows, n_outputs) are the columns that the model reports beside `predicted`.
        """

    @abstractmethod
    def fit_calibration(self, margins: FloatArray) -> float:
        """Return the parameter that turns margins into uncertainty, from held-out `margins`."""

    @abstractmethod
    def fit_null_calibration(self) -> float:
        """Return the calibration parameter of a model whose scores are constant."""

    @abstractmethod
    def compute_loss(self, margins: FloatArray, calibration: float) -> FloatArray:
        """Return the per-row loss, shape (n_rows,), for permutation importance."""
