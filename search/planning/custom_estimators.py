"""Build embedding families and learners from custom estimators, and probe them before the search.

scikit-learn is imported inside functions: the import takes a second, and most studies avoid it.
"""

import inspect
import json
import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from search.config.messages import StudyError
from search.config.options import suggest_name
from search.config.space import ESTIMATOR_OPTION
from search.planning import TARGET_RULES
from search.planning.digests import PickledByValue, compute_fingerprint, find_distribution
from trials.custom import CustomEstimatorError, CustomHyperparameters
from trials.dataset import FloatArray
from trials.families.base import EmbeddingData
from trials.families.custom import CustomFamily
from trials.hyperparameters import ParameterGrid
from trials.learners.base import TrainingData
from trials.learners.custom import CustomLearner
from trials.model_selection.fold import Fold
from trials.model_selection.inner_cv import N_CROSS_FITS
from trials.model_selection.splits import assign_folds
from trials.problem import SearchProblem

SUPERVISED_OPTION = "supervised"
# Limits on timing one estimator at one input width.
MAX_TIMED_SETTINGS, MAX_TIMING_SECONDS = 12, 10.0
_PYTHON_VALUE_PREFIX = "<from Python: "
_MAX_REPR_LENGTH = 200
# Result tables have these columns, and the steps of a Pipeline may have the same names.
_RESERVED_COLUMNS = ("task", "features", "embedding", "classifier", "family", "split", "dimensions")
_PUBLIC_CLASS_PATH = re.compile(r"[A-Za-z]\w*(\.[A-Za-z]\w*)+", re.ASCII)
_SCIKIT_LEARN_REQUIREMENT = re.compile(r"scikit[-_]learn(?![\w-])", re.IGNORECASE)


class PythonValue(str):
    """A placeholder for a value that JSON cannot represent. Only the string is stored."""

    value: Any

    @classmethod
    def from_value(cls, value: Any) -> Self:
        from sklearn.base import clone

        try:
            unfitted = clone(value, safe=False)
        except Exception:  # reported when the estimator is constructed
            unfitted = value
        fingerprint = compute_fingerprint(unfitted)[:6]
        placeholder = cls(f"{_PYTHON_VALUE_PREFIX}{_format_object(value)} #{fingerprint}>")
        placeholder.value = value
        return placeholder


def serialize_grid(grid: ParameterGrid, option_path: str) -> ParameterGrid:
    """Validate a custom estimator's grid, and return it with values that a study file can store."""
    serialized = {option: list(map(_serialize_value, values)) for option, values in grid.items()}
    for option, values in serialized.items():
        for value in values:
            if type(value) is str and value.startswith(_PYTHON_VALUE_PREFIX):
                raise StudyError(
                    f"{option_path}.{option} was given from Python, and a file cannot store it: "
                    f"{value}. Run the script or notebook again, with the same `out`. Finished "
                    "work is kept."
                )
    if (n_estimators := len(serialized[ESTIMATOR_OPTION])) > 1:
        raise StudyError(
            f"{option_path}.estimator: expected one estimator, got {n_estimators}. Add an entry "
            "for each."
        )
    if (supervised := serialized.get(SUPERVISED_OPTION, [True])) not in ([True], [False]):
        raise StudyError(f"{option_path}.supervised: expected true or false, got {supervised}.")
    if isinstance(name := grid[ESTIMATOR_OPTION][0], str) and not isinstance(name, PythonValue):
        try:
            import_estimator_class(name)
        except ValueError as error:
            raise StudyError(f"{option_path}.estimator: {error}.") from None
        if any(option.rpartition("__")[2] == "memory" for option in grid):
            raise StudyError(
                f"{option_path}: `memory` would load pickles from a directory. Remove it."
            )
    return serialized


