"""Score candidates by inner cross-validation and on the held-out rows.

Screening uses cheap inner scores to decide, within each split, which costly candidates to solve.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np

from embeddings.landmarks import draw_landmarks
from embeddings.neighbors import ReferenceRows
from trials.dataset import BoolArray, FloatArray, IntArray
from trials.hyperparameters import Hyperparameters
from trials.learners.base import Learner, TrainingData
from trials.model_selection.fold import Fold, select_dimensions
from trials.model_selection.joint import create_fold
from trials.model_selection.results import (
    FAILED,
    IMPOSSIBLE,
    BlockResult,
    make_screened_out_result,
    mark_screened_out,
    summarise_block,
)
from trials.model_selection.splits import Split, assign_folds, index_subjects
from trials.problem import CandidateBlock, EmbeddingConfig, ScreeningRule, SearchProblem, WorkUnit
from trials.targets import Target

N_CROSS_FITS = 5
NUMERICAL_ERRORS = (ArithmeticError, np.linalg.LinAlgError)
_CHUNK_ROWS = 256

# The candidates to solve in each block, shape (n_dimension_counts, n_param_sets).
type CandidateMasks = Mapping[CandidateBlock, BoolArray]
# Returns a block's inner metrics in that shape, with −∞ for a candidate that has none.
type MetricGetter = Callable[[CandidateBlock], FloatArray]
# The configuration that replaces an embedding while the numbered cross-fitting part is scored.
type CrossFitEmbeddings = dict[tuple[int, EmbeddingConfig], EmbeddingConfig]


def make_full_mask(block: CandidateBlock) -> BoolArray:
    return np.ones((len(block.embedding.dimensions), len(block.learner_grid.hyperparameters)), bool)


def iter_screening_stages(
    rule: ScreeningRule,
    configs: Sequence[EmbeddingConfig],
    blocks: Sequence[CandidateBlock],
    get_metrics: MetricGetter,
) -> Iterator[CandidateMasks]:
    """Yield the candidates of each stage. The caller must solve a stage before taking the next.

    The cheapest learner is solved on every embedding, and the other learners only on the best one.
    """
    if not configs[0].family.has_dimensions:
        for block in blocks:
            yield from _iter_penalty_stages(block, get_metrics)
        return
    first_stage = [CandidateBlock(embedding, rule.learner_grid, rule) for embedding in configs]
    yield {block: make_full_mask(block) for block in first_stage}
    best = {
        (block.embedding, count): metrics.max()
        for block in first_stage
        for count, metrics in zip(block.embedding.dimensions, get_metrics(block), strict=True)
    }
    embedding, n_dimensions = min(best, key=lambda pair: (-best[pair], pair[1]))
    yield {
        block: make_full_mask(block) & np.equal(embedding.dimensions, n_dimensions)[:, None]
        for block in blocks
        if block.embedding == embedding and block.learner_grid != rule.learner_grid
    }


def estimate_screening_fractions(block: CandidateBlock) -> tuple[float, float]:
    """Return the probability that the embedding is fitted, and the expected fraction solved."""
    rule, family = block.screening_rule, block.embedding.family
    if rule is None:
        return 1.0, 1.0
    if not family.has_dimensions:
        return 1.0, 0.7 if block.learner_grid.learner.costly_option else 1.0
    configs = rule.candidate_embeddings
    probability = 1 / len({family.get_metric_key(config.hyperparameters) for config in configs})
    if block.learner_grid == rule.learner_grid:
        return probability, probability
    return probability, 1 / sum(len(config.dimensions) for config in configs)


def _iter_penalty_stages(
    block: CandidateBlock, get_metrics: MetricGetter
) -> Iterator[CandidateMasks]:
    """Yield weaker and costlier penalties along each path, until the inner metric decreases."""
    grid = block.learner_grid
    option, param_sets = grid.learner.costly_option, grid.hyperparameters
    paths: dict[object, list[int]] = {}
    for index in sorted(range(len(param_sets)), key=lambda i: param_sets[i].get_complexity()):
        path_key = tuple(pair for pair in param_sets[index] if pair[0] != option)
        paths.setdefault(path_key, []).append(index)
    active, n_solved = list(paths.values()), 2
    indices = [index for path in active for index in path[:n_solved]]
    while indices:
        yield {block: np.isin(range(len(param_sets)), indices)[None]}
        active = [path for path in active if len(path) > n_solved]
        if active:
            (metrics,) = get_metrics(block)
            last = n_solved - 1
            active = [path for path in active if metrics[path[last]] >= metrics[path[last - 1]]]
        indices, n_solved = [path[n_solved] for path in active], n_solved + 1


def select_distance_metric(
    configs: Sequence[EmbeddingConfig], fold: Fold, target: Target, parts: IntArray
) -> tuple[Sequence[EmbeddingConfig], CrossFitEmbeddings]:
    """Return the configurations whose distance metric best predicts the target from neighbours.

    The best of several metrics is optimistically biased. So also return substitutes that score each
    cross-fitting part under the metric that was best on the other parts.
    """
    family = configs[0].family
    ordered = sorted(configs, key=lambda config: config.hyperparameters.get_complexity())
    grouped = groupby(ordered, lambda config: family.get_metric_key(config.hyperparameters))
    groups = [list(group) for _, group in grouped]
    if len(groups) == 1:
        return configs, {}
    scores = np.zeros((len(groups), len(parts), target.n_scores))
    for part in np.unique(parts):
        data = fold.get_embedding_data(family.get_supervision_labels(target, parts == part))
        weights = [family.learn_metric(data, group[0].hyperparameters) for group in groups]
        scores[:, parts == part] = _predict_by_neighbors(fold, target, parts == part, weights)
    metrics, influence = target.score_candidates(scores)
    best, substitutes = groups[metrics.round(12).argmax()], {}
    for part in np.unique(parts):
        loo_metrics = metrics - influence[:, parts == part].sum(axis=1)
        for original, substitute in zip(best, groups[loo_metrics.round(12).argmax()], strict=True):
            substitutes[part, original] = substitute
    return best, substitutes


def _predict_by_neighbors(
    fold: Fold, target: Target, is_test: BoolArray, metrics: Sequence[FloatArray]
) -> FloatArray:
    """Return kernel-weighted mean responses of the other rows, (n_metrics, n_test, n_scores).

    A neighbour's weight is the test row's mean squared distance minus its own, clipped at 0.
    """
    train = np.flatnonzero(~is_test)
    train = train[draw_landmarks(len(train), fold.seed)]
    responses, row_weights = target.take(train).compute_responses()
    terms = np.column_stack([responses, np.ones(len(train))]) * row_weights[:, None]
    reference, rows = ReferenceRows.from_rows(fold.train_rows[train]), fold.train_rows[is_test]
    totals = np.empty((len(metrics), len(rows), terms.shape[1]))
    for weights, total in zip(metrics, totals, strict=True):
        weighted = reference.with_weights(weights)
        for start in range(0, len(rows), _CHUNK_ROWS):
            squared = weighted.compute_squared_distances(rows[start : start + _CHUNK_ROWS])
            kernel = np.maximum(squared.mean(axis=1, keepdims=True) - squared, 0)
            total[start : start + _CHUNK_ROWS] = kernel @ terms
    return totals[:, :, :-1] / np.maximum(totals[:, :, -1:], 1e-300)


def evaluate_units(
    problems: Sequence[SearchProblem], units: Sequence[WorkUnit]
) -> list[list[BlockResult]]:
    """Return each unit's block results. Consecutive units of one split share fitted steps."""
    results: list[list[BlockResult]] = []
    for (problem_index, split_index), split_units in groupby(units, lambda unit: unit[:2]):
        problem = problems[problem_index]
        split = problem.splits[split_index]
        fold = create_fold(problem.dataset, split.train, split.test, problem.protocol.seed)
        for permutation, group in groupby(split_units, lambda unit: unit.permutation):
            unit_blocks = [[problem.blocks[index] for index in unit.blocks] for unit in group]
            target = problem.permute_target(permutation)
            if permutation:
                fold.relabel(target.strata)
            search = _InnerSearch(problem, split, fold, target)
            by_block = search.evaluate([block for blocks in unit_blocks for block in blocks])
            results += [[by_block[block] for block in blocks] for blocks in unit_blocks]
    return results


