"""The convex relaxation: `sum(|w|) <= k` in place of at most k non-zeros."""

import numpy as np

from ...errors import UnsupportedError
from ...runtime.clock import Deadline
from ...solvers.branch_and_bound.best_subset.problem import (
    SubsetFit,
    SubsetProblem,
    minimize_on_box,
)
from .samples import MAX_WEIGHTS


def solve_l1_relaxation(problem: SubsetProblem, deadline: Deadline) -> SubsetFit:
    """Return the relaxation's optimum, which is usually dense. No sparse fit has a lower error."""
    if len(problem) > MAX_WEIGHTS:
        raise UnsupportedError(f"method 'convex' takes at most {MAX_WEIGHTS} features")
    dense = problem.solve_dense(deadline)
    if np.abs(dense.weights).sum() <= problem.k:
        return dense
    # Bisect on the Lagrange multiplier of the L1 bound, with w split into w+ and w-.
    gram = np.block([[problem.gram, -problem.gram], [-problem.gram, problem.gram]])
    linear, anchor = (np.concatenate([v, -v]) for v in (problem.linear, problem.anchor))
    infeasible_weights, feasible_weights = (
        dense.weights,
        problem.refit(problem.select_initial_support())[0],
    )
    parts = np.maximum(np.concatenate([feasible_weights, -feasible_weights]), 0.0)
    multiplier_low, multiplier_high, multiplier = (
        0.0,
        np.inf,
        float(np.abs(linear).max() + gram.diagonal().max()),
    )
    finished = dense.finished
    for _ in range(60):
        finished = finished and minimize_on_box(
            gram, linear - multiplier, anchor, 0.0, parts, deadline
        )
        if not finished or deadline.expired:
            return SubsetFit(feasible_weights, dense.lower_bound, False)
        u = parts[: len(problem)] - parts[len(problem) :]
        if np.abs(u).sum() > problem.k * (1 + 1e-13):
            multiplier_low, infeasible_weights = multiplier, u
        else:
            multiplier_high, feasible_weights = multiplier, u
        multiplier = (
            2 * multiplier if multiplier_high == np.inf else (multiplier_low + multiplier_high) / 2
        )
    inside, outside = np.abs(feasible_weights).sum(), np.abs(infeasible_weights).sum()
    u = feasible_weights + (infeasible_weights - feasible_weights) * max(
        0.0, (problem.k - inside) / (outside - inside)
    )
    return SubsetFit(u, problem.compute_error(u), True)
