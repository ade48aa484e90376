"""Passes a growing formula to any SAT, MaxSAT or pseudo-Boolean solver, and validates outcomes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import batched
from typing import cast

import numpy as np

from ..encoder.cnf.formula import Cnf, Terms
from ..encoder.cnf.gates import FALSE, TRUE, GateBuilder
from ..errors import SolverError, SufficitError, TimeLimitError
from ..runtime.clock import Deadline
from .contract import (
    Capability,
    IncrementalSatSolver,
    MaxSatSolver,
    Outcome,
    PseudoBooleanSolver,
    SatSession,
    SatSolver,
    Solver,
    Stop,
)
from .guard import call_guarded, make_smoke_test_error

_CLAUSES_PER_BATCH = 20_000


def can_optimize(solver: Solver) -> bool:
    return not solver.capabilities.isdisjoint({Capability.MAXSAT, Capability.PSEUDO_BOOLEAN})


class CircuitSession:
    """After any exception, `TimeLimitError` included, only `close` may be called."""

    def __init__(self, solver: Solver, circuit: GateBuilder, *, is_tested: bool = False) -> None:
        self._solver, self._circuit, self._is_busy = solver, circuit, False
        if not (is_tested or getattr(solver, "trusted", False)):
            _run_smoke_test(solver, circuit.deadline)
        self._session: SatSession | None = None
        self._clauses: list[list[int]] = []
        """All clauses so far, if there is no incremental session."""
        if Capability.INCREMENTAL in solver.capabilities and not can_optimize(solver):
            open_session = cast(IncrementalSatSolver, solver).open_session
            self._session = self._call_solver(open_session, circuit.deadline)

    def solve(self, literals: Iterable[int], deadline: Deadline, objective: Terms = ()) -> Outcome:
        """Solve with `literals` assumed. An `objective` requires `can_optimize(solver)`."""
        assumptions = [literal for literal in literals if literal != TRUE]
        if FALSE in assumptions:
            return Outcome(Stop.INFEASIBLE)
        self._circuit.emit_definitions([*assumptions, *(literal for literal, _ in objective)])
        if self._session is None:
            self._clauses += self._circuit.take_clauses()
            solve = partial(self._solve_from_scratch, assumptions, objective)
        else:
            for batch in batched(self._circuit.take_clauses(), _CLAUSES_PER_BATCH, strict=False):
                deadline.raise_if_expired()
                self._call_solver(partial(self._session.add, batch), deadline)
            solve = partial(self._session.solve, assumptions)
        outcome = self._call_solver(partial(solve, seconds=deadline.remaining_seconds), deadline)
        outcome = validate_assignment(self._solver, outcome, self._circuit.cnf)
        return outcome if objective or outcome.stop is Stop.SOLVED else Outcome(outcome.stop)

    def close(self) -> None:
        """Skip a session in which an abandoned call still runs: freeing it could crash."""
        if self._session is not None and not self._is_busy:
            with suppress(SufficitError):  # a failure here does not invalidate its answers
                self._call_solver(self._session.close, Deadline(0))

    def _solve_from_scratch(
        self, assumptions: Sequence[int], objective: Terms, *, seconds: float
    ) -> Outcome:
        units = [[literal] for literal in assumptions]
        cnf, solver = Cnf(self._circuit.cnf.n_variables, self._clauses + units), self._solver
        if Capability.PSEUDO_BOOLEAN in solver.capabilities:
            solve = cast(PseudoBooleanSolver, solver).solve_pseudo_boolean
            return solve(cnf, self._circuit.linear_constraints.copy(), objective, seconds=seconds)
        if objective:
            return cast(MaxSatSolver, solver).solve_maxsat(cnf, objective, seconds=seconds)
        return cast(SatSolver, solver).solve_cnf(cnf, seconds=seconds)

    def _call_solver[T](self, call: Callable[[], T], deadline: Deadline) -> T:
        def run_call() -> T:
            try:
                return call()
            finally:
                self._is_busy = False

        self._is_busy = True
        return call_guarded(self._solver, run_call, deadline.remaining_seconds)


def validate_assignment(solver: Solver, outcome: Outcome, cnf: Cnf) -> Outcome:
    """Check the type of `outcome`, and pad or truncate its point to `cnf.n_variables`."""
    if not isinstance(outcome, Outcome) or not isinstance(outcome.stop, Stop):
        raise SolverError(f"solver {solver.name!r} returned {outcome!r:.60}, not an Outcome")
    if outcome.stop is Stop.INFEASIBLE or (outcome.stop is Stop.LIMIT and outcome.point is None):
        return Outcome(outcome.stop)
    assignment, status = np.asarray(outcome.point), outcome.stop.name
    if assignment.ndim != 1 or assignment.dtype.kind not in "biuf":
        raise SolverError(f"solver {solver.name!r} returned {status} without an assignment")
    point = np.zeros(cnf.n_variables)
    point[: len(assignment)] = assignment[: len(point)]
    return Outcome(outcome.stop, point)


def _run_smoke_test(solver: Solver, deadline: Deadline) -> None:
    """Unsatisfiability and optimality cannot be replayed, so this is the only check of them."""
    circuit = GateBuilder(deadline)
    circuit.cnf = Cnf(2, [[1, 2], [-1, -2]])
    cases: list[tuple[list[int], Terms, list[int] | None]]
    cases = [([1], (), [1, 0]), ([1, 2], (), None), ([-1], (), [0, 1])]
    if can_optimize(solver):
        cases += [([], ((1, 2), (2, 3)), [1, 0]), ([], ((1, 3), (2, 2)), [0, 1])]
    with closing(CircuitSession(solver, circuit, is_tested=True)) as session:
        for assumptions, objective, expected in cases:
            outcome = session.solve(assumptions, deadline, objective)
            if outcome.stop is Stop.LIMIT:
                raise TimeLimitError(f"solver {solver.name!r} reached the time limit")
            if (None if outcome.point is None else (outcome.point > 0.5).tolist()) != expected:
                raise make_smoke_test_error(solver)
