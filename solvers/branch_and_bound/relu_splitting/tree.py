"""Depth-first branch and bound with pseudocost branching on ReLU phases, then on integer inputs."""

import numpy as np

from ....runtime.arrays import Floats
from ....runtime.jit.cache import kernel
from ....runtime.jit.inline import subroutine
from ....runtime.jit.status import KernelStatus
from .dual_bounds import certify_bound, init_multipliers, tighten_neurons
from .program import ReluProgram
from .simplex import repair_basis, reset_basis, run_dual_simplex
from .state import NodeStage, ReluTree, SimplexNode
from .vectors import copy_vector, dot_product

_INTEGRALITY_TOLERANCE = 1e-7
_MAX_VALID_BOUND = 10.0
"""The rows are scaled so that a larger bound indicates a numerical failure."""
_MAX_ROUNDS = 8
_MIN_PROGRESS = 0.9
"""A node is tightened and solved again, instead of split, while its bound falls by this factor."""


@subroutine
def _is_bounded(node: SimplexNode) -> bool:
    return (node.stage == NodeStage.SOLVED) | (node.stage == NodeStage.STALLED)


@subroutine
def _round_candidate(program: ReluProgram, node: SimplexNode, point: Floats) -> bool:
    """Round the relaxation's solution into `point`, and return whether it appears feasible."""
    n = program.n_columns
    for i in range(n):
        value = np.rint(node.value[i]) if program.integral[i] else node.value[i]
        point[i] = min(value, node.high[i]) if value > node.low[i] else node.low[i]
    point[n - 1] = 0.0
    for j in range(len(program.bias)):
        z = program.bias[j] + dot_product(program.rows[j], point, program.row_length[j])
        if j >= program.n_neurons and z < -program.rounding_error[j] - 1e-9:
            return False
        point[n + j] = max(z, 0.0)
    return True


@subroutine
def _estimate_relaxation_error(node: SimplexNode, v: int) -> float:
    """Estimate the part of the bound that is due to the relaxation of neuron `v` (BaBSR)."""
    low, high = node.low[v], node.high[v]
    return float((max(node.cost[v], 0.0) + 1e-4) * -low * high / (high - low))


@subroutine
def _select_branch_variable(program: ReluProgram, node: SimplexNode, tree: ReluTree) -> int:
    """Return the variable to branch on, or -1 if no branch would change the optimum."""
    n, branch_variable, best = program.n_columns, -1, 0.0
    for v in range(n + program.n_neurons):
        low, high, z, score = node.low[v], node.high[v], node.value[v], 0.0
        if v < n and program.integral[v] and low < high:
            fraction = abs(z - np.rint(z))
            score = 1e-6 * fraction if fraction > _INTEGRALITY_TOLERANCE else 1e-40 * (high - low)
        elif v >= n and low < 0 < high:
            gap = node.output[v] - max(z, 0.0)
            if gap > 1e-8:
                lower_pseudocost = (tree.bound_decreases[2 * v] + 1e-3) / (
                    tree.removed_errors[2 * v] + 1e-3
                )
                upper_pseudocost = (tree.bound_decreases[2 * v + 1] + 1e-3) / (
                    tree.removed_errors[2 * v + 1] + 1e-3
                )
                score = _estimate_relaxation_error(node, v) * np.sqrt(
                    lower_pseudocost * upper_pseudocost
                )
            if not score > 0 and (node.stage == NodeStage.STALLED or gap > 1e-13):
                score = 1e-50
        if score > best:
            branch_variable, best = v, score
    return branch_variable


@subroutine
def _split_node(node: SimplexNode, child: SimplexNode, v: int, is_input: bool) -> None:
    """Split `node` on variable `v`. `child` gets the side with the relaxation's solution."""
    copy_vector(child.float_buffer, node.float_buffer)
    for i in range(len(node.int_buffer)):
        child.int_buffer[i] = node.int_buffer[i]
    z, below, above, error = node.value[v], 0.0, 0.0, 0.0
    if is_input:
        below = min(np.floor(z), node.high[v] - 1) if z > node.low[v] else node.low[v]
        above = below + 1
    else:
        error = _estimate_relaxation_error(node, v)
    lower, upper = (node, child) if z > (below + above) / 2 else (child, node)
    lower.high[v], upper.low[v] = below, above
    lower.parent_branch, upper.parent_branch = 2 * v, 2 * v + 1
    child.stage, child.bound = node.stage, node.bound
    for half in (lower, upper):
        half.pivot_count = half.restart_count = half.tightening_rounds = half.next_neuron = 0
        half.previous_bound, half.removed_error = 0.0, error


