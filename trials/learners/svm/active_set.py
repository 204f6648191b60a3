"""An exact active-set method for the hinge loss (compare Scheinberg 2006), and its warm start.

The rows on the margin and the sides of the others define a quadratic. Each step is an exact line
search toward its minimum, the target. Rows that cross the margin change sides, and a row that
blocks the step joins the margin. At the target, a margin row whose α is out of bounds is released.
Any fit is a valid start, whatever its costs were.
"""

import numpy as np

from trials.dataset import FloatArray, IntArray
from trials.learners.linalg import (
    LARGE_FLOAT,
    dot,
    entry,
    grow_inverse,
    kernel,
    matvec,
    shrink_inverse,
)
from trials.learners.svm.dual import (
    GramMatrix,
    SvmDual,
    SvmFit,
    SvmWorkspace,
    add_kernel_rows,
    allocate_fit,
    make_linear_gram,
    sum_kernel_rows_at,
)

# The rows of `SvmWorkspace.vectors`.
_DELTAS, _TARGET, _CURRENT, _LENGTHS, _JUMPS, _COLUMN, _SOLVED, _UNIT = range(8)
N_VECTORS = 8
_MIN_BAND_WIDTH = 1e-4  # if a band this narrow still holds many rows, they are tied
_MAX_NEWTON_STEPS = 60


@kernel
def _add_margin_row(gram: GramMatrix, fit: SvmFit, work: SvmWorkspace, row: int) -> bool:
    """Border [[0, 1ᵀ], [1, K]]⁻¹ with `row`. Return False if it is dependent or no slot is free."""
    size, inverse = fit.size[0], fit.inverse
    if size == len(fit.margin):
        return False
    if size == 0:
        inverse[0, 0], inverse[1, 1] = -gram.diagonal[row], 0.0
        inverse[0, 1] = inverse[1, 0] = 1.0
        size = 1
    else:
        column, solved, unit = work.vectors[_COLUMN], work.vectors[_SOLVED], work.vectors[_UNIT]
        fit.margin[size], column[0], unit[0] = row, 1.0, 1.0
        sum_kernel_rows_at(
            gram, fit.margin[size:], np.int64(1), unit, fit.margin[1:size], column[1:]
        )
        matvec(inverse, size, column, solved)
        pivot = gram.diagonal[row] - dot(column, solved, size)
        if pivot <= 1e-11 * (gram.diagonal[row] + gram.diagonal[fit.margin[1]]):
            return False
        grow_inverse(inverse, size, solved, pivot)
    fit.margin[size], fit.sides[row], fit.size[0] = row, 0.0, size + 1
    return True


@kernel
def _remove_margin_row(fit: SvmFit, work: SvmWorkspace, slot: int) -> None:
    """Remove row and column `slot` from the system [[0, 1ᵀ], [1, K]], and update its inverse."""
    size = fit.size[0]
    if size > 2:
        shrink_inverse(fit.inverse, size, slot, work.vectors[_COLUMN])
    fit.margin[slot], fit.size[0] = fit.margin[size - 1], size - 1 if size > 2 else 0


@kernel
def _set_to_bound(
    problem: SvmDual, fit: SvmFit, work: SvmWorkspace, row: int, side: float, n_changes: int
) -> int:
    """Set α[row] = high if side > 0, else low. Queue the change, and return the queue's length."""
    bound = problem.high[row] if side > 0 else problem.low[row]
    work.indices[n_changes], work.vectors[_DELTAS, n_changes] = row, bound - fit.duals[row]
    n_changes += bound != fit.duals[row]
    fit.duals[row], fit.sides[row] = bound, side
    return n_changes


@kernel
def _release_margin_row(problem: SvmDual, fit: SvmFit, work: SvmWorkspace, n_changes: int) -> int:
    """Release the margin row of largest violation² / inverse[slot, slot].

    Return the number of queued changes, or −1 if every α is within its bounds.
    """
    best, best_gain, largest = 0, 0.0, 0.0
    for slot in range(1, fit.size[0]):
        largest = max(largest, abs(fit.duals[fit.margin[slot]]))
    for slot in range(1, fit.size[0]):
        row = fit.margin[slot]
        excess = max(fit.duals[row] - problem.high[row], problem.low[row] - fit.duals[row])
        if excess > 1e-11 * largest + 1e-13 * (problem.high[row] - problem.low[row]):
            gain = excess * excess / max(fit.inverse[slot, slot], 1e-100)
            if gain > best_gain:
                best, best_gain = slot, gain
    if best == 0:
        return -1
    row = fit.margin[best]
    _remove_margin_row(fit, work, np.int64(best))
    side = 1.0 if fit.duals[row] > problem.high[row] else -1.0
    return _set_to_bound(problem, fit, work, row, side, n_changes)


