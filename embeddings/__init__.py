"""LLE, Isomap and PGDM as scikit-learn transformers."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from embeddings.estimators import LLE, PGDM, Isomap

__all__ = ["LLE", "PGDM", "Isomap"]


def __getattr__(name: str) -> type:
    # Imported lazily: workers use only the numerical modules, and scikit-learn is slow to load.
    if name in __all__:
        return getattr(import_module("embeddings.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
