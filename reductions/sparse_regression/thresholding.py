"""Iterative hard thresholding, with the exact projection."""

import numpy as np

from ...errors import UnsupportedError
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.branch_and_bound.best_subset.problem import SubsetFit, SubsetProblem

_MAX_ITERATIONS = 500


def project_to_sparse_set(u: Floats, total: float, k: int) -> Floats:
    """Return the nearest point in the box with at most `k` non-zeros that add up to `total`.

    Some nearest point is ordered like `u`, so its support is a few of the smallest entries and the
    rest from the largest. On each such support, shift all entries alike and clip them.
    """
    order = np.argsort(u, kind="stable")
    supports = order[np.arange(k) - np.arange(k + 1)[:, None]]
    entries = u[supports]
    # The clipped sum is piecewise linear in the shift, with a kink wherever an entry meets a bound.
    kinks = np.hstack([-1 - entries, 1 - entries])
    rank = np.argsort(kinks, axis=1, kind="stable")
    kinks = np.take_along_axis(kinks, rank, axis=1)
    slopes = np.cumsum(np.where(rank < k, 1.0, -1.0), axis=1)[:, :-1]
    sums = np.cumsum(np.hstack([np.full((k + 1, 1), -k), slopes * np.diff(kinks)]), axis=1)
    shifts = np.array([np.interp(total, *line) for line in zip(sums, kinks, strict=True)])
    projected = np.clip(entries + shifts[:, None], -1, 1)
    best = np.argmin((projected * (projected - 2 * entries)).sum(axis=1))
    nearest = np.zeros(len(u))
    nearest[supports[best]] = projected[best]
    return nearest


def run_hard_thresholding(problem: SubsetProblem, deadline: Deadline) -> SubsetFit:
    """Run projected gradient descent from 0, then refit on the support. Gives no lower bound."""
    if np.any(problem.anchor != 1):
        raise UnsupportedError("method 'iht' needs an x of -1 and +1; 'search' and 'mip' take any")
    if problem.k == len(problem):
        return problem.solve_dense(deadline)
    safe = 1 / (float(np.abs(problem.gram).sum(axis=1).max()) or 1.0)
    step = 1 / (float(problem.gram.diagonal().mean()) or 1.0)
    u, error, finished = np.zeros(len(problem)), np.inf, True
    for _ in range(_MAX_ITERATIONS):
        trial = project_to_sparse_set(
            u - step * (problem.gram @ u - problem.linear), problem.total, problem.k
        )
        gain = error - (new_error := problem.compute_error(trial))
        if gain >= 0:
            u, error = trial, new_error
        if 0 <= gain <= 1e-9 * error or (gain < 0 and step <= safe):
            break
        if gain < 0:
            step /= 2
        if deadline.expired:
            finished = False
            break
    support = np.sort(np.argsort(-np.abs(u), kind="stable")[: problem.k])
    return SubsetFit(problem.refit(support)[0], 0.0, finished)
