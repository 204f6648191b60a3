"""A custom scikit-learn classifier or regressor as a learner.

A model's output follows its training class frequencies, and so reveals which class was held out.
Its outputs are never altered to hide that. Instead, a few more subjects are omitted, so that all
fits whose scores are pooled have equal class counts (Austin, Pe'er and Korem 2025).
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trials.custom import (
    CLASSIFIER_METHODS,
    PREDICT,
    PREDICT_PROBA,
    CustomHyperparameters,
    CustomStep,
    FittedEstimator,
    preserve_random_states,
    skip_validation,
    wrap_estimator_errors,
)
from trials.dataset import BoolArray, FloatArray, IntArray
from trials.hyperparameters import ParameterGrid
from trials.learners.base import CrossValidationResult, Learner, Scorer, TrainingData
from trials.learners.scorers import LinearScorer
from trials.model_selection.inner_cv import N_CROSS_FITS
from trials.targets import Target

# By target type, the methods that can give an estimator's scores, in order of preference.
SCORING_METHODS = {"classification": CLASSIFIER_METHODS, "regression": (PREDICT,)}


@dataclass(frozen=True)
class CustomScorer:
    """Scores rows by the estimator's output minus `baseline`, which the model's offset restores."""

    fitted: FittedEstimator
    n_classes: int  # 1 for a target without classes
    baseline: FloatArray  # (n_scores,) see `Target.score_baseline`

    def score(self, coordinates: FloatArray) -> FloatArray:
        return _compute_raw_scores(self.fitted, coordinates, self.n_classes) - self.baseline


@dataclass(frozen=True)
class _LazyScorer:
    """A fit to the `train` rows that runs only if there are held-out rows to score."""

    learner: CustomLearner
    data: TrainingData
    train: BoolArray
    params: CustomHyperparameters

    def score(self, coordinates: FloatArray) -> FloatArray:
        return self.learner.fit_and_score(self.data, self.train, self.params, coordinates)


class CustomLearner(CustomStep, Learner[CustomHyperparameters]):
    scorer_type = CustomScorer
    default_grid: ClassVar[ParameterGrid] = {}
    is_custom = True

    def __init__(self, name: str, estimators: Mapping[CustomHyperparameters, Any]) -> None:
        super().__init__(name, estimators)
        self.seconds_per_row: dict[int, float] = {}  # from trial fits, keyed by column count
        self._validated: set[CustomHyperparameters] = set()  # an earlier fit has validated these

    @property
    def gives_probabilities(self) -> bool:
        """Whether every setting is scored by `predict_proba`."""
        # A meta-estimator that exposes no `predict` until it is fitted is judged by its class.
        return all(
            hasattr(estimator if hasattr(estimator, PREDICT) else type(estimator), PREDICT_PROBA)
            for estimator in self.estimators.values()
        )

    def fit(self, data: TrainingData, param_sets: Sequence[CustomHyperparameters]) -> list[Scorer]:
        train = select_training_rows(data)
        return [self._fit_scorer(data, train, params) for params in param_sets]

    def cross_validate(
        self, data: TrainingData, folds: IntArray, param_sets: Sequence[CustomHyperparameters]
    ) -> CrossValidationResult:
        """Score `folds` merged into the N_CROSS_FITS parts that also cross-fit the embeddings."""
        parts = np.where(folds < 0, -1, folds % N_CROSS_FITS)
        scores = np.zeros((len(param_sets), len(folds), data.target.n_scores))
        train = select_training_rows(data)
        with preserve_random_states():
            for is_test, inner_train in iter_rebalanced_parts(data, train, parts):
                for index, params in enumerate(param_sets):
                    scores[index, is_test] = self.fit_and_score(
                        data, inner_train, params, data.coordinates[is_test]
                    )
        scorers = [_LazyScorer(self, data, train, params) for params in param_sets]
        return CrossValidationResult(scorers, scores)

    def fit_and_score(
        self,
        data: TrainingData,
        train: BoolArray,
        params: CustomHyperparameters,
        test_rows: FloatArray,
    ) -> FloatArray:
        """Fit to the `train` rows, and return the scores of `test_rows`."""
        estimator = self.estimators[params]
        with skip_validation(estimator) if params in self._validated else nullcontext():
            scorer = self._fit_scorer(data, train, params)
            scores = scorer.score(test_rows)
        if isinstance(scorer, CustomScorer):
            self._validated.add(params)
        return scores

    def estimate_runtime(
        self, n_rows: int, n_dimensions: int, n_classes: int, n_folds: int
    ) -> float:
        widths, rates = zip(*sorted(self.seconds_per_row.items()) or [(0, 0.0)], strict=True)
        n_fits = 1 + min(n_folds, N_CROSS_FITS)
        return n_fits * n_rows * float(np.interp(n_dimensions, widths, rates))

    def _fit_scorer(
        self, data: TrainingData, train: BoolArray, params: CustomHyperparameters
    ) -> Scorer:
        rows, target = data.coordinates[train], data.target.take(train)
        if not target.is_learnable:
            shape = rows.shape[1], target.n_scores
            return LinearScorer(np.zeros(shape), np.zeros(shape[1]))
        inputs = self._build_fit_inputs(params, rows, target.values, data.seed)
        fitted = inputs.fit(SCORING_METHODS[target.target_type])
        baseline = np.full(target.n_scores, target.score_baseline)
        return CustomScorer(fitted, _count_classes(target), baseline)


def select_training_rows(data: TrainingData) -> BoolArray:
    """Return a row mask that omits one random subject for each of `data.untested_classes`."""
    n_omitted = np.bincount(data.untested_classes, minlength=_count_classes(data.target))
    is_training = np.ones(len(data.coordinates), bool)
    return _subsample_subjects(data, is_training, _count_subjects(data, is_training) - n_omitted)


def iter_rebalanced_parts(
    data: TrainingData, train: BoolArray, parts: IntArray
) -> Iterator[tuple[BoolArray, BoolArray]]:
    """Yield each part's test mask, and a subset of `train` with equal class counts in all parts."""
    test_masks = [parts == part for part in np.unique(parts[parts >= 0])]
    counts = _count_subjects(data, train)
    # The limit must be the same when cross-fitting passes one part at a time, and in every outer
    # fold, whose parts may also hold one subject of a class that `train` omits.
    limits = counts - counts // (len(test_masks) if len(test_masks) > 1 else N_CROSS_FITS) - 1
    limits = np.min([limits, *(_count_subjects(data, train & ~mask) for mask in test_masks)], 0)
    for index, is_test in enumerate(test_masks):
        yield is_test, _subsample_subjects(data, train & ~is_test, limits, index + 1)


