"""The learner interface, and the fold grouping and validation that the solvers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, cast

import numpy as np

from trials.dataset import BoolArray, FloatArray, IntArray
from trials.hyperparameters import Hyperparameters, ParameterGrid
from trials.learners.linalg import entry
from trials.model_selection.splits import SubjectIndex
from trials.targets import ClassificationTarget, Target


class Scorer(Protocol):
    """A fitted learner: a frozen dataclass of arrays and numbers, stored field by field."""

    def score(self, coordinates: FloatArray) -> FloatArray:
        """Return scores of shape (n_rows, n_scores).

        Two classes have one score, positive for class 1. More classes have one each, and the
        largest is the prediction. A regression score is the prediction minus the training mean.
        """
        ...


class _Fold(Protocol):
    """The attributes of an outer fold that a learner needs."""

    subjects: IntArray
    seed: int


@dataclass(frozen=True)
class TrainingData:
    """The inputs of a learner's fit."""

    coordinates: FloatArray  # (n_rows, n_dimensions), C-contiguous
    target: Target
    balanced: bool = True  # weight the classes equally in each fit, from that fit's own rows
    subjects: IntArray | None = None  # (n_rows,) for a learner that makes its own folds
    seed: int = 0
    untested_classes: tuple[int, ...] = ()  # the classes that the split's test rows lack

    @classmethod
    def from_fold(
        cls, coordinates: FloatArray, target: Target, balanced: bool, fold: _Fold
    ) -> TrainingData:
        return cls(coordinates, target, balanced, fold.subjects, fold.seed)

    @property
    def row_subjects(self) -> IntArray:
        return np.arange(len(self.coordinates)) if self.subjects is None else self.subjects

    def assign_folds(self, n_folds: int, n_repeats: int = 1) -> IntArray:
        """Return each row's fold, shape (n_repeats, n_rows), stratified and grouped by subject."""
        index = SubjectIndex.from_rows(self.row_subjects, self.target.strata)
        jitter = np.random.default_rng(self.seed).random((n_repeats, len(index.strata)))
        return np.argsort(index.strata + jitter).argsort()[:, index.row_subjects] % n_folds


@dataclass(frozen=True)
class CrossValidationResult:
    """For each hyperparameter setting, the full fit and the out-of-fold scores."""

    scorers: Sequence[Scorer]
    scores: FloatArray  # (n_settings, n_rows, n_scores); 0 in rows that were never held out


class Learner[S: Hyperparameters](ABC):
    """A model type. A fit that lacks a class, or has no nonzero coefficient, scores exactly 0."""

    name: str  # as in the study file
    title: str  # as in a sentence of the report
    hyperparameters_type: type[S]
    scorer_type: ClassVar[type]
    default_grid: ClassVar[ParameterGrid]
    searched_by_default: ClassVar[bool] = True
    costly_option: ClassVar[str | None] = None  # the option whose larger values slow the fit
    is_custom: ClassVar[bool] = False  # wraps a custom estimator

    @property
    def gives_probabilities(self) -> bool:
        """Whether a score is a class's probability or, with two classes, their difference."""
        return False

    @property
    def key(self) -> str:
        """The identifier of this learner in the digests of stored results."""
        return self.name

    def fit(self, data: TrainingData, settings: Sequence[S]) -> Sequence[Scorer]:
        """Return one scorer per setting, fitted to all rows."""
        return self.cross_validate(data, np.full(len(data.coordinates), -1), settings).scorers

    @abstractmethod
    def cross_validate(
        self, data: TrainingData, folds: IntArray, settings: Sequence[S]
    ) -> CrossValidationResult:
        """Return the full fits, and each fold's scores under a refit without that fold.

        `folds` (n_rows,) holds fold ids, which need not be consecutive. A fold may be one row, one
        subject or a tenth of all rows. Rows of fold -1 are in every fit and are not scored.
        """

    @abstractmethod
    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        """Return the approximate core-seconds per setting; of `fit` if `n_folds` is 0."""

    def get_max_matrix_order(self, n_rows: int, n_dimensions: int) -> int:
        """Return the order of the largest square matrix that a fit allocates."""
        return min(n_rows, n_dimensions)


class ConvergenceError(ArithmeticError):
    """A solver did not reach the optimum, so it returns no scores."""


class GroupedFolds(NamedTuple):
    """Folds grouped by pattern: the class counts that remain when a fold is held out.

    Fold f is `rows[starts[f] : stops[f]]`. Folds that contain a whole class are omitted.
    """

    rows: IntArray
    starts: IntArray  # (n_folds,)
    stops: IntArray  # (n_folds,)
    patterns: IntArray  # (n_folds,) each fold's row of `counts`
    counts: IntArray  # (n_patterns, n_classes) training rows per class; pattern 0 is the full fit
    pattern_sizes: IntArray  # (n_patterns,) number of folds with each pattern

    def select(self, selected: BoolArray) -> GroupedFolds:
        patterns = self.patterns[selected]
        pattern_sizes = np.bincount(patterns, minlength=len(self.counts))
        return GroupedFolds(
            self.rows,
            self.starts[selected],
            self.stops[selected],
            patterns,
            self.counts,
            pattern_sizes,
        )


