"""Locally linear embedding (Roweis and Saul 2000), with an out-of-sample map."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from embeddings.arrays import FloatArray, IntArray
from embeddings.compilation import compile_kernel
from embeddings.eigensolvers import (
    compute_lowest_eigenpairs,
    fix_signs,
    prefers_lanczos,
    run_lanczos,
)
from embeddings.neighbors import Neighbors, ReferenceRows

DEFAULT_REG = 1e-3
_SYSTEMS_PER_BATCH = 32
# Makes the singular cost matrix positive definite without changing its eigenvectors.
_SHIFT = 1e-8
_MIN_BANDED_ROWS = 500


@dataclass(frozen=True)
class LLEProjection:
    """The out-of-sample map: a row's barycentric weights applied to its neighbours' coordinates."""

    reference: ReferenceRows
    n_neighbors: int
    reg: float
    coordinates: FloatArray  # (n_rows, n_dimensions)

    def transform(self, rows: FloatArray) -> FloatArray:
        return self.reference.map_neighbors(rows, self.n_neighbors, self.transform_neighbors)

    def transform_neighbors(self, neighbors: Neighbors) -> FloatArray:
        """Return the coordinates (n_rows, n_dimensions) of rows with these `neighbors`."""
        weights = compute_barycenter_weights(neighbors, self.reference.squared_euclidean, self.reg)
        return (
            _build_sparse_weights(neighbors.indices, weights, len(self.coordinates))
            @ self.coordinates
        )


def fit_lle(
    reference: ReferenceRows, neighbors: Neighbors, n_dimensions: int, reg: float = DEFAULT_REG
) -> LLEProjection:
    """Embed the reference rows, given their `neighbors`.

    The coordinates are the lowest zero-sum eigenvectors of (I − W)ᵀ(I − W). Their number is below
    that of the distinct rows, since further ones could only separate duplicates.
    """
    n_rows, n_neighbors = neighbors.indices.shape
    n_dimensions = min(n_dimensions, int((~neighbors.find_duplicates()).sum()) - 1)
    if n_dimensions == 0:
        return LLEProjection(reference, n_neighbors, reg, np.empty((n_rows, 0)))
    weights = compute_barycenter_weights(neighbors, reference.squared_euclidean, reg)
    vectors = _compute_lowest_vectors(neighbors, weights, n_dimensions)
    return LLEProjection(reference, n_neighbors, reg, fix_signs(vectors))


def compute_barycenter_weights(neighbors: Neighbors, squared: FloatArray, reg: float) -> FloatArray:
    """Return the reconstruction weights (n_rows, n_neighbors). Each row sums to 1."""
    weights = np.empty(neighbors.squared_distances.shape)
    width = min(max(len(weights), 1), _SYSTEMS_PER_BATCH)
    _solve_local_systems(
        neighbors.indices, neighbors.squared_distances, squared, reg, width, weights
    )
    return weights / weights.sum(axis=1, keepdims=True)


def _build_sparse_weights(
    indices: IntArray, weights: FloatArray, n_columns: int
) -> scipy.sparse.csr_array:
    indptr = np.arange(len(indices) + 1) * indices.shape[1]
    return scipy.sparse.csr_array(
        (weights.ravel(), indices.ravel(), indptr), shape=(len(indices), n_columns)
    )


def _compute_lowest_vectors(
    neighbors: Neighbors, weights: FloatArray, n_dimensions: int
) -> FloatArray:
    """Return the eigenvectors by Lanczos if no eigenvalue can repeat, else by the dense solver.

    Eigenvalues repeat under symmetry, at 0 with several closed components, and from 1 upward, where
    an eigenvector may be supported on duplicates or on rows that are no row's neighbour.
    """
    indices, n_rows = neighbors.indices, len(weights)
    if prefers_lanczos(n_rows, n_dimensions) and not neighbors.may_be_symmetric():
        graph = _build_sparse_weights(indices, weights, n_rows)
        if _count_closed_components(graph, indices) == 1:
            inverses, vectors = _run_shift_invert(graph, indices, weights, n_dimensions)
            if len(inverses) == n_dimensions and inverses[-1] > 1.001:
                return vectors
    cost = _build_cost_matrix(indices, weights)
    # Raise the eigenvalue of the constant vector above all others.
    cost += 2 * scipy.linalg.lapack.dlange("1", cost.T) / n_rows
    return compute_lowest_eigenpairs(cost, n_dimensions)[1]


def _count_closed_components(graph: scipy.sparse.csr_array, indices: IntArray) -> int:
    """Count the strong components without an outgoing edge. A connected graph may have several."""
    n_components, components = scipy.sparse.csgraph.connected_components(graph, connection="strong")
    has_outgoing_edge = (components[indices] != components[:, None]).any(axis=1)
    return n_components - len(np.unique(components[has_outgoing_edge]))


def _run_shift_invert(
    graph: scipy.sparse.csr_array, indices: IntArray, weights: FloatArray, n_dimensions: int
) -> tuple[FloatArray, FloatArray]:
    """Return the leading eigenpairs of the inverse of the cost matrix."""
    n_rows = len(indices)
    if n_rows >= _MIN_BANDED_ROWS:
        # On a low-dimensional manifold, reordering the rows makes the matrix narrowly banded.
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(graph)
        ranks = np.argsort(order)
        renumbered = ranks[indices[order]]
        bandwidth = np.ptp(np.column_stack([renumbered, np.arange(n_rows)]), axis=1).max()
        if 3 * bandwidth < n_rows:
            solve = _make_banded_solver(_build_cost_matrix(renumbered, weights[order]), bandwidth)
            inverses, vectors = run_lanczos(solve, n_rows, n_dimensions)
            return inverses, vectors[ranks]
    return run_lanczos(
        _make_dense_solver(_build_cost_matrix(indices, weights)), n_rows, n_dimensions
    )


def _make_dense_solver(cost: FloatArray) -> Callable[[FloatArray], FloatArray]:
    factor = scipy.linalg.cholesky(cost.T, lower=True, overwrite_a=True, check_finite=False)
    return lambda v: scipy.linalg.blas.dtrsv(
        factor, scipy.linalg.blas.dtrsv(factor, v, lower=1), lower=1, trans=1
    )


def _make_banded_solver(cost: FloatArray, bandwidth: int) -> Callable[[FloatArray], FloatArray]:
    band = np.zeros((bandwidth + 1, len(cost)), order="F")
    for offset in range(bandwidth + 1):
        band[offset, : len(cost) - offset] = cost.diagonal(offset)
    factor = scipy.linalg.cholesky_banded(band, lower=True, overwrite_ab=True, check_finite=False)
    return lambda v: scipy.linalg.lapack.dpbtrs(factor, v, lower=1)[0]


def _build_cost_matrix(indices: IntArray, weights: FloatArray) -> FloatArray:
    """Return (I − W)ᵀ(I − W) + _SHIFT · I, shape (n_rows, n_rows)."""
    n_rows = len(indices)
    cost = np.zeros((n_rows, n_rows))
    np.fill_diagonal(cost, _SHIFT)
    columns = np.column_stack([np.arange(n_rows), indices])
    _add_outer_products(columns, np.column_stack([np.ones(n_rows), -weights]), cost)
    return cost


@compile_kernel()
def _add_outer_products(columns: IntArray, entries: FloatArray, total: FloatArray) -> None:
    """Set total += AᵀA, where row i of A holds `entries[i]` in `columns[i]`."""
    for i in range(columns.shape[0]):
        for a in range(columns.shape[1]):
            row, entry = columns[i, a], entries[i, a]
            for b in range(columns.shape[1]):
                total[row, np.uint64(columns[i, b])] += entry * entries[i, b]


@compile_kernel(error_model="numpy")
def _solve_local_systems(
    indices: IntArray,
    to_neighbors: FloatArray,
    squared: FloatArray,
    reg: float,
    width: int,
    weights: FloatArray,
) -> None:
    """Solve (G + reg · trace(G) · I) w = 1 for each row x; at zero trace the ridge is reg.

    G[a, b] = (x − a)·(x − b) = (|x − a|² + |x − b|² − |a − b|²) / 2 needs only distances, so the
    cost is independent of the number of features. The systems are too small to amortise a LAPACK
    call: `width` of them are factorised as L D Lᵀ at once, vectorised along the last axis.
    """
    n_rows, size = indices.shape
    system = np.empty((size + 1, size, width))  # the lower triangle, then the right-hand side
    ratios = np.empty((size, width))
    total = np.empty(width)
    for start in range(0, n_rows, width):
        for s in range(width):
            i = min(start + s, n_rows - 1)
            trace = 0.0
            for a in range(size):
                trace += to_neighbors[i, a]
            for a in range(size):
                row, to_a = indices[i, a], to_neighbors[i, a]
                for b in range(a):
                    between = squared[row, np.uint64(indices[i, b])]
                    system[a, b, s] = (to_a + to_neighbors[i, b] - between) / 2
                system[a, a, s] = to_a + (reg * trace if trace > 0 else reg)
                system[size, a, s] = 1.0
        for b in range(size):
            for k in range(b):
                for s in range(width):
                    ratios[k, s] = system[b, k, s] / system[k, k, s]
            for a in range(b, size + 1):
                for s in range(width):
                    total[s] = system[a, b, s]
                for k in range(0, b - 1, 2):
                    for s in range(width):
                        total[s] -= (
                            system[a, k, s] * ratios[k, s] + system[a, k + 1, s] * ratios[k + 1, s]
                        )
                for k in range(b - b % 2, b):
                    for s in range(width):
                        total[s] -= system[a, k, s] * ratios[k, s]
                for s in range(width):
                    system[a, b, s] = total[s]
        for b in range(size - 1, -1, -1):
            for s in range(width):
                total[s] = system[size, b, s]
            for a in range(b + 1, size):
                for s in range(width):
                    total[s] -= system[a, b, s] * ratios[a, s]
            for s in range(width):
                ratios[b, s] = total[s] / system[b, b, s]
            for s in range(min(width, n_rows - start)):
                weights[start + s, b] = ratios[b, s]
