"""Classification metrics: AUC, confusion rates, ROC curves and probability calibration.

With two classes, a metric is that of class 1; with more, it is the one-vs-rest macro average.
Metrics count rows. The calibration slope is fitted with equal class weights, and Bayes's rule then
moves the probabilities to a prevalence: an array of each class's fraction, shape (n_classes,).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy

from embeddings.compilation import compile_kernel
from trials.dataset import BoolArray, FloatArray, IntArray


def compute_auc(labels: IntArray, scores: FloatArray) -> float:
    """Return the AUC of `scores` (n_rows, n_scores). It is never flipped; a tie counts one half."""
    return float(compute_auc_and_influence(labels, scores[None])[0][0])


def compute_auc_and_influence(
    labels: IntArray, scores: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the AUCs (n_candidates,) and the rows' influence on them (n_candidates, n_rows)."""
    aucs, influence = np.zeros(len(scores)), np.zeros(scores.shape[:2])
    for column, label in enumerate(get_scored_classes(scores.shape[2])):
        values = np.ascontiguousarray(scores[:, :, column])
        _accumulate_auc(values, values.argsort(axis=1), labels == label, aucs, influence)
    return aucs / scores.shape[2], influence / scores.shape[2]


def compute_weighted_auc(
    labels: IntArray, scores: FloatArray, counts: np.ndarray, units: IntArray
) -> FloatArray:
    """Return the AUC of each draw in `counts` (n_units, n_draws). `units` maps rows to units."""
    aucs = [
        _compute_mann_whitney(
            np.ascontiguousarray(values), values.argsort(), labels == label, counts, units
        )
        for values, label in zip(scores.T, get_scored_classes(scores.shape[1]), strict=True)
    ]
    return np.mean(aucs, axis=0)


def count_lower_scores(sorted_reference: FloatArray, scores: FloatArray) -> FloatArray:
    """Return the number of reference scores below each of `scores`. A tie counts one half."""
    return (
        sorted_reference.searchsorted(scores) + sorted_reference.searchsorted(scores, "right")
    ) / 2


def compute_placement_values(scores: FloatArray, members: BoolArray) -> FloatArray:
    """Return DeLong's placement values: each member's fraction of lower-scoring non-members."""
    reference = np.sort(scores[~members])
    return count_lower_scores(reference, scores[members]) / len(reference)


def get_scored_classes(n_scores: int) -> range:
    """Return the class of each score column."""
    return range(1, 2) if n_scores == 1 else range(n_scores)


@compile_kernel()
def _accumulate_auc(
    scores: FloatArray,
    orders: IntArray,
    positive: BoolArray,
    aucs: FloatArray,
    influence: FloatArray,
) -> None:
    """Add each AUC to `aucs`, and (placement value − AUC) / class size to `influence`."""
    n_rows, n_positive = len(positive), positive.sum()
    n_negative = n_rows - n_positive
    if n_positive == 0 or n_negative == 0:
        aucs += 0.5
        return
    concordant = np.empty(n_rows)
    for candidate in range(len(scores)):
        values, order = scores[candidate], orders[candidate]
        start = positives_below = 0
        n_concordant = 0.0
        while start < n_rows:
            stop, tied_positives = start + 1, int(positive[order[start]])
            while stop < n_rows and values[order[stop]] == values[order[start]]:
                tied_positives += positive[order[stop]]
                stop += 1
            per_positive = start - positives_below + (stop - start - tied_positives) / 2
            per_negative = n_positive - positives_below - tied_positives / 2
            for index in range(start, stop):
                concordant[order[index]] = per_positive if positive[order[index]] else per_negative
            n_concordant += tied_positives * per_positive
            start, positives_below = stop, positives_below + tied_positives
        auc = n_concordant / (n_positive * n_negative)
        aucs[candidate] += auc
        for row in range(n_rows):
            n_pairs = n_negative if positive[row] else n_positive
            influence[candidate, row] += (concordant[row] - auc * n_pairs) / (
                n_positive * n_negative
            )


@compile_kernel()
def _compute_mann_whitney(
    scores: FloatArray, order: IntArray, positive: BoolArray, counts: np.ndarray, units: IntArray
) -> FloatArray:
    """Return Σ wᵢ wⱼ ([sᵢ > sⱼ] + [sᵢ = sⱼ] / 2) / Σ wᵢ wⱼ over positive i and negative j.

    The draws are the inner loop, so that it is vectorised.
    """
    n_rows, n_draws = len(order), counts.shape[1]
    concordant, positives, negatives = np.zeros(n_draws), np.zeros(n_draws), np.zeros(n_draws)
    start = 0
    while start < n_rows:
        stop = start + 1
        while stop < n_rows and scores[order[stop]] == scores[order[start]]:
            stop += 1
        # Add half of the tied negatives' weight before the positives, and half after.
        for phase in range(3):
            for index in range(start, stop):
                weights = counts[units[order[index]]]
                if phase == 1 and positive[order[index]]:
                    for draw in range(n_draws):
                        concordant[draw] += weights[draw] * negatives[draw]
                        positives[draw] += weights[draw]
                elif phase != 1 and not positive[order[index]]:
                    for draw in range(n_draws):
                        negatives[draw] += weights[draw] * 0.5
        start = stop
    for draw in range(n_draws):
        n_pairs = positives[draw] * negatives[draw]
        concordant[draw] = concordant[draw] / n_pairs if n_pairs else 0.5
    return concordant


