"""Convert fitted dataclasses to and from named arrays, without pickle.

Custom estimators are serialized by skops, and are deserialized only if their types are trusted.
"""

import io
import re
import shlex
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from embeddings.isomap import IsomapProjection
from embeddings.lle import LLEProjection
from search.config.messages import StudyError, format_flag
from search.planning.digests import find_requirements
from search.storage.schema import FITTED_TYPES, StoredType
from trials.custom import (
    CLASSIFIER_METHODS,
    TRANSFORM,
    CustomEstimatorError,
    FitInputs,
    FittedEstimator,
)
from trials.dataset import FloatArray
from trials.families import FAMILIES
from trials.families.base import Projection
from trials.families.custom import CustomProjection
from trials.families.featurewise import NormalScores
from trials.learners import LEARNERS
from trials.learners.base import Scorer
from trials.learners.custom import CustomScorer
from trials.learners.extra_trees import Forest
from trials.pipeline import Branch

TRUST_VARIABLE = "NEUROFOLD_TRUST"
_N_PROBE_ROWS, _PROBE_TOLERANCE = 3, 1e-5
_PINNED_REQUIREMENT = re.compile(r"\w[\w.-]*==[\w.+]+")
# scikit-learn's classes hold only numbers, except in these modules, which read files or start
# processes.
_UNTRUSTED_SKLEARN_MODULES = re.compile(
    r"\b(_build_utils|utils|datasets|externals|experimental|callback|tests|conftest)\b"
)
_TRUSTED_NAMES = ("numpy.dtype", "numpy.mean", "numpy.median", "sklearn.utils._bunch.Bunch")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an uncompressed `.npz` file."""
    content = path.read_bytes()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > len(content):  # models are never compressed, and this one could exhaust the memory
        raise ValueError(f"{path}: uncompressed size {size} exceeds file size {len(content)}.")
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return dict(arrays)


def flatten_fitted(value: Any, path: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield the dotted path and the array of everything in `value`.

    A dataclass yields its type tag and a tuple its length, before their contents. None is omitted.
    """
    if isinstance(value, FittedEstimator):
        value = serialize_estimator(value)
    if is_dataclass(value):
        tag, keys = _get_stored_type(type(value))
        if path:
            yield path, np.array(tag)
        for field in fields(value):
            yield from flatten_fitted(getattr(value, field.name), _join(path, keys[field.name]))
    elif isinstance(value, tuple):
        yield path, np.array(len(value))
        for index, item in enumerate(value):
            yield from flatten_fitted(item, _join(path, index))
    elif value is not None:
        yield path, np.asarray(value)


def rebuild_fitted(annotation: Any, arrays: Mapping[str, Any], path: str = "") -> Any:
    """Return the value of type `annotation` that `flatten_fitted` stored under `path`.

    At a custom estimator's path, `arrays` must hold the object to use.
    """
    if annotation is FittedEstimator:
        return arrays[path]
    if get_origin(annotation) is Union:
        if path not in arrays and type(None) in get_args(annotation):
            return None
        annotation = get_args(annotation)[0]
    if annotation in (Projection, Scorer):
        step_types = {_get_stored_type(step).tag: step for step in list_step_types()}
        annotation = step_types[str(arrays[path])]
    if get_origin(annotation) is tuple:
        item_paths = (_join(path, index) for index in range(int(arrays[path])))
        return tuple(rebuild_fitted(get_args(annotation)[0], arrays, item) for item in item_paths)
    if isinstance(annotation, type) and is_dataclass(annotation):
        annotations = get_type_hints(annotation)
        values = {
            field: rebuild_fitted(annotations[field], arrays, _join(path, key))
            for field, key in _get_stored_type(annotation).keys.items()
        }
        return annotation(**values)
    array, dtype_kinds = arrays[path], "U" if annotation is str else "bif"
    if array.dtype.kind not in dtype_kinds or (annotation in (int, float, str) and array.ndim):
        raise TypeError(f"{path} is {array.dtype} of shape {array.shape}; expected {annotation}.")
    return array.item() if array.ndim == 0 else array