@kernel
def _search_line(
    lengths: FloatArray,
    jumps: FloatArray,
    breakpoints: IntArray,
    count: int,
    slope: float,
    curvature: float,
) -> tuple[float, int, int]:
    """Solve slope + curvature · t + Σ jumps[lengths < t] = 0 for t, by quickselect partitioning.

    Return t, the number of breakpoints before it (moved to the front), and the row at t or −1.
    """
    first, last = 0, count - 1
    while first <= last:
        middle = (first + last) // 2
        length, jump, row = lengths[middle], jumps[middle], breakpoints[middle]
        lengths[middle] = lengths[last]
        jumps[middle] = jumps[last]
        breakpoints[middle] = breakpoints[last]
        split, jump_sum = first, 0.0
        for k in range(first, last):
            length_k, jump_k, row_k = lengths[k], jumps[k], breakpoints[k]
            lengths[k], jumps[k], breakpoints[k] = lengths[split], jumps[split], breakpoints[split]
            lengths[split], jumps[split], breakpoints[split] = length_k, jump_k, row_k
            jump_sum += jump_k * (length_k < length)
            split += length_k < length
        lengths[last] = lengths[split]
        jumps[last] = jumps[split]
        breakpoints[last] = breakpoints[split]
        lengths[split], jumps[split], breakpoints[split] = length, jump, row
        left_slope = slope + jump_sum + curvature * length
        if left_slope >= 0 and (split > first or curvature > 0):
            last = split - 1
        elif left_slope + jump >= 0:
            return length, split, row
        else:
            first, slope = split + 1, slope + jump_sum + jump
    return (-slope / curvature if curvature > 0 else 1.0), first, -1


@kernel
def _flip_crossed_rows(
    gram: GramMatrix,
    problem: SvmDual,
    fit: SvmFit,
    work: SvmWorkspace,
    n_crossed: int,
    blocking: int,
    n_changes: int,
) -> int:
    """Set side = −side for the crossed rows, and add the `blocking` row to the margin."""
    for k in range(n_crossed):
        row = work.breakpoints[k]
        n_changes = _set_to_bound(problem, fit, work, row, -fit.sides[row], n_changes)
    if blocking >= 0 and not _add_margin_row(gram, fit, work, blocking):
        n_changes = _set_to_bound(problem, fit, work, blocking, -fit.sides[blocking], n_changes)
    return n_changes


@kernel
def _update_intercept(
    gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace, n_changes: int
) -> int:
    """With an empty margin, minimise the hinge loss over b alone, which puts a row on it."""
    lengths, jumps, target = work.vectors[_LENGTHS], work.vectors[_JUMPS], work.vectors[_TARGET]
    dual_sum = 0.0
    for dual in fit.duals:
        dual_sum += dual
    direction, count = 1.0 if dual_sum > 0 else -1.0, np.int64(0)
    for i in range(len(fit.duals)):
        if fit.sides[i] == direction:
            lengths[count] = direction * (problem.levels[i] - fit.scores[i])
            jumps[count], work.breakpoints[count] = problem.high[i] - problem.low[i], i
            count += 1
    length, n_crossed, blocking = _search_line(
        lengths, jumps, work.breakpoints, count, -abs(dual_sum), 0.0
    )
    fit.intercept[0] += direction * length
    for i in range(len(fit.duals)):
        fit.scores[i] += direction * length
        target[i] += direction * length
    return _flip_crossed_rows(gram, problem, fit, work, n_crossed, blocking, n_changes)


@kernel
def _solve_margin_system(
    gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace, n_changes: int
) -> int:
    """Solve [[0, 1ᵀ], [1, K]] [Δb; Δα] = [−Σα; levels − target] over the margin rows."""
    size, margin, deltas = fit.size[0], fit.margin, work.vectors[_DELTAS]
    residual, solved, target = work.vectors[_COLUMN], work.vectors[_SOLVED], work.vectors[_TARGET]
    sum_kernel_rows_at(gram, work.indices, n_changes, deltas, margin[1:size], residual[1:])
    total = 0.0
    for i in range(len(fit.duals)):
        total += fit.duals[i]
    residual[0] = -total
    for slot in range(1, size):
        residual[slot] = problem.levels[margin[slot]] - target[margin[slot]] - residual[slot]
    matvec(fit.inverse, size, residual, solved)
    fit.intercept[0] += solved[0]
    for i in range(len(fit.duals)):
        target[i] += solved[0]
    for slot in range(1, size):
        fit.duals[margin[slot]] += solved[slot]
        work.indices[n_changes], deltas[n_changes] = margin[slot], solved[slot]
        n_changes += 1
    return n_changes


