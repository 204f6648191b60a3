"""The `space` section of a study file, and its Tune-style ranges."""

from typing import Any

import numpy as np
from pydantic import Field, field_validator

from search.config.options import ConfigSection, suggest_name

# Family or learner -> option -> value, list of values or range. Planning validates them against
# the hyperparameters that `trials` declares.
GridOptions = dict[str, dict[str, Any]]
ESTIMATOR_OPTION = "estimator"  # marks an entry as a custom estimator
MAX_SAMPLES = 1000
# The number of parameters of each range. A leading q quantizes to the last parameter.
_RANGE_ARITY = {
    prefix + name: 2 + len(prefix)
    for name in ("uniform", "loguniform", "randint", "lograndint", "randn")
    for prefix in ("", "q")
}


class SpaceConfig(ConfigSection):
    embeddings: GridOptions | None = Field(
        None,
        min_length=1,
        description="The families to search, each with its options. Given, it replaces the "
        "default of all families; an omitted option keeps its default values. An entry "
        "with an `estimator` is a [custom estimator](estimators.md).",
    )
    classifiers: GridOptions | None = Field(
        None, min_length=1, description="The classifiers or regressors to search, likewise."
    )
    screen: bool | None = Field(
        None,
        description="Inside each fold, [solve only the promising candidates]"
        "(methods.md#screening). By default only in the default space: one that you specify "
        "is searched exhaustively.",
    )

    @field_validator("embeddings", "classifiers", mode="before")
    @classmethod
    def _accept_bare_names(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [value]
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            value = dict.fromkeys(value)
        if isinstance(value, dict):
            return {name: _coerce_to_grid(entry) for name, entry in value.items()}
        return value


def _coerce_to_grid(entry: Any) -> Any:
    if hasattr(entry, "get_params"):
        return {ESTIMATOR_OPTION: entry}
    return {} if entry is None else entry


def is_range(spec: Any) -> bool:
    return isinstance(spec, dict) and any(
        key in _RANGE_ARITY or key in ("choice", "samples") for key in spec
    )


def sample_range(spec: dict[str, Any], rng: np.random.Generator) -> list[Any]:
    """Sample a range such as `{loguniform: [0.001, 10], samples: 8}`, once for all folds.

    The values may repeat.
    """
    n_samples = spec.get("samples")
    if len(spec) != 2 or type(n_samples) is not int or not 1 <= n_samples <= MAX_SAMPLES:
        raise ValueError(
            f"a range needs its kind and 1 to {MAX_SAMPLES} samples, "
            "as in {loguniform: [0.001, 10], samples: 8}"
        )
    ((kind, numbers),) = (item for item in spec.items() if item[0] != "samples")
    if kind == "choice" and isinstance(numbers, list) and numbers:
        return [numbers[index] for index in sorted(rng.permutation(len(numbers))[:n_samples])]
    if kind not in _RANGE_ARITY:
        raise ValueError(f"unknown range {kind!r}. {suggest_name(kind, [*_RANGE_ARITY, 'choice'])}")
    if not _are_numbers(numbers, _RANGE_ARITY[kind]):
        raise ValueError(f"{kind} takes a list of {_RANGE_ARITY[kind]} numbers, not {numbers!r}")
    values = _draw_numbers(kind.removeprefix("q"), numbers[0], numbers[1], n_samples, rng)
    if kind.startswith("q"):
        if numbers[2] <= 0:
            raise ValueError(f"the step of {kind} must be above 0, not {numbers[2]}")
        values = np.round(values / numbers[2]) * numbers[2]
        if kind != "qrandn":
            values = values.clip(numbers[0], numbers[1])
    return sorted(int(number) if "int" in kind else float(f"{number:.6g}") for number in values)


def _are_numbers(value: Any, count: int) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == count
        and all(isinstance(number, int | float) and abs(number) < 1e15 for number in value)
    )


def _draw_numbers(
    kind: str, first: float, second: float, n_samples: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `n_samples` values. As in Tune, an integer range excludes its upper bound."""
    if kind == "randn":
        return rng.normal(first, second, n_samples)
    if first >= second:
        raise ValueError(f"{kind} needs a lower bound under its upper, not {first} and {second}")
    if not kind.startswith("log"):
        values = rng.uniform(first, second, n_samples)
    elif first > 0:
        values = np.exp(rng.uniform(np.log(first), np.log(second), n_samples))
    else:
        raise ValueError(f"{kind} needs a lower bound above 0, not {first}")
    return np.floor(values) if "int" in kind else values
