"""The floating-point forward pass on one point, with a running error bound."""

import numpy as np

from ...runtime.jit.inline import subroutine
from ...runtime.jit.pointer import offset_pointer
from ...runtime.jit.simd import LANES, as_simd, broadcast, reduce_sum, simd_max
from .perturbations import add_cell
from .state import CrownState

_MAX_WORK = 20_000_000


@subroutine
def evaluate_layer(crown: CrownState, layer: int) -> None:
    """Compute the `preactivations` of `layer >= 1` from the previous layer's `outputs`."""
    network, point = crown.network, crown.point
    previous_start, start = network.layer_start[layer - 1], network.layer_start[layer]
    block_count = (network.layer_start[layer + 1] - start) // LANES
    weights = as_simd(offset_pointer(network.weights, network.weight_start[layer]))
    outputs = offset_pointer(point.outputs, previous_start)
    active_sources = crown.workspace.columns
    count = 0
    for source in range(network.layer_width[layer - 1]):
        active_sources[count] = source
        count += outputs[source] != 0
    for block in range(block_count):
        total = as_simd(offset_pointer(network.bias, start))[block]
        for index in range(count):
            total += (
                weights[active_sources[index] * block_count + block]
                * outputs[active_sources[index]]
            )
        as_simd(offset_pointer(point.preactivations, start))[block] = total
    crown.work += 20 + start - previous_start + 2 * count * block_count


@subroutine
def compute_row_margin(crown: CrownState, row: int) -> float:
    """Return the margin of a goal row at the last layer's `outputs`."""
    network, query = crown.network, crown.query
    start = network.layer_start[network.n_layers - 1]
    width = network.n_neurons - start
    weights = as_simd(offset_pointer(query.goal_weights, row * width))
    outputs = as_simd(offset_pointer(crown.point.outputs, start))
    total = broadcast(0.0)
    for block in range(width // LANES):
        total += weights[block] * outputs[block]
    margin: float = reduce_sum(total) + query.goal_offsets[row]
    return margin


@subroutine
def evaluate_margin(crown: CrownState, disjunct: int) -> float:
    """Complete the forward pass from the first layer's `preactivations`, and return the margin of
    `disjunct`, or of the best disjunct if it is -1. `worst_row` is set to the row with that
    margin.
    """
    network, query, point = crown.network, crown.query, crown.point
    for layer in range(network.n_layers):
        if layer:
            evaluate_layer(crown, layer)
        for block in range(
            network.layer_start[layer] // LANES, network.layer_start[layer + 1] // LANES
        ):
            as_simd(point.outputs)[block] = simd_max(
                as_simd(point.preactivations)[block], as_simd(network.output_floor)[block]
            )
    best = -np.inf
    for disjunct_index in range(
        max(disjunct, 0), query.n_disjuncts if disjunct < 0 else disjunct + 1
    ):
        worst, worst_row = np.inf, 0
        for row in range(query.goal_start[disjunct_index], query.goal_start[disjunct_index + 1]):
            margin = compute_row_margin(crown, row)
            if margin < worst:
                worst, worst_row = margin, row
        if worst > best:
            best, point.worst_row = worst, worst_row
    return best


@subroutine
def evaluate_point(crown: CrownState) -> float:
    """Return the margin at `point.cell` and `point.value`. Set `coordinates` and `margin_error`."""
    network, query, point = crown.network, crown.query, crown.point
    width = network.layer_start[1]
    for block in range(width // LANES):
        as_simd(point.preactivations)[block] = as_simd(query.anchor_preactivations)[block]
        as_simd(point.errors)[block] = as_simd(crown.relus.rounding_error)[block]
    for feature in range(network.n_features):
        cell, value = point.cell[feature], point.value[feature]
        point.coordinates[feature] = (
            np.nan if network.cell_low[cell] != network.cell_low[cell] else value
        )
        if cell != query.anchor_cell[feature] or value != query.anchor_value[feature]:
            add_cell(
                crown,
                as_simd(point.preactivations),
                query.anchor_cell[feature],
                -1.0,
                -query.anchor_value[feature],
            )
            add_cell(crown, as_simd(point.preactivations), cell, 1.0, value)
    margin = evaluate_margin(crown, -1)
    for layer in range(network.n_layers):
        start, end = network.layer_start[layer], network.layer_start[layer + 1]
        for neuron in range(start, end):
            may_be_active = (
                point.preactivations[neuron] + point.errors[neuron] > network.output_floor[neuron]
            )
            point.errors[neuron] = (
                point.errors[neuron] + abs(point.outputs[neuron]) * network.roundoff
                if may_be_active
                else 0
            )
        if layer + 1 < network.n_layers:
            block_count = (network.layer_start[layer + 2] - end) // LANES
            weights = as_simd(offset_pointer(network.weights, network.weight_start[layer + 1]))
            for block in range(block_count):
                error = (
                    abs(as_simd(offset_pointer(network.bias, end))[block]) * network.roundoff
                    + query.underflow
                )
                for source in range(network.layer_width[layer]):
                    error += (
                        abs(weights[source * block_count + block]) * point.errors[start + source]
                    )
                as_simd(offset_pointer(point.errors, end))[block] = error
    start, point.margin_error = network.layer_start[network.n_layers - 1], 0.0
    for row in range(query.goal_start[query.n_disjuncts]):
        row_error = abs(query.goal_offsets[row]) * network.roundoff + query.underflow
        row_weights = offset_pointer(query.goal_weights, row * (network.n_neurons - start))
        for output in range(network.layer_width[network.n_layers - 1]):
            row_error += abs(row_weights[output]) * point.errors[start + output]
        point.margin_error = max(point.margin_error, row_error)
    crown.work += 4 * network.n_features + network.weight_start[network.n_layers] // 8
    return margin


@subroutine
def revert_redundant_changes(crown: CrownState, min_margin: float) -> None:
    """Reset each feature of the point to the anchor if the margin stays above `min_margin`.

    The first layer's `preactivations` must be those of the point.
    """
    network, query, point = crown.network, crown.query, crown.point
    block_count = network.layer_start[1] // LANES
    values = as_simd(point.preactivations)
    saved_values = as_simd(point.errors)
    work_limit = crown.work + _MAX_WORK // network.cycles_per_work
    for feature in range(network.n_features):
        cell, value = point.cell[feature], point.value[feature]
        anchor_cell, anchor_value = query.anchor_cell[feature], query.anchor_value[feature]
        if (cell == anchor_cell and value == anchor_value) or crown.work > work_limit:
            continue
        for block in range(block_count):
            saved_values[block] = values[block]
        add_cell(crown, values, cell, -1.0, -value)
        add_cell(crown, values, anchor_cell, 1.0, anchor_value)
        if evaluate_margin(crown, -1) > min_margin:
            point.cell[feature], point.value[feature] = anchor_cell, anchor_value
        else:
            for block in range(block_count):
                values[block] = saved_values[block]
