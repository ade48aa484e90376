"""Sparse regression on a MIP solver, as an MIQP or by outer approximation."""

import numpy as np

from ...errors import SolverError, UnsupportedError
from ...runtime.arrays import Ints
from ...runtime.clock import Deadline
from ...solvers.branch_and_bound.best_subset.problem import SubsetFit, SubsetProblem
from ...solvers.branch_and_bound.best_subset.search import (
    TARGET_CANDIDATE_COUNT,
    ProbingResult,
    probe_features,
)
from ...solvers.contract import Capability, MilpSolver, Stop
from ...solvers.guard import solve_and_validate
from .formulation import SparseRegressionMip
from .samples import MAX_WEIGHTS

_MAX_RESTARTS = 20
_TOLERANCE = 1e-5
"""Ten times a solver's feasibility tolerance, in the formulation's units."""


def solve_mip(problem: SubsetProblem, solver: MilpSolver, deadline: Deadline) -> SubsetFit:
    support, probed = _presolve_problem(problem, deadline.limit_to(deadline.remaining_seconds / 2))
    weights, error = problem.refit(support)
    if error <= problem.tolerance or deadline.expired:
        return SubsetFit(weights, probed.lower_bound, error <= problem.tolerance)
    remaining = np.union1d(probed.candidates, support)
    if len(remaining) > MAX_WEIGHTS:
        raise UnsupportedError(f"presolve leaves over {MAX_WEIGHTS} features; use method 'search'")
    reduced = problem.restrict_to(remaining)
    support, required = (
        np.searchsorted(remaining, support),
        np.searchsorted(remaining, probed.required),
    )
    formulation = SparseRegressionMip(reduced, weights[remaining], required)
    solve = (
        _solve_miqp if Capability.QUADRATIC in solver.capabilities else _solve_outer_approximation
    )
    fit = solve(reduced, formulation, support, solver, deadline)
    weights[remaining] = fit.weights
    return SubsetFit(weights, max(fit.lower_bound, probed.lower_bound), fit.finished)


def _presolve_problem(problem: SubsetProblem, deadline: Deadline) -> tuple[Ints, ProbingResult]:
    """Find an incumbent support by local search, and fix features by probing."""
    everything = np.arange(len(problem))
    support = _run_swap_search(problem, problem.select_initial_support(), everything, deadline)
    if len(problem) <= TARGET_CANDIDATE_COUNT:
        return support, ProbingResult(support[:0], everything, 0.0)
    probed, rng = probe_features(problem, support, deadline), np.random.default_rng(0)
    for _ in range(_MAX_RESTARTS):  # many candidates suggest a suboptimal support
        if len(probed.candidates) <= max(TARGET_CANDIDATE_COUNT, problem.k) or deadline.expired:
            break
        start = rng.choice(probed.candidates, problem.k, replace=False)
        other = _run_swap_search(problem, start, probed.candidates, deadline)
        if problem.refit(other)[1] < problem.refit(support)[1] - problem.tolerance:
            support, probed = other, probe_features(problem, other, deadline)
    return support, probed


def _run_swap_search(
    problem: SubsetProblem, support: Ints, candidates: Ints, deadline: Deadline
) -> Ints:
    """Run a first-improvement local search over single swaps with `candidates`."""
    error, improved = problem.refit(support)[1], True
    while improved:
        improved = False
        for feature in np.setdiff1d(candidates, support):
            swaps = np.where(np.eye(problem.k, dtype=bool), feature, support)
            for swap in swaps:
                if deadline.expired:
                    return np.sort(support)
                if (new_error := problem.refit(swap)[1]) < error - problem.tolerance:
                    support, error, improved = swap, new_error, True
    return np.sort(support)


def _solve_miqp(
    problem: SubsetProblem,
    formulation: SparseRegressionMip,
    support: Ints,
    solver: MilpSolver,
    deadline: Deadline,
) -> SubsetFit:
    fits = [problem.refit(support)]
    outcome = solve_and_validate(solver, formulation.build_miqp(), deadline.remaining_seconds, None)
    if outcome.stop is Stop.INFEASIBLE:
        raise SolverError(
            f"solver {solver.name!r} reported a feasible sparse regression as infeasible"
        )
    if outcome.point is not None:
        fits.append(problem.refit(formulation.decode_solution(outcome.point)[0]))
    weights, error = min(fits, key=lambda fit: fit[1])
    if outcome.stop is Stop.SOLVED:
        return SubsetFit(weights, error, True)
    bound = 0.0 if outcome.bound is None else formulation.objective_to_error(outcome.bound)
    return SubsetFit(weights, bound, False)


def _solve_outer_approximation(
    problem: SubsetProblem,
    formulation: SparseRegressionMip,
    support: Ints,
    solver: MilpSolver,
    deadline: Deadline,
) -> SubsetFit:
    """Solve the relaxation, then refit and exclude its support, until none can improve."""
    weights, error = problem.refit(support)
    formulation.exclude_support(support, weights)
    lower, tolerance = 0.0, _TOLERANCE * formulation.error_unit
    while lower < error - tolerance:
        if deadline.expired:
            return SubsetFit(weights, lower, False)
        milp = formulation.build_outer_approximation(error - tolerance)
        outcome = solve_and_validate(solver, milp, deadline.remaining_seconds, None)
        if outcome.stop is Stop.INFEASIBLE:
            break
        if outcome.bound is not None:
            lower = max(
                lower, min(formulation.objective_to_error(outcome.bound), error - 2 * tolerance)
            )
        if outcome.point is not None:
            support, proposed = formulation.decode_solution(outcome.point)
            refitted, new_error = problem.refit(support)
            formulation.exclude_support(support, proposed, refitted)
            if new_error < error:
                weights, error = refitted, new_error
        if outcome.stop is Stop.LIMIT:
            return SubsetFit(weights, lower, False)
    return SubsetFit(weights, error, True)
