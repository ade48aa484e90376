"""Depth-first branch and bound over subdomains, with periodic best-first jumps."""

import numpy as np

from ....bounds.dense.crown import propagate_bounds
from ....bounds.dense.evaluation import evaluate_point
from ....bounds.dense.perturbations import bind_node, enumerate_moves, init_root_node
from ....bounds.dense.state import FeatureStatus
from ....runtime.jit.cache import kernel
from ....runtime.jit.inline import subroutine
from ....runtime.jit.pointer import as_floats, offset_pointer
from ....runtime.jit.simd import LANES, as_simd, broadcast
from ....runtime.jit.status import KernelStatus
from ..constraints.packing import PackedConstraints
from .branching import copy_node, get_node, select_branch_feature, split_node
from .coupling import (
    propagate_node,
    reduce_constrained_distance,
    repair_point,
    select_coupled_feature,
)
from .dual import (
    bound_lagrangians,
    compute_row_constant,
    increase_row_multiplier,
    optimize_dual_bound,
)
from .state import WorkerState
from .tightening import reset_segments, tighten_domain
from .witnesses import compute_move_distances, evaluate_candidate, load_candidate, reduce_distance

_TIE_TOLERANCE_FACTOR = 16
"""A node is near a tie if its bound is at most the tolerance plus this many rounding errors."""
_REBOUND_FRACTION = 0.8
"""A node that is reduced to this fraction is bounded again instead of split."""
_NODES_PER_JUMP = 64
"""The interval between jumps increases by one per this many nodes."""
_MAX_JUMP_FLOATS = 4_000_000
"""Jumps increase the number of open nodes, so they stop at this stack size."""


@kernel(_nrt=False)
def init_search(worker: WorkerState) -> None:
    """Reset the stack to the root node of the loaded question."""
    crown = worker.crown
    query = crown.query
    bind_node(crown, worker.stack)
    init_root_node(crown)
    metadata = worker.metadata[0]
    metadata.disjunct = 0 if query.n_disjuncts == 1 else -1
    metadata.is_reported = metadata.tie_streak = 0
    for index in range(crown.node.size, worker.node_size):
        worker.stack[index] = -1.0  # no dual variables to inherit
    worker.depth, worker.node_count, worker.next_jump = min(1, query.n_disjuncts), 0, 0
    worker.dropped_count = worker.drops_ties = 0


@kernel(_nrt=False)
def explore_nodes(
    worker: WorkerState, constraints: PackedConstraints | None, work: int
) -> KernelStatus:
    """Search for about `work` processor cycles.

    After `FOUND`, `CANDIDATE` and `NEAR_TIE`, the point is in `crown.point.coordinates`.
    `EXHAUSTED` proves infeasibility only if `dropped_count` is 0.
    """
    crown = worker.crown
    network = crown.network
    dual = worker.dual
    work_limit = crown.work + work
    while worker.depth:
        if crown.work > work_limit:
            return KernelStatus.PAUSED
        if worker.depth + crown.query.n_disjuncts >= worker.capacity:
            return KernelStatus.STACK_FULL
        metadata = worker.metadata[worker.depth - 1]
        if worker.node_count >= worker.next_jump and not metadata.is_reported:
            _jump_to_best_node(worker)
        buffer = get_node(worker, worker.depth - 1)
        bind_node(crown, buffer)
        dual.slopes = offset_pointer(buffer, crown.node.size)
        dual.envelope_weights = offset_pointer(dual.slopes, network.n_neurons)
        dual.multipliers = offset_pointer(dual.slopes, 2 * network.n_neurons)
        worker.node_count += 1
        if constraints is not None:  # noqa: SIM102 (Numba prunes only a plain test)
            if not propagate_node(crown, constraints):
                worker.depth -= 1
                continue
        enumerate_moves(crown)
        _classify_features(worker)
        propagate_bounds(crown, 0)
        if metadata.disjunct < 0:
            _split_disjuncts(worker)
            continue
        status = _process_node(worker, constraints)
        if status != KernelStatus.PAUSED:
            return status
    return KernelStatus.EXHAUSTED


@subroutine
def _jump_to_best_node(worker: WorkerState) -> None:
    """Move the node with the best margin to the top, so that a long proof delays no solution."""
    worker.next_jump = worker.node_count + 4 + worker.node_count // _NODES_PER_JUMP
    if worker.depth * worker.node_size < _MAX_JUMP_FLOATS:
        best = top = worker.depth - 1
        for index in range(top):
            if worker.metadata[index].best_margin > worker.metadata[best].best_margin:
                best = index
        if best != top:
            copy_node(worker, top, top + 1)
            copy_node(worker, best, top)
            copy_node(worker, top + 1, best)


@subroutine
def _classify_features(worker: WorkerState) -> None:
    crown = worker.crown
    network, node, moves = crown.network, crown.node, crown.moves
    worker.has_real_feature = 0
    for free_index in range(moves.n_free):
        feature = moves.features[free_index]
        if not moves.is_budgeted:
            node.status[feature], moves.costs[free_index] = FeatureStatus.COST_CHARGED, 0.0
        if not network.integral[feature]:
            for cell in range(network.cell_start[feature], network.cell_start[feature + 1]):
                worker.has_real_feature |= node.low[cell] < node.high[cell]
    if worker.distance_scale:
        compute_move_distances(worker)


