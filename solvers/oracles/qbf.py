"""Minimum sufficient reasons from a QBF solver, which also answers `find` as a SAT solver."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from ...encoder.cnf.encoding import INITIAL_BITS, ModelCnf
from ...encoder.cnf.formula import Cnf, Qbf
from ...encoder.cnf.gates import ClauseLimitError
from ...encoder.cnf.reason import ReasonQbf
from ...errors import SolverError, TimeLimitError
from ...models.classifier import Core
from ...models.features import get_changed_mask
from ...models.question import Question
from ...runtime.arrays import Bools, Floats
from ...runtime.clock import Deadline
from ..contract import QbfSolver, ReasonOutcome, Solver, Stop
from ..guard import call_guarded, make_smoke_test_error
from ..sat_session import validate_assignment
from .sat import SatOracle

_REFUTATIONS_PER_PRECISION = 4


class QbfOracle(SatOracle):
    """Each reason that the solver proposes is verified by `find`, since the QBF is a relaxation."""

    def __init__(self, core: Core, solver: Solver) -> None:
        super().__init__(core, solver)
        self._is_trusted = bool(getattr(solver, "trusted", False))

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        return self._bisect_size(question, deadline, None) if fewest else None

    def find_bounded_reason(
        self, question: Question, max_size: int, deadline: Deadline
    ) -> ReasonOutcome | None:
        return self._bisect_size(question, deadline, max_size)

    def _bisect_size(
        self, question: Question, deadline: Deadline, max_size: int | None
    ) -> ReasonOutcome | None:
        if question.budget is not None or question.goal.accepts(question.anchor):
            return None
        best, lower_bound = question.region.free_mask, 0
        with suppress(TimeLimitError):
            self._run_smoke_test(deadline)
            formula = ReasonQbf(ModelCnf(self.core, question, deadline), question)
            while lower_bound < (upper_bound := int(best.sum())):
                if max_size is not None and not lower_bound <= max_size < upper_bound:
                    break
                size = (lower_bound + upper_bound - 1) // 2 if max_size is None else max_size
                formula, reason = self._decide_size(formula, question, size, deadline)
                if reason is None:
                    lower_bound = size + 1
                else:
                    best = reason
        stop = Stop.SOLVED if lower_bound >= best.sum() else Stop.LIMIT
        return ReasonOutcome(stop, best, lower_bound)

    def _decide_size(
        self, formula: ReasonQbf, question: Question, max_size: int, deadline: Deadline
    ) -> tuple[ReasonQbf, Bools | None]:
        """Return the refined formula, and a reason of at most `max_size` features if one exists."""
        counterexamples: list[Bools] = []
        wrong_assignment = SolverError(f"solver {self.name!r} returned a wrong assignment")
        while (assignment := self._solve_qbf(formula.build(max_size), deadline)) is not None:
            candidate = formula.decode(assignment)
            if candidate.sum() > max_size or not all(candidate @ c for c in counterexamples):
                raise wrong_assignment
            region = question.region.fix_features(candidate, question.anchor)
            outcome = self.find(replace(question, region=region), deadline)
            if outcome.stop is Stop.INFEASIBLE:
                return formula, candidate
            if outcome.point is None:
                raise TimeLimitError
            encoding = formula.encoding
            if not (encoding.is_rounded or question.goal.rounding_tolerance):
                raise wrong_assignment
            counterexamples.append(get_changed_mask(outcome.point, question.anchor))
            formula.add_counterexample(counterexamples[-1])
            threshold = _REFUTATIONS_PER_PRECISION * encoding.bits // INITIAL_BITS
            if encoding.is_rounded and len(counterexamples) == threshold:
                with suppress(ClauseLimitError):
                    finer = ModelCnf(self.core, question, deadline, 2 * encoding.bits)
                    formula, counterexamples = ReasonQbf(finer, question), []
        return formula, None

    def _solve_qbf(self, qbf: Qbf, deadline: Deadline) -> Floats | None:
        """Return the outer assignment of a true formula, and `None` for a false one."""
        seconds = deadline.remaining_seconds
        call = partial(cast(QbfSolver, self.solver).solve_qbf, qbf, seconds=seconds)
        outcome = call_guarded(self.solver, call, seconds)
        if (outcome := validate_assignment(self.solver, outcome, qbf.cnf)).stop is Stop.LIMIT:
            raise TimeLimitError
        return outcome.point

    def _run_smoke_test(self, deadline: Deadline) -> None:
        """Both matrices are satisfiable, so a solver that ignores the quantifiers fails."""
        if self._is_trusted:
            return
        assignment = self._solve_qbf(Qbf(Cnf(3, [[1, 2], [2, -3], [-2, 3]]), [1], [2]), deadline)
        refutation = self._solve_qbf(Qbf(Cnf(2, [[1, -2], [-1, 2]]), [1], [2]), deadline)
        if assignment is None or assignment[0] < 0.5 or refutation is not None:
            raise make_smoke_test_error(self.solver)
        self._is_trusted = True
