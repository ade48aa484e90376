"""Builds the next level: the forest restricted to the cells of one child."""

import numpy as np

from ....runtime.arrays import Bools
from ....runtime.jit.inline import subroutine
from ....runtime.jit.struct import RecordVector
from ..constraints.packing import PackedConstraints
from .coupling import copy_intervals, mark_boundaries, propagate_child
from .layout import ForestStack, TreeNode, to_int64

_LOW, _HIGH, _BOTH = 0, 1, 2


@subroutine
def restrict_forest(
    stack: ForestStack, constraints: PackedConstraints | None, depth: int, child_bit: int
) -> bool:
    """Build level `depth + 1` from the cells with `child_bit`. Return `False` if it is empty."""
    if constraints is not None:  # noqa: SIM102 (Numba prunes only a plain test)
        if not propagate_child(stack, constraints, depth, child_bit):
            return False
    if not _filter_cells(stack, depth, child_bit):
        return False
    if constraints is not None:
        mark_boundaries(stack, depth)
    _resolve_tests(stack, depth)
    _mark_reachable_nodes(stack, depth)
    _copy_nodes(stack, depth)
    _merge_cells(stack, depth)
    if constraints is not None:
        copy_intervals(stack, constraints, depth)
    return True


@subroutine
def _filter_cells(stack: ForestStack, depth: int, child_bit: int) -> bool:
    """Set `rank` to the running count of the child's cells within the budget and distance limit."""
    parent, level, child = stack.levels[depth - 1], stack.levels[depth], stack.levels[depth + 1]
    cells = stack.cells
    used_budget, total_distance = level.used_budget, level.fixed_distance
    for g in range(parent.groups, level.groups):
        group = stack.groups[g]
        min_distance = np.inf
        for c in range(group.start, group.end):
            if cells[c].child_mask & child_bit:
                min_distance = min(min_distance, cells[c].distance)
        group.min_distance = min_distance
        total_distance += min_distance
        if group.anchor_cell >= 0 and not cells[group.anchor_cell].child_mask & child_bit:
            used_budget += group.cost
    if used_budget > stack.budget or not total_distance < stack.max_distance:
        return False
    child.used_budget = used_budget
    child.fixed_distance = level.fixed_distance
    child.distance_multiplier = level.distance_multiplier
    rank = 0
    for g in range(parent.groups, level.groups):
        group = stack.groups[g]
        has_anchor_cell = (
            group.anchor_cell >= 0 and cells[group.anchor_cell].child_mask & child_bit != 0
        )
        is_fixed = has_anchor_cell and group.cost > stack.budget - used_budget
        other_distance = total_distance - group.min_distance
        for c in range(group.start, group.end):
            cell = cells[c]
            cell.rank, cell.is_boundary = rank, False
            is_within_limit = (
                cell.distance + other_distance < stack.max_distance
                or cell.distance == group.min_distance
            )
            rank += (
                cell.child_mask & child_bit != 0
                and is_within_limit
                and (c == group.anchor_cell or not is_fixed)
            )
    cells[level.cells].rank = rank
    return True


@subroutine
def _resolve_tests(stack: ForestStack, depth: int) -> None:
    """Set each test's `open_sides`, the anchor's `side`, and the other side's `change_cost`."""
    parent, level, cells = stack.levels[depth - 1], stack.levels[depth], stack.cells
    for t in range(parent.tests, level.tests):
        test = stack.tests[t]
        group = stack.groups[test.group]
        end_rank = to_int64(cells[group.end].rank)
        high, sign, side = 0, 1, 0
        for e in range(test.start, test.end):
            edge = stack.edges[e].cell
            high += sign * (end_rank - cells[edge].rank)
            side ^= edge <= group.anchor_cell
            sign = -sign
        test.open_sides = (
            _LOW if high == 0 else _HIGH if high == end_rank - cells[group.start].rank else _BOTH
        )
        has_anchor_cell = (
            group.anchor_cell >= 0
            and cells[group.anchor_cell + 1].rank > cells[group.anchor_cell].rank
        )
        test.side = side
        test.change_cost = group.cost if has_anchor_cell else 0
        test.next_index = -1


@subroutine
def _mark_reachable_nodes(stack: ForestStack, depth: int) -> None:
    """Mark the nodes, and their sides, that a point within the budget can reach."""
    parent, level, nodes = stack.levels[depth - 1], stack.levels[depth], stack.nodes
    remaining_budget = stack.budget - stack.levels[depth + 1].used_budget
    for r in range(parent.roots, level.roots):
        _mark_node(stack.reached, nodes, stack.roots[r].node, to_int64(0), np.uint64(0))
    for u in range(to_int64(level.nodes) - 1, to_int64(parent.nodes) - 1, -1):
        if not stack.reached[u]:
            continue
        node = nodes[u]
        slot = stack.slots[node.slot]
        test = stack.tests[slot.test]
        slot.next_index, node.side = -1, test.open_sides
        anchor_side = test.side if test.open_sides == _BOTH else test.open_sides
        if test.open_sides == _BOTH:
            # Features that share a bit are charged once, which only underestimates the path cost.
            bit = np.uint64(1) << np.uint64(test.group & 63)
            path_cost = node.path_cost + (0 if node.charged_mask & bit else test.change_cost)
            if path_cost > remaining_budget:
                node.side = anchor_side
            else:
                _mark_node(
                    stack.reached,
                    nodes,
                    node.low if anchor_side else node.high,
                    path_cost,
                    node.charged_mask | bit,
                )
        _mark_node(
            stack.reached,
            nodes,
            node.high if anchor_side else node.low,
            node.path_cost,
            node.charged_mask,
        )


