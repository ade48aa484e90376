"""Schedules the attack, the reduction and both branch-and-bound searches on one question."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ....bounds.batched.dense_form import build_dense_question, has_dense_form
from ....bounds.batched.device_graph import DeviceGraph
from ....bounds.batched.reduction import MAX_GENERATORS, Reduction
from ....errors import TimeLimitError, UnsupportedError
from ....models.features import Point
from ....models.network import ColumnEncoding
from ....models.question import Question
from ....runtime.arrays import Floats, Ints
from ....runtime.clock import Deadline, clock
from ....runtime.progress import SearchStatus, report_progress
from ....runtime.time_slicing import RoundRobin
from ...contract import Outcome, Stop
from .attack import ascend_margins, find_witness, scale_to_box
from .disjuncts import Disjuncts
from .input_search import InputSearch
from .neuron_search import NeuronSearch
from .sparse_attack import find_sparse_solution

_INITIAL_TIME_SLICE, _MAX_TIME_SLICE = 0.05, 2.0
_ATTACK_WEIGHT = 0.08
_FIRST_ATTACK_COST, _GPU_ATTACK_SCALE = 2**23, 256
"""The multiplications in one batched evaluation of the first attack."""
_MIN_ATTACK_BATCH, _MAX_ATTACK_BATCH, _MAX_ATTACK_SCALE = 2, 64, 8
_FIRST_ATTACK_STEPS, _ATTACK_STEPS = 8, 30
_MAX_PROBE_COST = 2**28
"""The multiplications in a CROWN pass on interval bounds, which decides easy questions."""
_LARGE_PASS_COST, _MAX_LOW_DIMENSION, _SECONDARY_WEIGHT = 2**22, 3, 0.1
_SLOPE_STEPS = 2
_MAX_DENSE_NEURONS, _DENSE_SEARCH_DELAY = 60, 2.0
_TIGHTENING_DELAY = 0.5
"""Branching time, in multiples of the first reduction's, before α-CROWN tightens all rows."""

type PortfolioTask = Callable[[Deadline], Outcome | None]