def import_estimator_class(name: str) -> type:
    """Import and return the scikit-learn estimator class with the dotted path `name`.

    An import runs code, so only public modules of packages built on scikit-learn are accepted.
    """
    from sklearn.base import BaseEstimator

    if not _PUBLIC_CLASS_PATH.fullmatch(name):
        raise ValueError(f"{name!r} is not the public name of a class, such as sklearn.svm.SVC")
    package = name.partition(".")[0]
    if package != "embeddings" and not _depends_on_scikit_learn(package):
        raise ValueError(
            f"{package!r} is not an installed package that depends on scikit-learn, so {name} is "
            "not imported. Install it, or pass the estimator itself from Python"
        )
    module, _, attribute = name.rpartition(".")
    try:
        estimator_class = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {name}: {error}") from None
    if not (isinstance(estimator_class, type) and issubclass(estimator_class, BaseEstimator)):
        raise ValueError(f"{name} is not a scikit-learn estimator class")
    return estimator_class


def build_custom_family(name: str, grid: ParameterGrid) -> CustomFamily:
    """Return the embedding family of an entry of `space.embeddings` that has an `estimator`."""
    option_path = f"space.embeddings.{name}"
    parameters = {option: grid[option] for option in grid if option != SUPERVISED_OPTION}
    estimators = _build_estimators(parameters, option_path)
    for estimator in estimators.values():
        if not (hasattr(estimator, "fit") and hasattr(estimator, "transform")):
            raise StudyError(
                f"{option_path}: {type(estimator).__name__} cannot transform held-out subjects. "
                "An embedding needs `fit` and `transform`."
            )
    return CustomFamily(name, estimators, grid.get(SUPERVISED_OPTION, [None])[0])


def build_custom_learner(name: str, grid: ParameterGrid, target_type: str) -> CustomLearner:
    """Return the learner of an entry of `space.classifiers` that has an `estimator`."""
    from sklearn.utils import get_tags

    option_path, expected = f"space.classifiers.{name}", TARGET_RULES[target_type].estimator_type
    estimators = _build_estimators(grid, option_path)
    for estimator in estimators.values():
        # A meta-estimator may expose `predict` only once it is fitted, so its tag decides.
        estimator_type = get_tags(estimator).estimator_type
        if estimator_type != expected and (estimator_type or not hasattr(estimator, "predict")):
            raise StudyError(
                f"{option_path}: the task is {target_type}, and {type(estimator).__name__} is not "
                f"a {expected}."
            )
    return CustomLearner(name, estimators)


def probe_custom_estimators(problem: SearchProblem, timed: bool = True) -> list[str]:
    """Fit the custom estimators of `problem` on one inner fold, and return notices for the plan.

    The fits update each step in place with whether it needs labels and, if `timed`, its runtime.
    """
    used_families = dict.fromkeys(embedding.family for embedding in problem.embeddings)
    used_learners = dict.fromkeys(block.learner_grid.learner for block in problem.blocks)
    families = [family for family in used_families if isinstance(family, CustomFamily)]
    learners = [learner for learner in used_learners if isinstance(learner, CustomLearner)]
    if not families and not (learners and timed):
        return []
    with threadpool_limits(1), warnings.catch_warnings(record=True) as caught:
        probe = _EstimatorProbe(problem)
        try:
            for family in families:
                if timed or not family.is_supervision_explicit:
                    probe.detect_supervision(family)
                if timed:
                    probe.time_family(family)
            for learner in learners if timed else ():
                probe.time_learner(learner)
        except CustomEstimatorError as error:
            raise StudyError(f"In a trial fit{probe.context}: {error}") from error.__cause__
    for warning in {str(warning.message): warning for warning in caught}.values():  # deduplicated
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return [
        f"{family.name} is fitted to the labels, so its inner scores are cross-fitted."
        for family in families
        if family.uses_labels
    ] + [
        f"{learner.name} is a custom estimator, so it has at most {N_CROSS_FITS} inner folds, and "
        "only the weights that it sets itself."
        for learner in learners
        if not problem.protocol.refit_all
    ]


