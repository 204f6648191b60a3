"""Confidence intervals (95%) and hypothesis tests that treat the scores as fixed."""

from collections.abc import Mapping

import numpy as np
import scipy

from trials.dataset import FloatArray, IntArray
from trials.inference.metrics import (
    compute_auc,
    compute_placement_values,
    compute_weighted_auc,
    get_scored_classes,
)
from trials.model_selection.splits import SubjectIndex, create_rng, index_subjects

ALPHA, Z_95 = 0.05, 1.96
N_BOOTSTRAP_DRAWS = 2000
MAX_BOOTSTRAP_UNITS = 2000  # per class; grouping then adds about as much noise as the draws do
MIN_SUBJECTS_PER_CLASS = 2  # for an external AUC
MIN_REGRESSION_SUBJECTS = 5  # for an external interval


class SubjectBootstrap:
    """A bootstrap of whole subjects, stratified by class. All methods share one set of draws.

    A large class is partitioned at random into groups, which are resampled whole. Sums over groups
    vary as sums over their subjects do, and the draws' memory does not grow with the cohort.
    """

    def __init__(self, labels: IntArray, subjects: IntArray, seed: int) -> None:
        index = SubjectIndex.from_rows(subjects, labels)
        rng = create_rng(seed, subjects, "bootstrap")
        units, counts, n_units = np.empty(len(index.strata), np.int64), [], 0
        for members in index.group_by_stratum():
            size = min(len(members), MAX_BOOTSTRAP_UNITS)
            shuffled = members if size == len(members) else rng.permutation(members)
            units[shuffled] = n_units + np.arange(len(shuffled)) % size
            draws = rng.multinomial(size, np.full(size, 1 / size), N_BOOTSTRAP_DRAWS)
            counts.append(draws.astype(np.uint8))
            n_units += size
        self._labels, self._units = labels, units[index.row_subjects]
        self._counts = np.ascontiguousarray(np.hstack(counts).T)

    def resample_auc(self, scores: FloatArray) -> FloatArray:
        """Return the AUC of `scores` in each draw, shape (N_BOOTSTRAP_DRAWS,)."""
        return compute_weighted_auc(self._labels, scores, self._counts, self._units)


def compute_percentile_interval(draws: FloatArray) -> tuple[float, float]:
    """Return the interval that papers usually report. It is too narrow after cross-validation."""
    low, high = np.quantile(draws, [0.025, 0.975])
    return float(low), float(high)


def compute_newcombe_interval(
    auc: float, n_class: IntArray, n_rest: IntArray
) -> tuple[float, float]:
    """Return Newcombe's score interval, which needs only the sizes of each class and its rest.

    It is the minimum interval of an AUC: perfectly separated or tied scores show no variance.
    """
    clipped = min(max(auc, 1e-9), 1 - 1e-9)

    def compute_excess(value: float) -> float:
        shape = (1 - value) / (2 - value) + value / (1 + value)
        inflation = 1 + ((n_class + n_rest) / 2 - 1) * shape
        variance = value * (1 - value) * inflation / (n_class * n_rest)
        return abs(value - clipped) - Z_95 * np.sqrt(variance.mean() / max(1, len(n_class) - 1))

    low = scipy.optimize.brentq(compute_excess, 0, clipped)
    return low, scipy.optimize.brentq(compute_excess, clipped, 1)


def compute_wilson_interval(rate: float, count: float) -> tuple[float, float]:
    """Return Wilson's interval. Unlike SciPy's, it accepts a fractional `rate * count`."""
    denominator = 1 + Z_95**2 / count
    center = (rate + Z_95**2 / (2 * count)) / denominator
    half_width = Z_95 * np.sqrt(rate * (1 - rate) / count + Z_95**2 / (4 * count**2)) / denominator
    return max(float(center - half_width), 0.0), min(float(center + half_width), 1.0)


