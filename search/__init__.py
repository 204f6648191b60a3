"""The Python interface of neurofold.

Examples
--------
>>> from search import Study, load_model, run
>>> study = Study(data={"tables": ["cohort.csv"], "label": "diagnosis"})
>>> results = run(study, "my-study")  # doctest: +SKIP
>>> load_model("my-study").predict(new_subjects)  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from search.caches import ensure_writable_cache

if TYPE_CHECKING:
    from search.api.checking import check
    from search.api.classifier import load_model
    from search.api.prediction import predict
    from search.api.running import run
    from search.config.messages import StudyError
    from search.config.study import Study
    from search.estimators import SearchClassifier, SearchRegressor
    from search.storage.results import Results, load_results

__all__ = [
    "Results",
    "SearchClassifier",
    "SearchRegressor",
    "Study",
    "StudyError",
    "check",
    "load_model",
    "load_results",
    "predict",
    "run",
]

ensure_writable_cache()  # before any kernel is imported

# Imported on first use, so that `--help` and Ray's workers load only what they need.
_MODULES = {
    "Results": "search.storage.results",
    "SearchClassifier": "search.estimators",
    "SearchRegressor": "search.estimators",
    "Study": "search.config.study",
    "StudyError": "search.config.messages",
    "check": "search.api.checking",
    "load_model": "search.api.classifier",
    "load_results": "search.storage.results",
    "predict": "search.api.prediction",
    "run": "search.api.running",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