def group_folds(folds: IntArray, labels: IntArray, class_counts: IntArray) -> GroupedFolds:
    """Group the fold ids `folds` (n_rows,) by pattern. `class_counts` is the count of `labels`."""
    order, size = folds.argsort(kind="stable"), len(folds) + 2
    starts, stops, patterns, pattern_sizes = np.zeros((4, size), np.int64)
    counts = np.full((size, len(class_counts)), class_counts)
    n_folds, n_patterns = _fill_groups(
        GroupedFolds(order, starts, stops, patterns, counts, pattern_sizes), folds, labels
    )
    return GroupedFolds(
        order,
        starts[:n_folds],
        stops[:n_folds],
        patterns[:n_folds],
        counts[:n_patterns],
        pattern_sizes[:n_patterns],
    )


@entry
def _fill_groups(grouped: GroupedFolds, folds: IntArray, labels: IntArray) -> tuple[int, int]:
    """Set counts[patterns[f]] = counts[0] − bincount(labels in f). Return n_folds, n_patterns."""
    order, starts, stops, patterns, counts, pattern_sizes = grouped
    n_rows, n_classes = len(order), counts.shape[1]
    n_folds, n_patterns, stop = 0, 1, 0
    while stop < n_rows:
        start, fold = stop, folds[order[stop]]
        for label in range(n_classes):
            counts[n_patterns, label] = counts[0, label]
        has_all_classes = True
        while stop < n_rows and folds[order[stop]] == fold:
            counts[n_patterns, labels[order[stop]]] -= 1
            has_all_classes &= counts[n_patterns, labels[order[stop]]] > 0
            stop += 1
        if fold < 0 or not has_all_classes:
            continue
        pattern, label = 1, 0
        while label < n_classes:
            if counts[pattern, label] == counts[n_patterns, label]:
                label += 1
            else:
                pattern, label = pattern + 1, 0
        n_patterns += pattern == n_patterns
        starts[n_folds], stops[n_folds], patterns[n_folds] = start, stop, pattern
        pattern_sizes[pattern] += 1
        n_folds += 1
    return n_folds, n_patterns


@entry
def fill_row_costs(
    labels: IntArray, positive: int, counts: IntArray, balanced: bool, cost: float, out: FloatArray
) -> None:
    """Set out[i] = cost · n / 2m if `balanced`, else cost; m counts row i's one-vs-rest side."""
    n_rows = 0
    for count in counts:
        n_rows += count
    positive_cost = cost * n_rows / (2 * counts[positive]) if balanced else cost
    negative_cost = cost * n_rows / (2 * (n_rows - counts[positive])) if balanced else cost
    for i in range(len(labels)):
        out[i] = positive_cost if labels[i] == positive else negative_cost


def get_positive_classes(n_classes: int) -> range:
    """Return the positive class of each score column."""
    return range(1, 2) if n_classes == 2 else range(n_classes)


class ClassificationData(NamedTuple):
    """Training data in one dtype and memory layout, so that each kernel is compiled once."""

    coordinates: FloatArray  # (n_rows, n_dimensions), C-contiguous and finite
    labels: IntArray  # (n_rows,) in range(n_classes); a copy, since arrays from Ray are read-only
    n_classes: int
    balanced: bool
    seed: int


class GroupedFoldClassifier[S: Hyperparameters](Learner[S]):
    """A classifier that validates its input and groups the folds before it calls `solve`."""

    @abstractmethod
    def solve(
        self, data: ClassificationData, folds: GroupedFolds, settings: Sequence[S]
    ) -> CrossValidationResult:
        """Cross-validate on validated data, in which every class occurs."""

    @abstractmethod
    def make_zero_scorer(self, n_dimensions: int, n_classes: int) -> Scorer:
        """Return the scorer that gives 0 to every row."""

    def make_zero_result(self, data: ClassificationData, n_settings: int) -> CrossValidationResult:
        n_rows, n_dimensions = data.coordinates.shape
        scores = np.zeros((n_settings, n_rows, len(get_positive_classes(data.n_classes))))
        scorer = self.make_zero_scorer(n_dimensions, data.n_classes)
        return CrossValidationResult([scorer] * n_settings, scores)

    def cross_validate(
        self, data: TrainingData, folds: IntArray, settings: Sequence[S]
    ) -> CrossValidationResult:
        target = cast(ClassificationTarget, data.target)
        rows, n_classes = np.ascontiguousarray(data.coordinates, np.float64), int(target.n_classes)
        labels, folds = np.array(target.values, np.int64), np.array(folds, np.int64)
        class_counts = np.bincount(labels, minlength=n_classes)
        if not len(rows) == len(labels) == len(folds):
            raise ValueError(
                f"Expected one fold and one label per row, got {len(rows)} rows, "
                f"{len(folds)} fold ids and {len(labels)} labels."
            )
        if len(class_counts) > n_classes:
            raise ValueError(f"Expected each label below {n_classes}, got {labels.max()}.")
        if not (is_finite := np.isfinite(rows)).all():
            raise ValueError(f"coordinates must be finite, got {rows[~is_finite][0]}.")
        validated = ClassificationData(rows, labels, n_classes, bool(data.balanced), data.seed)
        if not (class_counts.all() and rows.size and settings):
            return self.make_zero_result(validated, len(settings))
        result = self.solve(validated, group_folds(folds, labels, class_counts), settings)
        if not np.isfinite(result.scores).all():
            raise ConvergenceError(f"The scores of {self.title} overflowed.")
        return result
