"""The neutral form of every branching model: diagrams, trees and their ensembles."""

from bisect import bisect_right
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from ..runtime.arrays import Floats, Ints, as_int_sequence
from .cells import Cells
from .exact import ROUNDOFF, find_common_denominator
from .features import Point, Region


@dataclass(frozen=True, eq=False)
class Forest:
    """Scores that are `base` plus the value of the leaf reached from each root.

    A root or child `i >= 0` is a node, and `i < 0` is the leaf `~i`. Nodes come before their
    children. Node `u` tests `feature[u]`: it takes `children[u, 1]` when an odd number of its
    ascending `edges[edge_start[u]:edge_start[u + 1]]` are at most the feature's cell (an index
    into `cells`), and `children[u, 0]` otherwise. So a threshold is one edge, and any set of
    cells is a few. Each root is a tree or a diagram, which shares nodes; roots share none. A path
    may test a feature again, unless the forest is a single diagram.
    """

    cells: Cells
    roots: Ints
    feature: Ints
    edge_start: Ints
    edges: Ints
    children: Ints
    leaf_values: Floats
    """One row per leaf, one column per output."""
    base: Floats
    is_read_once: bool = False
    """Whether it has been checked that no path tests a feature twice."""

    @property
    def n_outputs(self) -> int:
        return len(self.base)

    @cached_property
    def shares_nodes(self) -> bool:
        return bool(np.bincount(self.children[self.children >= 0]).max(initial=0) > 1)

    @cached_property
    def grid(self) -> float:
        """A number of which every output is an integer multiple, or 0 if it is below 2**-50."""
        denominator = max(
            find_common_denominator(self.leaf_values), find_common_denominator(self.base)
        )
        return 1 / denominator if denominator < 2**50 else 0.0

    def get_branches(self, nodes: Ints, cells: Ints) -> Ints:
        """Return the child, 0 or 1, that each node takes for the matching cell."""
        return (self.find_next_edges(nodes, cells) - self.edge_start[nodes]) & 1

    def find_next_edges(self, nodes: Ints, cells: Ints) -> Ints:
        """Return the index in `edges` past each node's edges that are at most the matching cell."""
        first, end = self.edge_start[nodes], self.edge_start[nodes + 1]
        indices: Ints = first + ((first < end) & (self._padded_edges[first] <= cells))
        if len(multiple := np.flatnonzero(end - first > 1)):
            keys = nodes[multiple] * (len(self.cells) + 1) + cells[multiple]
            indices[multiple] = np.searchsorted(self._edge_keys, keys, side="right")
        return indices

    def find_leaves(self, points: Floats) -> Ints:
        """Return the leaf that each row of points reaches from each root."""
        cells = self.cells.locate(points)
        if len(points) == len(self.roots) == 1:  # a diagram can be too deep to traverse by level
            return np.array([[self._traverse_single_root(cells[0].tolist())]])
        current = np.tile(self.roots, len(points))
        active = np.flatnonzero(current >= 0)
        while len(active):
            nodes = current[active]
            tested = cells[active // len(self.roots), self.feature[nodes]]
            current[active] = self.children[nodes, self.get_branches(nodes, tested)]
            active = active[current[active] >= 0]
        return ~current.reshape(len(points), len(self.roots))

    def compute_scores(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the outputs for rows of points, and a bound on the rounding error of each."""
        values = self.leaf_values[self.find_leaves(points)]
        magnitude = np.abs(values).sum(axis=1) + np.abs(self.base)
        return values.sum(axis=1) + self.base, magnitude * (len(self.roots) + 1) * ROUNDOFF

    def compute_exact_scores(self, point: Point) -> list[Fraction]:
        terms = np.vstack([self.base, self.leaf_values[self.find_leaves(point[None])[0]]])
        return [sum(map(Fraction, column), Fraction()) for column in terms.T.tolist()]

    def bound_scores(self, region: Region) -> tuple[Floats, Floats]:
        """Bound each output by the sums of the roots' extreme leaves, whatever the region."""
        links = np.r_[self.roots, self.children.ravel()]
        root_indices = np.r_[np.arange(len(self.roots)), np.repeat(self.root_indices, 2)]
        is_leaf = (links < 0) & (root_indices >= 0)
        extremes = np.full((2, len(self.roots), self.n_outputs), -np.inf)
        for sign, maxima in zip((-1, 1), extremes, strict=True):
            np.maximum.at(maxima, root_indices[is_leaf], sign * self.leaf_values[~links[is_leaf]])
        magnitude = np.abs(extremes).sum(axis=1) + np.abs(self.base)
        negated_low, high = extremes.sum(axis=1) + magnitude * (len(self.roots) + 2) * ROUNDOFF
        return self.base - negated_low, self.base + high

    @cached_property
    def root_indices(self) -> Ints:
        """The index of each node's root, or -1 if no root reaches it."""
        if len(self.roots) == 1:  # a diagram can be too deep to traverse level by level
            return np.zeros(len(self.feature), np.int64)
        indices = np.full(len(self.feature), -1)
        nodes = self.roots[self.roots >= 0]
        indices[nodes] = np.flatnonzero(self.roots >= 0)
        while len(nodes):
            children = self.children[nodes].ravel()
            indices[children[children >= 0]] = np.repeat(indices[nodes], 2)[children >= 0]
            nodes = children[children >= 0]
            nodes = np.unique(nodes) if self.shares_nodes else nodes
        return indices

    def _traverse_single_root(self, cells: list[int]) -> int:
        arrays = self.feature, self.edge_start, self.edges, self.children
        feature, start, edges, children = map(as_int_sequence, arrays)
        current = int(self.roots[0])
        while current >= 0:
            edge_count = (
                bisect_right(edges, cells[feature[current]], start[current], start[current + 1])
                - start[current]
            )
            current = children[2 * current + (edge_count & 1)]
        return ~current

    @cached_property
    def _padded_edges(self) -> Ints:
        return np.append(self.edges, 0)

    @cached_property
    def _edge_keys(self) -> Ints:
        node_index = np.repeat(np.arange(len(self.feature)), np.diff(self.edge_start))
        return node_index * (len(self.cells) + 1) + self.edges
