"""Primal heuristics: candidate points of a node, and the reduction of their distance."""

import numpy as np

from ....bounds.dense.evaluation import evaluate_margin, revert_redundant_changes
from ....bounds.dense.perturbations import add_cell
from ....bounds.dense.state import FeatureStatus
from ....runtime.jit.inline import subroutine
from ....runtime.jit.pointer import offset_pointer
from ....runtime.jit.simd import LANES, as_simd
from .state import WorkerState

_MAX_BISECTION_STEPS = 64


@subroutine
def compute_feature_distance(worker: WorkerState, feature: int, cell: int, value: float) -> float:
    """Return the distance of `value` in `cell` from the anchor, as `Oracle.closest` defines it."""
    crown = worker.crown
    network, query = crown.network, crown.query
    anchor_cell, anchor = query.anchor_cell[feature], query.anchor_value[feature]
    weight: float = worker.distance_weights[feature]
    if cell == anchor_cell and value == anchor:
        return 0.0
    if weight < 0 or np.isnan(network.cell_low[cell]) or np.isnan(network.cell_low[anchor_cell]):
        return abs(weight)
    return float(weight * abs(value - anchor))


@subroutine
def compute_move_distances(worker: WorkerState) -> None:
    crown = worker.crown
    moves = crown.moves
    worker.base_distance = 0.0
    for feature in range(crown.network.n_features):
        if crown.node.status[feature] != FeatureStatus.FIXED:
            worker.base_distance += compute_feature_distance(
                worker, feature, moves.base_cell[feature], moves.base_value[feature]
            )
    for free_index in range(moves.n_free):
        feature = moves.features[free_index]
        base = compute_feature_distance(
            worker, feature, moves.base_cell[feature], moves.base_value[feature]
        )
        for move in range(moves.start[free_index], moves.start[free_index + 1]):
            worker.move_distances[move] = (
                compute_feature_distance(worker, feature, moves.cell[move], moves.value[move])
                - base
            )


@subroutine
def _get_move_fraction(worker: WorkerState, free_index: int, move: int, use_center: int) -> float:
    """Return the fraction of `move` in the candidate. With `use_center`, reals go halfway."""
    crown = worker.crown
    moves = crown.moves
    feature, start = moves.features[free_index], moves.start[free_index]
    count = moves.start[free_index + 1] - start
    is_within_base_cell = (
        moves.cell[start] == moves.cell[start + count - 1] == moves.base_cell[feature]
    )
    if (
        use_center
        and is_within_base_cell
        and not crown.network.integral[feature]
        and not moves.costs[free_index]
    ):
        return float(0.5 / count + (count > 1) * 0.25)
    return 1.0 if move == worker.dual.best_moves[free_index] else 0.0


@subroutine
def evaluate_candidate(worker: WorkerState, disjunct: int, use_center: int) -> float:
    """Return the margin at `best_moves` or the centre, or minus infinity past `max_distance`."""
    crown = worker.crown
    moves = crown.moves
    block_count = crown.network.layer_start[1] // LANES
    values = as_simd(crown.point.preactivations)
    total_distance = worker.base_distance
    for block in range(block_count):
        values[block] = as_simd(moves.base_preactivations)[block]
    for free_index in range(moves.n_free):
        for move in range(moves.start[free_index], moves.start[free_index + 1]):
            fraction = (
                _get_move_fraction(worker, free_index, move, use_center)
                if use_center
                else move == worker.dual.best_moves[free_index]
            )
            if fraction:
                delta = as_simd(offset_pointer(moves.deltas, move * moves.delta_size))
                total_distance += fraction * worker.move_distances[move]
                for block in range(block_count):
                    values[block] += delta[block] * fraction
    if worker.distance_scale and total_distance > worker.max_distance:
        return -np.inf
    return evaluate_margin(crown, disjunct)


@subroutine
def load_candidate(worker: WorkerState, use_center: int) -> None:
    """Store the point of `evaluate_candidate` in `crown.point`."""
    crown = worker.crown
    query, node, moves, point = crown.query, crown.node, crown.moves, crown.point
    for feature in range(crown.network.n_features):
        is_fixed = node.status[feature] == FeatureStatus.FIXED
        point.cell[feature] = query.anchor_cell[feature] if is_fixed else moves.base_cell[feature]
        point.value[feature] = (
            query.anchor_value[feature] if is_fixed else moves.base_value[feature]
        )
    for free_index in range(moves.n_free):
        feature = moves.features[free_index]
        for move in range(moves.start[free_index], moves.start[free_index + 1]):
            fraction = _get_move_fraction(worker, free_index, move, use_center)
            if fraction == 1:
                point.cell[feature], point.value[feature] = (moves.cell[move], moves.value[move])
            elif fraction:
                cell = moves.cell[move]
                middle = node.low[cell] / 2 + node.high[cell] / 2
                point.value[feature] = min(max(middle, node.low[cell]), node.high[cell])


@subroutine
def reduce_distance(worker: WorkerState, margin: float) -> None:
    """Move a decisive solution towards the anchor. Without a distance limit, keep half its
    `margin`.
    """
    crown = worker.crown
    network, query, point = crown.network, crown.query, crown.point
    min_margin = query.tolerance + 4 * point.margin_error
    revert_redundant_changes(
        crown,
        max(min_margin, margin / 2)
        if worker.has_real_feature and not worker.distance_scale
        else min_margin,
    )
    for feature in range(network.n_features if worker.distance_scale else 0):
        cell, feasible = point.cell[feature], point.value[feature]
        low = max(network.cell_low[cell], query.region_low[feature])
        infeasible = min(max(query.anchor_value[feature], low), network.cell_high[cell])
        values, current = as_simd(point.preactivations), feasible
        for _ in range(_MAX_BISECTION_STEPS if network.value_row[cell] != network.zero_row else 0):
            middle = (
                np.floor(feasible / 2 + infeasible / 2)
                if network.integral[feature]
                else feasible / 2 + infeasible / 2
            )
            if not min(feasible, infeasible) < middle < max(feasible, infeasible):
                break
            add_cell(crown, values, cell, 0.0, middle - current)
            current = middle
            feasible, infeasible = (
                (middle, infeasible)
                if evaluate_margin(crown, -1) > min_margin
                else (feasible, middle)
            )
        add_cell(crown, values, cell, 0.0, feasible - current)
        point.value[feature] = feasible