@subroutine
def _split_disjuncts(worker: WorkerState) -> None:
    """Replace the root by one node for each disjunct that no single row refutes."""
    crown = worker.crown
    query = crown.query
    dual = worker.dual
    n_rows = query.goal_start[query.n_disjuncts]
    for start in range(0, n_rows, LANES):
        count = min(LANES, n_rows - start)
        for row in range(count + 1):
            dual.trial_multipliers[row] = broadcast(0.0)
        for row in range(count):
            as_floats(dual.trial_multipliers)[row * LANES + row] = 1.0
            dual.row_constants[row] = compute_row_constant(worker, start + row)
        bound_lagrangians(worker, start, count)
        as_simd(dual.row_bounds)[start // LANES] = crown.forms.totals[1]
    worker.depth = 0
    for disjunct in range(query.n_disjuncts):
        bound = np.inf
        for row in range(query.goal_start[disjunct], query.goal_start[disjunct + 1]):
            bound = min(bound, dual.row_bounds[row])
        if bound < 0:
            continue
        copy_node(worker, 0, worker.depth)
        worker.metadata[worker.depth].disjunct = disjunct
        worker.metadata[worker.depth].best_margin = bound
        worker.depth += 1
    worker.next_jump = 0


@subroutine
def _process_node(worker: WorkerState, constraints: PackedConstraints | None) -> KernelStatus:
    """Prune, tighten or split the top node. Return `PAUSED` unless there is a point to report."""
    crown = worker.crown
    query, moves, point = crown.query, crown.moves, crown.point
    dual = worker.dual
    metadata = worker.metadata[worker.depth - 1]
    worker.violated = worker.violated if metadata.is_reported else -1
    reset_segments(worker)
    disjunct = metadata.disjunct
    bound = optimize_dual_bound(worker, disjunct)
    if bound < 0:
        worker.depth -= 1
        return KernelStatus.PAUSED
    margin, use_center = evaluate_candidate(worker, disjunct, 0), 0
    violated_row = point.worst_row
    if worker.has_real_feature:
        center_margin = evaluate_candidate(worker, disjunct, 1)
        if center_margin > margin:
            margin, use_center, violated_row = center_margin, 1, point.worst_row
    metadata.best_margin = margin
    tolerance = _compute_tie_tolerance(worker)
    # Halving clipped boxes often leaves a bound of exactly 0 at a corner, which is no tie.
    metadata.tie_streak = metadata.tie_streak + 1 if bound <= query.tolerance + tolerance else 0
    is_near_tie = metadata.tie_streak > (0 if margin >= -tolerance else 2)
    if not metadata.is_reported and (margin > query.tolerance or is_near_tie or moves.n_free == 0):
        metadata.is_reported = 1
        worker.is_candidate = margin > -np.inf
        margin = _load_solution(worker, constraints, use_center)
        if worker.is_candidate and margin > query.tolerance + point.margin_error:
            if constraints is None:
                reduce_distance(worker, margin)
            if constraints is not None:
                reduce_constrained_distance(worker, constraints)
            if not evaluate_point(crown) > query.tolerance + point.margin_error:
                _load_solution(worker, constraints, use_center)
            return KernelStatus.FOUND
        worker.is_candidate &= not margin < -query.tolerance - point.margin_error
        status = KernelStatus.CANDIDATE if worker.is_candidate else KernelStatus.PAUSED
        if moves.n_free == 0:
            worker.depth -= 1
            return status
        if is_near_tie and not (worker.has_real_feature and worker.drops_ties):
            return KernelStatus.NEAR_TIE
        if worker.is_candidate and not is_near_tie:
            return status
    metadata.is_reported = 0
    if is_near_tie and worker.has_real_feature and worker.drops_ties:
        worker.dropped_count += 1
        worker.depth -= 1
        return KernelStatus.PAUSED
    remaining = tighten_domain(worker) if moves.n_free else 0.0
    if remaining == 0:
        worker.depth -= 1
    elif remaining > _REBOUND_FRACTION or is_near_tie:
        if dual.n_rows > 1 and metadata.best_margin > -np.inf and not is_near_tie:
            increase_row_multiplier(worker, violated_row - dual.first_row)
        free_index = -1
        if constraints is not None:
            free_index = select_coupled_feature(worker, constraints)
        if free_index < 0:
            free_index = select_branch_feature(worker, is_near_tie)
        if free_index >= 0:
            split_node(worker, free_index)
    return KernelStatus.PAUSED


@subroutine
def _load_solution(
    worker: WorkerState, constraints: PackedConstraints | None, use_center: int
) -> float:
    """Store the candidate in `crown.point`, repaired if possible, and return its margin."""
    load_candidate(worker, use_center)
    if constraints is not None:
        worker.is_candidate &= repair_point(worker, constraints)
    return evaluate_point(worker.crown)


@subroutine
def _compute_tie_tolerance(worker: WorkerState) -> float:
    crown = worker.crown
    network, query, relus = crown.network, crown.query, crown.relus
    dual = worker.dual
    coefficients = offset_pointer(as_floats(crown.forms.coefficients), dual.best_lane)
    rounding = query.underflow
    for layer in range(network.n_layers):
        start = network.layer_start[layer]
        for index in range(relus.n_active[layer]):
            neuron = start + relus.active[start + index]
            rounding += abs(coefficients[neuron * LANES]) * relus.rounding_error[neuron]
    for row in range(dual.n_rows - (worker.distance_scale > 0)):
        rounding += dual.row_constants[row] - (
            query.goal_offsets[dual.first_row + row] + query.tolerance
        )
    return float(query.tolerance + _TIE_TOLERANCE_FACTOR * rounding)
