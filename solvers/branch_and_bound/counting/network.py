"""Classifies boxes for a network by CROWN bounds, and enumerates the points of the smallest."""

import numpy as np

from ....bounds.dense.crown import back_substitute, propagate_bounds
from ....bounds.dense.perturbations import add_cell, bind_node, enumerate_moves, init_root_node
from ....bounds.dense.state import CrownState
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Bools, Floats, Ints
from ....runtime.jit.cache import kernel
from ....runtime.jit.inline import subroutine
from ....runtime.jit.pointer import as_floats, offset_pointer
from ....runtime.jit.simd import (
    LANES,
    SimdArray,
    SimdVector,
    allocate_aligned,
    as_simd,
    broadcast,
    reduce_min,
    reduce_sum,
    select_positive,
    simd_max,
    simd_min,
)
from ....runtime.jit.status import KernelStatus
from ....runtime.jit.struct import Struct
from .depth_first import DepthFirstState, can_continue, close_box, split_box

_TILE = 4
"""The number of SIMD vectors of points that are evaluated together."""
type _Tile = tuple[SimdVector, SimdVector, SimdVector, SimdVector]


class NetworkCounter(Struct):
    """The features `in_table` are never split. Their combinations are enumerated at each leaf."""

    crown: CrownState
    interval_cell: Ints
    interval_low: Floats
    interval_high: Floats
    cell_start: Ints
    """The first elementary interval in or after each cell."""
    in_table: Ints
    importance: Floats
    """Per first-layer neuron, a Lipschitz constant of the outputs."""
    tolerance: float
    n_tiles: int
    table: SimdArray
    """Per tile and first-layer neuron, the contribution of the features `in_table`."""
    point_weights: SimdArray
    base: Floats
    outputs: SimdArray
    tile_cycles: int
    is_shallow: int
    """Whether the only margin is `folded_offset + folded @ outputs` of the first layer."""
    folded: Floats
    folded_offset: float

    def __init__(
        self,
        network: Network,
        question: Question,
        tolerance: float,
        intervals: tuple[Ints, Floats, Floats],
        table: tuple[Bools, Ints, list[int]],
    ) -> None:
        """`intervals` is (cells, lows, highs), and `table` is (feature mask, rows, weights)."""
        super().__init__()
        (cell, low, high), (in_table, rows, weights) = intervals, table
        self.crown = crown = CrownState(network)
        crown.query.load_question(question)
        is_used = crown.network.value_row[cell] != crown.network.zero_row
        self.interval_cell, self.tolerance = cell, tolerance
        self.interval_low = np.where(is_used, low, 0.0)
        self.interval_high = np.where(is_used, high, 0.0)
        self.cell_start = np.searchsorted(cell, np.arange(crown.network.n_cells + 1))
        self.in_table = in_table.astype(np.int64)
        width = int(crown.network.layer_start[1])
        self.importance, self.base = allocate_aligned(width), allocate_aligned(width)
        self.importance[: crown.network.layer_width[0]] = compute_neuron_importance(network)
        self.outputs = allocate_aligned(crown.network.n_neurons * _TILE * LANES)
        self.n_tiles = -(-len(rows) // (_TILE * LANES))
        rows = rows[np.arange(self.n_tiles * _TILE * LANES) % len(rows)]
        first_weights = crown.network.weights[: crown.network.weight_start[1]].reshape(-1, width)
        sums = np.zeros((len(rows), width))
        for column in rows.T:
            sums += first_weights[crown.network.flag_row[cell[column]]]
            sums += (
                first_weights[crown.network.value_row[cell[column]]]
                * self.interval_low[column, None]
            )
        self.table, self.point_weights = allocate_aligned(sums.size), allocate_aligned(len(rows))
        self.table[:] = sums.reshape(self.n_tiles, -1, width).transpose(0, 2, 1).ravel()
        self.point_weights[: len(weights)] = weights
        goal, later_layers = question.goal, network.layers[1:]
        self.tile_cycles = 40 + 10 * width + 2 * sum(layer.weights.size for layer in later_layers)
        self.is_shallow = (
            len(goal.offsets) == len(later_layers) == 1 and not later_layers[0].relu_mask.any()
        )
        if self.is_shallow:
            self.folded = later_layers[0].weights @ goal.weights[0]
            self.folded_offset = float(
                later_layers[0].bias @ goal.weights[0] + goal.tie_free_offsets[0]
            )


def compute_neuron_importance(network: Network) -> Floats:
    importance = np.ones(network.n_outputs)
    for layer in reversed(network.layers[1:]):
        importance = layer.abs_weights @ importance
    return importance


@kernel(_nrt=False)
def count_network_boxes(counter: NetworkCounter, state: DepthFirstState) -> None:
    """Process boxes while `can_continue(state)`. The goal must have one disjunct."""
    crown = counter.crown
    bind_node(crown, crown.node.buffer)
    init_root_node(crown)
    while can_continue(state):
        crown.work = 0
        _bound_box(counter, state)
        box_class = _classify_box(counter)
        feature = -1 if box_class else _select_branch_feature(counter, state)
        if box_class:
            close_box(state, KernelStatus.EXHAUSTED, state.box_weight * (box_class > 0))
        elif feature >= 0:
            split_box(state, feature, (state.box_start[feature] + state.box_end[feature]) // 2)
        else:
            status, weight = _count_table_points(counter, state)
            close_box(state, status, weight)
        state.remaining_work -= crown.work


@subroutine
def _bound_box(counter: NetworkCounter, state: DepthFirstState) -> None:
    crown = counter.crown
    network, node = crown.network, crown.node
    for feature in range(network.n_features):
        for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
            start = max(state.box_start[feature], counter.cell_start[cell])
            end = min(state.box_end[feature], counter.cell_start[cell + 1])
            node.low[cell] = counter.interval_low[start] if start < end else np.inf
            node.high[cell] = counter.interval_high[end - 1] if start < end else -np.inf
    for block in range(network.n_neurons // LANES):
        as_simd(node.lower)[block] = broadcast(-np.inf)
        as_simd(node.upper)[block] = broadcast(np.inf)
    enumerate_moves(crown)
    propagate_bounds(crown, 0)
    crown.work += network.n_cells * (10 + network.layer_start[1] // LANES)


@subroutine
def _classify_box(counter: NetworkCounter) -> int:
    """Return 1 if all points of the box are solutions, -1 if none is, and 0 if undecided."""
    crown = counter.crown
    network, query, node, forms = crown.network, crown.query, crown.node, crown.forms
    last_layer, n_rows, box_class = network.n_layers - 1, query.goal_start[1], 1
    start, totals = network.layer_start[last_layer], as_floats(forms.totals)
    for group in range(0, n_rows, 4):
        satisfied_mask = 0
        for lane in range(4):
            row = min(group + lane, n_rows - 1)
            weights = offset_pointer(query.goal_weights, row * (network.n_neurons - start) - start)
            lower = upper = query.goal_offsets[row]
            totals[lane], totals[lane + 4] = lower, -lower
            for neuron in range(start, start + network.layer_width[last_layer]):
                target = as_floats(offset_pointer(forms.coefficients, neuron))
                weight = weights[neuron]
                target[lane], target[lane + 4] = weight, -weight
                low = weight * max(node.lower[neuron], network.output_floor[neuron])
                high = weight * max(node.upper[neuron], network.output_floor[neuron])
                lower, upper = lower + min(low, high), upper + max(low, high)
            # Interval bounds detect a violated clause that the linear bound may miss.
            if upper < -counter.tolerance:
                return -1
            satisfied_mask |= (lower > counter.tolerance) << lane
        if satisfied_mask == 15:
            continue
        back_substitute(crown, last_layer, forms.gains)
        for lane in range(4):
            if totals[LANES + lane] < -query.tolerance:
                return -1
            if not (satisfied_mask >> lane & 1 or totals[LANES + lane + 4] < -query.tolerance):
                box_class = 0
    return box_class


@subroutine
def _select_branch_feature(counter: NetworkCounter, state: DepthFirstState) -> int:
    """Return the feature with the largest effect on almost stably active neurons, or -1.

    On a network that encodes a CNF, this selects a variable of a shortest clause.
    """
    crown = counter.crown
    network, moves = crown.network, crown.moves
    block_count, weights = network.layer_start[1] // LANES, as_simd(counter.base)
    for block in range(block_count):
        slope = as_simd(crown.relus.upper_slope)[block]
        weights[block] = as_simd(counter.importance)[block] * slope * slope * slope
    best, branch_feature = -1.0, -1
    for free_index in range(moves.n_free):
        feature = moves.features[free_index]
        if counter.in_table[feature] or state.box_end[feature] - state.box_start[feature] < 2:
            continue
        for move in range(moves.start[free_index], moves.start[free_index + 1]):
            delta = as_simd(offset_pointer(moves.deltas, move * moves.delta_size))
            total = broadcast(0.0)
            for block in range(block_count):
                total += abs(delta[block]) * weights[block]
            score = reduce_sum(total)
            if score > best:
                best, branch_feature = score, feature
    if branch_feature >= 0:
        return branch_feature
    for feature in range(network.n_features):  # one whose intervals the bounds do not tell apart
        if not counter.in_table[feature] and state.box_end[feature] - state.box_start[feature] > 1:
            return feature
    return -1


@subroutine
def _count_table_points(
    counter: NetworkCounter, state: DepthFirstState
) -> tuple[KernelStatus, int]:
    crown, width = counter.crown, counter.crown.network.layer_start[1]
    network = crown.network
    for neuron in range(width):
        counter.base[neuron] = network.bias[neuron]
    for feature in range(network.n_features):
        interval = state.box_start[feature]
        if not counter.in_table[feature]:
            if counter.interval_low[interval] < counter.interval_high[interval]:
                return KernelStatus.OPEN, 0
            add_cell(
                crown,
                as_simd(counter.base),
                counter.interval_cell[interval],
                1.0,
                counter.interval_low[interval],
            )
    accepted, min_abs_margin = broadcast(0.0), broadcast(np.inf)
    for tile in range(counter.n_tiles):
        table = offset_pointer(counter.table, tile * width * _TILE)
        if counter.is_shallow:
            m0, m1, m2, m3 = _compute_shallow_margins(counter, table)
        else:
            m0, m1, m2, m3 = _compute_tile_margins(counter, table)
        weights = offset_pointer(counter.point_weights, tile * _TILE)
        accepted += select_positive(m0, weights[0], 0.0) + select_positive(m1, weights[1], 0.0)
        accepted += select_positive(m2, weights[2], 0.0) + select_positive(m3, weights[3], 0.0)
        min_abs_margin = simd_min(
            simd_min(simd_min(abs(m0), abs(m1)), simd_min(abs(m2), abs(m3))), min_abs_margin
        )
    crown.work += counter.n_tiles * counter.tile_cycles
    if reduce_min(min_abs_margin) > counter.tolerance:
        return KernelStatus.EXHAUSTED, int(reduce_sum(accepted))
    return KernelStatus.NEAR_TIE, 0


@subroutine
def _compute_shallow_margins(counter: NetworkCounter, table: SimdArray) -> _Tile:
    active = counter.crown.relus.active
    base = counter.base
    output_floors = counter.crown.network.output_floor
    folded = counter.folded
    s0 = s1 = s2 = s3 = broadcast(counter.folded_offset)
    for index in range(counter.crown.relus.n_active[0]):
        neuron = active[index]
        sums = offset_pointer(table, neuron * _TILE)
        base_value = base[neuron]
        output_floor = output_floors[neuron]
        weight = folded[neuron]
        s0 += simd_max(sums[0] + base_value, output_floor) * weight
        s1 += simd_max(sums[1] + base_value, output_floor) * weight
        s2 += simd_max(sums[2] + base_value, output_floor) * weight
        s3 += simd_max(sums[3] + base_value, output_floor) * weight
    return s0, s1, s2, s3


@subroutine
def _compute_tile_margins(counter: NetworkCounter, table: SimdArray) -> _Tile:
    """Return the smallest row margin at each point of one tile."""
    crown, outputs, base = counter.crown, counter.outputs, counter.base
    network, query, relus = crown.network, crown.query, crown.relus
    active, output_floors, last_layer = relus.active, network.output_floor, network.n_layers - 1
    for index in range(relus.n_active[0]):
        base_value = base[active[index]]
        output_floor = output_floors[active[index]]
        offset = active[index] * _TILE
        for lane in range(_TILE):
            outputs[offset + lane] = simd_max(table[offset + lane] + base_value, output_floor)
    for layer in range(1, network.n_layers):
        start = network.layer_start[layer]
        stride = network.layer_start[layer + 1] - start
        weights = offset_pointer(network.weights, network.weight_start[layer])
        for index in range(relus.n_active[layer]):
            column = active[start + index]
            output_floor = output_floors[start + column]
            target = offset_pointer(outputs, (start + column) * _TILE)
            bias = network.bias[start + column]
            s0, s1, s2, s3 = _compute_tile_sums(
                counter, layer - 1, offset_pointer(weights, column), stride, bias
            )
            target[0], target[1] = simd_max(s0, output_floor), simd_max(s1, output_floor)
            target[2], target[3] = simd_max(s2, output_floor), simd_max(s3, output_floor)
    m0 = m1 = m2 = m3 = broadcast(np.inf)
    for row in range(query.goal_start[1]):
        weights = offset_pointer(
            query.goal_weights, row * (network.n_neurons - network.layer_start[last_layer])
        )
        s0, s1, s2, s3 = _compute_tile_sums(
            counter, last_layer, weights, 1, query.goal_offsets[row]
        )
        m0, m1, m2, m3 = simd_min(s0, m0), simd_min(s1, m1), simd_min(s2, m2), simd_min(s3, m3)
    return m0, m1, m2, m3


@subroutine
def _compute_tile_sums(
    counter: NetworkCounter, layer: int, weights: Floats, stride: int, bias: float
) -> _Tile:
    """Return `bias + outputs @ weights[::stride]` of `layer` for one tile."""
    start = counter.crown.network.layer_start[layer]
    active = offset_pointer(counter.crown.relus.active, start)
    outputs = offset_pointer(counter.outputs, start * _TILE)
    s0 = s1 = s2 = s3 = broadcast(bias)
    for index in range(counter.crown.relus.n_active[layer]):
        offset, weight = active[index] * _TILE, weights[active[index] * stride]
        s0, s1 = s0 + outputs[offset] * weight, s1 + outputs[offset + 1] * weight
        s2, s3 = s2 + outputs[offset + 2] * weight, s3 + outputs[offset + 3] * weight
    return s0, s1, s2, s3