def list_step_types() -> list[type]:
    """Return every class that a model file may name as a projection or a scorer."""
    projections = [family.projection_type for family in FAMILIES.values()]
    scorers = [
        learner.scorer_type for learners in LEARNERS.values() for learner in learners.values()
    ]
    return [*projections, *scorers, CustomProjection, CustomScorer]


def _get_stored_type(fitted_class: type) -> StoredType:
    if (name := fitted_class.__name__) not in FITTED_TYPES:
        raise TypeError(
            f"{name} has no stored names. Add it to search.storage.schema.FITTED_TYPES."
        )
    return FITTED_TYPES[name]


def _join(path: str, key: str | int) -> str:
    return f"{path}.{key}" if path else str(key)


def contains_nan(value: Any) -> bool:
    """Return whether any array or number in nested dataclasses and tuples is NaN."""
    if value is None or isinstance(value, FittedEstimator):  # probed when it was deserialized
        return False
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    return any(map(contains_nan, value)) if isinstance(value, tuple) else np.isnan(value).any()


def is_valid_branch(branch: Branch, n_columns: int) -> bool:
    """Return whether the arrays are safe to pass to compiled kernels, which check no bounds."""
    return _is_valid_projection(branch.embedding.projection, n_columns) and all(
        _is_valid_forest(head.scorer, head.n_dimensions)
        for head in branch.heads
        if isinstance(head.scorer, Forest)
    )


def _is_valid_projection(projection: Projection, n_columns: int) -> bool:
    if isinstance(projection, NormalScores):
        return projection.quantiles.ndim == 2 and len(projection.quantiles) == n_columns
    if not isinstance(projection, LLEProjection | IsomapProjection):
        return True
    reference, n_rows = projection.reference, len(projection.reference.rows)
    expected_shapes = [
        (reference.rows, (n_rows, n_columns)),
        (reference.center, (n_columns,)),
        (reference.weights, (n_columns,)),
        (reference.squared_norms, (n_rows,)),
    ]
    if isinstance(projection, LLEProjection):
        expected_shapes.append((projection.coordinates[:, 0], (n_rows,)))
    else:
        n_landmarks = len(projection.axes)
        expected_shapes.append((projection.geodesics, (n_rows, n_landmarks)))
        expected_shapes.append((projection.mean_squares, (n_landmarks,)))
    return 0 < projection.n_neighbors <= n_rows and all(
        array.shape == shape and np.isfinite(array).all() for array, shape in expected_shapes
    )


def _is_valid_forest(forest: Forest, n_columns: int) -> bool:
    n_nodes, is_split = len(forest.left_child), forest.left_child != 0
    return (
        len(forest.feature) == len(forest.threshold) == len(forest.value) == n_nodes
        and _are_valid_indices(forest.roots, n_nodes)
        and _are_valid_indices(forest.left_child[is_split], n_nodes - 1)
        and _are_valid_indices(forest.feature[is_split], n_columns)
    )


def _are_valid_indices(indices: np.ndarray, size: int) -> bool:
    return indices.dtype.kind == "i" and bool(((indices >= 0) & (indices < size)).all())


