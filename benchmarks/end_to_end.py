"""Time whole studies against scripts that follow the same protocol.

Usage: end_to_end.py [reference] [refit] [pgdm] [python] (default: all). `python` runs the reference
study through `search.run`.
"""

import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    CORES,
    MISSED,
    SYNTHETIC,
    TimedRun,
    create_temporary_directory,
    select_cases,
    time_study,
    write_study,
)
from peer_estimators import compute_coordinates
from peer_runtime import estimate_peer_runtime, load_run_results
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from threadpoolctl import threadpool_limits

from search.cohort.synthetic import synthetic_cohort
from trials.learners import CLASSIFIERS
from trials.learners.base import TrainingData
from trials.model_selection.fold import Fold
from trials.targets import ClassificationTarget

AUC_TOLERANCE = 0.005  # at its default tolerance, the peer is not fully converged
REFERENCE_STUDY = {
    "data": SYNTHETIC,
    "tasks": [["sMCI", "cMCI"]],
    "space": {
        "embeddings": {
            "lle": {"neighbors": [8, 12, 16, 24, 32, 48], "dimensions": [2, 5, 10, 15, 20, 30]}
        },
        "classifiers": {"elastic_net": {"C": [0.003, 0.01, 0.03, 0.1, 0.3, 1], "l1_ratio": [0.5]}},
    },
}


def benchmark_reference(directory: Path, use_python_api: bool = False) -> None:
    print("The reference job: 190 × 162, 216 candidates, nested leave-one-out, 10 repeats")
    study_file = write_study(directory, REFERENCE_STUDY, synthetic_cohort(seed=7))
    run = time_study(study_file, use_python_api=use_python_api)
    print(f"  {'Python' if use_python_api else 'command'}: {run}")
    run.report_estimate_error()
    run.report_speedup("cross_val_predict", estimate_cross_val_predict_runtime(run), 374)
    peer = estimate_peer_runtime(run, n_samples=36)
    print(f"  optimised scikit-learn: {peer}: {peer.seconds / run.seconds:.0f}×")
    if shutil.which("Rscript"):
        run.report_speedup("cv.glmnet", estimate_glmnet_runtime(run), 60)
    else:
        print("  cv.glmnet: not measured, as Rscript is not on the PATH")


def count_equivalent_splits(problem) -> float:
    """Return the cost of all splits relative to the first, assuming it is linear in their rows.

    This is a lower bound on how leave-one-out grows, since each training row is one fold.
    """
    return sum(len(split.train) for split in problem.splits) / len(problem.splits[0].train)


def build_first_fold(problem) -> tuple[Fold, np.ndarray]:
    """Return the preprocessed first split and its training labels."""
    split = problem.splits[0]
    return Fold(problem.dataset, split.train, split.test, 0), problem.target.values[split.train]


@threadpool_limits.wrap(1)
def estimate_cross_val_predict_runtime(run: TimedRun) -> float:
    """Return the seconds on all cores for one `cross_val_predict` per candidate and split.

    The embeddings are not timed. The 18 sampled candidates cover each K, d and C three times.
    """
    results = load_run_results(run)
    problem, split_results = results.problem, results.get_split_results(0)
    fold, labels = build_first_fold(problem)
    searched = np.flatnonzero([candidate.embedding.searched for candidate in problem.candidates])
    grid, seconds, auc_errors = searched.reshape(6, 6, 6), [], []
    for index in (grid[(d + step) % 6, d, (d + step * 2) % 6] for step, d in np.ndindex(3, 6)):
        candidate = problem.candidates[index]
        coordinates = compute_coordinates(candidate.embedding, fold.train_rows, fold.test_rows)
        X, params = coordinates[: len(labels), : candidate.dimensions], candidate.hyperparameters
        # At these sizes, saga is faster than the default solver.
        model = LogisticRegression(
            alpha=1 / params.C, l1_ratio=params.l1_ratio, solver="saga", class_weight="balanced"
        )
        start = time.process_time()
        scores = cross_val_predict(model, X, labels, cv=LeaveOneOut(), method="decision_function")
        seconds.append(time.process_time() - start)
        # Skip all-zero models, whose scores in scikit-learn are only saga's intercepts.
        if split_results.scale[index] > 0:
            auc_errors.append(
                abs(roc_auc_score(labels, scores) - split_results.inner_metric[index])
            )
    total = np.mean(seconds) * len(searched) * count_equivalent_splits(problem) / CORES
    median_error = np.median(auc_errors)
    verdict = f" ({MISSED}: the ratio is invalid)" if median_error > AUC_TOLERANCE else ""
    print(
        f"  cross_val_predict: {total:,.0f} s on {CORES} cores, from {len(seconds)} loops; "
        f"{len(auc_errors)} inner AUCs differ by {median_error:.4f} (median), "
        f"at most {max(auc_errors):.4f}{verdict}"
    )
    return total


