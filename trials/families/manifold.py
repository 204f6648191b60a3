"""The LLE and Isomap families, and the cached distances and neighbours that they share."""

from dataclasses import dataclass, field, replace

from pydantic import Field

from embeddings.isomap import IsomapProjection, fit_isomap
from embeddings.landmarks import count_landmarks, draw_landmarks, needs_landmarks
from embeddings.lle import LLEProjection, fit_lle
from embeddings.neighbors import Neighbors, ReferenceRows, find_neighbors
from trials.dataset import FloatArray
from trials.families.base import (
    EmbeddingData,
    EmbeddingFamily,
    EmbeddingFit,
    cap_dimension_counts,
    scale_neighbor_counts,
)
from trials.hyperparameters import Hyperparameters, ParameterGrid

LANDMARK_STRIDE = 4  # in a large cohort, Isomap maps a row by its geodesics to every 4th landmark
_SORT_DEPTH = 32


class NeighborHyperparameters(Hyperparameters):
    neighbors: int = Field(
        10,
        ge=1,
        description="How many of the most similar subjects make up a subject's neighbourhood (K). "
        "Few follow fine, curved structure; many give a smoother and steadier embedding.",
    )

    def get_complexity(self) -> tuple[float, ...]:
        return (-self.neighbors,)  # more neighbours give a smoother embedding


