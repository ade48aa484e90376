"""Minimum sufficient reasons of a network as a multidimensional knapsack problem.

Let s be the mask of the free features. An attack strategy targets one disjunct of the goal, and
has at most one move per feature, which it makes if that feature is free. CROWN gives a lower
bound on its margin that is linear in s. A reason keeps every margin below 0, so each strategy
gives a constraint `item_weights @ s <= capacity`. For Lagrange multipliers `λ >= 0`,

    sum(s) <= λ @ capacity + sum(max(0, 1 - λ @ item_weights))

One constraint replaces exponentially many sets of the implicit hitting set algorithm.
"""

from enum import IntEnum

import numpy as np

from ...bounds.dense.crown import back_substitute, propagate_bounds
from ...bounds.dense.evaluation import evaluate_margin
from ...bounds.dense.perturbations import bind_node, enumerate_moves, init_root_node
from ...bounds.dense.state import CrownState, FeatureStatus
from ...runtime.arrays import Floats, Ints
from ...runtime.jit.cache import kernel
from ...runtime.jit.inline import subroutine
from ...runtime.jit.pointer import as_floats, offset_pointer
from ...runtime.jit.simd import LANES, as_simd, broadcast, reduce_sum, select_positive, simd_max
from ...runtime.jit.status import KernelStatus
from ...runtime.jit.struct import Struct

_SUBGRADIENT_STEPS = 20
_SLOPE_SMOOTHING = 0.3
"""The weight of the latest phases in the exponential moving average of a strategy's slopes."""
_TOLERANCE = 1e-6
"""In features. The capacities include the rounding error that grows with the multipliers."""


class Decision(IntEnum):
    """Whether a feature is in the reason (`FIXED`) or outside it (`FREE`)."""

    UNDECIDED = 0
    FIXED = 1
    FREE = 2


class KnapsackState(Struct):
    crown: CrownState
    root_node: Floats
    """The `Node` buffer of the whole region."""
    move_start: Ints
    """Per feature, the start of its moves from the anchor."""
    move_cell: Ints
    move_value: Floats
    deltas: Floats

    n_strategies: int
    target_disjunct: Ints
    slopes: Floats
    """Per strategy and neuron, the fraction of recent attacks in which it was active."""

    depth: int
    max_size: int
    node_count: int
    decisions: Ints
    """A `Decision` per depth and feature. Depths below the top are the open branches."""
    multipliers: Floats
    """Per depth and strategy."""

    n_open: int
    open_features: Ints
    free_fraction: Floats
    """Per feature, its value in the latest fractional solution."""
    stride: int
    """The number of features, padded to a multiple of `LANES`."""
    n_binding: int
    binding: Ints
    item_weights: Floats
    """Per binding strategy and open feature."""
    capacity: Floats
    excess: Floats
    gradient: Floats
    feature_weights: Floats
    reduced_weights: Floats
    best_reduced_weights: Floats
    mean_solution: Floats


@kernel(_nrt=False)
def init_search(state: KnapsackState) -> None:
    """Enumerate all moves from the anchor, and initialise `root_node`."""
    crown = state.crown
    query, node = crown.query, crown.node
    bind_node(crown, node.buffer)
    query.budget = crown.network.n_features + 1.0  # with a budget, all moves start at the anchor
    init_root_node(crown)
    enumerate_moves(crown)
    query.budget = np.inf
    bind_node(crown, state.root_node)
    init_root_node(crown)
    bind_node(crown, node.buffer)


