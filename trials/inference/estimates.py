"""Variances, confidence intervals and verdicts for nested metrics and for gains between methods.

Subject i trains the model that scores j, and j the one that scores i, so their terms in the metric
covary. The inner scores measure this: in fold i, they are all other subjects' scores without i.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from trials.dataset import FloatArray, IntArray
from trials.inference.intervals import ALPHA, Z_95
from trials.inference.tails import HALF_WIDTH_FACTOR
from trials.model_selection.selection import HeldOutScores
from trials.model_selection.splits import index_subjects, sum_by_subject
from trials.targets.base import IntervalTransform, LinearisedMetric, Target

HELPS, NO_USEFUL_GAIN, UNDECIDED = "helps", "no useful gain", "undecided"
TAIL_PROBABILITY = ALPHA / 2
POWER = 0.8
# Two methods can agree closely in one cohort by chance, so a sample size assumes no more than this.
MAX_PLANNING_CORRELATION = 0.8


@dataclass(frozen=True)
class MetricEstimate:
    """A nested metric and its variance terms. The difference of two estimates a paired gain."""

    value: float
    influence: FloatArray  # (n_subjects,) contributions to the metric, with the models fixed
    # (n_folds, n_folds): entry (i, j) is the change in fold j's influence from training on fold i.
    refit_influence: FloatArray
    site_jackknife: FloatArray  # (n_sites,) the metric without each site, if sites were held out
    transform_interval: IntervalTransform = np.add  # the default is a symmetric interval
    by_class: tuple[MetricEstimate, ...] = ()  # the one-vs-rest terms of a macro average
    tail_weight: float = 0.0  # see `trials.inference.tails`
    operand_variance: float = 0.0  # of a difference: the sum of its operands' `fixed_variance`

    def __sub__(self, other: MetricEstimate) -> MetricEstimate:
        terms = ("value", "influence", "refit_influence", "site_jackknife")
        return replace(
            MetricEstimate(*(getattr(self, term) - getattr(other, term) for term in terms)),
            tail_weight=max(self.tail_weight, other.tail_weight),
            operand_variance=self.fixed_variance + other.fixed_variance,
        )

    @property
    def fixed_variance(self) -> float:
        """The variance with the models held fixed. For an AUC, it is DeLong's."""
        return float(self.influence @ self.influence) / (1 - 2 / len(self.influence))

    @property
    def refit_variance(self) -> float:
        return float(np.vdot(self.refit_influence, self.refit_influence.T))

    @property
    def site_variance(self) -> float:
        """The leave-one-site-out jackknife variance."""
        n_sites = len(self.site_jackknife)
        return float((n_sites - 1) * self.site_jackknife.var()) if n_sites else 0.0

    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval, on the metric's variance-stabilising scale."""
        steps = compute_half_width(self) * np.array([-1, 1])
        with np.errstate(all="ignore"):
            bounds = self.transform_interval(self.value, steps)
        low, high = np.where(np.isfinite(bounds), bounds, self.value)
        return float(low), float(high)


def estimate_metrics(
    held_out: HeldOutScores,
    target: Target,
    subjects: IntArray,
    within: IntArray | None = None,
    by_site: bool = False,
) -> dict[str, MetricEstimate]:
    """Return an estimate of each of the target's metrics, from splits that test every row once.

    Given the stratum codes `within`, rows are compared only within one. `by_site` says that each
    split holds out one site.
    """
    scores, offsets = held_out.sort_by_row()
    splits = held_out.splits
    inner_scores = np.tile(scores, (len(splits), 1, 1))
    inner_offsets = np.tile(offsets, (len(splits), 1))
    for index, (split, selection) in enumerate(zip(splits, held_out.selections, strict=True)):
        inner_scores[index, split.train] = selection.inner_scores
        inner_offsets[index, split.train] = selection.offset
    starts = np.cumsum([0, *(len(split.test) for split in splits[:-1])])
    tail_weight = target.estimate_tail_weight(scores, offsets, len(np.unique(subjects)))

    def linearise_without(split_rows: IntArray) -> dict[str, LinearisedMetric]:
        rows = np.delete(np.arange(len(scores)), split_rows)
        strata = None if within is None else within[rows]
        return target.take(rows).linearise_metrics(scores[rows], offsets[rows], strata)

    def build_estimate(
        metric: LinearisedMetric, jackknife: Sequence[LinearisedMetric]
    ) -> MetricEstimate:
        influence = metric.influence(scores, offsets)
        change = influence - metric.influence(inner_scores, inner_offsets)
        refit_influence = np.add.reduceat(change[:, held_out.rows], starts, axis=1)
        np.fill_diagonal(refit_influence, 0)
        (by_subject,) = sum_by_subject(influence[None], index_subjects(subjects))
        # A replicate in which no stratum has rows to compare is uninformative.
        values = np.nan_to_num([replicate.value for replicate in jackknife], nan=target.chance)
        by_class = tuple(
            build_estimate(term, [replicate.by_class[label] for replicate in jackknife])
            for label, term in enumerate(metric.by_class)
        )
        return MetricEstimate(
            metric.value,
            by_subject,
            refit_influence,
            values,
            metric.transform_interval,
            by_class,
            tail_weight,
        )

    replicates = [linearise_without(split.test) for split in splits if by_site]
    return {
        name: build_estimate(metric, [replicate[name] for replicate in replicates])
        for name, metric in target.linearise_metrics(scores, offsets, within).items()
    }


