"""An active-set solver for one elastic-net logistic fit, warm-started from a nearby fit.

The objective is Σ cost · log(1 + exp(−sign · score)) + l1 ‖w‖₁ + l2 ‖w‖² / 2. For fixed signs of w
it is smooth, and nonlinear conjugate gradients (Polak and Ribière 1969) minimise it, preconditioned
by the inverse Hessian of the nearby fit. The preconditioner affects only the rate of convergence:
gradients are exact, and so is the optimum.
"""

from typing import NamedTuple

import numpy as np

from trials.dataset import FloatArray, IntArray
from trials.learners.linalg import (
    LARGE_FLOAT,
    add_rows,
    allocating_kernel,
    dot,
    grow_inverse,
    kernel,
    matvec,
    multiply_rows,
    shrink_inverse,
)

SOLVED, STALLED, OUT_OF_SLOTS = 0, 1, 2
_DAMPING = 1e-6  # relative to the Hessian's diagonal: the lasso's Hessian can be singular
_MAX_STEPS = 3000


class LogisticObjective(NamedTuple):
    columns: FloatArray  # (1 + n_dimensions, n_rows); the first is the intercept's
    norms: FloatArray  # of the columns
    signs: FloatArray  # (n_rows,) ±1
    costs: FloatArray  # (n_rows,) 0 for a held-out row
    l1: float
    l2: float


class LogisticFit(NamedTuple):
    """The solver's state. Each active coefficient has a slot; slot 0 is the intercept's."""

    size: IntArray  # (1,) slots in use
    active: IntArray  # each slot's column
    weights: FloatArray  # each slot's coefficient
    sides: FloatArray  # each slot's sign; 0 if it has no L1 penalty
    inverse: FloatArray  # of the Hessian over the slots, with `row_weights` as the curvatures
    row_weights: FloatArray  # (n_rows,)
    scores: FloatArray  # (n_rows,)
    residuals: FloatArray  # (n_rows,) derivative of the loss with respect to each score
    kkt_slack: FloatArray  # per column, the residual drift that cannot yet activate it


class LogisticWorkspace(NamedTuple):
    """Scratch arrays, each long enough for all rows or all columns."""

    curvatures: FloatArray
    shift: FloatArray  # of the scores, along `step`
    gradient: FloatArray
    last_gradient: FloatArray
    newton: FloatArray
    step: FloatArray
    column: FloatArray
    solved: FloatArray
    partials: FloatArray
    indices: IntArray


@kernel
def _update_derivatives(
    problem: LogisticObjective, fit: LogisticFit, curvatures: FloatArray
) -> float:
    """Set residuals = −sign · cost · p and curvatures = cost · p (1 − p).

    Here p = expit(−sign · score). Return the drift: the norm of the change in the residuals.
    """
    signs, costs, scores, residuals = problem.signs, problem.costs, fit.scores, fit.residuals
    drift = 0.0
    for i in range(len(scores)):
        # exp(−|score|) to 1e-13, as a series squared eight times: libm's exp is not vectorised.
        x = -min(abs(scores[i]), 64.0) / 256
        odds = 1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320)))
        odds = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * odds))))
        for _ in range(8):
            odds *= odds
        p_likely = 1 / (1 + odds)
        p_error = odds * p_likely if signs[i] * scores[i] > 0 else p_likely
        residual = -signs[i] * costs[i] * p_error
        drift += (residual - residuals[i]) ** 2
        residuals[i] = residual
        curvatures[i] = costs[i] * odds * p_likely * p_likely
    return np.sqrt(drift)


@allocating_kernel
def _invert_hessian(problem: LogisticObjective, fit: LogisticFit, curvatures: FloatArray) -> None:
    """Set fit.inverse = (Xᵀ diag(curvatures) X + l2 I)⁻¹ over the active columns X."""
    size, n_rows = fit.size[0], len(fit.scores)
    roots, scaled = np.zeros(n_rows), np.zeros((size, n_rows))
    for i in range(n_rows):
        fit.row_weights[i], roots[i] = curvatures[i], np.sqrt(curvatures[i])
    for slot in range(size):
        column = problem.columns[fit.active[slot]]
        for i in range(n_rows):
            scaled[slot, i] = roots[i] * column[i]
    hessian = np.dot(scaled, scaled.T)
    for slot in range(size):
        hessian[slot, slot] *= 1 + _DAMPING
        hessian[slot, slot] += 1e-100 + (problem.l2 if slot else 0.0)
    inverse = np.linalg.inv(hessian)
    for i in range(size):
        for j in range(size):
            fit.inverse[i, j] = (inverse[i, j] + inverse[j, i]) / 2


@kernel
def _compute_pivot(
    problem: LogisticObjective, fit: LogisticFit, work: LogisticWorkspace, index: int
) -> float:
    """Return c − hᵀH⁻¹h and set work.solved = H⁻¹h, to border H with column `index`."""
    size, values, weighted = fit.size[0], problem.columns[index], work.shift
    for i in range(len(values)):
        weighted[i] = fit.row_weights[i] * values[i]
    multiply_rows(problem.columns, fit.active, size, weighted, work.column)
    matvec(fit.inverse, size, work.column, work.solved)
    diagonal = dot(weighted, values, len(values))
    schur = max(diagonal - dot(work.column, work.solved, size), 0.0)
    return schur + _DAMPING * diagonal + problem.l2 + 1e-100