@dataclass(frozen=True)
class SerializedEstimator:
    """A `FittedEstimator` as arrays, in one of three states.

    `content` is the fitted estimator. If skops cannot serialize that, as with UMAP's compiled
    functions, it is the unfitted one, which is refitted to `rows` and `y` on loading. If both
    fail, it is None and `failure` gives the error.
    """

    label: str
    method: str
    n_columns: int
    requirements: str  # space-separated `package==version` pins
    content: np.ndarray | None = None
    probe_outputs: FloatArray | None = None  # (_N_PROBE_ROWS, n_outputs), to verify a loaded copy
    rows: FloatArray | None = None
    y: np.ndarray | None = None
    seed: int = 0
    failure: str = ""

    def list_pins(self) -> list[str]:
        """Return the well-formed pins in `requirements`, which comes from an untrusted file."""
        return list(filter(_PINNED_REQUIREMENT.fullmatch, self.requirements.split()))

    def describe_failure(self) -> str:
        """Return the message for an estimator that has no `content`."""
        return (
            "The final model cannot be applied, because skops could not save the custom estimator "
            f"{self.label} ({self.failure.rstrip('.')}). The results remain valid. To get a model, "
            "define its classes and functions at the top level, with no lambda, and run the study "
            "again."
        )


def serialize_estimator(fitted: FittedEstimator) -> SerializedEstimator:
    """Return the first state of `SerializedEstimator` that reproduces the outputs when loaded."""
    from skops.io import dumps, get_untrusted_types

    inputs = fitted.fit_inputs
    assert inputs is not None, "an estimator that was read from a file cannot be written again"
    requirements = " ".join(sorted(find_requirements([inputs.template, dumps])))
    header = SerializedEstimator(fitted.label, fitted.method, fitted.n_columns, requirements)
    with_inputs = replace(header, rows=inputs.rows, y=inputs.y, seed=inputs.seed)
    for state, estimator in ((header, fitted.estimator), (with_inputs, inputs.template)):
        try:
            content, outputs = dumps(estimator), _compute_probe_outputs(fitted)
            serialized = replace(state, content=np.frombuffer(content, "i1"), probe_outputs=outputs)
            loaded = _load_content(serialized, get_untrusted_types(data=content))
            _restore_estimator(serialized, loaded)
        except Exception as error:  # the estimator's own code runs, and may raise anything
            failure = f"{type(error).__name__}: {error}"
        else:
            return serialized
    return replace(header, failure=failure)


def find_serialized_estimators(arrays: Mapping[str, np.ndarray]) -> dict[str, SerializedEstimator]:
    """Return the custom estimators in a model's arrays by path, without deserializing them."""
    tag = _get_stored_type(SerializedEstimator).tag
    return {
        path: rebuild_fitted(SerializedEstimator, arrays, path)
        for path, array in arrays.items()
        if array.ndim == 0 and array.item() == tag
    }


def deserialize_estimators(
    by_path: Mapping[str, SerializedEstimator], trust: Collection[str]
) -> dict[str, FittedEstimator]:
    """Return the estimators by path. If that fails, name any package whose version has changed."""
    from sklearn.exceptions import InconsistentVersionWarning

    for serialized in by_path.values():
        if serialized.content is None:
            raise StudyError(serialized.describe_failure())
    try:
        # The probe outputs test what this warning only suspects.
        with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            return _load_trusted_estimators(by_path, trust)
    except Exception as error:  # another version's classes may raise anything
        pins = {pin for serialized in by_path.values() for pin in serialized.list_pins()}
        if not (
            changed := {pin: actual for pin in sorted(pins) if (actual := _get_pin(pin)) != pin}
        ):
            raise
        cause = f"Its custom estimators failed to load ({type(error).__name__}: {error})."
        raise StudyError(
            f"The model was saved with {', '.join(changed)}, and this environment has "
            f"{', '.join(changed.values())}. Use the model where the saved versions are "
            "installed, or run its study again to refit it under the present ones. "
            f"{error if isinstance(error, StudyError) else cause}"
        ) from error


