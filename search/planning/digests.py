"""Digests of values and of code that are equal in every process.

`compute_digest` identifies data and options. `compute_fingerprint` identifies a custom estimator
with its code: installed code by its name and version, and other code, such as a notebook's, by its
bytecode and every object that it references.
"""

import copyreg
import dis
import hashlib
import json
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import Distribution, distributions, packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from pydantic import BaseModel

from embeddings.compilation import compute_source_digest
from trials.custom import CustomHyperparameters
from trials.families.base import EmbeddingFamily
from trials.learners.base import Learner

_NUMERICAL_PACKAGES = ("embeddings", "trials")
_NUMERICAL_LIBRARIES = ("numba", "numpy", "scikit-learn", "scipy")
# Fingerprints skip their source, because all stored results are keyed on the numerics version.
_PROJECT_PACKAGES = ("embeddings", "search", "trials")
_GLOBAL_LOAD_OPCODES = ("LOAD_GLOBAL", "LOAD_NAME")
# Attributes that Python adds to a class or a module, some of them only on first use.
_IMPLICIT_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__"),
    *("__builtins__", "__loader__", "__spec__", "__file__", "__cached__", "__path__"),
    *("__doc__", "__warningregistry__", "_abc_impl"),
}

_get_package_distributions = cache(packages_distributions)


def compute_digest(value: object) -> str:
    """Return 16 hexadecimal digits that identify `value`.

    No Python class or field name enters the digest, so a rename keeps stored keys valid: a
    dataclass counts as its values in declaration order. Only option names from the study file do.
    """
    text = json.dumps(value, sort_keys=True, default=_encode_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@cache
def get_numerics_version() -> str:
    """Return a digest of the numerical source and libraries, so no manual version is needed."""
    sources = map(compute_source_digest, _NUMERICAL_PACKAGES)
    return compute_digest([*sources, *map(version, _NUMERICAL_LIBRARIES)])


def compute_fingerprint(value: object) -> str:
    """Return a digest of `value` and its code, or a random one if `value` cannot be traversed."""
    try:
        return compute_digest(_ObjectEncoder().encode(value))
    except Exception:  # a change would go undetected, so stored results must never be reused
        return uuid.uuid4().hex[:16]


def find_requirements(value: object) -> set[str]:
    """Return the distributions that `value` references, such as "umap-learn==0.5.9"."""
    return _traverse_object(value).requirements


@cache
def find_distribution(package: str) -> Distribution | None:
    """Return the distribution that `import package` loads, or None for an editable install."""
    if package == "__main__" or package in sys.stdlib_module_names:
        return None
    try:
        spec = find_spec(package)
    except ValueError:  # the module was created in memory
        return None
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    roots = [str(Path(location).parent) for location in locations if location]
    for name in _get_package_distributions().get(package, ()):
        for distribution in distributions(name=name, path=roots):
            if distribution.read_text("RECORD") is not None:
                return distribution
    return None


class PickledByValue(dict):
    """A dict whose pickle includes the user's local modules, which a worker cannot import."""

    def __reduce__(self) -> tuple[Any, ...]:
        names = _traverse_object(list(self.values())).local_modules
        names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        modules = [sys.modules[name] for name in names if name in sys.modules]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.loads, (cloudpickle.dumps(dict(self)),)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _encode_as_json(value: Any) -> object:
    if isinstance(value, EmbeddingFamily | Learner):
        return value.key
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, CustomHyperparameters):  # its fields are not study options
        return list(value.model_dump(mode="json").values())
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    return value.tolist()


def _traverse_object(value: object) -> _ObjectEncoder:
    encoder = _ObjectEncoder()
    with suppress(Exception):  # the modules that were visited before the error still count
        encoder.encode(value)
    return encoder


class _ObjectEncoder:
    """Encodes any object as nested lists of strings, and records the modules that it uses."""

    def __init__(self) -> None:
        self.local_modules: set[str] = set()
        self.requirements: set[str] = set()
        # The objects are kept alive, so that no id is reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any) -> Any:
        value_type = type(value)
        if value is None or value is ... or value_type in (bool, int, float, complex, str, bytes):
            return repr(value)
        if value_type in (list, tuple):
            return [value_type.__name__, *map(self.encode, value)]
        if value_type in (set, frozenset):
            return sorted(str(self.encode(item)) for item in sorted(value, key=repr))
        if value_type in (dict, MappingProxyType):
            return [[self.encode(key), self.encode(item)] for key, item in value.items()]
        if value_type is np.ndarray and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if name := self._get_installed_name(value):
            return name
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        return self.encode(_get_state(value))

    def _get_installed_name(self, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            module, name = value.__name__, ""
        elif isinstance(value, type | FunctionType) or hasattr(value, "__qualname__"):
            module, name = getattr(value, "__module__", None) or "", value.__qualname__
        else:
            return None
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names or package in _PROJECT_PACKAGES:
            release = sys.version.split()[0]
        elif package and (distribution := find_distribution(package)):
            release = f"{distribution.name}=={distribution.version}"
            self.requirements.add(release)
        else:
            self.local_modules.add(module)
            return None
        # A closure or a bound method has state that its name does not identify.
        is_importable = isinstance(value, ModuleType | type) or (
            getattr(sys.modules.get(module), name, None) is value
        )
        return f"{module}.{name} {release}" if is_importable else None


def _get_state(value: Any) -> Any:
    if isinstance(value, type | ModuleType):
        members = {k: v for k, v in vars(value).items() if k not in _IMPLICIT_ATTRIBUTES}
        return [value.__name__, getattr(value, "__bases__", ()), members]
    if isinstance(value, FunctionType):
        referenced = {name: value.__globals__.get(name) for name in _list_globals(value.__code__)}
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, referenced]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [type(value), reduced]
    return [list(item) if isinstance(item, Iterator) else item for item in reduced]


def _list_globals(code: CodeType) -> Iterator[str]:
    """Yield the global names that `code` and its nested functions read."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _GLOBAL_LOAD_OPCODES:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_globals(constant)
