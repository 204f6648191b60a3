"""A regression target, such as age or a clinical score, evaluated by R²."""

from dataclasses import dataclass

import numpy as np
import scipy

from trials.dataset import FloatArray, IntArray
from trials.inference.intervals import (
    MIN_REGRESSION_SUBJECTS,
    compute_wilson_interval,
    flatten_bounds,
)
from trials.inference.tails import compute_tail_weight, widen_for_tails
from trials.model_selection.splits import index_subjects
from trials.targets.base import HIDDEN_LABEL, LinearisedMetric, Target

N_STRATA, ROWS_PER_STRATUM = 4, 20
PREDICTION_INTERVAL_COVERAGE = 0.9


@dataclass(frozen=True)
class RegressionTarget(Target):
    """A score is the prediction minus the mean target of the model's training rows.

    That mean falls when a high value is left out, which would give noise a correlation near −1. So
    r is computed from the scores, and the offset restores the mean for predictions.
    """

    target_type = "regression"
    metric = "r2"
    metric_title = "R²"
    chance = 0.0
    temperature = 0.4
    weight_without_evidence = 0.0
    scores_have_units = True

    @property
    def n_scores(self) -> int:
        return 1

    @property
    def strata(self) -> IntArray:
        n_strata = np.clip(len(self.values) // ROWS_PER_STRATUM, 1, N_STRATA)
        cuts = np.quantile(self.values, np.arange(1, n_strata) / n_strata)
        return np.unique(cuts.searchsorted(self.values), return_inverse=True)[1]

    @property
    def score_unit(self) -> float:
        return float(self._centered.std()) or 1.0

    @property
    def score_baseline(self) -> float:
        return float(self.values.mean())

    def get_pair_labels(self, hidden: np.ndarray | bool = False) -> IntArray:
        """Return 0 for the lowest tertile, 1 for the highest, and -1 for the other rows."""
        visible = ~np.broadcast_to(hidden, len(self.values))
        low, high = np.quantile(self.values[visible], [1 / 3, 2 / 3])
        if low == high:  # most rows have the same value
            return np.where(visible, self.values > self.values[visible].mean(), HIDDEN_LABEL)
        is_extreme = (self.values <= low) | (self.values >= high)
        return np.where(visible & is_extreme, self.values >= high, HIDDEN_LABEL)

    def compute_responses(self) -> tuple[FloatArray, FloatArray]:
        return self._centered[:, None], np.full(len(self.values), 1 / len(self.values))

    def score_candidates(self, scores: FloatArray) -> tuple[FloatArray, FloatArray]:
        centered = self._centered
        errors = (scores[:, :, 0] - centered) ** 2 / (centered @ centered or np.inf)
        return 1 - errors.sum(axis=1), errors.mean(axis=1, keepdims=True) - errors

    def compute_scale(self, std: FloatArray) -> FloatArray:
        return np.ones_like(std)

    def compute_offsets(self, scores: FloatArray, otsu: bool) -> FloatArray:
        return np.full(len(scores), self.values.mean())

    def predict(self, scores: FloatArray, offsets: FloatArray | float) -> FloatArray:
        return scores[..., 0] + offsets

    def compute_metrics(self, scores: FloatArray, offsets: FloatArray | float) -> dict[str, float]:
        metrics = self.linearise_metrics(scores, np.broadcast_to(offsets, len(scores)))
        return {name: metric.value for name, metric in metrics.items()}

    def linearise_metrics(
        self, scores: FloatArray, offsets: FloatArray, within: IntArray | None = None
    ) -> dict[str, LinearisedMetric]:
        def center(values: FloatArray) -> FloatArray:
            if within is None:
                return values - values.mean()
            return values - (np.bincount(within, values) / np.bincount(within).clip(1))[within]

        y_true, y_score = center(self.values), center(scores[:, 0])
        true_squares, score_squares = y_true @ y_true or np.nan, y_score @ y_score
        errors = self.predict(scores, offsets) - self.values
        # Within strata, each one's mean error is removed, so its level neither helps nor hurts.
        n_means = 0 if within is None else len(np.unique(within)) - 1
        inflation = np.sqrt(len(errors) / (len(errors) - n_means))  # for those degrees of freedom
        stratum_errors = 0 if within is None else errors - center(errors)

        def compute_errors(new_scores: FloatArray, new_offsets: FloatArray) -> FloatArray:
            return self.predict(new_scores, new_offsets) - self.values - stratum_errors

        def compute_r_influence(new_scores: FloatArray, _: FloatArray) -> FloatArray:
            x = (new_scores[..., 0] - scores[:, 0] + y_score) / np.sqrt(score_squares or np.inf)
            y = y_true / np.sqrt(true_squares)
            return x * y - r * (x**2 + y**2) / 2

        unexplained = ((errors - stratum_errors) ** 2).sum() / true_squares
        mae = np.abs(errors - stratum_errors).mean()
        r = y_true @ y_score / np.sqrt(true_squares * score_squares) if score_squares else 0.0
        # The intervals are symmetric in log(1 − R²), log(MAE) and Fisher's z.
        return {
            "r2": LinearisedMetric(
                float(1 - unexplained),
                lambda *new: (
                    inflation * (unexplained * y_true**2 - compute_errors(*new) ** 2) / true_squares
                ),
                lambda value, steps: 1 - (1 - value) * np.exp(-steps / (1 - value)),
            ),
            "mae": LinearisedMetric(
                float(mae),
                lambda *new: (np.abs(compute_errors(*new)) - mae) / len(scores),
                lambda value, steps: value * np.exp(steps / value),
            ),
            "r": LinearisedMetric(
                float(r),
                compute_r_influence,
                lambda value, steps: np.tanh(np.arctanh(value) + steps / (1 - value**2)),
            ),
        }

    def estimate_tail_weight(
        self, scores: FloatArray, offsets: FloatArray, n_subjects: int
    ) -> float:
        errors = self.predict(scores, offsets) - self.values
        return compute_tail_weight(self.values, errors, n_subjects)

    def validate_predictions(
        self, subjects: IntArray, predicted: np.ndarray, outputs: FloatArray
    ) -> dict[str, float]:
        """`outputs` are the lower and upper bounds of the prediction intervals.

        The confidence intervals are a jackknife over subjects on unbounded scales: log(1 − R²),
        log(MAE) and Fisher's z, widened for heavy tails. An undefined metric, such as r of a
        constant, is NaN.
        """
        subject_indices = index_subjects(subjects)
        n_subjects, errors = int(subject_indices.max()) + 1, predicted - self.values
        coverage = ((outputs[:, 0] <= self.values) & (self.values <= outputs[:, 1])).mean()
        # Subtracting the first value makes a constant exactly 0.
        x, y = predicted - predicted[0], self.values - self.values[0]
        terms = (np.ones(len(y)), x, y, x * x, y * y, x * y, errors**2, np.abs(errors))
        by_subject = np.array([np.bincount(subject_indices, term) for term in terms])
        # Column 0 sums over all subjects, and each later column leaves one subject out.
        sums = by_subject.sum(axis=1)[:, None] - np.pad(by_subject, ((0, 0), (1, 0)))
        n, sx, sy, xx, yy, xy, squared, absolute = sums

        def add_bounds(values: FloatArray) -> FloatArray:
            if n_subjects < MIN_REGRESSION_SUBJECTS or not np.isfinite(values).all():
                return np.array([values[0], np.nan, np.nan])
            error = np.sqrt((n_subjects - 1) * values[1:].var())
            half_width = scipy.stats.t.ppf(0.975, n_subjects - 1) * error
            return values[0] + half_width * np.array([0, -1, 1])

        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            total = np.where(yy > sy**2 / n, yy - sy**2 / n, np.nan)
            r = (xy - sx * sy / n) / np.sqrt((xx - sx**2 / n) * total)
            estimates = {
                "r2": 1 - np.exp(-add_bounds(-np.log(squared / total))),
                "mae": np.exp(add_bounds(np.log(absolute / n))),
                "r": np.tanh(add_bounds(np.arctanh(r.clip(-1, 1)))),
            }
            tail_weight = compute_tail_weight(self.values, errors, n_subjects)
            for name, (value, low, high) in estimates.items():
                estimates[name][1:] = widen_for_tails(name, value, low, high, tail_weight)
            estimates["coverage"] = np.array(
                [coverage, *compute_wilson_interval(coverage, n_subjects)]
            )
        return flatten_bounds(estimates)

    def fit_calibration(self, margins: FloatArray) -> float:
        """Return the half-width of a 90% prediction interval: a conformal quantile of errors."""
        errors = np.sort(np.abs(margins[:, 0] - self.values))
        rank = int(np.ceil(PREDICTION_INTERVAL_COVERAGE * (len(errors) + 1)))
        return float(errors[min(rank, len(errors)) - 1])

    def fit_null_calibration(self) -> float:
        return self.fit_calibration(np.full((len(self.values), 1), self.values.mean()))

    def compute_loss(self, margins: FloatArray, calibration: float) -> FloatArray:
        return np.abs(margins[:, 0] - self.values)

    def fit_bias_line(self, predicted: FloatArray) -> tuple[float, float]:
        """Return the intercept and slope of the held-out errors against the true values.

        Predictions regress to the mean, so young subjects are predicted older and old subjects
        younger. The brain-age gap is the error minus this line.
        """
        errors = predicted - self.values
        slope = errors @ self._centered / (self._centered @ self._centered or np.inf)
        return float(errors.mean() - slope * self.values.mean()), float(slope)

    @property
    def _centered(self) -> FloatArray:
        shifted = self.values - self.values[0]  # exact for a constant, unlike its mean
        return shifted - shifted.mean()
