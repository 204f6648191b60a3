"""Find values that are separated from the rest of their column: codes, and a second unit.

A code is an extreme value behind a gap that the column's own tail does not explain. The gap's
p-value is that of a Pareto tail fitted to the adjacent values, so skewed and censored columns pass.
"""

import math
from collections.abc import Container
from enum import Enum, auto

import numpy as np

from search.cohort.columns import BoolArray, FloatArray, round_to_float32

_MAX_CODES = 6  # adjacent distinct codes at one end of a column, such as 95 to 98
_MIN_GAP_STEPS = 3  # in mean spacings of the adjacent distinct values
_MIN_CONTINUOUS_VALUES = 10  # distinct
_MIN_CLUSTER_SIZE = 4  # fewer cells in another unit are outliers, which preprocessing handles
_MIN_FORM_PROBABILITY = 0.003
_CERTAINTY_FACTOR = 20  # ratio of the significance levels of a possible and a certain code


def _build_code_forms() -> dict[float, float]:
    """Map 9, 88, 997, -999, 888.8, 99.9999 and the like, also as float32, to their exact value."""
    digits = [digit * length for digit in "789" for length in range(2, 12)]
    numbers = [f"{text[:i]}.{text[i:]}" for text in digits for i in range(2, len(text) + 1)]
    numbers += [f"{'9' * length}{last}" for length in range(1, 8) for last in "45678"]
    numbers += ["9." + "9" * length for length in range(6)] + ["8.8888"]
    forms = [sign * float(number) for number in numbers for sign in (1, -1)] + [7.0, 8.0]
    rounded = {round_to_float32(form): form for form in forms}
    return {key: rounded[key] for key in rounded if key % 1} | {form: form for form in forms}


_CODE_FORMS = _build_code_forms()


class Verdict(Enum):
    CERTAIN = auto()
    POSSIBLE = auto()
    REPEATED = auto()  # possible, although it lacks the form of a code


def format_code(value: float) -> str:
    """Return the shortest text that matches `value` in its column, float32 or float64."""
    return np.format_float_positional(_CODE_FORMS.get(value, value), trim="-")