class Portfolio:
    """Each task returns a final outcome, or `None` when its time slice is over."""

    def __init__(
        self, graph: DeviceGraph, core: ColumnEncoding, question: Question, deadline: Deadline
    ) -> None:
        self._graph, self._core, self._question, self._deadline = graph, core, question, deadline
        self._disjuncts = Disjuncts.from_goal(question.goal)
        self._box = core.bound_columns(question.region)
        self._timer = Deadline()
        self._random = np.random.default_rng(0)
        self._inputs = InputSearch(graph, core, [question])
        self._reduction: Reduction | None = None
        self._neurons: NeuronSearch | None = None
        self._tightening_countdown = np.inf
        self._has_tried_dense_form = False
        free_mask = question.region.free_mask
        costs = free_mask if question.costs is None else question.costs[free_mask]
        self._has_budget = question.budget is not None and costs.sum() > question.budget
        self._prefers_inputs = self._has_budget or free_mask.sum() <= MAX_GENERATORS
        weights = self._weigh_tasks()
        self._schedule = RoundRobin(weights, _INITIAL_TIME_SLICE, max_length=_MAX_TIME_SLICE)
        self._overruns = dict.fromkeys([*weights, self._split_inputs], 0.0)

    def solve(self) -> Outcome:
        try:
            return self._run_tasks()
        except TimeLimitError:
            return Outcome(Stop.LIMIT)

    def _weigh_tasks(self) -> dict[PortfolioTask, float]:
        """Divide the time by the structure of the question. The order is that of each round."""
        inputs, neurons, core = self._split_inputs, self._split_neurons, self._core
        free_mask = self._question.region.free_mask
        weights: dict[PortfolioTask, float]
        if self._has_budget:
            return {inputs: 1.0}
        if not self._prefers_inputs:
            is_discrete = core.cells.integral[free_mask].any() or not core.has_identity_encoding
            weights = {neurons: 1.0, inputs: 0.5} if is_discrete else {neurons: 1.0}
        elif self._graph.pass_cost > _LARGE_PASS_COST:
            weights = {neurons: 1.0, inputs: _SECONDARY_WEIGHT}
        else:
            weights = {
                inputs: 1.0,
                neurons: _SECONDARY_WEIGHT if free_mask.sum() <= _MAX_LOW_DIMENSION else 1.0,
            }
        return weights | {self._attack_randomly: _ATTACK_WEIGHT}

    def _run_tasks(self) -> Outcome:
        if not len(self._disjuncts):
            return Outcome(Stop.INFEASIBLE)
        if self._has_budget and self._core.has_identity_encoding:
            limit = self._deadline.limit_to(self._deadline.remaining_seconds / 4)
            if (point := find_sparse_solution(self._graph, self._question, limit)) is not None:
                return Outcome(Stop.SOLVED, point)
        if not self._has_budget:
            probe_cost = self._graph.pass_cost * len(self._disjuncts.weights)
            if not self._prefers_inputs and probe_cost <= _MAX_PROBE_COST:
                probe = InputSearch(self._graph, self._core, [self._question])
                probe.expand_batch(self._deadline, tighten=False)
                if (outcome := get_outcome(probe)) is not None:
                    return outcome
                if probe.stack:  # otherwise the box is too narrow to split, and undecided
                    open_mask = probe.stack.batches[0].is_open[:, 0]
                    self._disjuncts = self._disjuncts.select(np.flatnonzero(open_mask))
            timer = Deadline()
            if (outcome := self._attack_center()) is not None:
                return outcome
            self._overruns[self._attack_randomly] = (
                _ATTACK_STEPS / _FIRST_ATTACK_STEPS * timer.elapsed
            )
        for task, seconds, _ in self._schedule:
            self._deadline.raise_if_expired()
            if list(self._schedule.weights) == [self._attack_randomly]:
                break
            # A task that cannot be interrupted has its overrun deducted from later slices.
            self._overruns[task] -= seconds
            if self._overruns[task] < 0:
                time_slice = self._deadline.limit_to(-self._overruns[task])
                if (outcome := task(time_slice)) is not None:
                    return outcome
                self._overruns[task] = max(self._overruns[task] + time_slice.elapsed, 0.0)
        return Outcome(Stop.LIMIT)

    def _split_inputs(self, time_slice: Deadline) -> Outcome | None:
        search = self._inputs
        while not search.is_finished:
            search.expand_batch(self._deadline)
            if self._prefers_inputs or self._neurons is None:
                report_stack(search, self._deadline)
            if time_slice.expired:
                break
        if search.is_finished:
            self._schedule.remove(self._split_inputs)
        return get_outcome(search)

    def _split_neurons(self, time_slice: Deadline) -> Outcome | None:
        if self._neurons is None or self._tightening_countdown <= 0 or not self._neurons.stack:
            return self._reduce_graph()
        search = self._neurons
        while search.stack and not search.stack.is_full and not time_slice.expired:
            search.expand_batch(self._deadline)
            report_stack(search, self._deadline)
        self._tightening_countdown -= time_slice.elapsed
        return self._conclude_neurons(search)

    def _reduce_graph(self) -> Outcome | None:
        """Start the neuron search: first on zonotope bounds, and later again on α-CROWN's."""
        timer, previous = Deadline(), self._reduction
        if self._neurons is not None:
            self._disjuncts = self._disjuncts.select(self._neurons.get_open_disjuncts())
        slope_steps = 0 if previous is None else _SLOPE_STEPS
        self._reduction = Reduction(self._graph, *self._box, self._deadline, slope_steps, previous)
        self._neurons = NeuronSearch(self._reduction, self._disjuncts, self._deadline)
        is_deep = len(self._reduction.program.stages) > 1
        can_tighten = previous is None and is_deep
        self._tightening_countdown = _TIGHTENING_DELAY * timer.elapsed if can_tighten else np.inf
        return self._conclude_neurons(self._neurons)

    def _conclude_neurons(self, search: NeuronSearch) -> Outcome | None:
        if search.is_proved:
            return Outcome(Stop.INFEASIBLE)
        cannot_branch = not search.stack or search.stack.is_full
        if cannot_branch:
            self._tightening_countdown = 0 if self._tightening_countdown < np.inf else np.inf
        if (
            not self._tightening_countdown < np.inf
            and (outcome := self._search_dense_form(cannot_branch)) is not None
        ):
            return outcome
        if cannot_branch and self._tightening_countdown:
            self._schedule.remove(self._split_neurons)
            if not self._inputs.is_finished:
                self._schedule.weights[self._split_inputs] = 1.0
        if search.candidates is not None:
            (deviations, targets), search.candidates = search.candidates, None
            lower, upper = self._box
            positions = (search.program.restore_inputs(deviations) - lower[:, None]) / (
                np.where(upper > lower, upper - lower, 1.0)[:, None]
            )
            return self._run_attack(positions.clip(0, 1), targets, _FIRST_ATTACK_STEPS)
        return None

    def _search_dense_form(self, cannot_branch: bool) -> Outcome | None:
        """Pass a small, undecided program once to the compiled search, whose simplex is exact."""
        reduction, deadline = self._reduction, self._deadline
        assert reduction is not None
        is_due = cannot_branch or self._timer.elapsed > _DENSE_SEARCH_DELAY
        is_small = reduction.program.neuron_count <= _MAX_DENSE_NEURONS and has_dense_form(
            reduction
        )
        if self._has_tried_dense_form or not (is_due and is_small):
            return None
        self._has_tried_dense_form = True
        with clock.paused():
            from ..network_oracle import NetworkSearch
        network, question = build_dense_question(reduction, self._core, self._question)
        with suppress(UnsupportedError):
            outcome = NetworkSearch(network).find(
                question, deadline.limit_to(deadline.remaining_seconds / 2)
            )
            return None if outcome.stop is Stop.LIMIT else outcome
        return None

    def _attack_center(self) -> Outcome | None:
        """Attack the disjuncts that are nearest at the box's center, from there and at random."""
        center = np.full((len(self._box[0]), 1), 0.5)
        outputs = self._graph.evaluate(scale_to_box(center, self._box))
        order = np.argsort(-self._disjuncts.compute_margins(outputs)[:, 0])
        targets = np.resize(order, self._get_attack_batch_size(1))
        starts = self._random.random((len(center), len(targets)))
        starts[:, : len(order)] = center
        return self._run_attack(starts, targets, _FIRST_ATTACK_STEPS)

    def _attack_randomly(self, time_slice: Deadline) -> Outcome | None:
        is_branching = self._neurons is not None and not self._neurons.is_proved
        choices = self._neurons.get_open_disjuncts() if is_branching else len(self._disjuncts)  # type: ignore[union-attr]
        outcome = None
        while outcome is None and not time_slice.expired:
            scale = min(1 + int(self._timer.elapsed), _MAX_ATTACK_SCALE)
            targets = self._random.choice(choices, self._get_attack_batch_size(scale))
            starts = self._random.random((len(self._box[0]), len(targets)))
            outcome = self._run_attack(starts, targets, _ATTACK_STEPS)
        return outcome

    def _get_attack_batch_size(self, scale: int) -> int:
        boost = _GPU_ATTACK_SCALE if self._graph.backend.is_gpu else 1
        size = scale * boost * _FIRST_ATTACK_COST // self._graph.pass_cost
        return int(np.clip(size, _MIN_ATTACK_BATCH, _MAX_ATTACK_BATCH * min(scale * boost, 16)))

    def _run_attack(self, starts: Floats, targets: Ints, step_count: int) -> Outcome | None:
        graph = self._graph
        positions, margins = ascend_margins(
            graph.single,
            graph.backend.single_precision,
            self._box,
            self._disjuncts,
            targets,
            starts,
            step_count,
            self._deadline,
        )
        point: Point | None = find_witness(
            self._core, self._question, scale_to_box(positions, self._box), margins
        )
        return None if point is None else Outcome(Stop.SOLVED, point)


def get_outcome(search: InputSearch) -> Outcome | None:
    if search.witness is not None:
        return Outcome(Stop.SOLVED, search.witness[1])
    return Outcome(Stop.INFEASIBLE) if search.is_proved else None


def report_stack(search: InputSearch | NeuronSearch, deadline: Deadline) -> None:
    stack = search.stack
    report_progress(
        lambda: SearchStatus(len(stack), -stack.least_bound, deadline.remaining_seconds)
    )
