"""Isomap: classical scaling of shortest-path distances in a neighbour graph.

The method is that of Tenenbaum, de Silva and Langford (2000). New rows are embedded by the Nyström
formula (Bengio et al. 2003).
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from embeddings.arrays import FloatArray, IntArray
from embeddings.compilation import compile_kernel
from embeddings.eigensolvers import (
    ZERO_EIGENVALUE,
    compute_lowest_eigenpairs,
    fix_signs,
    prefers_lanczos,
    run_lanczos,
)
from embeddings.neighbors import Neighbors, ReferenceRows

_SOURCES_PER_BLOCK = 64
_RIDGE = 1e-8  # relative to the trace; needed because duplicate rows have equal geodesics


def compute_geodesic_distances(neighbors: Neighbors, squared: FloatArray) -> tuple[FloatArray, int]:
    """Return all shortest-path lengths (n_rows, n_rows) and the number of bridges added.

    Two rows share an edge if either is a neighbour of the other. If the graph is disconnected,
    every two components are bridged between their closest rows, as in scikit-learn.
    """
    n_rows, n_neighbors = neighbors.indices.shape
    tails, heads = np.repeat(np.arange(n_rows), n_neighbors), neighbors.indices.ravel()
    indptr, adjacent = _build_adjacency(tails, heads, n_rows)
    order, components = np.empty(n_rows, dtype=np.int64), np.full(n_rows, -1, dtype=np.int64)
    n_components = _search_breadth_first(indptr, adjacent, order, components)
    if n_components > 1:
        bridge_tails, bridge_heads = _find_bridges(squared, components, n_components)
        indptr, adjacent = _build_adjacency(
            np.append(tails, bridge_tails), np.append(heads, bridge_heads), n_rows
        )
    lengths = np.sqrt(squared[np.repeat(np.arange(n_rows), np.diff(indptr)), adjacent])

    geodesics = np.empty((n_rows, n_rows))
    n_blocks = -(-n_rows // _SOURCES_PER_BLOCK)
    width = 16 * -(-n_rows // (16 * n_blocks))  # a multiple of the SIMD width
    block = np.empty((n_rows, width))
    for first in range(0, n_rows, width):
        _solve_shortest_paths(indptr, adjacent, lengths, order, first, block, geodesics)
    return geodesics, n_components * (n_components - 1) // 2


def _build_adjacency(tails: IntArray, heads: IntArray, n_rows: int) -> tuple[IntArray, IntArray]:
    """Return the undirected graph as CSR: row i adjoins `adjacent[indptr[i]:indptr[i + 1]]`."""
    is_edge = np.zeros((n_rows, n_rows), dtype=bool)
    is_edge[tails, heads] = is_edge[heads, tails] = True
    cells = np.flatnonzero(is_edge)
    return np.searchsorted(cells, n_rows * np.arange(n_rows + 1)), cells % n_rows


def _find_bridges(
    squared: FloatArray, components: IntArray, n_components: int
) -> tuple[IntArray, IntArray]:
    """Return the endpoints of the shortest edge between every two components."""
    tails, heads = [], []
    for component in range(n_components - 1):
        inside = np.flatnonzero(components == component)
        outside = np.flatnonzero(components > component)
        between = squared[np.ix_(inside, outside)]
        ranked = np.lexsort((between.min(axis=0), components[outside]))
        closest = ranked[np.unique(components[outside][ranked], return_index=True)[1]]
        tails.append(inside[between[:, closest].argmin(axis=0)])
        heads.append(outside[closest])
    return np.concatenate(tails), np.concatenate(heads)


@compile_kernel()
def _search_breadth_first(
    indptr: IntArray, adjacent: IntArray, order: IntArray, components: IntArray
) -> int:
    """Fill the breadth-first `order` and each row's component. Return the component count."""
    n_queued = n_visited = n_components = 0
    for root in range(len(order)):
        if components[root] >= 0:
            continue
        components[root], order[n_queued] = n_components, root
        n_queued += 1
        while n_visited < n_queued:
            row = order[n_visited]
            for edge in range(indptr[row], indptr[row + 1]):
                if components[adjacent[edge]] < 0:
                    components[adjacent[edge]], order[n_queued] = n_components, adjacent[edge]
                    n_queued += 1
            n_visited += 1
        n_components += 1
    return n_components


