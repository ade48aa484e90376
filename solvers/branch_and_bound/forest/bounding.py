"""An upper bound on a level's margin by Lagrangian relaxation, optimised by subgradient descent.

The relaxed constraint is that a tree takes one side of a test only if the feature's cell is on
that side. Each tree then selects its best path and each feature its best cell independently. Any
non-negative multipliers give a valid bound, and each level inherits its parent's.
"""

import numpy as np

from ....models.exact import ROUNDOFF
from ....runtime.jit.inline import subroutine
from .layout import ForestStack, to_int64

_MIN_ROW_WEIGHT = 1e-3
_MOMENTUM = 0.6


@subroutine
def aggregate_rows(stack: ForestStack, depth: int) -> None:
    """Set each leaf's `value` to the sum of its margins times the rows' weights."""
    parent, level = stack.levels[depth - 1], stack.levels[depth]
    n_leaves, n_rows = stack.margins.shape
    for u in range(parent.nodes, level.nodes):
        for leaf in (stack.nodes[u].low, stack.nodes[u].high):
            if leaf < n_leaves:
                value = 0.0
                for row in range(n_rows):
                    value += stack.rows[depth, row].weight * stack.margins[leaf, row]
                stack.nodes[leaf].value = value


@subroutine
def solve_relaxation(stack: ForestStack, depth: int, step: float) -> float:
    """Move the multipliers by `step`, and return the bound minus `reject_threshold`.

    Set each group's `choice` to its best cell, and remove cells by reduced-cost fixing.
    """
    parent, level = stack.levels[depth - 1], stack.levels[depth]
    nodes, slots, cells = stack.nodes, stack.slots, stack.cells
    bound, magnitude = 0.0, 0.0
    for s in range(parent.slots, level.slots):
        slot = slots[s]
        low_multiplier = max(0.0, slot.low_multiplier + step * slot.low_direction)
        high_multiplier = max(0.0, slot.high_multiplier + step * slot.high_direction)
        slot.low_multiplier, slot.high_multiplier = low_multiplier, high_multiplier
        stack.tests[slot.test].weight += high_multiplier - low_multiplier
        bound += low_multiplier
        magnitude += low_multiplier + high_multiplier
    for u in range(parent.nodes, level.nodes):
        node = nodes[u]
        low = nodes[node.low].value - slots[node.slot].low_multiplier
        high = nodes[node.high].value - slots[node.slot].high_multiplier
        node.value, node.side = max(low, high), high > low
    for r in range(parent.roots, level.roots):
        bound += nodes[stack.roots[r].node].value
    for row in range(stack.margins.shape[1]):
        bound += stack.rows[depth, row].weight * stack.rows[depth, row].base

    for c in range(parent.cells, level.cells):
        cells[c].gain = 0.0
    for t in range(parent.tests, level.tests):
        test = stack.tests[t]
        weight, test.weight = test.weight, 0.0
        for e in range(test.start, test.end):
            cells[stack.edges[e].cell].gain += weight
            weight = -weight
    distance_multiplier = level.distance_multiplier / stack.max_distance
    bound += level.distance_multiplier - distance_multiplier * level.fixed_distance
    for g in range(parent.groups, level.groups):
        group = stack.groups[g]
        cumulative_gain, best_gain, choice = 0.0, -np.inf, group.start
        for c in range(group.start, group.end):
            cell = cells[c]
            cumulative_gain += cell.gain
            gain = (
                cumulative_gain - distance_multiplier * cell.distance
                if cell.child_mask
                else -np.inf
            )
            cell.gain = gain
            if gain > best_gain or (gain == best_gain and cell.distance < cells[choice].distance):
                best_gain, choice = gain, c
        group.best_gain, group.choice = best_gain, choice
    budget_multiplier = _apply_budget(stack, depth)
    budget_term = budget_multiplier * (stack.budget - level.used_budget)
    for g in range(parent.groups, level.groups):
        bound += stack.groups[g].best_gain
    terms = level.nodes + level.edges + level.cells - parent.nodes - parent.edges - parent.cells
    magnitude = 4 * (magnitude + level.distance_multiplier + budget_term) + stack.scale
    excess = bound + budget_term + 4 * (terms + 8) * ROUNDOFF * magnitude - stack.reject_threshold
    for g in range(parent.groups, level.groups):
        group = stack.groups[g]
        change_cost = budget_multiplier * group.cost if group.anchor_cell >= 0 else 0.0
        for c in range(group.start, group.end):
            if (
                cells[c].gain - (0.0 if c == group.anchor_cell else change_cost) + excess
                < group.best_gain
            ):
                cells[c].child_mask = 0
    return float(excess)


