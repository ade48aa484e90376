"""Oracles for networks that were imported as operator graphs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ...errors import TimeLimitError
from ...models.features import Point, get_changed_mask
from ...models.goal import Goal
from ...models.graph.network import FoldedNetwork, GraphNetwork
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline, clock
from ..contract import Outcome, Proof, ReasonOutcome, Stop
from ..oracle import DelegatingOracle, Oracle, OracleCall, attribute_result

_MIN_ROUNDOFF = 2.0**-24
"""The tolerance of a more precise runtime is too small to obstruct a search."""
_MAX_CACHED_GOALS = 64
_LOOSE_RATIO = 16
"""A tolerance is loose if it exceeds the error bound at the anchor alone by this factor."""
_TYPICAL_ERROR_RATIO = 2.0**-10


@runtime_checkable
class BatchOracle(Protocol):
    def find_any(self, questions: Sequence[Question], deadline: Deadline) -> tuple[int, Outcome]:
        """Return a solution of any question with its index, or `INFEASIBLE` if none has one."""


def open_batched_oracle(core: GraphNetwork | Network, device: str) -> Oracle:
    with clock.paused():
        from ..branch_and_bound.batched.oracle import BatchedOracle

    return BatchedOracle(core, device)


class ReducedProgramOracle(Oracle):
    """Gives a solver that needs dense layers the reduced program of each question's region."""

    def __init__(
        self, core: GraphNetwork, solver_name: str, open_dense: Callable[[Network], Oracle]
    ) -> None:
        from ...bounds.batched.dense_form import DenseReducer

        self.name, self.proof = solver_name, Proof.EXACT
        self._reducer, self._open_dense = DenseReducer(core, f"solver {solver_name!r}"), open_dense

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        try:
            network, dense_question = self._reducer.reduce_question(question, deadline)
        except TimeLimitError:
            return Outcome(Stop.LIMIT)
        oracle = self._open_dense(network)
        return attribute_result(oracle.find(dense_question, deadline), oracle)