@compile_kernel(fastmath={"nnan", "nsz"})
def _solve_shortest_paths(
    indptr: IntArray,
    adjacent: IntArray,
    lengths: FloatArray,
    order: IntArray,
    first: int,
    block: FloatArray,
    geodesics: FloatArray,
) -> None:
    """Solve d[v] = min over edges (u, v) of d[u] + length, for the sources from `first` on.

    This is Bellman–Ford with one source per column of `block`, so that a few SIMD instructions
    relax an edge for all of them. Rows before `first` in `order` were sources already and are known
    by symmetry. An edge is relaxed only if its other endpoint changed since the last visit.
    """
    n_rows, width = block.shape
    n_sources = min(width, n_rows - first)
    changed_at = np.zeros(n_rows, dtype=np.int64)
    visited_at = np.zeros(n_rows, dtype=np.int64)
    pending = np.zeros(n_rows + 4, dtype=np.int64)
    for rank in range(n_rows):
        row = order[rank]
        changed_at[row] = rank < first + n_sources
        for s in range(width):
            block[row, s] = np.inf
        for s in range(n_sources if rank < first else 0):
            block[row, s] = geodesics[row, order[first + s]]
    for s in range(n_sources):
        block[order[first + s], s] = 0.0

    best = np.empty(width)
    tick = last_change = 1
    rank, step = first, 1
    n_remaining = n_rows - first
    while tick - last_change <= 2 * n_remaining:
        tick += 1
        row = order[rank]
        n_pending = 0
        for edge in range(indptr[row], indptr[row + 1]):
            pending[n_pending] = edge
            n_pending += changed_at[adjacent[edge]] > visited_at[row]
        visited_at[row] = tick
        if n_pending:
            pending[n_pending] = pending[n_pending + 1] = pending[n_pending + 2] = pending[0]
            for s in range(width):
                best[s] = block[row, s]
            for k in range(0, n_pending, 4):
                e, f, g, h = pending[k], pending[k + 1], pending[k + 2], pending[k + 3]
                a, b, c, d = adjacent[e], adjacent[f], adjacent[g], adjacent[h]
                to_a, to_b, to_c, to_d = lengths[e], lengths[f], lengths[g], lengths[h]
                for s in range(width):
                    min_ab = min(block[a, s] + to_a, block[b, s] + to_b)
                    min_cd = min(block[c, s] + to_c, block[d, s] + to_d)
                    best[s] = min(best[s], min(min_ab, min_cd))
            n_shorter = 0
            for s in range(width):
                n_shorter += best[s] < block[row, s]
                block[row, s] = best[s]
            if n_shorter:
                changed_at[row] = last_change = tick
        if first <= rank + step < n_rows:
            rank += step
        else:
            step = -step

    for rank in range(first, n_rows):
        for s in range(min(n_sources, rank - first + 1)):
            row, source = order[rank], order[first + s]
            geodesics[row, source] = geodesics[source, row] = block[row, s]


@dataclass(frozen=True)
class IsomapProjection:
    """The out-of-sample map, from a new row's geodesic distances through its neighbours."""

    reference: ReferenceRows
    n_neighbors: int
    geodesics: FloatArray  # (n_rows, n_targets): to every row, unless subsampled
    mean_squares: FloatArray  # (n_targets,) column means of the squared geodesics
    axes: FloatArray  # (n_targets, n_dimensions): −v / (2√λ) per eigenpair, unless subsampled

    def transform(self, rows: FloatArray) -> FloatArray:
        return self.reference.map_neighbors(rows, self.n_neighbors, self.transform_neighbors)

    def transform_neighbors(self, neighbors: Neighbors) -> FloatArray:
        """Return the coordinates (n_rows, n_dimensions) of rows with these `neighbors`."""
        centered_squares = np.empty((len(neighbors.indices), len(self.axes)))
        steps = np.sqrt(neighbors.squared_distances)
        _fill_centered_squares(
            neighbors.indices, steps, self.geodesics, self.mean_squares, centered_squares
        )
        return centered_squares @ self.axes


