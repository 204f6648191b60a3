"""A classification target with two or more classes, evaluated by AUC."""

from dataclasses import asdict, dataclass

import numpy as np

from trials.dataset import BoolArray, FloatArray, IntArray
from trials.inference.intervals import (
    Z_95,
    compute_auc_with_bounds,
    compute_wilson_interval,
    flatten_bounds,
)
from trials.inference.metrics import (
    compute_auc_and_influence,
    compute_classification_metrics,
    compute_log_probabilities,
    count_lower_scores,
    fit_calibration_slope,
    get_scored_classes,
    predict_classes,
)
from trials.targets.base import HIDDEN_LABEL, LinearisedMetric, Target


@dataclass(frozen=True)
class ClassificationTarget(Target):
    """`values` lie in range(n_classes). With two classes, 1 is positive."""

    n_classes: int

    target_type = "classification"
    metric = "auc"
    metric_title = "AUC"
    chance = 0.5
    temperature = 0.25
    weight_without_evidence = 1.0  # the AUC depends only on ranks, so a guess has no cost

    @property
    def n_scores(self) -> int:
        return 1 if self.n_classes == 2 else self.n_classes

    @property
    def strata(self) -> IntArray:
        return self.values

    @property
    def class_indices(self) -> IntArray:
        return self.values

    @property
    def is_learnable(self) -> bool:
        return bool(np.bincount(self.values, minlength=self.n_classes).all())

    def get_pair_labels(self, hidden: np.ndarray | bool = False) -> IntArray:
        return np.where(hidden, HIDDEN_LABEL, self.values)

    def compute_responses(self) -> tuple[FloatArray, FloatArray]:
        weights = 1 / np.bincount(self.values)[self.values]
        weights /= weights.sum()
        signs = np.where(self.values[:, None] == get_scored_classes(self.n_scores), 1.0, -1.0)
        return signs - weights @ signs, weights

    def score_candidates(self, scores: FloatArray) -> tuple[FloatArray, FloatArray]:
        return compute_auc_and_influence(self.values, scores)

    def compute_scale(self, std: FloatArray) -> FloatArray:
        return 1 / std

    def compute_offsets(self, scores: FloatArray, otsu: bool) -> FloatArray:
        if otsu and self.n_scores == 1:
            return -compute_otsu_thresholds(scores[:, :, 0])
        return np.zeros(len(scores))

    def predict(self, scores: FloatArray, offsets: FloatArray | float) -> IntArray:
        return predict_classes(scores, offsets)

    def compute_metrics(self, scores: FloatArray, offsets: FloatArray | float) -> dict[str, float]:
        predicted = self.predict(scores, offsets)
        return asdict(compute_classification_metrics(self.values, scores, predicted))

    def linearise_metrics(
        self, scores: FloatArray, offsets: FloatArray, within: IntArray | None = None
    ) -> dict[str, LinearisedMetric]:
        strata = np.zeros_like(self.values) if within is None else within
        by_class = tuple(
            _linearise_auc(self.values == label, scores, column, strata)
            for column, label in enumerate(get_scored_classes(self.n_scores))
        )
        if self.n_scores == 1:
            return {"auc": by_class[0]}
        # A class that shares no stratum with another has no pairs.
        terms = [term for term in by_class if not np.isnan(term.value)] or by_class

        def compute_influence(scores: FloatArray, offsets: FloatArray) -> FloatArray:
            return np.mean([term.influence(scores, offsets) for term in terms], axis=0)

        mean = float(np.mean([term.value for term in terms]))
        return {"auc": LinearisedMetric(mean, compute_influence, transform_auc_interval, by_class)}

    def validate_predictions(
        self, subjects: IntArray, predicted: np.ndarray, outputs: FloatArray
    ) -> dict[str, float]:
        """`outputs` are the scores. A metric that needs an absent class is NaN."""

        def estimate_rate(correct: BoolArray, rows: BoolArray) -> FloatArray:
            if not rows.any():
                return np.full(3, np.nan)
            # Counting subjects, not rows, is conservative however correlated the visits are.
            rate = correct[rows].mean()
            return np.array([rate, *compute_wilson_interval(rate, len(np.unique(subjects[rows])))])

        labels, scored = self.values, list(get_scored_classes(self.n_scores))
        correct = predicted == labels
        recalls = np.array([estimate_rate(correct, labels == k) for k in range(self.n_classes)])
        # The classes are independent samples, so their distances to a bound add in quadrature.
        distances = np.sqrt(((recalls - recalls[:, :1]) ** 2).sum(axis=0)) / self.n_classes
        specificities = [estimate_rate(predicted != label, labels != label) for label in scored]
        estimates = {
            "auc": compute_auc_with_bounds(labels, subjects, outputs),
            "accuracy": estimate_rate(correct, np.ones_like(correct)),
            "balanced_accuracy": recalls[:, 0].mean() + distances * [0, -1, 1],
            "sensitivity": recalls[scored].mean(axis=0),
            "specificity": np.mean(specificities, axis=0),
        }
        return flatten_bounds(estimates)

    def fit_calibration(self, margins: FloatArray) -> float:
        return fit_calibration_slope(margins, self.values)

    def fit_null_calibration(self) -> float:
        return 0.0

    def compute_loss(self, margins: FloatArray, calibration: float) -> FloatArray:
        log_probabilities = compute_log_probabilities(margins, calibration)
        return -log_probabilities[np.arange(len(margins)), self.values]


