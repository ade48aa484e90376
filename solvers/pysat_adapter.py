"""The PySAT adapter, which adds deadlines and Ctrl-C handling."""

import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from pysat.solvers import NoSuchSolverError, Solver, SolverNames

from ..encoder.cnf.formula import Cnf
from ..errors import InputError, TimeLimitError
from ..runtime.child import GRACE_SECONDS, WorkerProcess, run_in_child
from ..runtime.clock import Deadline
from .contract import Capability, Outcome, SatSession, Stop

DEFAULT_FAMILY = "cadical195"
_FAMILIES: dict[str, tuple[str, ...]] = {
    family: aliases for family, aliases in vars(SolverNames).items() if family[0] != "_"
}
_NON_INCREMENTAL_FAMILIES = {"kissat404", "lingeling", "cryptosat"}
"""Kissat ignores assumptions, and the others cannot be paused: each formula gets a worker."""
_MAX_IN_PROCESS_CLAUSES = {DEFAULT_FAMILY: 100_000, "other": 5_000}
"""Past this many clauses, a solver's uninterruptible phases can exceed a deadline."""
_SLICE_SECONDS = 0.05


class PySat:
    punctual = trusted = True

    def __init__(self, name: str | None = None) -> None:
        requested_name = (name or DEFAULT_FAMILY).lower()
        matches = [
            family for family, aliases in _FAMILIES.items() if requested_name in (family, *aliases)
        ]
        if not matches:
            raise InputError(f"unknown solver 'sat:{name}' (PySAT has {', '.join(_FAMILIES)})")
        self.name, self._family = "sat" if name is None else f"sat:{name}", matches[0]
        extra_capabilities = (
            [] if self._family in _NON_INCREMENTAL_FAMILIES else [Capability.INCREMENTAL]
        )
        self.capabilities = frozenset({Capability.SAT, *extra_capabilities})

    def unavailable(self) -> str | None:
        try:
            _create_solver(self._family).delete()
        except (AssertionError, AttributeError, NoSuchSolverError) as error:  # it is not built in
            return str(error) or type(error).__name__
        return None

    def open_session(self) -> SatSession:
        return _PySatSession(self.name, self._family)

    def solve_cnf(self, cnf: Cnf, *, seconds: float) -> Outcome:
        if self._family in _NON_INCREMENTAL_FAMILIES:
            try:
                return run_in_child(self.name, _solve_once, self._family, cnf, seconds=seconds)
            except TimeLimitError:
                return Outcome(Stop.LIMIT)
        session = self.open_session()
        try:
            session.add(_get_padded_clauses(cnf))
            return _truncate_assignment(session.solve([], seconds=seconds), cnf)
        finally:
            session.close()


class _PySatSession:
    """Solves in this process while the formula is small, and in a worker once it is not."""

    def __init__(self, name: str, family: str) -> None:
        self._name, self._family = name, family
        self._batches: list[bytes] = []
        self._clause_count = self._sent_batch_count = 0
        self._local_solver: _InterruptibleSolver | None = None
        self._worker = WorkerProcess()

    def add(self, clauses: Iterable[list[int]]) -> None:
        batch = list(clauses)
        self._clause_count += len(batch)
        self._batches.append(pickle.dumps(batch))

    def solve(self, assumptions: Sequence[int], *, seconds: float) -> Outcome:
        literals = [int(literal) for literal in assumptions]
        try:
            if self._clause_count <= _MAX_IN_PROCESS_CLAUSES.get(
                self._family, _MAX_IN_PROCESS_CLAUSES["other"]
            ):
                new_batches = self._take_unsent_batches(resend_all=self._local_solver is None)
                self._local_solver = self._local_solver or _InterruptibleSolver(self._family)
                return self._local_solver.solve(new_batches, literals, seconds)
            self._local_solver = None
            arguments = (
                self._family,
                self._take_unsent_batches(resend_all=not self._worker.is_alive),
                literals,
                seconds,
            )
            return self._worker.call(
                self._name, _solve_incrementally, *arguments, seconds=seconds + GRACE_SECONDS
            )
        except TimeLimitError:
            self._sent_batch_count = 0  # the worker was killed, or has not finished starting
            return Outcome(Stop.LIMIT)
        except BaseException:
            self.close()  # the solver may have lost a batch
            raise

    def close(self) -> None:
        self._local_solver = None
        self._worker.close()

    def _take_unsent_batches(self, *, resend_all: bool) -> list[bytes]:
        batches = self._batches[0 if resend_all else self._sent_batch_count :]
        self._sent_batch_count = len(self._batches)
        return batches


class _InterruptibleSolver:
    """Runs a solver in slices with a conflict budget, since CaDiCaL cannot be interrupted."""

    def __init__(self, family: str) -> None:
        self._solver = _create_solver(family)
        self._solver.add_clause([1, -1])  # MapleSAT crashes on an empty formula
        self._pending_batches: list[bytes] = []
        self._conflict_budget = 200

    def solve(self, batches: list[bytes], assumptions: list[int], seconds: float) -> Outcome:
        deadline = Deadline(seconds)
        self._pending_batches += batches
        while self._pending_batches and not deadline.expired:
            self._solver.append_formula(pickle.loads(self._pending_batches.pop(0)))
        while not deadline.expired:
            start = deadline.elapsed
            self._solver.conf_budget(self._conflict_budget)
            if (satisfiable := self._solve_slice(assumptions)) is not None:
                return _make_outcome(self._solver, satisfiable)
            growth = min(2.0, _SLICE_SECONDS / max(deadline.elapsed - start, 1e-6))
            self._conflict_budget = max(10, int(self._conflict_budget * growth))
        return Outcome(Stop.LIMIT)

    def _solve_slice(self, assumptions: list[int]) -> bool | None:
        """On the main thread, PySAT would handle SIGINT itself and corrupt the solver."""
        solve: Callable[[list[int]], bool | None] = self._solver.solve_limited
        if threading.current_thread() is not threading.main_thread():
            return solve(assumptions)  # no pool takes work once the main thread has ended
        with ThreadPoolExecutor(1, "sufficit-sat") as thread:
            return thread.submit(solve, assumptions).result()


_worker_solvers: dict[str, _InterruptibleSolver] = {}


def _solve_incrementally(
    family: str, batches: list[bytes], assumptions: list[int], seconds: float
) -> Outcome:
    if family not in _worker_solvers:
        _worker_solvers[family] = _InterruptibleSolver(family)
    return _worker_solvers[family].solve(batches, assumptions, seconds)


def _solve_once(family: str, cnf: Cnf) -> Outcome:
    with _create_solver(family) as solver:
        solver.append_formula(_get_padded_clauses(cnf))
        return _truncate_assignment(_make_outcome(solver, solver.solve()), cnf)


def _create_solver(family: str) -> Any:
    return Solver(name=_FAMILIES[family][-1])


def _get_padded_clauses(cnf: Cnf) -> list[list[int]]:
    """Add a unit clause on a new variable, so that a model assigns all earlier ones."""
    return [[cnf.n_variables + 1], *cnf.clauses]


def _truncate_assignment(outcome: Outcome, cnf: Cnf) -> Outcome:
    return Outcome(
        outcome.stop, None if outcome.point is None else outcome.point[: cnf.n_variables]
    )


def _make_outcome(solver: Any, satisfiable: bool) -> Outcome:
    if not satisfiable:
        return Outcome(Stop.INFEASIBLE)
    model = np.array(solver.get_model(), np.int64)
    point = np.zeros(np.abs(model).max(initial=0))
    point[model[model > 0] - 1] = 1
    return Outcome(Stop.SOLVED, point)
