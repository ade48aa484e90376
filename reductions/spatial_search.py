"""Spatial branch and bound, which makes any oracle exact under constraints and any metric.

A node is a box. Constraint propagation shrinks it, and the oracle solves it with the constraints
relaxed. If the relaxed solution is infeasible, or not provably the nearest, the box is split.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from ..models.classifier import Core
from ..models.constraints.feasible_set import UNCONSTRAINED, FeasibleSet
from ..models.features import Point, Region, get_changed_mask
from ..models.forest import Forest
from ..models.metric import Metric
from ..models.question import Question
from ..runtime.clock import Deadline
from ..solvers.contract import Outcome, Stop
from ..solvers.distance import compute_distance
from ..solvers.oracle import Oracle
from .box_splitting import BoxSplitter, replace_interval
from .line_search import reduce_distance

type RelaxedCall = Callable[
    [Question, Callable[[Oracle, Question], Outcome | None]], Outcome | None
]

RELATIVE_TOLERANCE = 1e-4
"""The optimality gap on real features of a network, or real features under constraints."""
_MAX_DIVING_DEPTH = 64
"""Deeper nodes wait for shallower ones, so that an undecidable tie does not hide a solution."""
_INTERIOR_OFFSET = 1e-11
"""Propagation rounds outward, so a repaired value moves this fraction of its range into the box."""
_LINE_SEARCH_SECONDS = 0.2


@dataclass(frozen=True, slots=True, eq=False)
class _SpatialNode:
    box: Region
    constraints: FeasibleSet
    """Those of the question, with some disjunctions replaced by one of their parts."""
    hint: Point | None = None
    """The parent's relaxed solution."""
    bound: float = 0.0
    depth: int = 0


