"""Selection of the branching feature, and the split of a node."""

import numpy as np

from ....bounds.dense.perturbations import bind_node
from ....bounds.dense.state import FeatureStatus
from ....runtime.arrays import Floats
from ....runtime.jit.inline import subroutine
from ....runtime.jit.pointer import as_floats, offset_pointer
from ....runtime.jit.simd import LANES, as_simd, broadcast, reduce_sum
from .state import WorkerState
from .tightening import measure_domain

_GAIN_WEIGHT = 0.1
"""The weight of a move's gain in its score, relative to its relaxation error."""
_TIE_BREAK = 1e-30
"""Without relaxation error, this selects the feature with the largest effect on the first layer."""


@subroutine
def get_node(worker: WorkerState, index: int) -> Floats:
    buffer: Floats = offset_pointer(worker.stack, index * worker.node_size)
    return buffer


@subroutine
def copy_node(worker: WorkerState, source_index: int, target_index: int) -> None:
    source = as_simd(get_node(worker, source_index))
    target = as_simd(get_node(worker, target_index))
    for block in range(worker.node_size // LANES):
        target[block] = source[block]
    worker.metadata[target_index] = worker.metadata[source_index]
    worker.crown.work += worker.node_size // 4


@subroutine
def select_branch_feature(worker: WorkerState, is_near_tie: bool) -> int:
    """Return the index in `moves.features` to branch on, or -1 if all features are fixed.

    Features with a pending cost have priority. If `is_near_tie`, discrete features come next,
    since no bound can prune the node.
    """
    crown = worker.crown
    node, moves, forms = crown.node, crown.moves, crown.forms
    dual = worker.dual
    gains = offset_pointer(as_floats(forms.gains), dual.best_lane)
    if not moves.is_budgeted:
        _score_moves(worker)
    best_index, best_priority, best_score = -1, -1, 0.0
    for free_index in range(moves.n_free):
        feature, score = moves.features[free_index], 0.0
        if node.status[feature] == FeatureStatus.FIXED:
            continue
        if node.status[feature] == FeatureStatus.COST_PENDING:
            gain = as_floats(forms.best_gains)[free_index * LANES + dual.best_lane]
            priority, score = 2, gain / moves.costs[free_index]
        else:
            n_cells, width = measure_domain(crown, feature)
            if n_cells == 1 and width == 0:
                continue
            priority = int(is_near_tie and (n_cells > 1 or crown.network.integral[feature] > 0))
            for move in range(moves.start[free_index], moves.start[free_index + 1]):
                error_score = 0.0 if moves.is_budgeted else worker.move_scores[move]
                score = max(score, error_score + _GAIN_WEIGHT * abs(gains[move * LANES]))
        if priority > best_priority or (priority == best_priority and score > best_score):
            best_index, best_priority, best_score = free_index, priority, score
    return best_index


@subroutine
def _score_moves(worker: WorkerState) -> None:
    """Attribute each ReLU's relaxation error to the moves that widen its preactivation range."""
    crown = worker.crown
    network, node, moves = crown.network, crown.node, crown.moves
    forms, workspace = crown.forms, crown.workspace
    dual = worker.dual
    n_moves, block_count = moves.start[moves.n_free], network.layer_start[1] // LANES
    for block in range(network.n_neurons // LANES):
        as_simd(worker.relaxation_gaps)[block] = broadcast(_TIE_BREAK)
    for index in range(dual.n_unstable):
        neuron = dual.unstable[index]
        low, high = node.lower[neuron], node.upper[neuron]
        weight = abs(as_floats(forms.coefficients)[neuron * LANES + dual.best_lane])
        worker.relaxation_gaps[neuron] = weight * (high / (high - low)) * (-low / (high - low))
    # `neuron_gains` has the upper and the lower bound of four neurons in each vector.
    weights = as_floats(workspace.packed)
    for move in range(n_moves):
        delta = as_simd(offset_pointer(moves.deltas, move * moves.delta_size))
        total = broadcast(0.0)
        for block in range(block_count):
            total += abs(delta[block]) * as_simd(worker.relaxation_gaps)[block]
        worker.lane_scores[move] = total
    for group in range(forms.n_bounded // 4):
        for lane in range(4):
            neuron = forms.bounded_neurons[4 * group + lane]
            weights[lane] = weights[lane + 4] = worker.relaxation_gaps[neuron] / 2
            worker.relaxation_gaps[neuron] = 0.0
        neuron_gains = offset_pointer(forms.neuron_gains, group * n_moves)
        weight = workspace.packed[0]
        for move in range(n_moves):
            worker.lane_scores[move] += abs(neuron_gains[move]) * weight
    for move in range(n_moves):
        worker.move_scores[move] = reduce_sum(worker.lane_scores[move])
    crown.work += n_moves * (10 + block_count + forms.n_bounded // 4) + 10 * dual.n_unstable


@subroutine
def split_node(worker: WorkerState, free_index: int) -> None:
    """Split the top node on a free feature. The child with the bound's maximiser is on top."""
    crown = worker.crown
    network, query, node, moves = crown.network, crown.query, crown.node, crown.moves
    feature, best_move = moves.features[free_index], worker.dual.best_moves[free_index]
    cell = moves.cell[best_move] if best_move >= 0 else moves.base_cell[feature]
    value = moves.value[best_move] if best_move >= 0 else moves.base_value[feature]
    start, end = network.cell_start[feature], network.cell_start[feature + 1]
    child = get_node(worker, worker.depth)
    copy_node(worker, worker.depth - 1, worker.depth)
    worker.depth += 1
    if node.status[feature] == FeatureStatus.COST_PENDING:
        node.status[feature] = FeatureStatus.FIXED
        bind_node(crown, child)
        node.status[feature] = FeatureStatus.COST_CHARGED
        node.remaining_budget[0] -= moves.costs[free_index]
        cell, value = query.anchor_cell[feature], query.anchor_value[feature]
        if node.low[cell] == node.high[cell]:
            node.low[cell], node.high[cell] = np.inf, -np.inf
        elif network.integral[feature]:
            node.low[cell] += node.low[cell] == value
            node.high[cell] -= node.high[cell] == value
        worker.depth -= measure_domain(crown, feature)[0] == 0 or node.remaining_budget[0] < 0
        return
    n_cells = 0
    for other in range(start, end):
        if node.low[other] <= node.high[other]:
            n_cells += 1
            cell = other if node.low[cell] > node.high[cell] else cell
    low, high = node.low[cell], node.high[cell]
    if n_cells > 1:
        node.low[cell], node.high[cell] = np.inf, -np.inf
        bind_node(crown, child)
        for other in range(start, end):
            node.low[other], node.high[other] = np.inf, -np.inf
        node.low[cell], node.high[cell] = low, high
        return
    below = above = low / 2 + high / 2
    if network.integral[feature]:
        below = np.floor(below)
        above = below + 1
    if not (low <= below < high and low < above <= high):  # two floats with none between
        below, above = low, high
    prefers_upper = value > below
    node.low[cell], node.high[cell] = (low, below) if prefers_upper else (above, high)
    bind_node(crown, child)
    node.low[cell], node.high[cell] = (above, high) if prefers_upper else (low, below)
