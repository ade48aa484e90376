"""A dense dual simplex on the triangle relaxation, with one variable and one row per neuron.

The triangle has the corners (low, 0), (0, 0) and (high, high) in the plane of `z` and `relu(z)`.
A neuron is non-basic at a corner, takes one basis slot on an edge, and two in the interior.

When a bound change removes an edge, its slot goes to an artificial variable that must reach 0.
The multipliers and the inverse stay valid, so the basis is never factorised.

This module is not trusted: `certify_bound` computes a sound bound from any multipliers.
"""

import numpy as np

from ....runtime.arrays import Floats
from ....runtime.jit.inline import subroutine
from ....runtime.jit.simd import (
    LANES,
    broadcast,
    load_masked,
    reduce_sum,
    select_positive,
    simd_max,
    store_masked,
)
from ....runtime.jit.status import KernelStatus
from .program import ReluProgram
from .state import SimplexNode, SimplexWorkspace
from .vectors import add_scaled, add_scaled_rows, dot_product, fill_vector

_FEASIBILITY_TOLERANCE = 1e-9
_PIVOT_TOLERANCE = 1e-10
_DUAL_TOLERANCE = 1e-8
_INFINITY = 1e200


@subroutine
def find_best_corner(low: float, high: float, cost: float, dual: float) -> tuple[float, float]:
    """Return the maximiser `z` of `cost * relu(z) - dual * z` on [low, high], and the maximum."""
    corner, best = low, cost * max(low, 0.0) - dual * low
    other = cost * max(high, 0.0) - dual * high
    if other > best:
        corner, best = high, other
    if best < 0 and low < 0 < high:
        return 0.0, 0.0
    return corner, best


@subroutine
def reset_basis(node: SimplexNode) -> None:
    """Assign every slot to an artificial variable."""
    for v in range(len(node.low)):
        node.slot_variable[v] = node.edge_slot[v] = node.interior_slot[v] = -1
        node.value[v] = node.low[v]
    for j in range(len(node.inverse)):
        fill_vector(node.inverse[j], 0.0)
        node.inverse[j, j] = 1.0


@subroutine
def _is_edge_optimal(low: float, high: float, slope: float, cost: float, dual: float) -> bool:
    """Return whether the triangle has an edge with `slope` that maximises the neuron's term."""
    if abs(slope * cost - dual) * (high - low) > _DUAL_TOLERANCE:
        return False
    if not low < 0 < high:
        return (slope == 0 and low < 0) or (slope == 1 and high > 0)
    height = cost * min(high, -low)
    if slope == 0 or slope == 1:
        return height <= _DUAL_TOLERANCE
    return slope == high / (high - low) and height >= -_DUAL_TOLERANCE


@subroutine
def _apply_inverse(program: ReluProgram, inverse: Floats, vector: Floats, result: Floats) -> None:
    m = len(inverse)
    fill_vector(result[:m], 0.0)
    add_scaled_rows(result, vector, inverse, program.square_row_length, 0, m)


@subroutine
def _update_basic_variables(node: SimplexNode, factor: float, change: Floats, m: int) -> None:
    for slot in range(m):
        v, step = node.slot_variable[slot], factor * change[slot]
        if v < 0:
            node.slot_excess[slot] += step
        elif node.edge_slot[v] == slot:
            node.value[v] += step
            node.output[v] += node.slope[v] * step
        else:
            node.output[v] += step


