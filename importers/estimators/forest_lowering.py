"""Trees over a model's columns, lowered to a Forest over cells of the user's features."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...models.cells import Cells
from ...models.forest import Forest
from ...runtime.arrays import Bools, Floats, Ints
from ..tabular.columns import Column
from ..tabular.operations import ColumnOperation
from ..tabular.probes import ColumnReader, ProbeGrid, get_base_point
from ..tabular.table_space import TableSpace
from .adapter import EstimatorAdapter, Lowering, Preprocessing, ScoreModel

_CODE_BITS = 32


@dataclass(frozen=True, eq=False)
class TreeArrays:
    """Arrays over the nodes. The root is node 0, and a leaf has -1 for both children.

    A node takes its second child if its column is at least `threshold` or, where that is NaN, is
    in its `category_sets`. If nodes share children, parents must precede them.
    """

    children: Ints
    column: Ints
    threshold: Floats
    missing_branch: Bools
    value: Floats
    """One row per node, one column per output."""
    category_sets: dict[int, Ints] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """Trees whose leaves are added to `base`, and a bound on the library's rounding error."""

    trees: list[TreeArrays]
    base: Floats
    rounding_tolerance: float

    @classmethod
    def from_float_sum(
        cls, trees: list[TreeArrays], base: Floats, dtype: Any, link_error: float = 0.0
    ) -> TreeEnsemble:
        """Bound the error of a sum in `dtype`, whose class is uncertain within `link_error`."""
        maxima = (np.abs(tree.value[tree.children[:, 0] < 0]).max(axis=0) for tree in trees)
        term_count = int(np.max(sum(tree.value.any(axis=0) for tree in trees)))
        # Half an eps per addition in each of two scores, and a few more for the link function.
        roundoff = (1.0 if len(base) > 1 else 0.51) * float(np.finfo(dtype).eps)
        error = (term_count + 6) * roundoff * float((np.abs(base) + sum(maxima)).max())
        return cls(trees, base, error + link_error)


class TreeAdapter(EstimatorAdapter):
    """An estimator whose scores are sums of trees."""

    output_dtype: Any = np.float64

    @abstractmethod
    def read_ensemble(self) -> TreeEnsemble: ...

    def get_input_dtype(self, table: Any) -> Any:
        """Return the floating-point type to which the estimator casts `table`."""
        return np.float32

    def read_columns(self, table: Any) -> ColumnReader:
        """Return the table as the trees see it, with categories as codes."""
        return ColumnReader(table)

    def add_special_cuts(self, column: Column, cast: ColumnOperation) -> Column:
        """Add breakpoints around the values that `map_special_values` treats specially."""
        return column

    def map_special_values(self, values: Floats, column_index: int, table: Any) -> Floats:
        """Return a column's rounded values as its nodes take them."""
        return values

    @cached_property
    def _nodes(self) -> _NodeTable:
        return _NodeTable(self.read_ensemble())

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        nodes, container = self._nodes, preprocessing.container
        columns, sample = preprocessing.trace(container(get_base_point(container.space)[None]))
        cast = ColumnOperation.from_dtype(self.get_input_dtype(sample))
        cut_columns = {}
        for column_index, node_indices in nodes.nodes_by_column.items():
            if projection := columns[column_index].projection:
                raise UnsupportedError(
                    f"{self.name} after {projection.step} cannot be encoded exactly, since its "
                    f"splits cut across features; leave {projection.step} out, or follow it with "
                    "a linear model or an MLP"
                )
            column = self.add_special_cuts(columns[column_index], cast).append_operations(cast)
            cut_columns[column_index] = column.discretize(np.unique(nodes.threshold[node_indices]))
        probes = ProbeGrid.from_columns(cut_columns.values(), container)
        table = preprocessing.transform(container(probes.points))
        reader, feature = self.read_columns(table), np.zeros(len(nodes.threshold), np.int64)
        edge_nodes, edges = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for column_index, node_indices in nodes.nodes_by_column.items():
            feature[node_indices] = cut_columns[column_index].source
            first_cell, cell_count = probes.get_cell_range(cut_columns[column_index].source)
            starts, values = reader.get_runs(column_index, cell_count)
            values = cast(values).astype(np.float64)
            node, cell = nodes.find_branch_changes(
                node_indices, self.map_special_values(values, column_index, table)
            )
            edge_nodes.append(node)
            edges.append(first_cell + starts[cell])
        forest = nodes.build_forest(
            probes.cells, feature, np.concat(edge_nodes), np.concat(edges), container.space
        )
        preprocessing.forests.append(forest)
        return partial(self._bind_space, forest, nodes.rounding_tolerance)

    def _bind_space(self, forest: Forest, tolerance: float, space: TableSpace) -> ScoreModel:
        return self.make_score_model(space, forest, tolerance, self.output_dtype)