def get_best_inner_metric(results: Sequence[Sequence[BlockResult]]) -> float:
    """Return the best inner metric of all candidates, which a trial reports to Tune."""
    metrics = [block.candidates[:, 0] for unit in results for block in unit]
    return float(np.fmax.reduce(np.concatenate(metrics)))


class _Coordinates(NamedTuple):
    train: FloatArray
    test: FloatArray
    n_bridges: int


@dataclass
class _BlockScores:
    """A block's scores so far, each (n_dimension_counts, n_param_sets, n_rows, n_scores)."""

    inner: FloatArray
    held_out: FloatArray
    is_solved: BoolArray
    n_bridges: int = 0
    result: BlockResult | None = None

    def fill(self, mask: BoolArray, rows: BoolArray, inner: FloatArray) -> None:
        self.inner[mask[:, :, None] & rows] = inner.reshape(-1, inner.shape[-1])


class _InnerSearch:
    """The inner cross-validation of one split under one permutation of the target."""

    def __init__(self, problem: SearchProblem, split: Split, fold: Fold, target: Target) -> None:
        self._problem, self._split, self._fold = problem, split, fold
        self._untested_classes = target.list_untested_classes(split.test)
        self._target = target = target.take(split.train)
        n_folds, seed = problem.protocol.n_inner_folds, problem.protocol.seed
        self._folds = assign_folds(fold.subjects, target.strata, n_folds, seed)
        self._parts = self._folds % N_CROSS_FITS
        self._subject_indices = index_subjects(fold.subjects)
        # Keyed by the cross-fitting part whose labels are hidden, or None.
        self._coordinates: dict[tuple[int | None, EmbeddingConfig], _Coordinates | float] = {}
        self._substitutes: CrossFitEmbeddings = {}
        self._block_scores: dict[CandidateBlock, _BlockScores] = {}

    def evaluate(self, blocks: Sequence[CandidateBlock]) -> dict[CandidateBlock, BlockResult]:
        unscreened = [block for block in blocks if block.screening_rule is None]
        self._solve_candidates({block: make_full_mask(block) for block in unscreened})
        for rule in filter(None, dict.fromkeys(block.screening_rule for block in blocks)):
            self._screen_family(rule, [block for block in blocks if block.screening_rule is rule])
        return {block: self._get_result(block) for block in blocks}

    def _screen_family(self, rule: ScreeningRule, blocks: Sequence[CandidateBlock]) -> None:
        """Solve the screening stages. If the best metric has no valid candidate, try all others."""
        best: Sequence[EmbeddingConfig] = rule.candidate_embeddings
        with suppress(*NUMERICAL_ERRORS):
            best, substitutes = select_distance_metric(best, self._fold, self._target, self._parts)
            self._substitutes |= substitutes
        for masks in iter_screening_stages(rule, best, blocks, self._get_metrics):
            self._solve_candidates(masks)
        first_stage = (CandidateBlock(config, rule.learner_grid, rule) for config in best)
        others = [config for config in rule.candidate_embeddings if config not in best]
        if others and not any(np.isfinite(self._get_metrics(block)).any() for block in first_stage):
            for masks in iter_screening_stages(rule, others, blocks, self._get_metrics):
                self._solve_candidates(masks)

    def _get_metrics(self, block: CandidateBlock) -> FloatArray:
        metrics = self._get_result(block).candidates[:, 0].round(12)
        return np.nan_to_num(metrics, nan=-np.inf).reshape(len(block.embedding.dimensions), -1)

    def _get_result(self, block: CandidateBlock) -> BlockResult:
        if (state := self._block_scores.get(block)) is None:
            n_test = len(self._split.test)
            return make_screened_out_result(len(block), n_test, self._target.n_scores)
        if state.result is None:
            inner, held_out = np.concatenate(state.inner), np.concatenate(state.held_out)
            held_out, in_sample = np.split(held_out, [len(self._split.test)], axis=1)
            reference = in_sample if in_sample.size else inner
            if self._split.purpose == "selection":
                held_out = inner
            otsu, is_custom = self._problem.protocol.otsu, block.learner_grid.learner.is_custom
            state.result = summarise_block(
                inner,
                held_out,
                self._target,
                self._subject_indices,
                state.n_bridges,
                otsu,
                reference if is_custom else None,
            )
            mark_screened_out(state.result, ~state.is_solved.ravel())
        return state.result

    def _solve_candidates(self, masks: CandidateMasks) -> None:
        target, fold, refit_all = self._target, self._fold, self._problem.protocol.refit_all
        for block, mask in masks.items():
            # A custom regressor's mean in-sample score cancels its intercept, whatever its loss.
            scores_train = block.learner_grid.learner.is_custom and target.scores_have_units
            n_scored = len(fold.test_rows) + scores_train * len(fold.subjects)
            if block not in self._block_scores:
                self._block_scores[block] = _BlockScores(
                    self._allocate_scores(mask, len(fold.subjects)),
                    self._allocate_scores(mask, n_scored),
                    np.zeros_like(mask),
                )
            state = self._block_scores[block]
            embedded = self._get_coordinates(block.embedding, None)
            folds = None if refit_all or block.embedding.family.uses_labels else self._folds
            inner, held_out = self._score_block(
                block, mask, fold, embedded, target, folds, n_scored
            )
            state.held_out[mask] = held_out
            if folds is not None:
                state.inner[mask] = inner
            state.is_solved, state.result = state.is_solved | mask, None
            state.n_bridges = embedded.n_bridges if isinstance(embedded, _Coordinates) else 0
        if refit_all:
            self._refit_inner_folds(masks)
        else:
            supervised = (block for block in masks if block.embedding.family.uses_labels)
            self._cross_fit({block: masks[block] for block in supervised})

    def _refit_inner_folds(self, masks: CandidateMasks) -> None:
        """Compute inner scores with every step refitted in every inner fold."""
        problem, train = self._problem, self._split.train
        for number in np.unique(self._folds) if masks else ():
            is_test = self._folds == number
            fold = create_fold(
                problem.dataset, train[~is_test], train[is_test], problem.protocol.seed
            )
            target = self._target.take(~is_test)
            untested = self._target.list_untested_classes(is_test)
            for embedding, blocks in groupby(masks, lambda block: block.embedding):
                substitute = self._substitutes.get((number % N_CROSS_FITS, embedding), embedding)
                labels = embedding.family.get_supervision_labels(target)
                embedded = _try_embed(fold, substitute, labels)
                for block in blocks:
                    _, scores = self._score_block(
                        block, masks[block], fold, embedded, target, None, is_test.sum(), untested
                    )
                    self._block_scores[block].fill(masks[block], is_test, scores)

    def _cross_fit(self, masks: CandidateMasks) -> None:
        """Compute each part's inner scores under embeddings fitted without that part's labels."""
        for part in np.unique(self._parts) if masks else ():
            is_test = self._parts == part
            folds = np.where(is_test, self._folds, -1)
            for block, mask in masks.items():
                substitute = self._substitutes.get((part, block.embedding), block.embedding)
                embedded = self._get_coordinates(substitute, part)
                scores, _ = self._score_block(
                    block, mask, self._fold, embedded, self._target, folds, n_scored=0
                )
                self._block_scores[block].fill(mask, is_test, scores[:, is_test])

    def _get_coordinates(
        self, embedding: EmbeddingConfig, hidden: int | None
    ) -> _Coordinates | float:
        if (hidden, embedding) not in self._coordinates:
            labels = embedding.family.get_supervision_labels(self._target, self._parts == hidden)
            self._coordinates[hidden, embedding] = _try_embed(self._fold, embedding, labels)
        return self._coordinates[hidden, embedding]

    def _score_block(
        self,
        block: CandidateBlock,
        mask: BoolArray,
        fold: Fold,
        embedded: _Coordinates | float,
        target: Target,
        folds: IntArray | None,
        n_scored: int,
        untested_in_fold: tuple[int, ...] = (),
    ) -> tuple[FloatArray, FloatArray]:
        """Return the masked candidates' inner scores (empty without `folds`) and full-fit scores.

        The latter are of `n_scored` rows: none, the test rows, or those and the training rows.
        """
        inner = self._allocate_scores(mask, 0 if folds is None else len(fold.subjects))[mask]
        held_out = self._allocate_scores(mask, n_scored)[mask]
        if not isinstance(embedded, _Coordinates):
            inner[:] = held_out[:] = embedded
            return inner, held_out
        learner, balanced, stop = block.learner_grid.learner, self._problem.protocol.balanced, 0
        for n_dimensions, row_mask in zip(block.embedding.dimensions, mask.tolist(), strict=True):
            param_sets = tuple(compress(block.learner_grid.hyperparameters, row_mask))
            if not param_sets:
                continue
            rows = slice(stop, stop := stop + len(param_sets))
            train = select_dimensions(block.embedding, embedded.train, n_dimensions)
            if train is not None:
                untested = self._untested_classes + untested_in_fold
                data = TrainingData(train, target, balanced, fold.subjects, fold.seed, untested)
                test = embedded.test[:, : train.shape[1]]
                if n_scored > len(test):
                    test = np.vstack([test, train])
                _fill_scores(learner, param_sets, data, folds, test, inner[rows], held_out[rows])
        return inner, held_out

    def _allocate_scores(self, mask: BoolArray, n_rows: int) -> FloatArray:
        return np.full((*mask.shape, n_rows, self._target.n_scores), IMPOSSIBLE)


