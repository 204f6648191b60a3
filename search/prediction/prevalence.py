"""Validate the `prevalence` option, which moves probabilities to another population."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from search.config.messages import StudyError, format_flag
from trials.dataset import FloatArray

type Prevalence = float | Mapping[Any, float] | str

_SUM_TOLERANCE = 0.011  # accepts rounded fractions, such as 0.33 for each of three classes
# CLASS=FRACTION, or else the malformed remainder. A class name may contain "," or "=".
_PAIR_PATTERN = re.compile(r"\s*(.+?)=\s*([-+.\deE]+)\s*(?:,|$)|.+")


def resolve_prevalence(prevalence: Prevalence, classes: Sequence[Any]) -> FloatArray:
    """Return each class's fraction, shape (n_classes,). A number is that of `classes[1]` of two.

    Text is the value of `--prevalence`: a number, or CLASS=FRACTION pairs separated by commas.
    """
    parsed = _parse_text(prevalence) if isinstance(prevalence, str) else prevalence
    fractions = parsed if isinstance(parsed, Mapping) else {classes[-1]: parsed}
    is_valid = all(isinstance(value, Real) and 0 < value < 1 for value in fractions.values())
    if is_valid and len(classes) == 2 and len(fractions) == 1:
        fractions = dict.fromkeys(classes, 1 - sum(fractions.values())) | dict(fractions)
    if is_valid and set(fractions) == set(classes):
        values = np.array([fractions[name] for name in classes], float)
        if abs(values.sum() - 1) <= _SUM_TOLERANCE:
            return values / values.sum()
    if len(classes) == 2:
        expected = f"the fraction of {classes[1]}, above 0 and below 1, such as 0.1"
    else:
        example = ",".join(f"{name}={1 / len(classes):.3f}" for name in classes)
        expected = (
            "a positive fraction for each class, with a sum of 1, such as "
            f"{format_flag('prevalence', example)}, or a dict in Python"
        )
    raise StudyError(f"`prevalence` (--prevalence) is {prevalence!r}; expected {expected}.")


def _parse_text(text: str) -> float | dict[str, float]:
    """Return the number or the pairs in `text`; NaN if it is malformed or repeats a class."""
    pairs = _PAIR_PATTERN.findall(text)
    try:
        if "=" not in text:
            return float(text)
        fractions = {name: float(value) for name, value in pairs}
    except ValueError:
        return np.nan
    return fractions if len(fractions) == len(pairs) else np.nan
