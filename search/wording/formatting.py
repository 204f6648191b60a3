"""Format numbers, and the titles of metrics, methods and hyperparameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from trials.families import FAMILIES
from trials.learners import LEARNERS
from trials.targets import TARGET_TYPES

MISSING_MARK = "–"
SYNTHETIC_MARK = "SYNTHETIC DATA"
EVALUATION_TITLES = {
    "nested": "nested cross-validation",
    "repeats": "train/test repeats",
    "paper": "published protocol, optimistic",
}
METRIC_TITLES = {target.metric: target.metric_title for target in TARGET_TYPES.values()} | {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "mae": "Mean absolute error",
    "r": "r",
    "error": "Mean error",
    "gap": "Mean gap",
    "coverage": "Within its range",
}
_SHORT_TITLES = {
    "none": "plain baseline",
    "lda": "LDA",
    "svm": "linear SVM",
    "gaussian_svm": "Gaussian SVM",
    "elastic_net": "elastic net",
    "kernel": "Gaussian kernel",
}
_HYPERPARAMETER_TITLES = {
    "neighbors": "neighbours K",
    "dimensions": "dimensions d",
    "C": "inverse penalty C",
    "alpha": "penalty",
    "l1_ratio": "lasso share",
    "gamma": "kernel sharpness",
    "constraints": "constraint pairs",
}


def format_number(value: Any, spec: str = ".3f") -> str:
    """Return `value` in the format `spec`, with a true minus sign and no negative zero."""
    if pd.isna(value):
        return MISSING_MARK
    return format(value, spec.replace(".", "z.")).replace("-", "−")


def choose_format(magnitude: float, n_digits: int = 3) -> str:
    """Return a format that shows `n_digits` significant digits of numbers near `magnitude`."""
    n_decimals = n_digits - 1 - np.floor(np.log10(magnitude)) if magnitude > 0 else 1
    return f".{int(np.clip(n_decimals, 0, 9))}f"


def format_integer(value: Any) -> str:
    return MISSING_MARK if pd.isna(value) else f"{value:,.0f}"


def format_percent(fraction: Any, n_decimals: int = 1) -> str:
    return MISSING_MARK if pd.isna(fraction) else f"{fraction:.{n_decimals}%}"


def format_p_value(p_value: Any) -> str:
    return "<0.001" if p_value < 0.001 else format_number(p_value)


def format_text(value: Any) -> str:
    return MISSING_MARK if pd.isna(value) else str(value)


def format_interval(row: Mapping[str, Any], column: str, spec: str = ".3f") -> str:
    """Return "low to high", from the `_low` and `_high` columns that belong to `column`."""
    low, high = row[f"{column}_low"], row[f"{column}_high"]
    if pd.isna(low):
        return MISSING_MARK
    return f"{format_number(low, spec)} to {format_number(high, spec)}"


def format_estimate(row: Mapping[str, Any], column: str, spec: str = ".2f") -> str:
    """Return the value of `column`, followed by its confidence interval if it has one."""
    value, interval = format_number(row[column], spec), format_interval(row, column, spec)
    return value if interval == MISSING_MARK else f"{value} ({interval})"


def format_mean_sd(row: Mapping[str, Any], column: str, spec: str, scale: float = 1) -> str:
    """Return "mean ± standard deviation" of `column`, both multiplied by `scale`."""
    mean, sd = (format_number(scale * row[name], spec) for name in (column, f"{column}_sd"))
    return mean if sd == MISSING_MARK else f"{mean} ± {sd}"


def format_hyperparameter(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def capitalize_first(text: str) -> str:
    """Return `text` with an upper-case first letter. Unlike `str.capitalize`, keep acronyms."""
    return text[:1].upper() + text[1:]


def get_hyperparameter_title(name: str) -> str:
    return _HYPERPARAMETER_TITLES.get(name, name.replace("_", " "))


def get_method_title(family: str | None, learner: str | None, blended: bool = False) -> str:
    """Return a title such as "LLE + linear SVM". None stands for every family or learner."""
    if family is None:
        return "ensemble" if blended else "single best candidate"
    if learner is None:
        return f"{get_step_title(family)}, {'blend' if blended else 'best'}"
    if family == "none":
        return f"{get_step_title(learner)} alone"
    return f"{get_step_title(family)} + {get_step_title(learner)}"


def get_step_title(name: str) -> str:
    """Return the short title of an embedding family or a learner."""
    return _SHORT_TITLES.get(name) or get_full_title(name)


def get_full_title(name: str, target_type: str | None = None) -> str:
    """Return the title of an embedding family or a learner, or the name of a custom estimator.

    `target_type` decides between learners of different target types that share a name.
    """
    learners = LEARNERS
    registries: list[Mapping[str, Any]] = [FAMILIES]
    registries += [learners[target_type]] if target_type else learners.values()
    return next((steps[name].title for steps in registries if name in steps), name)


def uses_study_learners(family: str) -> bool:
    """Return whether `family` is crossed with the study's learners, rather than fixed ones."""
    return family not in FAMILIES or not FAMILIES[family].fixed_learners