class SpatialSearch:
    def __init__(
        self,
        call_oracle: RelaxedCall,
        core: Core,
        question: Question,
        deadline: Deadline,
        metric: Metric | None = None,
        call_detector: RelaxedCall | None = None,
    ) -> None:
        """Without a `metric`, the search ends at the first solution.

        `call_detector` calls an oracle for the forest of `question.constraints.inliers`.
        """
        self._call_oracle, self._core, self._question = call_oracle, core, question
        self._deadline, self._metric = deadline, metric
        constraints = question.constraints or UNCONSTRAINED
        self._inliers, self._call_detector = constraints.inliers, call_detector
        self._constraints = (
            constraints if self._inliers is None else replace(constraints, inliers=None)
        )
        self._splitter = BoxSplitter(core, question)
        self._integral, self._best_distance = core.cells.integral, math.inf
        self._best: Point | None = None
        self._open_bound = math.inf
        """The least bound of a node that the oracle left undecided."""
        is_real = question.region.free_mask & ~self._integral
        if isinstance(core, Forest):
            is_real = is_real[self._constraints.coupled_features]
        self._tolerance = RELATIVE_TOLERANCE if is_real.any() else 0.0
        self._has_slack = bool(self._tolerance or (metric is not None and metric.transforms))
        """Whether a line search can still shorten the oracle's optimum."""

    def solve(
        self, start: Point | None = None, lower_bound: float = 0.0, max_nodes: float = math.inf
    ) -> Outcome:
        """`start` is a known solution, and `lower_bound` a known bound on the distance."""
        if start is not None:
            self._update_incumbent(start, improve=False)
        tie_breaker = count()
        root = _SpatialNode(self._question.region, self._constraints, start, lower_bound)
        heap = [(lower_bound, 0, next(tie_breaker), root)]
        while heap and heap[0][0] < self._cutoff:
            if self._deadline.expired or max_nodes <= 0:
                self._open_bound = min(self._open_bound, heap[0][0])
                break
            max_nodes -= 1
            for node in self._expand_node(heapq.heappop(heap)[-1]):
                priority = -node.depth if node.depth < _MAX_DIVING_DEPTH else node.depth
                heapq.heappush(heap, (node.bound, priority, next(tie_breaker), node))
        if self._open_bound < self._cutoff:
            if self._best is not None:
                self._update_incumbent(self._best, improve=True)
            return Outcome(Stop.LIMIT, self._best, self._open_bound)
        if self._best is None:
            return Outcome(Stop.INFEASIBLE)
        return Outcome(Stop.SOLVED, self._best, self._cutoff)

    @property
    def _cutoff(self) -> float:
        return self._best_distance * (1 - self._tolerance)

    def _expand_node(self, node: _SpatialNode) -> list[_SpatialNode]:
        """Solve a node's relaxation, and return its children."""
        # A root with a known solution is feasible, and its nearest corner is the anchor.
        is_known_root = (
            node.depth == 0 and node.hint is not None and not node.constraints.coupled_features.size
        )
        box, bound = (
            node.box if is_known_root else self._tighten_box(node.box, node.constraints),
            node.bound,
        )
        if box is not None and self._metric is not None and not is_known_root:
            corner = _project_onto_box(self._question.anchor, box)
            if (bound := max(bound, self._metric.compute_distance(corner))) >= self._cutoff:
                return []
            if self._best is not None and node.depth:
                box = self._metric.tighten(box, corner, self._integral, self._cutoff)
                box = self._tighten_box(box, node.constraints)
        if box is None:
            return []
        question = self._build_relaxation(box, node.constraints)
        outcome, is_nearest = self._solve_relaxation(self._call_oracle, question, node.hint)
        bound = max(bound, outcome.bound or 0.0)
        if (point := outcome.point) is None:
            if outcome.stop is Stop.LIMIT:
                self._open_bound = min(self._open_bound, bound)
            return []
        completed = node.constraints.recompute_derived(point)
        is_solution = node.constraints.contains(completed) and box.contains(completed)
        is_solution = is_solution and (completed is point or question.goal.accepts(completed))
        if is_solution and self._inliers is not None and not self._inliers.goal.accepts(completed):
            return self._branch_on_outlier(replace(node, hint=completed, bound=bound), question)
        if is_solution:
            self._update_incumbent(completed, improve=not is_nearest or self._has_slack)
            if is_nearest or self._metric is None:
                return []
            assert self._best is not None
            point = self._best if box.contains(self._best) else point
            bisect = self._tolerance > 0 and node.depth % 2 == 1
            boxes = self._splitter.split_dominated(
                box, question.anchor, point, self._metric, bisect
            )
            branches = [(part, node.constraints) for part in boxes]
        else:
            if (repaired := self._repair_point(point, box, node.constraints)) is not None:
                self._update_incumbent(repaired, improve=True)
            branches = self._splitter.split_violated(box, node.constraints, point)
            if not branches:
                self._open_bound = min(self._open_bound, bound)
        return [_SpatialNode(*branch, point, bound, node.depth + 1) for branch in branches]

    def _branch_on_outlier(self, node: _SpatialNode, question: Question) -> list[_SpatialNode]:
        """Solve the node for the detector alone, and separate its solution from the model's."""
        inliers, outlier, box = self._inliers, node.hint, question.region
        assert inliers is not None and outlier is not None and self._call_detector is not None
        outcome = self._solve_relaxation(
            self._call_detector, replace(question, goal=inliers.goal), None
        )[0]
        bound = max(node.bound, outcome.bound or 0.0)
        if (inlier := outcome.point) is None:
            if outcome.stop is Stop.LIMIT:
                self._open_bound = min(self._open_bound, bound)
            return []
        for candidate in (
            inlier,
            np.where(get_changed_mask(outlier, question.anchor), outlier, inlier),
        ):
            if (repaired := self._repair_point(candidate, box, node.constraints)) is not None:
                self._update_incumbent(repaired, improve=True)
        boxes = self._splitter.split_between(
            box, node.constraints, inliers.core.cells, outlier, inlier
        )
        return [
            _SpatialNode(part, node.constraints, outlier, bound, node.depth + 1) for part in boxes
        ]

    def _tighten_box(self, box: Region, constraints: FeasibleSet) -> Region | None:
        """Propagate the constraints, and fix the features that the budget no longer covers."""
        question = self._question
        while (tightened := constraints.tighten(box)) is not None and question.budget is not None:
            corner = _project_onto_box(question.anchor, tightened)
            remaining_budget = question.budget - question.compute_cost(corner)
            if remaining_budget < 0:
                return None
            is_unaffordable = (1 if question.costs is None else question.costs) > remaining_budget
            mask = (
                is_unaffordable & tightened.free_mask & ~get_changed_mask(corner, question.anchor)
            )
            if not mask.any():
                break
            box = tightened.fix_features(mask, question.anchor)
        return tightened

    def _build_relaxation(self, box: Region, constraints: FeasibleSet) -> Question:
        """Anchor the question in `box`. A feature that must change there is charged in advance."""
        question = self._question
        corner = _project_onto_box(question.anchor, box)
        budget, costs = question.budget, question.costs
        if budget is not None and (is_charged := get_changed_mask(corner, question.anchor)).any():
            budget -= question.compute_cost(corner)
            costs = np.where(is_charged, 0, 1 if costs is None else costs)
        return Question(
            box, question.goal, corner, budget, costs, question.constraints and constraints
        )

    def _solve_relaxation(
        self, call_oracle: RelaxedCall, question: Question, hint: Point | None
    ) -> tuple[Outcome, bool]:
        """Return a relaxed solution with a bound on the distance, and whether it attains that."""
        metric, deadline, cutoff = self._metric, self._deadline, self._cutoff
        if metric is not None:
            outcome = call_oracle(
                question, lambda oracle, q: oracle.minimize_metric(q, metric, cutoff, deadline)
            )
            if outcome is not None:
                return outcome, outcome.stop is Stop.SOLVED
        start = None if hint is None else _project_onto_box(hint, question.region)
        is_known = hint is not None and hint is self._best and question.region.contains(hint)
        if start is None or not (
            is_known or (question.is_within_budget(start) and question.goal.accepts(start))
        ):
            outcome = call_oracle(question, lambda oracle, q: oracle.find(q, deadline))
            assert outcome is not None
            if (start := outcome.point) is None:
                return Outcome(outcome.stop), False
        if metric is None:
            return Outcome(Stop.SOLVED, start), False
        slopes, point = (
            metric.compute_slopes(question.region, question.anchor, self._integral),
            start,
        )
        outcome = call_oracle(
            question, lambda oracle, q: oracle.closest(q, slopes, point, deadline)
        )
        start = start if outcome is None or outcome.point is None else outcome.point
        corner_distance = metric.compute_distance(question.anchor)
        if outcome is None or outcome.stop is not Stop.SOLVED:
            remainder = 0.0 if outcome is None else outcome.bound or 0.0
            return Outcome(Stop.LIMIT, start, corner_distance + remainder), False
        bound = corner_distance + compute_distance(start, question.anchor, slopes)
        return Outcome(Stop.SOLVED, start, bound), not metric.transforms

    def _repair_point(self, point: Point, box: Region, constraints: FeasibleSet) -> Point | None:
        """Dive: fix the features of violated constraints near `point`, and propagate each time."""
        question, region = self._question, self._question.region
        point = _project_onto_box(point, box, constraints)
        features = self._splitter.find_violated_features(box, constraints, point)
        is_changed = get_changed_mask(point, question.anchor)
        for feature in sorted(features, key=lambda feature: not is_changed[feature]):
            value = _project_onto_box(point, box, constraints)[feature]
            if not self._integral[feature] and value != question.anchor[feature]:
                low, high = box.low[feature], box.high[feature]
                magnitude = max(-region.low[feature], region.high[feature])
                offset = min(high / 2 - low / 2, _INTERIOR_OFFSET * magnitude)
                if constraints.steps is None or not constraints.steps.numerators[feature]:
                    value = np.clip(value, low + offset, high - offset)
            tightened = self._tighten_box(replace_interval(box, feature, value, value), constraints)
            if tightened is None:
                return None
            box = tightened
        point = constraints.recompute_derived(_project_onto_box(point, box, constraints))
        return point if question.is_feasible(point) and question.goal.accepts(point) else None

    def _update_incumbent(self, point: Point, *, improve: bool) -> None:
        distance = 0.0
        if (metric := self._metric) is not None:
            if improve:
                deadline = Deadline(max(self._deadline.remaining_seconds, _LINE_SEARCH_SECONDS))
                point = reduce_distance(self._core, self._question, metric, point, deadline)
            distance = metric.compute_distance(point)
        if distance <= self._best_distance:
            self._best, self._best_distance = point, distance


def _project_onto_box(point: Point, box: Region, constraints: FeasibleSet | None = None) -> Point:
    """Return the nearest point of `box`, rounded away from the row to any steps."""
    is_missing = np.isnan(point)
    point = np.minimum(np.maximum(np.where(is_missing, 0.0, point), box.low), box.high)
    point[is_missing & box.missing] = np.nan
    if constraints is not None and (steps := constraints.steps) is not None:
        point = steps.round_outward(point)
    return point
