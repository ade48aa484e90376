"""Coordinate ascent on level 2, the primal heuristic of the forest search."""

import numpy as np

from ....runtime.arrays import Ints
from ....runtime.jit.inline import subroutine
from .bounding import evaluate_margin, evaluate_tests
from .layout import ForestStack, to_int64

_MAX_SWEEPS = 6
_MAX_WORK = 3_000_000


@subroutine
def run_coordinate_ascent(stack: ForestStack, start_cells: Ints) -> bool:
    """Maximise the margin from `start_cells` of level 1. Return whether `solution` was set.

    Coupled features keep the values of `complete_candidate`.
    """
    cells, depth = stack.cells, to_int64(2)
    start, end = to_int64(stack.levels[1].groups), to_int64(stack.levels[2].groups)
    _select_start_cells(stack, start_cells)
    used_budget = stack.levels[2].used_budget
    total_distance = stack.levels[2].fixed_distance + stack.coupled_distance
    work_limit = stack.work + _MAX_WORK
    for g in range(start, end):
        group = stack.groups[g]
        if group.anchor_cell >= 0 and group.choice != group.anchor_cell:
            if used_budget + group.cost > stack.budget:
                group.choice = group.anchor_cell
            else:
                used_budget += group.cost
        total_distance += 0.0 if group.is_coupled else cells[group.choice].distance
    best, stalled_count = -np.inf, 0
    for iteration in range(_MAX_SWEEPS * (end - start)):
        if stalled_count == end - start or stack.work > work_limit:
            break
        g = start + (iteration + work_limit) % (end - start)
        group, stalled_count = stack.groups[g], stalled_count + 1
        change_cost = group.cost if group.anchor_cell >= 0 else 0
        used_budget -= change_cost * (group.choice != group.anchor_cell)
        total_distance -= cells[group.choice].distance
        if used_budget + change_cost <= stack.budget and not group.is_coupled:
            _scan_feature(stack, g)
            choice = group.choice
            for c in range(group.start, group.end):
                if (
                    cells[c].margin > cells[choice].margin
                    and total_distance + cells[c].distance < stack.max_distance
                ):
                    choice = c
            group.choice = choice
            if cells[choice].margin > best + 1e-12 * stack.scale:
                best, stalled_count = cells[choice].margin, 1
        used_budget += change_cost * (group.choice != group.anchor_cell)
        total_distance += cells[group.choice].distance
        if best > stack.accept_threshold:
            break
    evaluate_tests(stack, depth)
    return bool(
        evaluate_margin(stack, depth) > stack.accept_threshold
        and _reduce_distance(stack) < stack.max_distance
    )


@subroutine
def _reduce_distance(stack: ForestStack) -> float:
    """Move each feature to its nearest cell that keeps the goal. Set `solution` and `distance`."""
    cells, depth = stack.cells, to_int64(2)
    for feature in range(len(stack.solution)):
        stack.solution[feature] = stack.candidate[feature]
    stack.distance = stack.levels[2].fixed_distance + stack.coupled_distance
    work_limit = stack.work + _MAX_WORK
    for g in range(stack.levels[1].groups, stack.levels[2].groups):
        group = stack.groups[g]
        if group.is_coupled:
            continue
        if group.choice != group.anchor_cell and stack.work < work_limit:
            _scan_feature(stack, to_int64(g))
            previous_choice = group.choice
            for c in range(group.start, group.end):
                gap = cells[group.choice].distance - cells[c].distance
                is_nearer = gap > 0 or (gap == 0 and c == group.anchor_cell)
                if is_nearer and cells[c].margin > stack.accept_threshold:
                    group.choice = c
            evaluate_tests(stack, depth)
            # The margins of `_scan_feature` have a larger rounding error.
            if not evaluate_margin(stack, depth) > stack.accept_threshold:
                group.choice = previous_choice
        stack.solution[group.feature] = cells[group.choice].source_cell
        stack.distance += cells[group.choice].distance
    return float(stack.distance)


@subroutine
def _select_start_cells(stack: ForestStack, start_cells: Ints) -> None:
    for g in range(stack.levels[1].groups, stack.levels[2].groups):
        group = stack.groups[g]
        group.choice = min(
            max(stack.cells[start_cells[group.feature]].next_index, group.start), group.end - 1
        )


@subroutine
def _scan_feature(stack: ForestStack, g: int) -> None:
    """Set the `margin` of each cell of group `g`, with the other groups at their `choice`."""
    nodes, cells, group = stack.nodes, stack.cells, stack.groups[g]
    n_leaves, n_rows = stack.margins.shape
    evaluate_tests(stack, to_int64(2))
    steps = to_int64(stack.levels[2].tests - stack.levels[1].tests)
    for row in range(n_rows):
        for c in range(group.start, group.end):
            cells[c].gain = 0.0
        for r in range(stack.levels[1].roots, stack.levels[2].roots):
            low, previous = group.start, 0.0
            while low < group.end:
                node_index, high = stack.roots[r].node, group.end
                while node_index >= n_leaves:
                    node = nodes[node_index]
                    test = stack.tests[stack.slots[node.slot].test]
                    side = test.side != 0
                    if test.group == g:
                        side = False
                        for e in range(test.start, test.end):
                            edge = stack.edges[e].cell
                            side ^= edge <= low
                            high = min(high, edge) if edge > low else high
                    node_index = node.high if side else node.low
                    steps += 1
                cells[low].gain += stack.margins[node_index, row] - previous
                low, previous = high, stack.margins[node_index, row]
        total = stack.rows[2, row].base
        for c in range(group.start, group.end):
            total += cells[c].gain
            cells[c].margin = min(cells[c].margin, total) if row else total
    stack.work += steps
