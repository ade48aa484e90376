"""A greedy gradient attack that changes few features, for an upper bound on minimum changes."""

import numpy as np

from ....bounds.batched.device_graph import DeviceGraph
from ....models.features import Point
from ....models.question import Question
from ....runtime.arrays import Floats
from ....runtime.clock import Deadline
from ....runtime.tensors import to_numpy
from .disjuncts import Disjuncts

_MAX_TARGETS, _MAX_REVERTED_BATCH = 8, 64
_GROWTH = 1 / 8
"""Each step changes one feature, plus this share of those already changed."""


def find_sparse_solution(
    graph: DeviceGraph, question: Question, deadline: Deadline
) -> Point | None:
    """The features must be the input columns themselves."""
    disjuncts, convert = Disjuncts.from_goal(question.goal), graph.backend.convert
    low, high, anchor = (
        a[:, None] for a in (question.region.low, question.region.high, question.anchor)
    )
    costs = 1 if question.costs is None else question.costs[:, None]
    targets = np.argsort(-disjuncts.compute_margins(graph.evaluate(anchor))[:, 0])[:_MAX_TARGETS]
    rows, columns = disjuncts.rows[:, targets], np.arange(len(targets))
    points, changed_count = np.repeat(anchor, len(targets), 1), 0
    while not deadline.expired:
        values = graph.double.evaluate_nodes(convert(points))
        margins = (disjuncts.weights @ to_numpy(values[-1]) + disjuncts.offsets[:, None])[
            rows, columns
        ]
        least = margins.min(0)
        if least.max() >= 0 and question.goal.accepts(point := points[:, least.argmax()].copy()):
            point = _revert_changes(graph, disjuncts, question, point, deadline)
            return point if question.is_feasible(point) else None
        weights = disjuncts.weights[rows[margins.argmin(0), columns]].T
        gradients = np.nan_to_num(to_numpy(graph.double.compute_gradient(values, convert(weights))))
        ends = np.where(gradients > 0, high, low)
        gains = gradients * (ends - points) / costs * (points == anchor)
        if not (gains > 0).any() or changed_count > len(anchor):
            break
        best = np.argsort(-gains, 0)[: 1 + int(_GROWTH * changed_count)], columns
        points[best] = np.where(gains[best] > 0, ends[best], points[best])
        changed_count += len(best[0])
    return None


def _revert_changes(
    graph: DeviceGraph, disjuncts: Disjuncts, question: Question, point: Point, deadline: Deadline
) -> Point:
    """Restore features to the anchor, one at a time, while `point` remains a solution."""
    pending = np.flatnonzero(point != question.anchor)
    while len(pending) and not deadline.expired:
        batch = pending[:_MAX_REVERTED_BATCH]
        trials: Floats = np.repeat(point[:, None], len(batch), 1)
        trials[batch, np.arange(len(batch))] = question.anchor[batch]
        margins = disjuncts.compute_margins(graph.evaluate(trials)).max(0)
        is_settled, best = ~(margins >= 0), margins.argmax()
        if not is_settled[best] and question.goal.accepts(trial := trials[:, best].copy()):
            point = trial
        is_settled[best] = True
        pending = np.concatenate([batch[~is_settled], pending[len(batch) :]])
    return point