@subroutine
def repair_basis(program: ReluProgram, node: SimplexNode, workspace: SimplexWorkspace) -> None:
    """Restore dual feasibility after a bound change. `node.cost` must be current."""
    inverse = node.inverse
    n, m = program.n_columns, len(inverse)
    value, output = node.value, node.output
    for i in range(n):
        low, high, cost = node.low[i], node.high[i], node.cost[i]
        is_degenerate = abs(cost) * (high - low) <= _DUAL_TOLERANCE
        if node.edge_slot[i] >= 0:
            if is_degenerate:
                continue
            node.slot_variable[node.edge_slot[i]] = -1
            node.edge_slot[i] = -1
        value[i] = output[i] = high if (value[i] >= high if is_degenerate else cost > 0) else low
    for v in range(n, n + m):
        low, high, cost, dual = node.low[v], node.high[v], node.cost[v], node.dual[v]
        if node.interior_slot[v] >= 0:
            if low < 0 < high and (abs(cost) + abs(dual)) * (high - low) <= _DUAL_TOLERANCE:
                continue
        elif node.edge_slot[v] >= 0 and _is_edge_optimal(low, high, node.slope[v], cost, dual):
            continue
        for slot in (node.edge_slot[v], node.interior_slot[v]):
            if slot >= 0:
                node.slot_variable[slot] = -1
        node.edge_slot[v] = node.interior_slot[v] = -1
        value[v] = find_best_corner(low, high, cost, dual)[0]
        output[v] = max(value[v], 0.0)
    fill_vector(node.slot_excess, 0.0)
    norm = node.slot_norm
    fill_vector(norm, 0.0)
    for j in range(m):
        total = dot_product(program.rows[j], output, program.row_length[j])
        workspace.shift[j] = program.bias[j] + total - value[n + j]
        row = inverse[j]
        for slot in range(0, m, LANES):
            store_masked(
                norm,
                slot,
                m,
                load_masked(norm, slot, m) + load_masked(row, slot, m) * load_masked(row, slot, m),
            )
    _apply_inverse(program, inverse, workspace.shift, workspace.basic_shift)
    _update_basic_variables(node, -1.0, workspace.basic_shift, m)


@subroutine
def _compute_violation(node: SimplexNode, n: int, slot: int) -> tuple[float, float]:
    """Return the primal infeasibility of `slot`, and the violated bound or edge's slope."""
    v = node.slot_variable[slot]
    if v < 0:
        return node.slot_excess[slot], 0.0
    low, high, z = node.low[v], node.high[v], node.value[v]
    if node.interior_slot[v] == slot:
        h, chord = node.output[v], high / (high - low)
        below, above = min(h - max(z, 0.0), 0.0), h - chord * (z - low)
        return (above, chord) if above > -below else (below, 1.0 if z > 0 else 0.0)
    if node.interior_slot[v] >= 0:
        return 0.0, 0.0
    if v >= n and node.slope[v] == 0:
        high = min(high, 0.0)
    elif v >= n and node.slope[v] == 1:
        low = max(low, 0.0)
    end = min(max(z, low), high)
    return z - end, end


@subroutine
def _leave_basis(node: SimplexNode, n: int, slot: int) -> None:
    """Move the variable in `slot` to its violated bound, and replace it by an artificial one."""
    v = node.slot_variable[slot]
    excess, end = _compute_violation(node, n, slot)
    node.slot_excess[slot], node.slot_variable[slot] = excess, -1
    if node.edge_slot[v] == slot:
        node.edge_slot[v] = -1
        node.value[v], node.output[v] = end, (end if v < n else max(end, 0.0))
        return
    slope_change, edge_slot = end - node.slope[v], node.edge_slot[v]
    for j in range(len(node.inverse)):
        node.inverse[j, slot] -= slope_change * node.inverse[j, edge_slot]
    node.interior_slot[v], node.slope[v] = -1, end
    node.output[v] -= excess


@subroutine
def _find_next_corner(
    node: SimplexNode, workspace: SimplexWorkspace, n: int, v: int, z: float
) -> None:
    """Compute the dual step at which neuron `v` moves from the corner `z` to another."""
    low, high = node.low[v], node.high[v]
    workspace.ratio[v], workspace.gain[v] = np.inf, 0.0
    for other in (low, high, min(max(0.0, low), high)):
        rise, run = max(other, 0.0) - max(z, 0.0), other - z
        gain = workspace.rate[v] * rise - workspace.ray[v - n] * run
        if gain > _PIVOT_TOLERANCE:
            ratio = max((node.dual[v] * run - node.cost[v] * rise) / gain, 0.0)
            if ratio < workspace.ratio[v] or (
                ratio == workspace.ratio[v] and gain > workspace.gain[v]
            ):
                workspace.ratio[v], workspace.gain[v], workspace.target[v] = ratio, gain, other