@subroutine
def _select_moves(state: KnapsackState, strategy: int, decisions: Ints) -> None:
    """Restrict the node to each feature's best move under the linearisation of `strategy`."""
    crown, gradient = state.crown, state.gradient
    network, query, node = crown.network, crown.query, crown.node
    slopes = offset_pointer(state.slopes, strategy * network.n_neurons)
    output_start = network.layer_start[network.n_layers - 1]
    row = offset_pointer(
        query.goal_weights, state.target_disjunct[strategy] * (network.n_neurons - output_start)
    )
    for output in range(network.n_neurons - output_start):
        gradient[output_start + output] = row[output] * slopes[output_start + output]
    for layer in range(network.n_layers - 1, 0, -1):
        previous_start, start = network.layer_start[layer - 1], network.layer_start[layer]
        width = network.layer_start[layer + 1] - start
        for source in range(network.layer_width[layer - 1]):
            weights = offset_pointer(network.weights, network.weight_start[layer] + source * width)
            gradient[previous_start + source] = slopes[previous_start + source] * _dot_product(
                weights, offset_pointer(gradient, start), width
            )
    buffer = as_simd(node.buffer)
    root_buffer = as_simd(state.root_node)
    width = network.layer_start[1]
    for block in range(node.size // LANES):
        buffer[block] = root_buffer[block]
    for feature in range(network.n_features):
        best, best_gain = -1, 0.0
        if decisions[feature] != Decision.FIXED:
            for move in range(state.move_start[feature], state.move_start[feature + 1]):
                gain = _dot_product(offset_pointer(state.deltas, move * width), gradient, width)
                best, best_gain = (move, gain) if gain > best_gain else (best, best_gain)
        if best < 0:
            node.status[feature] = FeatureStatus.FIXED
            continue
        for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
            node.low[cell], node.high[cell] = np.inf, -np.inf
        if decisions[feature] == Decision.UNDECIDED:
            node.low[query.anchor_cell[feature]] = node.high[query.anchor_cell[feature]] = (
                query.anchor_value[feature]
            )
        cell, value = state.move_cell[best], state.move_value[best]
        node.low[cell], node.high[cell] = min(node.low[cell], value), max(node.high[cell], value)
    crown.work += network.weight_start[network.n_layers] // 2


@subroutine
def _dot_product(left: Floats, right: Floats, count: int) -> float:
    total = broadcast(0.0)
    for block in range(count // LANES):
        total += as_simd(left)[block] * as_simd(right)[block]
    product: float = reduce_sum(total)
    return product


@subroutine
def _update_slopes(state: KnapsackState, strategy: int) -> None:
    """Evaluate the network on the fractional solution, and average its phases into `slopes`."""
    crown, block_count = state.crown, state.crown.network.layer_start[1] // LANES
    network, moves = crown.network, crown.moves
    values = as_simd(crown.point.preactivations)
    slopes = as_simd(offset_pointer(state.slopes, strategy * network.n_neurons))
    for block in range(block_count):
        values[block] = as_simd(moves.base_preactivations)[block]
    for move in range(moves.n_free):
        delta = as_simd(offset_pointer(moves.deltas, move * moves.delta_size))
        fraction = state.free_fraction[moves.features[move]]
        for block in range(block_count):
            values[block] += delta[block] * fraction
    evaluate_margin(crown, state.target_disjunct[strategy])
    for block in range(network.n_neurons // LANES):
        is_active = select_positive(values[block] - as_simd(network.output_floor)[block], 1.0, 0.0)
        slopes[block] += (is_active - slopes[block]) * _SLOPE_SMOOTHING


@subroutine
def _add_knapsack_constraint(state: KnapsackState, strategy: int, decisions: Ints) -> None:
    """Compute the constraint of `strategy` over the open features, and keep it if it can bind."""
    crown = state.crown
    network, query, node = crown.network, crown.query, crown.node
    moves, forms = crown.moves, crown.forms
    _select_moves(state, strategy, decisions)
    enumerate_moves(crown)
    _update_slopes(state, strategy)
    propagate_bounds(crown, 0)
    slopes = offset_pointer(state.slopes, strategy * network.n_neurons)
    output_start = network.layer_start[network.n_layers - 1]
    for neuron in range(network.n_neurons):
        if node.lower[neuron] < network.output_floor[neuron] < node.upper[neuron]:
            crown.relus.lower_slope[neuron] = broadcast(min(max(slopes[neuron], 0.0), 1.0))
    row = offset_pointer(
        query.goal_weights, state.target_disjunct[strategy] * (network.n_neurons - output_start)
    )
    for output in range(network.n_neurons - output_start):
        forms.coefficients[output_start + output] = broadcast(-row[output])
    forms.totals[0] = broadcast(
        query.tolerance - query.goal_offsets[state.target_disjunct[strategy]]
    )
    back_substitute(crown, network.n_layers - 1, forms.gains)
    for item in range(state.n_open):
        state.feature_weights[state.open_features[item]] = 0.0
    for move in range(moves.n_free):
        state.feature_weights[moves.features[move]] = -as_floats(offset_pointer(forms.gains, move))[
            0
        ]
    item_weights = offset_pointer(state.item_weights, state.n_binding * state.stride)
    capacity = as_floats(forms.totals)[0]
    max_weight, magnitude = 0.0, abs(capacity)
    for item in range(state.n_open):
        item_weights[item] = state.feature_weights[state.open_features[item]]
        max_weight = max_weight + max(item_weights[item], 0.0)
        magnitude = magnitude + abs(item_weights[item])
    for item in range(state.n_open, (state.n_open + LANES - 1) // LANES * LANES):
        item_weights[item] = 0.0
    capacity += magnitude * network.roundoff * state.n_strategies
    if max_weight > capacity:
        state.binding[state.n_binding], state.capacity[state.n_binding] = strategy, capacity
        state.n_binding += 1


@subroutine
def _optimize_dual_bound(state: KnapsackState, multipliers: Floats, min_free_count: int) -> float:
    """Minimise the Lagrangian bound on the number of free features by subgradient descent."""
    block_count = (state.n_open + LANES - 1) // LANES
    reduced_weight = as_simd(state.reduced_weights)
    best_reduced_weight = as_simd(state.best_reduced_weights)
    mean = as_simd(state.mean_solution)
    best, step_factor = np.inf, 1.0
    for step in range(_SUBGRADIENT_STEPS):
        bound, gains = float(state.n_open - block_count * LANES), broadcast(0.0)
        for block in range(block_count):
            reduced_weight[block] = broadcast(0.0)
        for constraint in range(state.n_binding):
            multiplier = multipliers[state.binding[constraint]]
            item_weights = as_simd(offset_pointer(state.item_weights, constraint * state.stride))
            bound += multiplier * state.capacity[constraint]
            for block in range(block_count if multiplier > 0 else 0):
                reduced_weight[block] += item_weights[block] * multiplier
        for block in range(block_count):
            gains += simd_max(1.0 - reduced_weight[block], 0.0)
            packed = select_positive(1.0 - reduced_weight[block], 1.0, 0.0)
            mean[block] += (packed - mean[block]) * (0.2 if step else 1.0)
        bound += reduce_sum(gains)
        if bound < best:
            best = bound
            for block in range(block_count):
                best_reduced_weight[block] = reduced_weight[block]
            if best < min_free_count - _TOLERANCE:
                break
        else:
            step_factor *= 0.7
        norm = 0.0
        for constraint in range(state.n_binding):
            item_weights = as_simd(offset_pointer(state.item_weights, constraint * state.stride))
            used = broadcast(0.0)
            for block in range(block_count):
                used += select_positive(1.0 - reduced_weight[block], item_weights[block], 0.0)
            excess = reduce_sum(used) - state.capacity[constraint]
            state.excess[constraint] = (
                excess if excess > 0 or multipliers[state.binding[constraint]] > 0 else 0.0
            )
            norm += state.excess[constraint] * state.excess[constraint]
        if not 1e-200 < norm < np.inf:
            break
        step_size = step_factor * min(bound - min_free_count + 0.3, 3.0) / norm
        for constraint in range(state.n_binding):
            multipliers[state.binding[constraint]] = max(
                0.0, multipliers[state.binding[constraint]] + step_size * state.excess[constraint]
            )
    state.crown.work += 4 * _SUBGRADIENT_STEPS * block_count * (state.n_binding + 2)
    return best


@kernel(_nrt=False)
def explore_nodes(state: KnapsackState, work: int) -> KernelStatus:
    """Search for about `work` cycles for at most `max_size` features that block every strategy."""
    crown, n = state.crown, state.crown.network.n_features
    crown.work = 0
    while crown.work < work:
        if state.depth < 0:
            return KernelStatus.EXHAUSTED
        state.node_count += 1
        decisions = offset_pointer(state.decisions, state.depth * n)
        multipliers = offset_pointer(state.multipliers, state.depth * state.n_strategies)
        state.n_open, remaining_size = 0, state.max_size
        for feature in range(n):
            remaining_size -= decisions[feature] == Decision.FIXED
            state.open_features[state.n_open] = feature
            state.n_open += decisions[feature] == Decision.UNDECIDED
        if remaining_size < 0:
            state.depth -= 1
            continue
        if remaining_size == 0:
            for item in range(state.n_open):
                decisions[state.open_features[item]] = Decision.FREE
            state.n_open = 0
        state.n_binding = 0
        for strategy in range(state.n_strategies):
            _add_knapsack_constraint(state, strategy, decisions)
        if state.n_open == 0:
            if state.n_binding == 0:
                return KernelStatus.FOUND
            state.depth -= 1
            continue
        min_free_count = state.n_open - remaining_size
        gap = _optimize_dual_bound(state, multipliers, min_free_count) - min_free_count + _TOLERANCE
        if gap < 0:
            state.depth -= 1
            continue
        decided_count, branch, max_weight = 0, -1, -np.inf
        for item in range(state.n_open):
            feature, reduced_weight = state.open_features[item], state.best_reduced_weights[item]
            state.free_fraction[feature] = state.mean_solution[item]
            if abs(1.0 - reduced_weight) > gap:
                decisions[feature] = Decision.FREE if reduced_weight < 1 else Decision.FIXED
                decided_count += 1
            elif branch < 0 or reduced_weight > max_weight:
                branch, max_weight = feature, reduced_weight
        if branch < 0 or 4 * decided_count > state.n_open:
            continue
        for feature in range(n):
            decisions[n + feature] = decisions[feature]
        for strategy in range(state.n_strategies):
            multipliers[state.n_strategies + strategy] = multipliers[strategy]
        decisions[branch] = Decision.FREE if max_weight >= 1 else Decision.FIXED
        decisions[n + branch] = Decision.FIXED if max_weight >= 1 else Decision.FREE
        state.depth += 1
    return KernelStatus.PAUSED