@subroutine
def _solve_node(program: ReluProgram, tree: ReluTree, node: SimplexNode) -> bool:
    """Run the simplex on `node` for the remaining work, and return whether it is pruned."""
    n, m = program.n_columns, len(program.bias)
    pivot_work, pivot_limit = m * (3 * m + n // 2) + 40 * (n + m) + 2000, 10 * m + 100
    if node.stage == NodeStage.NEW:
        init_multipliers(program, node, tree.workspace.form)
    bound, status, pivots = certify_bound(program, node), KernelStatus.OPTIMAL, 0
    if not bound < 0:
        if node.stage != NodeStage.WARM:
            reset_basis(node)
        repair_basis(program, node, tree.workspace)
        max_pivots = min(max(tree.remaining_work // pivot_work, 32), pivot_limit)
        status, pivots = run_dual_simplex(program, node, tree.workspace, bound, max_pivots)
        bound = certify_bound(program, node)
    tree.remaining_work -= (pivots + 3) * pivot_work
    node.stage, node.pivot_count = NodeStage.WARM, node.pivot_count + pivots
    if status == KernelStatus.PAUSED and node.pivot_count < pivot_limit and not bound < 0:
        return False
    decrease = node.bound - max(bound, 0.0)
    if 0 < node.removed_error < _MAX_VALID_BOUND and abs(decrease) < _MAX_VALID_BOUND:
        tree.bound_decreases[node.parent_branch] += max(decrease, 0.0)
        tree.removed_errors[node.parent_branch] += node.removed_error
    node.removed_error = node.pivot_count = node.next_neuron = 0
    if status == KernelStatus.OPTIMAL and abs(bound - node.value[n - 1]) < 1e-5:
        node.stage = NodeStage.SOLVED
    elif node.restart_count:
        node.stage = NodeStage.STALLED
    else:
        node.stage = NodeStage.COLD if bound < _MAX_VALID_BOUND else NodeStage.NEW
        node.restart_count = 1
    node.previous_bound, node.bound = node.bound, bound
    return bound < 0


@subroutine
def _tighten_node(program: ReluProgram, tree: ReluTree, node: SimplexNode) -> bool:
    """Tighten a solved `node`, then split it or schedule another solve. Return whether it is
    closed.
    """
    n = program.n_columns
    bound, v = node.bound, node.branch_variable
    if v < 0:
        for i in range(n - 1):
            tree.is_undecided |= node.low[i] < node.high[i]
        return True
    if bound < _MAX_VALID_BOUND:
        multipliers, start = tree.tightening_multipliers, node.next_neuron
        next_neuron, tree.remaining_work = tighten_neurons(
            program, node, tree.workspace, multipliers, bound, start, tree.remaining_work
        )
        node.next_neuron = next_neuron
        if next_neuron < program.n_neurons:
            return next_neuron < 0
    restart_stage = NodeStage.COLD if bound < _MAX_VALID_BOUND else NodeStage.NEW
    node.stage = NodeStage.WARM if node.stage == NodeStage.SOLVED else restart_stage
    low, high = node.low[v], node.high[v]
    is_open = low < high if v < n else low < 0 < high
    is_improving = not node.tightening_rounds or bound < _MIN_PROGRESS * node.previous_bound
    if not is_open or (is_improving and node.tightening_rounds < _MAX_ROUNDS):
        node.tightening_rounds += 1
    else:
        _split_node(node, tree.nodes[tree.depth], v, v < n)
        tree.depth += 1

    return False


@kernel(_nrt=False)
def explore_nodes(program: ReluProgram, tree: ReluTree) -> KernelStatus:
    """Search until `tree.remaining_work` is used up. After `CANDIDATE`, check `tree.candidate`."""
    while tree.depth:
        if tree.remaining_work <= 0:
            return KernelStatus.PAUSED
        if tree.depth == tree.capacity:
            return KernelStatus.STACK_FULL
        node = tree.nodes[tree.depth - 1]
        if _is_bounded(node):
            is_closed = _tighten_node(program, tree, node)
        else:
            is_closed = _solve_node(program, tree, node)
            if not is_closed and _is_bounded(node):
                node.branch_variable = _select_branch_variable(program, node, tree)
                if _round_candidate(program, node, tree.candidate) or node.branch_variable < 0:
                    return KernelStatus.CANDIDATE
        tree.depth -= is_closed
    return KernelStatus.EXHAUSTED
