"""Time inner cross-validation against scikit-learn's refits, on synthetic tables and one core.

Usage: inner_loo.py [targets] [shapes]

Each case first checks one fold against a tightly converged scikit-learn fit, and the script fails
if the scores differ. The peer is then timed at its default tolerance, on as many folds as it
finishes in about a second. Where it has two competitive solvers, the faster one counts.
"""

import sys
import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from harness import measure_min_cpu_time, report_ratio, select_cases
from peer_estimators import L1_SOLVERS
from scipy.special import expit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

from trials.dataset import FloatArray, IntArray
from trials.learners import CLASSIFIERS
from trials.learners.base import TrainingData
from trials.targets import ClassificationTarget
from trials.warm_up import warm_up

type Params = dict[str, float]


@dataclass(frozen=True)
class Shape:
    """The parameters of a synthetic classification table."""

    n_subjects: int
    n_dimensions: int
    class_fractions: tuple[float, ...] = (0.5, 0.5)
    rows_per_subject: int = 1
    distance: float = 1.0  # of each class mean from the origin, in standard deviations

    def __str__(self) -> str:
        fractions = ":".join(f"{fraction:.2g}" for fraction in self.class_fractions)
        visits = f"×{self.rows_per_subject}" if self.rows_per_subject > 1 else ""
        size = f"{self.n_subjects}{visits} × {self.n_dimensions}"
        return f"{size}, {fractions}, distance {self.distance:g}"

    def generate_data(self) -> tuple[TrainingData, IntArray]:
        """Return standardised rows and their subjects. Wide tables have five latent factors."""
        rng, n_classes = np.random.default_rng(0), len(self.class_fractions)
        subjects = np.repeat(rng.permutation(self.n_subjects), self.rows_per_subject)
        boundaries = np.cumsum(self.class_fractions)[:-1]
        labels = np.searchsorted(boundaries, (subjects + 0.5) / self.n_subjects)
        means = rng.normal(size=(n_classes, self.n_dimensions))
        rows = rng.normal(size=(self.n_subjects, self.n_dimensions))[subjects]
        rows += (self.distance * means / np.linalg.norm(means, axis=1, keepdims=True))[labels]
        if self.rows_per_subject > 1:
            rows += 0.5 * rng.normal(size=rows.shape)
        if self.n_dimensions > 30:
            rows += 0.45 * rng.normal(size=(len(rows), 5)) @ rng.normal(size=(5, self.n_dimensions))
        standardised = (rows - rows.mean(axis=0)) / rows.std(axis=0)
        return TrainingData(standardised, ClassificationTarget(labels, n_classes)), subjects


SHAPES = [
    Shape(60, 10),
    Shape(190, 162),
    Shape(174, 450),
    Shape(333, 131, (0.73, 0.27)),
    Shape(160, 1035),
    Shape(190, 15, distance=3),
    Shape(60, 20, rows_per_subject=5),
    Shape(400, 30, (0.35, 0.25, 0.2, 0.2)),
    Shape(4000, 30),
    Shape(2000, 162),
    Shape(100, 50_000),
]


def count_classes(data: TrainingData) -> int:
    return len(np.unique(data.target.values))


def build_peers(name: str, params: Params, data: TrainingData, **overrides: float) -> list[Any]:
    """Return the scikit-learn estimators for the same problem, one per competitive solver."""
    n_classes = count_classes(data)
    if name == "lda":
        priors = np.full(n_classes, 1 / n_classes)
        return [LinearDiscriminantAnalysis(solver="lsqr", priors=priors, **params)]
    if name == "elastic_net":
        alpha, l1_ratio = 1 / params["C"], params["l1_ratio"]
        models = [
            LogisticRegression(alpha=alpha, l1_ratio=l1_ratio, solver=solver, random_state=0)
            for solver in (L1_SOLVERS if l1_ratio else ["lbfgs"])
        ]
    elif name == "svm":
        models = [SVC(kernel="linear", **params)]
    else:
        models = [SVC(C=params["C"], gamma=params["gamma"] / data.coordinates.shape[1])]
    models = [model.set_params(class_weight="balanced", **overrides) for model in models]
    return models if n_classes == 2 else [OneVsRestClassifier(model) for model in models]


def check_scores(
    name: str, params: Params, data: TrainingData, folds: IntArray, scores: FloatArray
) -> None:
    """Assert that the first fold's `scores` equal those of a refit, which is the optimum."""
    is_test, classifier, n_classes = folds == folds[0], CLASSIFIERS[name], count_classes(data)
    train = TrainingData(data.coordinates[~is_test], data.target.take(~is_test))
    refit: Any = classifier.fit(train, [classifier.hyperparameters_type(**params)])[0]
    np.testing.assert_allclose(scores[is_test], refit.score(data.coordinates[is_test]), atol=1e-4)
    rows, labels = train.coordinates, train.target.values
    actual = refit.score(rows)
    if name == "elastic_net":
        # Check the KKT conditions, since a tightly converged peer is slow on wide tables.
        is_positive, l1_ratio = labels == n_classes - 1, params["l1_ratio"]
        weights = refit.coefficients[:, -1]
        costs = params["C"] * compute_sample_weight("balanced", is_positive)
        gradient = (costs * (expit(actual[:, -1]) - is_positive)) @ rows + (1 - l1_ratio) * weights
        clipped = gradient.clip(-l1_ratio, l1_ratio)
        expected = np.where(weights, -l1_ratio * np.sign(weights), clipped)
        np.testing.assert_allclose(gradient, expected, atol=1e-4)
        return
    (peer,) = build_peers(name, params, train, tol=1e-6)
    expected = peer.fit(rows, labels).decision_function(rows).reshape(actual.shape)
    if name == "lda" and n_classes > 2:
        odds = np.exp(expected - expected.max(axis=1, keepdims=True))
        expected = np.log(odds / (odds @ (1 - np.eye(n_classes))))
    elif name != "lda":
        # SVC does not centre its intercept, and stores its kernel in single precision.
        expected += (actual - expected).mean(axis=0)
    np.testing.assert_allclose(actual, expected, atol=1e-4 if name == "lda" else 5e-3)


