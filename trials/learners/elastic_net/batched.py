"""A batched solver for many small elastic-net folds, as corrections to the full fit.

Around the full fit, the loss is a quadratic plus a small remainder. Each fold's quadratic is
minimised from one Hessian, swept (Goodnight 1979) on the active coefficients, with a rank-one
update per held-out row. The remainders of all folds take two matrix products, and are fed back in a
fixed-point iteration. They are small enough for float32 to be well within the tolerance.

Sweeping H on the active coefficients (a), and not on the inactive ones (b), gives the symmetric M
with M [y_a; s_b] = [−s_a; y_b] wherever y = H s. So an active coefficient has its step as output
and a change of its subgradient as input, and an inactive one has its gradient as output and its
value as input. Few inputs become nonzero.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trials.dataset import BoolArray, FloatArray, IntArray
from trials.learners.base import GroupedFolds
from trials.learners.linalg import LARGE_FLOAT, add_outer, entry, kernel

Float32Array = NDArray[np.float32]

_MIN_FOLDS, _MAX_FOLD_SIZE, _MAX_COLUMNS_PER_FOLD = 40, 8, 3
_MAX_ITERATIONS = 40
_MAX_SHIFT = np.float32(4)  # of a log-odds; beyond it, float32 is too imprecise
_CHUNK_CELLS = 2**17
# The rows of a fold's `state`. From _DIRECTIONS on: each held-out row's update direction of M.
_OUTPUT, _INPUT, _STEP, _FEEDBACK, _DIRECTIONS = range(5)
# The columns of `progress`. From _FACTORS on: the factor of each of those updates.
_CHANGE, _FACTORS = range(2)


class Expansion(NamedTuple):
    """The expansion of Σ cost · loss(score) + l1 ‖w‖₁ + l2 ‖w‖² / 2 around the full fit."""

    weights: FloatArray  # (1 + n_dimensions,)
    costs: FloatArray  # (n_patterns, n_rows)
    slopes: FloatArray  # (n_rows,) of the loss
    probabilities: FloatArray | None  # (n_rows,) of the positive class; None for squared error
    l1: float
    l2: float


def has_many_folds(n_folds: int, n_dimensions: int) -> bool:
    return n_folds >= max(_MIN_FOLDS, n_dimensions / _MAX_COLUMNS_PER_FOLD)


def prefers_batched(folds: GroupedFolds, n_dimensions: int) -> bool:
    """Return whether the folds are many and small enough for the batched solver to be faster."""
    sizes = folds.stops - folds.starts
    return has_many_folds(len(sizes), n_dimensions) and int(sizes.max()) <= _MAX_FOLD_SIZE


class BatchedFoldSolver:
    """Arrays shared by all penalties. `columns` is (1 + n_dimensions, n_rows), intercept first."""

    def __init__(self, columns: FloatArray, folds: GroupedFolds, tolerance: float) -> None:
        self._columns, self._folds, self._tolerance = columns, folds, tolerance
        self._rows, self._columns32 = np.array(columns.T, order="C"), columns.astype(np.float32)
        self.column_max = np.abs(columns).max(axis=1)
        self.max_fold_size = int((folds.stops - folds.starts).max())

    def solve(self, expansion: Expansion) -> tuple[FloatArray, BoolArray]:
        """Return out-of-fold scores (n_rows,), and a mask of the folds that need a separate fit."""
        weights, costs, slopes, probabilities, l1, l2 = expansion
        folds, rows, (n_rows, size) = self._folds, self._rows, self._rows.shape
        scores, unsolved = np.zeros(n_rows), np.ones(len(folds.starts), bool)
        curvatures = costs if probabilities is None else costs * (probabilities - probabilities**2)
        residuals = costs * slopes
        scaled = self._columns * np.sqrt(curvatures[0])
        swept, mapping, sides = scaled @ scaled.T, np.empty((size, size)), np.sign(weights)
        sides[(sides == 0) & (l1 == 0)] = sides[0] = 1.0
        if not _sweep_hessian(swept, sides, l2, mapping):
            return scores, unsolved
        directions, penalty = rows @ mapping, l2 * weights + l1 * sides
        penalty[0] = 0.0
        origins = residuals @ directions + penalty @ mapping
        logistic = slopes[:0] if probabilities is None else probabilities
        to_outputs, *loss = (part.astype(np.float32) for part in (directions, curvatures, logistic))
        scale = np.abs(rows @ weights).max()
        quadratic = rows, sides, swept, weights, self.column_max, l1, scale, self._tolerance

        step = max(64, _CHUNK_CELLS // n_rows)
        for chunk in (slice(first, first + step) for first in range(0, len(unsolved), step)):
            batch = folds.rows, folds.starts[chunk], folds.stops[chunk], folds.patterns[chunk]
            n_pending = len(batch[1])
            state = np.zeros((n_pending, _DIRECTIONS + self.max_fold_size, size))
            progress = np.zeros((n_pending, _FACTORS + self.max_fold_size))
            pending = np.arange(n_pending)
            _initialize_folds(
                *batch, rows, sides, directions, origins, residuals, curvatures[0], state, progress
            )
            steps, feedback = np.zeros((2, n_pending, size), np.float32)
            shifts = np.empty((n_pending, n_rows), np.float32)
            results = steps, scores, unsolved[chunk]
            for _ in range(_MAX_ITERATIONS):
                n_pending = _iterate_folds(
                    *batch[:3], *quadratic, state, progress, pending[:n_pending], feedback, *results
                )
                if n_pending == 0:
                    break
                np.dot(steps[:n_pending], self._columns32, out=shifts[:n_pending])
                _compute_remainders(*batch, *loss, pending[:n_pending], progress, shifts)
                np.dot(shifts[:n_pending], to_outputs, out=feedback[:n_pending])
        return scores, unsolved


@entry
def _sweep_hessian(matrix: FloatArray, sides: FloatArray, l2: float, mapping: FloatArray) -> bool:
    """Turn `matrix` + l2 I into M, by sweeping where sides ≠ 0. Return False at a tiny pivot.

    Also fill `mapping`, such that a gradient g adds g · mapping to the outputs.
    """
    size, diagonal, column = len(matrix), mapping[0], mapping[1]
    for j in range(size):
        matrix[j, j] += l2 if j else 0.0
        diagonal[j] = matrix[j, j]
    for k in range(size):
        pivot = matrix[k, k]
        if sides[k] == 0:
            continue
        if pivot <= 1e-5 * diagonal[k]:
            return False
        for j in range(size):
            column[j] = matrix[k, j]
        add_outer(matrix, size, column, -1 / pivot)
        for j in range(size):
            matrix[k, j] = matrix[j, k] = column[j] / pivot
        matrix[k, k] = -1 / pivot
    for k in range(size):
        for j in range(size):
            mapping[k, j] = -matrix[k, j] if sides[k] != 0 else 1.0 * (k == j)
    return True


@kernel
def _downdate_outputs(
    rows: FloatArray,
    held_out: IntArray,
    sides: FloatArray,
    fold_state: FloatArray,
    progress: FloatArray,
    outputs: FloatArray,
) -> None:
    """Set outputs += factor · (xᵀ outputs) · v for each held-out row x, by Sherman–Morrison."""
    for k in range(len(held_out)):
        row, overlap = held_out[k], 0.0
        for j in range(len(sides)):
            overlap += rows[row, j] * outputs[j] * abs(sides[j])
        overlap *= progress[_FACTORS + k]
        for j in range(len(sides)):
            outputs[j] += overlap * fold_state[_DIRECTIONS + k, j]


@entry
def _initialize_folds(
    order: IntArray,
    starts: IntArray,
    stops: IntArray,
    patterns: IntArray,
    rows: FloatArray,
    sides: FloatArray,
    directions: FloatArray,
    origins: FloatArray,
    residuals: FloatArray,
    curvatures: FloatArray,
    state: FloatArray,
    progress: FloatArray,
) -> None:
    """Fill each fold's state. A row of curvature h changes M by −v vᵀ h / (1 − h · leverage)."""
    for fold in range(len(starts)):
        held_out = order[starts[fold] : stops[fold]]
        fold_state = state[fold]
        pattern = patterns[fold]
        for j in range(len(sides)):
            fold_state[_OUTPUT, j] = origins[pattern, j]
        for k in range(len(held_out)):
            row, direction, leverage = held_out[k], fold_state[_DIRECTIONS + k], 0.0
            for j in range(len(sides)):
                direction[j] = directions[row, j]
                fold_state[_OUTPUT, j] -= residuals[pattern, row] * directions[row, j]
            _downdate_outputs(rows, held_out[:k], sides, fold_state, progress[fold], direction)
            for j in range(len(sides)):
                leverage += rows[row, j] * direction[j] * abs(sides[j])
            denominator = 1 - curvatures[row] * leverage
            progress[fold, _FACTORS + k] = curvatures[row] / max(denominator, 1e-3)
            if denominator < 1e-3:
                progress[fold, _CHANGE] = LARGE_FLOAT
        _downdate_outputs(rows, held_out, sides, fold_state, progress[fold], fold_state[_OUTPUT])


