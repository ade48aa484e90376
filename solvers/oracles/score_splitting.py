"""Spatial branch and bound on the scores, for goals on a nonlinear sum of them.

Each node is a box of scores, in which the goal is relaxed to linear rows that any oracle takes.
A solution of the relaxation that the goal rejects yields a cutting plane, or splits the box.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...models.classifier import Core
from ...models.features import Point, get_changed_mask
from ...models.forest import Forest
from ...models.goal import Goal
from ...models.link_sum import Envelope, SumCondition
from ...models.question import Question
from ...models.single_changes import score_single_changes
from ...runtime.arrays import Floats, Ints
from ...runtime.clock import Deadline
from ..contract import Outcome, Proof, Stop
from ..distance import compute_distance, compute_feature_distances
from ..oracle import DelegatingOracle, Oracle, OracleCall, attribute_result

_MAX_CUTS = 4
_MIN_TERM_RANGE = 1e-5
"""A term that varies by less than this fraction of the sum's range is not split further."""


@dataclass(frozen=True, eq=False)
class _ScoreBox:
    disjunct: int
    low: Floats
    high: Floats
    cut_points: tuple[Floats, ...] = ()
    is_leaf: bool = False
    """Whether the box cannot be split, so that the goal's `accepts` decides each point."""


class ScoreSplittingOracle(DelegatingOracle):
    def __init__(self, core: Core, oracle: Oracle) -> None:
        self.name, self.proof = oracle.name, oracle.proof
        self._core, self._oracle = core, oracle

    def delegate[Result](self, call: OracleCall[Result]) -> Result:
        """The optional methods would enumerate the relaxation's solutions, so they decline."""
        is_linear = call.question.goal.nonlinear is None
        return attribute_result(call.invoke(self._oracle), self._oracle) if is_linear else None  # type: ignore[return-value]

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        if question.goal.nonlinear is None:
            return super().find(question, deadline)
        return self._search_score_boxes(question, deadline, None, None)

    def guess(self, question: Question) -> Point | None:
        if question.goal.nonlinear is None or not isinstance(self._core, Forest):
            return super().guess(question)
        return _find_single_change(self._core, question, None, Deadline(1.0)).point

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome | None:
        if question.goal.nonlinear is None or not isinstance(self._core, Forest):
            return super().closest(question, weights, start, deadline)
        start = _reduce_distance(self._core, question, weights, start, deadline)
        return self._search_score_boxes(question, deadline, weights, start)

    def _search_score_boxes(
        self, question: Question, deadline: Deadline, weights: Floats | None, best: Point | None
    ) -> Outcome:
        """Return any solution or, with `weights`, the closest one, given the solution `best`."""
        condition = question.goal.nonlinear
        assert condition is not None
        if isinstance(self._core, Forest) and _allows_one_change(question):
            return _find_single_change(self._core, question, weights, deadline)
        low, high = condition.link_sum.low, condition.link_sum.high
        stack = [_ScoreBox(disjunct, low, high) for disjunct in range(question.goal.n_disjuncts)]
        result, is_decided = Outcome(Stop.LIMIT, solver=self.name, proof=Proof.EXACT), True
        while stack:
            if deadline.expired:
                return replace(result, stop=Stop.LIMIT, point=best)
            if (relaxation := _ScoreRelaxation.from_node(condition, stack.pop())) is None:
                continue
            relaxed = replace(question, goal=relaxation.make_goal(self._core, question.goal))
            if weights is None or best is None:
                outcome: Outcome | None = self._oracle.find(relaxed, deadline)
            else:
                outcome = self._oracle.closest(relaxed, weights, best, deadline)
            if outcome is None:
                return replace(result, stop=Stop.LIMIT, point=best)
            outcome = attribute_result(outcome, self._oracle)
            proof = result.proof if outcome.proof is Proof.EXACT else outcome.proof
            result, point = replace(result, solver=outcome.solver, proof=proof), outcome.point
            if weights is not None and best is not None and point is not None:
                distances = (compute_distance(p, question.anchor, weights) for p in (point, best))
                point = point if next(distances) < next(distances) else None
            if point is not None and not question.goal.accepts(point):
                is_decided &= not relaxation.node.is_leaf
                stack += relaxation.split_node(
                    self._core.compute_scores(point[None])[0][0, : len(low)]
                )
                continue
            if point is not None and weights is None:
                return replace(result, stop=Stop.SOLVED, point=point)
            best = best if point is None else point
            is_decided &= outcome.stop is not Stop.LIMIT
        stop = Stop.INFEASIBLE if best is None else Stop.SOLVED
        return replace(result, stop=stop if is_decided else Stop.LIMIT, point=best)


