"""Runs a solver program on a temporary file, and converts its output to an outcome."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...encoder.cnf.formats import format_cnf, format_opb, format_qdimacs, format_wcnf
from ...encoder.cnf.formula import Cnf, LinearConstraint, Qbf, Terms
from ...errors import InputError, SolverError
from ...runtime.clock import Deadline
from ...runtime.process import ProgramRun, run_program
from ..contract import Capability, ModelCount, Outcome, Stop
from ..guard import make_smoke_test_error
from .output import ProgramStatus, parse_assignment, parse_count, parse_objective, parse_verdict

KNOWN_VARIANTS = ()
_FORMATS = {
    "cnf": (".cnf", {Capability.SAT}),
    "wcnf": (".wcnf", {Capability.SAT, Capability.MAXSAT}),
    "opb": (".opb", {Capability.SAT, Capability.PSEUDO_BOOLEAN}),
    "count": (".cnf", {Capability.COUNT, Capability.EXACT_COUNT}),
    "qdimacs": (".qdimacs", {Capability.SAT, Capability.QBF}),
}
"""The file suffix and the capabilities of each format."""
_INCUMBENT_GRACE_SECONDS = 0.2


class ProgramSolver:
    """`specification` is `FORMAT:COMMAND`. The command gets the file's path as its last word."""

    punctual = True

    def __init__(self, specification: str) -> None:
        self.name = f"exec:{specification}"
        self._format, _, command = specification.partition(":")
        try:
            self._command = shlex.split(command, posix=sys.platform != "win32")
        except ValueError as error:
            raise InputError(f"cannot split the command of {self.name!r}: {error}") from None
        if self._format not in _FORMATS or not self._command:
            raise InputError(
                f"solver {self.name!r} is not of the form exec:FORMAT:COMMAND, "
                f"where FORMAT is one of {', '.join(_FORMATS)}"
            )
        self._suffix, capabilities = _FORMATS[self._format]
        self.capabilities = frozenset(capabilities)
        self._is_counter_tested = False

    def unavailable(self) -> str | None:
        if shutil.which(self._command[0]):
            return None
        return f"the program {self._command[0]!r} was not found, or is not executable"

    def solve_cnf(self, cnf: Cnf, *, seconds: float) -> Outcome:
        match self._format:
            case "wcnf":
                return self.solve_maxsat(cnf, (), seconds=seconds)
            case "opb":
                return self.solve_pseudo_boolean(cnf, (), (), seconds=seconds)
            case "qdimacs":
                outer = list(range(1, cnf.n_variables + 1))
                return self.solve_qbf(Qbf(cnf, outer, []), seconds=seconds)
        return self._run_solver(format_cnf(cnf), cnf, (), Deadline(seconds))

    def solve_maxsat(self, cnf: Cnf, objective: Terms, *, seconds: float) -> Outcome:
        return self._run_solver(format_wcnf(cnf, objective), cnf, objective, Deadline(seconds))

    def solve_pseudo_boolean(
        self, cnf: Cnf, constraints: Sequence[LinearConstraint], objective: Terms, *, seconds: float
    ) -> Outcome:
        chunks = format_opb(cnf, constraints, objective)
        return self._run_solver(chunks, cnf, objective, Deadline(seconds))

    def solve_qbf(self, qbf: Qbf, *, seconds: float) -> Outcome:
        """Without a certificate (`V` lines), find the outer assignment by self-reduction."""
        deadline, units = Deadline(seconds), list[list[int]]()

        def solve_with(more_units: list[list[int]]) -> Outcome:
            cnf = Cnf(qbf.cnf.n_variables, qbf.cnf.clauses + units + more_units)
            return self._run_solver(format_qdimacs(replace(qbf, cnf=cnf)), cnf, (), deadline)

        outcome = solve_with([])
        if outcome.stop is not Stop.SOLVED or outcome.point is not None:
            return outcome
        assignment = np.zeros(qbf.cnf.n_variables)
        for variable in qbf.outer:
            if (outcome := solve_with([[-variable]])).stop is Stop.LIMIT:
                return outcome
            assignment[variable - 1] = outcome.stop is Stop.INFEASIBLE
            units.append([variable if assignment[variable - 1] else -variable])
        return Outcome(Stop.SOLVED, assignment)

    def count_models(
        self, cnf: Cnf, projection: Sequence[int], *, seconds: float, **_: float
    ) -> ModelCount | None:
        deadline = Deadline(seconds)
        if not self._is_counter_tested:  # a hashing counter would round this odd count
            count = self._run_counter(Cnf(10, [list(range(1, 11))]), range(1, 11), deadline)
            if count is None:
                return None
            if count != 1023:
                raise make_smoke_test_error(self)
            self._is_counter_tested = True
        count = self._run_counter(cnf, projection, deadline)
        return None if count is None else ModelCount(count, count, count, certain=True)

    def _run_counter(self, cnf: Cnf, projection: Sequence[int], deadline: Deadline) -> int | None:
        def parse(run: ProgramRun) -> int | None:
            return None if run.exit_status is None else parse_count(run.stdout, run.exit_status)

        count = self._run(format_cnf(cnf, projection=projection), parse, deadline)
        return min(count, 1) if count and not projection else count

    def _run_solver(
        self, chunks: Iterable[bytes], cnf: Cnf, objective: Terms, deadline: Deadline
    ) -> Outcome:
        if not all(cnf.clauses):  # not every format can express an empty clause
            return Outcome(Stop.INFEASIBLE)
        parse = partial(self._parse_outcome, cnf.n_variables, objective)
        return self._run(chunks, parse, deadline, _INCUMBENT_GRACE_SECONDS * bool(objective))

    def _parse_outcome(self, variable_count: int, objective: Terms, run: ProgramRun) -> Outcome:
        if run.exit_status is None:
            with suppress(SolverError):
                if objective and parse_verdict(run.stdout) is not ProgramStatus.UNSATISFIABLE:
                    return Outcome(Stop.LIMIT, parse_assignment(run.stdout, variable_count))
            return Outcome(Stop.LIMIT)
        verdict = parse_verdict(run.stdout, run.exit_status)
        if verdict in (ProgramStatus.UNSATISFIABLE, ProgramStatus.UNKNOWN):
            return Outcome(Stop.LIMIT if verdict is ProgramStatus.UNKNOWN else Stop.INFEASIBLE)
        assignment = parse_assignment(run.stdout, variable_count)
        if assignment is None:
            if variable_count and self._format != "qdimacs":
                raise SolverError(f"printed {verdict.name} without 'v' lines")
            return Outcome(Stop.SOLVED, None if variable_count else np.zeros(0))
        if not objective:
            return Outcome(Stop.SOLVED, assignment)
        if verdict is not ProgramStatus.OPTIMAL:
            return Outcome(Stop.LIMIT, assignment)
        value = sum(w for v, w in objective if assignment[abs(v) - 1] == (v > 0))
        if (claimed := parse_objective(run.stdout)) not in (None, value):
            raise SolverError(f"printed the optimum {claimed}, but an assignment of cost {value}")
        return Outcome(Stop.SOLVED, assignment, value)

    def _run[T](
        self,
        chunks: Iterable[bytes],
        parse: Callable[[ProgramRun], T],
        deadline: Deadline,
        grace_seconds: float = 0.0,
    ) -> T:
        run = ProgramRun(None, b"", b"")
        try:
            with TemporaryDirectory(prefix="sufficit-") as directory:
                path = Path(directory, f"problem{self._suffix}")
                with path.open("wb") as file:
                    for chunk in chunks:
                        if deadline.expired:
                            return parse(run)
                        file.write(chunk)
                run = run_program([*self._command, str(path)], path.parent, deadline, grace_seconds)
            return parse(run)
        except OSError as error:
            raise SolverError(f"solver {self.name!r} could not be run: {error}") from error
        except SolverError as error:
            tail = (run.stderr.strip() or run.stdout.strip())[-200:].decode(errors="replace")
            detail = f"; its output ends with {tail!r}" if tail else ""
            raise SolverError(f"solver {self.name!r} {error}{detail}") from None
