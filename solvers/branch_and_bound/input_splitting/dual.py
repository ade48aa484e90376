"""α-CROWN: minimisation of a node's upper bound by projected gradient descent.

The bound is valid for any lower slopes in [0, 1] and any Lagrange multipliers on the disjunct's
rows. Each iteration tries a different step size in each lane.
"""

import numpy as np

from ....bounds.dense.crown import back_substitute
from ....bounds.dense.evaluation import compute_row_margin, evaluate_layer
from ....bounds.dense.perturbations import maximize_linear_form
from ....runtime.jit.inline import subroutine
from ....runtime.jit.pointer import as_floats, offset_pointer
from ....runtime.jit.simd import (
    LANES,
    as_simd,
    broadcast,
    reduce_sum,
    select_positive,
    simd_max,
    simd_min,
)
from .state import WorkerState
from .tightening import clip_segments

_MAX_ITERATIONS = 6
_MIN_PROGRESS = 0.9
"""The iteration continues only if the bound decreased to this fraction."""
_MAX_STEP = 0.7
_ENVELOPE_STEP_SCALE = 4.0
_BUDGETED_MULTIPLIER_STEP = 0.1
"""The step sizes of the envelope weights and of the multipliers, relative to the slopes'."""
_SMALL_MULTIPLIER = 0.1


