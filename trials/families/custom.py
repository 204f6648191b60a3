"""A custom scikit-learn transformer as an embedding family."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trials.custom import CustomHyperparameters, CustomStep, FittedEstimator
from trials.dataset import FloatArray
from trials.families.base import EmbeddingData, EmbeddingFamily, EmbeddingFit
from trials.hyperparameters import ParameterGrid
from trials.targets import Target


@dataclass(frozen=True)
class CustomProjection:
    fitted: FittedEstimator

    def transform(self, rows: FloatArray) -> FloatArray:
        return self.fitted.compute_output(rows)


class CustomFamily(CustomStep, EmbeddingFamily[CustomHyperparameters]):
    """The transformer receives labels only if `uses_labels`, so a wrong guess cannot leak them."""

    projection_type = CustomProjection
    has_dimensions = False  # its leading columns need not be a lower-dimensional embedding

    def __init__(
        self, name: str, estimators: Mapping[CustomHyperparameters, Any], supervised: bool | None
    ) -> None:
        super().__init__(name, estimators)
        self.is_supervision_explicit, self.uses_labels = supervised is not None, bool(supervised)
        self.seconds_per_row: dict[CustomHyperparameters, float] = {}  # measured in trial fits

    @property
    def key(self) -> str:
        return f"{self.name} {'with' if self.uses_labels else 'without'} labels"

    def get_supervision_labels(
        self, target: Target, hidden: np.ndarray | bool = False
    ) -> np.ndarray:
        """Return the target's values, of any dtype, as an array with the `hidden` rows masked."""
        return np.ma.masked_array(target.values, np.broadcast_to(hidden, len(target.values)).copy())

    def get_default_grid(self, n_rows: int) -> ParameterGrid:
        return {}

    def get_max_dimensions(
        self, params: CustomHyperparameters, n_rows: int, n_features: int
    ) -> int:
        """Return an estimate for the cost model only: every output column is used."""
        requested = getattr(self.estimators[params], "n_components", None)
        return requested if isinstance(requested, int) and requested > 0 else n_features

    def fit(
        self, data: EmbeddingData, params: CustomHyperparameters, n_dimensions: int
    ) -> EmbeddingFit:
        rows, labels = data.rows, np.ma.asarray(data.labels)
        hidden = np.full(len(rows), labels.recordmask) & self.uses_labels
        y = labels.data[~hidden] if self.uses_labels else None
        inputs = self._build_fit_inputs(params, rows[~hidden], y, data.seed)
        fitted, output = inputs.fit_transform()
        coordinates = np.empty((len(rows), output.shape[1]))
        coordinates[~hidden] = output
        if hidden.any():
            coordinates[hidden] = fitted.compute_output(rows[hidden])
        return EmbeddingFit(coordinates, CustomProjection(fitted))

    def estimate_runtime(
        self, params: CustomHyperparameters, n_rows: int, n_features: int, n_dimensions: int
    ) -> float:
        rates = self.seconds_per_row
        return n_rows * rates.get(params, sum(rates.values()) / max(1, len(rates)))