@dataclass(frozen=True)
class Geometry:
    """The training rows and their pairwise distances under one metric."""

    reference: ReferenceRows
    squared_distances: FloatArray  # (n_rows, n_rows)
    _sorted: dict[int, Neighbors] = field(default_factory=dict, init=False, repr=False)

    def get_neighbors(self, n_neighbors: int) -> Neighbors:
        """Return each row's nearest rows. The cached sort's depth depends only on `n_neighbors`."""
        n_others = len(self.squared_distances) - 1
        if n_neighbors > n_others:
            raise ValueError(f"n_neighbors={n_neighbors} must be less than n_rows={n_others + 1}.")
        depth = min(_SORT_DEPTH * -(-n_neighbors // _SORT_DEPTH), n_others)
        if depth not in self._sorted:
            self._sorted[depth] = find_neighbors(self.squared_distances, depth, exclude_self=True)
        return self._sorted[depth].take_nearest(n_neighbors)


def get_euclidean_geometry(data: EmbeddingData) -> Geometry:
    return data.get_or_compute("euclidean", lambda: _compute_geometry(data.rows))


def get_landmark_geometry(data: EmbeddingData) -> Geometry:
    """Return the geometry of the neighbour graph's nodes: all rows, or landmarks if too many."""
    rows = data.rows
    if not needs_landmarks(len(rows)):
        return get_euclidean_geometry(data)
    return data.get_or_compute(
        "landmarks", lambda: _compute_geometry(rows[draw_landmarks(len(rows), data.seed)])
    )


def _compute_geometry(rows: FloatArray) -> Geometry:
    reference = ReferenceRows.from_rows(rows)
    return Geometry(reference, reference.squared_euclidean)


def extend_to_all_rows(fit: EmbeddingFit, data: EmbeddingData) -> EmbeddingFit:
    """Return an embedding of all rows from one of the landmarks, by the out-of-sample map."""
    if not needs_landmarks(len(data.rows)):
        return fit
    return replace(fit, coordinates=fit.projection.transform(data.rows))


def estimate_extension_runtime(n_neighbors: int, n_rows: int, n_features: int) -> float:
    """Return the approximate seconds of `extend_to_all_rows`."""
    per_pair = 3.5e-9 + 2.7e-11 * n_features + 1.3e-10 * n_neighbors
    return needs_landmarks(n_rows) * n_rows * count_landmarks(n_rows) * per_pair


def estimate_distance_runtime(n_rows: int, n_features: int) -> float:
    """Return the approximate seconds of `get_euclidean_geometry` and one neighbour sort."""
    return n_rows * (4e-6 + 4e-9 * n_features) + n_rows**2 * (4e-9 + 2.2e-11 * n_features)


class LLEFamily(EmbeddingFamily[NeighborHyperparameters]):
    name = "lle"
    title = "LLE"
    hyperparameters_type = NeighborHyperparameters
    projection_type = LLEProjection
    has_graph = True

    def get_default_grid(self, n_rows: int) -> ParameterGrid:
        return {
            "neighbors": scale_neighbor_counts([10, 20, 40], n_rows),
            "dimensions": cap_dimension_counts([2, 5, 10, 20], n_rows),
        }

    def get_max_dimensions(
        self, params: NeighborHyperparameters, n_rows: int, n_features: int
    ) -> int:
        n_nodes = count_landmarks(n_rows)
        return min(n_nodes - 1, n_features) if params.neighbors < n_nodes else 0

    def fit(
        self, data: EmbeddingData, params: NeighborHyperparameters, n_dimensions: int
    ) -> EmbeddingFit:
        geometry = get_landmark_geometry(data)
        neighbors = geometry.get_neighbors(params.neighbors)
        projection = fit_lle(geometry.reference, neighbors, n_dimensions)
        return extend_to_all_rows(EmbeddingFit(projection.coordinates, projection), data)

    def estimate_runtime(
        self, params: NeighborHyperparameters, n_rows: int, n_features: int, n_dimensions: int
    ) -> float:
        n_nodes = count_landmarks(n_rows)
        extension = estimate_extension_runtime(params.neighbors, n_rows, n_features)
        weights = 4e-9 * n_rows * params.neighbors**2
        n_iterations = 50 + 2 * n_dimensions
        spectrum = 1e-11 * n_nodes**3 + n_iterations * (8e-6 + 3e-10 * n_nodes**2)
        return estimate_distance_runtime(n_nodes, n_features) / 3 + weights + spectrum + extension


class IsomapFamily(EmbeddingFamily[NeighborHyperparameters]):
    name = "isomap"
    title = "Isomap"
    hyperparameters_type = NeighborHyperparameters
    projection_type = IsomapProjection
    has_graph = True

    def get_default_grid(self, n_rows: int) -> ParameterGrid:
        return {
            "neighbors": scale_neighbor_counts([10, 30], n_rows),
            "dimensions": cap_dimension_counts([2, 5, 10, 20], n_rows),
        }

    def get_max_dimensions(
        self, params: NeighborHyperparameters, n_rows: int, n_features: int
    ) -> int:
        return get_max_isomap_dimensions(params.neighbors, n_rows)

    def fit(
        self, data: EmbeddingData, params: NeighborHyperparameters, n_dimensions: int
    ) -> EmbeddingFit:
        geometry = get_landmark_geometry(data)
        return embed_by_isomap(data, geometry, params.neighbors, n_dimensions)

    def estimate_runtime(
        self, params: NeighborHyperparameters, n_rows: int, n_features: int, n_dimensions: int
    ) -> float:
        distances = estimate_distance_runtime(count_landmarks(n_rows), n_features) / 2
        extension = estimate_extension_runtime(params.neighbors, n_rows, n_features)
        return (
            distances + estimate_isomap_runtime(params.neighbors, n_rows, n_dimensions) + extension
        )


def embed_by_isomap(
    data: EmbeddingData, geometry: Geometry, n_neighbors: int, n_dimensions: int
) -> EmbeddingFit:
    """Return the Isomap embedding of all rows, given the `geometry` of their landmarks."""
    neighbors = geometry.get_neighbors(n_neighbors)
    fit = fit_isomap(geometry.reference, geometry.squared_distances, neighbors, n_dimensions)
    is_large = needs_landmarks(len(data.rows))
    projection = fit.subsample_projection(LANDMARK_STRIDE) if is_large else fit.projection
    return extend_to_all_rows(EmbeddingFit(fit.coordinates, projection, fit.n_bridges), data)


def get_max_isomap_dimensions(n_neighbors: int, n_rows: int) -> int:
    n_nodes = count_landmarks(n_rows)
    return n_nodes - 1 if n_neighbors < n_nodes else 0


def estimate_isomap_runtime(n_neighbors: int, n_rows: int, n_dimensions: int) -> float:
    """Return the approximate seconds of `embed_by_isomap`, excluding the distances."""
    n_nodes = count_landmarks(n_rows)
    paths = n_nodes**2 * (6e-9 + 3e-10 * n_neighbors + 6e-12 * n_nodes)
    n_iterations = 40 + 4 * n_dimensions
    return paths + n_iterations * (8e-6 + 1e-10 * n_nodes**2)
