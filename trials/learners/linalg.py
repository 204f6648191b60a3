"""The solvers' kernel decorators, and in-place linear algebra on the leading part of arrays."""

from typing import Any

from embeddings.compilation import compile_kernel
from trials.dataset import FloatArray, IntArray

# A finite substitute for infinity, which fastmath (needed to vectorise sums) assumes absent.
LARGE_FLOAT = 1e300

_FAST: dict[str, Any] = {"error_model": "numpy", "fastmath": True}
# Only entry points are callable from Python. An integer literal that may reach another kernel is
# written as `np.int64`, or numba would compile that kernel a second time, for the literal type.
allocating_entry = compile_kernel(**_FAST, _nrt=True)
allocating_kernel = compile_kernel(**_FAST, _nrt=True, inner=True)
# Reference counting of arrays would cost more than the arithmetic of a small fit. These disable it,
# so they may neither allocate an array nor call a kernel that returns one.
entry = compile_kernel(**_FAST, _nrt=False)
kernel = compile_kernel(**_FAST, _nrt=False, inner=True)
strict_kernel = compile_kernel(error_model="numpy", fastmath=False, _nrt=False, inner=True)


@kernel
def dot(left: FloatArray, right: FloatArray, size: int) -> float:
    """Return left[:size] @ right[:size]."""
    total = 0.0
    for i in range(size):
        total += left[i] * right[i]
    return total


@kernel
def copy_vector(source: FloatArray | IntArray, target: FloatArray | IntArray, size: int) -> None:
    """Set target[:size] = source[:size]."""
    for i in range(size):
        target[i] = source[i]


@kernel
def copy_block(source: FloatArray, target: FloatArray, n_rows: int, n_columns: int) -> None:
    """Set target[:n_rows, :n_columns] = source[:n_rows, :n_columns]."""
    for i in range(n_rows):
        for j in range(n_columns):
            target[i, j] = source[i, j]


@kernel
def _dot_four_rows(
    matrix: FloatArray, a: int, b: int, c: int, d: int, vector: FloatArray, size: int
) -> tuple[float, float, float, float]:
    """Return matrix[[a, b, c, d], :size] @ vector. Loading `vector` is half the cost of a dot."""
    first = second = third = fourth = 0.0
    for i in range(size):
        first += matrix[a, i] * vector[i]
        second += matrix[b, i] * vector[i]
        third += matrix[c, i] * vector[i]
        fourth += matrix[d, i] * vector[i]
    return first, second, third, fourth


@kernel
def multiply_rows(
    matrix: FloatArray, indices: IntArray, count: int, vector: FloatArray, out: FloatArray
) -> None:
    """Set out[:count] = matrix[indices[:count]] @ vector."""
    for a in range(0, count, 4):
        b, c, d = min(a + 1, count - 1), min(a + 2, count - 1), min(a + 3, count - 1)
        out[a], out[b], out[c], out[d] = _dot_four_rows(
            matrix, indices[a], indices[b], indices[c], indices[d], vector, matrix.shape[1]
        )


@kernel
def matvec(matrix: FloatArray, size: int, vector: FloatArray, out: FloatArray) -> None:
    """Set out[:size] = matrix[:size, :size] @ vector[:size]."""
    for a in range(0, size, 4):
        b, c, d = min(a + 1, size - 1), min(a + 2, size - 1), min(a + 3, size - 1)
        out[a], out[b], out[c], out[d] = _dot_four_rows(matrix, a, b, c, d, vector, size)


@kernel
def add_rows(
    matrix: FloatArray, indices: IntArray, count: int, coefficients: FloatArray, out: FloatArray
) -> None:
    """Set out += coefficients[:count] @ matrix[indices[:count]]."""
    n_unrolled = count - count % 4
    for k in range(0, n_unrolled, 4):
        a, b, c, d = indices[k], indices[k + 1], indices[k + 2], indices[k + 3]
        p, q, r, s = coefficients[k], coefficients[k + 1], coefficients[k + 2], coefficients[k + 3]
        for i in range(matrix.shape[1]):
            out[i] += p * matrix[a, i] + q * matrix[b, i] + r * matrix[c, i] + s * matrix[d, i]
    for k in range(n_unrolled, count):
        a, p = indices[k], coefficients[k]
        for i in range(matrix.shape[1]):
            out[i] += p * matrix[a, i]


@kernel
def add_outer(matrix: FloatArray, size: int, vector: FloatArray, scale: float) -> None:
    """Set matrix[:size, :size] += scale · vector vectorᵀ."""
    for i in range(size):
        factor = scale * vector[i]
        for j in range(size):
            matrix[i, j] += factor * vector[j]


@kernel
def grow_inverse(inverse: FloatArray, size: int, solved: FloatArray, pivot: float) -> None:
    """Update A⁻¹ to [[A, h], [hᵀ, c]]⁻¹, given `solved` = A⁻¹h and `pivot` = c − hᵀA⁻¹h."""
    add_outer(inverse, size, solved, 1 / pivot)
    for i in range(size):
        inverse[i, size] = inverse[size, i] = -solved[i] / pivot
    inverse[size, size] = 1 / pivot


@kernel
def shrink_inverse(inverse: FloatArray, size: int, slot: int, column: FloatArray) -> None:
    """Update A⁻¹ to the inverse of A without row and column `slot`, which the last ones replace.

    The update is A⁻¹ − c cᵀ / c[slot], for c = A⁻¹[slot]. `column` receives c in the new order,
    with its diagonal entry last.
    """
    last = size - 1
    for i in range(size):
        column[i] = inverse[slot, i]
    column[slot], column[last] = column[last], column[slot]
    for i in range(last):
        inverse[slot, i] = inverse[i, slot] = inverse[last, last if i == slot else i]
    add_outer(inverse, last, column, -1 / column[last])