def _linearise_auc(
    positive: BoolArray, scores: FloatArray, column: int, strata: IntArray
) -> LinearisedMetric:
    """Return the one-vs-rest AUC of one score `column`, over pairs of rows of one stratum."""
    sides = []  # one side's rows, its sign, and the other side's sorted scores times that sign
    for stratum in np.unique(strata):
        cases, rest = (np.flatnonzero((strata == stratum) & side) for side in (positive, ~positive))
        if len(cases) and len(rest):
            sides.append((cases, 1, np.sort(scores[rest, column])))
            sides.append((rest, -1, np.sort(-scores[cases, column])))
    n_pairs = sum(len(rows) * len(reference) for rows, _, reference in sides) / 2

    def compute_concordance(new_scores: FloatArray) -> FloatArray:
        counts = np.zeros(new_scores.shape[:-1])
        for rows, sign, reference in sides:
            counts[..., rows] = count_lower_scores(reference, sign * new_scores[..., rows, column])
        return counts / (n_pairs or np.nan)

    auc = float(compute_concordance(scores)[positive].sum()) if n_pairs else np.nan
    # Centring on each stratum's own AUC would hide most of the variance of small strata.
    means = np.zeros(len(scores))
    for rows, _, reference in sides:
        means[rows] = auc * len(reference) / n_pairs
    return LinearisedMetric(
        auc, lambda new, _: compute_concordance(new) - means, transform_auc_interval
    )


def transform_auc_interval(auc: float, steps: FloatArray) -> FloatArray:
    """Return Wilson's interval at the effective sample size that the half-width implies."""
    if not (0 < auc < 1 and steps[1]):
        return np.clip(auc + steps, 0, 1)
    # Without the clip, an AUC next to 0 or 1 would imply a sample size of less than one subject.
    rate = np.clip(auc, min(steps[1] / 4, 0.5), max(1 - steps[1] / 4, 0.5))
    return np.array(compute_wilson_interval(auc, rate * (1 - rate) * (Z_95 / steps[1]) ** 2))


def compute_otsu_thresholds(scores: FloatArray) -> FloatArray:
    """Return the threshold that maximises between-group variance, for each row of `scores`."""
    ordered = np.sort(scores, axis=1)
    n_rows = ordered.shape[1]
    n_below = np.arange(1, n_rows)
    excess = np.cumsum(ordered - ordered.mean(axis=1, keepdims=True), axis=1)[:, :-1]
    cut = np.argmax(excess**2 / (n_below * (n_rows - n_below)), axis=1)
    candidates = np.arange(len(ordered))
    return (ordered[candidates, cut] + ordered[candidates, cut + 1]) / 2