class _EstimatorProbe:
    """Fits custom estimators on one inner fold of the problem's first split."""

    def __init__(self, problem: SearchProblem) -> None:
        split, seed = problem.splits[0], problem.protocol.seed
        self._problem, self._target = problem, problem.target.take(split.train)
        self._fold = Fold(problem.dataset, split.train, split.test, seed)
        self._rows = self._fold.train_rows
        self._untested_classes = problem.target.list_untested_classes(split.test)
        folds = assign_folds(self._fold.subjects, self._target.strata, N_CROSS_FITS, seed)
        self._held_out = folds == 0
        self._coordinates_by_width: dict[int, FloatArray] = {}  # outputs of custom families
        self.context = ""  # describes the current fit in error messages

    def detect_supervision(self, family: CustomFamily) -> None:
        """Set `family.uses_labels` if a fit without labels fails, and time the first fit."""
        setting, start = next(iter(family.estimators)), time.process_time()
        try:
            self._fit_family(family, setting)
        except CustomEstimatorError:
            if family.is_supervision_explicit:
                raise
            family.uses_labels = True
            self._fit_family(family, setting)
        family.startup_seconds = time.process_time() - start

    def time_family(self, family: CustomFamily) -> None:
        fit = partial(self._fit_family, family)
        family.seconds_per_row = self._time_fits(family.estimators, fit)

    def time_learner(self, learner: CustomLearner) -> None:
        """Time `learner` on the widest and the narrowest input that the search will give it."""
        inputs = dict(self._coordinates_by_width)
        for block in self._problem.blocks:
            family = block.embedding.family
            if block.learner_grid.learner is learner and not isinstance(family, CustomFamily):
                for n_dimensions in block.embedding.dimensions if family.has_dimensions else [None]:
                    columns = self._rows[:, :n_dimensions]
                    inputs[columns.shape[1]] = columns
        for width in sorted({min(inputs), max(inputs)}, reverse=True):
            self.context = f" to {width} columns"
            if width < max(inputs):
                self.context += ", the fewest that the `embeddings` give"
            data = TrainingData.from_fold(inputs[width], self._target, True, self._fold)
            data = replace(data, untested_classes=self._untested_classes)
            fit, start = partial(self._fit_learner, learner, data), time.process_time()
            if not learner.seconds_per_row:
                fit(next(iter(learner.estimators)))
                learner.startup_seconds = time.process_time() - start
            timings = self._time_fits(learner.estimators, fit)
            learner.seconds_per_row[width] = float(np.mean(list(timings.values())))

    def _fit_family(self, family: CustomFamily, setting: CustomHyperparameters) -> None:
        labels = family.get_supervision_labels(self._target, self._held_out)
        data = EmbeddingData(self._rows, labels, self._fold.subjects, self._fold.seed)
        embedded = family.fit(data, setting, 0)
        coordinates, name = embedded.coordinates, family.format_label(setting)
        _check_finite(name, coordinates)
        _check_finite(name, embedded.projection.transform(self._rows[:1]))
        if width := coordinates.shape[1]:
            centered, std = coordinates - coordinates.mean(axis=0), coordinates.std(axis=0)
            self._coordinates_by_width[width] = centered / np.where(std > 0, std, 1)

    def _fit_learner(
        self, learner: CustomLearner, data: TrainingData, setting: CustomHyperparameters
    ) -> None:
        scores = learner.cross_validate(data, np.where(self._held_out, 0, -1), [setting]).scores
        _check_finite(learner.format_label(setting), scores)

    def _time_fits[S](self, grid: Iterable[S], fit: Callable[[S], None]) -> dict[S, float]:
        """Return CPU seconds per row for a random sample of the settings in `grid`."""
        settings, start, timings = list(grid), time.process_time(), {}
        for index in np.random.default_rng(0).permutation(len(settings))[:MAX_TIMED_SETTINGS]:
            fit_start = time.process_time()
            fit(settings[index])
            timings[settings[index]] = (time.process_time() - fit_start) / len(self._rows)
            if time.process_time() - start > MAX_TIMING_SECONDS:
                break
        return timings


def _check_finite(name: str, output: FloatArray) -> None:
    if not np.isfinite(output).all():
        raise CustomEstimatorError(f"Your estimator {name} returned NaN or infinity.")