def _get_costs(question: Question) -> Ints:
    return np.ones(len(question.anchor), np.int64) if question.costs is None else question.costs


def _allows_one_change(question: Question) -> bool:
    cheapest = np.sort(_get_costs(question)[question.region.free_mask])[:2]
    return len(cheapest) < 2 or (
        question.budget is not None and int(cheapest.sum()) > question.budget
    )


def _find_single_change(
    forest: Forest, question: Question, weights: Floats | None, deadline: Deadline
) -> Outcome:
    """Enumerate the changes of at most one feature, by distance or else by cost."""
    condition, anchor, features = question.goal.nonlinear, question.anchor, forest.cells.feature
    assert condition is not None
    scores, error = score_single_changes(forest, anchor)
    is_feasible, low, high = forest.cells.clip(question.region)
    is_reference_cell = forest.cells.locate(anchor)[features] == np.arange(len(features))
    values = np.clip(np.nan_to_num(anchor)[features], low, high)
    keys = _get_costs(question)[features] * ~is_reference_cell * 1.0
    is_feasible &= keys <= (np.inf if question.budget is None else question.budget)
    if weights is not None:
        keys = compute_feature_distances(values, anchor[features], weights[features])
    candidates = np.flatnonzero(is_feasible & condition.may_hold(scores - error, scores + error))
    create_outcome = partial(Outcome, solver="direct", proof=Proof.EXACT)
    for cell in candidates[np.argsort(keys[candidates], kind="stable")]:
        point = np.where(np.arange(len(anchor)) == features[cell], values[cell], anchor)
        if question.goal.accepts(point):
            return create_outcome(Stop.SOLVED, point)
        if deadline.expired:
            return create_outcome(Stop.LIMIT)
    return create_outcome(Stop.INFEASIBLE)


def _reduce_distance(
    forest: Forest, question: Question, weights: Floats, point: Point, deadline: Deadline
) -> Point:
    """Coordinate descent: replace one change at a time by the closest that keeps the goal."""
    anchor, distance = question.anchor, np.inf
    while (shorter := compute_distance(point, anchor, weights)) < distance:
        distance, changed = shorter, np.flatnonzero(get_changed_mask(point, anchor))
        for feature in changed if len(changed) > 1 and not deadline.expired else ():
            base = np.where(np.arange(len(point)) == feature, anchor, point)
            region = question.region.fix_features(get_changed_mask(base, anchor), base)
            budget = (
                None if question.budget is None else question.budget - question.compute_cost(base)
            )
            rest = replace(question, region=region, anchor=base, budget=budget)
            candidate = _find_single_change(forest, rest, weights, deadline).point
            point = point if candidate is None else candidate
    return point


