"""Principal component analysis, which equals classical MDS of Euclidean distances."""

from dataclasses import dataclass

import numpy as np

from embeddings.eigensolvers import ZERO_EIGENVALUE, compute_lowest_eigenpairs, fix_signs
from embeddings.isomap import solve_classical_mds
from trials.dataset import FloatArray
from trials.families.base import EmbeddingData, EmbeddingFamily, EmbeddingFit, cap_dimension_counts
from trials.families.manifold import estimate_distance_runtime, get_euclidean_geometry
from trials.hyperparameters import Hyperparameters, ParameterGrid


@dataclass(frozen=True)
class PCAProjection:
    axes: FloatArray  # (n_features, n_dimensions)
    offset: FloatArray  # (n_dimensions,) the training mean along the axes

    def transform(self, rows: FloatArray) -> FloatArray:
        coordinates = rows @ self.axes
        coordinates -= self.offset
        return coordinates


class PCAFamily(EmbeddingFamily[Hyperparameters]):
    name = "pca"
    title = "PCA"
    hyperparameters_type = Hyperparameters
    projection_type = PCAProjection

    def get_default_grid(self, n_rows: int) -> ParameterGrid:
        return {"dimensions": cap_dimension_counts([2, 5, 10, 20, 40], n_rows)}

    def get_max_dimensions(self, params: Hyperparameters, n_rows: int, n_features: int) -> int:
        return min(n_rows - 1, n_features)

    def fit(self, data: EmbeddingData, params: Hyperparameters, n_dimensions: int) -> EmbeddingFit:
        axes = fix_signs(_compute_principal_axes(data, n_dimensions))
        projection = PCAProjection(axes, data.rows.mean(axis=0) @ axes)
        return EmbeddingFit(projection.transform(data.rows), projection)

    def estimate_runtime(
        self, params: Hyperparameters, n_rows: int, n_features: int, n_dimensions: int
    ) -> float:
        size = min(n_rows, n_features)
        products = estimate_distance_runtime(size, max(n_rows, n_features))
        setup = 1e-4 + 8e-9 * n_rows * n_features + products
        return setup + 7e-11 * size**3 + 4e-7 * size * n_dimensions


def _compute_principal_axes(data: EmbeddingData, n_dimensions: int) -> FloatArray:
    """Return the unit axes of non-zero variance, from the smaller of the two Gram matrices."""
    n_rows, n_features = data.rows.shape
    if n_features > n_rows:
        geometry = get_euclidean_geometry(data)
        squared = geometry.squared_distances
        values, vectors = solve_classical_mds(squared, n_dimensions, may_repeat=True)
        return geometry.reference.rows.T @ (vectors / np.sqrt(values))
    centered = data.rows - data.rows[0]  # exact for a constant column, unlike its mean
    centered -= centered.mean(axis=0)
    n_axes = min(n_dimensions, n_features)
    values, axes = compute_lowest_eigenpairs(-(centered.T @ centered), n_axes)
    return axes[:, values < ZERO_EIGENVALUE * values[0]]
