"""Distance minimisation by ReLU splitting, as a sequence of questions with a distance limit."""

from dataclasses import replace

import numpy as np

from ....models.features import Point, Region
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Floats
from ....runtime.clock import Deadline
from ...contract import Outcome, Stop
from ...distance import compute_distance
from .distance_columns import DistanceLimit
from .search import ReluSplittingSearch

_REAL_GAP, _INTEGER_GAP = 5e-5, 1e-6
"""The relative optimality gap with and without free real features."""
_LINE_SEARCH_POINTS, _LINE_SEARCH_ROUNDS = 32, 4


def minimize_distance(
    network: Network, question: Question, weights: Floats, start: Point, deadline: Deadline
) -> Outcome:
    """Implement `Oracle.closest` for a question with no budget and no constraints."""
    if question.goal.accepts(question.anchor):
        return Outcome(Stop.SOLVED, question.anchor, 0.0)
    has_real = (question.region.free_mask & ~network.cells.integral).any()
    best, lower_bound, should_bisect = start, 0.0, True
    while not deadline.expired:
        distance = compute_distance(best, question.anchor, weights)
        cutoff = distance * (1 - (_REAL_GAP if has_real else _INTEGER_GAP))
        if lower_bound >= cutoff:
            return Outcome(Stop.SOLVED, best, distance)
        limit = DistanceLimit(weights, (lower_bound + cutoff) / 2 if should_bisect else cutoff)
        bounded = replace(question, region=_clip_region(network, question, limit))
        outcome = ReluSplittingSearch(network, bounded, limit).advance(deadline)
        if outcome.stop is Stop.INFEASIBLE:
            lower_bound, should_bisect = limit.value, False
        elif outcome.point is not None:
            best = _search_line(network, question, weights, outcome.point)
        elif should_bisect:
            should_bisect = False
        else:
            break
    return Outcome(Stop.LIMIT, best, lower_bound)


def _clip_region(network: Network, question: Question, limit: DistanceLimit) -> Region:
    """Return the bounding box of the points within `limit`."""
    region, anchor = question.region, question.anchor
    with np.errstate(divide="ignore"):
        radii = limit.value / limit.weights * (1 + 1e-9)
    radii = np.where((limit.weights > 0) & ~np.isnan(anchor), radii, np.inf)
    radii = np.where(network.cells.integral, np.floor(radii), radii + np.spacing(np.abs(anchor)))
    low, high = np.fmax(region.low, anchor - radii), np.fmin(region.high, anchor + radii)
    return Region(low, high, region.missing).fix_features(-limit.weights > limit.value, anchor)


def _search_line(network: Network, question: Question, weights: Floats, point: Point) -> Point:
    """Move the solution `point` towards the anchor in all ordered features at once."""
    goal, direction = question.goal, np.where(weights > 0, question.anchor - point, 0)
    best, low, high = point, 0.0, 1.0
    for _ in range(_LINE_SEARCH_ROUNDS):
        fractions = np.linspace(low, high, _LINE_SEARCH_POINTS + 1)
        steps = np.outer(fractions[:-1], np.nan_to_num(direction))
        points = point + np.where(network.cells.integral, np.trunc(steps), steps)
        scores, errors = network.compute_scores(points)
        error = (errors @ np.abs(goal.weights).T).max(initial=0)
        is_solution = goal.compute_margins(scores) > goal.rounding_tolerance + 2 * error
        if not is_solution.any():
            break
        index = np.flatnonzero(is_solution)[-1]
        best, (low, high) = points[index], fractions[index : index + 2]
    return best if question.is_feasible(best) and goal.accepts(best) else point