def _depends_on_scikit_learn(package: str) -> bool:
    distribution = find_distribution(package)
    # The working directory is untrusted: it may have been received with the study file.
    if distribution is None or Path(str(distribution.locate_file(""))).resolve() == Path.cwd():
        return False
    names = [distribution.name, *(distribution.requires or ())]
    return any(map(_SCIKIT_LEARN_REQUIREMENT.match, names))


def _build_estimators(grid: ParameterGrid, option_path: str) -> Mapping[CustomHyperparameters, Any]:
    from sklearn.base import BaseEstimator

    (base,) = grid[ESTIMATOR_OPTION]
    if isinstance(base, str):
        base = base.value if isinstance(base, PythonValue) else import_estimator_class(base)
    if not issubclass(base if isinstance(base, type) else type(base), BaseEstimator):
        raise StudyError(
            f"{option_path}.estimator: {_format_object(base)} is not a scikit-learn estimator. "
            "Derive its class from sklearn.base.BaseEstimator."
        )
    options = {option: values for option, values in grid.items() if option != ESTIMATOR_OPTION}
    estimators = PickledByValue()
    for values in product(*options.values()):
        overrides = dict(zip(options, values, strict=True))
        try:
            estimator = _configure_estimator(base, overrides)
        except Exception as error:
            raise StudyError(f"{option_path}: {error}") from error
        cells = tuple(
            (f"{option}_" if option in _RESERVED_COLUMNS else option, _format_cell(value))
            for option, value in overrides.items()
        )
        setting = CustomHyperparameters(fingerprint=compute_fingerprint(estimator), shown=cells)
        estimators[setting] = estimator
    return estimators


def _configure_estimator(base: Any, overrides: dict[str, Any]) -> Any:
    """Return an unfitted instance of the class or estimator `base`, with `overrides` set."""
    from sklearn.base import clone

    is_class = isinstance(base, type)
    parameters = inspect.signature(base if is_class else type(base)).parameters.values()
    defaults = {p.name: p.default for p in parameters} if is_class else base.get_params()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for option in overrides:
            if option.partition("__")[0] not in defaults:
                raise ValueError(f"unknown option {option!r}. {suggest_name(option, defaults)}")
    values = {name: _deserialize_value(overrides[name], defaults.get(name)) for name in overrides}
    if is_class:
        base = base(**{option: value for option, value in values.items() if "__" not in option})
    estimator = clone(base)
    estimator.set_params(**clone(values, safe=False))
    _set_required_parameters(estimator)
    return estimator


def _set_required_parameters(estimator: Any) -> None:
    """Force a single thread, and one-versus-rest scores instead of one-versus-one."""
    parameters = estimator.get_params()
    for name, value in parameters.items():
        owner, _, option = name.rpartition("__")
        # `n_jobs=None` means one thread only in scikit-learn's own classes.
        is_sklearn = parameters.get(owner, estimator).__init__.__module__.startswith("sklearn.")
        if option == "n_jobs" and not (value is None and is_sklearn):
            estimator.set_params(**{name: 1})
        elif option == "decision_function_shape":
            estimator.set_params(**{name: "ovr"})


def _serialize_value(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, PythonValue):
        return PythonValue.from_value(value.value)
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except TypeError, ValueError:
        return PythonValue.from_value(value)


def _deserialize_value(value: Any, default: Any) -> Any:
    """Restore what JSON loses: tuples, and integer keys such as those of `class_weight`."""
    if isinstance(value, PythonValue):
        return value.value
    if isinstance(value, dict):
        return {int(key) if key.isdecimal() else key: item for key, item in value.items()}
    return tuple(value) if isinstance(value, list) and isinstance(default, tuple) else value


def _format_cell(value: Any) -> int | float | str:
    if isinstance(value, PythonValue):
        return _format_object(value.value)
    return value if type(value) in (int, float, str) else str(value)


def _format_object(value: Any) -> str:
    text = getattr(value, "__qualname__", None) or " ".join(repr(value).split())
    return re.sub(r" at 0x[0-9a-f]+", "", text)[:_MAX_REPR_LENGTH]
