"""Estimate the runtime of a study's protocol in scikit-learn, from a sample of its fits.

In addition to the optimisations in `peer_estimators`, the peer solves only the candidates that
passed neurofold's screening. It is not charged for preprocessing, PGDM's metric, blending,
statistics or start-up. It uses default tolerances, and is assumed to scale perfectly to all cores.
`equivalence.py` verifies that it computes the same results.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from harness import CORES, TimedRun, measure_cpu_time
from peer_estimators import (
    L1_SOLVERS,
    PeerLearner,
    compute_coordinates,
    disable_validation,
    get_test_indices,
)
from sklearn.linear_model import RidgeCV

from search.analysis.search_results import SearchResults
from search.planning.digests import get_numerics_version
from search.storage.directory import UNITS_DIRECTORY, UnitStore
from trials.model_selection.fold import Fold
from trials.model_selection.inner_cv import N_CROSS_FITS
from trials.model_selection.splits import assign_folds

N_TIMED_FOLDS = 3


@dataclass(frozen=True)
class PeerRuntime:
    seconds_by_step: Counter  # wall time on all cores, by family or learner

    @property
    def seconds(self) -> float:
        return self.seconds_by_step.total()

    def __str__(self) -> str:
        slowest = self.seconds_by_step.most_common(4)
        shares = ", ".join(f"{name} {seconds / self.seconds:.0%}" for name, seconds in slowest)
        return f"{self.seconds:,.0f} s on {CORES} cores, from a sample ({shares})"


def load_run_results(run: TimedRun, search_index: int = 0) -> SearchResults:
    store = UnitStore(run.output_directory / UNITS_DIRECTORY / get_numerics_version())
    return SearchResults(search_index, run.plan.searches[search_index], store.results)


def estimate_peer_runtime(run: TimedRun, n_samples: int, closed_form: bool = False) -> PeerRuntime:
    """Extrapolate the peer's runtime from one random split of each training size.

    For each family and learner, `n_samples` pairs of embedding and dimension count are timed. With
    `closed_form`, one RidgeCV fit replaces all inner folds of ridge regression.
    """
    results, rng = load_run_results(run), np.random.default_rng(0)
    splits_by_size, seconds_by_step = defaultdict(list), Counter()
    for index, split in enumerate(results.problem.splits):
        size_key = split.purpose == "repeats", split.train_fraction
        splits_by_size[size_key] += [index] * results.search.count_runs(split)
    with disable_validation():
        for splits in splits_by_size.values():
            timer = _SplitTimer(results, splits[rng.integers(len(splits))], rng, closed_form)
            for name, seconds in timer.time_steps(n_samples):
                seconds_by_step[name] += seconds * len(splits) / CORES
    return PeerRuntime(seconds_by_step)


class _SplitTimer:
    """Times a random sample of the peer's fits in one split."""

    def __init__(
        self, results: SearchResults, split_index: int, rng: np.random.Generator, closed_form: bool
    ) -> None:
        problem, split = results.problem, results.problem.splits[split_index]
        protocol, self._rng, self._closed_form = problem.protocol, rng, closed_form
        self._fold = Fold(problem.dataset, split.train, get_test_indices(split), protocol.seed)
        self._target, self._refit_all = problem.target.take(split.train), protocol.refit_all
        self._inner_folds = assign_folds(
            self._fold.subjects, self._target.strata, protocol.n_inner_folds, protocol.seed
        )
        self._n_inner_folds = self._inner_folds.max() + 1
        self._coordinates, self._embedding_seconds = {}, defaultdict(list)
        # By (family, learner), an ordered set of the (block, n_dimensions) that passed screening.
        self._solved = defaultdict(dict)
        inner_metric = results.get_split_results(split_index).inner_metric
        for index in np.flatnonzero(~np.isnan(inner_metric)):
            candidate = problem.candidates[index]
            if candidate.embedding.searched:  # the peer is not charged for the added baseline
                block = problem.blocks[problem.block_indices[index]]
                key = candidate.family, candidate.learner.name
                self._solved[key][block, candidate.dimensions] = None

    def time_steps(self, n_samples: int) -> Iterator[tuple[str, float]]:
        """Yield learner and family names, with their extrapolated CPU seconds in this split."""
        for (_, learner), solved in self._solved.items():
            grids = list(solved)
            sample = [grids[index] for index in self._rng.permutation(len(grids))[:n_samples]]
            yield learner, np.mean([self._time_grid(*grid) for grid in sample]) * len(grids)
        embeddings = {block.embedding for solved in self._solved.values() for block, _ in solved}
        for embedding in embeddings:
            family = embedding.family.name
            yield family, np.mean(self._embedding_seconds[family]) * self._count_fits(embedding)

    def _count_fits(self, embedding) -> int:
        if self._refit_all:
            return 1 + self._n_inner_folds
        return 1 + N_CROSS_FITS if embedding.family.uses_labels else 1

    def _get_coordinates(self, embedding) -> np.ndarray:
        """Return the cached coordinates of `embedding`, and record the time to compute them."""
        if embedding not in self._coordinates:
            fold, family, feature_scales = self._fold, embedding.family, 1
            if family.learns_metric:
                data = fold.get_embedding_data(family.get_supervision_labels(self._target))
                feature_scales = np.sqrt(family.learn_metric(data, embedding.hyperparameters))
            rows = fold.train_rows * feature_scales, fold.test_rows * feature_scales
            if family.name not in self._embedding_seconds:
                compute_coordinates(embedding, *rows)  # warm-up: the first call is slower
            start = time.process_time()
            self._coordinates[embedding] = compute_coordinates(embedding, *rows)
            self._embedding_seconds[family.name].append(time.process_time() - start)
        return self._coordinates[embedding]

    def _time_grid(self, block, n_dimensions: int) -> float:
        """Return the CPU seconds to fit the block's grid in each inner fold and on all rows."""
        coordinates, y = self._get_coordinates(block.embedding), self._target.values
        if block.embedding.family.has_dimensions:
            coordinates = coordinates[:, :n_dimensions]
        start = time.process_time()
        peer = PeerLearner(block.learner_grid, coordinates, y)
        setup_seconds = (time.process_time() - start) * self._count_fits(block.embedding)
        if peer.name == "extra_trees":
            return measure_cpu_time(peer.compute_forest_scores)
        if peer.name == "ridge" and self._closed_form:
            model = RidgeCV([params.alpha for params in peer.param_sets], store_cv_results=True)
            return min(measure_cpu_time(model.fit, coordinates[: len(y)], y) for _ in range(2))
        test_masks = self._inner_folds == self._rng.choice(self._n_inner_folds, (N_TIMED_FOLDS, 1))
        folds = [(np.flatnonzero(~is_test), np.flatnonzero(is_test)) for is_test in test_masks]
        # The median excludes a slow first call, and the faster solver counts.
        fold_seconds = min(
            np.median([measure_cpu_time(peer.compute_scores, *fold, solver) for fold in folds])
            for solver in (L1_SOLVERS if peer.uses_l1_solver else L1_SOLVERS[:1])
        )
        return setup_seconds + fold_seconds * (self._n_inner_folds + 1)
