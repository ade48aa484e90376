"""A forest's scores along a path on which only a few features move."""

from typing import Any

import numpy as np

from ...models.exact import ROUNDOFF
from ...models.features import Point
from ...models.forest import Forest
from ...runtime.arrays import Floats, Ints
from ...runtime.jit.cache import kernel


class ForestSweep:
    """Sends runs of consecutive points down each tree together, and sums by a difference array."""

    def __init__(self, forest: Forest, point: Point) -> None:
        self._forest, self._cells = forest, forest.cells.locate(point)
        arrays = (
            forest.roots,
            forest.feature,
            forest.edge_start,
            forest.edges,
            forest.children.ravel(),
        )
        self._arrays: Any = [np.ascontiguousarray(array, np.int64) for array in arrays]
        self._leaf_values = np.ascontiguousarray(forest.leaf_values, np.float64)

    def compute_scores(self, points: Floats, features: Ints) -> tuple[Floats, Floats]:
        """Like `Forest.compute_scores`, for points that differ from the row only in `features`."""
        forest, slots = self._forest, np.full(len(self._cells), -1)
        slots[features] = np.arange(len(features))
        cells = np.array([forest.cells.locate_values(f, points[:, f]) for f in features.tolist()])
        differences, totals = np.zeros((len(points) + 1, forest.n_outputs)), np.zeros(2)
        _accumulate(
            self._leaf_values, self._cells, slots, cells, differences, totals, *self._arrays
        )
        scores = np.cumsum(differences[:-1], axis=0) + forest.base
        magnitude, addition_count = totals[0] + np.abs(forest.base).max(), totals[1] + len(points)
        return scores, np.full(scores.shape, 2 * magnitude * (addition_count + 1) * ROUNDOFF)


@kernel
def _accumulate(
    leaf_values: Floats,
    row_cells: Ints,
    slots: Ints,
    cells: Ints,
    differences: Floats,
    totals: Floats,
    roots: Ints,
    node_features: Ints,
    edge_start: Ints,
    edges: Ints,
    children: Ints,
) -> None:
    """`totals` receives the sum of the added magnitudes, and the number of additions."""
    point_count = cells.shape[1]
    stack = np.empty((point_count + 1, 3), np.int64)  # pending runs are disjoint
    for root in roots:
        stack[0, 0], stack[0, 1], stack[0, 2], size = root, 0, point_count, 1
        while size:
            size -= 1
            node, start, end = stack[size, 0], stack[size, 1], stack[size, 2]
            while node >= 0:
                feature, side = node_features[node], -1
                slot = slots[feature]
                for index in range(start, end if slot >= 0 else start + 1):
                    cell, parity = cells[slot, index] if slot >= 0 else row_cells[feature], 0
                    for edge in range(edge_start[node], edge_start[node + 1]):
                        parity ^= edges[edge] <= cell
                    if side >= 0 and parity != side:
                        stack[size, 0], stack[size, 1], stack[size, 2] = node, index, end
                        size, end = size + 1, index
                        break
                    side = parity
                node = children[2 * node + side]
            for output in range(leaf_values.shape[1]):
                value = leaf_values[~node, output]
                differences[start, output] += value
                differences[end, output] -= value
                totals[0] += abs(value)
            totals[1] += 2
