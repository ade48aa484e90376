"""A time-sliced portfolio for networks of Boolean gates, where linear relaxations are weak.

No back end dominates there: resolution is exponential on pigeonhole formulas, and branch and bound
on random clauses. The primary back end, chosen per question, gets most of the time.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...errors import TimeLimitError, UnsupportedError
from ...models.question import Question
from ...runtime.clock import Deadline
from ...runtime.time_slicing import RoundRobin
from ..contract import Outcome, Proof, Stop
from ..deepening import deepen_budget
from ..oracle import DelegatingOracle, OracleCall, attribute_result
from .backends import OracleKind, OraclePool

_INITIAL_SLICE_SECONDS = 0.008
"""For branch and bound, which decides small budgets before the others have finished encoding."""
_FIRST_ROUND_SECONDS = 0.1
_SLICE_GROWTH = 4
"""Most back ends restart in each slice, so the failed slices must sum to a small fraction."""
_SECONDARY_TIME_FRACTION = 1 / 6


class PortfolioOracle(DelegatingOracle):
    """Time-slices `find` and `cheapest`, and delegates the other methods to branch and bound."""

    name, proof = "search", Proof.EXACT

    def __init__(
        self, backends: OraclePool, primary: OracleKind | None = None, *, is_large: bool = False
    ) -> None:
        """If `is_large`, one branch-and-bound step exceeds the initial slice, which is skipped."""
        self._backends, self._primary, self._is_large = backends, primary, is_large
        self.reset()

    def reset(self) -> None:
        self._backends.reset()
        self._last_winners: dict[bool, tuple[OracleKind, float]] = {}
        """By whether there is a budget: the back end that decided last, and its seconds."""
        self._sat_retry_seconds = 2 * _INITIAL_SLICE_SECONDS
        """Branch and bound slows steeply as the budget rises; past this time, SAT runs first."""

    def delegate[Result](self, call: OracleCall[Result]) -> Result:
        search = self._backends.get(OracleKind.SEARCH)
        return attribute_result(call.invoke(search), search)

    def blockers(self, question: Question, deadline: Deadline, *, fewest: bool) -> None:
        """Decline, so that each call of the deletion algorithm uses the portfolio."""

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        has_budget = question.budget is not None
        primary, seconds = self._last_winners.get(has_budget, (self._primary, 0.0))
        if not self._is_large and (primary is None or seconds > _INITIAL_SLICE_SECONDS):
            initial_slice = deadline.limit_to(_INITIAL_SLICE_SECONDS)
            outcome = self._find_with(OracleKind.SEARCH, question, initial_slice)
            if outcome.stop is not Stop.LIMIT or deadline.expired:
                return outcome
        primary = primary or self._choose_primary(question, deadline)
        if primary is OracleKind.SEARCH and seconds > self._sat_retry_seconds:
            self._sat_retry_seconds = 2 * seconds
            with suppress(UnsupportedError):
                outcome = self._run_slice(OracleKind.SAT, question, deadline, seconds)
                if outcome.stop is not Stop.LIMIT:
                    return outcome
        order = primary, OracleKind.SAT, OracleKind.MILP, OracleKind.SEARCH
        weights = dict.fromkeys(order, _SECONDARY_TIME_FRACTION) | {primary: 1.0}
        first_round = max(_FIRST_ROUND_SECONDS, _SLICE_GROWTH * seconds)
        schedule = RoundRobin(weights, first_round, _SLICE_GROWTH)
        for backend, length, _ in schedule:
            if backend is primary and deadline.remaining_seconds <= 2 * length:
                length = deadline.remaining_seconds
            try:
                outcome = self._run_slice(backend, question, deadline, length)
            except UnsupportedError:
                schedule.remove(backend)
                if not schedule.weights:
                    raise
                primary = next(iter(schedule.weights))
                schedule.weights[primary] = 1.0
                continue
            if outcome.stop is not Stop.LIMIT or deadline.expired:
                break
        return outcome

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome | None:
        """Pass a covering problem to the MILP solver, whose cutting planes suit it."""
        initial = Outcome(Stop.LIMIT)
        if not self._is_large:
            initial_slice = deadline.limit_to(_INITIAL_SLICE_SECONDS)
            find = partial(self._find_with, OracleKind.SEARCH)
            initial = deepen_budget(find, question, initial_slice, self.guess(question))
        if initial.stop is not Stop.LIMIT or deadline.expired:
            return initial
        milp = self._backends.get(OracleKind.MILP)
        outcome = attribute_result(milp.cheapest(question, deadline), milp)
        if outcome is None or outcome.stop is not Stop.LIMIT:
            return outcome
        points = [point for point in (outcome.point, initial.point) if point is not None]
        incumbent = min(points, key=question.compute_cost, default=None)
        return replace(outcome, point=incumbent, bound=max(outcome.bound or 0, initial.bound or 0))

    def _choose_primary(self, question: Question, deadline: Deadline) -> OracleKind:
        if question.budget is None:
            return OracleKind.SAT
        from .milp import MilpOracle

        milp = self._backends.get(OracleKind.MILP)
        is_convex = isinstance(milp, MilpOracle) and milp.is_convex(question, deadline)
        return OracleKind.MILP if is_convex else OracleKind.SEARCH

    def _run_slice(
        self, backend: OracleKind, question: Question, deadline: Deadline, seconds: float
    ) -> Outcome:
        slice_deadline = deadline.limit_to(max(seconds, _FIRST_ROUND_SECONDS / 2))
        outcome = self._find_with(backend, question, slice_deadline)
        if outcome.stop is not Stop.LIMIT:
            self._last_winners[question.budget is not None] = backend, slice_deadline.elapsed
        return outcome

    def _find_with(self, backend: OracleKind, question: Question, deadline: Deadline) -> Outcome:
        oracle = self._backends.get(backend)
        try:
            outcome = oracle.find(oracle.adapt_question(question), deadline)
        except TimeLimitError:
            outcome = Outcome(Stop.LIMIT)
        return attribute_result(outcome, oracle)
