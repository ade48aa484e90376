"""The nearest feasible point of a box, by depth-first branch and bound with bisection."""

import numpy as np

from ....runtime.jit.inline import subroutine
from .metric import PackedMetric, compute_term
from .packing import MAX_BOXES, PackedConstraints
from .propagation import Box, IntervalRecord, propagate_constraints, round_to_grid

_MAX_NODES = 100_000
_PRECISE_NODES = 300
_INITIAL_GAP, _FINAL_GAP = 1e-9, 5e-5
"""The relative optimality gap on real variables, before and after `_PRECISE_NODES` nodes."""


@subroutine
def get_nearest_value(interval: IntervalRecord, anchor: float) -> float:
    if interval.missing and (anchor != anchor or interval.low > interval.high):
        return np.nan
    return float(min(max(anchor if anchor == anchor else 0.0, interval.low), interval.high))


@subroutine
def _bound_distance(constraints: PackedConstraints, metric: PackedMetric, box: Box) -> float:
    distance = 0.0
    for variable in range(len(box)):
        feature = constraints.features[variable]
        value = get_nearest_value(box[variable], constraints.anchor[feature])
        distance += compute_term(metric, feature, value)
    return distance


@subroutine
def _store_nearest_point(constraints: PackedConstraints, box: Box) -> None:
    for variable in range(len(box)):
        anchor = constraints.anchor[constraints.features[variable]]
        constraints.values[variable] = get_nearest_value(box[variable], anchor)


@subroutine
def _is_corner_feasible(constraints: PackedConstraints, box: Box) -> bool:
    """Set `corner` to the nearest point of `box`, with the derived variables recomputed."""
    corner = constraints.corner
    for variable in range(len(box)):
        corner[variable] = box[variable]
        if constraints.definition[variable] < 0 and not box[variable].missing:
            anchor = constraints.anchor[constraints.features[variable]]
            corner[variable].low = corner[variable].high = get_nearest_value(box[variable], anchor)
    return propagate_constraints(constraints, corner)


@subroutine
def _select_variable(
    constraints: PackedConstraints, metric: PackedMetric, box: Box, constraint: int
) -> int:
    """Return the widest source variable, preferably one of `constraint`, or -1 if all are fixed."""
    best, best_priority, best_width = -1, -1, 0.0
    for variable in range(len(box)):
        interval = box[variable]
        if constraints.definition[variable] < 0 and interval.low < interval.high:
            weight = metric.weights[constraints.features[variable]]
            priority = 2 * constraints.involves[constraint, variable] + (weight < 0)
            width = (interval.high - interval.low) * (abs(weight) + 1e-100)
            if priority > best_priority or (priority == best_priority and width > best_width):
                best, best_priority, best_width = variable, priority, width
    return best


@subroutine
def _has_real_variable(constraints: PackedConstraints, box: Box) -> bool:
    for variable in range(len(box)):
        feature = constraints.features[variable]
        is_discrete = constraints.integral[feature] or constraints.step_numerators[feature] > 0
        is_source = constraints.definition[variable] < 0
        if is_source and not is_discrete and box[variable].low < box[variable].high:
            return True
    return False


@subroutine
def find_nearest_point(
    constraints: PackedConstraints, metric: PackedMetric, offset: float, cutoff: float
) -> float:
    """Search `boxes[0]`, in which each variable is either missing or numeric.

    Store the nearest feasible point in `values`, and return `offset` plus its distance, or infinity
    if that is not below `cutoff`. With an infinite `cutoff`, any feasible point may be returned. At
    the node limit, the result is the box's nearest point, which is a relaxed solution.
    """
    boxes, bounds = constraints.boxes, constraints.bounds
    if not propagate_constraints(constraints, boxes[0]):
        return np.inf
    bounds[0] = root_bound = offset + _bound_distance(constraints, metric, boxes[0])
    for variable in range(boxes.shape[1]):
        boxes[1, variable] = boxes[0, variable]
    best, top, first_violated = np.inf, 1, -1
    bounds[1], has_real = root_bound, _has_real_variable(constraints, boxes[0])
    for node in range(_MAX_NODES):
        gap = has_real * (_INITIAL_GAP if node < _PRECISE_NODES else _FINAL_GAP)
        limit = min(best, cutoff) * (1 - gap * (node > 0))
        while top and not bounds[top] < limit:
            top -= 1
        if top == 0 or (cutoff == np.inf and best < np.inf and node > _PRECISE_NODES):
            constraints.violated = max(first_violated, 0)
            return best
        box = boxes[top]
        if _is_corner_feasible(constraints, box):
            best = bounds[top]
            _store_nearest_point(constraints, constraints.corner)
            continue
        first_violated = constraints.violated if node == 0 else first_violated
        variable = _select_variable(constraints, metric, box, constraints.violated)
        if variable < 0:
            top -= 1
            continue
        if top + 1 == MAX_BOXES:
            break
        top, best = _bisect_box(constraints, metric, top, variable, offset, best, cutoff)
    if cutoff == np.inf and best < np.inf:
        return best
    _store_nearest_point(constraints, boxes[0])
    return float(root_bound)


@subroutine
def _bisect_box(
    constraints: PackedConstraints,
    metric: PackedMetric,
    top: int,
    variable: int,
    offset: float,
    best: float,
    cutoff: float,
) -> tuple[int, float]:
    """Replace `boxes[top]` by its halves, with the nearer on top. Return `top` and `best`."""
    boxes, bounds, feature = constraints.boxes, constraints.bounds, constraints.features[variable]
    lower, upper = boxes[top], boxes[top + 1]
    for other in range(len(lower)):
        upper[other] = lower[other]
    low, high = lower[variable].low, lower[variable].high
    middle = max(low, min(low / 2 + high / 2, np.nextafter(high, -np.inf)))
    lower[variable].high = round_to_grid(constraints, feature, middle, -1.0)
    upper[variable].low = round_to_grid(constraints, feature, np.nextafter(middle, np.inf), 1.0)
    for index in range(top, top + 2):
        box, bounds[index] = boxes[index], np.inf
        if box[variable].low <= box[variable].high and propagate_constraints(constraints, box):
            bounds[index] = offset + _bound_distance(constraints, metric, box)
    if bounds[top] < bounds[top + 1]:
        bounds[top], bounds[top + 1] = bounds[top + 1], bounds[top]
        for other in range(len(lower)):
            constraints.corner[other] = lower[other]
            lower[other] = upper[other]
            upper[other] = constraints.corner[other]
    # The farther half often has a feasible corner, which bounds the descent into the nearer.
    if bounds[top] < min(best, cutoff) and _is_corner_feasible(constraints, lower):
        best = bounds[top]
        _store_nearest_point(constraints, constraints.corner)
    return top + 1, best
