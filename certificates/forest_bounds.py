"""Lagrangian upper bounds on a forest, with a rounding allowance.

Branch `2 * node + side` has a multiplier of at least 0, which is subtracted from each path through
the branch and added to each point that satisfies its test. The bound is the sum of each tree's best
reachable leaf net of its path, plus the maximum of the point term over the box.
"""

from typing import Any

import numpy as np

from ..models.exact import ROUNDOFF, UNDERFLOW
from ..models.features import Point
from ..models.forest import Forest
from ..runtime.arrays import Bools, Floats, Ints
from .boxes import BoxBatch


class ForestBounder:
    """Vertices are the nodes followed by each tree's leaves. Branches are grouped by depth."""

    exact = False

    def __init__(self, forest: Forest, anchor: Point) -> None:
        self.forest, node_count = forest, len(forest.feature)
        self.multiplier_count = 2 * node_count
        self.relu_mask = np.zeros(0, bool)
        self.size = 4 * node_count + len(forest.cells)
        self.relative_error = 4 * (self.size + len(forest.edges) + 16) * ROUNDOFF
        self.cut_nodes = np.repeat(np.arange(node_count), np.diff(forest.edge_start))
        self.cut_signs = 1 - 2 * (
            (np.arange(len(forest.edges)) - forest.edge_start[self.cut_nodes]) & 1
        )
        self.anchor_cells = forest.cells.locate(anchor)
        anchor_sides = forest.get_branches(np.arange(node_count), self.anchor_cells[forest.feature])
        self._index_vertices(anchor_sides.tolist())

    def _index_vertices(self, anchor_sides: list[int]) -> None:
        forest, node_count = self.forest, len(anchor_sides)
        features, children = forest.feature.tolist(), forest.children.tolist()
        # A read-once diagram never tests a feature twice, so only trees track the changed ones.
        is_tree = not forest.shares_nodes
        trees, depths, changed = {}, [0] * node_count, [0] * node_count
        leaves: dict[tuple[int, int], int] = {}

        def get_vertex(tree: int, child: int) -> int:
            if child < 0:
                return node_count + leaves.setdefault((tree, ~child), len(leaves))
            trees[child] = tree
            return child

        self.roots = np.array([get_vertex(*pair) for pair in enumerate(forest.roots.tolist())])
        self.heads: Ints = np.zeros(2 * node_count, np.int64)
        self.is_first_change = np.zeros(2 * node_count, bool)
        for node, feature in enumerate(features):
            for side, child in enumerate(children[node] if node in trees else ()):
                self.heads[2 * node + side] = get_vertex(trees[node], child)
                is_change = side != anchor_sides[node]
                self.is_first_change[2 * node + side] = (
                    is_change and not changed[node] >> feature & 1
                )
                if child >= 0:
                    depths[child] = max(depths[child], depths[node] + 1)
                    changed[child] = changed[node] | is_change << feature if is_tree else 0
        nodes = np.array(sorted(trees, key=depths.__getitem__), np.int64)
        levels = np.split(nodes, np.flatnonzero(np.diff(np.array(depths)[nodes])) + 1)
        self.levels = [np.concatenate([2 * level, 2 * level + 1]) for level in levels]
        self._has_single_parents = 2 * len(nodes) + len(self.roots) == len(nodes) + len(leaves)
        self.vertex_count = node_count + len(leaves)
        tree_indices, leaf_indices, vertices = np.array(
            sorted((*k, v) for k, v in leaves.items())
        ).T
        self.leaf_vertices, self.leaf_values = (
            node_count + vertices,
            forest.leaf_values[leaf_indices],
        )
        self.tree_start = np.searchsorted(tree_indices, np.arange(len(forest.roots)))
        self.magnitudes = np.maximum.reduceat(abs(self.leaf_values), self.tree_start).sum(axis=0)
        self.magnitudes += abs(forest.base)

    def bind(self, boxes: BoxBatch) -> ForestRelaxation:
        return ForestRelaxation(self, boxes)

    def is_constant(self, boxes: BoxBatch) -> Bools:
        """Return whether each tree has exactly one reachable leaf on each box."""
        is_reachable = self.bind(boxes).is_reachable[self.leaf_vertices]
        is_constant: Bools = is_reachable.sum(axis=0) == len(self.roots)
        return is_constant

    def compute_distances(self, lengths: Floats) -> Floats:
        """Return each vertex's shortest path from its root, for `lengths` of (branch, batch)."""
        distances = np.full((self.vertex_count, lengths.shape[1]), np.inf)
        distances[self.roots] = 0
        for branches in self.levels:
            arrivals = distances[branches >> 1] + lengths[branches]
            if self._has_single_parents:
                distances[self.heads[branches]] = arrivals
            else:
                np.minimum.at(distances, self.heads[branches], arrivals)
        return distances


