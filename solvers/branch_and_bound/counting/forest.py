"""Classifies boxes for an ensemble, by the smallest and largest reachable leaf of each tree."""

import numpy as np

from ....models.forest import Forest
from ....models.goal import Goal
from ....runtime.arrays import Floats, Ints
from ....runtime.jit.cache import kernel
from ....runtime.jit.inline import subroutine
from ....runtime.jit.status import KernelStatus
from ....runtime.jit.struct import Record, RecordVector, Struct
from .depth_first import DepthFirstState, can_continue, close_box, split_box


class _MarginBounds(Record):
    lower: float
    upper: float
    tree_lower: float
    tree_upper: float


class ForestCounter(Struct):
    n_trees: int
    roots: Ints
    feature: Ints
    edge_start: Ints
    edges: Ints
    """As indices of elementary intervals."""
    children: Ints
    n_rows: int
    margins: Floats
    """Per leaf and goal row. A solution has a positive sum in every row."""
    offsets: Floats
    tolerance: float
    bounds: RecordVector[_MarginBounds]
    """Per goal row, for the ensemble and for the current tree."""
    stack: Ints
    visited: Ints
    visit: int

    def __init__(self, forest: Forest, goal: Goal, interval_cell: Ints, tolerance: float) -> None:
        super().__init__()
        self.n_trees, self.n_rows, self.tolerance = len(forest.roots), len(goal.offsets), tolerance
        for name in ("roots", "feature", "edge_start", "children"):
            setattr(self, name, np.ascontiguousarray(getattr(forest, name), np.int64))
        self.edges = np.searchsorted(interval_cell, forest.edges)
        self.margins = np.ascontiguousarray(forest.leaf_values @ goal.weights.T)
        self.offsets = forest.base @ goal.weights.T + goal.tie_free_offsets
        self.bounds = np.zeros(self.n_rows, _MarginBounds.dtype)
        self.stack, self.visited = np.zeros((2, len(forest.feature) + 2), np.int64)


@kernel(_nrt=False)
def count_forest_boxes(counter: ForestCounter, state: DepthFirstState) -> None:
    bounds = counter.bounds
    while can_continue(state):
        for row in range(counter.n_rows):
            bounds[row].lower = bounds[row].upper = counter.offsets[row]
        counter.visit += 1
        max_width, branch_edge = -1.0, -1
        for tree in range(counter.n_trees):
            edge, width = _bound_tree(counter, state, counter.roots[tree]), 0.0
            for row in range(counter.n_rows):
                bounds[row].lower += bounds[row].tree_lower
                bounds[row].upper += bounds[row].tree_upper
                width += bounds[row].tree_upper - bounds[row].tree_lower
            if edge >= 0 and width > max_width:
                max_width, branch_edge = width, edge
        lower = upper = np.inf
        for row in range(counter.n_rows):
            lower, upper = min(lower, bounds[row].lower), min(upper, bounds[row].upper)
        if lower > counter.tolerance or upper < -counter.tolerance:
            close_box(state, KernelStatus.EXHAUSTED, int(lower > 0))
        elif branch_edge < 0:
            close_box(state, KernelStatus.NEAR_TIE, 0)
        else:
            node, edge = branch_edge >> 32, branch_edge & 0xFFFFFFFF
            split_box(state, counter.feature[node], counter.edges[edge])


@subroutine
def _bound_tree(counter: ForestCounter, state: DepthFirstState, root: int) -> int:
    """Set `tree_lower` and `tree_upper`. Return `node << 32 | edge` of the first test that splits
    the box, or -1.
    """
    bounds = counter.bounds
    for row in range(counter.n_rows):
        bounds[row].tree_lower, bounds[row].tree_upper = np.inf, -np.inf
    counter.stack[0], height, split_edge, steps = root, 1, -1, 0
    while height:
        height -= 1
        steps += 1
        node = counter.stack[height]
        if node < 0:
            for row in range(counter.n_rows):
                margin = counter.margins[~node * counter.n_rows + row]
                bounds[row].tree_lower = min(bounds[row].tree_lower, margin)
                bounds[row].tree_upper = max(bounds[row].tree_upper, margin)
        elif counter.visited[node] != counter.visit:
            counter.visited[node] = counter.visit
            feature = counter.feature[node]
            edge = counter.edge_start[node]
            edge_end = counter.edge_start[node + 1]
            while edge < edge_end and counter.edges[edge] <= state.box_start[feature]:
                edge += 1
            side = (edge - counter.edge_start[node]) & 1
            counter.stack[height] = counter.children[2 * node + side]
            height += 1
            if edge < edge_end and counter.edges[edge] < state.box_end[feature]:
                counter.stack[height] = counter.children[2 * node + 1 - side]
                height += 1
                if split_edge < 0:
                    split_edge = node << 32 | edge
    state.remaining_work -= steps * (15 + 2 * counter.n_rows)
    return split_edge