@kernel
def _step_to_target(problem: SvmDual, fit: SvmFit, work: SvmWorkspace) -> tuple[int, int]:
    """Set scores += t · (target − scores) for the best t. Return n_crossed and the blocking row."""
    target, current = work.vectors[_TARGET], work.vectors[_CURRENT]
    lengths, jumps, breakpoints = work.vectors[_LENGTHS], work.vectors[_JUMPS], work.breakpoints
    scores, levels, sides, duals = fit.scores, problem.levels, fit.sides, fit.duals
    curvature, count = 0.0, np.int64(0)
    for i in range(len(scores)):
        curvature += (duals[i] - current[i]) * (target[i] - scores[i])
    for i in range(len(scores)):
        breakpoints[count] = i
        count += sides[i] * (target[i] - levels[i]) > 1e-11
    for k in range(count):
        i = breakpoints[k]
        distance = max(sides[i] * (levels[i] - scores[i]), 0.0)
        speed = distance + sides[i] * (target[i] - levels[i])
        lengths[k], jumps[k] = distance / speed, (problem.high[i] - problem.low[i]) * speed
    curvature = max(curvature, 1 / LARGE_FLOAT)
    length, n_crossed, blocking = _search_line(
        lengths, jumps, breakpoints, count, -curvature, curvature
    )
    for i in range(len(scores)):
        scores[i] += length * (target[i] - scores[i])
        current[i] += length * (duals[i] - current[i])
    return n_crossed, blocking


@entry
def run_active_set(gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace) -> bool:
    """Minimise αᵀKα / 2 − levelsᵀα in place. Return False if it did not converge."""
    n_rows, target = len(fit.duals), work.vectors[_TARGET]
    for slot in range(fit.size[0] - 1, 0, -1):
        if problem.low[fit.margin[slot]] == problem.high[fit.margin[slot]]:
            _remove_margin_row(fit, work, slot)
    n_changes = np.int64(0)
    for i in range(n_rows):
        # Until the caller recomputes them, `fit.scores` include the intercept.
        target[i] = fit.scores[i] = fit.scores[i] + fit.intercept[0]
        work.vectors[_CURRENT, i] = fit.duals[i]
        side = fit.sides[i] if problem.low[i] < problem.high[i] else 0.0
        if side != 0 or problem.low[i] == problem.high[i]:
            n_changes = _set_to_bound(problem, fit, work, i, side, n_changes)

    for _ in range(1000 + 20 * n_rows):
        if fit.size[0] == 0:
            n_changes = _update_intercept(gram, problem, fit, work, n_changes)
            if fit.size[0] == 0:
                return False
        n_changes = _solve_margin_system(gram, problem, fit, work, n_changes)
        if fit.size[0] == gram.rank + 2:
            # The margin rows determine w and b, so the target equals the current fit.
            released = _release_margin_row(problem, fit, work, n_changes)
            if released >= 0:
                n_changes = released
                if fit.size[0] == 0:
                    continue
                n_changes = _solve_margin_system(gram, problem, fit, work, n_changes)
        add_kernel_rows(gram, work.indices, n_changes, work.vectors[_DELTAS], target)
        n_crossed, blocking = _step_to_target(problem, fit, work)
        n_changes = _flip_crossed_rows(gram, problem, fit, work, n_crossed, blocking, np.int64(0))
        if n_crossed == 0 and blocking < 0:
            n_changes = _release_margin_row(problem, fit, work, n_changes)
            if n_changes < 0:
                return True
    return False


@kernel
def rebuild_inverse(gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace) -> None:
    """Set fit.inverse = [[0, 1ᵀ], [1, K]]⁻¹, discarding the rounding error of updates."""
    size, fit.size[0] = fit.size[0], 0
    for slot in range(1, size):
        row = fit.margin[slot]
        if not _add_margin_row(gram, fit, work, row):
            fit.sides[row] = -problem.signs[row]