@kernel
def _update_inputs(
    swept: FloatArray,
    sides: FloatArray,
    weights: FloatArray,
    column_max: FloatArray,
    l1: float,
    n_held_out: int,
    fold_state: FloatArray,
    progress: FloatArray,
) -> float:
    """Run one pass of coordinate descent on the inputs, and return the change in the scores.

    It solves |gradient| ≤ l1 for inactive coefficients, and side · w ≥ 0 for active ones.
    """
    total_change = 0.0
    for j in range(1, len(sides)):
        side, output, current = sides[j], fold_state[_OUTPUT, j], fold_state[_INPUT, j]
        excess = abs(output) - l1 if side == 0 else side * (output - weights[j])
        if excess <= 0 and current == 0:
            continue
        pivot = swept[j, j]
        for k in range(n_held_out):
            pivot -= progress[_FACTORS + k] * fold_state[_DIRECTIONS + k, j] ** 2
        if side == 0:
            if pivot <= 1e-9:
                return LARGE_FLOAT
            unpenalized = current * pivot - output
            change = (unpenalized - min(max(unpenalized, -l1), l1)) / pivot - current
        else:
            unclipped = current + (weights[j] - output) / pivot
            change = min(max(unclipped, l1 * (side - 1)), l1 * (side + 1)) - current
        fold_state[_INPUT, j] = current + change
        total_change += abs(change if side == 0 else change * pivot) * column_max[j]
        for i in range(len(sides)):
            fold_state[_OUTPUT, i] += change * swept[j, i]
        for k in range(n_held_out):
            factor = change * progress[_FACTORS + k] * fold_state[_DIRECTIONS + k, j]
            for i in range(len(sides)):
                fold_state[_OUTPUT, i] -= factor * fold_state[_DIRECTIONS + k, i]
    return total_change


