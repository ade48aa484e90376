"""CROWN (DeepPoly) bound propagation: back-substitution of linear bounds down to the moves.

Call `enumerate_moves` and then `propagate_bounds`. After that, `back_substitute` bounds `LANES`
linear functions of any layer's outputs at once. Every bound includes its own rounding error.
"""

import numpy as np

from ...runtime.arrays import Floats, Ints
from ...runtime.jit.cache import kernel
from ...runtime.jit.inline import subroutine
from ...runtime.jit.pointer import as_floats, offset_pointer
from ...runtime.jit.simd import (
    LANES,
    SimdArray,
    any_positive,
    as_simd,
    broadcast,
    select_positive,
    simd_max,
    simd_min,
)
from .perturbations import bind_node, enumerate_moves, init_root_node, maximize_linear_form
from .state import CrownState

_MAX_WORK = 500_000_000
"""After this many cycles in one call, `propagate_bounds` uses only intervals, to meet deadlines."""


@subroutine
def propagate_bounds(crown: CrownState, include_stable: int) -> None:
    """Tighten the bounds of the unstable ReLUs (of all neurons if `include_stable`), and relax
    them.
    """
    network, node, moves = crown.network, crown.node, crown.moves
    relus, forms = crown.relus, crown.forms
    n_moves, lower, upper = moves.start[moves.n_free], node.lower, node.upper
    forms.n_bounded, work_limit = 0, crown.work + _MAX_WORK // network.cycles_per_work
    _bound_first_layer(crown, include_stable)
    _relax_relus(crown, 0)
    for block in range(network.n_neurons // LANES):
        as_simd(relus.envelope_base)[block] = broadcast(-1.0)
    if moves.is_budgeted:
        _build_first_layer_envelopes(crown)
    for layer in range(1, network.n_layers):
        _propagate_intervals(crown, layer)
        previous_start = network.layer_start[layer - 1]
        start = network.layer_start[layer]
        end = network.layer_start[layer + 1]
        targets, count = offset_pointer(forms.bounded_neurons, forms.n_bounded), 0
        for neuron in range(start, end):
            targets[count] = neuron
            count += include_stable or (
                network.output_floor[neuron] == 0 and lower[neuron] < 0 < upper[neuron]
            )
        while count % 4:
            targets[count] = targets[count - 1]
            count += 1
        for group in range(0, count, 4):
            if crown.work > work_limit:
                break
            neurons = offset_pointer(targets, group)
            for index in range(relus.n_active[layer - 1]):
                source = relus.active[previous_start + index]
                row = offset_pointer(
                    network.weights, network.weight_start[layer] + source * (end - start) - start
                )
                target = as_floats(offset_pointer(forms.coefficients, previous_start + source))
                for lane in range(4):
                    target[lane], target[lane + 4] = row[neurons[lane]], -row[neurons[lane]]
            forms.totals[0] = broadcast(0.0)
            neuron_gains = offset_pointer(forms.neuron_gains, forms.n_bounded // 4 * n_moves)
            back_substitute(crown, layer - 1, neuron_gains)
            forms.n_bounded += 4
            bounds = as_floats(offset_pointer(forms.totals, 1))
            for lane in range(4):
                neuron = neurons[lane]
                bias, rounding_error = network.bias[neuron], relus.rounding_error[neuron]
                upper[neuron] = np.fmin(upper[neuron], bias + bounds[lane] + rounding_error)
                lower[neuron] = np.fmax(lower[neuron], bias - bounds[lane + 4] - rounding_error)
            if moves.is_budgeted:
                _build_hidden_envelopes(crown, neurons, neuron_gains)
        _relax_relus(crown, layer)


@subroutine
def back_substitute(crown: CrownState, last_layer: int, gains: SimdArray) -> None:
    """Bound `totals[0] + coefficients @ outputs` of the layer `last_layer` from above.

    The linear bound is stored in `totals[0]` and `gains`, and its maximum in `totals[1]`.
    """
    network, moves, relus = crown.network, crown.moves, crown.relus
    forms, workspace = crown.forms, crown.workspace
    constant, n_envelopes = forms.totals[0], 0
    for layer in range(last_layer, -1, -1):
        start = network.layer_start[layer]
        width, active = network.layer_start[layer + 1] - start, offset_pointer(relus.active, start)
        coefficients = offset_pointer(forms.coefficients, start)
        lower_slope = offset_pointer(relus.lower_slope, start)
        upper_slope = offset_pointer(relus.upper_slope, start)
        intercept = offset_pointer(relus.upper_intercept, start)
        bias = offset_pointer(network.bias, start) if layer else moves.base_preactivations
        rounding_error = offset_pointer(relus.rounding_error, start)
        packed, columns, n_active = workspace.packed, workspace.columns, relus.n_active[layer]
        envelope_weights = offset_pointer(relus.envelope_weight, start)
        for index in range(n_active if moves.is_budgeted else 0):
            neuron = start + active[index]
            if relus.envelope_base[neuron] >= 0:
                envelope_coefficient = (
                    simd_max(forms.coefficients[neuron], 0.0) * relus.envelope_weight[neuron]
                )
                constant += envelope_coefficient * relus.envelope_base[neuron]
                packed[n_envelopes] = envelope_coefficient
                columns[n_envelopes] = network.layer_start[1] + neuron
                n_envelopes += any_positive(envelope_coefficient)
        # Envelopes are linear in the moves, so their terms are substituted with the first layer's.
        skipped, count = n_envelopes if layer else 0, n_envelopes
        for index in range(n_active):
            neuron = active[index]
            after_relu = coefficients[neuron]
            chord_coefficient = simd_max(after_relu, 0.0) * (1.0 - envelope_weights[neuron])
            before_relu = (
                chord_coefficient * upper_slope[neuron]
                + simd_min(after_relu, 0.0) * lower_slope[neuron]
            )
            constant += (
                chord_coefficient * intercept[neuron]
                + before_relu * bias[neuron]
                + abs(after_relu) * rounding_error[neuron]
            )
            packed[count], columns[count] = before_relu, neuron
            count += any_positive(abs(before_relu))
        packed = offset_pointer(packed, skipped)
        columns = offset_pointer(columns, skipped)
        count = count - skipped
        if layer:
            previous_start = network.layer_start[layer - 1]
            weights = offset_pointer(network.weights, network.weight_start[layer])
            rows, n_rows = offset_pointer(relus.active, previous_start), relus.n_active[layer - 1]
            target = offset_pointer(forms.coefficients, previous_start)
        else:
            weights, width = moves.deltas, moves.delta_size
            rows, n_rows, target = workspace.identity, moves.start[moves.n_free], gains
        _multiply_submatrix(weights, width, rows, n_rows, columns, packed, count, target)
        crown.work += 8 * relus.n_active[layer] + (n_rows + 4) * (count + 4) * 2 // 3
    forms.totals[0] = constant + crown.query.underflow
    forms.totals[1] = forms.totals[0] + maximize_linear_form(crown, gains, 1, 1.0)


@subroutine
def _multiply_submatrix(
    matrix: Floats,
    width: int,
    rows: Ints,
    n_rows: int,
    columns: Ints,
    vector: SimdArray,
    count: int,
    target: SimdArray,
) -> None:
    """Set `target[rows] = matrix[rows, columns] @ vector`, with eight accumulators."""
    last_row = n_rows - 1
    for i in range(0, n_rows, 8):
        i0 = rows[i]
        i1 = rows[min(i + 1, last_row)]
        i2 = rows[min(i + 2, last_row)]
        i3 = rows[min(i + 3, last_row)]
        i4, i5 = rows[min(i + 4, last_row)], rows[min(i + 5, last_row)]
        i6, i7 = rows[min(i + 6, last_row)], rows[min(i + 7, last_row)]
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = broadcast(0.0)
        for j in range(count):
            factor, column = vector[j], offset_pointer(matrix, columns[j])
            s0 += factor * column[i0 * width]
            s1 += factor * column[i1 * width]
            s2 += factor * column[i2 * width]
            s3 += factor * column[i3 * width]
            s4 += factor * column[i4 * width]
            s5 += factor * column[i5 * width]
            s6 += factor * column[i6 * width]
            s7 += factor * column[i7 * width]
        target[i0], target[i1], target[i2], target[i3] = s0, s1, s2, s3
        target[i4], target[i5], target[i6], target[i7] = s4, s5, s6, s7


@subroutine
def _bound_first_layer(crown: CrownState, include_stable: int) -> None:
    node, moves = crown.node, crown.moves
    lower, upper, stride = as_simd(node.lower), as_simd(node.upper), moves.delta_size // LANES
    for block in range(crown.network.layer_start[1] // LANES):
        low, high = lower[block], upper[block]
        if include_stable or any_positive(simd_min(-low, high)):
            deltas = offset_pointer(as_simd(moves.deltas), block)
            base = as_simd(moves.base_preactivations)[block]
            rounding_error = as_simd(crown.relus.rounding_error)[block]
            upper[block] = simd_min(
                base + maximize_linear_form(crown, deltas, stride, 1.0) + rounding_error, high
            )
            lower[block] = simd_max(
                base - maximize_linear_form(crown, deltas, stride, -1.0) - rounding_error, low
            )


@subroutine
def _propagate_intervals(crown: CrownState, layer: int) -> None:
    network, node, relus, point = crown.network, crown.node, crown.relus, crown.point
    previous_start, start = network.layer_start[layer - 1], network.layer_start[layer]
    block_count = (network.layer_start[layer + 1] - start) // LANES
    weights = as_simd(offset_pointer(network.weights, network.weight_start[layer]))
    active = offset_pointer(relus.active, previous_start)
    centers = point.preactivations
    radii = point.errors
    n_active = relus.n_active[layer - 1]
    for index in range(n_active):
        source = previous_start + active[index]
        low, high = max(node.lower[source], network.output_floor[source]), node.upper[source]
        centers[index], radii[index] = (low + high) / 2, (high - low) / 2
    for block in range(block_count):
        block_index = start // LANES + block
        center = as_simd(network.bias)[block_index]
        radius, magnitude = broadcast(0.0), abs(center)
        for index in range(n_active):
            weight = weights[active[index] * block_count + block]
            center += weight * centers[index]
            radius += abs(weight) * radii[index]
            magnitude += abs(weight) * abs(centers[index])
        rounding_error = (magnitude + radius) * network.roundoff + crown.query.underflow
        as_simd(relus.rounding_error)[block_index] = rounding_error
        as_simd(node.lower)[block_index] = simd_max(
            center - radius - rounding_error, as_simd(node.lower)[block_index]
        )
        as_simd(node.upper)[block_index] = simd_min(
            center + radius + rounding_error, as_simd(node.upper)[block_index]
        )
    crown.work += (4 + 3 * block_count) * n_active


@subroutine
def _relax_relus(crown: CrownState, layer: int) -> None:
    network, node, relus = crown.network, crown.node, crown.relus
    start, count = network.layer_start[layer], 0
    for neuron in range(start, start + network.layer_width[layer]):
        low, high = node.lower[neuron], node.upper[neuron]
        linear = (low >= 0) | (network.output_floor[neuron] < 0)
        relus.active[start + count] = neuron - start
        count += linear | (high > 0)
        slope = 1.0 if linear else high / (high - low) if high > 0 else 0.0
        relus.upper_slope[neuron] = slope
        relus.upper_intercept[neuron] = 0.0 if linear else -low * slope
        relus.lower_slope[neuron] = broadcast(1.0 if linear | (high > -low) else 0.0)
        relus.envelope_weight[neuron] = broadcast(0.0)
    relus.n_active[layer] = count
    crown.work += 8 * network.layer_width[layer]


@subroutine
def _build_first_layer_envelopes(crown: CrownState) -> None:
    """Derive a second upper bound on each ReLU from the budget, and select it where it is tighter.

    A point with k moves is the mean of k points that each make one of the moves k times. By
    Jensen's inequality the ReLU is at most its mean on those points, which is linear in the
    moves.
    """
    moves, relus, workspace = crown.moves, crown.relus, crown.workspace
    block_count, stride = crown.network.layer_start[1] // LANES, moves.delta_size // LANES
    n_charged, total_cost, min_cost = 0, 0.0, np.inf
    for free_index in range(moves.n_free):
        cost = moves.costs[free_index]
        n_charged, total_cost = n_charged + (cost == 0), total_cost + cost
        min_cost = min(min_cost, cost) if cost else min_cost
    usable_budget = moves.n_ranked * min_cost if moves.n_ranked else crown.node.remaining_budget[0]
    for free_index in range(moves.n_free):
        moves.convex_weights[free_index] = max(moves.costs[free_index], min_cost) / (
            usable_budget + n_charged * min_cost
        )
    for block in range(block_count):
        intercept = as_simd(relus.upper_intercept)[block]
        base = as_simd(moves.base_preactivations)[block]
        if not any_positive(intercept):
            continue
        slope, base_output = as_simd(relus.upper_slope)[block], simd_max(base, 0.0)
        # Compare the two bounds at the point where all moves use equal fractions of the budget.
        gap_reduction = slope * base + intercept - base_output
        for free_index in range(moves.n_free):
            weight = moves.convex_weights[free_index]
            start, end = moves.start[free_index], moves.start[free_index + 1]
            move_fraction = (usable_budget / total_cost if moves.costs[free_index] else 0.5) / (
                end - start
            )
            for move in range(start, end):
                delta = offset_pointer(as_simd(moves.deltas), move * stride + block)
                delta[block_count] = simd_max(base * weight + delta[0], 0.0) - base_output * weight
                gap_reduction += (slope * delta[0] - delta[block_count]) * move_fraction
        as_simd(relus.envelope_base)[block] = select_positive(intercept, base_output, -1.0)
        workspace.packed[0] = select_positive(simd_min(gap_reduction, intercept), 1.0, 0.0)
        for lane in range(LANES):
            relus.envelope_weight[block * LANES + lane] = broadcast(
                as_floats(workspace.packed)[lane]
            )
        crown.work += 8 * moves.n_free


@subroutine
def _build_hidden_envelopes(crown: CrownState, neurons: Ints, neuron_gains: SimdArray) -> None:
    """Derive the budget envelopes of four `neurons` of a later layer from their upper bounds."""
    network, node, moves = crown.network, crown.node, crown.moves
    relus, forms, workspace = crown.relus, crown.forms, crown.workspace
    lane_values = as_floats(workspace.packed)
    for lane in range(LANES):
        neuron = neurons[lane % 4]
        lane_values[lane] = (
            as_floats(forms.totals)[lane] + network.bias[neuron] + relus.rounding_error[neuron]
        )
    base = workspace.packed[0]
    base_output = simd_max(base, 0.0)
    envelope_deltas = offset_pointer(moves.deltas, network.layer_start[1])
    for free_index in range(moves.n_free):
        weight = moves.convex_weights[free_index]
        for move in range(moves.start[free_index], moves.start[free_index + 1]):
            workspace.packed[0] = (
                simd_max(base * weight + neuron_gains[move], 0.0) - base_output * weight
            )
            for lane in range(4):
                envelope_deltas[move * moves.delta_size + neurons[lane]] = lane_values[lane]
    workspace.packed[0] = (
        base_output + (abs(base) + forms.totals[1] - forms.totals[0]) * network.roundoff
    )
    for lane in range(4):
        if (
            network.output_floor[neurons[lane]] == 0
            and node.lower[neurons[lane]] < 0 < node.upper[neurons[lane]]
        ):
            relus.envelope_base[neurons[lane]] = lane_values[lane]
    crown.work += 8 * moves.n_free


@kernel(_nrt=False)
def bound_all_neurons(crown: CrownState) -> None:
    """Store bounds on all neurons over the whole region in `node.buffer`."""
    bind_node(crown, crown.node.buffer)
    init_root_node(crown)
    enumerate_moves(crown)
    propagate_bounds(crown, 1)