def _get_pin(pin: str) -> str:
    """Return the installed version of the package in `pin`, in the same form."""
    package = pin.partition("==")[0]
    try:
        return f"{package}=={version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _load_trusted_estimators(
    by_path: Mapping[str, SerializedEstimator], trust: Collection[str]
) -> dict[str, FittedEstimator]:
    """Return the estimators by path. Nothing is imported or built until every type is trusted."""
    from skops.io import get_untrusted_types

    type_names: set[str] = set()
    for serialized in by_path.values():
        assert serialized.content is not None
        type_names.update(get_untrusted_types(data=serialized.content.tobytes()))
    custom_names = {name for name in type_names if not _is_trusted_by_default(name)}
    _check_trusted(custom_names, trust)
    estimators = {}
    for path, serialized in by_path.items():
        try:
            estimators[path] = _load_content(serialized, type_names)
        except (ImportError, AttributeError) as error:
            raise StudyError(
                f"The model needs the code of {serialized.label}: {error}. Install or define it "
                f"first. The model was saved with {serialized.requirements}."
            ) from error
    if not custom_names:
        # Fitting runs more code than predicting: a Pipeline's `memory`, for one, reads pickles.
        refitted = (type(estimators[path]) for path in by_path if by_path[path].rows is not None)
        _check_trusted({f"{cls.__module__}.{cls.__name__}" for cls in refitted}, trust)
    return {path: _restore_estimator(by_path[path], estimators[path]) for path in by_path}


def _load_content(serialized: SerializedEstimator, trusted: Iterable[str]) -> Any:
    from skops.io import loads

    assert serialized.content is not None
    return loads(serialized.content.tobytes(), trusted=list(trusted))


def _restore_estimator(serialized: SerializedEstimator, estimator: Any) -> FittedEstimator:
    """Refit `estimator` if necessary, and check that it reproduces the probe outputs."""
    label, method, expected = serialized.label, serialized.method, serialized.probe_outputs
    if method not in (TRANSFORM, *CLASSIFIER_METHODS) or expected is None:
        raise ValueError(f"method={method!r} is not an output method, or has no probe outputs.")
    if serialized.rows is None:
        fitted = FittedEstimator(label, estimator, method, serialized.n_columns, None)
    else:
        inputs = FitInputs(label, estimator, serialized.rows, serialized.y, serialized.seed)
        fitted = inputs.fit_transform()[0] if method == TRANSFORM else inputs.fit((method,))
    try:
        tolerance = _PROBE_TOLERANCE * np.abs(expected).max()
        np.testing.assert_allclose(_compute_probe_outputs(fitted), expected, rtol=0, atol=tolerance)
    except (AssertionError, CustomEstimatorError) as error:
        raise StudyError(
            f"{label} no longer gives the outputs that it gave when it was saved. Use the same "
            f"code, with {serialized.requirements}, or run the study again."
        ) from error
    return fitted


def _compute_probe_outputs(fitted: FittedEstimator) -> FloatArray:
    """Return the outputs for fixed rows, which are equal on every machine and are no subject's."""
    indices = np.arange(_N_PROBE_ROWS * fitted.n_columns).reshape(_N_PROBE_ROWS, -1)
    return fitted.compute_output(np.sin(indices**2 + 1.0))


def _check_trusted(type_names: Collection[str], trust: Collection[str]) -> None:
    if set(type_names) - set(trust):
        names = sorted(type_names)
        raise StudyError(
            "Loading this model runs code that is not part of neurofold. If you trust its author "
            f"and these types, name them:\n  command line:  {format_flag('trust', names)}\n"
            f"  Python:        trust={names}\n"
            f"  MLflow:        {TRUST_VARIABLE}={shlex.quote(','.join(names))}"
        )


def _is_trusted_by_default(name: str) -> bool:
    """Return whether `name` is a scikit-learn model class or feature-scoring function."""
    module, _, attribute = name.rpartition(".")
    is_model_module = module.startswith("sklearn.") and not _UNTRUSTED_SKLEARN_MODULES.search(
        module
    )
    if is_model_module and "__" not in name:
        with suppress(ImportError, AttributeError):
            member = getattr(import_module(module), attribute)
            scores_features = module.startswith("sklearn.feature_selection.")
            return member.__module__ == module and (isinstance(member, type) or scores_features)
    return name in _TRUSTED_NAMES
