"""Depth-first branch and bound over boxes of cells."""

import numpy as np

from ....runtime.jit.cache import kernel
from ....runtime.jit.inline import subroutine
from ....runtime.jit.status import KernelStatus
from ..constraints.packing import PackedConstraints
from .bounding import (
    aggregate_rows,
    compute_subgradient,
    evaluate_margin,
    evaluate_tests,
    solve_relaxation,
    update_row_weights,
)
from .coupling import (
    complete_candidate,
    select_coupled_group,
    select_nearest_cells,
    split_coupled_group,
)
from .layout import ForestStack, to_int64
from .local_search import run_coordinate_ascent
from .restriction import restrict_forest

_ROUND_LENGTH, _MAX_ITERATIONS, _MIN_PROGRESS = 5, 100, 0.6
"""Subgradient descent continues while each round reduces the excess to `_MIN_PROGRESS` of itself.
"""
_INITIAL_STEP_FACTOR, _STEP_DECAY = 2.0, 0.8
_TARGET_OVERSHOOT = 0.02
"""The Polyak step targets this fraction of `root_excess` below `reject_threshold`."""
_DISTANCE_WEIGHT = 30.0
"""The step size of the distance multiplier, relative to that of the slots' multipliers."""
_LOCAL_SEARCH_INTERVAL = 10


@kernel(_nrt=False)
def explore_nodes(
    stack: ForestStack, constraints: PackedConstraints | None, work: int
) -> KernelStatus:
    """Search for about `work` node visits.

    After `FOUND`, the point is in `stack.solution`. After `NEAR_TIE`, it is in `stack.candidate`.
    """
    work += stack.work
    while stack.depth > 0:
        depth = stack.depth
        level = stack.levels[depth]
        if level.next_child > (1 if depth == 1 else 2):
            stack.depth -= 1
        elif stack.work > work:
            return KernelStatus.PAUSED
        elif level.next_child == 0:
            status = _process_node(stack, constraints, depth)
            if (status == KernelStatus.FOUND) | (status == KernelStatus.NEAR_TIE):
                return status
        elif not _has_capacity(stack, depth):
            return KernelStatus.STACK_FULL
        else:
            stack.work += level.nodes - stack.levels[depth - 1].nodes + 100
            if restrict_forest(stack, constraints, depth, level.next_child):
                stack.depth += 1
                stack.levels[depth + 1].next_child = 0
            level.next_child += 1
    return KernelStatus.EXHAUSTED


@subroutine
def _process_node(
    stack: ForestStack, constraints: PackedConstraints | None, depth: int
) -> KernelStatus:
    """Bound the level `depth`, then prune or split it. Run local search when it is due."""
    level, status = stack.levels[depth], _optimize_dual_bound(stack, depth)
    if status == KernelStatus.PRUNED:
        stack.depth -= 1
        return status
    is_leaf, is_feasible, g = level.roots == stack.levels[depth - 1].roots, True, -1
    start_cells = stack.candidate if stack.next_local_search else stack.solution
    if constraints is not None:
        start_cells = stack.candidate
        if is_leaf:
            select_nearest_cells(stack, depth)
        if status != KernelStatus.OPEN or stack.work >= stack.next_local_search:
            is_feasible = complete_candidate(stack, constraints, depth)
        if is_leaf or (status == KernelStatus.FOUND and not is_feasible):
            g = select_coupled_group(stack, constraints, depth, constraints.violated, to_int64(0))
    is_solution = status == KernelStatus.FOUND and is_feasible
    if is_solution and run_coordinate_ascent(stack, stack.candidate):
        return KernelStatus.FOUND  # distance minimisation bounds this level again
    if is_leaf and g < 0:
        stack.depth, stack.distance = depth - 1, level.fixed_distance + stack.coupled_distance
        return KernelStatus.NEAR_TIE if is_feasible else KernelStatus.PRUNED
    is_due = stack.work >= stack.next_local_search and is_feasible and not is_solution
    _split_node(stack, constraints, depth, to_int64(g))
    level.next_child = 1
    if is_due:
        initial_work = stack.work
        if run_coordinate_ascent(stack, start_cells):
            return KernelStatus.FOUND
        interval = _LOCAL_SEARCH_INTERVAL * (stack.work - initial_work) if depth > 2 else 0
        stack.next_local_search = stack.work + interval
    return KernelStatus.OPEN


@subroutine
def _has_capacity(stack: ForestStack, depth: int) -> bool:
    parent, level = stack.levels[depth - 1], stack.levels[depth]
    return bool(
        (depth + 2 <= len(stack.levels))
        & (2 * level.nodes - parent.nodes + 2 <= len(stack.nodes))
        & (2 * level.slots - parent.slots + 2 <= len(stack.slots))
        & (2 * level.tests - parent.tests + 2 <= len(stack.tests))
        & (2 * level.edges - parent.edges + 2 <= len(stack.edges))
        & (2 * level.cells - parent.cells + 2 <= len(stack.cells))
        & (2 * level.groups - parent.groups + 2 <= len(stack.groups))
        & (2 * level.roots - parent.roots + 2 <= len(stack.roots))
    )


