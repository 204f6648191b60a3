"""Time the search over custom estimators, against the same fits in a plain loop.

Both are timed in CPU seconds in this process, which excludes Ray's start-up and the planner's trial
fits. The loop standardises, then runs each candidate's five inner fits and its outer fit, and
scores their held-out rows. The search also computes metrics, blends the candidates, and scores a
few reference rows to centre each fit. It skips scikit-learn's repeated input validation, so a
second ratio is against a loop that disables validation too.
"""

from functools import partial

import numpy as np
from harness import GENERATED, generate_table, measure_cpu_time, report_ratio
from sklearn import config_context
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ParameterGrid
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from search import Study
from search.analysis.search_results import load_search_results
from search.planning.builder import build_plan
from trials.model_selection.inner_cv import N_CROSS_FITS, evaluate_units
from trials.model_selection.selection import ENSEMBLE, SEARCH
from trials.model_selection.splits import assign_folds
from trials.problem import WorkUnit

MAX_OVERHEAD_RATIO = 1.2
N_OUTER_FOLDS = 3
MIN_TOTAL_SECONDS = 4
SELECT_AND_CLASSIFY = make_pipeline(SelectKBest(), LogisticRegression())
# The embedding or None, the classifier, and the classifier's grid.
CASES = {
    "boosting": (None, HistGradientBoostingClassifier(max_iter=30), {"max_depth": [2]}),
    "random forest": (None, RandomForestClassifier(50), {"max_depth": [None]}),
    "SelectKBest, logistic": (None, SELECT_AND_CLASSIFY, {"selectkbest__k": [10, 40]}),
    "kernel PCA, logistic": (KernelPCA(10, kernel="rbf"), LogisticRegression(), {"alpha": [10, 1]}),
    "SVC": (None, SVC(), {"C": [0.1, 1, 10]}),
    "nearest neighbours": (None, KNeighborsClassifier(), {"n_neighbors": [5, 15]}),
}


def run_search(plan):
    """Return the nested held-out scores of the methods `ensemble` and `search`."""
    (search,) = plan.searches
    splits, blocks = search.get_split_indices("nested"), tuple(range(len(search.problem.blocks)))
    units = [WorkUnit(0, split, 0, blocks) for split in splits]
    stored = {
        search.get_result_key(split, 0, block): block_results[block]
        for split, block_results in zip(splits, evaluate_units(plan.problems, units), strict=True)
        for block in blocks
    }
    (results,) = load_search_results(plan, stored)
    return [results.get_held_out(method, "nested").scores for method in (ENSEMBLE, SEARCH)]


def standardise_split(train, test):
    return scale(train), (test - train.mean(axis=0)) / train.std(axis=0)


def run_plain_loop(problem, embedding, classifier, grid) -> None:
    values, labels = problem.dataset.feature_data.features.values, problem.target.values
    method = "predict_proba" if hasattr(classifier, "predict_proba") else "decision_function"
    for split in problem.splits[:N_OUTER_FOLDS]:
        train, test = standardise_split(values[split.train], values[split.test])
        if embedding is not None:
            transformer = clone(embedding)
            train = transformer.fit_transform(train)
            train, test = standardise_split(train, transformer.transform(test))
        y = labels[split.train]
        folds = assign_folds(problem.dataset.subjects[split.train], y, N_CROSS_FITS, 0)
        for params in ParameterGrid(grid):
            model = clone(classifier).set_params(**params)
            for fold in range(N_CROSS_FITS):
                is_test = folds == fold
                getattr(model.fit(train[~is_test], y[~is_test]), method)(train[is_test])
            getattr(model.fit(train, y), method)(test)


def benchmark_estimator(table, name, embedding, classifier, grid) -> None:
    space = {
        "embeddings": {"none": {}} if embedding is None else {"custom_embedding": embedding},
        "classifiers": {"custom_classifier": {"estimator": classifier, **grid}},
    }
    evaluation = {"outer": N_OUTER_FOLDS, "repeats": 0, "baseline": False}
    study = Study(data={"tables": [table]} | GENERATED, space=space, evaluation=evaluation)
    plan = build_plan(study)
    loop = partial(run_plain_loop, plan.problems[0], embedding, classifier, grid)
    skip_validation = config_context(assume_finite=True, skip_parameter_validation=True)
    functions = (partial(run_search, plan), loop, skip_validation(loop))
    times: list[list[float]] = []
    # The runs are interleaved, so that a change in machine load affects all three equally.
    while len(times) < 2 or np.sum(times) < MIN_TOTAL_SECONDS:
        times.append([measure_cpu_time(function) for function in functions])
    search_seconds, loop_seconds, unvalidated_seconds = np.min(times, axis=0)
    label = f"{name}, {search_seconds:.2f} s against {loop_seconds:.2f} s"
    report_ratio(label, search_seconds / loop_seconds, MAX_OVERHEAD_RATIO, at_most=True)
    print(f"    {search_seconds / unvalidated_seconds:.2f}× a loop without input validation")


if __name__ == "__main__":
    table = generate_table((150, 135), 162)
    print(f"{N_OUTER_FOLDS} splits that train on 190 × 162")
    with threadpool_limits(1):
        for name, case in CASES.items():
            benchmark_estimator(table, name, *case)
