"""Constraints between features in the input-splitting search."""

import numpy as np

from ....bounds.dense.evaluation import evaluate_point
from ....bounds.dense.state import CrownState, FeatureStatus
from ....runtime.jit.inline import subroutine
from ..constraints.packing import PackedConstraints
from ..constraints.propagation import IntervalRecord, propagate_constraints, round_to_grid
from .state import WorkerState
from .tightening import measure_domain
from .witnesses import compute_feature_distance

_MAX_ROUNDS = 4
_MAX_BISECTION_STEPS = 32
_INTERIOR_OFFSET = 1e-12
"""Propagation rounds outward, so a clamped value moves this fraction of itself into the box."""


@subroutine
def _load_value(crown: CrownState, interval: IntervalRecord, cell: int, value: float) -> None:
    interval.missing = np.isnan(crown.network.cell_low[cell])
    interval.low = np.inf if interval.missing else value
    interval.high = -np.inf if interval.missing else value


@subroutine
def _load_hull(crown: CrownState, interval: IntervalRecord, feature: int) -> None:
    network, query, node = crown.network, crown.query, crown.node
    if node.status[feature] == FeatureStatus.FIXED:
        _load_value(crown, interval, query.anchor_cell[feature], query.anchor_value[feature])
        return
    interval.low, interval.high, interval.missing = np.inf, -np.inf, 0
    for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
        if node.low[cell] <= node.high[cell]:
            if np.isnan(network.cell_low[cell]):
                interval.missing = 1
            else:
                interval.low = min(interval.low, node.low[cell])
                interval.high = max(interval.high, node.high[cell])


@subroutine
def _clip_feature(crown: CrownState, constraints: PackedConstraints, feature: int) -> bool:
    """Clip `feature` to its steps and to `boxes[0]`. Return whether the node is still feasible."""
    network, query, node = crown.network, crown.query, crown.node
    variable, low, high, missing = constraints.variable_index[feature], -np.inf, np.inf, 1
    if variable >= 0:
        hull = constraints.boxes[0, variable]
        low, high, missing = hull.low, hull.high, hull.missing
    for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
        if np.isnan(network.cell_low[cell]):
            node.high[cell] = node.high[cell] if missing else -np.inf
        elif node.low[cell] <= node.high[cell]:
            node.low[cell] = round_to_grid(constraints, feature, max(node.low[cell], low), 1.0)
            node.high[cell] = round_to_grid(constraints, feature, min(node.high[cell], high), -1.0)
    cell, value = query.anchor_cell[feature], query.anchor_value[feature]
    is_pending = node.status[feature] == FeatureStatus.COST_PENDING
    if is_pending and not node.low[cell] <= value <= node.high[cell]:
        node.status[feature] = FeatureStatus.COST_CHARGED
        node.remaining_budget[0] -= query.costs[feature]
    return measure_domain(crown, feature)[0] > 0 and node.remaining_budget[0] >= 0


@subroutine
def propagate_node(crown: CrownState, constraints: PackedConstraints) -> bool:
    """Narrow the bound node by the constraints and the budget. Return `False` if it is empty."""
    query, node, box = crown.query, crown.node, constraints.boxes[0]
    for _ in range(_MAX_ROUNDS):
        remaining_budget = node.remaining_budget[0]
        for variable in range(len(box)):
            feature = constraints.features[variable]
            is_pending = node.status[feature] == FeatureStatus.COST_PENDING
            if is_pending and query.costs[feature] > remaining_budget:
                node.status[feature] = FeatureStatus.FIXED
            _load_hull(crown, box[variable], feature)
        if not propagate_constraints(constraints, box):
            return False
        for feature in range(crown.network.n_features):
            is_free = node.status[feature] != FeatureStatus.FIXED
            if is_free and query.is_constrained[feature]:  # noqa: SIM102
                if not _clip_feature(crown, constraints, feature):
                    return False
        if node.remaining_budget[0] == remaining_budget:
            break
    crown.work, constraints.work = crown.work + 10 * constraints.work, 0
    return True


@subroutine
def _set_value(crown: CrownState, feature: int, value: float) -> bool:
    """Set a feature of the point, and return whether a cell contains `value`."""
    network, point = crown.network, crown.point
    for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
        low = network.cell_low[cell]
        if low <= value <= network.cell_high[cell] or (low != low and value != value):
            point.cell[feature], point.value[feature] = cell, value if value == value else 0.0
            return True
    return False


@subroutine
def _is_at_anchor(crown: CrownState, feature: int) -> bool:
    query, point = crown.query, crown.point
    is_same_cell = point.cell[feature] == query.anchor_cell[feature]
    return bool(is_same_cell and point.value[feature] == query.anchor_value[feature])


@subroutine
def _store_box(crown: CrownState, constraints: PackedConstraints) -> bool:
    """Copy `boxes[0]`, which must be a single point, to the point."""
    for variable in range(len(constraints.features)):
        interval = constraints.boxes[0, variable]
        value = np.nan if interval.missing else interval.low
        if not _set_value(crown, constraints.features[variable], value):
            return False
    return True


@subroutine
def _clamp_value(
    constraints: PackedConstraints, feature: int, value: float, low: float, high: float
) -> float:
    """Return an allowed value in [low, high] near `value`."""
    if not low <= value <= high:
        is_discrete = constraints.integral[feature] or constraints.step_numerators[feature] > 0
        value = min(max(value, low), high)
        offset = 0.0 if is_discrete else min(high / 2 - low / 2, _INTERIOR_OFFSET * abs(value))
        value = min(max(value, low + offset), high - offset)
    return min(round_to_grid(constraints, feature, value, 1.0), high)