class ForestRelaxation:
    """The vertices that are reachable within the budget, on a batch of subdomains."""

    def __init__(self, bounder: ForestBounder, boxes: BoxBatch) -> None:
        self.bounder, self.boxes, forest = bounder, boxes, bounder.forest
        live_before = _accumulate_rows(boxes.is_live.T)
        live_until_end = live_before[forest.cells.start[forest.feature + 1]]
        live_count = live_until_end - live_before[forest.cells.start[forest.feature]]
        beyond_cut = live_until_end[bounder.cut_nodes] - live_before[forest.edges]
        sums = _accumulate_rows(beyond_cut * bounder.cut_signs[:, None])
        true_count = np.diff(sums[forest.edge_start], axis=0)
        self.is_open = np.stack([true_count < live_count, true_count > 0], axis=1)
        self.is_open = self.is_open.reshape(-1, len(boxes.is_empty))
        lengths = np.where(self.is_open, 0.0, np.inf)
        if boxes.pending_costs is not None:
            costs = boxes.pending_costs.T[np.repeat(forest.feature, 2)]
            lengths += costs * bounder.is_first_change[:, None]
        self.path_costs = bounder.compute_distances(lengths)
        # Sums of costs above 2**53 round, so the comparison has a tolerance.
        self.is_reachable = self.path_costs <= boxes.remaining_budget * (1 + 1e-13)

    def bound_scores(
        self, weights: Floats, abs_weights: Floats, multipliers: Floats | None = None
    ) -> Any:
        """Like `NetworkRelaxation.bound_scores`. The default multiplier is 0."""
        bounder, forest = self.bounder, self.bounder.forest
        values = weights @ bounder.leaf_values.T
        total, scale = weights @ forest.base, abs_weights @ bounder.magnitudes
        if multipliers is not None:
            branch_multipliers = np.fmax(multipliers, 0)
            path_terms = bounder.compute_distances(
                np.where(self.is_open, branch_multipliers.T, np.inf)
            )
            values = values - path_terms[bounder.leaf_vertices].T[:, None]
            total = total + self._maximize_point_term(branch_multipliers)
            scale = scale + self._sum_multiplier_magnitudes(branch_multipliers)
        is_reachable = self.is_reachable[bounder.leaf_vertices].T[:, None]
        self.leaf_margins = np.where(is_reachable, values, -np.inf)
        total = total + np.maximum.reduceat(self.leaf_margins, bounder.tree_start, 2).sum(axis=2)
        bounds = total + bounder.relative_error * scale + UNDERFLOW
        return np.where(self.boxes.is_empty[:, None], -np.inf, bounds)

    def _sum_multiplier_magnitudes(self, branch_multipliers: Floats) -> Any:
        """Each feature's point term is a difference of prefix sums over all cuts."""
        forest = self.bounder.forest
        counts = np.repeat(np.diff(forest.edge_start) * forest.cells.n_features + 2, 2)
        return branch_multipliers @ counts[:, None]

    def _maximize_point_term(self, branch_multipliers: Floats) -> Any:
        """Start from the false branches. Each cut below the point toggles one test."""
        bounder, cells = self.bounder, self.boxes.cells
        nodes, cuts = bounder.cut_nodes, bounder.forest.edges
        is_inside = cuts < cells.start[bounder.forest.feature[nodes] + 1]
        toggles = (branch_multipliers[:, 1::2] - branch_multipliers[:, ::2])[:, nodes] * (
            bounder.cut_signs * is_inside
        )
        steps = np.array([np.bincount(cuts, row, len(cells) + 1)[:-1] for row in toggles])
        sums = _accumulate_rows(steps.T).T
        point_terms = sums[:, 1:] - sums[:, cells.start[cells.feature]]
        anchor_values = np.take_along_axis(point_terms, cells.locate(self.boxes.nearest_points), 1)
        maximum = self.boxes.maximize_sum(point_terms[:, None], anchor_values[:, None])
        return maximum + branch_multipliers[:, ::2].sum(axis=1, keepdims=True)


def _accumulate_rows(array: Any) -> Any:
    sums = np.cumsum(array, axis=0)
    return np.concatenate([np.zeros((1, sums.shape[1]), sums.dtype), sums])
