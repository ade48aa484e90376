"""The best-subset problem, and the least-squares fit on a given support."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....runtime.arrays import Floats, Ints
from ....runtime.clock import Deadline
from .active_set import FEASIBILITY_FACTOR, fit_support, run_active_set


class SubsetFit(NamedTuple):
    """Feasible weights, a lower bound on the minimum error, and whether the method finished."""

    weights: Floats
    lower_bound: float
    finished: bool


@dataclass(frozen=True, slots=True, eq=False)
class SubsetProblem:
    """Minimise the error `u @ gram @ u - 2 * linear @ u + constant`, which is never negative,
    with `anchor @ u == total`, `-1 <= u <= 1` and at most `k` non-zeros. `anchor >= 0`.
    """

    gram: Floats
    linear: Floats
    constant: float
    anchor: Floats
    total: float
    k: int

    def __len__(self) -> int:
        return len(self.linear)

    @property
    def tolerance(self) -> float:
        """Errors that differ by less than this are equal up to rounding."""
        return 1e-13 * self.constant + 1e-300

    def compute_error(self, u: Floats) -> float:
        return float(u @ (self.gram @ u - 2 * self.linear) + self.constant)

    def is_feasible_support(self, support: Ints) -> bool:
        return bool(abs(self.total) <= self.anchor[support].sum() * FEASIBILITY_FACTOR)

    def restrict_to(self, features: Ints) -> SubsetProblem:
        gram, anchor = self.gram[np.ix_(features, features)], self.anchor[features]
        k = min(self.k, len(features))
        return SubsetProblem(gram, self.linear[features], self.constant, anchor, self.total, k)

    def refit(self, support: Ints) -> tuple[Floats, float]:
        """Return the best weights on a support and their error, infinite if it is infeasible."""
        support_weights, u = np.zeros(len(support)), np.zeros(len(self))
        value = fit_support(
            self.gram, self.linear, self.anchor, self.total, support, support_weights
        )
        u[support] = support_weights
        return u, value + self.constant

    def select_initial_support(self) -> Ints:
        """Return `k` features of high individual gain, which are feasible if any support is."""
        scores = self.linear**2 / (self.gram.diagonal() + 1e-300)
        support = np.argsort(-scores, kind="stable")[: self.k]
        if self.is_feasible_support(support):
            return support
        return np.argsort(-self.anchor, kind="stable")[: self.k]

    def solve_dense(self, deadline: Deadline) -> SubsetFit:
        """Solve without the limit on non-zeros."""
        uniform_weight = self.total / self.anchor.sum() if self.total else 0.0
        u = np.full(len(self), np.clip(uniform_weight, -1.0, 1.0))
        done = minimize_on_box(self.gram, self.linear, self.anchor, -1.0, u, deadline)
        return SubsetFit(u, self.compute_error(u) if done else 0.0, done)


def minimize_on_box(
    gram: Floats, linear: Floats, anchor: Floats, low: float, u: Floats, deadline: Deadline
) -> bool:
    """Move a feasible `u` to the minimum over `low <= u <= 1`. Return `False` at `deadline`."""
    free = (low < u) & (u < 1)
    steps = 1 + 10**8 // (len(u) + 20) ** 3
    while not run_active_set(gram, linear, anchor, low, u, free, steps):
        if deadline.expired:
            return False
    return True