@dataclass(frozen=True, eq=False)
class _ScoreRelaxation:
    condition: SumCondition
    node: _ScoreBox
    envelopes: list[Envelope]
    offsets: Floats

    @classmethod
    def from_node(cls, condition: SumCondition, node: _ScoreBox) -> _ScoreRelaxation | None:
        """Tighten the box by interval propagation, and return `None` if that empties it."""
        low, high, envelopes = node.low, node.high, []
        rows = slice(*condition.start[node.disjunct : node.disjunct + 2])
        offsets = condition.offsets[rows]
        for sign, offset in zip(condition.signs[rows], offsets, strict=True):
            envelope = Envelope(condition.link_sum, sign, low, high)
            if (box := envelope.tighten_box(-offset)) is None:
                return None
            if not np.array_equal(box, (low, high)):
                low, high = box
                envelope = Envelope(condition.link_sum, sign, low, high)
            envelopes.append(envelope)
        return cls(condition, replace(node, low=low, high=high), envelopes, offsets)

    @property
    def _band(self) -> float:
        return self.condition.link_sum.score_tolerance

    def make_goal(self, core: Core, goal: Goal) -> Goal:
        node, link_sum = self.node, self.condition.link_sum
        identity, rows = np.eye(len(node.low)), []
        for envelope, offset in zip(self.envelopes, self.offsets, strict=True):
            for scores in envelope.find_level_point(-offset), *node.cut_points:
                slopes, intercepts = envelope.find_support(scores)
                if (norm := np.abs(slopes).sum()) > 0:
                    rows.append(np.append(slopes, intercepts.sum() + offset) / norm)
        rows += list(np.column_stack([identity, -node.low])[node.low > link_sum.low])
        rows += list(np.column_stack([-identity, node.high])[node.high < link_sum.high])
        if node.is_leaf or not rows:  # a margin of 0 leaves each point to `accepts`
            rows.append(np.append(0 * node.low, 0.0 if node.is_leaf else 1 + 2 * self._band))
        matrix = np.array(rows)
        weights = np.pad(matrix[:, :-1], [(0, 0), (0, core.n_outputs - len(identity))])
        # Rows that a query appended to the disjunct, such as for plausibility, are kept.
        appended = np.arange(len(goal.offsets))[goal.get_rows(node.disjunct)][len(self.offsets) :]
        weights = np.vstack([weights, goal.weights[appended]])
        offsets = np.append(matrix[:, -1], goal.offsets[appended] + goal.rounding_tolerance)
        predicate = partial(_accepts_relaxed, core, weights, offsets - self._band / 2, goal.accepts)
        strict, start = np.zeros(len(offsets), bool), np.array([0, len(offsets)])
        return Goal(weights, offsets, strict, start, predicate, self._band)

    def split_node(self, scores: Floats) -> Iterator[_ScoreBox]:
        """Yield nodes that cover this one's solutions, and that exclude `scores` eventually."""
        node = self.node
        if node.is_leaf:
            return
        pairs = list(zip(self.envelopes, self.offsets, strict=True))
        envelope, offset = min(pairs, key=lambda pair: pair[0].evaluate(scores).sum() + pair[1])
        slopes, intercepts = envelope.find_support(scores)
        heights, ranges = slopes * scores + intercepts, np.ptp(envelope.at_grid, axis=0)
        if heights.sum() + offset < -0.01 * ranges.max() and len(node.cut_points) < _MAX_CUTS:
            yield replace(node, cut_points=(*node.cut_points, scores))
            return
        link_sum = self.condition.link_sum
        total_range = np.ptp(link_sum.bound(link_sum.low, link_sum.high))
        can_split = (node.high - node.low > self._band) & (ranges > _MIN_TERM_RANGE * total_range)
        can_split &= np.array([link.slope is None for link in link_sum.links])
        if not can_split.any():
            yield replace(node, is_leaf=True)
            return
        gaps = heights - envelope.evaluate(scores) + 0.1 * ranges
        index = int(np.where(can_split, gaps, -np.inf).argmax())
        is_split = np.arange(len(scores)) == index
        for low, high in envelope.split_range(index, -offset):
            yield _ScoreBox(
                node.disjunct,
                np.where(is_split, low, node.low),
                np.where(is_split, high, node.high),
            )


def _accepts_relaxed(
    core: Core, weights: Floats, offsets: Floats, accepts: Callable[[Point], bool], point: Point
) -> bool:
    margins = weights @ core.compute_scores(point[None])[0][0] + offsets
    return bool((margins > 0).all()) or accepts(point)