@entry
def _iterate_folds(
    order: IntArray,
    starts: IntArray,
    stops: IntArray,
    rows: FloatArray,
    sides: FloatArray,
    swept: FloatArray,
    weights: FloatArray,
    column_max: FloatArray,
    l1: float,
    scale: float,
    tolerance: float,
    state: FloatArray,
    progress: FloatArray,
    pending: IntArray,
    feedback: Float32Array,
    steps: Float32Array,
    scores: FloatArray,
    unsolved: BoolArray,
) -> int:
    """Minimise each pending fold's quadratic + feedbackᵀ step + l1 ‖w‖₁.

    Converged folds are scored. The others are compacted in `pending`, with their `steps`. Return
    their count.
    """
    n_pending, size = 0, len(sides)
    for index in range(len(pending)):
        fold = pending[index]
        held_out = order[starts[fold] : stops[fold]]
        fold_state = state[fold]
        last_change = progress[fold, _CHANGE]
        for j in range(size):
            fold_state[_FEEDBACK, j] = feedback[index, j] - fold_state[_FEEDBACK, j]
        _downdate_outputs(rows, held_out, sides, fold_state, progress[fold], fold_state[_FEEDBACK])
        for j in range(size):
            fold_state[_OUTPUT, j] += fold_state[_FEEDBACK, j]
            fold_state[_FEEDBACK, j] = feedback[index, j]
        kkt_error = 0.0
        for _ in range(3 if l1 > 0 else 0):
            kkt_error = _update_inputs(
                swept, sides, weights, column_max, l1, len(held_out), fold_state, progress[fold]
            )
            if not 0.1 * tolerance < kkt_error < 1e3:
                break
        change = squared_step = 0.0
        for j in range(size):
            step = fold_state[_INPUT, j] if sides[j] == 0 else -fold_state[_OUTPUT, j]
            change += ((step - fold_state[_STEP, j]) * column_max[j]) ** 2
            squared_step += (step * column_max[j]) ** 2
            fold_state[_STEP, j] = steps[n_pending, j] = step
        change = progress[fold, _CHANGE] = np.sqrt(change)
        if max(change, max(last_change, kkt_error)) >= 1e3:
            continue
        # The remaining changes form a geometric series; the last two estimate its ratio.
        ratio = min(change / last_change, 0.95) if last_change > 0 else 0.95
        error = change * max(ratio / (1 - ratio), 0.05) + kkt_error
        if error > tolerance * min(scale + np.sqrt(squared_step), 1.0) + 1e-14:
            pending[n_pending] = fold
            n_pending += 1
            continue
        unsolved[fold], magnitude = False, 0.0
        for j in range(size):
            dropped = 0 < abs(fold_state[_INPUT, j] * sides[j]) < 2 * l1
            fold_state[_STEP, j] = 0.0 if dropped else weights[j] + fold_state[_STEP, j]
            magnitude += abs(fold_state[_STEP, j]) * column_max[j] * (j > 0)
        for k in range(len(held_out) if magnitude >= 1e-12 else 0):
            score = 0.0
            for j in range(size):
                score += fold_state[_STEP, j] * rows[held_out[k], j]
            scores[held_out[k]] = score
    return n_pending


