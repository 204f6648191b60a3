"""Widen the confidence intervals of regression metrics when the target has heavy tails.

A sample that lacks the population's rare extreme values overstates R² and r, understates the MAE,
and understates the variance of all three. The kurtosis of the sample still shows the risk.
"""

import numpy as np

from trials.dataset import FloatArray

# Both factors multiply the tail weight, and were set by simulation.
HALF_WIDTH_FACTOR = 1.5
UNSEEN_ERROR_FACTOR = 10.0


def compute_tail_weight(values: FloatArray, errors: FloatArray, n_subjects: int) -> float:
    """Return log(1 + κ) / √n_subjects, for the larger excess kurtosis κ of `values` and `errors`.

    It is near 0 for Gaussian data. The logarithm limits the effect of an extreme value that is in
    the sample, since the variance already includes that one.
    """
    squares = (np.array([values - values.mean(), errors - errors.mean()])) ** 2
    shares = squares / np.maximum(squares.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    kurtosis = len(values) * (shares**2).sum(axis=1).max()
    return float(np.log1p(max(0.0, kurtosis - 3)) / np.sqrt(n_subjects))


def widen_for_tails(
    metric: str, value: float, low: float, high: float, tail_weight: float
) -> tuple[float, float]:
    """Return the interval (low, high) of `r2`, `r` or `mae`, widened for `tail_weight`.

    Both sides grow in proportion. The lower side of R² and r also gets, in quadrature, the loss
    from unseen extreme values that add equally to the residual and the total sum of squares.
    """
    below, above = np.array([value - low, high - value]) * (1 + HALF_WIDTH_FACTOR * tail_weight)
    if metric == "mae":
        return float(np.maximum(value - below, 0)), float(value + above)
    power, minimum = (2, -1.0) if metric == "r" else (1, -np.inf)
    explained = max(value, 0.0) ** power
    remaining = explained / (1 + UNSEEN_ERROR_FACTOR * tail_weight * (1 - explained))
    below = np.hypot(below, max(value, 0.0) - remaining ** (1 / power))
    return float(np.maximum(value - below, minimum)), float(np.minimum(value + above, 1))