def estimate_glmnet_runtime(run: TimedRun) -> float:
    """Return the seconds on all cores for `cv.glmnet`, from one path per dimension count.

    The embeddings are not timed.
    """
    problem = run.plan.problems[0]
    fold, labels = build_first_fold(problem)
    embeddings = [embedding for embedding in problem.embeddings if embedding.searched]
    script, path = (
        Path(__file__).with_name("glmnet.R"),
        run.output_directory.parent / "embedding.csv",
    )
    classifier, seconds = CLASSIFIERS["elastic_net"], []
    for embedding, n_dimensions in zip(embeddings, embeddings[0].dimensions, strict=True):
        coordinates = fold.embed(embedding, labels).train[:, :n_dimensions]
        pd.DataFrame(np.column_stack([labels, coordinates])).to_csv(path, index=False)
        elapsed, *expected = map(float, subprocess.check_output(["Rscript", script, path]).split())
        # Compare the fit to all rows, since glmnet does not recompute class weights in each fold.
        data = TrainingData(np.ascontiguousarray(coordinates), ClassificationTarget(labels, 2))
        (scorer,) = classifier.fit(data, [classifier.hyperparameters_type(C=1, l1_ratio=0.5)])
        np.testing.assert_allclose(scorer.score(coordinates)[:, 0], expected, atol=0.01)
        seconds.append(elapsed)
    total = sum(seconds) * len(embeddings) * count_equivalent_splits(problem) / CORES
    print(f"  cv.glmnet: {total:,.0f} s on {CORES} cores, extrapolated from {len(seconds)} paths")
    return total


def compare_with_peer(study_file: Path, n_samples: int, target: float) -> None:
    run = time_study(study_file)
    peer = estimate_peer_runtime(run, n_samples)
    print(f"  command: {run}\n  scikit-learn: {peer}")
    run.report_estimate_error()
    run.report_speedup("scikit-learn", peer.seconds, target)


def benchmark_refit(directory: Path) -> None:
    print("The reference job with `refit: all`, on 20 outer folds and no repeats, for both sides")
    study = REFERENCE_STUDY | {"evaluation": {"refit": "all", "outer": 20, "repeats": 0}}
    study_file = write_study(directory, study, synthetic_cohort(seed=7))
    compare_with_peer(study_file, n_samples=36, target=50)


def benchmark_pgdm(directory: Path) -> None:
    print("The PGDM paper's study: 2,158 rows, three classes, 10 repeats, d from 1 to 30")
    table = synthetic_cohort(seed=7, sizes={"CN": 229, "MCI": 405, "AD": 188}, visits=3)
    isomap_grid = {"neighbors": [10], "dimensions": list(range(1, 31))}
    metric_grid = {"constraints": [{"kind": "all"}], "shrinkage": [0.5]}
    study = {
        "data": SYNTHETIC,
        "space": {
            "embeddings": {"isomap": isomap_grid, "pgdm_isomap": isomap_grid | metric_grid},
            "classifiers": {"svm": {"C": [1]}},
        },
        "evaluation": {"test_size": 50, "baseline": False},
    }
    study_file = write_study(directory, study, table.sample(2158, random_state=0))
    compare_with_peer(study_file, n_samples=4, target=20)


if __name__ == "__main__":
    cases = {
        "reference": benchmark_reference,
        "refit": benchmark_refit,
        "pgdm": benchmark_pgdm,
        "python": partial(benchmark_reference, use_python_api=True),
    }
    for benchmark in select_cases(cases, sys.argv[1:]).values():
        with create_temporary_directory() as directory:
            benchmark(directory)