def warm_start_newton(
    gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace, width: float
) -> None:
    """Bring a large fit with a factored kernel near the optimum. This affects only the speed.

    A pivot moves one row on or off the margin and passes over all rows, whereas a Newton step on
    the Huber-smoothed hinge (Chapelle 2007) moves many. Within a band of `width` around the margin,
    α is linear between its bounds, and the optimum has w = Xᵀα and Σα = 0. The band narrows until
    it holds few rows, which are then solved with all others fixed at their bounds.
    """
    costs = problem.high - problem.low
    weights, intercept = gram.columns @ fit.duals, fit.intercept[0]
    scores, last_duals = fit.scores + intercept, fit.duals
    descent = np.append(np.zeros(gram.rank), last_duals.sum())

    def compute_duals(scores: FloatArray) -> FloatArray:
        return problem.low + costs * (0.5 + (problem.signs - scores) / width).clip(0, 1)

    duals = compute_duals(scores)
    for _ in range(_MAX_NEWTON_STEPS):
        changed = np.flatnonzero(duals != last_duals)
        changes, last_duals = duals[changed] - last_duals[changed], duals
        descent += np.append(changes @ gram.rows[changed], changes.sum())
        band = np.flatnonzero((problem.low < duals) & (duals < problem.high))
        step = _solve_newton_step(gram.rows[band], costs[band] / width, descent)
        weight_step, shift = step[:-1], step[:-1] @ gram.columns + step[-1]
        # Shorten the step until the objective rises little at its end.
        slope = weights @ weight_step - 0.3 * descent @ step
        for length in 0.6 ** np.arange(50):
            duals = compute_duals(scores + length * shift)
            if slope + length * weight_step @ weight_step <= duals @ shift:
                break
        weights += length * weight_step
        descent[:-1] -= length * weight_step
        intercept, scores = intercept + length * step[-1], scores + length * shift

        if len(band) > 3 * gram.rank + 20:
            if np.abs(shift).max() < 2 * width:
                width /= 3
                if width < _MIN_BAND_WIDTH:
                    return
                duals = compute_duals(scores)
        elif np.abs(shift).max() < 1e-6 * width:
            fit.intercept[0], fit.size[0], fit.duals[:] = intercept, 0, duals
            fit.sides[:] = np.where(scores < problem.levels, 1.0, -1.0)
            fit.scores[:] = gram.rows @ (gram.columns @ duals)
            near = np.flatnonzero((np.abs(scores - problem.signs) < 0.9 * width) & (costs > 0))
            if 0 < 1.5 * len(near) < len(scores):
                _solve_near_margin(gram, problem, fit, work, near)
            return


def _solve_newton_step(rows: FloatArray, curvatures: FloatArray, descent: FloatArray) -> np.ndarray:
    """Solve (I + Σ curvature · x xᵀ) step = descent, where x ends in the intercept's 1."""
    scaled = np.column_stack([rows, np.ones(len(rows))])
    scaled *= np.sqrt(curvatures)[:, None]
    hessian = scaled.T @ scaled
    ridge = np.append(np.ones(rows.shape[1]), len(rows) == 0)
    np.fill_diagonal(hessian, (1 + 1e-12) * hessian.diagonal() + ridge)
    return np.linalg.solve(hessian, descent)


def _solve_near_margin(
    gram: GramMatrix, problem: SvmDual, fit: SvmFit, work: SvmWorkspace, near: IntArray
) -> None:
    """Solve over the rows `near`. An extra row at the origin carries the other rows' Σα."""
    fixed_sum = fit.duals.sum() - fit.duals[near].sum()
    subproblem = SvmDual(*(np.append(values[near], fixed_sum) for values in problem))
    subfit = allocate_fit(len(near) + 1, len(fit.margin))._replace(
        duals=np.append(fit.duals[near], fixed_sum),
        scores=np.append(fit.scores[near], 0.0),
        intercept=fit.intercept.copy(),
        sides=np.append(fit.sides[near], 0.0),
    )
    subkernel = make_linear_gram(np.vstack([gram.rows[near], np.zeros(gram.rank)]), factored=True)
    if not run_active_set(subkernel, subproblem, subfit, work):
        return
    size = fit.size[0] = subfit.size[0]
    fit.duals[near], fit.sides[near] = subfit.duals[:-1], subfit.sides[:-1]
    fit.intercept[0], fit.margin[1:size] = subfit.intercept[0], near[subfit.margin[1:size]]
    fit.inverse[:size, :size] = subfit.inverse[:size, :size]
    fit.scores[:] = gram.rows @ (gram.columns @ fit.duals)
    fit.sides[fit.sides * (fit.scores + fit.intercept[0] - problem.levels) > 1e-11] *= -1
