"""Constraints between features in the forest search.

A coupled feature is a variable of the constraints. Each of its cells has an interval of values,
which propagation narrows. Its cells are merged only if they are contiguous and cost the same, and
it keeps its group even when one cell is left.
"""

import numpy as np

from ....runtime.jit.inline import subroutine
from ..constraints.box_search import find_nearest_point, get_nearest_value
from ..constraints.metric import compute_term
from ..constraints.packing import PackedConstraints
from ..constraints.propagation import propagate_constraints, round_to_grid
from .layout import ForestStack, to_int64

_MAX_ROUNDS = 4


@subroutine
def refine_cells(stack: ForestStack, constraints: PackedConstraints, feature: int) -> None:
    """Restrict the level-1 intervals of `feature` to its steps, and isolate a coupled anchor."""
    group, intervals, anchor = stack.groups[feature], stack.intervals, constraints.anchor[feature]
    group.is_coupled = constraints.variable_index[feature] >= 0
    if group.is_coupled and group.cost:
        for c in range(group.start, group.end):
            if intervals[c].low <= anchor <= intervals[c].high:
                below, above = intervals[c - 1], intervals[c + 1]
                below.low, below.high = intervals[c].low, np.nextafter(anchor, -np.inf)
                above.low, above.high = np.nextafter(anchor, np.inf), intervals[c].high
                intervals[c].low = intervals[c].high = anchor
                break
    if group.is_coupled or constraints.step_numerators[feature]:
        for c in range(group.start, group.end):
            interval = intervals[c]
            if interval.low <= interval.high:
                has_anchor = interval.low <= anchor <= interval.high
                low = round_to_grid(constraints, feature, interval.low, 1.0)
                high = round_to_grid(constraints, feature, interval.high, -1.0)
                interval.low = min(low, anchor) if has_anchor else low
                interval.high = max(high, anchor) if has_anchor else high


@subroutine
def _load_hull(
    stack: ForestStack, constraints: PackedConstraints, depth: int, child_bit: int
) -> None:
    """Set `boxes[0]` to the hull of the child's cells, without changes that exceed the budget."""
    parent, level, cells = stack.levels[depth - 1], stack.levels[depth], stack.cells
    remaining_budget = stack.budget - level.used_budget
    for g in range(parent.groups, level.groups):
        group = stack.groups[g]
        if group.anchor_cell >= 0 and not cells[group.anchor_cell].child_mask & child_bit:
            remaining_budget -= group.cost
    for g in range(parent.groups, level.groups):
        group = stack.groups[g]
        if group.is_coupled:
            start, end = to_int64(group.start), to_int64(group.end)
            has_anchor = group.anchor_cell >= 0 and cells[group.anchor_cell].child_mask & child_bit
            if has_anchor and group.cost > remaining_budget:
                start, end = group.anchor_cell, group.anchor_cell + 1
            hull = constraints.boxes[0, constraints.variable_index[group.feature]]
            hull.low, hull.high, hull.missing = np.inf, -np.inf, 0
            for c in range(start, end):
                if cells[c].child_mask & child_bit:
                    interval = stack.intervals[c]
                    hull.low, hull.high = min(hull.low, interval.low), max(hull.high, interval.high)
                    hull.missing |= interval.missing


@subroutine
def propagate_child(
    stack: ForestStack, constraints: PackedConstraints, depth: int, child_bit: int
) -> bool:
    """Remove the infeasible cells of a child, with its box in `boxes[0]`. Return if any is left."""
    parent, level, box = stack.levels[depth - 1], stack.levels[depth], constraints.boxes[0]
    for _ in range(_MAX_ROUNDS):
        _load_hull(stack, constraints, depth, child_bit)
        for variable in range(len(box)):
            if box[variable].low > box[variable].high and not box[variable].missing:
                return False
        if not propagate_constraints(constraints, box):
            return False
        is_charged = False
        for g in range(parent.groups, level.groups):
            group = stack.groups[g]
            for c in range(group.start, group.end if group.is_coupled else group.start):
                hull, interval = box[constraints.variable_index[group.feature]], stack.intervals[c]
                overlaps = max(interval.low, hull.low) <= min(interval.high, hull.high)
                is_feasible = overlaps or interval.missing & hull.missing
                if stack.cells[c].child_mask & child_bit and not is_feasible:
                    stack.cells[c].child_mask ^= child_bit
                    is_charged |= (c == group.anchor_cell) & (group.cost > 0)
        if not is_charged:
            break
    return True