@dataclass(frozen=True)
class IsomapFit:
    coordinates: FloatArray  # (n_rows, n_dimensions)
    projection: IsomapProjection
    n_bridges: int

    def subsample_projection(self, stride: int) -> IsomapProjection:
        """Return a smaller, faster projection that uses the geodesics to every `stride`-th row.

        Its axes are the least-squares fit of the coordinates to those squared geodesics.
        """
        geodesics = np.ascontiguousarray(self.projection.geodesics[:, ::stride])
        mean_squares = self.projection.mean_squares[::stride].copy()
        centered_squares = geodesics**2 - mean_squares
        products = centered_squares.T @ centered_squares
        products += (_RIDGE * products.trace() or 1.0) * np.eye(len(products))
        axes = scipy.linalg.cho_solve(
            scipy.linalg.cho_factor(products), centered_squares.T @ self.coordinates
        )
        return replace(self.projection, geodesics=geodesics, mean_squares=mean_squares, axes=axes)


def fit_isomap(
    reference: ReferenceRows, squared: FloatArray, neighbors: Neighbors, n_dimensions: int
) -> IsomapFit:
    """Embed the reference rows, given their `squared` distances (n_rows, n_rows)."""
    geodesics, n_bridges = compute_geodesic_distances(neighbors, squared)
    squares = geodesics * geodesics
    mean_squares = squares.mean(axis=0)
    values, vectors = solve_classical_mds(
        squares, n_dimensions, may_repeat=neighbors.may_be_symmetric()
    )
    roots = np.sqrt(values)
    axes = (vectors - vectors.mean(axis=0)) / (-2 * roots)  # centred axes centre new rows too
    projection = IsomapProjection(
        reference, neighbors.indices.shape[1], geodesics, mean_squares, axes
    )
    return IsomapFit(vectors * roots, projection, n_bridges)


def solve_classical_mds(
    squared: FloatArray, n_dimensions: int, *, may_repeat: bool
) -> tuple[FloatArray, FloatArray]:
    """Return the leading positive eigenpairs of −½ H `squared` H, for the centring matrix H.

    This is classical scaling (Torgerson 1952). Set `may_repeat` if an eigenvalue may be repeated,
    which only the dense solver can detect.
    """
    n_rows = len(squared)
    n_dimensions = min(n_dimensions, n_rows - 1)
    if prefers_lanczos(n_rows, n_dimensions) and not may_repeat:
        values, vectors = run_lanczos(
            lambda v: scipy.linalg.blas.dsymv(-0.5, squared.T, v), n_rows, n_dimensions
        )
    else:
        centered = squared - squared.mean(axis=0)
        centered -= centered.mean(axis=1, keepdims=True)
        values, vectors = compute_lowest_eigenpairs(centered, n_dimensions)
        values = values / -2
    positive = values > ZERO_EIGENVALUE * abs(values[0])
    return values[positive], fix_signs(vectors[:, positive])


@compile_kernel(fastmath={"nnan", "nsz"})
def _fill_centered_squares(
    indices: IntArray,
    steps: FloatArray,
    geodesics: FloatArray,
    mean_squares: FloatArray,
    out: FloatArray,
) -> None:
    """Set out[i, j] = (minₖ steps[i, k] + geodesics[indices[i, k], j])² − mean_squares[j].

    Memory reads of `geodesics` dominate the cost, so the loop is unrolled over four of its rows.
    """
    last = indices.shape[1] - 1
    paths = np.empty(len(mean_squares))
    for i in range(indices.shape[0]):
        for j in range(len(paths)):
            paths[j] = np.inf
        for e in range(0, last + 1, 4):
            f, g, h = min(e + 1, last), min(e + 2, last), min(e + 3, last)
            a, b, c, d = indices[i, e], indices[i, f], indices[i, g], indices[i, h]
            to_a, to_b, to_c, to_d = steps[i, e], steps[i, f], steps[i, g], steps[i, h]
            for j in range(len(paths)):
                min_ab = min(geodesics[a, j] + to_a, geodesics[b, j] + to_b)
                min_cd = min(geodesics[c, j] + to_c, geodesics[d, j] + to_d)
                paths[j] = min(paths[j], min(min_ab, min_cd))
        for j in range(len(paths)):
            out[i, j] = paths[j] * paths[j] - mean_squares[j]
