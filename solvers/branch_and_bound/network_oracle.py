"""The "search" oracle for networks: a portfolio of input splitting, ReLU splitting and PGD."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...bounds.dense.neuron_bounds import find_greedy_witness
from ...errors import UnsupportedError
from ...models.features import Point
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...runtime.time_slicing import RoundRobin
from ..contract import Outcome, Proof, ReasonOutcome, Stop
from ..oracle import Oracle
from .attack import run_pgd_attack
from .input_splitting.search import InputSplittingSearch

_INITIAL_WORK = 3_000_000
"""Processor cycles of input splitting before any other method. Most questions need no more."""
_INITIAL_TIME_SLICE = 0.03
_MAX_TIME_SLICE = 2.0
_INPUT_SPLITTING_BITS, _RELU_SPLITTING_BITS = 48, 80
"""Input splitting is faster below the first size of the domain, and ReLU splitting above the
second.
"""
_SMALL_RELU_COUNT = 24
"""Up to this many ReLUs are split on a domain of any size."""
_MAX_FEATURE_BITS = 5
"""The largest contribution of one feature to the size of the domain."""
_SECONDARY_FRACTION = 1 / 12
"""The time slice of the less promising method, relative to the other's."""
_FALLBACK_SECONDS = 1.0
"""The delay of ReLU splitting on a small domain, and the time for a tie that it left undecided."""
_ANNEALING_THRESHOLD = 32
"""Up to this many free features, sequential deletion is faster than annealing."""
_GREEDY_THRESHOLD = 3
"""After this many solutions from the portfolio, greedy search runs first. It is faster, and its
solutions change fewer features, which gives a CEGAR loop stronger cuts."""


class NetworkSearch(Oracle):
    name, proof = "search", Proof.EXACT
    supports_constraints = True

    def __init__(self, core: Network) -> None:
        self.core = core
        self._input_search = InputSplittingSearch(core)
        self._slow_solution_count = 0

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        is_unrestricted = question.budget is None and question.constraints is None
        if is_unrestricted and self._slow_solution_count >= _GREEDY_THRESHOLD:
            point = find_greedy_witness(self.core, replace(question, costs=None))
            if point is not None:
                return Outcome(Stop.SOLVED, point)
        input_search = self._input_search
        input_search.start(question)
        outcome = input_search.run_initial_slice(deadline, _INITIAL_WORK)
        if input_search.finished or deadline.expired:
            return outcome
        if outcome.stop is Stop.SOLVED:
            return input_search.advance(deadline)
        if not _is_budget_binding(question):
            question = replace(question, budget=None)
        outcome = self._run_portfolio(question, deadline)
        self._slow_solution_count += outcome.stop is Stop.SOLVED
        return outcome

    def guess(self, question: Question) -> Point | None:
        return find_greedy_witness(self.core, question)

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        if fewest or np.count_nonzero(question.region.free_mask) <= _ANNEALING_THRESHOLD:
            return None
        from .relu_splitting.deletion import find_minimal_reason

        return find_minimal_reason(self.core, question, deadline, self.find)

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome:
        input_search = self._input_search
        input_search.start_minimizing_distance(question, weights, start)
        if question.budget is None and question.constraints is None:
            outcome = input_search.advance(deadline, _INITIAL_TIME_SLICE)
            if input_search.finished or deadline.expired:
                return outcome
            from .relu_splitting.distance import minimize_distance

            assert outcome.point is not None
            with suppress(UnsupportedError):
                outcome = minimize_distance(self.core, question, weights, outcome.point, deadline)
                if outcome.stop is Stop.SOLVED or deadline.expired:
                    return outcome
                assert outcome.point is not None
                input_search.start_minimizing_distance(question, weights, outcome.point)
        return input_search.advance(deadline)

    def reset(self) -> None:
        self._slow_solution_count = 0

    def _run_portfolio(self, question: Question, deadline: Deadline) -> Outcome:
        """Run the three methods round-robin until one of them decides `question`."""
        input_search, region, timer = self._input_search, question.region, Deadline()
        is_integer, free = self.core.cells.integral, region.free_mask
        values = np.where(is_integer, region.high - region.low + 1 + region.missing, np.inf)
        bits = np.minimum(np.log2(values[free]), _MAX_FEATURE_BITS).sum()
        if question.budget is not None:
            bits = 0  # a budget leaves few points, as few inputs do
        n_relus = sum(np.count_nonzero(layer.relu_mask) for layer in self.core.layers)
        prefers_relus = bits > _INPUT_SPLITTING_BITS or n_relus <= _SMALL_RELU_COUNT
        weights = {
            "inputs": _SECONDARY_FRACTION if bits > _RELU_SPLITTING_BITS else 1,
            "attack": 1,
            "relus": 1 if prefers_relus else _SECONDARY_FRACTION,
        }
        # Only input splitting enforces constraints. The others solve the relaxation without them.
        relaxed, relu_search = replace(question, constraints=None), None
        schedule = RoundRobin(weights, _INITIAL_TIME_SLICE, max_length=_MAX_TIME_SLICE)
        for method, seconds, round_index in schedule:
            if method == "inputs" and (round_index or bits <= _RELU_SPLITTING_BITS):
                outcome = input_search.advance(deadline, seconds)
                if input_search.finished or deadline.expired:
                    return outcome
            elif method == "attack":
                point = run_pgd_attack(self.core, relaxed, deadline, round_index)
                if point is not None and question.is_feasible(point):
                    return Outcome(Stop.SOLVED, point)
            elif method == "relus" and (prefers_relus or timer.elapsed > _FALLBACK_SECONDS):
                from .relu_splitting.search import ReluSplittingSearch

                try:
                    relu_search = relu_search or ReluSplittingSearch(self.core, relaxed)
                    outcome = relu_search.advance(deadline.limit_to(seconds))
                except UnsupportedError:
                    break
                if outcome.point is not None and not question.is_feasible(outcome.point):
                    break
                if outcome.stop is not Stop.LIMIT:
                    return outcome
                if relu_search.finished:
                    tie_seconds = math.inf if is_integer[free].all() else _FALLBACK_SECONDS
                    return input_search.advance(deadline, tie_seconds)
        return input_search.advance(deadline)


def _is_budget_binding(question: Question) -> bool:
    if question.budget is None:
        return False
    free = question.region.free_mask
    return bool((free if question.costs is None else question.costs[free]).sum() > question.budget)
