"""Wraps a plug-in's oracle: enforces its deadlines, and validates everything that it returns."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from ...errors import SolverError, TimeLimitError
from ...models.classifier import Core
from ...models.features import Point
from ...models.question import Question
from ..contract import Outcome, Proof, ReasonOutcome, Stop
from ..guard import call_guarded, find_bound_error, find_format_error, get_finite_bound
from ..oracle import DelegatingOracle, ModelSolver, Oracle, OracleCall


class GuardedOracle(DelegatingOracle):
    def __init__(self, solver: ModelSolver, core: Core) -> None:
        self.name, self.proof = solver.name, Proof.TOLERANCE
        self._solver, self._core = solver, core
        self._oracle: Oracle | None = None

    def reset(self) -> None:
        self._oracle = None

    def delegate[Result](self, call: OracleCall[Result]) -> Result:
        cached_oracle, self._oracle = self._oracle, None  # one that overruns is never used again

        def run_call() -> tuple[Oracle, Proof, Any]:
            oracle = cached_oracle or self._solver.open_oracle(self._core)
            result = call.invoke(oracle)
            return oracle, Proof(getattr(result, "proof", None) or oracle.proof), result

        seconds = call.deadline.remaining_seconds
        try:
            self._oracle, proof, result = call_guarded(self._solver, run_call, seconds)
        except TimeLimitError:
            proof, result = self.proof, None if call.method == "guess" else Outcome(Stop.LIMIT)
        if result is None and call.method != "find":
            return cast(Result, None)
        if call.method == "guess":
            return cast(Result, self._validate_outcome(call, Outcome(Stop.LIMIT, result)).point)
        if isinstance(result, ReasonOutcome) and call.method == "blockers":
            result = Outcome(result.stop, result.fixed_mask.astype(np.float64), result.bound)
        outcome = replace(self._validate_outcome(call, result), solver=self.name, proof=proof)
        return cast(Result, _to_reason(outcome) if call.method == "blockers" else outcome)

    def _validate_outcome(self, call: OracleCall[Any], outcome: Outcome) -> Outcome:
        problem = find_format_error(outcome, self._core.cells.n_features)
        if not problem and outcome.point is not None:
            point = np.array(outcome.point, np.float64)
            outcome = replace(outcome, point=point)
            if call.method == "blockers":
                problem = find_bound_error(outcome, int(np.count_nonzero(point)))
            elif violation := self._find_violation(call.question, point):
                problem = f"an infeasible point: {violation}"
            elif call.method == "cheapest":
                problem = find_bound_error(outcome, call.question.compute_cost(point))
        if problem:
            raise SolverError(f"solver {self.name!r} returned {problem} (from {call.method})")
        return replace(outcome, bound=get_finite_bound(outcome))

    def _find_violation(self, question: Question, point: Point) -> str | None:
        if (point[self._core.cells.integral] % 1 > 0).any():
            return "an integer feature is fractional"
        if not question.region.contains(point):
            return "it is outside question.region"
        if question.budget is not None and (cost := question.compute_cost(point)) > question.budget:
            return f"cost {cost} exceeds question.budget={question.budget}"
        if not question.is_feasible(point):
            return "question.is_feasible rejects it"
        return None if question.goal.accepts(point) else "question.goal.accepts rejects it"


def _to_reason(outcome: Outcome) -> ReasonOutcome | None:
    """Convert the `Outcome` with a 0/1 indicator vector that a plug-in's `blockers` may return."""
    if outcome.point is None:
        return None
    return ReasonOutcome(
        outcome.stop, outcome.point > 0, outcome.bound, solver=outcome.solver, proof=outcome.proof
    )
