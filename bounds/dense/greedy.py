"""Gradient-guided greedy search for a cheap solution, which changes one feature per step."""

import math

import numpy as np

from ...runtime.arrays import Floats
from ...runtime.jit.cache import kernel
from ...runtime.jit.inline import subroutine
from ...runtime.jit.pointer import as_floats, offset_pointer
from ...runtime.jit.simd import LANES, as_simd, broadcast, reduce_sum
from .evaluation import (
    compute_row_margin,
    evaluate_margin,
    evaluate_point,
    revert_redundant_changes,
)
from .perturbations import bind_node, enumerate_moves, init_root_node
from .state import CrownState

_SHORTLIST_SIZE = 6
"""The number of moves with the best gradient that are evaluated on the network."""
_MAX_WORK = 100_000_000


@kernel(_nrt=False)
def run_greedy_search(crown: CrownState, best_point: Floats, margins: Floats) -> float:
    """Store the cheapest decisive solution found in `best_point`. Return its cost, or infinity.

    `margins` is scratch memory with one element per disjunct.
    """
    network, query, point = crown.network, crown.query, crown.point
    bind_node(crown, crown.node.buffer)
    query.budget = min(query.budget, 1e300)  # any budget makes the moves start from the anchor
    init_root_node(crown)
    enumerate_moves(crown)
    best_cost, work_limit = np.inf, crown.work + _MAX_WORK // network.cycles_per_work
    for disjunct in range(query.n_disjuncts):
        for block in range(network.layer_start[1] // LANES):
            as_simd(point.preactivations)[block] = as_simd(query.anchor_preactivations)[block]
        margins[disjunct] = evaluate_margin(crown, disjunct) if crown.work < work_limit else -np.inf
    for _ in range(query.n_disjuncts):
        best_disjunct = 0
        for disjunct in range(query.n_disjuncts):
            best_disjunct = (
                disjunct if margins[disjunct] > margins[best_disjunct] else best_disjunct
            )
        if margins[best_disjunct] == -np.inf or crown.work > work_limit:
            break
        margins[best_disjunct] = -np.inf
        if not _ascend_margin(crown, best_disjunct, min(query.budget, best_cost - 1), work_limit):
            continue
        evaluate_point(crown)
        revert_redundant_changes(crown, query.tolerance + 2 * point.margin_error)
        if evaluate_point(crown) > query.tolerance + point.margin_error:
            cost = 0.0
            for feature in range(network.n_features):
                same_cell = point.cell[feature] == query.anchor_cell[feature]
                if not (same_cell and point.value[feature] == query.anchor_value[feature]):
                    cost += query.costs[feature]
            if cost < best_cost and cost <= query.budget:
                best_cost = cost
                for feature in range(network.n_features):
                    best_point[feature] = point.coordinates[feature]
    return best_cost


@subroutine
def _ascend_margin(crown: CrownState, disjunct: int, budget: float, work_limit: int) -> bool:
    network, query, moves = crown.network, crown.query, crown.moves
    forms, point, workspace = crown.forms, crown.point, crown.workspace
    block_count = network.layer_start[1] // LANES
    values = as_simd(point.preactivations)
    current_values = as_simd(workspace.preactivations)
    rates, used = as_floats(forms.gains), as_floats(forms.best_gains)
    for feature in range(network.n_features):
        point.cell[feature] = query.anchor_cell[feature]
        point.value[feature] = query.anchor_value[feature]
    for free_index in range(moves.n_free):
        used[free_index] = 0.0
    for block in range(block_count):
        current_values[block] = as_simd(query.anchor_preactivations)[block]
    while crown.work < work_limit:
        for block in range(block_count):
            values[block] = current_values[block]
        margin = evaluate_margin(crown, disjunct)
        if margin > query.tolerance or budget < 1:
            return bool(margin > query.tolerance)
        violation = _compute_violation(crown, disjunct)
        _backpropagate_violation(crown, disjunct)
        for free_index in range(moves.n_free):
            allowed = not used[free_index] and moves.costs[free_index] <= budget
            for move in range(moves.start[free_index], moves.start[free_index + 1]):
                delta = as_simd(offset_pointer(moves.deltas, move * moves.delta_size))
                gain = broadcast(0.0)
                for block in range(block_count):
                    gain += delta[block] * as_simd(workspace.gradient)[block]
                rates[move] = reduce_sum(gain) / moves.costs[free_index] if allowed else -np.inf
        best_rate, best_move, best_index = 0.0, -1, -1
        for _ in range(_SHORTLIST_SIZE):
            steepest, steepest_move, steepest_index = -np.inf, -1, -1
            for free_index in range(moves.n_free):
                for move in range(moves.start[free_index], moves.start[free_index + 1]):
                    if rates[move] > steepest:
                        steepest, steepest_move, steepest_index = rates[move], move, free_index
            if steepest_move < 0:
                break
            rates[steepest_move] = -np.inf
            for block in range(block_count):
                values[block] = (
                    current_values[block]
                    + as_simd(offset_pointer(moves.deltas, steepest_move * moves.delta_size))[block]
                )
            trial_margin = evaluate_margin(crown, disjunct)
            rate = (violation - _compute_violation(crown, disjunct)) / moves.costs[steepest_index]
            rate = (
                np.inf
                if trial_margin > query.tolerance and moves.costs[steepest_index] == 1
                else rate
            )
            if rate > best_rate:
                best_rate, best_move, best_index = rate, steepest_move, steepest_index
        if best_move < 0:
            break
        for block in range(block_count):
            current_values[block] += as_simd(
                offset_pointer(moves.deltas, best_move * moves.delta_size)
            )[block]
        feature, used[best_index] = moves.features[best_index], 1.0
        point.cell[feature], point.value[feature] = (moves.cell[best_move], moves.value[best_move])
        budget -= moves.costs[best_index]
        crown.work += moves.start[moves.n_free] * (20 + block_count)
    return False


@subroutine
def _compute_violation(crown: CrownState, disjunct: int) -> float:
    """Return the Euclidean norm of the rows' violations. The worst row alone causes oscillation."""
    query = crown.query
    squares = 0.0
    for row in range(query.goal_start[disjunct], query.goal_start[disjunct + 1]):
        row_violation = max(query.tolerance - compute_row_margin(crown, row), 0.0)
        squares += row_violation * row_violation
    return math.sqrt(squares)


@subroutine
def _backpropagate_violation(crown: CrownState, disjunct: int) -> None:
    """Store the violation's descent direction for each preactivation in `workspace.gradient`."""
    network, query = crown.network, crown.query
    gradient, start = crown.workspace.gradient, network.layer_start[network.n_layers - 1]
    for neuron in range(start, network.n_neurons):
        gradient[neuron] = 0.0
    for row in range(query.goal_start[disjunct], query.goal_start[disjunct + 1]):
        row_violation = max(query.tolerance + query.underflow - compute_row_margin(crown, row), 0.0)
        for output in range(network.n_neurons - start):
            gradient[start + output] += (
                row_violation * query.goal_weights[row * (network.n_neurons - start) + output]
            )
    for layer in range(network.n_layers - 1, -1, -1):
        start, end = network.layer_start[layer], network.layer_start[layer + 1]
        for neuron in range(start, end):
            if crown.point.preactivations[neuron] <= network.output_floor[neuron]:
                gradient[neuron] = 0.0
            elif end < network.n_neurons:
                width = network.layer_start[layer + 2] - end
                row = as_simd(
                    offset_pointer(
                        network.weights, network.weight_start[layer + 1] + (neuron - start) * width
                    )
                )
                total = broadcast(0.0)
                for block in range(width // LANES):
                    total += row[block] * as_simd(offset_pointer(gradient, end))[block]
                gradient[neuron] = reduce_sum(total)
                crown.work += 8 + width // LANES
