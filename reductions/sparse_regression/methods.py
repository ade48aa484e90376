"""Runs a sparse regression method on labelled samples, and derives its status and bound."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from ...errors import InputError, UnsupportedError
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.branch_and_bound.best_subset.problem import SubsetFit, SubsetProblem
from ...solvers.branch_and_bound.best_subset.search import find_best_subset
from ...solvers.contract import Capability, MilpSolver, Solver
from ..results import Status
from .relaxation import solve_l1_relaxation
from .samples import MAX_WEIGHTS, LabelledSamples
from .thresholding import run_hard_thresholding

_METHODS = {
    "search": (find_best_subset, Status.OPTIMAL),
    "iht": (run_hard_thresholding, Status.FEASIBLE),
    "convex": (solve_l1_relaxation, Status.RELAXED),
}


class SparseSolution(NamedTuple):
    weights: Floats
    fidelity: float
    lower_bound: float
    status: Status


@dataclass(frozen=True, slots=True)
class FitMethod:
    name: str
    mip_solver: MilpSolver | None = None

    @classmethod
    def from_options(cls, method: str, solver: str | Solver) -> FitMethod:
        """Resolve `method` and `solver`. With a MIP solver, `auto` means `mip`."""
        if method not in ("auto", "mip", *_METHODS):
            raise InputError(f"unknown method {method!r}; choose auto, search, mip, iht or convex")
        if method == "auto":
            method = "search" if solver in ("auto", "search") else "mip"
        if method == "mip":
            from ...solvers.registry import find_solver

            milp_solver = find_solver("highs" if solver == "auto" else solver, Capability.MILP)
            return cls(method, cast(MilpSolver, milp_solver))
        if solver not in ("auto", method):
            raise InputError(f"method {method!r} uses no solver; only method 'mip' takes one")
        return cls(method)

    @property
    def solver_name(self) -> str:
        return self.name if self.mip_solver is None else self.mip_solver.name

    def solve(self, samples: LabelledSamples, k: int, deadline: Deadline) -> SparseSolution:
        problem = samples.build_problem(k, deadline)
        is_truncated = deadline.expired and len(samples.y) > samples.block_size
        if problem.k > MAX_WEIGHTS:
            raise UnsupportedError(f"k can be at most {MAX_WEIGHTS}")
        if is_truncated:
            fit, status = (
                SubsetFit(problem.refit(problem.select_initial_support())[0], 0.0, False),
                Status.TIMEOUT,
            )
        elif self.mip_solver is None:
            run, status = _METHODS[self.name]
            fit = run(problem, deadline)
        else:
            from .mip import solve_mip

            fit, status = solve_mip(problem, self.mip_solver, deadline), Status.OPTIMAL
        weights = _prune_negligible_weights(problem, fit) * samples.signs + 0.0
        weights.flags.writeable = False
        error = samples.compute_error(weights)
        if not fit.finished:
            status = Status.TIMEOUT
        proved = status in (Status.OPTIMAL, Status.RELAXED)
        bound = error if proved else float(np.clip(fit.lower_bound, 0.0, error))
        return SparseSolution(weights, error, bound, status)


def _prune_negligible_weights(problem: SubsetProblem, fit: SubsetFit) -> Floats:
    """Refit without the weights that are rounding noise, if the error does not increase."""
    sizes = np.abs(fit.weights)
    support = np.flatnonzero(sizes > 1e-7 * sizes.max())
    if len(support) == np.count_nonzero(sizes) or len(support) > problem.k or not fit.finished:
        return fit.weights
    weights, error = problem.refit(support)
    return (
        weights if error <= problem.compute_error(fit.weights) + problem.tolerance else fit.weights
    )