@subroutine
def _apply_budget(stack: ForestStack, depth: int) -> float:
    """Solve the fractional knapsack over the changes, and return the budget's multiplier."""
    parent, level, groups = stack.levels[depth - 1], stack.levels[depth], stack.groups
    remaining_budget, requested_cost = stack.budget - level.used_budget, 0
    for g in range(parent.groups, level.groups):
        group = groups[g]
        group.gain_ratio = 0.0
        if group.anchor_cell >= 0 and group.cost and group.choice != group.anchor_cell:
            if stack.cells[group.anchor_cell].child_mask:
                group.gain_ratio = (
                    group.best_gain - stack.cells[group.anchor_cell].gain
                ) / group.cost
                requested_cost += group.cost
            else:  # the feature must change
                group.gain_ratio = -1.0
                remaining_budget -= group.cost
    if remaining_budget < 0:
        groups[parent.groups].best_gain = -np.inf
        return 0.0
    if requested_cost <= remaining_budget:
        return 0.0
    multiplier = 0.0
    while remaining_budget >= 0:
        best, multiplier = to_int64(parent.groups), 0.0
        for g in range(parent.groups, level.groups):
            if groups[g].gain_ratio > multiplier:
                best, multiplier = to_int64(g), groups[g].gain_ratio
        if multiplier == 0:
            break
        remaining_budget -= groups[best].cost
        if remaining_budget >= 0:
            groups[best].gain_ratio = -1.0
    for g in range(parent.groups, level.groups):
        group = groups[g]
        if group.gain_ratio < 0:
            group.best_gain -= multiplier * group.cost
        elif group.anchor_cell >= 0 and group.cost and group.choice != group.anchor_cell:
            group.best_gain, group.choice = stack.cells[group.anchor_cell].gain, group.anchor_cell
    return multiplier


@subroutine
def evaluate_tests(stack: ForestStack, depth: int) -> None:
    """Set each test's `side` from its group's `choice`."""
    for t in range(stack.levels[depth - 1].tests, stack.levels[depth].tests):
        test = stack.tests[t]
        choice, side = stack.groups[test.group].choice, 0
        for e in range(test.start, test.end):
            side ^= stack.edges[e].cell <= choice
        test.side = side


@subroutine
def evaluate_margin(stack: ForestStack, depth: int) -> float:
    """Return the smallest row margin of the leaves that the tests' `side` selects."""
    nodes, rows = stack.nodes, stack.rows
    n_leaves, n_rows = stack.margins.shape
    for row in range(n_rows):
        rows[depth, row].total = rows[depth, row].base
    for r in range(stack.levels[depth - 1].roots, stack.levels[depth].roots):
        node_index = stack.roots[r].node
        while node_index >= n_leaves:
            node = nodes[node_index]
            node_index = node.high if stack.tests[stack.slots[node.slot].test].side else node.low
        for row in range(n_rows):
            rows[depth, row].total += stack.margins[node_index, row]
    worst = np.inf
    for row in range(n_rows):
        worst = min(worst, rows[depth, row].total)
    return worst


@subroutine
def compute_subgradient(stack: ForestStack, depth: int) -> float:
    """Update the multipliers' direction with momentum, and return its squared norm."""
    parent, level = stack.levels[depth - 1], stack.levels[depth]
    nodes, slots, rows = stack.nodes, stack.slots, stack.rows
    n_leaves, n_rows = stack.margins.shape
    for row in range(n_rows):
        rows[depth, row].total = rows[depth, row].base
    conflict_penalty = stack.root_excess / stack.levels[2].roots * 2
    for r in range(parent.roots, level.roots):
        node_index = stack.roots[r].node
        while node_index >= n_leaves:
            node = nodes[node_index]
            slot = slots[node.slot]
            test = stack.tests[slot.test]
            slot.taken_sides = 1 + node.side
            test.conflict += slot.high_multiplier if node.side else slot.low_multiplier
            test.conflict += conflict_penalty * (test.side != node.side)
            node_index = node.high if node.side else node.low
        if n_rows > 1:
            for row in range(n_rows):
                rows[depth, row].total += stack.margins[node_index, row]
    squared_norm = 0.0
    for s in range(parent.slots, level.slots):
        slot = slots[s]
        side = stack.tests[slot.test].side
        low_direction = _MOMENTUM * slot.low_direction + ((slot.taken_sides & 1) - (side ^ 1))
        high_direction = _MOMENTUM * slot.high_direction + (
            (slot.taken_sides >> 1) - to_int64(side)
        )
        low_direction = low_direction if (slot.low_multiplier > 0) | (low_direction > 0) else 0.0
        high_direction = (
            high_direction if (slot.high_multiplier > 0) | (high_direction > 0) else 0.0
        )
        slot.low_direction, slot.high_direction, slot.taken_sides = low_direction, high_direction, 0
        squared_norm += low_direction * low_direction + high_direction * high_direction
    return squared_norm


@subroutine
def update_row_weights(stack: ForestStack, depth: int) -> None:
    """Increase the weights of the rows with the smallest margins in the relaxation's solution."""
    rows, n_rows = stack.rows, stack.margins.shape[1]
    min_total, max_total, total = np.inf, -np.inf, 0.0
    for row in range(n_rows):
        min_total = min(min_total, rows[depth, row].total)
        max_total = max(max_total, rows[depth, row].total)
    total_range = max(max_total - min_total, abs(min_total), 1e-300)
    for row in range(n_rows):
        entry = rows[depth, row]
        entry.weight = max(
            _MIN_ROW_WEIGHT, entry.weight * (1 - (entry.total - min_total) / total_range / 2)
        )
        total += entry.weight
    for row in range(n_rows):
        rows[depth, row].weight /= total