def _count_subjects(data: TrainingData, mask: BoolArray) -> IntArray:
    """Return each class's number of subjects with a row in `mask`."""
    return np.array([len(subjects) for subjects in _list_class_subjects(data, mask)])


def _list_class_subjects(data: TrainingData, mask: BoolArray) -> list[IntArray]:
    classes, n_classes = data.target.class_indices, _count_classes(data.target)
    return [np.unique(data.row_subjects[mask & (classes == k)]) for k in range(n_classes)]


def _subsample_subjects(
    data: TrainingData, mask: BoolArray, limits: IntArray, stream: int = 0
) -> BoolArray:
    """Return `mask` with at most `limits` random subjects of each class, but at least one."""
    if len(limits) == 1:  # a target without classes has no frequencies to equalise
        return mask
    rng, mask = np.random.default_rng([data.seed, stream]), mask.copy()
    for label, subjects in enumerate(_list_class_subjects(data, mask)):
        omitted = rng.permutation(subjects)[max(1, limits[label]) :]
        mask[(data.target.class_indices == label) & np.isin(data.row_subjects, omitted)] = False
    return mask


def _count_classes(target: Target) -> int:
    """Return the number of classes of a learnable `target`; 1 if it has none."""
    return int(target.class_indices.max()) + 1


def _compute_raw_scores(fitted: FittedEstimator, rows: FloatArray, n_classes: int) -> FloatArray:
    outputs = fitted.compute_output(rows)
    if fitted.method == PREDICT and n_classes > 1:
        outputs = (outputs == np.arange(n_classes)).astype(np.float64)
    if n_classes == 2 == outputs.shape[1]:
        return outputs[:, 1:] - outputs[:, :1]
    if outputs.shape[1] != (expected := 1 if n_classes == 2 else n_classes):
        with wrap_estimator_errors(fitted.label):
            raise ValueError(
                f"{fitted.method} gave {outputs.shape[1]} columns; expected {expected}"
            )
    return outputs