@entry
def _compute_remainders(
    order: IntArray,
    starts: IntArray,
    stops: IntArray,
    patterns: IntArray,
    curvatures: Float32Array,
    probabilities: Float32Array,
    pending: IntArray,
    progress: FloatArray,
    shifts: Float32Array,
) -> None:
    """Replace each score shift δ with the change in the loss's slope minus its linear term.

    A probability p becomes p + p (1 − p) e / (1 + p e), with e = exp(δ) − 1.
    """
    one, two, sixteenth = np.float32(1), np.float32(2), np.float32(1 / 16)
    terms = np.float32(1 / 2), np.float32(1 / 6), np.float32(1 / 24), np.float32(1 / 120)
    for index in range(len(pending)):
        fold = pending[index]
        fold_curvatures = curvatures[patterns[fold]]
        full_curvatures = curvatures[0]
        shifted = shifts[index]
        for k in range(starts[fold], stops[fold]):
            shifted[order[k]] = 0
        for i in range(0 if len(probabilities) else len(shifted)):
            shifted[i] *= fold_curvatures[i] - full_curvatures[i]
        is_too_large = False
        for i in range(len(probabilities)):
            is_too_large |= abs(shifted[i]) > _MAX_SHIFT
            # expm1 as a series with four argument doublings: libm's is not vectorised.
            x = min(max(shifted[i], -_MAX_SHIFT), _MAX_SHIFT) * sixteenth
            e = x + x * x * (terms[0] + x * (terms[1] + x * (terms[2] + x * terms[3])))
            for _ in range(4):
                e *= e + two
            shifted[i] = (
                fold_curvatures[i] * e / (one + probabilities[i] * e)
                - full_curvatures[i] * shifted[i]
            )
        if is_too_large:
            progress[fold, _CHANGE] = LARGE_FLOAT
            for i in range(len(shifted)):
                shifted[i] = 0