def screen_columns(
    matrix: FloatArray, low: FloatArray, high: FloatArray
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the columns that may have codes, and that may have two units.

    `matrix` has shape (n_columns, n_rows), and `low` and `high` are each column's extremes.
    """
    has_form = np.isin([low, high], list(_CODE_FORMS)).any(axis=0) | ((low < 0) & (low % 1 == 0))
    n_ties = [np.count_nonzero(matrix == end[:, None], axis=1) for end in (low, high)]
    is_tied = np.maximum(*n_ties) > 1
    is_wide = (low >= 0) & (high > 5 * low)
    # Only these columns are sorted, which is the costly step.
    selected = np.flatnonzero(has_form | is_tied | is_wide)
    ordered, span = np.sort(matrix[selected], axis=1), (high - low)[selected]
    spacings = np.diff(ordered, axis=1)
    n_steps = np.count_nonzero(spacings > 0, axis=1)
    max_gap = np.fmax.reduce(spacings, axis=1, initial=0)
    is_uneven = max_gap * n_steps > span  # unlike genotypes or ratings
    is_continuous = n_steps >= _MIN_CONTINUOUS_VALUES
    is_distant_tie = is_tied[selected] & is_continuous & (4 * max_gap > span)
    inner = ordered[:, _MIN_CLUSTER_SIZE - 1 : 1 - _MIN_CLUSTER_SIZE]
    is_doubling = (inner[:, 1:] > 2 * inner[:, :-1]) & (inner[:, :-1] > 0)
    may_have_codes, may_mix_units = np.zeros((2, len(matrix)), bool)
    may_have_codes[selected] = (has_form[selected] & is_uneven) | is_distant_tie
    may_mix_units[selected] = is_continuous & is_doubling.any(axis=1)
    return may_have_codes, may_mix_units


def find_codes(
    values: FloatArray, alpha: float, rows_per_subject: float = 1, known: Container[object] = ()
) -> dict[float, Verdict]:
    """Return the codes among one column's `values`, at the significance level `alpha`.

    `known` values are codes in other columns or have a value label, and need less evidence.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    codes: dict[float, Verdict] = {}
    n_clean_ends = 0
    while n_clean_ends < 2:  # a code at one end can hide the other end's
        n_clean_ends += 1
        for n_codes in range(1, min(_MAX_CODES + 1, len(distinct))):
            if verdict := _test_end(distinct, counts, n_codes, alpha, rows_per_subject, known):
                codes |= dict.fromkeys(distinct[:n_codes].tolist(), verdict)
                distinct, counts, n_clean_ends = distinct[n_codes:], counts[n_codes:], 0
                break
        else:
            distinct, counts = distinct[::-1], counts[::-1]
    return codes


def _test_end(
    distinct: FloatArray,
    counts: np.ndarray,
    n_codes: int,
    alpha: float,
    rows_per_subject: float,
    known: Container[object],
) -> Verdict | None:
    """Test whether the first `n_codes` of `distinct`, sorted either way, are codes."""
    codes, rest = distinct[:n_codes].tolist(), distinct[n_codes:]
    lowest, highest = sorted((rest[0], rest[-1]))
    # A scale from -2 to 2 may lack its midpoint, so symmetric values are not negative codes.
    is_negative = lowest >= 0 and codes != (-rest[::-1]).tolist()
    is_negative &= all(-1000 < code < 0 and code % 1 == 0 for code in codes)
    gap, span = abs(codes[-1] - rest[0]), highest - lowest
    n_subjects = max(1, counts[:n_codes].sum() / rows_per_subject)
    is_tied = counts[:n_codes] > rows_per_subject
    if is_negative and gap < 10 * span and not all(code in known for code in codes):
        # A signed variable may have a lone -37, or a gap around 0 in a small sample.
        is_negative = all(is_tied | [code > -10 or code == -99 for code in codes])
        is_negative &= n_codes <= 3 and counts[n_codes:].sum() >= 20 * rows_per_subject
    is_known = all(code in known for code in codes)
    has_form = is_negative or is_known or all(code in _CODE_FORMS for code in codes)
    # A repeated 0 is a measurement, as in a zero-inflated column.
    is_repeated = 0 not in codes and is_tied.all()
    if not (has_form or (is_repeated and len(rest) >= _MIN_CONTINUOUS_VALUES)):
        return None
    n_steps = min(20, len(rest) // 2)
    step = abs(rest[0] - rest[n_steps]) / n_steps if n_steps else 1.0
    if gap < 2 * step if is_negative else gap <= _MIN_GAP_STEPS * step:
        return Verdict.POSSIBLE if is_known and is_negative else None
    if is_known and (is_negative or n_steps == 0):
        return Verdict.CERTAIN
    # Neither a binary variable nor a detection limit that is written as half of itself has codes.
    if n_steps == 0 or (0 < codes[0] < lowest and gap < span / 2 and not is_known):
        return None

    origin = min(0, lowest) if codes[0] > highest else highest
    tail = np.abs(distinct[n_codes - 1 : n_codes + n_steps + 1] - origin) + step
    tail[0] -= step  # the gap is what exceeds an ordinary spacing
    n_beyond = np.cumsum(counts)[n_codes - 1 : n_codes + n_steps + 1]
    # The lower tail of a non-negative variable is at most exponential.
    p_value = _compute_gap_p_value(
        tail if is_negative else np.log(tail), n_beyond, rows_per_subject
    )
    is_distant = gap > span
    if is_known and p_value < 0.05:
        return Verdict.CERTAIN
    if not has_form:
        return Verdict.REPEATED if is_distant and p_value < alpha / _CERTAINTY_FACTOR else None
    # Multiply by the probability that a measurement has the form. A ceiling has it by design, so
    # the form counts only for a distant or a negative value.
    resolution = _find_resolution(rest[:50])
    if is_negative:
        n_ties = max(0, n_subjects - n_codes)
        p_value *= resolution * min(1, resolution / gap) ** n_ties
        p_value *= _MIN_FORM_PROBABILITY if gap > max(span / 2, 5 * step) else 0.1
    elif is_distant:
        p_value *= np.clip(3 * resolution / min(map(abs, codes)), _MIN_FORM_PROBABILITY, 1)
    if p_value >= alpha:
        return None
    is_digit = any(0 < code <= 9 for code in codes)  # may be a level of a rating or a dose
    return Verdict.POSSIBLE if is_digit or p_value > alpha / _CERTAINTY_FACTOR else Verdict.CERTAIN


def _compute_gap_p_value(tail: FloatArray, n_beyond: np.ndarray, rows_per_subject: float) -> float:
    """Return the probability of the first spacing of `tail`, given the others.

    `tail` is descending, and `n_beyond` counts the rows at or above each value. In an exponential
    tail, spacings times `n_beyond` are independent exponentials (Rényi's representation).
    """
    spacings = -np.diff(tail)
    n_events = n_beyond[-1] - n_beyond[0]
    hazard = n_events / max(spacings[1:] @ n_beyond[1:-1], 1e-12)
    n_expected = hazard * spacings[0] * max(1, n_beyond[0] / rows_per_subject)
    degrees = min(30, n_events / rows_per_subject)  # capped, as no real tail is exactly Pareto
    return float((1 + n_expected / degrees) ** -degrees)


def _find_resolution(values: FloatArray) -> float:
    """Return the largest power of ten, from 1 to 0.0001, of which all `values` are multiples."""
    for n_decimals in range(4):
        if np.abs(values - values.round(n_decimals)).max() < 1e-5:
            return 10.0**-n_decimals
    return 1e-4


def find_second_unit(values: FloatArray) -> tuple[BoolArray, int] | None:
    """Return a mask of the smaller of two clusters that are a power of ten apart, and the power."""
    logs = np.sort(np.log10(values[np.isfinite(values) & (values > 0)]))
    gaps = np.diff(logs)[_MIN_CLUSTER_SIZE - 1 : 1 - _MIN_CLUSTER_SIZE]
    if len(gaps) == 0 or (values < 0).any():
        return None
    clusters = low, high = np.split(logs, [gaps.argmax() + _MIN_CLUSTER_SIZE])
    if min(len(np.unique(cluster)) for cluster in clusters) < _MIN_CLUSTER_SIZE - 1:
        return None
    spread = math.sqrt(sum(cluster.var() * len(cluster) for cluster in clusters) / (len(logs) - 2))
    distance = np.median(high) - np.median(low)
    power = round(distance)
    tolerance = 0.1 + 3 * spread * math.sqrt(1 / len(low) + 1 / len(high))
    # In a small sample, one distribution can split into two tight clusters by chance.
    is_separated = gaps.max() > spread * (3 + 100 / len(logs))
    is_separated &= all(gaps.max() > np.ptp(np.percentile(part, [1, 99])) for part in clusters)
    if power == 0 or abs(distance - power) > tolerance or not is_separated:
        return None
    threshold = 10 ** ((low[-1] + high[0]) / 2)
    is_minority = (values < threshold) if len(low) <= len(high) else (values > threshold)
    return is_minority & (values > 0), power
