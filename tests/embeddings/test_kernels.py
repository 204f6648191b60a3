"""Each optimised routine against a direct computation, on synthetic rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import csgraph_from_dense, shortest_path
from scipy.spatial.distance import cdist

from embeddings.eigensolvers import compute_lowest_eigenpairs, run_lanczos
from embeddings.isomap import compute_geodesic_distances
from embeddings.lle import compute_barycenter_weights
from embeddings.neighbors import ReferenceRows, compute_squared_euclidean, find_neighbors

for_each_seed = pytest.mark.parametrize("seed", range(12))


def draw_problem(seed):
    """Return rows of a random shape, a quarter of them duplicates, and a number of neighbours."""
    rng = np.random.default_rng(seed)
    n_rows = rng.integers(5, 200)
    rows = rng.normal(size=(n_rows, rng.choice([1, 2, 5, 60])))
    rows[: n_rows // 4] = rows[rng.integers(n_rows - 3, n_rows, n_rows // 4)]
    return rows, int(rng.integers(1, min(n_rows, 25)))


def compute_distances(rows):
    return compute_squared_euclidean(ReferenceRows.from_rows(rows).rows)


@for_each_seed
def test_distances_keep_their_relative_precision(seed):
    rows, _ = draw_problem(seed)
    rows[1] = rows[2] + 1e-4
    squared = compute_distances(rows)
    assert_allclose(squared, cdist(rows, rows, "sqeuclidean"), rtol=1e-9, atol=0)
    assert_array_equal(squared, squared.T)


@for_each_seed
def test_ties_go_to_the_lower_index_despite_rounding(seed):
    rows, n_neighbors = draw_problem(seed)
    integers = np.round(2 * rows)
    exact = cdist(integers, integers, "sqeuclidean")
    for_new_rows = ReferenceRows.from_rows(0.1 * integers).map_neighbors(
        0.1 * integers, n_neighbors, lambda n: n.indices
    )
    assert_array_equal(for_new_rows, np.argsort(exact, kind="stable")[:, :n_neighbors])
    np.fill_diagonal(exact, np.inf)
    for_training_rows = find_neighbors(
        compute_distances(0.1 * integers), n_neighbors, exclude_self=True
    ).indices
    assert_array_equal(for_training_rows, np.argsort(exact, kind="stable")[:, :n_neighbors])


@for_each_seed
def test_geodesics_equal_dijkstra(seed):
    rows, n_neighbors = draw_problem(seed)
    squared = compute_distances(rows)
    neighbors = find_neighbors(squared, n_neighbors, exclude_self=True)
    edges = np.full(squared.shape, np.inf)
    np.put_along_axis(edges, neighbors.indices, np.sqrt(neighbors.squared_distances), axis=1)
    expected = shortest_path(csgraph_from_dense(edges, null_value=np.inf), "D", directed=False)
    geodesics, n_bridges = compute_geodesic_distances(neighbors, squared)

    is_reached = np.isfinite(expected)
    components = np.unique(is_reached, axis=0)
    assert n_bridges == len(components) * (len(components) - 1) // 2
    for index, component in enumerate(components):
        for other in components[:index]:
            between = np.where(np.outer(component, other), squared, np.inf)
            edges.flat[between.argmin()] = np.sqrt(between.min())
    expected = shortest_path(csgraph_from_dense(edges, null_value=np.inf), "D", directed=False)
    assert_allclose(geodesics, expected, rtol=1e-12)


@for_each_seed
def test_barycenter_weights_equal_a_direct_solve(seed):
    rows, n_neighbors = draw_problem(seed)
    squared = compute_distances(rows)
    neighbors = find_neighbors(squared, n_neighbors, exclude_self=True)
    weights = compute_barycenter_weights(neighbors, squared, 1e-3)
    for row, indices, actual in zip(rows, neighbors.indices, weights, strict=True):
        gram = (rows[indices] - row) @ (rows[indices] - row).T
        gram += 1e-3 * (np.trace(gram) or 1) * np.eye(n_neighbors)
        expected = np.linalg.solve(gram, np.ones(n_neighbors))
        assert_allclose(actual, expected / expected.sum(), atol=1e-8)


@for_each_seed
def test_lanczos_equals_a_dense_solver(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_vectors = rng.integers(30, 250), rng.integers(1, 12)
    matrix = rng.normal(size=(n_rows, n_rows))
    matrix += matrix.T
    centering = np.eye(n_rows) - 1 / n_rows
    expected_values, expected = np.linalg.eigh(-centering @ matrix @ centering)
    values, vectors = run_lanczos(lambda vector: matrix @ vector, n_rows, n_vectors)
    assert_allclose(values, -expected_values[:n_vectors], rtol=1e-11)
    assert_allclose(np.abs(vectors.T @ expected[:, :n_vectors]), np.eye(n_vectors), atol=1e-8)


@pytest.mark.parametrize("n_vectors", range(1, 8))
def test_basis_of_a_repeated_eigenvalue_is_independent_of_n_vectors(n_vectors):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8))).Q
    matrix = basis * [1, 2, 2, 2, 2, 3, 4, 4] @ basis.T
    values, vectors = compute_lowest_eigenpairs(matrix, n_vectors)
    assert_allclose(matrix @ vectors, vectors * values, atol=1e-12)
    overlap = vectors.T @ compute_lowest_eigenpairs(matrix, 8)[1][:, :n_vectors]
    assert_allclose(np.abs(overlap), np.eye(n_vectors), atol=1e-10)
