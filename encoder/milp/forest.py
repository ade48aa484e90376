"""The network-flow encoding of a forest: one unit flows from each root to a leaf.

The trees share order variables: one binary per cell, which is 1 if the feature lies in or beyond
that cell, seen from the anchor. Branches that the region or the budget excludes are dropped, and
nodes with one remaining branch are contracted.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from ...models.exact import ROUNDOFF
from ...models.features import FeatureSpace, Point
from ...models.forest import Forest
from ...models.question import Question
from ...runtime.arrays import Bools, Floats, Ints
from .constraints import AffineForm, FeatureStates, get_encodable_mask, make_sum
from .encoding import (
    DistanceFunction,
    MarginRows,
    MilpEncoder,
    MilpEncoding,
    ObjectiveKind,
    get_disjunct_rows,
    get_margin_thresholds,
)


class ForestEncoder(MilpEncoder):
    def __init__(self, forest: Forest, question: Question) -> None:
        self.forest, self.question = forest, question
        self.anchor_cells = forest.cells.locate(question.anchor)
        self.feasible_cell_mask, low, high = forest.cells.clip(question.region)
        self.is_above_anchor = (
            np.arange(len(forest.cells)) > self.anchor_cells[forest.cells.feature]
        )
        self.nearest_values = np.where(self.is_above_anchor, low, high)
        """The value in each cell that is closest to the anchor."""
        self.split_matrix, anchor_sides = self._build_split_matrix()
        oriented_children = np.take_along_axis(
            forest.children, np.column_stack([anchor_sides, 1 - anchor_sides]), axis=1
        )
        movable = np.diff(self.split_matrix.indptr) > 0
        find_branching_nodes = (
            _find_branching_nodes_in_diagrams
            if forest.is_read_once or forest.shares_nodes
            else _find_branching_nodes_in_trees
        )
        costs = (
            np.ones(len(self.anchor_cells), np.int64) if question.costs is None else question.costs
        )
        budget = int(costs.sum()) if question.budget is None else question.budget
        branching, self.node_trees, self.repeat_counts = find_branching_nodes(
            forest, oriented_children, movable, costs, budget
        )
        self.branching_nodes = np.flatnonzero(branching)
        """The nodes at which both branches are feasible."""
        self.arc_heads = _contract_arcs(
            np.append(oriented_children[self.branching_nodes].ravel(), forest.roots),
            oriented_children[:, 0],
            branching,
        )
        """Two arcs per branching node, the anchor's side first, and then one arc per root."""
        self.arc_trees = np.append(
            np.repeat(self.node_trees[self.branching_nodes], 2), np.arange(len(forest.roots))
        )

        goal, self.leaf_arcs = question.goal, np.flatnonzero(self.arc_heads < 0)
        values = forest.leaf_values[~self.arc_heads[self.leaf_arcs]]
        anchor_values = forest.leaf_values[forest.find_leaves(question.anchor[None])[0]]
        self.gains = (values - anchor_values[self.arc_trees[self.leaf_arcs]]) @ goal.weights.T
        """What each arc into a leaf adds to each margin, compared with the anchor's own leaf."""
        self.max_gains = np.zeros((len(anchor_values), len(goal.offsets)))
        np.maximum.at(self.max_gains, self.arc_trees[self.leaf_arcs], self.gains)
        self.constant = (anchor_values.sum(axis=0) + forest.base) @ goal.weights.T + goal.offsets
        size = 3 * len(anchor_values) * np.abs(values).max(axis=0, initial=0) + np.abs(forest.base)
        size = size @ np.abs(goal.weights.T) + np.abs(goal.offsets)
        self.error = size * (len(anchor_values) + forest.n_outputs + 4) * ROUNDOFF
        self.margin_upper_bounds = self.constant + self.max_gains.sum(axis=0) + self.error

    def encode(self, disjuncts: Sequence[int], objective_kind: ObjectiveKind) -> ForestEncoding:
        return ForestEncoding(self, disjuncts, objective_kind)

    def _build_split_matrix(self) -> tuple[sparse.csr_array[np.float64], Ints]:
        """Return, per node, the signed sum of order variables that is 1 off the anchor's side.

        Also return the anchor's side of each node.
        """
        forest, cell_features = self.forest, self.forest.cells.feature
        count = len(forest.feature)
        node = np.repeat(np.arange(count), np.diff(forest.edge_start))
        feature = forest.feature[node]
        up = forest.edges > self.anchor_cells[feature]
        passed = np.bincount(node[~up], minlength=count)
        rank = np.arange(len(node)) - forest.edge_start[node] - passed[node]
        feasible_cells = np.flatnonzero(self.feasible_cell_mask)
        index = np.searchsorted(feasible_cells, forest.edges) - ~up
        beyond = feasible_cells[np.clip(index, 0, len(feasible_cells) - 1)]
        exists = (index >= 0) & (index < len(feasible_cells)) & (cell_features[beyond] == feature)
        signs = np.where(np.where(up, rank, rank + 1) & 1, -1.0, 1.0)
        entries = signs[exists], (node[exists], beyond[exists])
        split_matrix = sparse.csr_array(entries, shape=(count, len(cell_features)))
        split_matrix.eliminate_zeros()
        return split_matrix, passed & 1


