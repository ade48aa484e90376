"""Minimum-cost paths in a read-once decision diagram, by dynamic programming."""

from ....runtime.arrays import Ints
from ....runtime.jit.cache import kernel
from .layout import ForestStack, to_int64

UNREACHED = 2**62


@kernel(_nrt=False)
def compute_shortest_paths(stack: ForestStack, predecessor: Ints, path_cell: Ints) -> None:
    """Set each node's `path_cost`, and the `predecessor` and `path_cell` of its cheapest path."""
    nodes, n_leaves = stack.nodes, stack.levels[0].nodes
    for u in range(stack.levels[1].nodes):
        nodes[u].path_cost = UNREACHED
    nodes[stack.roots[0].node].path_cost = 0
    for u in range(to_int64(stack.levels[1].nodes) - 1, to_int64(n_leaves) - 1, -1):
        node = nodes[u]
        if node.path_cost == UNREACHED:
            continue
        test = stack.tests[stack.slots[node.slot].test]
        group = stack.groups[test.group]
        e, side = to_int64(test.start), 0
        for c in range(group.start, group.end):
            while e < test.end and stack.edges[e].cell == c:
                e, side = e + 1, side ^ 1
            child = node.high if side else node.low
            path_cost = node.path_cost + (0 if c == group.anchor_cell else group.cost)
            if stack.cells[c].child_mask and path_cost < nodes[child].path_cost:
                nodes[child].path_cost, predecessor[child], path_cell[child] = path_cost, u, c


@kernel(_nrt=False)
def trace_path(stack: ForestStack, predecessor: Ints, path_cell: Ints, leaf: int) -> None:
    """Set `solution` to the cells on the cheapest path to `leaf`, and to the anchor's elsewhere."""
    for feature in range(len(stack.solution)):
        stack.solution[feature] = stack.groups[feature].anchor_cell
    node_index = leaf
    while node_index != stack.roots[0].node:
        cell, node_index = path_cell[node_index], predecessor[node_index]
        test = stack.tests[stack.slots[stack.nodes[node_index].slot].test]
        stack.solution[test.group] = cell
