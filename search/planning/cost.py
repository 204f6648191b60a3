"""Estimate the runtime and memory of a plan, and enforce the limits on its size."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from embeddings.landmarks import count_landmarks, needs_landmarks
from search.config.messages import StudyError
from search.config.study import EvaluationConfig
from search.planning.machine import get_usable_memory
from search.planning.plan import PlannedSearch, StudyPlan
from search.planning.splits import select_importance_splits
from trials.dataset import Dataset
from trials.learners.scorers import NYSTROEM_RANK, GaussianScorer
from trials.model_selection.inner_cv import N_CROSS_FITS, estimate_screening_fractions
from trials.model_selection.results import N_SUMMARIES
from trials.model_selection.splits import Split
from trials.problem import CandidateBlock, EmbeddingConfig, SearchProblem

MAX_UNITS = 2_000_000
MAX_SPLIT_ROWS = 200_000_000
# Ray's startup, the report and MLflow logging.
FIXED_SECONDS = 10.0
PREPROCESS_SECONDS_PER_CELL = 2e-8
TRANSFORM_SECONDS_PER_CELL = 3e-8
SCORING_SECONDS = 1e-5
# The main process, Tune's driver, Ray's servers and MLflow.
FIXED_BYTES = 2**30
# A worker holds about this many copies of the table, and this many rows × rows matrices.
N_TABLE_COPIES, N_SQUARE_MATRICES = 8, 6
BYTES_PER_BLOCK = 600
ASSOCIATION_TEST_BYTES_PER_ROW = 5000  # for its similarities to the landmarks
N_METHODS = 30  # approximate; each stores its inner scores in every split


class CostModel:
    """Estimates single-core runtimes for one search problem, in seconds."""

    def __init__(self, problem: SearchProblem) -> None:
        self._problem = problem
        n_rows, self._n_features = problem.dataset.feature_data.features.values.shape
        self._rows_per_subject = n_rows / len(np.unique(problem.dataset.subjects))
        self._n_blocks_by_embedding = Counter(block.embedding for block in problem.blocks)
        self._seconds_by_size: dict[int, list[float]] = {}

    def estimate_block_seconds(self, n_rows: int) -> list[float]:
        """Return each block's runtime on `n_rows` rows, with its portion of the embedding's."""
        if n_rows not in self._seconds_by_size:
            self._seconds_by_size[n_rows] = [
                self._estimate_block(n_rows, block) for block in self._problem.blocks
            ]
        return self._seconds_by_size[n_rows]

    def estimate_refit_seconds(
        self, split: Split, embeddings: Collection[EmbeddingConfig], n_cases: int
    ) -> float:
        """Return the time to refit `embeddings` and substitute each feature in `n_cases` rows."""
        n_rows, n_features = len(split.train), self._n_features
        n_cells = n_cases * n_features * (n_features + count_landmarks(n_rows))
        substitution = TRANSFORM_SECONDS_PER_CELL * n_cells
        return PREPROCESS_SECONDS_PER_CELL * n_rows * n_features + sum(
            self._estimate_embedding(n_rows, embedding) + substitution for embedding in embeddings
        )

    def _estimate_embedding(
        self, n_rows: int, embedding: EmbeddingConfig, fraction: float = 1.0
    ) -> float:
        family, size = embedding.family, (embedding.hyperparameters, n_rows, self._n_features)
        embed = family.estimate_runtime(*size, embedding.dimensions[-1])
        return family.estimate_metric_runtime(*size) + fraction * embed

    def _estimate_block(self, n_rows: int, block: CandidateBlock) -> float:
        problem, embedding, grid = self._problem, block.embedding, block.learner_grid
        n_classes = max(2, problem.target.n_scores)
        n_folds = problem.protocol.n_inner_folds or round(n_rows / self._rows_per_subject)
        embedding_fraction, fraction = estimate_screening_fractions(block)
        preprocess = (
            PREPROCESS_SECONDS_PER_CELL
            * n_rows
            * self._n_features
            / len(self._n_blocks_by_embedding)
        )
        preprocess, embed = np.divide(
            [preprocess, self._estimate_embedding(n_rows, embedding, embedding_fraction)],
            self._n_blocks_by_embedding[embedding],
        )

        def estimate_learner(folds: int) -> float:
            return (
                fraction
                * len(grid.hyperparameters)
                * sum(
                    grid.learner.estimate_runtime(n_rows, dimensions, n_classes, folds)
                    + SCORING_SECONDS
                    for dimensions in embedding.dimensions
                )
            )

        if problem.protocol.refit_all:
            return (n_folds + 1) * (preprocess + embed + estimate_learner(0))
        if embedding.family.uses_labels:
            cross_fit = embed + estimate_learner(
                0 if grid.learner.is_custom else max(1, n_folds // N_CROSS_FITS)
            )
            return preprocess + embed + estimate_learner(0) + N_CROSS_FITS * cross_fit
        return preprocess + embed + estimate_learner(n_folds)


def estimate_cpu_seconds(plan: StudyPlan) -> float:
    """Return the single-core runtime of the search and of feature importance."""
    total = 0.0
    for search in plan.searches:
        problem, cost_model = search.problem, CostModel(search.problem)
        runs_by_size: Counter[int] = Counter()
        for split in problem.splits:
            runs_by_size[len(split.train)] += search.count_runs(split)
        total += sum(
            count * sum(cost_model.estimate_block_seconds(n_rows))
            for n_rows, count in runs_by_size.items()
        )
        embeddings = list({config.family: config for config in problem.embeddings}.values())
        for index, rows, n_donors in select_importance_splits(search):
            total += cost_model.estimate_refit_seconds(
                problem.splits[index], embeddings, len(rows) * n_donors
            )
    return total


def estimate_runtime(plan: StudyPlan, n_workers: int) -> float:
    """Return the wall-cost_model time of the whole study, in seconds."""
    startup = max((step.startup_seconds for step in plan.custom_steps), default=0)
    return FIXED_SECONDS + startup + estimate_cpu_seconds(plan) / n_workers


def _count_units(plan: StudyPlan) -> int:
    return sum(
        len(search.problem.embeddings) * sum(map(search.count_runs, search.problem.splits))
        for search in plan.searches
    )


def estimate_max_workers(plan: StudyPlan) -> int:
    """Return how many workers fit in this machine's memory beside the driver."""
    available = get_usable_memory() - _estimate_driver_bytes(plan)
    return int(available // max(map(_estimate_worker_bytes, plan.searches)))


def check_split_count(
    dataset: Dataset, outer: str | int, evaluation: EvaluationConfig, n_searches: int
) -> None:
    """Raise StudyError if the splits would exceed the limits, before they are allocated."""
    n_outer = len(np.unique(dataset.subjects)) if outer == "loo" else outer
    n_fractions = len(evaluation.learning_curve.shares) if evaluation.learning_curve else 0
    n_splits = (n_outer if isinstance(n_outer, int) else 1) * (1 + n_fractions) + evaluation.repeats
    if n_splits * len(dataset.strata) > MAX_SPLIT_ROWS or n_splits * n_searches > MAX_UNITS:
        raise StudyError(
            f"{n_splits:,} splits of {len(dataset.strata):,} rows, for each of {n_searches} "
            "searches, are too many. Set evaluation.outer to a number of folds, such as 10."
        )


def check_plan_size(plan: StudyPlan) -> None:
    """Raise StudyError if `plan` has too many work units or needs too much memory."""
    if (n_units := _count_units(plan)) > MAX_UNITS:
        raise StudyError(
            f"The study has {n_units:,} units of work, and the limit is {MAX_UNITS:,}. Use fewer "
            "permutations, outer folds, tasks or embedding settings."
        )
    if estimate_max_workers(plan) < 1:
        needed = _estimate_driver_bytes(plan) + max(map(_estimate_worker_bytes, plan.searches))
        raise StudyError(
            f"The study needs about {needed / 2**30:.1f} GB of memory, and only "
            f"{get_usable_memory() / 2**30:.1f} GB may be used here. Use fewer rows (data.where), "
            "features or candidates."
        )


def _estimate_driver_bytes(plan: StudyPlan) -> int:
    total = FIXED_BYTES
    for search in plan.searches:
        problem, n_scores = search.problem, search.problem.target.n_scores
        for split in problem.splits:
            candidate_bytes = (
                8 * len(problem.candidates) * (N_SUMMARIES + len(split.test) * n_scores)
            )
            block_bytes = BYTES_PER_BLOCK + 8 * len(split.train) * (1 + n_scores)
            total += search.count_runs(split) * (
                candidate_bytes + len(problem.blocks) * block_bytes
            )
            total += 8 * N_METHODS * len(split.train) * n_scores
        total += 3 * problem.dataset.feature_data.features.values.nbytes
    return total + ASSOCIATION_TEST_BYTES_PER_ROW * max(
        len(search.rows) for search in plan.searches
    )


def _estimate_worker_bytes(search: PlannedSearch) -> int:
    problem = search.problem
    n_rows, n_features = problem.dataset.feature_data.features.values.shape
    order, width = min(n_rows, n_features), n_features
    for block in problem.blocks:
        learner_order = block.learner_grid.learner.get_max_matrix_order(
            n_rows, block.embedding.dimensions[-1]
        )
        order = max(
            order, learner_order, count_landmarks(n_rows) * block.embedding.family.has_graph
        )
        if block.learner_grid.learner.scorer_type is GaussianScorer and needs_landmarks(n_rows):
            width = max(width, NYSTROEM_RANK)
    n_inner_scores = len(problem.candidates) * n_rows * problem.target.n_scores
    return 2**28 + 8 * (
        N_TABLE_COPIES * n_rows * width + N_SQUARE_MATRICES * order**2 + 3 * n_inner_scores
    )