@kernel
def _activate_columns(
    problem: LogisticObjective, fit: LogisticFit, work: LogisticWorkspace, drift: float
) -> int:
    """Activate the columns that most violate |xᵀ residuals| ≤ l1. Return their count, or −1.

    −1 means that no slot is free. By Cauchy–Schwarz, a partial derivative changes by at most its
    column's norm times `drift`, so most columns need no evaluation.
    """
    kkt_slack, indices, partials, l1 = fit.kkt_slack, work.indices, work.partials, problem.l1
    n_due = np.int64(0)
    for index in range(len(kkt_slack)):
        kkt_slack[index] -= drift
        indices[n_due] = index
        n_due += kkt_slack[index] <= 0
    multiply_rows(problem.columns, indices, n_due, fit.residuals, partials)
    n_violating = 0
    for k in range(n_due):
        kkt_slack[indices[k]] = (l1 - abs(partials[k])) / (problem.norms[indices[k]] + 1e-100)
        if abs(partials[k]) > l1 * (1 + 1e-9):
            indices[n_violating], partials[n_violating] = indices[k], partials[k]
            n_violating += 1
    n_added, max_added = 0, 4 + fit.size[0] // 4
    while n_violating and n_added < max_added:
        best = 0
        for k in range(n_violating):
            if abs(partials[k]) > abs(partials[best]):
                best = k
        index, partial, size = indices[best], partials[best], fit.size[0]
        n_violating -= 1
        indices[best], partials[best] = indices[n_violating], partials[n_violating]
        side = -1.0 if partial > 0 else 1.0
        pivot = _compute_pivot(problem, fit, work, index)
        # The pending step of the active coefficients may already remove this violation.
        if side * (partial + side * l1 - dot(work.solved, work.gradient, size)) > -1e-9 * l1:
            max_added -= n_added > 0
            continue
        if size == len(fit.active):
            return -1
        grow_inverse(fit.inverse, size, work.solved, pivot)
        fit.active[size], fit.weights[size], fit.sides[size] = index, 0.0, side
        work.gradient[size], kkt_slack[index] = partial + side * l1, LARGE_FLOAT
        fit.size[0] += 1
        n_added += 1
    return n_added


@kernel
def _find_first_zero(fit: LogisticFit, weights: FloatArray, step: FloatArray) -> tuple[float, int]:
    """Return the least t ≥ 0 with weights[slot] + t · step[slot] = 0, and that penalised slot."""
    length, first = LARGE_FLOAT, -1
    for slot in range(fit.size[0]):
        rate = -fit.sides[slot] * step[slot]
        if rate > 0 and fit.sides[slot] * weights[slot] / rate < length:
            length, first = fit.sides[slot] * weights[slot] / rate, slot
    return max(length, 0.0), first


@kernel
def _project_newton_step(fit: LogisticFit, work: LogisticWorkspace) -> None:
    """Set `work.step` to the Newton step, subject to sides · (weights + step) ≥ 0.

    A coefficient that reaches 0 is fixed there, and is swapped to just beyond the active slots.
    """
    newton, projected, n_slots = work.newton, work.step, fit.size[0]
    for slot in range(n_slots):
        projected[slot] = fit.weights[slot]
    while True:
        length, first = _find_first_zero(fit, projected, newton)
        size, length = fit.size[0], min(length, 1.0)
        for slot in range(size):
            projected[slot] += length * newton[slot]
        if length == 1:
            break
        last = fit.size[0] = size - 1
        shrink_inverse(fit.inverse, size, np.int64(first), work.column)
        fit.active[first], fit.active[last] = fit.active[last], fit.active[first]
        for values in (fit.weights, fit.sides, work.gradient, newton, projected):
            values[first], values[last] = values[last], values[first]
        projected[last] = 0.0
        blocked = newton[last] / work.column[last]
        for slot in range(last):
            newton[slot] = (1 - length) * (newton[slot] - blocked * work.column[slot])
    for slot in range(n_slots):
        work.step[slot] = projected[slot] - fit.weights[slot]


