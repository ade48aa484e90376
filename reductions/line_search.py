"""Reduce the distance from a counterfactual to the row by coordinate-wise line search."""

import numpy as np

from ..models.classifier import Core
from ..models.features import Point
from ..models.metric import Metric
from ..models.network import Network
from ..models.question import Question
from ..runtime.arrays import Floats
from ..runtime.clock import Deadline

_PROBE_COUNT = 32
_RELATIVE_PRECISION = 1e-7
"""The fraction of a real feature's move that is kept as a margin against the model's rounding."""


def reduce_distance(
    core: Core, question: Question, metric: Metric, point: Point, deadline: Deadline
) -> Point:
    """Return a solution that is in no feature further from the anchor than `point`."""
    anchor = question.anchor
    terms = metric.compute_terms(np.arange(len(point)), point)
    is_moved = (metric.weights > 0) & (np.abs(point - anchor) > 0)
    for feature in sorted(np.flatnonzero(is_moved).tolist(), key=lambda feature: -terms[feature]):
        point = _search_coordinate(core, question, point, feature, deadline)
    return point


def find_first_solution(
    core: Core, question: Question, points: Floats, *, accept_ties: bool
) -> tuple[int, Point] | None:
    """Return the index of the first row that solves the question, and that row as completed.

    Unless `accept_ties`, a row within the rounding tolerance of the boundary does not count.
    """
    goal, is_candidate = question.goal, np.ones(len(points), bool)
    if (constraints := question.constraints) is not None:
        points = constraints.recompute_derived(points)
        is_candidate = constraints.contains(points)
    indices = np.flatnonzero(is_candidate)
    scores, error = core.compute_scores(points[indices])
    margins = goal.compute_margins(scores)
    error_bounds = goal.rounding_tolerance + 2 * error.max(axis=1, initial=0)
    accept_ties = accept_ties or goal.nonlinear is not None
    for index, margin, bound in zip(indices.tolist(), margins, error_bounds, strict=True):
        point = points[index]
        is_possible = margin > bound or (accept_ties and margin >= -bound)
        if is_possible and question.is_feasible(point) and (margin > bound or goal.accepts(point)):
            return index, point
    return None


def _search_coordinate(
    core: Core, question: Question, point: Point, feature: int, deadline: Deadline
) -> Point:
    """Probe from the anchor towards `point`, then refine the gap before the first solution."""
    reference_value, constraints = question.anchor[feature], question.constraints
    steps = None if constraints is None else constraints.steps
    sign = np.sign(point[feature] - reference_value)
    cell_starts, is_integer = (
        get_cell_endpoints(core, feature, sign)[0],
        core.cells.integral[feature],
    )
    near, far = sign * reference_value, sign * point[feature]
    # Under a tight budget the move is known to be needed; otherwise try reverting it first.
    probes = np.array([near] if question.budget is None else [])
    while not deadline.expired:
        is_continuous = False
        if not len(probes):
            probes = cell_starts[(near < cell_starts) & (cell_starts < far)]
            probes = probes[:: len(probes) // _PROBE_COUNT + 1]
        if not len(probes) and is_sloped(core, question, feature, sign * near):
            is_continuous = not is_integer
            if is_integer or far - near > _RELATIVE_PRECISION * (far - sign * reference_value):
                probes = np.linspace(near, far, _PROBE_COUNT)
                probes = np.unique(np.round(probes)) if is_integer else probes
                probes = probes[(near < probes) & (probes < far)]
        if not len(probes):
            break
        points = np.tile(point, (len(probes), 1))
        points[:, feature] = sign * probes
        points = points if steps is None else steps.round_outward(points)
        solution = find_first_solution(core, question, points, accept_ties=not is_continuous)
        index = len(probes) if solution is None else solution[0]
        near = probes[index - 1] if index else near
        if solution is not None:
            far, point = probes[index], solution[1]
        probes = probes[:0]
    return point


def get_cell_endpoints(core: Core, feature: int, sign: float) -> tuple[Floats, Floats]:
    """Return the first and last value of each cell of a feature, times `sign` and ascending."""
    cells = core.cells
    span = slice(cells.start[feature], cells.start[feature + 1])
    low, high = np.sort(sign * cells.low[span]), np.sort(sign * cells.high[span])
    return (low, high) if sign > 0 else (high, low)


def is_sloped(core: Core, question: Question, feature: int, value: float) -> bool:
    """Whether the scores or the constraints can vary within the feature's cell at `value`."""
    if question.constraints is not None and feature in question.constraints.coupled_features:
        return True
    if not isinstance(core, Network):
        return False
    start, end = core.cells.start[feature : feature + 2]
    return bool(
        core.value_column[start + np.count_nonzero(core.cells.high[start:end] < value)] >= 0
    )
