"""Rewrites a core over one-hot indicator columns as a core over categorical features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..runtime.arrays import Bools, Floats, Ints
from .cells import Cells
from .classifier import Core
from .exact import to_fractions
from .forest import Forest
from .graph.builder import GraphBuilder
from .graph.network import GraphNetwork
from .network import Layer, Network
from .relevance import get_relevant_features


@dataclass(frozen=True, eq=False)
class Grouping:
    """Maps features to columns. Arrays over the columns, except `sizes`."""

    feature: Ints
    is_member: Bools
    code: Ints
    """For a member, the code of its group at which it is set, or -1 if it is never set."""
    values: Floats
    """For a member, its coordinate when unset (row 0) and when set (row 1)."""
    sizes: Ints
    """For each feature, the number of codes of a group, or else 0."""

    @cached_property
    def first_column(self) -> Ints:
        return np.unique(self.feature, return_index=True)[1]

    def expand_points(self, points: Floats) -> Floats:
        """Return the columns' values for points over the features."""
        columns = points[..., self.feature]
        indicators = np.where(columns == self.code, self.values[1], self.values[0])
        return np.where(self.is_member, indicators, columns)


def group_core(core: Core, grouping: Grouping) -> Core:
    cells, source_cells = _group_cells(core.cells, grouping)
    # The cells of each member when unset and when set.
    member_cells = core.cells.locate(grouping.values)
    if isinstance(core, Forest):
        return _group_forest(core, grouping, cells, member_cells)
    is_dense = isinstance(core, Network)
    weights = core.layers[0].exact_parameters[0] if is_dense else np.eye(core.n_columns)
    flag_column, value_column, weights = _group_weights(
        core, weights, grouping, cells, source_cells, member_cells
    )
    if isinstance(core, Network):
        first, *others = core.layers
        layers = Layer.from_arrays(weights, first.exact_parameters[1], first.relu_mask), *others
        if (mask := core.unfolded_mask) is not None:
            # A group's weights sum its members', so it keeps their signs only if all are 0.
            is_mixed = ~mask | (grouping.is_member & get_relevant_features(core))
            mask = np.bincount(grouping.feature, is_mixed) == 0
        if (cancelled_mask := core.cancelled_mask) is not None:
            cancelled_mask = np.bincount(grouping.feature, cancelled_mask) > 0
        return Network(
            cells,
            flag_column,
            value_column,
            layers,
            is_relaxation=core.is_relaxation,
            unfolded_mask=mask,
            cancelled_mask=cancelled_mask,
        )
    builder = GraphBuilder(len(weights))
    columns = builder.add_dense(
        builder.inputs.ids[None], weights.astype(float), np.zeros(core.n_columns)
    )
    graph = builder.build(builder.add_graph(core.graph, columns))
    return GraphNetwork(cells, flag_column, value_column, graph, core.roundoff)


def _group_cells(cells: Cells, grouping: Grouping) -> tuple[Cells, Ints]:
    """Return one cell per code of each group, and the original index of each other cell."""
    first, is_group = grouping.first_column, grouping.sizes > 0
    counts = np.where(is_group, grouping.sizes, np.diff(cells.start)[first])
    start = np.append(0, np.cumsum(counts))
    feature = np.repeat(np.arange(len(counts)), counts)
    offset = np.arange(start[-1]) - start[feature]
    source = np.where(is_group[feature], -1, cells.start[first][feature] + offset)
    low, high = (np.where(source < 0, offset, bounds[source]) for bounds in (cells.low, cells.high))
    return Cells(start, low, high, cells.integral[first] | is_group), source


def _group_forest(forest: Forest, grouping: Grouping, cells: Cells, member_cells: Ints) -> Forest:
    column, nodes = forest.feature, np.arange(len(forest.feature))
    feature, is_member, code = (
        grouping.feature[column],
        grouping.is_member[column],
        grouping.code[column],
    )
    unset_branch, set_branch = (forest.get_branches(nodes, row[column]) for row in member_cells)
    swap = is_member & (unset_branch == 1)
    children = np.where(swap[:, None], forest.children[:, ::-1], forest.children)

    old_nodes = np.repeat(nodes, np.diff(forest.edge_start))
    shifted = forest.edges + (cells.start[feature] - forest.cells.start[column])[old_nodes]
    keep = ~is_member[old_nodes]
    # A test of a member sends the cell of its code, and no other, to the second child.
    splits = np.flatnonzero(is_member & (unset_branch != set_branch) & (code >= 0))
    edge_nodes = np.concat([old_nodes[keep], splits, splits])
    code_cells = cells.start[feature[splits]] + code[splits]
    edges = np.concat([shifted[keep], code_cells, code_cells + 1])
    at_start = edges == cells.start[feature[edge_nodes]]
    children[edge_nodes[at_start]] = children[edge_nodes[at_start], ::-1]
    is_inner = ~at_start & (edges < cells.start[feature[edge_nodes] + 1])
    edge_nodes, edges = edge_nodes[is_inner], edges[is_inner]
    order = np.lexsort((edges, edge_nodes))
    edge_start = np.searchsorted(edge_nodes[order], np.arange(len(nodes) + 1))
    return replace(
        forest, cells=cells, feature=feature, edge_start=edge_start, edges=edges[order],
        children=children, is_read_once=False,
    )  # fmt: skip


def _group_weights(
    network: Network | GraphNetwork,
    weights: Any,
    grouping: Grouping,
    cells: Cells,
    source_cells: Ints,
    member_cells: Ints,
) -> tuple[Ints, Ints, Any]:
    """Return the new flag and value columns, and `weights` with one row for each new column."""
    is_code = source_cells < 0
    source_columns = np.column_stack([network.flag_column, network.value_column])[source_cells]
    source_columns[is_code] = -1
    is_used = source_columns >= 0
    is_used[is_code, 0] = True
    new_columns = np.where(is_used, np.cumsum(is_used).reshape(-1, 2) - 1, -1)

    members = np.flatnonzero(grouping.is_member)
    flags, values = (
        c[member_cells[:, members]] for c in (network.flag_column, network.value_column)
    )
    if (flags >= 0).any() or not np.array_equal(
        grouping.values[:, members].T, [[0, 1]] * len(members)
    ):
        weights = to_fractions(weights)  # several terms are summed for each code
    padded: Any = np.vstack([weights, np.zeros_like(weights[:1])])  # row -1 is "no column"
    multipliers = grouping.values[:, members, None].astype(np.int64)
    unset_rows, set_rows = padded[flags] + padded[values] * multipliers
    new_weights = padded[source_columns[is_used]]
    for feature in np.flatnonzero(grouping.sizes).tolist():
        rows = new_columns[cells.start[feature] : cells.start[feature + 1], 0]
        in_group = grouping.feature[members] == feature
        new_weights[rows] = unset_rows[in_group].sum(axis=0)
        settable = in_group & (grouping.code[members] >= 0)
        new_weights[rows[grouping.code[members][settable]]] += (set_rows - unset_rows)[settable]
    flag_column, value_column = new_columns.T.copy()
    return flag_column, value_column, new_weights
