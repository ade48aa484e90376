"""The points of a node as perturbations of a base point.

For every kind of feature, the first layer is `base_preactivations + fractions @ deltas`, where
the fractions of one feature's moves are non-negative and sum to at most 1.
"""

import numpy as np

from ...models.exact import UNDERFLOW
from ...runtime.arrays import Floats
from ...runtime.jit.inline import subroutine
from ...runtime.jit.pointer import as_ints, offset_pointer
from ...runtime.jit.simd import (
    LANES,
    SimdArray,
    SimdVector,
    as_simd,
    broadcast,
    reduce_sum,
    select_positive,
    simd_max,
    simd_min,
)
from .state import MAX_RANKED, CrownState, FeatureStatus

_BISECTION_STEPS = 16


@subroutine
def bind_node(crown: CrownState, buffer: Floats) -> None:
    """Point `crown.node` at `buffer`, which holds `node.size` aligned floats."""
    network, node = crown.network, crown.node
    cells = (network.n_cells + LANES - 1) // LANES * LANES
    node.remaining_budget = buffer
    node.lower = offset_pointer(buffer, LANES)
    node.upper = offset_pointer(node.lower, network.n_neurons)
    node.low = offset_pointer(node.upper, network.n_neurons)
    node.high = offset_pointer(node.low, cells)
    node.status = as_ints(offset_pointer(node.high, cells))