@subroutine
def repair_point(worker: WorkerState, constraints: PackedConstraints) -> bool:
    """Move the point to a feasible one of the node by diving. Return whether that succeeded.

    Diving fixes each source variable near its value, and propagates after each.
    """
    crown, box = worker.crown, constraints.boxes[0]
    node, point = crown.node, crown.point
    for feature in range(crown.network.n_features):
        if constraints.step_numerators[feature] and not _is_at_anchor(crown, feature):
            cell, value = point.cell[feature], point.value[feature]
            low, high = node.low[cell], node.high[cell]
            point.value[feature] = _clamp_value(constraints, feature, value, low, high)
    for variable in range(len(box)):
        feature = constraints.features[variable]
        is_source = constraints.definition[variable] < 0
        is_pending = node.status[feature] == FeatureStatus.COST_PENDING
        is_missing = np.isnan(crown.network.cell_low[point.cell[feature]])
        if is_source and (is_missing or (is_pending and _is_at_anchor(crown, feature))):
            _load_value(crown, box[variable], point.cell[feature], point.value[feature])
        else:
            _load_hull(crown, box[variable], feature)
            box[variable].missing &= not is_source
    is_feasible = propagate_constraints(constraints, box)
    for variable in range(len(box)):
        feature, interval = constraints.features[variable], box[variable]
        if is_feasible and constraints.definition[variable] < 0 and interval.low < interval.high:
            value = point.value[feature]
            value = _clamp_value(constraints, feature, value, interval.low, interval.high)
            interval.low = interval.high = value
            is_feasible = propagate_constraints(constraints, box)
    worker.violated = -1 if is_feasible else constraints.violated
    if not (is_feasible and _store_box(crown, constraints)):
        return False
    distance = 0.0
    for feature in range(crown.network.n_features if worker.distance_scale else 0):
        cell, value = point.cell[feature], point.value[feature]
        distance += compute_feature_distance(worker, feature, cell, value)
    return not worker.distance_scale or distance <= worker.max_distance


@subroutine
def _try_value(
    crown: CrownState, constraints: PackedConstraints, feature: int, value: float, min_margin: float
) -> bool:
    """Set `feature`, and the derived features. Return whether the point is then a solution."""
    query, point, box = crown.query, crown.point, constraints.boxes[0]
    if not _set_value(crown, feature, value):
        return False
    if constraints.variable_index[feature] >= 0:
        for variable in range(len(box)):
            other, interval = constraints.features[variable], box[variable]
            if constraints.definition[variable] < 0:
                _load_value(crown, interval, point.cell[other], point.value[other])
            elif query.region_low[other] == query.region_low[other]:
                interval.low, interval.high = query.region_low[other], query.region_high[other]
                interval.missing = query.region_missing[other]
            else:
                interval.low, interval.high, interval.missing = np.inf, -np.inf, 1
        if not (propagate_constraints(constraints, box) and _store_box(crown, constraints)):
            return False
    return evaluate_point(crown) > min_margin


@subroutine
def reduce_constrained_distance(worker: WorkerState, constraints: PackedConstraints) -> None:
    """Move each source feature of a solution to the anchor, or towards it by bisection."""
    crown = worker.crown
    query, point = crown.query, crown.point
    min_margin = query.tolerance + 4 * point.margin_error
    for feature in range(crown.network.n_features):
        variable = constraints.variable_index[feature]
        if _is_at_anchor(crown, feature) or (
            variable >= 0 and constraints.definition[variable] >= 0
        ):
            continue
        is_missing = np.isnan(crown.network.cell_low[point.cell[feature]])
        feasible, infeasible = np.nan if is_missing else point.value[feature], query.anchor[feature]
        sign = 1.0 if feasible > infeasible else -1.0
        is_on_grid = round_to_grid(constraints, feature, infeasible, sign) == infeasible
        if is_on_grid and _try_value(crown, constraints, feature, infeasible, min_margin):
            continue
        for _ in range(_MAX_BISECTION_STEPS if worker.distance_scale else 0):
            middle = round_to_grid(constraints, feature, feasible / 2 + infeasible / 2, sign)
            if not sign * infeasible < sign * middle < sign * feasible:
                break
            if _try_value(crown, constraints, feature, middle, min_margin):
                feasible = middle
            else:
                infeasible = middle
        _try_value(crown, constraints, feature, feasible, min_margin)


@subroutine
def select_coupled_feature(worker: WorkerState, constraints: PackedConstraints) -> int:
    """Return the index in `moves.features` of a feature that should be split first, or -1.

    That is the widest source of a constraint that `repair_point` violated, or else a source with a
    pending cost of a derived feature, which is free of cost and so weakens the bound.
    """
    crown = worker.crown
    query, moves = crown.query, crown.moves
    best_index, best_score = -1, 0.0
    for free_index in range(moves.n_free):
        feature = moves.features[free_index]
        variable, status = constraints.variable_index[feature], crown.node.status[feature]
        if variable < 0 or status == FeatureStatus.FIXED or constraints.definition[variable] >= 0:
            continue
        score, is_pending = 0.0, status == FeatureStatus.COST_PENDING
        if worker.violated >= 0 and constraints.involves[worker.violated, variable]:
            n_cells, width = measure_domain(crown, feature)
            region_width = query.region_high[feature] - query.region_low[feature]
            score = 2.0 * is_pending + (n_cells > 1) + (width / region_width if width else 0.0)
        elif is_pending:
            for derived in range(len(constraints.definition)):
                constraint = constraints.definition[derived]
                if constraint >= 0 and constraints.involves[constraint, variable]:
                    score = 1.0
        if score > best_score:
            best_index, best_score = free_index, score
    return best_index
