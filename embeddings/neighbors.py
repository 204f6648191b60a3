"""Squared distances and nearest neighbours, among training rows and from new rows to them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from embeddings.arrays import BoolArray, FloatArray, IntArray
from embeddings.compilation import compile_kernel

# Squared distances within this relative tolerance are tied, and the lower row index wins. Otherwise
# the rounding of a matrix product, which varies with its shape, would pick neighbours.
_TIE_TOLERANCE = 1e-10
# |x|² + |y|² − 2x·y loses precision when it is below this fraction of |x|² + |y|².
_CANCELLATION_RATIO = 1e-4
_CHUNK_CELLS = 2**22


@dataclass(frozen=True)
class Neighbors:
    """Each row's nearest training rows, nearest first."""

    indices: IntArray  # (n_rows, n_neighbors)
    squared_distances: FloatArray  # (n_rows, n_neighbors)

    def take_nearest(self, n_neighbors: int) -> Neighbors:
        return Neighbors(
            self.indices[:, :n_neighbors].copy(), self.squared_distances[:, :n_neighbors].copy()
        )

    def find_duplicates(self) -> BoolArray:
        """Return a mask (n_rows,) of the training rows that duplicate an earlier row."""
        return (self.squared_distances[:, 0] == 0) & (
            self.indices[:, 0] < np.arange(len(self.indices))
        )

    def may_be_symmetric(self) -> bool:
        """Return whether two distinct rows have equal neighbour distances, as on a grid or ring."""
        totals = np.sort(self.squared_distances.sum(axis=1)[~self.find_duplicates()])
        return bool((np.diff(totals) <= 1e-12 * totals[1:]).any())


@dataclass(frozen=True)
class ReferenceRows:
    """Training rows under the squared distance Σ weights · (x − y)²."""

    center: FloatArray  # (n_features,)
    rows: FloatArray  # (n_rows, n_features), centred
    weights: FloatArray  # (n_features,)
    squared_norms: FloatArray  # (n_rows,) squared distances from the centre

    @classmethod
    def from_rows(cls, rows: FloatArray) -> ReferenceRows:
        """Return `rows` (n_rows, n_features) under the Euclidean distance."""
        center = rows.mean(axis=0)
        centered = np.subtract(rows, center, order="C")
        norms = np.einsum("ij,ij->i", centered, centered)
        return cls(center, centered, np.ones(len(center)), norms)

    @cached_property
    def squared_euclidean(self) -> FloatArray:
        """Unweighted squared distances (n_rows, n_rows). Too large to store in a model."""
        return compute_squared_euclidean(self.rows)

    def with_weights(self, weights: FloatArray) -> ReferenceRows:
        """Return a reference to the same rows, without copying them, under `weights`."""
        norms = np.einsum("ij,ij,j->i", self.rows, self.rows, weights)
        return ReferenceRows(self.center, self.rows, weights, norms)

    def map_neighbors(
        self, rows: FloatArray, n_neighbors: int, function: Callable[[Neighbors], FloatArray]
    ) -> FloatArray:
        """Return `function` of the neighbours of new `rows`, computed in bounded chunks."""
        if not self.weights.all():  # a learned metric ignores most features
            used = np.flatnonzero(self.weights)
            reduced = ReferenceRows(
                self.center[used],
                self.rows.take(used, axis=1),
                self.weights[used],
                self.squared_norms,
            )
            return reduced.map_neighbors(rows[:, used], n_neighbors, function)
        step = int(np.clip(_CHUNK_CELLS // max(self.rows.shape), 16, 256))
        chunks = (rows[start : start + step] for start in range(0, max(len(rows), 1), step))
        return np.vstack(
            [
                function(find_neighbors(self.compute_squared_distances(chunk), n_neighbors))
                for chunk in chunks
            ]
        )

    def compute_squared_distances(self, rows: FloatArray) -> FloatArray:
        """Return weighted squared distances, shape (len(rows), n_reference_rows)."""
        centered = np.subtract(rows, self.center, order="C")
        weighted = centered * self.weights
        products = weighted @ self.rows.T
        norms = np.einsum("ij,ij->i", weighted, centered)
        _convert_products_to_distances(
            products, centered, norms, self.rows, self.squared_norms, self.weights
        )
        return products


def compute_squared_euclidean(centered: FloatArray) -> FloatArray:
    """Return squared distances (n_rows, n_rows): exactly symmetric, and 0 between duplicates."""
    centered = np.ascontiguousarray(centered)
    products = centered @ centered.T
    norms = products.diagonal().copy()
    _convert_products_to_distances(
        products, centered, norms, centered, norms, np.ones(centered.shape[1])
    )
    return products


def find_neighbors(
    squared: FloatArray, n_neighbors: int, *, exclude_self: bool = False
) -> Neighbors:
    """Return the smallest entries of each row of `squared`; index −1 if too few are finite.

    `exclude_self` skips the diagonal by index, since a duplicate of a row is also at distance 0.
    """
    shape = (len(squared), n_neighbors)
    neighbors = Neighbors(np.full(shape, -1, dtype=np.int64), np.full(shape, np.inf))
    # If a large fraction of each row is requested, an upper bound avoids most insertions.
    limits = np.full(len(squared), np.inf)
    if n_neighbors < squared.shape[1] < 20 * n_neighbors:
        limits = np.partition(squared, n_neighbors, axis=1)[:, n_neighbors] * (
            1 + 4 * _TIE_TOLERANCE
        )
    _select_smallest(squared, limits, exclude_self, neighbors.indices, neighbors.squared_distances)
    return neighbors


@compile_kernel()
def _convert_products_to_distances(
    products: FloatArray,
    rows: FloatArray,
    norms: FloatArray,
    others: FloatArray,
    other_norms: FloatArray,
    weights: FloatArray,
) -> None:
    """Overwrite x·y with |x|² + |y|² − 2x·y, or with Σ weights · (x − y)² where that cancels."""
    for i in range(products.shape[0]):
        n_close = 0
        for j in range(products.shape[1]):
            scale = norms[i] + other_norms[j]
            products[i, j] = scale - 2 * products[i, j]
            n_close += products[i, j] < _CANCELLATION_RATIO * scale
        for j in range(products.shape[1] if n_close else 0):
            if products[i, j] < _CANCELLATION_RATIO * (norms[i] + other_norms[j]):
                total = 0.0
                for k in range(len(weights)):
                    difference = rows[i, k] - others[j, k]
                    total += weights[k] * difference * difference
                products[i, j] = total


@compile_kernel()
def _select_smallest(
    squared: FloatArray,
    limits: FloatArray,
    exclude_self: bool,
    indices: IntArray,
    smallest: FloatArray,
) -> None:
    """Set smallest[i] = sorted(squared[i])[:k] by a stable insertion sort, up to `limits[i]`."""
    last = indices.shape[1] - 1
    for i in range(squared.shape[0]):
        n_listed, limit = 0, limits[i]
        for j in range(squared.shape[1]):
            if squared[i, j] > limit:
                continue
            tie_bound = squared[i, j] * (1 + _TIE_TOLERANCE)
            if tie_bound < smallest[i, last] and not (exclude_self and i == j):
                slot = min(n_listed, last)
                while slot > 0 and tie_bound < smallest[i, slot - 1]:
                    smallest[i, slot] = smallest[i, slot - 1]
                    indices[i, slot] = indices[i, slot - 1]
                    slot -= 1
                smallest[i, slot] = squared[i, j]
                indices[i, slot] = j
                n_listed += 1
                limit = min(limit, smallest[i, last])
