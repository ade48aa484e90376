"""Checks of SAT solvers and model counters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import product

import numpy as np

from ...encoder.cnf.formula import Cnf
from ..contract import IncrementalSatSolver, ModelCount, ModelCounter, Outcome, SatSolver, Stop
from .expect import call_with_long_timeout, call_with_short_timeout, expect


def check_agrees_with_enumeration(solver: SatSolver) -> None:
    for cnf in _generate_formulas():
        _expect_correct_outcome(call_with_long_timeout(solver, partial(solver.solve_cnf, cnf)), cnf)


def check_stops_at_the_time_limit(solver: SatSolver) -> None:
    cnf = _make_hard_formula()
    _expect_not_refuted(call_with_short_timeout(solver, partial(solver.solve_cnf, cnf)), cnf)
    _expect_correct_outcome(
        call_with_long_timeout(solver, partial(solver.solve_cnf, Cnf(1, [[1]]))), Cnf(1, [[1]])
    )


def check_keeps_clauses_and_drops_assumptions(solver: IncrementalSatSolver) -> None:
    for seed in range(5):
        rng, clauses = np.random.default_rng(seed), []
        with closing(solver.open_session()) as session:
            for _ in range(8):
                clauses += (new_clauses := generate_clauses(rng, 6, 4, 3))
                session.add(new_clauses)
                for units in (generate_clauses(rng, 6, 2, 1), []):
                    assumed = [literal for (literal,) in units]
                    outcome = call_with_long_timeout(solver, partial(session.solve, assumed))
                    _expect_correct_outcome(outcome, Cnf(6, clauses + units))


def check_resumes_after_a_timeout(solver: IncrementalSatSolver) -> None:
    cnf = _make_hard_formula()
    with closing(solver.open_session()) as session:
        session.add(cnf.clauses)
        _expect_not_refuted(call_with_short_timeout(solver, partial(session.solve, [])), cnf)
        falsified = [-literal for literal in cnf.clauses[0]]
        outcome = call_with_long_timeout(solver, partial(session.solve, falsified))
        expect(outcome.stop is Stop.INFEASIBLE, "lost its clauses at the time limit")


def check_counts_projected_models(solver: ModelCounter) -> None:
    """Free variables, and formulas with one model or none, are common causes of miscounts."""
    cases = [
        (cnf, range(1, cnf.n_variables // 2 + 2)) for cnf in _generate_formulas() if cnf.n_variables
    ]
    for cnf in (Cnf(5, [[1, 5]]), Cnf(2, [[1, 2], [1]]), Cnf(2, [[1], [-2]]), Cnf(12, [[1, 2]])):
        cases.append((cnf, range(1, cnf.n_variables + 1)))
    for cnf, projection in cases:
        expected_count = len({model[: len(projection)] for model in enumerate_models(cnf)})
        count = call_with_long_timeout(solver, _bind_count_arguments(solver, cnf, projection))
        expect(count is not None, f"timed out on {cnf.clauses}")
        if count is not None:
            within = (
                count.lower
                <= min(expected_count, count.value)
                <= max(expected_count, count.value)
                <= count.upper
            )
            expect(within, f"gave {count} for {cnf.clauses}, whose count is {expected_count}")
            expect(count.upper <= 4 * count.lower + 4, f"gave {count}, wider than epsilon allows")


def check_stops_counting_at_the_time_limit(solver: ModelCounter) -> None:
    cnf = _make_hard_formula()
    count = call_with_short_timeout(
        solver, _bind_count_arguments(solver, cnf, range(1, cnf.n_variables + 1))
    )
    expect(count is None or count.upper > 0, "called a timeout a count of 0")


SAT_CHECKS: list[Callable[[SatSolver], None]] = [
    check_agrees_with_enumeration,
    check_stops_at_the_time_limit,
]
SESSION_CHECKS: list[Callable[[IncrementalSatSolver], None]] = [
    check_keeps_clauses_and_drops_assumptions,
    check_resumes_after_a_timeout,
]
COUNT_CHECKS: list[Callable[[ModelCounter], None]] = [
    check_counts_projected_models,
    check_stops_counting_at_the_time_limit,
]


def _bind_count_arguments(
    solver: ModelCounter, cnf: Cnf, projection: range
) -> Callable[..., ModelCount | None]:
    return partial(solver.count_models, cnf, list(projection), epsilon=0.8, delta=0.05, seed=0)


def generate_clauses(rng: np.random.Generator, n: int, count: int, width: int) -> list[list[int]]:
    signs = rng.choice([-1, 1], (count, width))
    return list((rng.integers(1, n + 1, (count, width)) * signs).tolist())


def _generate_formulas() -> Iterator[Cnf]:
    yield from (Cnf(0, []), Cnf(3, []), Cnf(1, [[1], [-1]]), Cnf(4, [[2, -2], [3, 3]]))
    for seed in range(20):
        yield Cnf(7, generate_clauses(np.random.default_rng(seed), 7, 12 + seed, 3))


def _make_hard_formula() -> Cnf:
    """A satisfiable formula that no solver finishes quickly: random parities of a planted point."""
    rng, n = np.random.default_rng(0), 600
    planted, clauses = rng.integers(0, 2, n + 1), []
    for variables in (rng.choice(n, 5, replace=False) + 1 for _ in range(n)):
        for values in product((0, 1), repeat=5):
            if (sum(values) + planted[variables].sum()) % 2:
                clauses.append(np.where(values, -variables, variables).tolist())
    return Cnf(n, clauses)


def _is_model(values: Sequence[int], cnf: Cnf) -> bool:
    true_literals = {variable if value else -variable for variable, value in enumerate(values, 1)}
    return not any(map(true_literals.isdisjoint, cnf.clauses))


def enumerate_models(cnf: Cnf) -> Iterator[tuple[int, ...]]:
    return (v for v in product((0, 1), repeat=cnf.n_variables) if _is_model(v, cnf))


def _expect_not_refuted(outcome: Outcome, cnf: Cnf) -> None:
    expect(outcome.stop is not Stop.INFEASIBLE, "called a satisfiable formula INFEASIBLE")
    if outcome.stop is Stop.SOLVED:
        values = [] if outcome.point is None else [int(value > 0.5) for value in outcome.point]
        values += [0] * (cnf.n_variables - len(values))
        expect(_is_model(values, cnf), "returned a point that violates a clause")


def _expect_correct_outcome(outcome: Outcome, cnf: Cnf) -> None:
    expected = Stop.INFEASIBLE if next(enumerate_models(cnf), None) is None else Stop.SOLVED
    expect(outcome.stop is expected, f"returned {outcome.stop.name} instead of {expected.name}")
    if expected is Stop.SOLVED:
        _expect_not_refuted(outcome, cnf)
