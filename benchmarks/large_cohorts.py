"""Time one split of the default search space on large cohorts of 150 features, on one core.

Usage: large_cohorts.py [growth] [linear] [curved]

`growth` compares the CPU time for 20,000 subjects with that for 2,000, and reports the peak memory.
The other cases train on 4,000 subjects, with landmarks and exactly, and test on another 4,000.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import MISSED, report_ratio, select_cases
from threadpoolctl import threadpool_limits

from embeddings import landmarks
from search.config.space import SpaceConfig
from search.planning.cost import CostModel
from search.planning.grids import complete_space, list_blocks, list_embeddings, resolve_space
from search.planning.splits import N_FOLDS
from trials.dataset import ColumnData, Dataset, FeatureData
from trials.inference.metrics import compute_auc
from trials.model_selection.inner_cv import evaluate_units
from trials.model_selection.results import SplitResults
from trials.model_selection.selection import ENSEMBLE, ModelSelector, list_methods
from trials.model_selection.splits import Split
from trials.problem import EvaluationProtocol, SearchProblem, WorkUnit
from trials.targets import ClassificationTarget
from trials.warm_up import warm_up

N_FEATURES, N_FACTORS = 150, 10
MAX_AUC_LOSS = 0.005


class SplitMeasurement(NamedTuple):
    cpu_seconds: float
    estimated_seconds: float
    peak_bytes: int
    aucs: dict[str, float]  # held-out, by method


def generate_dataset(n_subjects: int, population: str) -> Dataset:
    """Return latent factors plus noise. The classes differ in the first factor.

    In the "linear" population its mean is shifted; in "curved", the positive class is bimodal.
    """
    rng = np.random.default_rng(0)
    loadings = rng.normal(0, 0.3, (N_FACTORS, N_FEATURES))
    labels, factors = rng.integers(2, size=n_subjects), rng.normal(size=(n_subjects, N_FACTORS))
    if population == "curved":
        factors[:, 0] += labels * rng.choice([-2.0, 2.5], n_subjects)
    else:
        factors[:, 0] += 1.2 * labels
    values = factors @ loadings + rng.normal(size=(n_subjects, N_FEATURES))
    features = FeatureData(ColumnData(values, np.zeros(N_FEATURES, bool)))
    return Dataset.from_target(features, ClassificationTarget(labels, 2), np.arange(n_subjects))


def build_default_problem(dataset: Dataset, n_train: int) -> SearchProblem:
    """Return the default search space, with one split that trains on the first `n_train` rows."""
    target_type = dataset.target.target_type
    space = complete_space(SpaceConfig(), target_type)
    space = resolve_space(space, n_train, 0, "space", target_type)
    embeddings, _ = list_embeddings(space.embeddings, n_train, N_FEATURES)
    blocks = list_blocks(embeddings, space.classifiers, target_type, screen=True)
    split = Split("nested", 1, *np.split(np.arange(len(dataset.subjects)), [n_train]))
    return SearchProblem(dataset, (split,), blocks, EvaluationProtocol(N_FOLDS))


def measure_split(n_train: int, n_test: int, population: str, exact: bool) -> SplitMeasurement:
    """Evaluate one split. `exact` disables landmarks for the rest of this process."""
    if exact:
        landmarks.MAX_EXACT_ROWS = n_train
    problem = build_default_problem(generate_dataset(n_train + n_test, population), n_train)
    blocks, (split,) = problem.blocks, problem.splits
    warm_up(
        {block.embedding.family.name for block in blocks},
        {block.learner_grid.learner.name for block in blocks},
    )
    with threadpool_limits(1):
        start = time.process_time()
        (results,) = evaluate_units([problem], [WorkUnit(0, 0, 0, tuple(range(len(blocks))))])
        cpu_seconds = time.process_time() - start
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = max_rss * (1 if sys.platform == "darwin" else 1024)
    selector = ModelSelector(problem, split, SplitResults.from_blocks(results), problem.target)
    labels = problem.target.values[split.test]
    aucs = {
        method.name: compute_auc(labels, selector.select(method, pool).scores)
        for method, pool in list_methods(problem).items()
    }
    estimated_seconds = sum(CostModel(problem).estimate_block_seconds(n_train))
    return SplitMeasurement(cpu_seconds, estimated_seconds, peak_bytes, aucs)


def measure_in_subprocess(
    n_train: int, n_test: int, population: str = "linear", exact: bool = False
) -> SplitMeasurement:
    """Run `measure_split` in a new process, so that the peak memory is that of this split alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        result = executor.submit(measure_split, n_train, n_test, population, exact).result()
    print(
        f"{population}, trained on {n_train:,} {'exactly' if exact else 'with the defaults'}: "
        f"{result.cpu_seconds:.1f} s (estimated {result.estimated_seconds:.1f} s), "
        f"{result.peak_bytes / 2**20:.0f} MB",
        flush=True,
    )
    return result


def benchmark_growth() -> None:
    small, large = (measure_in_subprocess(n * 9 // 10, n // 10) for n in (2000, 20_000))
    growth = large.cpu_seconds / small.cpu_seconds
    report_ratio("20,000 subjects against 2,000", growth, 15, at_most=True)
    report_ratio("peak memory against 2 GB", large.peak_bytes / 2e9, 1, at_most=True)


def benchmark_accuracy(population: str) -> None:
    landmark_aucs = measure_in_subprocess(4000, 4000, population).aucs
    exact_aucs = measure_in_subprocess(4000, 4000, population, exact=True).aucs
    for method, auc in landmark_aucs.items():
        print(f"  {method:26}{auc:.4f}, exactly {exact_aucs[method]:.4f}")
    auc_loss = exact_aucs[ENSEMBLE] - landmark_aucs[ENSEMBLE]
    verdict = "met" if auc_loss <= MAX_AUC_LOSS else MISSED
    print(f"  AUC loss of the ensemble: {auc_loss:.4f} (target ≤ {MAX_AUC_LOSS}: {verdict})")


if __name__ == "__main__":
    cases = {
        "growth": benchmark_growth,
        "linear": partial(benchmark_accuracy, "linear"),
        "curved": partial(benchmark_accuracy, "curved"),
    }
    for benchmark in select_cases(cases, sys.argv[1:]).values():
        benchmark()