class _NodeTable:
    """The reachable nodes of all the trees, numbered as a Forest numbers them."""

    def __init__(self, ensemble: TreeEnsemble) -> None:
        self.base, self.rounding_tolerance = ensemble.base, ensemble.rounding_tolerance
        trees = ensemble.trees or [make_constant_tree(len(ensemble.base))]
        sizes = [len(tree.children) for tree in trees]
        root_offsets = np.cumsum([0, *sizes[:-1]])
        children = np.concat([tree.children for tree in trees]).astype(np.int64)
        is_leaf = children[:, 0] < 0
        children += np.repeat(root_offsets, sizes)[:, None]
        parent_counts = np.bincount(children[~is_leaf].ravel(), minlength=len(children))
        if parent_counts.max() > 1:
            order = np.arange(len(children))
        else:  # breadth first within each tree, which also drops unreachable nodes
            levels = [root_offsets]
            while len(levels[-1]):
                levels.append(children[levels[-1][~is_leaf[levels[-1]]]].ravel())
            order = np.concat(levels)
            order = order[
                np.argsort(np.searchsorted(root_offsets, order, side="right"), kind="stable")
            ]
        inner, leaves = order[~is_leaf[order]], order[is_leaf[order]]
        new_index = np.full(len(children), -1)
        new_index[inner], new_index[leaves] = np.arange(len(inner)), ~np.arange(len(leaves))
        self.roots, self.children = new_index[root_offsets], new_index[children[inner]]
        self.leaf_values = np.concat([tree.value for tree in trees])[leaves].astype(np.float64)
        self.threshold = np.concat([tree.threshold for tree in trees])[inner].astype(np.float64)
        self.missing_branch = np.concat([tree.missing_branch for tree in trees])[inner].astype(bool)
        column = np.concat([tree.column for tree in trees])[inner]
        by_column = np.argsort(column, kind="stable")
        used, starts = np.unique(column[by_column], return_index=True)
        self.nodes_by_column = dict(
            zip(used.tolist(), np.split(by_column, starts[1:]), strict=False)
        )
        set_nodes = [
            start + node
            for tree, start in zip(trees, root_offsets.tolist(), strict=True)
            for node in tree.category_sets
        ]
        sets = [codes for tree in trees for codes in tree.category_sets.values()]
        keys = np.repeat(new_index[set_nodes] << _CODE_BITS, list(map(len, sets)))
        keys += np.concat([np.zeros(0, np.int64), *sets])
        self.category_keys = np.sort(np.append(keys, np.iinfo(np.int64).max))

    def find_branch_changes(self, nodes: Ints, values: Floats) -> tuple[Ints, Ints]:
        """Return each node and cell at which the branch differs from that of the previous cell.

        `values` has the nodes' column on each cell. Before the first cell, the branch is 0.
        """
        by_set = np.isnan(self.threshold[nodes])
        matches = self._find_threshold_changes(nodes[~by_set], values)
        if not by_set.any():
            return matches
        nodes = nodes[by_set]
        valid = (values > -1) & (values < 2**31)
        keys = (nodes[:, None] << _CODE_BITS) + np.where(valid, values, 0).astype(np.int64)
        member = valid & (self.category_keys[np.searchsorted(self.category_keys, keys)] == keys)
        branch = np.where(np.isnan(values), self.missing_branch[nodes, None], member)
        row, cell = np.nonzero(np.diff(branch, axis=1, prepend=False))
        return np.concat([matches[0], nodes[row]]), np.concat([matches[1], cell])

    def _find_threshold_changes(self, nodes: Ints, values: Floats) -> tuple[Ints, Ints]:
        # On each run of cells where the column rises, the second branch is a suffix of the run.
        is_missing = np.isnan(values)
        breaks = (
            np.flatnonzero((values[1:] < values[:-1]) | (is_missing[1:] != is_missing[:-1])) + 1
        )
        size, keys = len(values) + 1, []
        for start, stop in zip([0, *breaks], [*breaks, len(values)], strict=True):
            if is_missing[start]:
                suffix_start = np.where(self.missing_branch[nodes], start, stop)
            else:
                suffix_start = start + np.searchsorted(values[start:stop], self.threshold[nodes])
            reached = nodes[suffix_start < stop] * size
            keys += [reached + suffix_start[suffix_start < stop], reached + stop]
        matches, counts = np.unique(np.concat(keys), return_counts=True)
        node, cell = np.divmod(matches[counts == 1], size)
        return node[cell < len(values)], cell[cell < len(values)]

    def build_forest(
        self, cells: Cells, feature: Ints, edge_nodes: Ints, edges: Ints, space: TableSpace
    ) -> Forest:
        # An edge at a feature's first cell only swaps the children.
        is_swap = edges == cells.start[feature[edge_nodes]]
        children = self.children.copy()
        children[edge_nodes[is_swap]] = children[edge_nodes[is_swap], ::-1]
        edge_nodes, edges = edge_nodes[~is_swap], edges[~is_swap]
        order = np.lexsort((edges, edge_nodes))
        edge_start = np.searchsorted(edge_nodes[order], np.arange(len(feature) + 1))
        # Neighbouring intervals that no node tells apart become one cell.
        starts_cell = space.enumerated_mask[cells.feature] | np.isnan(cells.low)
        starts_cell[cells.start[:-1]] = starts_cell[edges] = True
        rank = np.concat([[0], np.cumsum(starts_cell)])
        ends_cell = np.append(starts_cell[1:], True)
        merged = Cells(
            rank[cells.start], cells.low[starts_cell], cells.high[ends_cell], cells.integral
        )
        return Forest(
            merged,
            self.roots,
            feature,
            edge_start,
            rank[edges[order]],
            children,
            self.leaf_values,
            self.base,
        )


def make_constant_tree(n_outputs: int) -> TreeArrays:
    zeros = np.zeros(1, np.int64)
    return TreeArrays(np.full((1, 2), -1), zeros, np.zeros(1), zeros > 0, np.zeros((1, n_outputs)))


def expand_to_outputs(values: Any, output: int, n_outputs: int) -> Floats:
    """Return the node values of a tree that adds to one score only."""
    result = np.zeros((len(values), n_outputs))
    result[:, output] = values
    return result


def find_set_bits(words: Any) -> Ints:
    """Return the indices of the set bits in an array of 32-bit words."""
    return np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little"))
