"""Bit-parallel evaluation of a forest: each traversal routes 64 rows as the bits of one word."""

import numpy as np

from ....models.exact import ROUNDOFF
from ....models.forest import Forest
from ....runtime.arrays import Floats, Ints
from ....runtime.jit.cache import kernel
from ....runtime.jit.simd import count_set_bits


def compute_forest_scores(forest: Forest, points: Floats) -> tuple[Floats, Floats]:
    """Return what `Forest.compute_scores` does, several times faster on many rows."""
    cells, scores = forest.cells, np.tile(forest.base, (len(points), 1))
    # An edge past a feature's last cell is never reached, so it reads an extra empty word.
    feature_ends = np.repeat(cells.start[forest.feature + 1], np.diff(forest.edge_start))
    edges = np.where(forest.edges < feature_ends, forest.edges, len(cells))
    arrays = cells.start, forest.roots, forest.edge_start, edges, forest.children
    start, roots, edge_start, edges, children = (np.array(a, np.int64).ravel() for a in arrays)
    _add_leaf_values(
        np.array(points, order="C"), start, np.nan_to_num(cells.low, nan=np.inf, neginf=-np.inf),
        roots, edge_start, edges, children, np.array(forest.leaf_values, order="C"), scores,
        np.zeros(len(cells) + 1, np.int64), np.zeros(2 * 65, np.int64),
    )  # fmt: skip
    magnitude = np.abs(forest.leaf_values).max(axis=0) * len(roots) + np.abs(forest.base)
    return scores, np.broadcast_to(magnitude * (len(roots) + 1) * ROUNDOFF, scores.shape)


@kernel
def _add_leaf_values(
    points: Floats,
    cell_start: Ints,
    cell_low: Floats,
    roots: Ints,
    edge_start: Ints,
    edges: Ints,
    children: Ints,
    leaf_values: Floats,
    scores: Floats,
    masks: Ints,
    stack: Ints,
) -> None:
    """`masks[c]` has the rows in cell `c` or a later one. The masks on `stack` are disjoint."""
    for first_row in range(0, len(points), 64):
        row_count = min(64, len(points) - first_row)
        for feature in range(len(cell_start) - 1):
            first, end = cell_start[feature], cell_start[feature + 1]
            for cell in range(first, end):
                masks[cell] = 0
            for bit in range(row_count):
                value, cell, length = points[first_row + bit, feature], first, end - first
                while length > 1:
                    half = length >> 1
                    cell += 0 if value < cell_low[cell + half] else half
                    length -= half
                masks[cell] |= 1 << bit
            for cell in range(end - 2, first - 1, -1):
                masks[cell] |= masks[cell + 1]
        all_rows = -1 if row_count == 64 else (1 << row_count) - 1
        for tree in range(len(roots)):
            stack[0], stack[1], size = roots[tree], all_rows, 2
            while size:
                size -= 2
                node, rows = stack[size], stack[size + 1]
                while node >= 0:
                    true_rows = 0
                    for edge in range(edge_start[node], edge_start[node + 1]):
                        true_rows ^= masks[edges[edge]]
                    true_rows &= rows
                    if true_rows and true_rows != rows:
                        stack[size], stack[size + 1] = children[2 * node], rows ^ true_rows
                        size += 2
                    rows = true_rows if true_rows else rows
                    node = children[2 * node + (1 if true_rows else 0)]
                for output in range(leaf_values.shape[1]):
                    value, remaining = leaf_values[~node, output], rows
                    while remaining:
                        bit = count_set_bits((remaining - 1) & ~remaining)
                        scores[first_row + bit, output] += value
                        remaining &= remaining - 1
