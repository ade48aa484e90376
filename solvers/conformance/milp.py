"""Checks of MILP solvers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...encoder.milp.program import Milp, MilpBuilder
from ..contract import MilpSolver, Stop
from ..guard import find_milp_outcome_error
from .expect import call_with_long_timeout, call_with_short_timeout, expect


def check_agrees_with_enumeration(solver: MilpSolver) -> None:
    for seed in range(20):
        rng = np.random.default_rng(seed)
        matrix, cost = rng.integers(-3, 4, (3, 4)), rng.integers(-5, 6, 4)
        low = rng.integers(-4, 5, 3) * 1.0
        high = low + rng.choice([0, 2, np.inf], 3)
        low[rng.random(3) < 0.3] = -np.inf
        points = np.array(list(product(range(-1, 3), repeat=4)))
        row_values = points @ matrix.T
        values = points[((low <= row_values) & (row_values <= high)).all(axis=1)] @ cost + seed
        milp = replace(_build_program(cost, matrix, low, high, (-1, 2)), offset=float(seed))
        _expect_optimum(solver, milp, values.min() if len(values) else None)


def check_mixes_real_and_integer_variables(solver: MilpSolver) -> None:
    mixed = _build_program([-3, -2], [[2, 2]], -np.inf, 3.5, (0, 5), [True, False])
    _expect_optimum(solver, mixed, -4.5)
    _expect_optimum(solver, replace(mixed, integral=np.zeros(2, bool)), -5.25)
    _expect_optimum(solver, _build_program([1], [[2]], -3, np.inf, (-np.inf, np.inf), False), -1.5)


def check_proves_infeasibility(solver: MilpSolver) -> None:
    _expect_optimum(solver, _build_program([1, 1], [[2, 2]], 1, 1), None)
    _expect_optimum(solver, _build_program([1, 1], [[1, 1]], 3, np.inf, integral=False), None)
    _expect_optimum(solver, _build_program([1], [[0]], 1, np.inf), None)


def check_accepts_unused_variables_and_no_objective(solver: MilpSolver) -> None:
    _expect_optimum(
        solver, _build_program([0, 0, 0], [[1, 0, 0], [0, 0, 0]], [2, -1], 9, (1, 3)), 0
    )
    _expect_optimum(solver, _build_program([1, -1], np.empty((0, 2)), 0, 0), -1)


def check_closes_the_gap(solver: MilpSolver) -> None:
    """Most solvers stop within 0.01% of the optimum unless they are told not to."""
    for pair in ([100_001, 100_000], [100_000, 100_001]):
        _expect_optimum(solver, _build_program(pair, [[1, 1]], 1, np.inf), 100_000)
    points = np.array(list(product((0, 1), repeat=14)))
    for seed in range(4):
        sizes = np.random.default_rng(seed).integers(100, 200, 14)
        cost, demand = 1000 * sizes + np.arange(14), int(sizes.sum()) // 2
        best = (points @ cost)[points @ sizes >= demand].min()
        _expect_optimum(solver, _build_program(cost, [sizes], demand, np.inf), best)


def check_stops_at_the_time_limit(solver: MilpSolver) -> None:
    """A market split with a planted solution, which no solver finds quickly."""
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 100, (8, 70))
    row_values = matrix @ rng.integers(0, 2, 70)
    milp = _build_program(np.zeros(70), matrix, row_values, row_values)
    outcome = call_with_short_timeout(solver, partial(solver.solve_milp, milp))
    expect(not (problem := find_milp_outcome_error(outcome, milp)), f"returned {problem}")
    expect(outcome.stop is not Stop.INFEASIBLE, "called a timeout INFEASIBLE")
    expect(outcome.bound is None or outcome.bound < 1e-6, "gave a bound above the optimum")
    _expect_optimum(solver, _build_program([2, 3], [[1, 1]], 1, np.inf), 2)


def check_minimises_a_quadratic(solver: MilpSolver) -> None:
    milp = _build_program([-5, -4, 0.5], [[0, 1, -3]], -np.inf, 0, (0, 3), [False, False, True])
    _expect_optimum(solver, replace(milp, quadratic=np.array([[2.0, 1], [1, 2]])), -3.125)


def check_improves_on_a_start(solver: MilpSolver) -> None:
    _expect_optimum(solver, _build_program([2, 3], [[1, 1]], 1, np.inf), 2, start=np.ones(2))


CHECKS: list[Callable[[MilpSolver], None]] = [
    check_agrees_with_enumeration,
    check_mixes_real_and_integer_variables,
    check_proves_infeasibility,
    check_accepts_unused_variables_and_no_objective,
    check_closes_the_gap,
    check_stops_at_the_time_limit,
]


def _build_program(
    cost: ArrayLike,
    matrix: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    bounds: tuple[float, float] = (0, 1),
    integral: ArrayLike = True,
) -> Milp:
    builder, (n_rows, n_variables) = MilpBuilder(), np.shape(matrix)
    variables = builder.add_variables(n_variables, *bounds, integral=integral, cost=cost)
    builder.add_entries(builder.add_rows(n_rows, low, high)[:, None], variables, matrix)
    return builder.build()


def _expect_optimum(solver: MilpSolver, milp: Milp, optimum: float | None, **start: Any) -> None:
    outcome = call_with_long_timeout(solver, partial(solver.solve_milp, milp, **start))
    expect(not (problem := find_milp_outcome_error(outcome, milp)), f"returned {problem}")
    expected = Stop.INFEASIBLE if optimum is None else Stop.SOLVED
    expect(outcome.stop is expected, f"returned {outcome.stop.name} instead of {expected.name}")
    if optimum is not None and outcome.point is not None:
        point = np.where(milp.integral, np.round(outcome.point), outcome.point)
        value, tolerance = milp.objective(point), 1e-4 + 1e-7 * abs(optimum)
        expect(abs(value - optimum) <= tolerance, f"found {value}, but the optimum is {optimum}")
        bound = -np.inf if outcome.bound is None else outcome.bound
        expect(bound <= optimum + tolerance, f"gave the bound {bound}, above the optimum {optimum}")