@subroutine
def _compute_breakpoints(node: SimplexNode, workspace: SimplexWorkspace, n: int, m: int) -> None:
    """Compute each variable's breakpoint in the dual step, and the infeasibility removed there."""
    low, high, value, cost = node.low, node.high, node.value, node.cost
    rate, ratio, gains, edge_slot = workspace.rate, workspace.ratio, workspace.gain, node.edge_slot
    for i in range(0, n, LANES):
        span = load_masked(low, i, n) + load_masked(high, i, n) - 2.0 * load_masked(value, i, n)
        gain = load_masked(rate, i, n) * span
        step = simd_max(-load_masked(cost, i, n) * span / gain, 0.0)
        store_masked(ratio, i, n, select_positive(gain - _PIVOT_TOLERANCE, step, np.inf))
        store_masked(gains, i, n, gain)
    for slot in range(m):
        if node.slot_variable[slot] >= 0:
            ratio[node.slot_variable[slot]] = np.inf
    for v in range(n, n + m):
        ratio[v], gains[v] = np.inf, 0.0
        if edge_slot[v] < 0:
            _find_next_corner(node, workspace, n, v, value[v])
        elif node.interior_slot[v] < 0 and low[v] < 0 < high[v]:
            inward = -1.0 if 0 < node.slope[v] < 1 else 1.0
            if inward * rate[v] * min(high[v], -low[v]) > 100 * _PIVOT_TOLERANCE:
                ratio[v], gains[v] = max(-cost[v] / rate[v], 0.0), _INFINITY


@subroutine
def _sum_gains_within(workspace: SimplexWorkspace, step: float) -> float:
    ratio = workspace.ratio
    gains = workspace.gain
    total = broadcast(0.0)
    count = len(workspace.ratio)
    for v in range(0, count, LANES):
        total += select_positive(
            step - load_masked(ratio, v, count), load_masked(gains, v, count), 0.0
        )
    return float(reduce_sum(total))


@subroutine
def _run_long_step_ratio_test(
    program: ReluProgram,
    node: SimplexNode,
    workspace: SimplexWorkspace,
    infeasibility: float,
    max_decrease: float,
) -> tuple[int, float, float]:
    """Bound-flipping ratio test: pass breakpoints while the bound falls, by up to `max_decrease`.

    Return the entering variable, or -1 if `max_decrease` is reached; the step; and the decrease.
    """
    n, m, queue = program.n_columns, len(program.bias), workspace.queue
    ratio, gains, shift = workspace.ratio, workspace.gain, workspace.shift
    horizon = 1e-3 * max_decrease / infeasibility
    for _ in range(12):
        if _sum_gains_within(workspace, horizon) >= infeasibility:
            break
        horizon *= 3.0
    else:
        horizon = _INFINITY
    count = 0
    for v in range(n + m):
        queue[count] = v
        count += ratio[v] <= horizon
    fill_vector(shift[:m], 0.0)
    step, decrease = 0.0, 0.0
    while count:
        best_index, min_ratio = 0, ratio[queue[0]]
        for k in range(1, count):
            candidate_ratio = ratio[queue[k]]
            if candidate_ratio <= min_ratio and (
                candidate_ratio < min_ratio or gains[queue[k]] > gains[queue[best_index]]
            ):
                best_index, min_ratio = k, candidate_ratio
        v = queue[best_index]
        if not decrease + infeasibility * (min_ratio - step) <= max_decrease:
            break
        decrease, step = decrease + infeasibility * max(min_ratio - step, 0.0), max(min_ratio, step)
        if gains[v] >= infeasibility - 0.1 * _FEASIBILITY_TOLERANCE:
            return v, step, decrease
        infeasibility -= gains[v]
        z = node.value[v]
        if v < n:
            other = output = node.high[v] if z == node.low[v] else node.low[v]
            count -= 1
            queue[best_index] = queue[count]
        else:
            other, output = workspace.target[v], max(workspace.target[v], 0.0)
            shift[v - n] -= other - z
            _find_next_corner(node, workspace, n, v, other)
        add_scaled(shift, output - node.output[v], program.columns[v], m)
        node.value[v], node.output[v] = other, output
    return -1, step + (max_decrease - decrease) / infeasibility, max_decrease


