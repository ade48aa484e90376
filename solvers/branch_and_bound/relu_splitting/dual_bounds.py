"""Sound Lagrangian bounds from any multipliers, and optimality-based bound tightening.

A feasible point satisfies `sum(losses) <= bound`, where a variable's loss is the amount by which
it falls short of its best corner. A small bound therefore restricts the columns and the neurons.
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
)
from .program import ReluProgram
from .simplex import find_best_corner
from .state import SimplexNode, SimplexWorkspace
from .vectors import add_scaled, add_scaled_rows, dot_product, fill_vector

_MULTIPLIER_ITERATIONS = 4
_MAX_MULTIPLIER = 1e6
_MIN_TIGHTENING = 0.01
"""The smallest fraction of a range that is removed, since each changed triangle costs a pivot."""


@subroutine
def certify_bound(program: ReluProgram, node: SimplexNode) -> float:
    """Recompute `node.cost` from `node.dual`, and return a sound upper bound on the margin."""
    n, cost, low, high = program.n_columns, node.cost, node.low, node.high
    fill_vector(cost, 0.0)
    cost[n - 1] = 1.0
    add_scaled_rows(cost, node.dual[n:], program.rows, program.row_length, 0, len(program.bias))
    total = broadcast(0.0)
    for i in range(0, n, LANES):
        factor = load_masked(cost, i, n)
        total += factor * select_positive(factor, load_masked(high, i, n), load_masked(low, i, n))
    bound: float = reduce_sum(total)
    for j in range(len(program.bias)):
        dual = node.dual[n + j]
        bound += dual * program.bias[j] + abs(dual) * program.rounding_error[j]
        bound += find_best_corner(low[n + j], high[n + j], cost[n + j], dual)[1]
    return bound


@subroutine
def _back_substitute(
    program: ReluProgram,
    node: SimplexNode,
    form: Floats,
    duals: Floats,
    count: int,
    multiplier: float,
) -> tuple[float, int]:
    """Replace `form`, over the first `count` rows, by an upper bound over the columns only.

    The bound is on `form` minus `multiplier` times those neurons' losses, so that their
    relaxation errors can cancel. Store each row's multiplier in `duals`. Return the constant and
    the work.
    """
    n, constant, end, products = program.n_columns, 0.0, count, 0
    for j in range(count - 1, -1, -1):
        if j + 1 < end and program.row_length[j] != program.row_length[j + 1]:
            products += add_scaled_rows(form, duals, program.rows, program.row_length, j + 1, end)
            end = j + 1
        low, high, cost = node.low[n + j], node.high[n + j], form[n + j]
        dual = cost if low >= 0 else 0.0
        if low < 0 < high and cost != 0:
            loss_cost, loss_dual = multiplier * node.cost[n + j], multiplier * node.dual[n + j]
            total = cost + loss_cost
            if total > 0:
                dual = total * high / (high - low) - loss_dual
            else:
                dual = min(max(loss_dual + (cost if high > -low else 0.0), total), 0.0) - loss_dual
            constant += find_best_corner(low, high, total, loss_dual + dual)[1]
            constant -= find_best_corner(low, high, loss_cost, loss_dual)[1]
        duals[j] = dual
        constant += dual * program.bias[j] + abs(dual) * program.rounding_error[j]
    products += add_scaled_rows(form, duals, program.rows, program.row_length, 0, end)
    return constant, products + 100 * count


@subroutine
def init_multipliers(program: ReluProgram, node: SimplexNode, form: Floats) -> None:
    """Set `node.dual` to the multipliers of the CROWN bound on the last margin."""
    n, m = program.n_columns, len(program.bias)
    fill_vector(form, 0.0)
    fill_vector(node.cost, 0.0)
    fill_vector(node.dual, 0.0)
    if m and program.rows[m - 1, n - 1]:
        node.dual[n + m - 1] = 1.0
        add_scaled(form, 1.0, program.rows[m - 1], program.row_length[m - 1])
        _back_substitute(program, node, form, node.dual[n:], program.n_neurons, 0.0)


@subroutine
def _bound_knapsack(
    workspace: SimplexWorkspace, n: int, budget: float, min_multiplier: float
) -> tuple[float, float]:
    """Bound the increase of `workspace.form` over column changes with a total loss within `budget`.

    Return the best Lagrangian bound found, and its multiplier, which is at least `min_multiplier`.
    """
    form, span, losses = workspace.form, workspace.span, workspace.loss
    multiplier, best, best_multiplier = min_multiplier, np.inf, min_multiplier
    left_height, left_slope, right_height, right_slope = 0.0, 0.0, 0.0, budget
    for _ in range(_MULTIPLIER_ITERATIONS):
        gains, used_budget = broadcast(0.0), broadcast(0.0)
        for i in range(0, n, LANES):
            loss = load_masked(losses, i, n)
            net = load_masked(form, i, n) * load_masked(span, i, n) - multiplier * loss
            gains += simd_max(net, 0.0)
            used_budget += select_positive(net, loss, 0.0)
        value, slope = multiplier * budget + reduce_sum(gains), budget - reduce_sum(used_budget)
        if value < best:
            best, best_multiplier = value, multiplier
        if slope < 0:
            left_height, left_slope = value - slope * multiplier, slope
        elif multiplier == min_multiplier:
            break
        else:
            right_height, right_slope = value - slope * multiplier, slope
        # Kelley's method: intersect the tangents on both sides of the optimal multiplier.
        multiplier = max((left_height - right_height) / (right_slope - left_slope), min_multiplier)
    return best, best_multiplier


@subroutine
def _tighten_columns(
    program: ReluProgram, node: SimplexNode, workspace: SimplexWorkspace, budget: float
) -> None:
    low, high, cost = node.low, node.high, node.cost
    for i in range(program.n_columns):
        if program.integral[i] and abs(cost[i]) * (high[i] - low[i]) > budget:
            max_distance = np.floor(budget / abs(cost[i]))
            if cost[i] > 0:
                low[i] = high[i] - max_distance
            else:
                high[i] = low[i] + max_distance
        workspace.corner[i] = high[i] if cost[i] > 0 else low[i]
        workspace.span[i] = low[i] - high[i] if cost[i] > 0 else high[i] - low[i]
        workspace.loss[i] = -cost[i] * workspace.span[i]


@subroutine
def tighten_neurons(
    program: ReluProgram,
    node: SimplexNode,
    workspace: SimplexWorkspace,
    scaled_multipliers: Floats,
    bound: float,
    start_neuron: int,
    work_limit: int,
) -> tuple[int, int]:
    """Tighten the neurons from `start_neuron` on, given `bound` and the costs of `certify_bound`.

    Return the neuron to resume at, or -1 if the node is empty, and the rest of `work_limit`.
    """
    n, low, high, form = program.n_columns, node.low, node.high, workspace.form
    budget = bound * (1 + 1e-9) + 1e-200
    _tighten_columns(program, node, workspace, budget)
    for j in range(start_neuron, program.n_neurons):
        v, row_length = n + j, program.row_length[j]
        if work_limit <= 0 and j > start_neuron:
            return j, work_limit
        if not low[v] < 0 < high[v]:
            continue
        feeds_others = row_length < program.row_length[program.n_neurons - 1]
        if not feeds_others and node.cost[v] * min(high[v], -low[v]) <= 0.005 * bound:
            continue
        for side in range(2):
            sign = 2.0 * side - 1.0
            fill_vector(form, 0.0)
            add_scaled(form, sign, program.rows[j], row_length)
            multiplier = (
                min(0.97 * scaled_multipliers[2 * v + side] / budget, _MAX_MULTIPLIER)
                if row_length > n
                else 0.0
            )
            new_bound, products = _back_substitute(
                program, node, form, workspace.form_duals, row_length - n, multiplier
            )
            gain, multiplier = _bound_knapsack(workspace, n, budget, multiplier)
            new_bound += (
                sign * program.bias[j]
                + program.rounding_error[j]
                + dot_product(form, workspace.corner, n)
                + gain
            )
            scaled_multipliers[2 * v + side] = multiplier * budget
            work_limit -= products + 12 * n + 1000
            old_bound = high[v] if side else -low[v]
            if new_bound < max(
                old_bound - _MIN_TIGHTENING * (high[v] - low[v]), min(old_bound, 0.0)
            ):
                bounds = high if side else low
                bounds[v] = sign * new_bound
        if low[v] > high[v]:
            return -1, work_limit
    return program.n_neurons, work_limit