@subroutine
def mark_boundaries(stack: ForestStack, depth: int) -> None:
    """Prevent merging across a removed cell, the missing value, or an anchor that has a cost."""
    cells = stack.cells
    for g in range(stack.levels[depth - 1].groups, stack.levels[depth].groups):
        group = stack.groups[g]
        follows_gap = False
        for c in range(group.start, group.end if group.is_coupled else group.start):
            interval, is_kept = stack.intervals[c], cells[c + 1].rank > cells[c].rank
            is_isolated = interval.missing or (c == group.anchor_cell and group.cost > 0)
            cells[c].is_boundary = follows_gap or is_isolated or interval.follows_gap
            follows_gap = is_isolated or (not is_kept and interval.low <= interval.high)


@subroutine
def copy_intervals(stack: ForestStack, constraints: PackedConstraints, depth: int) -> None:
    """Set the intervals and distances of the next level's coupled cells, within `boxes[0]`."""
    cells, intervals = stack.cells, stack.intervals
    for g in range(stack.levels[depth - 1].groups, stack.levels[depth].groups):
        group = stack.groups[g]
        previous, follows_gap, feature = -1, False, to_int64(group.feature)
        for c in range(group.start, group.end if group.is_coupled else group.start):
            interval, index = intervals[c], to_int64(cells[c].next_index)
            follows_gap |= interval.follows_gap != 0
            if cells[c + 1].rank == cells[c].rank:
                follows_gap |= interval.low <= interval.high
                continue
            hull, copy = constraints.boxes[0, constraints.variable_index[feature]], intervals[index]
            if index != previous:
                copy.low, copy.missing = max(interval.low, hull.low), interval.missing
                copy.follows_gap = follows_gap
            copy.high, previous, follows_gap = min(interval.high, hull.high), index, False
            value = get_nearest_value(copy, constraints.anchor[feature])
            cells[index].distance = compute_term(stack.metric, feature, value)


@subroutine
def select_nearest_cells(stack: ForestStack, depth: int) -> None:
    """Set each group's `choice` to the anchor's cell, or else to the nearest."""
    for g in range(stack.levels[depth - 1].groups, stack.levels[depth].groups):
        group = stack.groups[g]
        group.choice = group.anchor_cell if group.anchor_cell >= 0 else group.start
        for c in range(group.start, group.end if group.anchor_cell < 0 else group.start):
            if stack.cells[c].distance < stack.cells[group.choice].distance:
                group.choice = c


@subroutine
def complete_candidate(stack: ForestStack, constraints: PackedConstraints, depth: int) -> bool:
    """Find feasible values within the chosen cells and `max_distance`. Return whether any exist.

    They are stored in `candidate` and `values`, and the point's distance in `distance`.
    """
    parent, level, offset = stack.levels[depth - 1], stack.levels[depth], 0.0
    for g in range(parent.groups, level.groups):
        group = stack.groups[g]
        if group.is_coupled:
            interval = stack.intervals[group.choice]
            copy = constraints.boxes[0, constraints.variable_index[group.feature]]
            copy.low, copy.high, copy.missing = interval.low, interval.high, interval.missing
        else:
            offset += stack.cells[group.choice].distance
    offset += level.fixed_distance
    distance = find_nearest_point(constraints, stack.metric, offset, stack.max_distance)
    stack.work, constraints.work = stack.work + constraints.work, 0
    if not distance < stack.max_distance:
        return False
    stack.distance, stack.coupled_distance = distance, distance - offset
    for variable in range(len(constraints.values)):
        feature, value = constraints.features[variable], constraints.values[variable]
        for c in range(stack.groups[feature].start, stack.groups[feature].end):
            interval = stack.intervals[c]
            if interval.low <= value <= interval.high or (interval.missing and value != value):
                stack.candidate[feature], stack.values[c] = c, value
    return True


@subroutine
def select_coupled_group(
    stack: ForestStack, constraints: PackedConstraints, depth: int, constraint: int, required: int
) -> int:
    """Return a coupled group to split, or -1. Only one of priority `required` or higher counts.

    The priority is 2 for a variable of `constraint`, plus 1 if its cost is pending.
    """
    best = -1
    for g in range(stack.levels[depth - 1].groups, stack.levels[depth].groups):
        group = stack.groups[g]
        if group.is_coupled and group.end - group.start > 1:
            priority = (
                2 * constraints.involves[constraint, constraints.variable_index[group.feature]]
            )
            priority += group.anchor_cell >= 0 and group.cost > 0
            if priority >= required:
                best, required = to_int64(g), priority + 1
    return best


@subroutine
def split_coupled_group(stack: ForestStack, g: int) -> None:
    """Separate the anchor if its cost is pending, and otherwise bisect the group's cells."""
    group = stack.groups[g]
    is_pending, middle = group.anchor_cell >= 0 and group.cost > 0, (group.start + group.end) // 2
    for c in range(group.start, group.end):
        if is_pending:
            is_second_child = (c == group.anchor_cell) != (group.choice == group.anchor_cell)
        else:
            is_second_child = (c < middle) != (group.choice < middle)
        stack.cells[c].child_mask &= 1 + is_second_child
