"""Benchmark age regression in ABIDE and AOMIC: accuracy and speed against scikit-learn.

Usage: regression.py DATA_DIRECTORY [accuracy] [speed] [abide1] [aomic] (default: all).
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from cohorts import build_cohort_study
from harness import (
    CORES,
    MISSED,
    build_feature_frame,
    create_temporary_directory,
    time_study,
    write_study,
)
from joblib import Parallel, delayed
from peer_estimators import disable_validation
from peer_runtime import estimate_peer_runtime
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupShuffleSplit, KFold
from sklearn.svm import SVR

from search import SearchRegressor, Study
from search.planning.builder import build_plan
from trials.inference.intervals import compute_nadeau_bengio_p_value
from trials.model_selection.fold import Fold

AGE_COLUMNS = {"abide1": "AGE_AT_SCAN", "aomic": "age"}
N_SPLITS, TEST_FRACTION = 20, 0.25
ALPHAS = np.logspace(-1, 5, 25)
METRICS = {"R²": r2_score, "MAE": mean_absolute_error}


def build_age_study(data_directory: Path, name: str) -> dict:
    data = build_cohort_study(data_directory, name)["data"]
    return {"data": data | {"label": AGE_COLUMNS[name], "continuous": True}}


def predict_with_tuned_svr(fold: Fold, ages: np.ndarray) -> np.ndarray:
    """Return test predictions, with C, epsilon and gamma tuned by five-fold cross-validation."""
    rows, standardised_ages = fold.train_rows, (ages - ages.mean()) / ages.std()
    grid, searches = {"C": [0.1, 0.3, 1, 3, 10], "epsilon": [0.1, 0.4]}, {}
    for gamma in np.array([0.03, 0.1, 0.3, 1]) / rows.shape[1]:
        folds = KFold(5, shuffle=True, random_state=0)
        search = GridSearchCV(SVR(kernel="precomputed"), grid, cv=folds)
        searches[gamma] = search.fit(rbf_kernel(rows, gamma=gamma), standardised_ages)
    best_gamma = max(searches, key=lambda gamma: searches[gamma].best_score_)
    scores = searches[best_gamma].predict(rbf_kernel(fold.test_rows, rows, gamma=best_gamma))
    return ages.mean() + ages.std() * scores


def evaluate_split(dataset, train, test) -> dict[tuple[str, str], float]:
    """Return test metrics by (metric, model). The peers use neurofold's preprocessing."""
    frame, ages = build_feature_frame(dataset), dataset.target.values[train]
    model = SearchRegressor().fit(frame.iloc[train], ages, dataset.subjects[train])
    predictions = {"ensemble": model.predict(frame.iloc[test])}
    with disable_validation():
        fold = Fold(dataset, train, test, 0)
        predictions["RidgeCV"] = RidgeCV(ALPHAS).fit(fold.train_rows, ages).predict(fold.test_rows)
        predictions["SVR"] = predict_with_tuned_svr(fold, ages)
    return {
        (metric, name): compute_metric(dataset.target.values[test], predicted)
        for metric, compute_metric in METRICS.items()
        for name, predicted in predictions.items()
    }


def benchmark_accuracy(study: dict) -> None:
    dataset = build_plan(Study(**study)).problems[0].dataset
    splitter = GroupShuffleSplit(N_SPLITS, test_size=TEST_FRACTION, random_state=0)
    splits = splitter.split(dataset.target.values, groups=dataset.subjects)
    rows = Parallel(CORES)(delayed(evaluate_split)(dataset, *split) for split in splits)
    table = pd.DataFrame(rows, columns=pd.MultiIndex.from_tuples(rows[0]))
    n_rows, n_features = dataset.feature_data.features.values.shape
    print(f"  {n_rows} × {n_features}, {N_SPLITS} splits")
    for metric in METRICS:
        means = (f"{name} {mean:.3f}" for name, mean in table[metric].mean().items())
        print(f"  {metric}: {', '.join(means)}")
    for peer in ("RidgeCV", "SVR"):
        gains = (table["R²", "ensemble"] - table["R²", peer]).to_numpy()
        p_value = compute_nadeau_bengio_p_value(
            np.sign(gains.mean()) * gains, TEST_FRACTION / (1 - TEST_FRACTION)
        )
        print(
            f"  R² gain over {peer}: {gains.mean():+.4f}, positive in {(gains > 0).sum()} splits, "
            f"one-sided p = {p_value:.2g} (target ≥ 0: {'met' if gains.mean() >= 0 else MISSED})"
        )


def estimate_ridge_runtime(problem) -> float:
    """Return the seconds on all cores for one RidgeCV fit per split, with no search."""
    split, n_runs = problem.splits[0], 5
    rows = Fold(problem.dataset, split.train, split.test, 0).train_rows
    ages = problem.target.values[split.train]
    with disable_validation():
        start = time.process_time()
        for _ in range(n_runs):
            RidgeCV(ALPHAS).fit(rows, ages)
    return (time.process_time() - start) / n_runs * len(problem.splits) / CORES


def benchmark_speed(study: dict) -> None:
    with create_temporary_directory() as directory:
        run = time_study(write_study(directory, study))
        refitting = estimate_peer_runtime(run, n_samples=3)
        closed_form = estimate_peer_runtime(run, n_samples=3, closed_form=True)
    print(f"  command: {run}\n  scikit-learn: {refitting}")
    run.report_estimate_error()
    run.report_speedup("scikit-learn refitting", refitting.seconds, 100)
    speedup = closed_form.seconds / run.seconds
    print(f"  with RidgeCV's closed form for ridge: {closed_form}: {speedup:.3g}×")
    seconds = estimate_ridge_runtime(run.plan.problems[0])
    print(f"  RidgeCV alone, with no search: {seconds:.2g} s: {seconds / run.seconds:.2g}×")


if __name__ == "__main__":
    benchmarks, names = {"accuracy": benchmark_accuracy, "speed": benchmark_speed}, sys.argv[2:]
    if not sys.argv[1:] or set(names) - {*benchmarks, *AGE_COLUMNS}:
        raise SystemExit(__doc__)
    for cohort in [name for name in names if name in AGE_COLUMNS] or AGE_COLUMNS:
        print(f"Age in {cohort}")
        for case in [name for name in names if name in benchmarks] or benchmarks:
            benchmarks[case](build_age_study(Path(sys.argv[1]), cohort))
