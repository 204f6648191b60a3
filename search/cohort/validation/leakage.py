"""Detect target leakage: a column or a pair that determines the label, or a time to the event."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from search.cohort.columns import BoolArray, FloatArray
from search.cohort.validation.association import LabelContrast, compute_association

_LEAKAGE_THRESHOLD = 0.95  # balanced accuracy of a single-column rule, or rank correlation
_LEAKAGE_ALPHA = 0.01  # family-wise, over all columns
_FEW_VALUES = 20
_N_PAIRS = 200
_N_RANKED = 300
# Two valid features can be as accurate as `_LEAKAGE_THRESHOLD`, so a pair must be nearly exact.
_PAIR_ACCURACY, _PAIR_R2, _PAIR_ALPHA = 0.995, 0.995, 0.001
_MAX_PAIRED_COLUMNS, _MAX_PAIRED_ROWS, _N_SCREENED_PAIRS = 900, 600, 10


class Leakage(NamedTuple):
    columns: tuple[str, ...]
    finding: str = "alone almost determines"  # a predicate whose object is "the label"


_PAIR_FINDING = "together almost determine"


def find_class_leakage(
    table: pd.DataFrame, tested: BoolArray, rows: NDArray, positive: BoolArray, n_tests: int
) -> Leakage | None:
    """Return the `tested` columns that reveal which `rows` are `positive`, or None."""
    if _bound_log_p_value(positive, positive) + math.log(2 * n_tests) >= math.log(_LEAKAGE_ALPHA):
        return None  # too few subjects for even a perfect predictor to be significant
    numeric = (table.dtypes == "float64").to_numpy()
    text = table.columns[tested & ~numeric]
    for name in (*_screen_columns(table, tested & numeric, rows, positive), *text):
        column = table[name].iloc[rows]
        rules = [_fit_value_rule(column.isna(), positive)]
        if column.nunique() <= _FEW_VALUES or name in text:
            rules.append(_fit_value_rule(column, positive))
        if name not in text:
            rules.append(_fit_threshold_rule(column.to_numpy(), positive))
        for predicted, log_n_rules in rules:
            accuracy = _compute_balanced_accuracy(predicted, positive)
            log_p_value = log_n_rules + _bound_log_p_value(predicted, positive) + math.log(n_tests)
            if accuracy >= _LEAKAGE_THRESHOLD and log_p_value < math.log(_LEAKAGE_ALPHA):
                return Leakage((str(name),))
    rng = np.random.default_rng(0)
    sides = [rng.permutation(rows[side])[: _MAX_PAIRED_ROWS // 2] for side in (positive, ~positive)]
    sample = table.take(np.concatenate(sides)).loc[:, tested & numeric]
    positive = np.arange(len(sample)) < len(sides[0])
    for names, pair, known in _screen_pairs(sample, positive.astype(float)):
        if _is_determined_by_pair(pair, positive[known], n_tests):
            return Leakage(names, _PAIR_FINDING)
    return _find_event_time(sample, positive)


def _compute_balanced_accuracy(predicted: BoolArray, positive: BoolArray) -> float:
    return (predicted[positive].mean() + (~predicted[~positive]).mean()) / 2


def _screen_pairs(
    sample: pd.DataFrame, label: FloatArray
) -> Iterator[tuple[tuple[str, ...], FloatArray, BoolArray]]:
    """Yield the pairs whose linear fit of `label` gains most over their better column.

    Each item has the names, the values of shape (n_complete, 2), and the mask of complete rows.
    """
    values = sample.to_numpy()
    scores = np.nan_to_num(values - np.nansum(values, 0) / np.maximum(sample.count().to_numpy(), 1))
    scores /= np.linalg.norm(scores, axis=0) + 1e-300
    r = scores.T @ (label - label.mean()) / np.linalg.norm(label - label.mean())

    def compute_r2(first: FloatArray, second: FloatArray, mutual: FloatArray) -> FloatArray:
        return first**2 + (second - mutual * first) ** 2 / (1 - mutual**2 + 1e-9)

    kept = np.arange(len(r))
    if len(r) > _MAX_PAIRED_COLUMNS:  # clinical columns are adjacent, or at an end of the table
        adjacent = compute_r2(r[:-1], r[1:], np.einsum("ij,ij->j", scores[:, :-1], scores[:, 1:]))
        best = np.argsort(-adjacent)[: (count := _MAX_PAIRED_COLUMNS // 4)]
        kept = np.unique([kept[:count], kept[-count:], best, best + 1])
    r, scores = r[kept], scores[:, kept]
    r2 = compute_r2(r[:, None], r, scores.T @ scores)
    gain = np.triu(1 - (1 - r2) / (1 - np.maximum.outer(r**2, r**2) + 1e-9), 1).ravel()
    candidates = np.flatnonzero(gain > 0.1)
    for index in candidates[np.argsort(-gain[candidates])[:_N_SCREENED_PAIRS]]:
        columns = kept[list(divmod(index, len(kept)))]
        known = ~np.isnan(values[:, columns]).any(axis=1)
        if known.mean() > 0.5 and np.ptp(label[known]) > 0:
            yield tuple(sample.columns[columns]), values[:, columns][known], known


def _is_determined_by_pair(pair: FloatArray, positive: BoolArray, n_tests: int) -> bool:
    """Return whether a constant value or a cut-off of a function of `pair` defines the classes."""

    def is_exact(predicted: BoolArray, min_accuracy: float) -> bool:
        log_p_value = _bound_log_p_value(predicted, positive) + math.log(10 * n_tests**2)
        is_accurate = _compute_balanced_accuracy(predicted, positive) >= min_accuracy
        return is_accurate and log_p_value < math.log(_PAIR_ALPHA)

    a, b = pair.T
    singles = (_fit_threshold_rule(column, positive)[0] for column in (a, b))
    if any(_compute_balanced_accuracy(predicted, positive) > 0.9 for predicted in singles):
        return False  # a second column corrects the few errors of a strong feature by chance
    if min(len(np.unique(a)), len(np.unique(b))) <= min(_FEW_VALUES, len(a) / 4):
        # Two coarse scales of one trait agree by chance, so only an exact rule counts.
        rules = (a == b, a != b, a + b > 0, a * b > 0)
        return len(a) >= 100 and any(is_exact(predicted, 1.0) for predicted in rules)
    # On normal scores, skewness cannot hide the gap between two real clusters.
    normal = ndtri(pd.DataFrame(pair).rank().to_numpy() / (len(pair) + 1))
    has_no_gap = _is_cut_in_bulk(_fit_linear(normal, positive.astype(float)), positive)
    fitted = _fit_linear(pair, positive.astype(float))
    for score in (a - b, a + b, a / np.where(b == 0, np.nan, b), a * b, fitted):
        score = np.nan_to_num(score).round(9)
        for side in (True, False):  # such as two times that are equal unless there is an event
            if is_exact((score == np.median(score[positive == side])) == side, _LEAKAGE_THRESHOLD):
                return True
        if has_no_gap and is_exact(_fit_threshold_rule(score, positive)[0], _PAIR_ACCURACY):
            return True
    return False


def _fit_linear(pair: FloatArray, label: FloatArray) -> FloatArray:
    """Return the centred least-squares prediction of `label`."""
    centered = pair - pair.mean(axis=0)
    return centered @ np.linalg.lstsq(centered, label - label.mean())[0]


def _is_cut_in_bulk(score: FloatArray, positive: BoolArray) -> bool:
    """Return whether the classes meet where `score` is dense; two real clusters meet at tails."""
    lower, upper = sorted((score[positive], score[~positive]), key=np.median)
    near, far = np.quantile(upper, [0.15, 0.5]) - np.quantile(lower, [0.85, 0.5])
    # near / far is 0.3 for a cut through a uniform score, and above 0.5 for separable normals.
    return min(len(lower), len(upper)) >= 15 and len(score) >= 100 and near < 0.38 * far


def _find_event_time(sample: pd.DataFrame, positive: BoolArray) -> Leakage | None:
    """Return a column that is distributed as a follow-up time, if few others are.

    Events occur from time 0 on, so the logarithm of their times has a long lower tail. Censored
    times are longer, and bounded by the end of the study.
    """
    if min(positive.sum(), (~positive).sum()) < 15:
        return None
    sample = sample.loc[:, (sample.min() >= 0) & (sample.min() < sample.max() / 15)]
    events, censored = (sample[side].quantile([0.1, 0.5, 0.9]) for side in (positive, ~positive))
    (low, median, high), (_, censored_median, censored_high) = events.values, censored.values
    starts_at_zero = (low > 0) & (low < 0.4 * median)
    is_time = starts_at_zero & (low * high < 0.8 * median**2)
    # A score with a floor is symmetric, and has exact zeros.
    is_time &= (high - median > 1.1 * (median - low)) & ((sample[positive] == 0).mean() < 0.02)
    is_time &= (1.5 * median < censored_median) & (censored_high < 2 * censored_median)
    for name in sample.columns[is_time] if starts_at_zero.sum() <= 3 else ():
        column, contrast = sample[name], LabelContrast(np.arange(len(sample)), positive)
        auc, p_value = compute_association(column.to_numpy(), [contrast])
        if column.nunique() > min(40, 0.7 * len(column)) and auc > 0.75 and p_value < 1e-4:
            return Leakage(
                (str(name),), "is distributed as a time to the event or to censoring for"
            )
    return None


def _screen_columns(
    table: pd.DataFrame, numeric: BoolArray, rows: NDArray, positive: BoolArray
) -> list[str]:
    """Return the columns that pass a fast, lenient test on random positive-negative row pairs."""
    rng = np.random.default_rng(0)
    samples = [
        np.ascontiguousarray(table.take(rng.permutation(rows[side])[:_N_PAIRS]).loc[:, numeric])
        for side in (positive, ~positive)
    ]
    above, below, equal, missing = np.zeros((4, numeric.sum()))
    draws = [rng.integers(len(sample), size=_N_PAIRS) for sample in samples]
    for left_index, right_index in zip(*draws, strict=True):
        left, right = samples[0][left_index], samples[1][right_index]
        above += left > right
        below += left < right
        equal += left == right
        missing += np.isnan(left) != np.isnan(right)
    tie_rate = np.minimum(*((side[1:] == side[:-1]).mean(axis=0) for side in samples))
    coded = (tie_rate > 0.02) & (equal < 0.18 * _N_PAIRS) & (equal < tie_rate * _N_PAIRS / 2)
    ordered = np.maximum(above, below) + missing > 0.82 * _N_PAIRS
    return list(table.columns[numeric][ordered | coded])


def _fit_value_rule(column: pd.Series, positive: BoolArray) -> tuple[BoolArray, float]:
    """Return the predictions of the best value-to-side mapping, and the log count of mappings."""
    codes, levels = pd.factorize(column, use_na_sentinel=False)
    frequencies = [
        np.bincount(codes[side], minlength=len(levels)) / side.sum()
        for side in (positive, ~positive)
    ]
    return (frequencies[0] > frequencies[1])[codes], len(levels) * math.log(2)


def _fit_threshold_rule(
    values: NDArray[np.float64], positive: BoolArray
) -> tuple[BoolArray, float]:
    """Return the predictions of the best threshold, and the log count of competing thresholds.

    Missing values are assigned to the side on which they are more frequent.
    """
    missing = np.isnan(values)
    weights = np.where(positive, 1 / positive.sum(), -1 / (~positive).sum())
    levels, codes = np.unique(values[~missing], return_inverse=True)
    below = np.cumsum(np.bincount(codes, weights[~missing]))
    if len(levels) == 0:
        return missing, 0.0
    gain = 2 * below - below[-1]
    best = np.abs(gain).argmax()
    predicted = (values <= levels[best]) == (gain[best] > 0)
    predicted[missing] = weights[missing].sum() > 0
    # A threshold with at most k errors lies within k ranks of the class size.
    return predicted, math.log((2 + 2 * missing.any()) * (2 * (predicted != positive).sum() + 1))


def _bound_log_p_value(predicted: BoolArray, positive: BoolArray) -> float:
    """Return an upper bound on the log probability that permuted labels agree this well."""

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    n, n_predicted = len(positive), int(predicted.sum())
    n_missed, n_spurious = int((positive & ~predicted).sum()), int((predicted & ~positive).sum())
    log_count = log_choose(n - n_predicted, n_missed) + log_choose(n_predicted, n_spurious)
    return log_count + math.log(min(n_missed, n_spurious) + 1) - log_choose(n, int(positive.sum()))


def find_rank_leakage(
    table: pd.DataFrame, tested: BoolArray, rows: NDArray, label: FloatArray
) -> Leakage | None:
    """Return a `tested` column with the label's ranks on `rows`, a pair that fits it, or None."""
    rows = rows[:: max(1, len(rows) // _N_RANKED)]
    sample = table.take(rows).loc[:, tested & (table.dtypes == "float64").to_numpy()]
    ranks = sample.rank()
    known = ranks.notna().to_numpy()
    label_ranks = np.where(known, pd.Series(label[rows]).rank().to_numpy()[:, None], 0)
    n_known = np.maximum(known.sum(axis=0), 1)
    x, y = (
        (values - values.sum(axis=0) / n_known) * known
        for values in (ranks.fillna(0).to_numpy(), label_ranks)
    )
    norms = np.sqrt((x**2).sum(axis=0) * (y**2).sum(axis=0))
    correlation = np.abs((x * y).sum(axis=0)) / (norms + 1e-12)
    # The tail probability of a correlation r among n subjects is below (1 - r²)^((n - 3) / 2).
    p_value = (1 - _LEAKAGE_THRESHOLD**2) ** ((n_known - 3) / 2) * ranks.shape[1]
    leaking = (correlation >= _LEAKAGE_THRESHOLD) & (p_value < _LEAKAGE_ALPHA)
    leaking &= n_known > len(rows) / 2
    if leaking.any():
        return Leakage((str(ranks.columns[leaking][0]),))
    for names, pair, complete in _screen_pairs(sample, label[rows]):
        target = label[rows][complete]
        p_value = (1 - _PAIR_R2) ** ((len(target) - 4) / 2) * sample.shape[1] ** 2
        if _fit_linear(pair, target).var() >= _PAIR_R2 * target.var() and p_value < _PAIR_ALPHA:
            return Leakage(names, _PAIR_FINDING)
    return None