class ForestEncoding(MilpEncoding):
    def __init__(
        self, encoder: ForestEncoder, disjuncts: Sequence[int], objective_kind: ObjectiveKind
    ) -> None:
        super().__init__(encoder.question)
        self._encoder = encoder
        split_matrix = encoder.split_matrix[encoder.branching_nodes]
        self._add_order_variables(split_matrix.indices.astype(np.int64), objective_kind)

        rows, leaf_arcs = get_disjunct_rows(self.question, disjuncts), encoder.leaf_arcs
        gains, usable = encoder.gains[:, rows], np.ones(len(encoder.arc_heads))
        if len(disjuncts) == 1:  # exclude leaves whose loss the other trees cannot offset
            excess = (encoder.margin_upper_bounds - get_margin_thresholds(self.question))[rows]
            usable[leaf_arcs] = (
                encoder.max_gains[encoder.arc_trees[leaf_arcs]][:, rows] - gains <= excess
            ).all(axis=1)
        arcs = self.builder.add_variables(len(usable), high=usable)
        self._leaf_variables = arcs[leaf_arcs]
        self._add_flow(arcs, split_matrix)
        terms = np.zeros((self.builder.n_variables, len(rows)))
        terms[self._leaf_variables] = gains * usable[leaf_arcs, None]
        bounds = (
            side[rows] for side in (encoder.constant, encoder.error, encoder.margin_upper_bounds)
        )
        constant, error, upper_bound = bounds
        margins = MarginRows(terms, constant, error, upper_bound, np.ones(len(terms)))
        self._add_goal(disjuncts, margins, objective_kind)
        self._add_constraints(encoder.forest.cells, self._get_states)
        self._add_budget()

    def _add_order_variables(self, tested: Ints, objective_kind: ObjectiveKind) -> None:
        """Add an order variable for each `tested` cell."""
        encoder, builder, cells = self._encoder, self.builder, self._encoder.forest.cells
        mask = np.zeros(len(cells), bool)
        mask[tested] = True
        is_constrained = get_encodable_mask(self.question.constraints, self.question.region)
        mask |= is_constrained[cells.feature] & encoder.feasible_cell_mask
        mask[encoder.anchor_cells] = False
        if objective_kind is ObjectiveKind.DISTANCE:  # missing can be nearer than any number
            mask |= np.isnan(cells.low) & encoder.feasible_cell_mask & encoder.is_above_anchor
        self._cells = np.flatnonzero(mask)
        self._order_variables = builder.add_variables(len(self._cells), integral=True)
        feature, up = cells.feature[self._cells], encoder.is_above_anchor[self._cells]
        chain_ids = 2 * feature + up
        pair = np.flatnonzero(chain_ids[1:] == chain_ids[:-1])
        self._inner, self._outer = pair + ~up[pair], pair + up[pair]
        steps = self._order_variables[[self._outer, self._inner]]
        builder.add_entries(builder.add_rows(len(pair), high=0), steps, [[1], [-1]])
        first = np.delete(np.arange(len(feature)), self._outer)
        self.indicator_variables = self._order_variables[first]
        self.indicator_features = feature[first]
        two_way = np.flatnonzero(self.indicator_features[1:] == self.indicator_features[:-1])
        rows = builder.add_rows(len(two_way), high=1)
        builder.add_entries(rows, self.indicator_variables[[two_way, two_way + 1]], 1)

    def _add_flow(self, arcs: Ints, split_matrix: sparse.csr_array[np.float64]) -> None:
        encoder, builder, branching = self._encoder, self.builder, self._encoder.branching_nodes
        stay, leave = arcs[: 2 * len(branching)].reshape(-1, 2).T
        sources = arcs[2 * len(branching) :]
        builder.add_entries(builder.add_rows(len(sources), 1, 1), sources, 1)
        balance, inner = builder.add_rows(len(branching), 0, 0), encoder.arc_heads >= 0
        builder.add_entries(balance, [stay, leave], 1)
        builder.add_entries(
            balance[np.searchsorted(branching, encoder.arc_heads[inner])], arcs[inner], -1
        )
        # Nodes of one tree with the same test, none above another, share their rows. That is
        # both smaller and tighter than a pair of rows for each.
        simple = np.diff(split_matrix.indptr) == 1
        test = np.where(simple, split_matrix.indices[split_matrix.indptr[:-1]], ~branching)
        keys = np.array([encoder.node_trees[branching], encoder.repeat_counts[branching], test])
        order = np.lexsort(keys)
        starts_group = np.diff(keys[:, order], prepend=-1).any(axis=0)
        group = np.empty(len(branching), np.int64)
        group[order] = np.cumsum(starts_group) - 1
        shared = split_matrix[order[starts_group]].tocoo()
        order_variables = self._order_variables[np.searchsorted(self._cells, shared.col)]
        for flows, sign, row_high in ((leave, -1, 0), (stay, 1, 1)):
            rows = builder.add_rows(int(starts_group.sum()), high=row_high)
            builder.add_entries(rows[group], flows, 1)
            builder.add_entries(rows[shared.row], order_variables, sign * shared.data)

    def _get_states(self, feature: int) -> FeatureStates:
        """Each feasible cell of a constrained feature has an order variable, and is one state."""
        cells, region = self._encoder.forest.cells, self.question.region
        is_own = cells.feature[self._cells] == feature
        own_cells, variables = self._cells[is_own], self._order_variables[is_own]
        is_above = self._encoder.is_above_anchor[own_cells]
        indicators, state_cells = [AffineForm(1.0)], [self._encoder.anchor_cells[feature]]
        for chain in (np.flatnonzero(is_above), np.flatnonzero(~is_above)[::-1]):
            beyond = [make_sum(variables[chain[i : i + 1]]) for i in range(len(chain) + 1)]
            indicators[0] -= beyond[0]
            indicators += (inner - outer for inner, outer in pairwise(beyond))
            state_cells += own_cells[chain].tolist()
        low = np.maximum(cells.low[state_cells], region.low[feature])
        high = np.minimum(cells.high[state_cells], region.high[feature])
        return FeatureStates(indicators, low.tolist(), high.tolist())

    def _decode_model_variables(self, solution: Floats) -> Point:
        reached = solution[self._order_variables] > 0.5
        reached[self._inner[reached[self._outer]]] = False
        cells, point = self._cells[reached], self.base_point.copy()
        point[self._encoder.forest.cells.feature[cells]] = self._encoder.nearest_values[cells]
        return point

    def add_no_good_cut(self, solution: Floats) -> bool:
        taken = self._leaf_variables[solution[self._leaf_variables] > 0.5]
        self.builder.add_entries(self.builder.add_rows(1, high=len(taken) - 1), taken, 1)
        return True

    def describe_variables(self, space: FeatureSpace) -> Iterator[tuple[int, str]]:
        for variable, cell in zip(self._order_variables.tolist(), self._cells, strict=True):
            feature = int(self._encoder.forest.cells.feature[cell])
            value = space.decode_value(feature, self._encoder.nearest_values[cell])
            yield variable, f"1 moves feature {space.names[feature]!a} as far as {value!a}"

    def _get_distance_terms(self, distance_function: DistanceFunction) -> tuple[Ints, Floats]:
        feature = self._encoder.forest.cells.feature[self._cells]
        values = self._encoder.nearest_values[self._cells]
        added = distance_function(values, feature)
        added[self._outer] -= added[self._inner]
        return self._order_variables, added


