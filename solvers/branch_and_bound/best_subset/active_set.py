"""An active-set method for `min uᵀQu - 2gᵀu` with `anchor @ u` constant and `low <= u <= 1`.

Q may be singular. Each step eliminates one free variable through the equality constraint.
"""

import numpy as np

from ....errors import SolverError
from ....runtime.arrays import Bools, Floats, Ints
from ....runtime.jit.cache import kernel

FEASIBILITY_FACTOR = 1 + 1e-12
"""A support is feasible if the sum of its `anchor` entries, times this, reaches `abs(total)`."""
_RIDGE = 1e-12


@kernel(fastmath={"reassoc", "contract"})
def _compute_newton_step(
    gram: Floats, gradient: Floats, anchor: Floats, free: Bools, pivot: int, step: Floats
) -> None:
    """Store in `step` the Newton step of the `free` variables, with `pivot` eliminated."""
    others, ratio = np.empty(len(free), np.int64), np.empty(len(free))
    size = 0
    for i in range(len(free)):
        step[i] = 0.0
        if free[i] and i != pivot:
            others[size], ratio[size] = i, anchor[i] / anchor[pivot] if anchor[i] else 0.0
            size += 1
    factor, solved = np.empty((size, size)), np.empty(size)
    for a in range(size):
        i = others[a]
        ridge = _RIDGE * (gram[i, i] + ratio[a] * ratio[a] * gram[pivot, pivot]) + 1e-100
        for b in range(a + 1):
            j = others[b]
            entry = gram[i, j] - ratio[a] * gram[pivot, j]
            entry -= ratio[b] * (gram[i, pivot] - ratio[a] * gram[pivot, pivot])
            for c in range(b):
                entry -= factor[a, c] * factor[b, c]
            factor[a, b] = entry / factor[b, b] if b < a else np.sqrt(max(entry, 0.0) + ridge)
        residual = ratio[a] * gradient[pivot] - gradient[i]
        for c in range(a):
            residual -= factor[a, c] * solved[c]
        solved[a] = residual / factor[a, a]
    for a in range(size - 1, -1, -1):
        move = solved[a] / factor[a, a]
        for c in range(a):
            solved[c] -= factor[a, c] * move
        step[others[a]] = move
        step[pivot] -= ratio[a] * move  # every ratio is 0 if there is no pivot


@kernel
def run_active_set(
    gram: Floats, linear: Floats, anchor: Floats, low: float, u: Floats, free: Bools, steps: int
) -> bool:
    """Improve a feasible `u` in place for up to `steps` steps. Return whether it is optimal.

    Variables that are not `free` are at a bound. Another call with the same arrays resumes.
    """
    n = len(u)
    gradient, magnitude, step = np.empty(n), np.empty(n), np.empty(n)
    is_stationary, released = False, -1
    while steps > 0 or is_stationary:
        pivot, largest = 0, -1.0
        for i in range(n):
            gradient[i], magnitude[i] = -linear[i], abs(linear[i])
            for j in range(n):
                gradient[i] += gram[i, j] * u[j]
                magnitude[i] += abs(gram[i, j] * u[j])
            if free[i] and abs(anchor[i]) > largest:
                pivot, largest = i, abs(anchor[i])
        if largest <= 0:  # the equality needs a free variable to carry its multiplier
            for i in range(n):
                if abs(anchor[i]) > largest:
                    pivot, largest = i, abs(anchor[i])
            free[pivot] = free[pivot] or largest > 0
        if is_stationary:
            released, worst = -1, 0.0
            for i in range(n):
                ratio = anchor[i] / anchor[pivot] if largest > 0 else 0.0
                violation = (gradient[i] - ratio * gradient[pivot]) * (1.0 if u[i] >= 1 else -1.0)
                violation -= 1e-11 * (magnitude[i] + abs(ratio) * magnitude[pivot])
                if not free[i] and violation > worst:
                    released, worst = i, violation
            if released < 0:
                return True
            free[released], is_stationary = True, False
            continue
        steps -= 1
        _compute_newton_step(gram, gradient, anchor, free, pivot if largest > 0 else -1, step)
        length, blocked = 1.0, -1
        for i in range(n):
            bound_distance = (1.0 if step[i] > 0 else low) - u[i]
            if step[i] != 0 and bound_distance / step[i] < length:
                length, blocked = bound_distance / step[i], i
        if blocked >= 0 and blocked == released and length == 0:
            return True  # its KKT violation was rounding error
        for i in range(n):
            u[i] = min(1.0, max(low, u[i] + length * step[i]))
        if blocked >= 0:
            u[blocked], free[blocked] = 1.0 if step[blocked] > 0 else low, False
        is_stationary, released = blocked < 0, -1
    return False


@kernel
def fit_support(
    gram: Floats, linear: Floats, anchor: Floats, total: float, support: Ints, u: Floats
) -> float:
    """Store the optimal weights of `support` in `u`. Return the objective, or infinity."""
    n = len(support)
    block = np.empty((n, n))
    support_linear = np.empty(n)
    support_anchor = np.empty(n)
    free = np.empty(n, np.bool_)
    max_total = 0.0
    for a in range(n):
        support_linear[a], support_anchor[a], free[a] = linear[support[a]], anchor[support[a]], True
        max_total += support_anchor[a]
        for b in range(n):
            block[a, b] = gram[support[a], support[b]]
    if abs(total) > max_total * FEASIBILITY_FACTOR:
        return np.inf
    for a in range(n):
        u[a] = min(1.0, max(-1.0, total / max_total)) if total else 0.0
    for _ in range(2):  # the second pass removes the ridge's bias
        if not run_active_set(block, support_linear, support_anchor, -1.0, u, free, 100 * n + 100):
            raise SolverError("the least-squares fit on one support did not converge")
    value = 0.0
    for a in range(n):
        row = -2 * support_linear[a]
        for b in range(n):
            row += block[a, b] * u[b]
        value += row * u[a]
    return value
