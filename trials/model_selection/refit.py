"""Refit a selected model, to save it or to compute its feature importance and metric weights."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from trials.dataset import FloatArray
from trials.hyperparameters import Hyperparameters
from trials.learners.base import Learner, TrainingData
from trials.learners.scorers import LinearScorer
from trials.model_selection.fold import select_dimensions
from trials.model_selection.joint import create_fold
from trials.model_selection.results import MIN_SCORE_STD
from trials.model_selection.splits import create_rng
from trials.pipeline import Branch, Head, Pipeline, merge_gaussian_heads, merge_linear_heads
from trials.problem import EmbeddingConfig, SearchProblem

CHUNK_CELLS = 2**20
# The weights of one embedding's members, grouped by what is fitted together.
type _MemberWeights = dict[tuple[int, Learner], dict[Hyperparameters, float]]


class SelectedModel(NamedTuple):
    """The weighted candidates that the first round of trials selected in one split."""

    problem: int
    split: int
    members: tuple[int, ...]
    weights: tuple[float, ...]
    offset: float
    calibration: float
    intercepts: tuple[float, ...] = ()  # see `SelectionResult.intercepts`


class InspectionTask(NamedTuple):
    kind: Literal["importance", "metric"]
    model: SelectedModel
    test_indices: tuple[int, ...] = ()  # for importance: indices into the split's test rows
    n_donors: int = 0


class ModelRefitter:
    def __init__(self, problem: SearchProblem, model: SelectedModel) -> None:
        self._problem, self._model = problem, model
        self._split = split = problem.splits[model.split]
        self._target = problem.target.take(split.train)
        self.fold = create_fold(problem.dataset, split.train, split.test, problem.protocol.seed)
        self._n_features = problem.dataset.feature_data.features.values.shape[1]

    def build_pipeline(self) -> Pipeline:
        model, (branches, _) = self._model, self._fitted
        # The stored calibration pools all outer folds, whose models may not be empty.
        calibration = self._target.fit_null_calibration() if self.is_empty else model.calibration
        return Pipeline(self.fold.preprocessor, branches, model.offset, calibration)

    @property
    def branches(self) -> tuple[Branch, ...]:
        return self._fitted[0]

    @property
    def is_empty(self) -> bool:
        """Whether the model gives every training row the same score."""
        return bool(self._fitted[1].std(axis=0).max() < MIN_SCORE_STD * self._target.score_unit)

    @cached_property
    def _fitted(self) -> tuple[tuple[Branch, ...], FloatArray]:
        """The fitted branches, and their summed scores on the training rows."""
        members: dict[EmbeddingConfig, _MemberWeights] = {}
        for index, weight in sorted(zip(self._model.members, self._model.weights, strict=True)):
            member = self._problem.candidates[index]
            grids = members.setdefault(member.embedding, {})
            weights = grids.setdefault((member.dimensions, member.learner), {})
            weights[member.hyperparameters] = weight
        branches, scores = [], np.zeros((len(self._split.train), self._target.n_scores))
        for config, grids in members.items():
            branch, coordinates = self._fit_branch(config, grids)
            branches.append(branch)
            scores += branch.score_coordinates(coordinates)
        if any(intercepts := self._model.intercepts):
            head = Head(1, LinearScorer(np.zeros((1, len(intercepts))), np.array(intercepts)), 1.0)
            branches[0] = Branch(branches[0].embedding, (*branches[0].heads, head))
        return tuple(branches), scores

    def _fit_branch(
        self, config: EmbeddingConfig, grids: _MemberWeights
    ) -> tuple[Branch, FloatArray]:
        """Return the branch of one embedding, and the coordinates of the training rows."""
        fold, balanced = self.fold, self._problem.protocol.balanced
        embedded = fold.embed(config, config.family.get_supervision_labels(self._target))
        assert embedded is not None, "a selected candidate is feasible in its own split"
        heads, untested = [], self._problem.target.list_untested_classes(self._split.test)
        for (n_dimensions, learner), weights in grids.items():
            train = select_dimensions(config, embedded.train, n_dimensions)
            assert train is not None, "a selected candidate is feasible in its own split"
            data = TrainingData(train, self._target, balanced, fold.subjects, fold.seed, untested)
            for scorer, weight in zip(
                learner.fit(data, list(weights)), weights.values(), strict=True
            ):
                heads.append(Head(train.shape[1], scorer, weight))
        merged = merge_gaussian_heads(merge_linear_heads(heads))
        return Branch(embedded.embedding, merged), embedded.train

    def compute_metric_weights(self) -> FloatArray:
        """Return the first member's learned metric as weights (n_features,) that sum to 1."""
        config = self._problem.candidates[self._model.members[0]].embedding
        labels = config.family.get_supervision_labels(self._target)
        data = self.fold.get_embedding_data(labels)
        weights = config.family.learn_metric(data, config.hyperparameters)
        sources = self.fold.preprocessor.source_columns
        return np.bincount(sources, weights, minlength=self._n_features) / weights.sum()

    def compute_importance(self, test_indices: Sequence[int], n_donors: int) -> FloatArray:
        """Return the permutation importance, shape (len(test_indices), n_features).

        It is the mean increase in loss when a feature takes the values of `n_donors` training rows.
        Values are swapped after preprocessing, so a donor's site and head size have no effect.
        """
        pipeline, fold = self.build_pipeline(), self.fold
        rng = create_rng(self._problem.protocol.seed, fold.subjects, "importance")
        shape = (len(test_indices), self._n_features, n_donors)
        donors = rng.integers(len(fold.train_rows), size=shape)
        test_rows = fold.test_rows[list(test_indices)]
        target = self._problem.target.take(self._split.test[list(test_indices)])

        def compute_loss(rows: FloatArray, indices: np.ndarray) -> FloatArray:
            margins = pipeline.score_preprocessed(rows) + pipeline.offset
            return target.take(indices).compute_loss(margins, pipeline.calibration)

        losses = np.empty(donors.size)
        chunk_size = max(1, CHUNK_CELLS // max(fold.train_rows.shape))
        for start in range(0, len(losses), chunk_size):
            cases = np.arange(start, min(start + chunk_size, len(losses)))
            test, feature, _ = np.unravel_index(cases, shape)
            case, column = np.nonzero(feature[:, None] == fold.preprocessor.source_columns)
            rows = test_rows[test]
            rows[case, column] = fold.train_rows[donors.flat[cases[case]], column]
            losses[cases] = compute_loss(rows, test)
        original_losses = compute_loss(test_rows, np.arange(len(test_indices)))
        return losses.reshape(shape).mean(axis=2) - original_losses[:, None]


def run_inspection_tasks(
    problems: Sequence[SearchProblem], tasks: Sequence[InspectionTask]
) -> list[list[tuple[FloatArray]]]:
    """Return each task's result in the stored layout: one block of one array."""
    results = []
    for task in tasks:
        refitter = ModelRefitter(problems[task.model.problem], task.model)
        if task.kind == "metric":
            results.append([(refitter.compute_metric_weights()[None],)])
        else:
            results.append([(refitter.compute_importance(task.test_indices, task.n_donors),)])
    return results