@kernel
def _search_line(
    problem: LogisticObjective,
    fit: LogisticFit,
    work: LogisticWorkspace,
    n_slots: int,
    limit: float,
) -> tuple[float, float, float]:
    """Minimise the objective at weights + t · work.step over 0 ≤ t ≤ limit, by Newton's method.

    The loss's third derivative is bounded by its second, so an increment that shifts no score by
    more than 1 lowers the objective if it is at most 4/3 of Newton's. Return t (0 for an ascent
    direction), the largest score shift at max(t, 1), and the residual drift.
    """
    shift, step, scores, n_rows = work.shift, work.step, fit.scores, len(fit.scores)
    for i in range(n_rows):
        shift[i] = 0.0
    add_rows(problem.columns, fit.active, n_slots, step, shift)
    ridge = problem.l2 * (dot(step, step, n_slots) - step[0] * step[0])
    slope = dot(work.gradient, step, n_slots)
    max_shift = max_train_shift = 0.0
    for i in range(n_rows):
        max_shift = max(max_shift, abs(shift[i]))
        max_train_shift = max(max_train_shift, abs(shift[i]) if problem.costs[i] > 0 else 0.0)
    length = drift = 0.0
    for _ in range(100):
        if slope >= 0:
            break
        curvature = max(ridge, 0.0) + 1e-200
        for i in range(n_rows):
            curvature += work.curvatures[i] * shift[i] * shift[i]
        increment = -slope / curvature
        reaches_limit = increment >= 0.75 * (limit - length)
        if reaches_limit:
            increment = limit - length
        clipped = increment * max_train_shift > 1
        if clipped:
            increment = 1 / max_train_shift
        for i in range(n_rows):
            scores[i] += increment * shift[i]
        length += increment
        if not clipped:
            length = limit if reaches_limit else length
            break
        slope += increment * ridge - dot(fit.residuals, shift, n_rows)
        drift += _update_derivatives(problem, fit, work.curvatures)
        slope += dot(fit.residuals, shift, n_rows)
    for slot in range(n_slots):
        fit.weights[slot] += length * step[slot]
    return length, max(length, 1.0) * max_shift, drift


@kernel
def minimize_objective(
    problem: LogisticObjective,
    fit: LogisticFit,
    work: LogisticWorkspace,
    stale: bool,
    tolerance: float,
) -> int:
    """Minimise the objective in place, until the scores' estimated error is within `tolerance`.

    The tolerance is relative if all scores are below 1. If `stale`, the inverse Hessian is rebuilt
    first. Return SOLVED, STALLED or OUT_OF_SLOTS.
    """
    gradient, newton, step = work.gradient, work.newton, work.step
    age, drift, last_shift, last_decrement = 0, 0.0, 0.0, 0.0
    for _ in range(_MAX_STEPS):
        drift += _update_derivatives(problem, fit, work.curvatures)
        size = fit.size[0]
        # Rebuild once the steps taken have cost as much as rebuilding would.
        if stale or age > 4 + size // 5:
            _invert_hessian(problem, fit, work.curvatures)
            age, last_decrement = 0, 0.0
        multiply_rows(problem.columns, fit.active, size, fit.residuals, gradient)
        for slot in range(1, size):
            gradient[slot] += problem.l2 * fit.weights[slot] + problem.l1 * fit.sides[slot]
        n_added = _activate_columns(problem, fit, work, drift) if problem.l1 > 0 else 0
        if n_added < 0:
            return OUT_OF_SLOTS
        size = fit.size[0]
        matvec(fit.inverse, size, gradient, newton)
        for slot in range(size):
            newton[slot] = -newton[slot]
        decrement = -dot(gradient, newton, size)

        limit = 0.0
        if last_decrement > 0 and not n_added:
            beta = (decrement + dot(work.last_gradient, newton, size)) / last_decrement
            for slot in range(size):
                step[slot] = newton[slot] + max(beta, 0.0) * step[slot]
            if dot(gradient, step, size) < -decrement / 2:
                limit = _find_first_zero(fit, fit.weights, step)[0]
        if limit < 1:
            _project_newton_step(fit, work)
            limit = (
                1.0 if fit.size[0] < size else max(_find_first_zero(fit, fit.weights, step)[0], 1.0)
            )
        is_stable = fit.size[0] == size and not n_added
        last_decrement = decrement if fit.size[0] == size else 0.0
        length, shift, drift = _search_line(problem, fit, work, size, limit)
        for slot in range(size):
            work.last_gradient[slot] = gradient[slot]
        for slot in range(fit.size[0], size):
            index, end = fit.active[slot], fit.size[0]
            if fit.weights[slot] == 0:
                fit.kkt_slack[index] = 0.0
                continue
            # The line search stopped before this coefficient reached 0, so it stays active.
            grow_inverse(fit.inverse, end, work.solved, _compute_pivot(problem, fit, work, index))
            fit.active[end], fit.weights[end] = index, fit.weights[slot]
            fit.sides[end] = fit.sides[slot]
            fit.size[0] += 1

        if is_stable and shift < 20 * tolerance:
            scale = 0.0
            for score in fit.scores:
                scale = max(scale, abs(score))
            max_error = tolerance * min(scale, 1.0) + 1e-14
            # The remaining steps form a geometric series; the last two estimate its ratio.
            ratio = min(shift / last_shift, 0.95) if last_shift > 0 else 0.9
            if shift * max(ratio / (1 - ratio), 0.05) <= max_error:
                return SOLVED
        if length == 0 and is_stable and stale:
            return STALLED
        # With many active columns and a negligible ridge, updates make the inverse inaccurate.
        singular = problem.l2 < 1e-3 and not is_stable and 2 * size > len(fit.scores)
        stale = length == 0 or singular
        age = age + 1
        last_shift = shift if is_stable else 0.0
    return STALLED