@subroutine
def _enter_basis(
    program: ReluProgram, node: SimplexNode, workspace: SimplexWorkspace, v: int, slot: int
) -> None:
    """Replace the artificial variable in `slot` by `v`, and update the inverse."""
    inverse = node.inverse
    n, m = program.n_columns, len(inverse)
    column, entry, norm = workspace.shift, workspace.pivot_column, node.slot_norm
    _apply_inverse(program, inverse, column, workspace.basic_shift)
    _update_basic_variables(node, -1.0, workspace.basic_shift, m)
    enters_edge, slope = node.edge_slot[v] < 0, 1.0
    if enters_edge:
        if v >= n:
            low = min(node.value[v], workspace.target[v])
            high = max(node.value[v], workspace.target[v])
            slope = 1.0 if low >= 0 else 0.0 if high <= 0 else high / (high - low)
        node.slope[v] = slope
    fill_vector(column[:m], 0.0)
    add_scaled(column, slope, program.columns[v], m)
    if enters_edge and v >= n:
        column[v - n] -= 1.0
    _apply_inverse(program, inverse, column, entry)
    pivot = entry[slot]
    amount = node.slot_excess[slot] / pivot
    slots = node.edge_slot if enters_edge else node.interior_slot
    node.slot_variable[slot], slots[v], entry[slot] = v, slot, -1.0
    _update_basic_variables(node, -amount, entry, m)
    entry[slot], squared_norm = pivot - 1.0, 0.0
    for j in range(m):
        row = inverse[j]
        if abs(row[slot]) > 1e-14:
            factor = row[slot] / pivot
            squared_norm += factor * factor
            for k in range(0, m, LANES):
                old, change = load_masked(row, k, m), factor * load_masked(entry, k, m)
                store_masked(norm, k, m, load_masked(norm, k, m) + change * (change - 2.0 * old))
                store_masked(row, k, m, old - change)
        else:
            row[slot] = 0.0
    norm[slot] = squared_norm


@subroutine
def run_dual_simplex(
    program: ReluProgram,
    node: SimplexNode,
    workspace: SimplexWorkspace,
    bound: float,
    max_pivots: int,
) -> tuple[KernelStatus, int]:
    """Pivot until `OPTIMAL`, `PRUNED` or `max_pivots`. Return the status and the pivot count."""
    inverse = node.inverse
    n, m = program.n_columns, len(inverse)
    ray, rate = workspace.ray, workspace.rate
    max_decrease = 1.01 * bound + 1e-7
    for pivots in range(max_pivots):
        slot, best = -1, 0.0
        for other_slot in range(m):
            excess = abs(_compute_violation(node, n, other_slot)[0])
            v = node.slot_variable[other_slot]
            unit = node.high[v] - node.low[v] if 0 <= v < n else 1.0
            score = excess * excess / max(node.slot_norm[other_slot], 1e-30)
            if excess > _FEASIBILITY_TOLERANCE * unit and score > best:
                slot, best = other_slot, score
        if slot < 0:
            return KernelStatus.OPTIMAL, pivots
        if node.slot_variable[slot] >= 0:
            _leave_basis(node, n, slot)
        # Normalise the ray, so that the tolerances have the same meaning for every slot.
        squared_norm = 0.0
        for j in range(m):
            squared_norm += inverse[j, slot] * inverse[j, slot]
        scale = np.sign(node.slot_excess[slot]) / np.sqrt(squared_norm)
        fill_vector(rate, 0.0)
        for j in range(m):
            entry = scale * inverse[j, slot]
            ray[j] = entry if abs(entry) > 1e-14 else 0.0
        add_scaled_rows(rate, ray, program.rows, program.row_length, 0, m)
        _compute_breakpoints(node, workspace, n, m)
        v, step, decrease = _run_long_step_ratio_test(
            program, node, workspace, scale * node.slot_excess[slot], max_decrease
        )
        add_scaled(node.dual[n:], step, ray, m)
        if v < 0:
            return KernelStatus.PRUNED, pivots + 1
        add_scaled(node.cost, step, rate, n + m)
        max_decrease -= decrease
        _enter_basis(program, node, workspace, v, slot)
    return KernelStatus.PAUSED, max_pivots