@subroutine
def _optimize_dual_bound(stack: ForestStack, depth: int) -> KernelStatus:
    """Minimise the bound by subgradient steps, and evaluate the relaxation's solutions."""
    parent, level = stack.levels[depth - 1], stack.levels[depth]
    if level.roots == parent.roots:
        margin = evaluate_margin(stack, depth)
        if margin < stack.reject_threshold or not level.fixed_distance < stack.max_distance:
            return KernelStatus.PRUNED
        return KernelStatus.FOUND if margin > stack.accept_threshold else KernelStatus.NEAR_TIE
    step, step_factor, best, previous_best = 0.0, _INITIAL_STEP_FACTOR, np.inf, np.inf
    size, has_several_rows = to_int64(level.nodes - parent.nodes) + 20, stack.margins.shape[1] > 1
    for iteration in range(min(_MAX_ITERATIONS, 2 + 10**7 // size)):
        stack.work += size
        if has_several_rows:
            aggregate_rows(stack, depth)
        excess = solve_relaxation(stack, depth, step)
        if excess < 0:
            return KernelStatus.PRUNED
        if iteration == 0 and depth == 2:
            stack.root_excess = excess
        evaluate_tests(stack, depth)
        distance = level.fixed_distance
        for g in range(parent.groups, level.groups):
            cell = stack.cells[stack.groups[g].choice]
            stack.candidate[stack.groups[g].feature] = cell.source_cell
            distance += cell.distance
        should_evaluate = (depth == 2 or iteration == 1) and distance < stack.max_distance
        if should_evaluate and evaluate_margin(stack, depth) > stack.accept_threshold:
            return KernelStatus.FOUND
        step_factor = step_factor * _STEP_DECAY if excess >= best else step_factor
        best = min(best, excess)
        squared_norm = compute_subgradient(stack, depth)
        if iteration % (2 * _ROUND_LENGTH if depth == 2 else _ROUND_LENGTH) == 0:
            if best > _MIN_PROGRESS * previous_best:
                break
            previous_best = best
        distance_subgradient = min(distance / stack.max_distance - 1, 1.0)
        distance_subgradient = (
            distance_subgradient
            if distance_subgradient > 0 or level.distance_multiplier > 0
            else 0.0
        )
        step = (
            step_factor
            * (best + _TARGET_OVERSHOOT * stack.root_excess)
            / (squared_norm + _DISTANCE_WEIGHT * distance_subgradient**2 + 1)
        )
        level.distance_multiplier = max(
            0.0, level.distance_multiplier + _DISTANCE_WEIGHT * step * distance_subgradient
        )
        if has_several_rows:
            update_row_weights(stack, depth)
    return KernelStatus.OPEN


@subroutine
def _select_group(stack: ForestStack, depth: int) -> int:
    """Return the group with the largest `conflict`, whose `next_index` is then its best test."""
    parent, level = stack.levels[depth - 1], stack.levels[depth]
    groups, tests = stack.groups, stack.tests
    for g in range(parent.groups, level.groups):
        groups[g].conflict, groups[g].best_gain = 0.0, -1.0
    for t in range(parent.tests, level.tests):
        test = tests[t]
        group = groups[test.group]
        group.conflict += test.conflict
        high, sign = 0, 1
        for e in range(test.start, test.end):
            high += sign * to_int64(group.end - stack.edges[e].cell)
            sign = -sign
        score = (test.conflict + 1e-300) * high * (to_int64(group.end - group.start) - high)
        if score > group.best_gain:
            group.best_gain, group.next_index = score, t
    best, best_score = to_int64(parent.groups), -1.0
    for g in range(parent.groups, level.groups):
        # One split resolves less of the conflict of a feature with many cells.
        score = groups[g].conflict / (groups[g].end - groups[g].start) ** 0.2
        if score > best_score and groups[g].best_gain >= 0:
            best, best_score = to_int64(g), score
    return int(best)


@subroutine
def _split_node(
    stack: ForestStack, constraints: PackedConstraints | None, depth: int, coupled_group: int
) -> None:
    """Split `coupled_group`, or else the best group. The first child contains its `choice`."""
    g = coupled_group if coupled_group >= 0 else _select_group(stack, depth)
    group, cells = stack.groups[g], stack.cells
    if constraints is not None:
        if coupled_group < 0 and group.is_coupled:
            # A derived feature is free of cost, so the bound is weak until its sources are split.
            definition = constraints.definition[constraints.variable_index[group.feature]]
            if definition >= 0:
                coupled_group = select_coupled_group(
                    stack, constraints, depth, definition, to_int64(3)
                )
        if coupled_group >= 0:
            split_coupled_group(stack, coupled_group)
            return
    test = stack.tests[group.next_index]
    by_cost = group.anchor_cell >= 0 and group.cost > 0
    e, side = to_int64(test.start), 0
    for c in range(group.start, group.end):
        if e < test.end and stack.edges[e].cell == c:
            e, side = e + 1, side ^ 1
        is_second_child = (
            (c == group.anchor_cell) != (group.choice == group.anchor_cell)
            if by_cost
            else side != test.side
        )
        cells[c].child_mask &= 1 + is_second_child
