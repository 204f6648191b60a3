"""Fit and apply custom estimators reproducibly, on copies, with errors that name the estimator."""

import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from trials.dataset import FloatArray
from trials.hyperparameters import Hyperparameters
from trials.model_selection.inner_cv import NUMERICAL_ERRORS

TRANSFORM, PREDICT, PREDICT_PROBA = "transform", "predict", "predict_proba"
# In order of preference: the first method that the fitted estimator has is used.
CLASSIFIER_METHODS = (PREDICT_PROBA, "decision_function", PREDICT)
_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})
_STATES_ARE_SAVED = ContextVar("states_are_saved", default=False)


class CustomEstimatorError(RuntimeError):
    """A custom estimator raised an exception, which is the `__cause__` of this one."""


class CustomNumericalError(CustomEstimatorError, ArithmeticError):
    """A numerical failure. As with built-in solvers, it fails one candidate in one split."""


@dataclass(frozen=True)
class FitInputs:
    """Everything that determines the fit of a custom estimator."""

    label: str  # for messages: "boosting (max_depth 2)"
    template: Any  # the seeded, unfitted estimator; only copies are fitted
    rows: FloatArray
    y: np.ndarray | None
    seed: int

    def fit(self, methods: tuple[str, ...]) -> FittedEstimator:
        """Fit a copy of the template. Its output comes from the first of `methods` that it has."""
        with wrap_estimator_errors(self.label), _seed_global_generators(self.seed):
            estimator = copy_estimator(self.template)
            estimator.fit(*self._copy_arguments())
            method = next(name for name in methods if hasattr(estimator, name))
        return FittedEstimator(self.label, estimator, method, self.rows.shape[1], self)

    def fit_transform(self) -> tuple[FittedEstimator, FloatArray]:
        with wrap_estimator_errors(self.label), _seed_global_generators(self.seed):
            estimator = copy_estimator(self.template)
            if hasattr(estimator, "fit_transform"):
                output = estimator.fit_transform(*self._copy_arguments())
            else:
                estimator.fit(*self._copy_arguments())
                output = estimator.transform(self.rows.copy())
            coordinates = _to_matrix(output, len(self.rows))
        return FittedEstimator(
            self.label, estimator, TRANSFORM, self.rows.shape[1], self
        ), coordinates

    def _copy_arguments(self) -> list[np.ndarray]:
        """Return copies of `rows` and `y`, since an estimator may modify its inputs."""
        return [array.copy() for array in (self.rows, self.y) if array is not None]


@dataclass(frozen=True)
class FittedEstimator:
    label: str
    estimator: Any
    method: str
    n_columns: int
    fit_inputs: FitInputs | None  # None after the estimator has been saved and loaded

    def compute_output(self, rows: FloatArray) -> FloatArray:
        """Return the output of `method` for `rows`, shape (n_rows, n_outputs)."""
        with wrap_estimator_errors(self.label):
            return _to_matrix(getattr(self.estimator, self.method)(rows.copy()), len(rows))


@contextmanager
def wrap_estimator_errors(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error_type = (
            CustomNumericalError if isinstance(error, NUMERICAL_ERRORS) else CustomEstimatorError
        )
        raise error_type(
            f"Your estimator {label} raised {type(error).__name__}: {error}"
        ) from error


def copy_estimator(estimator: Any) -> Any:
    return copy(estimator) if _is_plain(estimator) else deepcopy(estimator)


def _is_plain(estimator: Any) -> bool:
    """Return whether `estimator` is a scikit-learn class with only immutable scalar attributes."""
    return type(estimator).__module__.startswith("sklearn.") and _PLAIN_TYPES.issuperset(
        map(type, vars(estimator).values())
    )


def skip_validation(estimator: Any) -> AbstractContextManager[None]:
    """Return a context that disables scikit-learn's checks of inputs and parameters.

    Use it only for finite rows and parameters that a fit has accepted. The checks stay on where
    other code could create new inputs, as in a Pipeline or a user's class.
    """
    from sklearn import config_context  # slow to import; only custom estimators need it

    if _is_plain(estimator):
        return config_context(assume_finite=True, skip_parameter_validation=True)
    return nullcontext()


@contextmanager
def preserve_random_states() -> Iterator[None]:
    """Restore the global generators on exit. Nested uses are free, which speeds up many fits."""
    if _STATES_ARE_SAVED.get():
        yield
        return
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    token = _STATES_ARE_SAVED.set(True)
    try:
        yield
    finally:
        _STATES_ARE_SAVED.reset(token)
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed what has no `random_state` that can be set, such as a shuffling splitter."""
    with preserve_random_states():
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        yield


def _to_matrix(output: Any, n_rows: int) -> FloatArray:
    matrix = np.asarray(output.toarray() if scipy.sparse.issparse(output) else output, np.float64)
    if matrix.ndim not in (1, 2) or len(matrix) != n_rows:
        raise ValueError(f"output has shape {matrix.shape}; expected {n_rows} rows in 1 or 2 axes")
    return matrix[:, None] if matrix.ndim == 1 else matrix


class CustomHyperparameters(Hyperparameters):
    """The key of one configured estimator in `CustomStep.estimators`."""

    fingerprint: str  # of the estimator's class, parameters and code
    shown: tuple[tuple[str, int | float | str], ...]


class CustomStep:
    """The state that custom embedding families and custom learners have in common."""

    hyperparameters_type = CustomHyperparameters

    def __init__(self, name: str, estimators: Mapping[CustomHyperparameters, Any]) -> None:
        self.name = self.title = name
        self.estimators = estimators
        self.startup_seconds = 0.0  # of a process's first fit, which may compile or import code
        self._templates: dict[CustomHyperparameters, tuple[int, str, Any]] = {}
        self._unset_seeds: dict[CustomHyperparameters, list[str]] = {}

    def format_label(self, params: CustomHyperparameters) -> str:
        options = "".join(f", {option} {value}" for option, value in params.shown)
        return f"{self.name!r} ({type(self.estimators[params]).__name__}{options})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_templates": {}}

    def _build_fit_inputs(
        self, params: CustomHyperparameters, rows: FloatArray, y: np.ndarray | None, seed: int
    ) -> FitInputs:
        """Return the fit's inputs, with `seed` in every `random_state` that the user left unset."""
        if params not in self._templates or self._templates[params][0] != seed:
            template = copy_estimator(self.estimators[params])
            if names := self._find_unset_seeds(params):
                template.set_params(**dict.fromkeys(names, seed))
            self._templates[params] = seed, self.format_label(params), template
        _, label, template = self._templates[params]
        return FitInputs(label, template, rows, y, seed)

    def _find_unset_seeds(self, params: CustomHyperparameters) -> list[str]:
        if params not in self._unset_seeds:
            self._unset_seeds[params] = [
                name
                for name, value in self.estimators[params].get_params().items()
                if value is None and name.rpartition("__")[2] == "random_state"
            ]
        return self._unset_seeds[params]
