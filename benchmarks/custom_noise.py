"""Custom estimators' pooled leave-one-out AUC or correlation on cohorts of pure noise."""

from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from threadpoolctl import threadpool_limits

from search.planning.custom_estimators import build_custom_learner, serialize_grid
from trials.learners.base import TrainingData
from trials.learners.custom import select_training_rows
from trials.targets import ClassificationTarget, RegressionTarget, Target

N_COHORTS, N_SUBJECTS, N_FEATURES, SEED = 120, 30, 8, 90210
ESTIMATORS = (
    KNeighborsClassifier(15),
    SVC(C=0.1),
    DecisionTreeClassifier(max_depth=1),
    KNeighborsRegressor(15),
    SVR(C=0.1),
    DecisionTreeRegressor(max_depth=1),
)


def draw_target(rng: np.random.Generator, index: int, is_regression: bool) -> Target:
    """Alternate between equal and unequal classes, or normal, lognormal and ordinal values."""
    if not is_regression:
        return ClassificationTarget((np.arange(N_SUBJECTS) < (15, 10)[index % 2]).astype(int), 2)
    normal, lognormal = 60 + 15 * rng.normal(size=N_SUBJECTS), 10 * rng.lognormal(size=N_SUBJECTS)
    return RegressionTarget((normal, lognormal, 1.0 * rng.integers(0, 4, N_SUBJECTS))[index % 3])


def score_cohort(estimator: Any, rng: np.random.Generator, index: int) -> float:
    is_regression, rows = is_regressor(estimator), rng.normal(size=(N_SUBJECTS, N_FEATURES))
    target, scores = draw_target(rng, index, is_regression), []
    grid = serialize_grid({"estimator": [estimator]}, "")
    learner = build_custom_learner("custom", grid, target.target_type)
    (params,) = learner.estimators
    for train in ~np.eye(N_SUBJECTS, dtype=bool):
        seed, untested = int(rng.integers(2**31)), target.list_untested_classes(~train)
        data = TrainingData(rows[train], target.take(train), seed=seed, untested_classes=untested)
        outputs = learner.fit_and_score(data, select_training_rows(data), params, rows)[:, 0]
        scores.append(outputs[~train][0] - is_regression * outputs[train].mean())
    if is_regression:
        return float(np.corrcoef(target.values, scores)[0, 1])
    return float(roc_auc_score(target.values, scores))


def main() -> None:
    for estimator in ESTIMATORS:
        generators = np.random.default_rng(SEED).spawn(N_COHORTS)
        with threadpool_limits(1):
            values = [score_cohort(estimator, rng, index) for index, rng in enumerate(generators)]
        error = np.std(values) / np.sqrt(N_COHORTS)
        print(f"{estimator}: {np.mean(values):.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