@subroutine
def compute_row_constant(worker: WorkerState, row: int) -> float:
    """Return the offset of a goal row, increased so that a negative margin proves a violation."""
    crown = worker.crown
    network, query, node = crown.network, crown.query, crown.node
    start = network.layer_start[network.n_layers - 1]
    weights = as_simd(offset_pointer(query.goal_weights, row * (network.n_neurons - start)))
    lower = as_simd(offset_pointer(node.lower, start))
    upper = as_simd(offset_pointer(node.upper, start))
    magnitude = broadcast(0.0)
    for block in range((network.n_neurons - start) // LANES):
        magnitude += abs(weights[block]) * simd_max(-lower[block], upper[block])
    offset = query.goal_offsets[row]
    constant: float = (
        offset
        + query.tolerance
        + (reduce_sum(magnitude) + abs(offset) + query.tolerance) * network.roundoff
    )
    return constant


@subroutine
def bound_lagrangians(worker: WorkerState, first_row: int, n_rows: int) -> None:
    """Bound the goal rows and the distance limit, weighted by each lane's `trial_multipliers`."""
    crown = worker.crown
    network, moves, forms = crown.network, crown.moves, crown.forms
    dual = worker.dual
    last_layer = network.n_layers - 1
    start, constant = network.layer_start[last_layer], broadcast(0.0)
    for output in range(network.layer_width[last_layer]):
        total = broadcast(0.0)
        for row in range(n_rows):
            total += (
                dual.trial_multipliers[row]
                * crown.query.goal_weights[(first_row + row) * (network.n_neurons - start) + output]
            )
        forms.coefficients[start + output] = total
    for row in range(n_rows):
        constant += dual.trial_multipliers[row] * dual.row_constants[row]
    forms.totals[0] = constant
    back_substitute(crown, last_layer, forms.gains)
    if worker.distance_scale:
        distance_multiplier = dual.trial_multipliers[n_rows] * worker.distance_scale
        for move in range(moves.start[moves.n_free]):
            forms.gains[move] -= distance_multiplier * worker.move_distances[move]
        forms.totals[0] += distance_multiplier * (worker.max_distance - worker.base_distance)
        forms.totals[1] = forms.totals[0] + maximize_linear_form(crown, forms.gains, 1, 1.0)


@subroutine
def optimize_dual_bound(worker: WorkerState, disjunct: int) -> float:
    """Return an upper bound on the top node's margin for `disjunct`.

    Unless it is negative, `segments` and `dual.best_moves` are updated too.
    """
    crown = worker.crown
    query, relus = crown.query, crown.relus
    dual = worker.dual
    dual.first_row = first_row = query.goal_start[disjunct]
    n_rows = query.goal_start[disjunct + 1] - first_row
    dual.n_rows = n_rows + (worker.distance_scale > 0)
    for row in range(n_rows):
        dual.row_constants[row] = compute_row_constant(worker, first_row + row)
    _init_dual_trials(worker)
    best_bound = np.inf
    for iteration in range(_MAX_ITERATIONS):
        bound_lagrangians(worker, first_row, n_rows)
        bounds, lane = as_floats(offset_pointer(crown.forms.totals, 1)), 0
        for other in range(1, LANES):
            lane = other if bounds[other] < bounds[lane] else lane
        bound, dual.best_lane = bounds[lane], lane
        if bound < 0:
            return float(bound)
        stalled = not bound < best_bound * _MIN_PROGRESS
        if bound < best_bound:
            best_bound = bound
            for index in range(dual.n_unstable):
                neuron = dual.unstable[index]
                dual.slopes[neuron] = as_floats(relus.lower_slope)[neuron * LANES + lane]
                dual.envelope_weights[neuron] = as_floats(relus.envelope_weight)[
                    neuron * LANES + lane
                ]
            for row in range(dual.n_rows):
                dual.multipliers[row] = as_floats(dual.trial_multipliers)[row * LANES + lane]
        clip_segments(worker)
        _select_maximizing_moves(worker)
        if stalled or iteration + 1 == _MAX_ITERATIONS:
            break
        _evaluate_relaxed_network(worker, first_row, n_rows)
        if not _step_dual_trials(worker, bound):
            break
    return best_bound


@subroutine
def increase_row_multiplier(worker: WorkerState, row: int) -> None:
    """Increase the multiplier of a `row` that the candidate violates, so that branching sees it."""
    dual = worker.dual
    if dual.multipliers[row] < _SMALL_MULTIPLIER:
        for other in range(dual.n_rows):
            dual.trial_multipliers[other] = broadcast(dual.multipliers[other] + (other == row) / 2)
        bound_lagrangians(worker, dual.first_row, dual.n_rows - (worker.distance_scale > 0))


@subroutine
def _init_dual_trials(worker: WorkerState) -> None:
    """Fill the lanes with the parent's dual variables, heuristic slopes and single rows."""
    crown = worker.crown
    network, node, relus = crown.network, crown.node, crown.relus
    dual = worker.dual
    count = 0
    for neuron in range(network.n_neurons):
        dual.unstable[count] = neuron
        count += (
            (network.output_floor[neuron] == 0)
            & (node.lower[neuron] < 0)
            & (node.upper[neuron] > 0)
        )
    dual.n_unstable = count
    for index in range(count):
        neuron = dual.unstable[index]
        slopes = as_floats(offset_pointer(relus.lower_slope, neuron))
        default, chord = slopes[0], node.upper[neuron] / (node.upper[neuron] - node.lower[neuron])
        inherited = dual.slopes[neuron] if dual.slopes[neuron] >= 0 else default
        relus.lower_slope[neuron] = broadcast(inherited)
        slopes[1], slopes[3], slopes[5] = default, chord, (inherited + chord) / 2
        slopes[7] = (inherited + default) / 2
        if relus.envelope_base[neuron] >= 0:
            envelope_weights = as_floats(offset_pointer(relus.envelope_weight, neuron))
            default, is_later_layer = envelope_weights[0], neuron >= network.layer_start[1]
            inherited = (
                dual.envelope_weights[neuron]
                if dual.envelope_weights[neuron] >= 0
                else 0.5
                if is_later_layer
                else default
            )
            relus.envelope_weight[neuron] = broadcast(inherited)
            envelope_weights[2] = default
            envelope_weights[4] = (inherited + 1) / 2
            envelope_weights[6] = 1.0 if is_later_layer else default
    for row in range(dual.n_rows):
        dual.trial_multipliers[row] = broadcast(
            dual.multipliers[row] if dual.multipliers[row] >= 0 else 1 / dual.n_rows
        )
    for lane in range(max(2, LANES - dual.n_rows), LANES if dual.n_rows > 1 else 0):
        for row in range(dual.n_rows):
            as_floats(dual.trial_multipliers)[row * LANES + lane] = (
                row == (worker.node_count * 6 + lane) % dual.n_rows
            )


@subroutine
def _select_maximizing_moves(worker: WorkerState) -> None:
    crown = worker.crown
    moves, forms = crown.moves, crown.forms
    dual = worker.dual
    gains = offset_pointer(as_floats(forms.gains), dual.best_lane)
    best = offset_pointer(as_floats(forms.best_gains), dual.best_lane)
    budget_multiplier = as_floats(offset_pointer(forms.budget_multipliers, 1))[dual.best_lane]
    remaining_budget = crown.node.remaining_budget[0]
    for free_index in range(moves.n_free):
        dual.best_moves[free_index] = -1
    # The second sweep selects the features that tie at the budget's multiplier.
    for sweep in range(1 + moves.is_budgeted):
        threshold = budget_multiplier * (0.99 if sweep else 1.0)
        for free_index in range(moves.n_free):
            gain, cost = best[free_index * LANES], moves.costs[free_index]
            if (
                gain > threshold * cost
                and cost <= remaining_budget
                and dual.best_moves[free_index] < 0
            ):
                move = moves.start[free_index]
                while move + 1 < moves.start[free_index + 1] and gains[move * LANES] < gain:
                    move += 1
                dual.best_moves[free_index], remaining_budget = move, remaining_budget - cost
    crown.work += 8 * moves.n_free


@subroutine
def _evaluate_relaxed_network(worker: WorkerState, first_row: int, n_rows: int) -> None:
    """Evaluate the best lane's relaxation at `best_moves`, which gives the bound's gradient."""
    crown = worker.crown
    network, moves, relus, point = crown.network, crown.moves, crown.relus, crown.point
    dual = worker.dual
    block_count = network.layer_start[1] // LANES
    values = as_simd(point.preactivations)
    envelopes = as_simd(dual.envelope_steps)
    distance = worker.base_distance
    for block in range(block_count):
        values[block] = as_simd(moves.base_preactivations)[block]
    for block in range(network.n_neurons // LANES):
        envelopes[block] = as_simd(relus.envelope_base)[block]
    for free_index in range(moves.n_free):
        move = dual.best_moves[free_index]
        if move >= 0:
            delta = as_simd(offset_pointer(moves.deltas, move * moves.delta_size))
            distance += worker.move_distances[move]
            for block in range(block_count):
                values[block] += delta[block]
            for block in range(network.n_neurons // LANES if moves.is_budgeted else 0):
                envelopes[block] += delta[block_count + block]
    coefficients = offset_pointer(as_floats(crown.forms.coefficients), dual.best_lane)
    slopes = offset_pointer(as_floats(relus.lower_slope), dual.best_lane)
    for layer in range(network.n_layers):
        if layer:
            evaluate_layer(crown, layer)
        start = network.layer_start[layer]
        for block in range(start // LANES, network.layer_start[layer + 1] // LANES):
            as_simd(point.outputs)[block] = broadcast(0.0)
        for index in range(relus.n_active[layer]):
            neuron = start + relus.active[start + index]
            above = (
                relus.upper_slope[neuron] * point.preactivations[neuron]
                + relus.upper_intercept[neuron]
            )
            gap_reduction = (
                above - dual.envelope_steps[neuron] if relus.envelope_base[neuron] >= 0 else 0.0
            )
            above -= (
                gap_reduction * as_floats(relus.envelope_weight)[neuron * LANES + dual.best_lane]
            )
            dual.envelope_steps[neuron] = gap_reduction
            below = slopes[neuron * LANES] * point.preactivations[neuron]
            point.outputs[neuron] = above if coefficients[neuron * LANES] > 0 else below
    for row in range(n_rows):
        dual.row_values[row] = compute_row_margin(crown, first_row + row) + crown.query.tolerance
    dual.row_values[n_rows] = worker.distance_scale * (worker.max_distance - distance)
    crown.work += 4 * network.n_neurons + moves.n_free * block_count


@subroutine
def _step_dual_trials(worker: WorkerState, bound: float) -> bool:
    """Take `LANES` steps around the Polyak step size. Return whether a descent direction exists."""
    crown = worker.crown
    node, relus = crown.node, crown.relus
    dual = worker.dual
    descent = max_step = max_row_gradient = 0.0
    for index in range(dual.n_unstable):
        neuron = dual.unstable[index]
        lane_index, value = neuron * LANES + dual.best_lane, crown.point.preactivations[neuron]
        slope = as_floats(relus.lower_slope)[lane_index]
        weight = -as_floats(crown.forms.coefficients)[lane_index]
        movable = (weight > 0) & (slope < 1 if value > 0 else slope > 0)
        step = value / (node.upper[neuron] - node.lower[neuron]) if movable else 0.0
        dual.slope_steps[neuron] = step
        descent, max_step = descent + weight * value * step, max(max_step, abs(step))
        weight_value = as_floats(relus.envelope_weight)[lane_index]
        gap_reduction = dual.envelope_steps[neuron]
        movable = (weight < 0) & (weight_value < 1 if gap_reduction > 0 else weight_value > 0)
        step = (
            _ENVELOPE_STEP_SCALE * gap_reduction / (node.upper[neuron] - node.lower[neuron])
            if movable
            else 0.0
        )
        dual.envelope_steps[neuron] = step
        descent, max_step = descent - weight * gap_reduction * step, max(max_step, abs(step))
    for row in range(dual.n_rows):
        step = bound - dual.row_values[row]
        movable = dual.n_rows > 1 and (
            step > 0 or as_floats(dual.trial_multipliers)[row * LANES + dual.best_lane] > 0
        )
        dual.row_steps[row] = step if movable else 0.0
        max_row_gradient = max(max_row_gradient, abs(dual.row_steps[row]))
    for row in range(dual.n_rows if max_row_gradient else 0):
        row_step_size = _BUDGETED_MULTIPLIER_STEP if crown.moves.is_budgeted else 1.0
        step = dual.row_steps[row] * row_step_size / max_row_gradient
        descent, max_step = descent + dual.row_steps[row] * step, max(max_step, row_step_size)
        dual.row_steps[row] = step
    if not descent > 0:
        return False
    step_sizes = dual.step_sizes[0] * min(bound / descent, _MAX_STEP / max_step)
    for index in range(dual.n_unstable):
        neuron = dual.unstable[index]
        slope = as_floats(relus.lower_slope)[neuron * LANES + dual.best_lane]
        relus.lower_slope[neuron] = simd_min(
            simd_max(step_sizes * dual.slope_steps[neuron] + slope, 0.0), 1.0
        )
        weight_value = as_floats(relus.envelope_weight)[neuron * LANES + dual.best_lane]
        relus.envelope_weight[neuron] = simd_min(
            simd_max(step_sizes * dual.envelope_steps[neuron] + weight_value, 0.0), 1.0
        )
    total = broadcast(0.0)
    for row in range(dual.n_rows):
        weight_value = as_floats(dual.trial_multipliers)[row * LANES + dual.best_lane]
        dual.trial_multipliers[row] = simd_max(step_sizes * dual.row_steps[row] + weight_value, 0.0)
        total += dual.trial_multipliers[row]
    for row in range(dual.n_rows):
        dual.trial_multipliers[row] = select_positive(
            total, dual.trial_multipliers[row] / total, 1 / dual.n_rows
        )
    crown.work += 100 + 20 * dual.n_unstable
    return True