class FoldedNetworkOracle(DelegatingOracle):
    """Covers the runtime's rounding on a network that was folded into dense layers.

    A goal's tolerance holds for the whole domain, so it is first narrowed to the region. Real
    points within it cannot be enumerated. A proof therefore shows that no point comes that close,
    and a witness is sought separately. Between the two the answer is undecided, unless the graph
    settles it: its search has an error term for each neuron, which shrinks with the subdomain.
    """

    def __init__(self, core: FoldedNetwork, dense: Oracle, device: str | None) -> None:
        """Without a `device`, the user has chosen a solver that takes only dense layers."""
        self._core, self._dense, self._device = core, dense, device
        self.name, self.proof = dense.name, dense.proof
        self.has_minimal_witnesses = dense.has_minimal_witnesses
        self._prefers_graph = device is not None and (core.prefers_graph or device != "cpu")
        self._goals: dict[tuple[Goal, float], _NarrowedGoals] = {}

    def delegate[Result](self, call: OracleCall[Result]) -> Result:
        return attribute_result(call.invoke(self._dense), self._dense)

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        if self._should_use_graph(question) and question.budget is None:
            return self._find_on_graph(question, deadline)
        if (goals := self._narrow_goal(question)) is None:
            return super().find(question, deadline)
        if not self._has_real_features(question):
            return super().find(replace(question, goal=goals.narrowed), deadline)
        outcome = super().find(replace(question, goal=goals.relaxed), deadline)
        if outcome.point is None or question.goal.accepts(outcome.point):
            return outcome
        witness_deadline = deadline.limit_to(deadline.remaining_seconds / 2)
        outcome = super().find(replace(question, goal=goals.typical), witness_deadline)
        if outcome.point is not None:
            return outcome
        if self._device is not None and self._is_loose(question, goals.narrowed):
            return self._find_on_graph(question, deadline)
        return replace(outcome, stop=Stop.LIMIT, bound=None)

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        if self._should_use_graph(question) and not fewest:
            graph_question = self._remove_runtime_tolerance(question)
            outcome = self._graph_oracle.blockers(graph_question, deadline, fewest=fewest)
            return attribute_result(outcome, self._graph_oracle)
        if (goals := self._narrow_goal(question)) is None:
            return super().blockers(question, deadline, fewest=fewest)
        if fewest or not self._has_real_features(question):
            return super().blockers(replace(question, goal=goals.narrowed), deadline, fewest=fewest)
        return self._find_minimal_reason(question, goals.relaxed, deadline)

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome | None:
        if goals := self._narrow_goal(question):
            question = replace(question, goal=goals.narrowed)
        return super().closest(question, weights, start, deadline)

    def reset(self) -> None:
        self._dense.reset()

    def _find_minimal_reason(
        self, question: Question, relaxed_goal: Goal, deadline: Deadline
    ) -> ReasonOutcome | None:
        """Block the relaxed goal. The reason is minimal if each feature has a true witness too."""
        witness_masks = []

        def accept_and_record(point: Point) -> bool:
            if (is_accepted := relaxed_goal.accepts(point)) and question.goal.accepts(point):
                witness_masks.append(get_changed_mask(point, question.anchor))
            return is_accepted

        relaxed = replace(question, goal=replace(relaxed_goal, accepts=accept_and_record))
        outcome = super().blockers(relaxed, deadline, fewest=False)
        if outcome is None or outcome.stop is not Stop.SOLVED:
            return outcome
        fixed_mask = outcome.fixed_mask.copy()
        changes = np.reshape(witness_masks, (-1, len(fixed_mask))).astype(bool) & fixed_mask
        has_witness = changes[changes.sum(axis=1) == 1].any(axis=0)
        for feature in np.flatnonzero(fixed_mask & ~has_witness):
            fixed_mask[feature] = False
            region = question.region.fix_features(fixed_mask, question.anchor)
            stop = self.find(replace(question, region=region), deadline).stop
            fixed_mask[feature] = stop is not Stop.INFEASIBLE
            if stop is Stop.LIMIT:
                return replace(outcome, stop=stop, fixed_mask=fixed_mask)
        return replace(outcome, fixed_mask=fixed_mask)

    @cached_property
    def _graph_oracle(self) -> Oracle:
        return open_batched_oracle(self._core.source, self._device or "cpu")

    def _find_on_graph(self, question: Question, deadline: Deadline) -> Outcome:
        outcome = self._graph_oracle.find(self._remove_runtime_tolerance(question), deadline)
        return attribute_result(outcome, self._graph_oracle)

    def _should_use_graph(self, question: Question) -> bool:
        """The dense searches remain the faster ones on Boolean features."""
        region = question.region
        is_wide = self._has_real_features(question) or (region.high - region.low > 1).any()
        return self._prefers_graph and bool(is_wide)

    def _has_real_features(self, question: Question) -> bool:
        return bool((question.region.free_mask & ~self._core.cells.integral).any())

    def _covers_runtime(self, goal: Goal) -> bool:
        """Whether the tolerance of `goal` includes the core's bound for the whole domain."""
        is_included = goal.rounding_tolerance >= self._core.runtime_tolerance > 0
        row_norms = np.abs(goal.weights).sum(axis=1)
        return is_included and goal.nonlinear is None and 0 < row_norms.max(initial=0) <= 2

    def _remove_runtime_tolerance(self, question: Question) -> Question:
        if not self._covers_runtime(question.goal):
            return question
        return replace(question, goal=self._get_goals(question.goal, 0.0).narrowed)

    def _narrow_goal(self, question: Question) -> _NarrowedGoals | None:
        goal, core = question.goal, self._core
        if not self._covers_runtime(goal) or core.source.roundoff < _MIN_ROUNDOFF:
            return None
        error = core.source.bound_margin_error(question.region, goal.weights)
        # Rounding up to a few levels lets the solvers reuse what they cache for a goal.
        error = 2 ** (math.ceil(8 * math.log2(error)) / 8) if 0 < error < math.inf else math.inf
        return self._get_goals(goal, min(error, core.runtime_tolerance))

    def _is_loose(self, question: Question, goal: Goal) -> bool:
        core, anchor = self._core, question.anchor[None]
        row = goal.weights[np.argmax(goal.weights @ core.compute_scores(anchor)[0][0])]
        anchor_error = core.source.rounding.estimate_errors(core.encode_points(anchor), row)[0]
        return bool(goal.rounding_tolerance > _LOOSE_RATIO * anchor_error)

    def _get_goals(self, goal: Goal, runtime_error: float) -> _NarrowedGoals:
        if (key := (goal, runtime_error)) not in self._goals:
            if len(self._goals) == _MAX_CACHED_GOALS:
                self._goals.clear()
            other_errors = goal.rounding_tolerance - self._core.runtime_tolerance
            tolerance = other_errors + runtime_error + 2 * math.ulp(goal.rounding_tolerance)
            # This covers evaluation in float64, whose roundoff is 2**-29 times that of float32.
            float_error = goal.rounding_tolerance * 2**-20
            relaxed = replace(
                goal, offsets=goal.offsets + tolerance, rounding_tolerance=float_error
            )
            self._goals[key] = _NarrowedGoals(
                replace(goal, rounding_tolerance=tolerance),
                replace(relaxed, accepts=partial(_has_margin, self._core, relaxed)),
                replace(goal, rounding_tolerance=tolerance * _TYPICAL_ERROR_RATIO),
            )
        return self._goals[key]


class _NarrowedGoals(NamedTuple):
    narrowed: Goal
    """The same goal, with a tolerance for one region."""
    relaxed: Goal
    """Accepts every point within that tolerance, so that its infeasibility is a proof."""
    typical: Goal
    """Has a tolerance that errors seldom exceed. It yields witnesses, but no proof."""


def _has_margin(network: Network, goal: Goal, point: Point) -> bool:
    margin = goal.compute_margins(network.compute_scores(point[None])[0])[0]
    return bool(margin >= -goal.rounding_tolerance / 2)
