"""Tests of association between a column and the label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import chdtrc

from search.cohort.columns import BoolArray, FloatArray, TextArray, ValueArray, is_missing

_MIN_RATE_DIFFERENCE = 0.1  # between the rates of missing values on the two sides of a contrast
_MISSINGNESS_FDR = 0.02


@dataclass(frozen=True)
class LabelContrast:
    """A binary split of the label: one class against the rest, or high against low values."""

    rows: NDArray[np.int64]  # one per subject, because visits are not independent
    positive: BoolArray  # aligned with `rows`


class LabelAssociation(NamedTuple):
    auc: float = 0.5
    p_value: float = 1.0


def build_class_contrasts(subjects: TextArray, masks: Sequence[BoolArray]) -> list[LabelContrast]:
    """Return one contrast for two classes, or else a one-vs-rest contrast per class mask."""
    rows = np.flatnonzero(np.any(masks, axis=0))
    labels = np.argmax(masks, axis=0)[rows]
    first = ~pd.DataFrame({"subject": subjects[rows], "label": labels}).duplicated().to_numpy()
    sides = [masks[-1]] if len(masks) == 2 else masks
    return [LabelContrast(rows[first], side[rows[first]]) for side in sides]


def build_quantile_contrasts(subjects: TextArray, values: FloatArray) -> list[LabelContrast]:
    """Return the contrasts of `values` at their median and at both outer quartiles."""
    rows = np.flatnonzero(~pd.Series(subjects).duplicated())
    low, median, high = np.quantile(values[rows], [0.25, 0.5, 0.75])
    sides = (values[rows] > median, values[rows] <= low, values[rows] >= high)
    return [LabelContrast(rows, positive) for positive in sides]


def compute_association(column: ValueArray, contrasts: Sequence[LabelContrast]) -> LabelAssociation:
    """Return the AUC and Bonferroni-corrected p-value of the most significant contrast."""
    results = [_test_association(column[item.rows], item.positive) for item in contrasts]
    best = min(results, key=lambda item: item.p_value, default=LabelAssociation())
    return best._replace(p_value=min(1.0, best.p_value * max(1, len(results))))


def _test_association(column: ValueArray, positive: BoolArray) -> LabelAssociation:
    is_text = column.dtype == object
    known = column != "" if is_text else ~np.isnan(column)
    column, positive = column[known], positive[known]
    n, n_positive = len(positive), int(positive.sum())
    codes, levels = pd.factorize(column)
    if min(n_positive, n - n_positive) < 3 or len(levels) < 2:
        return LabelAssociation()
    if is_text:
        column = (np.bincount(codes, positive) / np.bincount(codes))[codes]
    ranks, n_pairs = pd.Series(column).rank().to_numpy(), n_positive * (n - n_positive)
    auc = (ranks[positive].sum() - n_positive * (n_positive + 1) / 2) / n_pairs
    if is_text:  # Pearson's chi-squared test
        p_value = chdtrc(len(levels) - 1, (n - 1) * column.var() / positive.var())
    else:  # Mann-Whitney U test, normal approximation
        p_value = chdtrc(1, (auc - 0.5) ** 2 * 12 * n_pairs / (n + 1))
    return LabelAssociation(float(max(auc, 1 - auc)), float(p_value))


def select_discoveries(p_values: FloatArray, fdr: float) -> BoolArray:
    """Return a mask of the p-values that pass Benjamini-Hochberg at false discovery rate `fdr`."""
    ordered = np.sort(p_values)
    passing = ordered[ordered <= fdr * np.arange(1, len(ordered) + 1) / len(ordered)]
    return p_values <= passing.max(initial=-1)


def find_informative_missingness(
    values: Mapping[str, ValueArray], contrasts: Sequence[LabelContrast]
) -> list[str]:
    """Return the columns whose missingness predicts the label, which imputation would expose."""
    if not (values and contrasts):
        return []
    missing = np.array([is_missing(column) for column in values.values()])
    incomplete = np.flatnonzero(missing.any(axis=1))
    informative = np.zeros(len(incomplete), bool)
    for contrast in contrasts:
        sides = [contrast.rows[side] for side in (contrast.positive, ~contrast.positive)]
        if len(incomplete) == 0 or min(map(len, sides)) == 0:
            continue
        n_first, n_second = (missing[incomplete].take(rows, axis=1).sum(axis=1) for rows in sides)
        difference = np.abs(n_first / len(sides[0]) - n_second / len(sides[1]))
        rate = (n_first + n_second) / len(contrast.rows)
        weight = 1 / len(sides[0]) + 1 / len(sides[1])
        # Pearson's chi-squared with Yates's correction, because the counts may be small.
        variance = rate * (1 - rate) * weight + 1e-12
        statistic = np.maximum(difference - weight / 2, 0) ** 2 / variance
        significant = select_discoveries(chdtrc(1, statistic), _MISSINGNESS_FDR / len(contrasts))
        informative |= significant & (difference >= _MIN_RATE_DIFFERENCE)
    names = list(values)
    return [names[index] for index in incomplete[informative]]