def time_peer(model: Any, data: TrainingData, folds: IntArray) -> tuple[float, str]:
    """Return the CPU seconds of `cross_val_predict`, and a note if they are extrapolated."""
    rows, labels, fold_ids = data.coordinates, data.target.values, np.unique(folds)
    start = time.process_time()
    for n_timed, fold in enumerate(fold_ids, 1):
        model.fit(rows[folds != fold], labels[folds != fold]).decision_function(rows[folds == fold])
        if (elapsed := time.process_time() - start) > 1:
            note = f"peer timed on {n_timed} of {len(fold_ids)} folds"
            return elapsed * len(fold_ids) / n_timed, note
    start = time.process_time()
    cross_val_predict(model, rows, labels, cv=PredefinedSplit(folds), method="decision_function")
    return time.process_time() - start, ""


def measure_speedup(name: str, params: Params, shape: Shape, n_folds: int | None = None) -> float:
    """Print one case and return its speedup. If `n_folds` is None, leave one subject out."""
    data, subjects = shape.generate_data()
    folds = subjects % n_folds if n_folds else subjects
    classifier = CLASSIFIERS[name]
    param_sets = [classifier.hyperparameters_type(**params)]
    seconds, result = measure_min_cpu_time(
        lambda: classifier.cross_validate(data, folds, param_sets)
    )
    estimate = classifier.estimate_runtime(
        len(subjects), shape.n_dimensions, count_classes(data), len(np.unique(folds))
    )
    line = f"{name:13}{' '.join(f'{k}={v:g}' for k, v in params.items()):21}{shape!s:44}"
    line += f"{1e3 * seconds:9.2f} ms (estimate ×{estimate / seconds:.1f})"
    if name == "lda" and shape.n_dimensions > 10_000:
        print(line, "no peer: its covariance matrix would not fit in memory")
        return np.inf
    check_scores(name, params, data, folds, result.scores[0])
    peers = build_peers(name, params, data)
    peer_seconds, note = min(time_peer(peer, data, folds) for peer in peers)
    print(line, f"{peer_seconds / seconds:7.0f}×", note, flush=True)
    return peer_seconds / seconds


def benchmark_targets() -> None:
    cases: list[tuple[str, list[Params], float]] = [
        ("lda", [{"shrinkage": 0.5}], 1000),
        ("elastic_net", [{"C": C, "l1_ratio": 0.5} for C in (0.03, 1)], 200),
        ("svm", [{"C": C} for C in (0.03, 1)], 50),
    ]
    shapes = [Shape(190, n_dimensions) for n_dimensions in (5, 15, 30)]
    for name, grid, target in cases:
        speedups = [measure_speedup(name, params, shape) for shape in shapes for params in grid]
        report_ratio(f"{name}, geometric mean", np.exp(np.log(speedups).mean()), target)
    shapes = [Shape(1700, n_dimensions, (1 / 3,) * 3) for n_dimensions in (5, 30)]
    speedups = [measure_speedup("svm", {"C": C}, shape, 10) for shape in shapes for C in (0.03, 1)]
    report_ratio("svm with ten folds, slowest case", min(speedups), 20)


def benchmark_shapes() -> None:
    cases: list[tuple[str, Params]] = [
        ("lda", {"shrinkage": 0.5}),
        ("elastic_net", {"C": 0.1, "l1_ratio": 0}),
        ("elastic_net", {"C": 1, "l1_ratio": 0.5}),
        ("svm", {"C": 0.1}),
        ("gaussian_svm", {"C": 1, "gamma": 1}),
    ]
    large_shapes = [shape for shape in SHAPES if shape.n_subjects > 500]
    for title, n_folds, shapes in [
        ("leave-one-out", None, SHAPES),
        ("ten folds, the default for large cohorts", 10, large_shapes),
    ]:
        speedups = [measure_speedup(*case, shape, n_folds) for shape in shapes for case in cases]
        report_ratio(f"{title}, slowest case", min(speedups), 10)


if __name__ == "__main__":
    cases = select_cases({"targets": benchmark_targets, "shapes": benchmark_shapes}, sys.argv[1:])
    warnings.simplefilter("ignore", ConvergenceWarning)
    warm_up([], CLASSIFIERS)
    with threadpool_limits(1):
        for benchmark in cases.values():
            benchmark()