@subroutine
def _mark_node(
    reached: Bools, nodes: RecordVector[TreeNode], u: int, path_cost: int, charged_mask: np.uint64
) -> None:
    node = nodes[u]
    if reached[u]:
        path_cost, charged_mask = min(path_cost, node.path_cost), charged_mask | node.charged_mask
    node.path_cost, node.charged_mask, reached[u] = path_cost, charged_mask, True


@subroutine
def _copy_nodes(stack: ForestStack, depth: int) -> None:
    """Copy the nodes with two distinct children, and add trees reduced to a leaf to the `rows`."""
    parent, level, child = stack.levels[depth - 1], stack.levels[depth], stack.levels[depth + 1]
    nodes, slots, tests = stack.nodes, stack.slots, stack.tests
    n_nodes, n_slots, n_tests = to_int64(level.nodes), to_int64(level.slots), to_int64(level.tests)
    for u in range(parent.nodes, level.nodes):
        if not stack.reached[u]:
            continue
        node, stack.reached[u] = nodes[u], False
        low = nodes[node.high if node.side == _HIGH else node.low].next_index
        high = nodes[node.low if node.side == _LOW else node.high].next_index
        if low == high:
            node.next_index = low
            continue
        slot = slots[node.slot]
        if slot.next_index < 0:
            test = tests[slot.test]
            if test.next_index < 0:
                test.next_index = n_tests
                n_tests += 1
            copy = slots[n_slots]
            copy.test = test.next_index
            copy.low_multiplier = slot.low_multiplier
            copy.high_multiplier = slot.high_multiplier
            copy.low_direction = slot.low_direction
            copy.high_direction = slot.high_direction
            copy.taken_sides = 0
            slot.next_index = n_slots
            n_slots += 1
        new = nodes[n_nodes]
        new.low, new.high, new.slot = low, high, slot.next_index
        node.next_index = n_nodes
        n_nodes += 1
    child.nodes, child.slots, child.tests, child.roots = n_nodes, n_slots, n_tests, level.roots
    n_leaves, n_rows = stack.margins.shape
    for row in range(n_rows):
        stack.rows[depth + 1, row].base = stack.rows[depth, row].base
        stack.rows[depth + 1, row].weight = stack.rows[depth, row].weight
    for r in range(parent.roots, level.roots):
        root = nodes[stack.roots[r].node].next_index
        if root < n_leaves:
            for row in range(n_rows):
                stack.rows[depth + 1, row].base += stack.margins[root, row]
        else:
            stack.roots[child.roots].node = root
            child.roots += 1


@subroutine
def _merge_cells(stack: ForestStack, depth: int) -> None:
    """Merge the cells that no remaining test separates, and fix features with one cell left."""
    parent, level, child = stack.levels[depth - 1], stack.levels[depth], stack.levels[depth + 1]
    cells, edges, groups = stack.cells, stack.edges, stack.groups
    for t in range(parent.tests, level.tests):
        test = stack.tests[t]
        if test.next_index >= 0:
            for e in range(test.start, test.end):
                cells[edges[e].cell].is_boundary = True
    n_cells, n_groups = to_int64(level.cells), to_int64(level.groups)
    for g in range(parent.groups, level.groups):
        group = groups[g]
        start, anchor_cell, is_boundary = n_cells, -1, True
        for c in range(group.start, group.end):
            cell = cells[c]
            is_boundary |= cell.is_boundary != 0
            cell.next_index = n_cells if is_boundary else n_cells - 1
            if cells[c + 1].rank == cell.rank:
                continue
            merged = cells[cell.next_index]
            if is_boundary or c == group.anchor_cell or cell.distance < merged.distance:
                merged.source_cell = cell.source_cell
                merged.distance = cell.distance
                merged.child_mask = 3
            anchor_cell = to_int64(cell.next_index) if c == group.anchor_cell else anchor_cell
            n_cells, is_boundary = n_cells + is_boundary, False
        if n_cells == start + 1 and not group.is_coupled:
            stack.candidate[group.feature] = cells[start].source_cell
            child.fixed_distance += cells[start].distance
            n_cells = start
            continue
        new = groups[n_groups]
        new.feature, new.cost, new.anchor_cell = group.feature, group.cost, anchor_cell
        new.start, new.end, group.next_index = start, n_cells, n_groups
        new.is_coupled = group.is_coupled
        n_groups += 1
    n_edges = to_int64(level.edges)
    for t in range(parent.tests, level.tests):
        test = stack.tests[t]
        if test.next_index < 0:
            continue
        copy = stack.tests[test.next_index]
        copy.group, copy.start = groups[test.group].next_index, n_edges
        for e in range(test.start, test.end):
            edge = cells[edges[e].cell].next_index
            if n_edges > copy.start and edges[n_edges - 1].cell == edge:
                n_edges -= 1
            elif edge < groups[copy.group].end:
                edges[n_edges].cell = edge
                n_edges += 1
        copy.end, copy.weight, copy.conflict = n_edges, 0.0, 0.0
    child.cells, child.groups, child.edges = n_cells, n_groups, n_edges