def compute_auc_with_bounds(labels: IntArray, subjects: IntArray, scores: FloatArray) -> FloatArray:
    """Return the AUC and its bounds on the logit scale, or NaN if a class is too small."""
    classes = range(max(2, scores.shape[1]))
    n_smallest = min(len(np.unique(subjects[labels == label])) for label in classes)
    if n_smallest < MIN_SUBJECTS_PER_CLASS:
        return np.full(3, np.nan)
    auc, variance = compute_auc(labels, scores), compute_auc_variance(labels, subjects, scores)
    if variance < np.finfo(np.float64).eps:
        # Perfect separation, or all scores tie. The variance of a proportion is an upper bound.
        return np.array([auc, *compute_wilson_interval(auc, n_smallest)])
    steps = Z_95 * np.sqrt(variance) / (auc * (1 - auc)) * np.array([-1, 1])
    return np.array([auc, *scipy.special.expit(scipy.special.logit(auc) + steps)])


def compute_auc_variance(labels: IntArray, subjects: IntArray, scores: FloatArray) -> float:
    """Return DeLong's variance, with each subject's rows summed (Obuchowski 1997)."""
    influence = np.zeros(len(labels))
    for column, label in enumerate(get_scored_classes(scores.shape[1])):
        for side, sign in ((labels == label, 1), (labels != label, -1)):
            placements = compute_placement_values(scores[:, column], side)
            n_subjects = len(np.unique(subjects[side]))
            correction = np.sqrt(n_subjects / (n_subjects - 1))
            influence[side] += sign * (placements - placements.mean()) / side.sum() * correction
    by_subject = np.bincount(index_subjects(subjects), influence)
    return float(by_subject @ by_subject) / scores.shape[1] ** 2


def flatten_bounds(estimates: Mapping[str, FloatArray]) -> dict[str, float]:
    """Return each (value, low, high) under the keys `<name>`, `<name>_low` and `<name>_high`."""
    return {
        name + suffix: float(value)
        for name, values in estimates.items()
        for suffix, value in zip(("", "_low", "_high"), values, strict=True)
    }


def compute_permutation_p_value(value: float, permuted: FloatArray) -> float:
    return float((1 + np.sum(permuted >= value - 1e-12)) / (1 + len(permuted)))


def compute_nadeau_bengio_p_value(gains: FloatArray, test_to_train: float) -> float:
    """Return the one-sided p-value for a positive mean gain over overlapping repeated splits."""
    if len(gains) < 2:
        return np.nan
    error = _compute_corrected_error(gains, test_to_train)
    if error < 1e-12:
        return 1.0  # identical gains give no estimate of the variance
    return float(scipy.special.stdtr(len(gains) - 1, -gains.mean() / error))


def compute_nadeau_bengio_interval(values: FloatArray, test_to_train: float) -> tuple[float, float]:
    if len(values) < 2:
        return np.nan, np.nan
    quantile = scipy.special.stdtrit(len(values) - 1, 1 - ALPHA / 2)
    half_width = quantile * _compute_corrected_error(values, test_to_train)
    return float(values.mean() - half_width), float(values.mean() + half_width)


def _compute_corrected_error(values: FloatArray, test_to_train: float) -> float:
    return float(np.sqrt((1 / len(values) + test_to_train) * values.var(ddof=1)))


def adjust_p_values_holm(p_values: FloatArray) -> FloatArray:
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)[np.argsort(order)]


def compute_bootstrap_p_value(gain: float, resampled_gains: FloatArray) -> float:
    """Return the two-sided p-value of a paired bootstrap, as R's pROC computes it."""
    return _compute_z_test_p_value(gain, float(resampled_gains.std(ddof=1)))


def compute_delong_p_value(labels: IntArray, first: FloatArray, second: FloatArray) -> float:
    """Return DeLong's two-sided p-value for two binary AUCs. Rows count as independent."""
    differences = [
        compute_placement_values(first, side) - compute_placement_values(second, side)
        for side in (labels == 1, labels != 1)
    ]
    variance = sum(values.var(ddof=1) / len(values) for values in differences)
    return _compute_z_test_p_value(float(differences[0].mean()), float(np.sqrt(variance)))


def _compute_z_test_p_value(difference: float, standard_error: float) -> float:
    if standard_error == 0:
        return float(difference == 0)
    return float(2 * scipy.special.ndtr(-abs(difference) / standard_error))