def _find_branching_nodes_in_trees(
    forest: Forest, oriented_children: Ints, movable: Bools, costs: Ints, budget: int
) -> tuple[Bools, Ints, Ints]:
    """Traverse all trees by level, charging a feature's cost at its first change on a path.

    Return the mask of branching nodes, their trees, and the number of earlier branchings on the
    same feature along their path.
    """
    branching = np.zeros(len(oriented_children), bool)
    tree, repeat = np.zeros((2, len(oriented_children)), np.int64)
    nodes, tree_index = forest.roots, np.arange(len(forest.roots))
    path_cost = np.zeros(len(nodes), np.int64)
    # The features on which each path has branched, and whether it left the anchor's side there.
    path, has_diverged = np.empty((len(nodes), 0), np.int32), np.empty((len(nodes), 0), bool)
    while (inner := nodes >= 0).any():
        nodes, tree_index, path_cost = nodes[inner], tree_index[inner], path_cost[inner]
        path, has_diverged = path[inner], has_diverged[inner]
        feature = forest.feature[nodes]
        same = path == feature[:, None]
        cost_if_changed = path_cost + costs[feature] * ~(same & has_diverged).any(axis=1)
        branching[nodes] = is_branching = movable[nodes] & (cost_if_changed <= budget)
        tree[nodes], repeat[nodes] = tree_index, same.sum(axis=1)
        source = np.concatenate([np.arange(len(nodes)), np.flatnonzero(is_branching)])
        leaving = np.arange(len(source)) >= len(nodes)
        path = np.column_stack([path, np.where(is_branching, feature, -1).astype(np.int32)])[source]
        has_diverged = np.column_stack([has_diverged[source], leaving])
        path_cost = np.concatenate([path_cost, cost_if_changed[is_branching]])
        nodes, tree_index = (
            oriented_children[nodes[source], leaving.astype(np.int64)],
            tree_index[source],
        )
    return branching, tree, repeat


