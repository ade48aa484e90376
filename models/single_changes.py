"""A forest's scores after every change of one feature, in time linear in the visited nodes."""

import numpy as np

from ..runtime.arrays import Floats
from .exact import ROUNDOFF
from .features import Point
from .forest import Forest


def score_single_changes(forest: Forest, point: Point) -> tuple[Floats, Floats]:
    """Return the scores with each cell substituted into `point`, and a bound on their error.

    Ranges of one feature's cells descend each tree whose path for `point` tests that feature.
    """
    cells, reference_cells = forest.cells, forest.cells.locate(point)
    reference_leaves, keys = forest.find_leaves(point[None])[0], [np.zeros(0, np.int64)]
    trees, nodes = np.arange(len(forest.roots)), forest.roots
    while (is_inner := nodes >= 0).any():
        trees, nodes = trees[is_inner], nodes[is_inner]
        keys.append(trees * cells.n_features + forest.feature[nodes])
        nodes = forest.children[
            nodes, forest.get_branches(nodes, reference_cells[forest.feature[nodes]])
        ]
    trees, features = np.divmod(np.unique(np.concat(keys)), cells.n_features)
    nodes, first, end = forest.roots[trees], cells.start[features], cells.start[features + 1]
    differences, magnitude = np.zeros((len(cells) + 1, forest.n_outputs)), 0.0
    edges, count = np.append(forest.edges, 0), len(cells) + len(forest.roots) + 4
    while len(nodes):
        is_leaf = nodes < 0
        deltas = (
            forest.leaf_values[~nodes[is_leaf]]
            - forest.leaf_values[reference_leaves[trees[is_leaf]]]
        )
        np.add.at(differences, first[is_leaf], deltas)
        np.subtract.at(differences, end[is_leaf], deltas)
        magnitude, count = magnitude + 2 * np.abs(deltas).sum(axis=0), count + 2 * len(deltas)
        trees, nodes, first, end = (array[~is_leaf] for array in (trees, nodes, first, end))
        is_moved = forest.feature[nodes] == cells.feature[first]
        tested = np.where(is_moved, first, reference_cells[forest.feature[nodes]])
        next_edge = forest.find_next_edges(nodes, tested)
        is_cut = is_moved & (next_edge < forest.edge_start[nodes + 1]) & (edges[next_edge] < end)
        cuts = np.where(is_cut, edges[next_edge], end)
        children = forest.children[nodes, (next_edge - forest.edge_start[nodes]) & 1]
        # The range up to the next edge descends, and the rest stays at the node.
        trees, nodes = np.append(trees, trees[is_cut]), np.append(children, nodes[is_cut])
        first, end = np.append(first, cuts[is_cut]), np.append(cuts, end[is_cut])
    scores, error = forest.compute_scores(point[None])
    total_error = error + count * ROUNDOFF * (magnitude + np.abs(scores))
    return scores + np.cumsum(differences[:-1], axis=0), total_error