def compute_half_width(estimate: MetricEstimate, tail: float = TAIL_PROBABILITY) -> float:
    """Return the half-width of a symmetric t interval, by subjects or by sites if that is wider."""
    variance = estimate.fixed_variance + max(0.0, estimate.refit_variance)
    by_subject = scipy.special.stdtrit(len(estimate.influence) - 2, 1 - tail) * np.sqrt(variance)
    if not estimate.site_variance:
        return float(by_subject)
    quantile = scipy.special.stdtrit(len(estimate.site_jackknife) - 1, 1 - tail)
    return float(np.maximum(by_subject, quantile * np.sqrt(estimate.site_variance)))


def widen_upper_bound(value: float, high: float, n_smallest: float) -> float:
    """Return `high` with two subjects' fraction of the smallest class added in quadrature.

    A rare subtype is misclassified whenever one of its few subjects is held out, although the
    final model has learned it. The held-out scores cannot measure this pessimistic bias.
    """
    return value + float(np.hypot(high - value, 2 / n_smallest))


@dataclass(frozen=True)
class GainEstimate:
    """The difference between two methods' metrics, with the terms of its confidence interval."""

    value: float
    sampling_half_width: float  # estimated from the scores; proportional to 1 / √n_subjects
    n_subjects: int
    n_smallest: (
        float  # size of the smallest class; models that agree may differ on one more subject
    )
    needs_sites: bool = False  # between-site variance dominates, so more subjects do not help
    planning_half_width: float = np.nan  # a stabler estimate, to extrapolate to larger cohorts

    @classmethod
    def from_difference(
        cls, difference: MetricEstimate, n_smallest: int, n_main: int = 1
    ) -> GainEstimate:
        """Use a 95% interval, widened so that `n_main` one-sided comparisons keep a 5% error."""
        tail = min(TAIL_PROBABILITY, ALPHA / n_main)
        half_width = compute_half_width(difference, tail)
        by_subject = compute_half_width(replace(difference, site_jackknife=np.zeros(0)), tail)
        n_subjects = len(difference.influence)
        # The refit variance is omitted: it is noisy, and its share falls as the cohort grows.
        minimum = (1 - MAX_PLANNING_CORRELATION) * difference.operand_variance
        error = np.sqrt(max(difference.fixed_variance, minimum))
        return cls(
            difference.value,
            half_width * (1 + HALF_WIDTH_FACTOR * difference.tail_weight),
            n_subjects,
            n_smallest,
            needs_sites=half_width > by_subject,
            planning_half_width=float(scipy.special.ndtri(1 - tail) * error),
        )

    @property
    def low(self) -> float:
        return float(np.maximum(self.value - self._half_width, min(-1.0, self.value)))

    @property
    def high(self) -> float:
        # A gain due to a few subjects behaves like a count, whose variance grows with its mean.
        skew = np.clip(self.value, 0, self._half_width) / 2
        high = widen_upper_bound(self.value, self.value + self._half_width, self.n_smallest) + skew
        return float(np.minimum(high, max(1.0, self.value)))

    def get_verdict(self, margin: float) -> str:
        return NO_USEFUL_GAIN if self.high < margin else HELPS if self.low > 0 else UNDECIDED

    def estimate_required_subjects(self, margin: float) -> float:
        """Return the total sample size that tells a gain of `margin` from 0 with 80% power, or NaN.

        It ignores `value`, which is mostly noise while the verdict is undecided. It is at least
        twice `n_subjects`: if those nearly have that power, the gain may lie between the two.
        """
        if self.needs_sites or margin <= 0 or not np.isfinite(self.sampling_half_width):
            return np.nan
        half_width = self.planning_half_width * (1 + scipy.special.ndtri(POWER) / Z_95)
        # With f times the subjects, the squared upper bound of a gain of 0 is a / f + b / f².
        a, b = half_width**2, (1**2 + 2**2) / self.n_smallest**2
        factor = (a + np.sqrt(a**2 + 4 * b * margin**2)) / (2 * margin**2)
        return float(f"{self.n_subjects * max(factor, 2):.2g}")

    @property
    def _half_width(self) -> float:
        return float(np.hypot(self.sampling_half_width, 1 / self.n_smallest))