def _find_branching_nodes_in_diagrams(
    forest: Forest, oriented_children: Ints, movable: Bools, costs: Ints, budget: int
) -> tuple[Bools, Ints, Ints]:
    """The same in one topological pass, for shared nodes and any depth."""
    count, free = len(oriented_children), forest.is_read_once
    # A path that can test a feature twice would be charged twice, so it is not charged.
    change_costs = (costs[forest.feature] * free).tolist()
    path_cost, tree, branching = [budget + 1] * count, [0] * count, movable.tolist()
    for tree_index, root in enumerate(forest.roots.tolist()):
        if root >= 0:
            path_cost[root], tree[root] = 0, tree_index
    for node, (stay, leave) in enumerate(oriented_children.tolist()):
        cost_if_changed = path_cost[node] + change_costs[node]
        branching[node] = branching[node] and cost_if_changed <= budget
        for child, cost in (
            (stay, path_cost[node]),
            (leave if branching[node] else -1, cost_if_changed),
        ):
            if child >= 0 and cost < path_cost[child]:
                path_cost[child], tree[child] = cost, tree[node]
    repeat = np.zeros(count, np.int64) if free else np.arange(count)
    return np.array(branching, bool), np.array(tree, np.int64), repeat


def _contract_arcs(heads: Ints, stay: Ints, branching: Bools) -> Ints:
    """Redirect each arc to the next branching node or leaf, by pointer jumping."""
    successors = np.where(branching, np.arange(len(stay)), stay)
    while len(moving := np.flatnonzero((successors >= 0) & ~branching[np.maximum(successors, 0)])):
        successors[moving] = successors[successors[moving]]
    heads[heads >= 0] = successors[heads[heads >= 0]]
    return heads