def _try_embed(fold: Fold, embedding: EmbeddingConfig, labels: IntArray) -> _Coordinates | float:
    """Return the embedded rows, or the sentinel FAILED or IMPOSSIBLE."""
    try:
        embedded = fold.embed(embedding, labels)
    except NUMERICAL_ERRORS:
        return FAILED
    if embedded is None:
        return IMPOSSIBLE
    if not np.isfinite(embedded.train.sum() + embedded.test.sum()):
        return FAILED
    return _Coordinates(embedded.train, embedded.test, embedded.fit.n_bridges)


def _fill_scores(
    learner: Learner,
    param_sets: Sequence[Hyperparameters],
    data: TrainingData,
    folds: IntArray | None,
    test: FloatArray,
    inner: FloatArray,
    held_out: FloatArray,
) -> None:
    """Fill `inner` and `held_out` in place. A numerical failure affects only its own candidate."""
    try:
        if folds is None:
            scorers = learner.fit(data, param_sets)
        else:
            result = learner.cross_validate(data, folds, param_sets)
            scorers, inner[:] = result.scorers, result.scores
        if held_out.size:
            held_out[:] = [scorer.score(test) for scorer in scorers]
        if not np.isfinite(inner.sum() + held_out.sum()):
            raise FloatingPointError
    except NUMERICAL_ERRORS:
        inner[:] = held_out[:] = FAILED
        if len(param_sets) > 1:
            for i, params in enumerate(param_sets):
                row = slice(i, i + 1)
                _fill_scores(learner, [params], data, folds, test, inner[row], held_out[row])