@dataclass(frozen=True)
class ClassificationMetrics:
    auc: float
    accuracy: float
    balanced_accuracy: float
    sensitivity: float
    specificity: float


def compute_classification_metrics(
    labels: IntArray, scores: FloatArray, predicted: IntArray
) -> ClassificationMetrics:
    n_scores = scores.shape[1]
    counts = compute_confusion_matrix(labels, predicted, max(2, n_scores))
    n_true, n_predicted, n_correct = counts.sum(axis=1), counts.sum(axis=0), counts.diagonal()
    recall = n_correct / n_true
    specificity = 1 - (n_predicted - n_correct) / (len(labels) - n_true)
    scored = list(get_scored_classes(n_scores))
    return ClassificationMetrics(
        auc=compute_auc(labels, scores),
        accuracy=float(n_correct.sum() / len(labels)),
        balanced_accuracy=float(recall.mean()),
        sensitivity=float(recall[scored].mean()),
        specificity=float(specificity[scored].mean()),
    )


def predict_classes(scores: FloatArray, offset: float | FloatArray) -> IntArray:
    if scores.shape[1] == 1:
        return (scores[:, 0] > -offset).astype(np.int64)
    return scores.argmax(axis=1)


def compute_confusion_matrix(labels: IntArray, predicted: IntArray, n_classes: int) -> IntArray:
    """Return counts by true class (rows) and predicted class (columns)."""
    cells = np.bincount(labels * n_classes + predicted, minlength=n_classes**2)
    return cells.reshape(n_classes, n_classes)


def iter_roc_curves(
    labels: IntArray, scores: FloatArray
) -> Iterator[tuple[int, FloatArray, FloatArray]]:
    """Yield each scored class with its false and true positive rates at every distinct score.

    A class with no rows, or with all rows, has no curve.
    """
    from sklearn.metrics import roc_curve  # slow to import, and no trial needs it

    for column, label in enumerate(get_scored_classes(scores.shape[1])):
        positive = labels == label
        if positive.any() and not positive.all():
            fpr, tpr, _ = roc_curve(positive, scores[:, column], drop_intermediate=False)
            yield label, fpr, tpr


MAX_SLOPE = 50.0
_MAX_STEPS, _TOLERANCE = 60, 1e-9
_SUBJECTS_PER_BIN, _MIN_BINS, _MAX_BINS = 30, 3, 10


def compute_log_probabilities(margins: FloatArray, slope: float | FloatArray) -> FloatArray:
    """Return log-probabilities (n_rows, n_classes) for equally common classes.

    `slope` is a scalar or (n_rows, 1). There is no intercept, so the most probable class is
    always the predicted one.
    """
    logits = slope * _expand_binary_margins(margins)
    return logits - reduce(np.logaddexp, logits.T)[:, None]


def compute_probabilities(
    margins: FloatArray, slope: float | FloatArray, prevalence: FloatArray
) -> FloatArray:
    """Return the probabilities (n_rows, n_classes) in a population of that `prevalence`."""
    logits = slope * _expand_binary_margins(margins) + np.log(prevalence / prevalence.max())
    return np.exp(compute_log_probabilities(logits, 1.0))


def compute_prevalence(labels: IntArray, subjects: np.ndarray) -> FloatArray:
    """Return each class's fraction of the subjects. A subject's rows share a weight of 1."""
    _, codes, row_counts = np.unique(subjects, return_inverse=True, return_counts=True)
    return np.bincount(labels, 1 / row_counts[codes]) / len(row_counts)


def fit_calibration_slope(margins: FloatArray, labels: IntArray) -> float:
    return float(fit_calibration_slopes(margins[None], labels, np.ones((1, len(labels)), bool))[0])


