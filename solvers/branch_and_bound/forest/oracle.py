"""The "search" oracle for forests and decision diagrams."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Any

import numpy as np

from ....models.constraints.feasible_set import FeasibleSet
from ....models.features import Point
from ....models.forest import Forest
from ....models.goal import Goal
from ....models.metric import Metric
from ....models.question import Question
from ....runtime.arrays import Floats, Ints
from ....runtime.clock import Deadline
from ....runtime.jit.status import KernelStatus
from ...contract import Outcome, Proof, Stop
from ...distance import compute_distance
from ...oracle import Oracle
from ..constraints.packing import PackedConstraints, pack_constraints
from .branching import explore_nodes
from .layout import MarginRow
from .loading import add_spare_cells, load_forest, load_question
from .margins import LeafMargins
from .shortest_paths import UNREACHED, compute_shortest_paths, trace_path

_SLICE_WORK = 2_000_000
"""Node visits between two deadline checks."""
_INITIAL_WORK = 200_000
_MAX_CACHE_BYTES = 2**27


class ForestSearch(Oracle):
    name, proof = "search", Proof.EXACT
    supports_constraints = True

    def __init__(self, core: Forest) -> None:
        self._forest, self._stack = core, load_forest(core)
        self._is_diagram = len(core.roots) == 1 and (core.is_read_once or core.shares_nodes)
        n, n_leaves = core.cells.n_features, len(core.leaf_values)
        self._zero_costs = np.zeros(n, np.int64)
        self._unit_costs = np.ones(n, np.int64)
        self._has_spare_cells = np.zeros(n, bool)
        self._feasible_set: FeasibleSet | None = None
        self._constraints: PackedConstraints | None = None
        cache_size = max(2, _MAX_CACHE_BYTES // (16 * n_leaves + 1024))
        self._get_leaf_margins = lru_cache(min(cache_size, 256))(
            partial(LeafMargins.from_goal, core)
        )
        self._loaded_margins: LeafMargins | None = None

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        if self._is_diagram:
            return self._find_shortest_path(question, deadline)
        return self._search_disjuncts(question, deadline, math.inf)

    def guess(self, question: Question) -> Point | None:
        if self._is_diagram:
            return self._find_shortest_path(question, Deadline()).point
        return self._search_disjuncts(question, Deadline(), _INITIAL_WORK).point

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome | None:
        # An ensemble's bounds are tight only under a small budget, so the caller deepens it.
        return self._find_shortest_path(question, deadline) if self._is_diagram else None

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome | None:
        cutoff = compute_distance(start, question.anchor, weights)
        outcome = self.minimize_metric(question, Metric(question.anchor, weights), cutoff, deadline)
        if outcome is None or outcome.point is not None:
            return outcome
        is_nearest = outcome.stop is Stop.INFEASIBLE
        return Outcome(Stop.SOLVED, start, cutoff) if is_nearest else Outcome(Stop.LIMIT, start)

    def minimize_metric(
        self, question: Question, metric: Metric, cutoff: float, deadline: Deadline
    ) -> Outcome | None:
        if self._is_diagram:
            return None
        self._load_question(question, self._get_costs(question), metric)
        best, self._stack.max_distance = None, cutoff
        for disjunct in range(question.goal.n_disjuncts):
            if deadline.expired:
                return Outcome(Stop.LIMIT, best)
            leaf_margins = self._get_leaf_margins(question.goal, disjunct)
            outcome = self._search_disjunct(
                question, leaf_margins, deadline, math.inf, closest=True
            )
            best = best if outcome.point is None else outcome.point
            if outcome.stop is Stop.LIMIT:
                return Outcome(Stop.LIMIT, best)
        if best is None:
            return Outcome(Stop.INFEASIBLE)
        return Outcome(Stop.SOLVED, best, self._stack.max_distance)

    def _search_disjuncts(
        self, question: Question, deadline: Deadline, work_limit: float
    ) -> Outcome:
        """Search the disjuncts with growing work limits, so that a hard one delays no easy one."""
        self._load_question(question, self._get_costs(question))
        pending, work = list(range(question.goal.n_disjuncts)), float(_INITIAL_WORK)
        while pending:
            for disjunct in pending.copy():
                leaf_margins = self._get_leaf_margins(question.goal, disjunct)
                slice_work = work_limit if len(pending) == 1 else work
                outcome = self._search_disjunct(
                    question, leaf_margins, deadline, slice_work, closest=False
                )
                if outcome.stop is Stop.INFEASIBLE:
                    pending.remove(disjunct)
                elif outcome.stop is Stop.SOLVED:
                    return outcome
                if pending and deadline.expired:
                    return Outcome(Stop.LIMIT)
            if pending and (work := 16 * work) > work_limit:
                return Outcome(Stop.LIMIT)
        return Outcome(Stop.INFEASIBLE)

    def _search_disjunct(
        self,
        question: Question,
        leaf_margins: LeafMargins,
        deadline: Deadline,
        work: float,
        *,
        closest: bool,
    ) -> Outcome:
        """Search one disjunct. With `closest`, each solution lowers `max_distance`."""
        best, has_rejected_tie, merges_leaves = None, False, True
        self._init_search(leaf_margins)
        stack = self._stack
        while True:
            status = explore_nodes(stack, self._constraints, int(min(work, _SLICE_WORK)))
            if status == KernelStatus.NEAR_TIE:
                self._stack.solution[:] = self._stack.candidate
                if self._accepts_tie(question.goal, leaf_margins):
                    status = KernelStatus.FOUND
                else:
                    has_rejected_tie = question.goal.rounding_tolerance > 0
            if status == KernelStatus.FOUND:
                best = self._get_solution()
                if not closest:
                    return Outcome(Stop.SOLVED, best)
                stack.max_distance = min(stack.max_distance, stack.distance)
            elif status == KernelStatus.STACK_FULL:
                stack.reserve_level()
            elif status == KernelStatus.EXHAUSTED:
                if not (has_rejected_tie and merges_leaves):
                    return Outcome(Stop.INFEASIBLE if best is None else Stop.SOLVED, best)
                # A model that rounds may break a tie differently among leaves of equal margins.
                merges_leaves = False
                self._init_search(
                    replace(
                        leaf_margins, representatives=np.arange(len(leaf_margins.representatives))
                    )
                )
            if deadline.expired or stack.work > work:
                return Outcome(Stop.LIMIT, best)

    def _accepts_tie(self, goal: Goal, leaf_margins: LeafMargins) -> bool:
        point = self._get_solution()
        leaves = blake2b(self._forest.find_leaves(point[None]).tobytes(), digest_size=16).digest()
        if leaves not in leaf_margins.rejected_ties and goal.accepts(point):
            return True
        leaf_margins.rejected_ties.add(leaves)
        return False

    def _find_shortest_path(self, question: Question, deadline: Deadline) -> Outcome:
        self._load_question(
            question, self._unit_costs if question.costs is None else question.costs
        )
        stack, goal = self._stack, question.goal
        predecessor, path_cell = np.empty((2, stack.levels["nodes"][1]), np.int64)
        compute_shortest_paths(stack, predecessor, path_cell)
        path_costs = stack.nodes["path_cost"][: len(stack.margins)]
        may_be_accepted = np.zeros(len(path_costs), bool)
        for disjunct in range(goal.n_disjuncts):
            leaf_margins = self._get_leaf_margins(goal, disjunct)
            may_be_accepted |= (
                leaf_margins.margins + leaf_margins.base >= leaf_margins.reject_threshold
            ).all(axis=1)
        leaves = np.flatnonzero(may_be_accepted & (path_costs <= stack.budget))
        for leaf in leaves[np.argsort(path_costs[leaves], kind="stable")].tolist():
            trace_path(stack, predecessor, path_cell, leaf)
            if goal.accepts(point := self._get_solution()):
                return Outcome(Stop.SOLVED, point, int(path_costs[leaf]))
            if deadline.expired:
                return Outcome(Stop.LIMIT, None, int(path_costs[leaf]))
        return Outcome(Stop.INFEASIBLE)

    def _get_costs(self, question: Question) -> Ints:
        if question.budget is None:
            return self._zero_costs
        return self._unit_costs if question.costs is None else question.costs

    def _load_question(self, question: Question, costs: Ints, metric: Metric | None = None) -> None:
        self._load_constraints(None if self._is_diagram else question.constraints)
        region, stack = question.region, self._stack
        if self._constraints is not None:
            self._constraints.anchor[:] = question.anchor
        if metric is None:
            stack.metric.load_weights(question.anchor, 1.0)
        else:
            stack.metric.load_metric(metric)
        arrays = region.low, region.high, region.missing, question.anchor, costs
        contiguous: Iterator[Any] = map(np.ascontiguousarray, arrays)
        load_question(stack, self._constraints, *contiguous)
        budget = UNREACHED if question.budget is None else question.budget
        stack.budget, stack.max_distance = int(min(budget, UNREACHED - 1)), math.inf

    def _load_constraints(self, feasible_set: FeasibleSet | None) -> None:
        if feasible_set is self._feasible_set:
            return
        constraints = pack_constraints(feasible_set, self._forest.cells.integral)
        if constraints and not self._has_spare_cells[constraints.features].all():
            feature_mask = self._has_spare_cells | (constraints.variable_index >= 0)
            self._stack = load_forest(add_spare_cells(self._forest, feature_mask))
            self._has_spare_cells, self._loaded_margins = feature_mask, None
        self._feasible_set, self._constraints = feasible_set, constraints

    def _init_search(self, leaf_margins: LeafMargins) -> None:
        """Reset the stack to the root for the disjunct of `leaf_margins`."""
        stack = self._stack
        if leaf_margins is not self._loaded_margins:
            self._loaded_margins, n_leaves, n_rows = None, *leaf_margins.margins.shape
            rows = np.zeros((len(self._stack.levels), n_rows), MarginRow.dtype)
            rows["base"][1], rows["weight"][1] = leaf_margins.base, 1 / n_rows
            stack.margins, stack.rows = leaf_margins.margins, rows
            self._stack.nodes["next_index"][:n_leaves] = leaf_margins.representatives
            self._stack.nodes["value"][:n_leaves] = leaf_margins.margins[:, 0]
            stack.reject_threshold = leaf_margins.reject_threshold
            stack.accept_threshold = leaf_margins.accept_threshold
            stack.scale, self._loaded_margins = leaf_margins.scale, leaf_margins
        stack.depth, stack.work, stack.next_local_search = 1, 0, 0
        self._stack.levels["next_child"][1] = 1

    def _get_solution(self) -> Point:
        point: Point = self._stack.values[self._stack.solution]
        return point