@subroutine
def add_cell(
    crown: CrownState, preactivations: SimdArray, cell: int, flag: float, value: float
) -> None:
    """Add to `preactivations` the effect of `flag` and `value` in the input columns of `cell`."""
    network = crown.network
    width = network.layer_start[1]
    flags = as_simd(offset_pointer(network.weights, network.flag_row[cell] * width))
    values = as_simd(offset_pointer(network.weights, network.value_row[cell] * width))
    for block in range(width // LANES):
        preactivations[block] += flags[block] * flag + values[block] * value


@subroutine
def init_root_node(crown: CrownState) -> None:
    """Set the bound node to the question's whole region, with infinite neuron bounds."""
    network, query, node = crown.network, crown.query, crown.node
    width = network.layer_start[1]
    preactivations = as_simd(query.anchor_preactivations)
    magnitudes = as_simd(crown.relus.rounding_error)
    for block in range(width // LANES):
        preactivations[block] = as_simd(network.bias)[block]
        magnitudes[block] = abs(preactivations[block])
    node.remaining_budget[0] = query.budget
    for feature in range(network.n_features):
        anchor, endpoint_count = query.anchor[feature], 0
        query.anchor_cell[feature] = network.cell_start[feature]
        query.anchor_value[feature] = anchor if anchor == anchor else 0.0
        for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
            low, high = network.cell_low[cell], network.cell_high[cell]
            if low <= anchor <= high or (low != low and anchor != anchor):
                query.anchor_cell[feature] = cell
            if low != low:
                low, high = 0.0, 0.0 if query.region_missing[feature] else -1.0
            else:
                low = max(query.region_low[feature], low)
                high = min(query.region_high[feature], high)
                if network.integral[feature]:
                    low, high = np.ceil(low), np.floor(high)
            if not low <= high:
                node.low[cell], node.high[cell] = np.inf, -np.inf
                continue
            if network.value_row[cell] == network.zero_row and not query.is_constrained[feature]:
                # The cell's values are equivalent.
                low = high = min(max(query.anchor_value[feature], low), high)
            node.low[cell], node.high[cell] = low, high
            endpoint_count += 1 if low == high else 2
            flags = as_simd(offset_pointer(network.weights, network.flag_row[cell] * width))
            values = as_simd(offset_pointer(network.weights, network.value_row[cell] * width))
            for block in range(width // LANES):
                magnitudes[block] += abs(flags[block]) + abs(values[block]) * max(-low, high)
        add_cell(
            crown, preactivations, query.anchor_cell[feature], 1.0, query.anchor_value[feature]
        )
        is_free_of_cost = (query.budget == np.inf) | (query.costs[feature] == 0)
        status = FeatureStatus.COST_CHARGED if is_free_of_cost else FeatureStatus.COST_PENDING
        node.status[feature] = FeatureStatus.FIXED if endpoint_count < 2 else status
    total_magnitude = 1.0
    for block in range(width // LANES):
        total_magnitude += reduce_sum(magnitudes[block])
    query.underflow = total_magnitude * network.growth * UNDERFLOW
    for block in range(width // LANES):
        magnitudes[block] = magnitudes[block] * network.roundoff + query.underflow
    for block in range(network.n_neurons // LANES):
        as_simd(node.lower)[block] = broadcast(-np.inf)
        as_simd(node.upper)[block] = broadcast(np.inf)
    crown.work += network.n_cells * (20 + width // 2)


@subroutine
def enumerate_moves(crown: CrownState) -> int:
    """Fill `crown.moves` for the bound node, which must not be empty. Return the move count."""
    network, query, node, moves = crown.network, crown.query, crown.node, crown.moves
    width, remaining_budget = network.layer_start[1], node.remaining_budget[0]
    block_count = width // LANES
    base_preactivations = as_simd(moves.base_preactivations)
    status = node.status
    low = node.low
    high = node.high
    for block in range(block_count):
        base_preactivations[block] = as_simd(query.anchor_preactivations)[block]
    moves.delta_size = width if remaining_budget == np.inf else width + network.n_neurons
    n_free = n_moves = 0
    total_cost, min_cost, max_cost = 0.0, np.inf, 0.0
    for feature in range(network.n_features):
        if status[feature] == FeatureStatus.FIXED:
            continue
        cost = query.costs[feature] if status[feature] == FeatureStatus.COST_PENDING else 0.0
        base, value = query.anchor_cell[feature], query.anchor_value[feature]
        if cost > remaining_budget:
            status[feature] = FeatureStatus.FIXED
            continue
        is_endpoint = query.moves_from_anchor or value == low[base] or value == high[base]
        if cost == 0 and not (is_endpoint and low[base] <= value <= high[base]):
            add_cell(crown, base_preactivations, base, -1.0, -value)
            base = network.cell_start[feature]
            while low[base] > high[base]:
                base += 1
            value = high[base] if high[base] < value else low[base]
            add_cell(crown, base_preactivations, base, 1.0, value)
        moves.base_cell[feature], moves.base_value[feature] = base, value
        moves.start[n_free] = n_moves
        base_flags = as_simd(offset_pointer(network.weights, network.flag_row[base] * width))
        base_values = as_simd(offset_pointer(network.weights, network.value_row[base] * width))
        for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
            for side in range((low[cell] <= high[cell]) + (low[cell] < high[cell])):
                end = high[cell] if side else low[cell]
                if cell == base and end == value:
                    continue
                delta = as_simd(offset_pointer(moves.deltas, n_moves * moves.delta_size))
                if cell == base:
                    for block in range(block_count):
                        delta[block] = base_values[block] * (end - value)
                else:
                    for block in range(block_count):
                        delta[block] = -base_flags[block] - base_values[block] * value
                    add_cell(crown, delta, cell, 1.0, end)
                moves.cell[n_moves], moves.value[n_moves] = cell, end
                n_moves += 1
        if n_moves > moves.start[n_free]:
            moves.features[n_free], moves.costs[n_free] = feature, cost
            n_free += 1
            if cost:
                total_cost = total_cost + cost
                min_cost = min(min_cost, cost)
                max_cost = max(max_cost, cost)
        elif cost:
            status[feature] = FeatureStatus.FIXED
    moves.n_free, moves.start[n_free] = n_free, n_moves
    moves.is_budgeted = total_cost > remaining_budget
    max_changes = np.floor(remaining_budget / min_cost)
    has_equal_costs = min_cost == max_cost and not query.is_fractional
    is_ranked = moves.is_budgeted and has_equal_costs and max_changes <= MAX_RANKED
    moves.n_ranked = int(max_changes) if is_ranked else 0
    crown.work += 100 + 2 * network.n_features + n_moves * (20 + block_count)
    return n_moves


@subroutine
def maximize_linear_form(
    crown: CrownState, gains: SimdArray, stride: int, sign: float
) -> SimdVector:
    """Bound the node's maximum of the form with the coefficients `sign * gains[move * stride]`.

    Under a budget this is the LP bound of a knapsack problem.
    """
    node, moves, forms = crown.node, crown.moves, crown.forms
    best = forms.best_gains
    costs = moves.costs
    move_start = moves.start
    ranking = crown.workspace.ranking
    is_budgeted, n_ranked, n_free = moves.is_budgeted, moves.n_ranked, moves.n_free
    total = max_gain_ratio = broadcast(0.0)
    for rank in range(n_ranked + 1):
        ranking[rank] = total
    unit_cost = 1.0
    for free_index in range(n_free):
        gain = simd_max(gains[move_start[free_index] * stride] * sign, 0.0)
        for move in range(move_start[free_index] + 1, move_start[free_index + 1]):
            gain = simd_max(gains[move * stride] * sign, gain)
        best[free_index] = gain
        if not is_budgeted or costs[free_index] == 0:
            total += gain
        elif n_ranked:
            unit_cost = costs[free_index]
            for rank in range(n_ranked + 1):
                ranked_gain = ranking[rank]
                ranking[rank], gain = simd_max(ranked_gain, gain), simd_min(ranked_gain, gain)
        else:
            max_gain_ratio = simd_max(gain / costs[free_index], max_gain_ratio)
    forms.budget_multipliers[0] = forms.budget_multipliers[1] = max_gain_ratio
    crown.work += 20 + n_free * (4 + 2 * n_ranked)
    if n_ranked:
        for rank in range(n_ranked):
            total += ranking[rank]
        forms.budget_multipliers[0] = ranking[n_ranked - 1] / unit_cost
        forms.budget_multipliers[1] = ranking[n_ranked] / unit_cost
    elif is_budgeted:
        # Any multiplier gives a bound. Bisect for the one at which the budget is exhausted.
        multiplier, lower_multiplier = max_gain_ratio, broadcast(0.0)
        for _ in range(_BISECTION_STEPS):
            middle = (lower_multiplier + multiplier) * 0.5
            excess_cost = broadcast(-node.remaining_budget[0])
            for free_index in range(n_free):
                excess_cost += select_positive(
                    best[free_index] - middle * costs[free_index], costs[free_index], 0
                )
            lower_multiplier = select_positive(excess_cost, middle, lower_multiplier)
            multiplier = select_positive(excess_cost, multiplier, middle)
        total = multiplier * node.remaining_budget[0]
        for free_index in range(n_free):
            total += simd_max(best[free_index] - multiplier * costs[free_index], 0.0)
        forms.budget_multipliers[0] = forms.budget_multipliers[1] = multiplier
        crown.work += 3 * _BISECTION_STEPS * n_free
    return total * (1 + crown.network.roundoff)
