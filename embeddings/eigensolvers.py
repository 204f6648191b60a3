"""Deterministic solvers for a few eigenpairs of a symmetric matrix."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import numpy as np
import scipy

from embeddings.arrays import FloatArray
from embeddings.compilation import compile_kernel

# An eigenvalue below this fraction of the largest is numerically zero.
ZERO_EIGENVALUE = 1e-10
_DEGENERACY_TOLERANCE = 3e-14
_RESIDUAL_TOLERANCE = 1e-12
_BREAKDOWN_TOLERANCE = 1e-14
_STEPS_PER_CHECK = 6


def prefers_lanczos(n_rows: int, n_vectors: int) -> bool:
    """Return whether Lanczos is faster than the dense solver. Both reach machine precision."""
    return n_rows >= 40 + 4 * n_vectors


def compute_lowest_eigenpairs(matrix: FloatArray, n_vectors: int) -> tuple[FloatArray, FloatArray]:
    """Return the smallest eigenvalues, ascending, and their eigenvectors (size, n_vectors).

    The basis of a repeated eigenvalue is arbitrary. It is rotated toward fixed directions, so that
    it does not depend on `n_vectors`.
    """
    size = len(matrix)
    min_gap = _DEGENERACY_TOLERANCE * scipy.linalg.lapack.dlange("1", matrix.T)
    if use_subset := 7 * (n_vectors + 1) < size:  # else a full decomposition is faster
        subset = (0, n_vectors)
        values, vectors = scipy.linalg.eigh(matrix.T, subset_by_index=subset, check_finite=False)
    if not use_subset or values[-1] - values[-2] <= min_gap:
        values, vectors = scipy.linalg.eigh(matrix.T, driver="evd", check_finite=False)
    edges = np.flatnonzero(np.diff(values, prepend=-np.inf, append=np.inf) > min_gap)
    for start, stop in pairwise(edges.tolist()):
        if stop - start > 1 and start < n_vectors:
            eigenspace = vectors[:, start:stop]
            n_requested = min(stop, n_vectors) - start
            directions = np.random.default_rng(0).standard_normal((n_requested, size))
            eigenspace[:, :n_requested] = eigenspace @ np.linalg.qr((directions @ eigenspace).T).Q
    return values[:n_vectors], vectors[:, :n_vectors]


def run_lanczos(
    matvec: Callable[[FloatArray], FloatArray], n_rows: int, n_vectors: int
) -> tuple[FloatArray, FloatArray]:
    """Return the largest eigenvalues, descending, and their zero-sum eigenvectors as columns.

    This is the method of Lanczos (1950) with full reorthogonalisation. It finds a repeated
    eigenvalue only once, so a matrix that may have one needs the dense solver. An operator of low
    rank gives fewer than `n_vectors` pairs.
    """
    basis = np.empty((min(n_rows, 4 * n_vectors + 64), n_rows))
    basis[0] = _make_start_vector(n_rows)
    diagonal, subdiagonal = np.zeros(n_rows), np.zeros(n_rows)
    for size in range(1, n_rows):
        if size == len(basis):
            basis = np.vstack([basis, np.empty_like(basis)])
        has_broken_down = _extend_basis(basis, matvec(basis[size - 1]), size, diagonal, subdiagonal)
        if has_broken_down or size == n_rows - 1:
            return _compute_ritz_pairs(basis, diagonal[:size], subdiagonal[:size], n_vectors)[:2]
        is_check_due = size >= 2 * n_vectors + 24 and size % _STEPS_PER_CHECK == 0
        if is_check_due and _has_converged(diagonal[:size], subdiagonal[:size], n_vectors):
            values, vectors, residuals = _compute_ritz_pairs(
                basis, diagonal[:size], subdiagonal[:size], n_vectors
            )
            if (
                residuals
                <= 10 * _RESIDUAL_TOLERANCE * np.abs(values) + _BREAKDOWN_TOLERANCE * values[0]
            ).all():
                return values, vectors
    raise ValueError(f"Lanczos iteration needs n_rows >= 2, got {n_rows}.")


def fix_signs(vectors: FloatArray) -> FloatArray:
    """Return `vectors` with each column's largest entry positive; of tied entries, the first."""
    magnitudes = np.abs(vectors)
    leading = (magnitudes >= (1 - 1e-6) * magnitudes.max(axis=0)).argmax(axis=0)
    signs = np.where(vectors[leading, np.arange(vectors.shape[1])] < 0, -1.0, 1.0)
    return np.multiply(vectors, signs, order="C")


@lru_cache(maxsize=8)
def _make_start_vector(n_rows: int) -> FloatArray:
    """Return a fixed zero-sum unit vector. The eigenpairs do not depend on its direction."""
    vector = np.random.default_rng(0).standard_normal(n_rows)
    vector -= vector.mean()
    return vector / np.linalg.norm(vector)


def _has_converged(diagonal: FloatArray, subdiagonal: FloatArray, rank: int) -> bool:
    """Test only the residual of Ritz pair number `rank`, which usually converges last."""
    index = len(diagonal) - rank + 1
    _, values, vectors, _ = scipy.linalg.lapack.dstemr(
        diagonal, subdiagonal.copy(), 2, 0, 0, index, index
    )
    floor = _BREAKDOWN_TOLERANCE * np.abs(diagonal).max()
    return bool(
        abs(subdiagonal[-1] * vectors[-1, 0]) <= _RESIDUAL_TOLERANCE * abs(values[0]) + floor
    )


def _compute_ritz_pairs(
    basis: FloatArray, diagonal: FloatArray, subdiagonal: FloatArray, n_vectors: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return Ritz values, vectors and residual norms from the tridiagonal matrix."""
    size = len(diagonal)
    values, vectors, failed = scipy.linalg.lapack.dstevd(diagonal, subdiagonal[: max(size - 1, 1)])
    if failed:
        raise np.linalg.LinAlgError(f"LAPACK dstevd did not converge (info={failed}, size={size}).")
    leading = np.ascontiguousarray(vectors[:, ::-1][:, :n_vectors])
    return values[::-1][:n_vectors], basis[:size].T @ leading, np.abs(subdiagonal[-1] * leading[-1])


@compile_kernel(fastmath={"reassoc", "contract"}, error_model="numpy")
def _extend_basis(
    basis: FloatArray, image: FloatArray, size: int, diagonal: FloatArray, subdiagonal: FloatArray
) -> bool:
    """Solve A qₖ = βₖ₋₁ qₖ₋₁ + αₖ qₖ + βₖ qₖ₊₁, given `image` = A qₖ. Return whether βₖ ≈ 0."""
    n_rows = len(image)
    scale = 0.0
    # The last two vectors account for nearly all the overlap; a full second pass removes the rest.
    for first in (max(size - 2, 0), 0):
        for k in range(first, size):
            overlap = 0.0
            for i in range(n_rows):
                overlap += basis[k, i] * image[i]
            for i in range(n_rows):
                image[i] -= overlap * basis[k, i]
            if k == size - 1:
                diagonal[k] += overlap
            scale = max(scale, abs(diagonal[k]))
        total = 0.0
        for i in range(n_rows):
            total += image[i]
        for i in range(n_rows):
            image[i] -= total / n_rows
    squares = 0.0
    for i in range(n_rows):
        squares += image[i] * image[i]
    norm = np.sqrt(squares)
    subdiagonal[size - 1] = norm
    for i in range(n_rows):
        basis[size, i] = image[i] / norm
    return norm <= _BREAKDOWN_TOLERANCE * scale
