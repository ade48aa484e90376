"""Domain reduction: removes the values at which a linear upper bound is negative.

On Boolean features this is reduced-cost fixing, and on intervals it is input clipping.
"""

import numpy as np

from ....bounds.dense.state import CrownState, FeatureStatus
from ....runtime.jit.inline import subroutine
from ....runtime.jit.simd import (
    any_positive,
    broadcast,
    reduce_max,
    reduce_min,
    select_positive,
    simd_max,
    simd_min,
)
from .state import WorkerState


@subroutine
def reset_segments(worker: WorkerState) -> None:
    crown = worker.crown
    moves = crown.moves
    segments = worker.segments
    for free_index in range(moves.n_free):
        segments.allows_base[free_index] = 1
        base, start = moves.base_cell[moves.features[free_index]], moves.start[free_index]
        for move in range(start, moves.start[free_index + 1]):
            cell = moves.cell[move]
            is_second_endpoint = move > start and moves.cell[move - 1] == cell
            segments.source_move[move] = -1 if cell == base else move - is_second_endpoint
            segments.min_fraction[move], segments.max_fraction[move] = 0.0, 1.0


@subroutine
def clip_segments(worker: WorkerState) -> None:
    """Exclude the part of each segment on which some lane's bound is negative at every point."""
    crown = worker.crown
    moves, forms = crown.moves, crown.forms
    segments = worker.segments
    total = forms.totals[1]
    multiplier_in = forms.budget_multipliers[0]
    multiplier_out = forms.budget_multipliers[1]
    for free_index in range(moves.n_free):
        best, cost = forms.best_gains[free_index], moves.costs[free_index]
        if any_positive(best - multiplier_out * cost - total):
            segments.allows_base[free_index] = 0
        required_gain = simd_max(best, multiplier_in * cost) - total
        for move in range(moves.start[free_index], moves.start[free_index + 1]):
            source = segments.source_move[move]
            at_start = required_gain - (forms.gains[source] if source >= 0 else broadcast(0.0))
            at_end = required_gain - forms.gains[move]
            if not any_positive(simd_max(at_start, at_end)):
                continue
            if any_positive(simd_min(at_start, at_end)):
                segments.min_fraction[move] = 2.0
                continue
            crossing = at_start / (at_start - at_end)
            segments.min_fraction[move] = max(
                segments.min_fraction[move], reduce_max(select_positive(at_start, crossing, 0))
            )
            segments.max_fraction[move] = min(
                segments.max_fraction[move], reduce_min(select_positive(at_end, crossing, 1))
            )
    crown.work += 16 * moves.start[moves.n_free]


@subroutine
def measure_domain(crown: CrownState, feature: int) -> tuple[int, float]:
    """Return the number of non-empty cells of `feature`, and their total width."""
    network, node = crown.network, crown.node
    n_cells, width = 0, 0.0
    for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
        if node.low[cell] <= node.high[cell]:
            n_cells, width = n_cells + 1, width + (node.high[cell] - node.low[cell])
    return n_cells, width


@subroutine
def tighten_domain(worker: WorkerState) -> float:
    """Reduce the node to its `segments`. Return the estimated fraction left, 0 if empty."""
    crown = worker.crown
    network, query, node, moves = crown.network, crown.query, crown.node, crown.moves
    segments = worker.segments
    low, high, remaining = node.low, node.high, 0.0
    for free_index in range(moves.n_free):
        feature = moves.features[free_index]
        move_start = moves.start[free_index]
        move_end = moves.start[free_index + 1]
        is_unchanged = segments.allows_base[free_index] > 0
        for move in range(move_start, move_end):
            is_unchanged &= (segments.min_fraction[move] == 0) & (segments.max_fraction[move] == 1)
        if is_unchanged:
            remaining += 1
            continue
        base, base_value = moves.base_cell[feature], moves.base_value[feature]
        old_cells, old_width = measure_domain(crown, feature)
        for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
            low[cell], high[cell] = np.inf, -np.inf
        if segments.allows_base[free_index]:
            low[base] = high[base] = base_value
        elif moves.costs[free_index]:
            node.status[feature] = FeatureStatus.COST_CHARGED
            node.remaining_budget[0] -= moves.costs[free_index]
        for move in range(move_start, move_end):
            min_fraction, max_fraction = segments.min_fraction[move], segments.max_fraction[move]
            if min_fraction > max_fraction:
                continue
            source = segments.source_move[move]
            cell = moves.cell[move]
            end_value = moves.value[move]
            start_value = moves.value[source] if source >= 0 else base_value
            span = end_value - start_value
            first_value = start_value + span * min_fraction if min_fraction < 1 else end_value
            second_value = start_value + span * max_fraction if max_fraction < 1 else end_value
            new_low = max(min(first_value, second_value), min(start_value, end_value))
            new_high = min(max(first_value, second_value), max(start_value, end_value))
            if network.integral[feature]:
                new_low, new_high = np.ceil(new_low), np.floor(new_high)
            if new_low <= new_high:
                low[cell], high[cell] = min(low[cell], new_low), max(high[cell], new_high)
        n_cells, width = measure_domain(crown, feature)
        if n_cells == 0 or node.remaining_budget[0] < 0:
            return 0.0
        is_fixed = n_cells == 1 and width == 0
        kept_fraction = min(n_cells / old_cells, width / old_width if old_width else 1.0)
        remaining += 0.0 if is_fixed else kept_fraction
        anchor_cell, anchor = query.anchor_cell[feature], query.anchor_value[feature]
        if is_fixed and low[anchor_cell] == anchor == high[anchor_cell]:
            node.status[feature] = FeatureStatus.FIXED
    crown.work += 20 * moves.n_free
    return (remaining + 1e-9) / moves.n_free