def fit_calibration_slopes(margins: FloatArray, labels: IntArray, used: BoolArray) -> FloatArray:
    """Return the slopes (n_fits,) that minimise the log loss on each fit's `used` rows.

    `margins` is (n_fits, n_rows, n_scores). Labels are smoothed as in Platt scaling, since
    separable classes would otherwise give probabilities of 0 and 1.
    """
    margins = np.moveaxis(_expand_binary_margins(margins), 2, 0)
    margins = np.ascontiguousarray(margins - margins.max(axis=0))
    members = labels == np.arange(len(margins))[:, None]
    sizes = (used.astype(float) @ members.T)[:, labels]
    weights = used / sizes.clip(1)
    smoothed = (margins * (members[:, None] * sizes + 1)).sum(axis=0) / (sizes + len(margins))
    slopes, low, high = np.zeros(len(used)), np.zeros(len(used)), np.full(len(used), np.inf)
    for _ in range(_MAX_STEPS):
        terms = np.exp(slopes[:, None] * margins)
        terms *= margins / terms.sum(axis=0)
        expected = terms.sum(axis=0)
        gradient = (weights * (expected - smoothed)).sum(axis=1)
        curvature = (weights * ((terms * margins).sum(axis=0) - expected**2)).sum(axis=1)
        low, high = np.where(gradient < 0, slopes, low), np.where(gradient > 0, slopes, high)
        # Take a Newton step, or bisect if that would leave the bracket.
        steps = (slopes - gradient / curvature.clip(1e-12)).clip(0, MAX_SLOPE)
        steps = np.where((low <= steps) & (steps <= high), steps, (low + high) / 2)
        slopes, change = steps, np.abs(steps - slopes).max()
        if change < _TOLERANCE:
            break
    return np.where(slopes > _TOLERANCE, slopes, 0.0)


def compute_calibration_metrics(
    probabilities: FloatArray, labels: IntArray, prevalence: FloatArray
) -> dict[str, float]:
    """Return the Brier score and the calibration slope and intercept at `prevalence`."""
    weights, by_class = _compute_row_weights(labels, prevalence), []
    weights /= weights.sum()
    for label in _get_assessed_classes(probabilities):
        predicted, observed = probabilities[:, label], labels == label
        logits = scipy.special.logit(predicted.clip(1e-12, 1 - 1e-12))
        ones = np.ones((len(labels), 1))
        slope = np.nan
        if _has_overlap(logits[observed], logits[~observed]):
            slope = _fit_logistic(np.column_stack([ones, logits]), 0.0, observed, weights)[1]
        (intercept,) = _fit_logistic(ones, logits, observed, weights)
        by_class.append((weights @ (predicted - observed) ** 2, slope, intercept))
    names = ("brier", "calibration_slope", "calibration_intercept")
    return dict(zip(names, np.mean(by_class, axis=0).tolist(), strict=True))


def compute_reliability_curve(
    probabilities: FloatArray, labels: IntArray, prevalence: FloatArray, n_subjects: int
) -> list[tuple[int, float, float]]:
    """Return (class, mean probability, observed frequency) for bins of equal total weight."""
    weights, points = _compute_row_weights(labels, prevalence), []
    n_bins = int(np.clip(n_subjects // _SUBJECTS_PER_BIN, _MIN_BINS, _MAX_BINS))
    for label in _get_assessed_classes(probabilities):
        predicted, cuts = probabilities[:, label], np.arange(1, n_bins) / n_bins
        edges = np.quantile(predicted, cuts, weights=weights, method="inverted_cdf")
        _, bins = np.unique(
            np.searchsorted(edges, predicted), return_inverse=True
        )  # ties share a bin
        means = (
            np.bincount(bins, weights * values) / np.bincount(bins, weights)
            for values in (predicted, labels == label)
        )
        points += [(label, mean, frequency) for mean, frequency in zip(*means, strict=True)]
    return points


def _compute_row_weights(labels: IntArray, prevalence: FloatArray) -> FloatArray:
    """Return weights, shape (n_rows,), whose sum in each class is proportional to `prevalence`."""
    return (prevalence / prevalence.max())[labels] / np.bincount(labels)[labels]


def _expand_binary_margins(margins: FloatArray) -> FloatArray:
    if margins.shape[-1] > 1:
        return margins
    return np.concatenate([np.zeros_like(margins), margins], axis=-1)


def _get_assessed_classes(probabilities: FloatArray) -> range:
    n_classes = probabilities.shape[1]
    return get_scored_classes(1 if n_classes == 2 else n_classes)


def _has_overlap(first: FloatArray, second: FloatArray) -> bool:
    """Return whether the ranges overlap. If not, the logistic likelihood has no maximum."""
    return bool(first.min() < second.max() and second.min() < first.max())


def _fit_logistic(
    design: FloatArray, offset: FloatArray | float, observed: BoolArray, weights: FloatArray
) -> FloatArray:
    """Return weighted logistic regression coefficients, by Newton's method with step halving."""

    def compute_loss(coefficients: FloatArray) -> float:
        logits = design @ coefficients + offset
        return float(weights @ (np.logaddexp(0, logits) - observed * logits))

    solution = np.zeros(design.shape[1])
    for _ in range(_MAX_STEPS):
        fitted = scipy.special.expit(design @ solution + offset)
        hessian = design.T * (weights * fitted * (1 - fitted)) @ design
        step = np.linalg.lstsq(hessian, design.T @ (weights * (observed - fitted)))[0]
        while np.abs(step).max() >= _TOLERANCE and compute_loss(solution + step) > compute_loss(
            solution
        ):
            step /= 2
        solution += step
        if np.abs(step).max() < _TOLERANCE:
            break
    return solution
