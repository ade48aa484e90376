"""Loads a forest, and then each question, into level 1 of a `ForestStack`."""

from dataclasses import replace

import numpy as np

from ....models.forest import Forest
from ....runtime.arrays import Bools, Floats, Ints
from ....runtime.jit.cache import kernel
from ..constraints.box_search import get_nearest_value
from ..constraints.metric import PackedMetric, compute_term
from ..constraints.packing import PackedConstraints
from .coupling import refine_cells
from .layout import STACKED_RECORDS, CellInterval, ForestStack, Level, MarginRow

_INITIAL_LEVELS = 64


def add_spare_cells(forest: Forest, feature_mask: Bools) -> Forest:
    """Put an empty cell on both sides of each cell of these features, for `refine_cells`."""
    cells = forest.cells
    is_padded = feature_mask[cells.feature]
    offsets = np.cumsum(np.r_[0, 1 + 2 * is_padded])
    low, high = np.full(offsets[-1], np.inf), np.full(offsets[-1], -np.inf)
    low[offsets[:-1] + is_padded], high[offsets[:-1] + is_padded] = cells.low, cells.high
    cells = replace(cells, start=offsets[cells.start], low=low, high=high)
    return replace(forest, cells=cells, edges=offsets[np.clip(forest.edges, 0, len(offsets) - 1)])


def load_forest(forest: Forest) -> ForestStack:
    cells, n_leaves, n_nodes = forest.cells, len(forest.leaf_values), len(forest.feature)
    test, representatives = _number_distinct_tests(forest)
    slot, slot_test = np.zeros(n_nodes, np.int64), np.zeros(n_nodes, np.int64)
    children = np.ascontiguousarray(forest.children, np.int64).reshape(-1, 2)
    scratch = np.full((3, n_nodes + 1), -1)
    n_slots = _assign_slots(forest.roots.astype(np.int64), children, test, slot, slot_test, scratch)

    counts = np.diff(forest.edge_start)[representatives]
    edge_test = np.repeat(np.arange(len(representatives)), counts)
    within = np.arange(len(edge_test)) - (np.cumsum(counts) - counts)[edge_test]
    edges = forest.edges[forest.edge_start[representatives][edge_test] + within]
    feature = forest.feature[representatives]
    inside = edges < cells.start[feature + 1][edge_test]
    counts = np.bincount(edge_test[inside], minlength=len(representatives))

    def to_node_index(links: Ints) -> Ints:
        return np.where(links < 0, ~links, n_leaves + n_nodes - 1 - links)

    def prepend_leaves(column: Ints) -> Ints:
        return np.concatenate([np.zeros(n_leaves, np.int64), column[::-1]])

    columns = {
        "nodes": {
            "low": prepend_leaves(to_node_index(children[:, 0])),
            "high": prepend_leaves(to_node_index(children[:, 1])),
            "slot": prepend_leaves(slot),
        },
        "slots": {"test": slot_test[:n_slots]},
        "tests": {"group": feature, "start": np.cumsum(counts) - counts, "end": np.cumsum(counts)},
        "edges": {"cell": np.maximum(edges, cells.start[feature][edge_test])[inside]},
        "cells": {"source_cell": np.arange(len(cells))},
        "groups": {
            "feature": np.arange(cells.n_features),
            "start": cells.start[:-1],
            "end": cells.start[1:],
        },
        "roots": {"node": to_node_index(forest.roots)},
    }
    levels, arrays = np.zeros(_INITIAL_LEVELS, Level.dtype), {}
    levels["nodes"][0] = n_leaves
    for name, fields in columns.items():
        for field, column in fields.items():
            if name not in arrays:
                arrays[name] = np.zeros(2 * len(column) + 1024, STACKED_RECORDS[name].dtype)
                levels[name][1] = len(column)
            arrays[name][field][: len(column)] = column
    return ForestStack(
        **arrays,
        levels=levels,
        rows=np.zeros((_INITIAL_LEVELS, 1), MarginRow.dtype),
        margins=np.zeros((n_leaves, 1)),
        candidate=np.zeros(cells.n_features, np.int64),
        solution=cells.start[:-1].astype(np.int64),
        reached=np.zeros(len(arrays["nodes"]), bool),
        values=np.zeros(len(cells)),
        intervals=np.zeros(len(arrays["cells"]), CellInterval.dtype),
        cell_low=np.array(cells.low, float),
        cell_high=np.array(cells.high, float),
        metric=PackedMetric(cells.n_features),
    )


def _number_distinct_tests(forest: Forest) -> tuple[Ints, Ints]:
    """Return the index of each node's test among the distinct tests, and one node for each."""
    counts, start = np.diff(forest.edge_start), forest.edge_start[:-1]
    edges, width = np.append(forest.edges, [0, 0]), len(forest.cells) + 2
    # An edge just past a feature's cells would be mistaken for one of the next feature.
    end = forest.cells.start[forest.feature + 1]
    is_simple = ((counts == 1) | (counts == 2)) & (edges[start] < end)
    is_simple &= edges[start] >= forest.cells.start[forest.feature]
    keys = edges[start] * width + np.where(counts == 2, edges[start + 1], width - 1)
    others: dict[tuple[int, bytes], int] = {}
    for node in np.flatnonzero(~is_simple).tolist():
        key = forest.feature[node], edges[start[node] : start[node] + counts[node]].tobytes()
        keys[node] = others.setdefault(key, ~len(others))
    _, representatives, test = np.unique(keys, return_index=True, return_inverse=True)
    return test, representatives


@kernel
def _assign_slots(
    roots: Ints, children: Ints, test: Ints, slot: Ints, slot_test: Ints, scratch: Ints
) -> int:
    """Assign one slot to each test of each tree, and return the slot count.

    No path may use a multiplier twice, so a test that repeats an ancestor's gets its own slot.
    """
    latest_slot, ancestor, visit_count = scratch[0], scratch[1], scratch[2]
    path = np.empty(len(test) + 1, np.int64)
    count = 0
    for root in roots:
        if root < 0:
            continue
        start, depth, path[0] = count, 0, root
        while depth >= 0:
            node = path[depth]
            test_index = test[node]
            visit_count[node] += 1
            if visit_count[node] == 0:
                if latest_slot[test_index] < start or ancestor[test_index] >= 0:
                    latest_slot[test_index], slot_test[count] = count, test_index
                    count += 1
                slot[node] = latest_slot[test_index]
                if ancestor[test_index] < 0:
                    ancestor[test_index] = node
            if visit_count[node] == 2:
                if ancestor[test_index] == node:
                    ancestor[test_index] = -1
                depth -= 1
                continue
            child = children[node, visit_count[node]]
            if child >= 0 and visit_count[child] < 0:
                depth += 1
                path[depth] = child
    return count


@kernel(_nrt=False)
def load_question(
    stack: ForestStack,
    constraints: PackedConstraints | None,
    low: Floats,
    high: Floats,
    missing: Bools,
    anchor: Floats,
    costs: Ints,
) -> None:
    """Put the cells that intersect the region into the first child, and set their distances."""
    intervals, cell_low, cell_high = stack.intervals, stack.cell_low, stack.cell_high
    stack.coupled_distance = 0.0
    for feature in range(len(anchor)):
        group, anchor_value = stack.groups[feature], anchor[feature]
        group.cost, group.anchor_cell, group.is_coupled = costs[feature], -1, 0
        for c in range(group.start, group.end):
            interval, is_missing_cell = intervals[c], cell_low[c] != cell_low[c]
            interval.missing = is_missing_cell and missing[feature]
            if is_missing_cell or low[feature] != low[feature]:
                interval.low, interval.high = np.inf, -np.inf
            else:
                interval.low = max(cell_low[c], low[feature])
                interval.high = min(cell_high[c], high[feature])
        if constraints is not None:
            refine_cells(stack, constraints, feature)
        for c in range(group.start, group.end):
            cell, interval = stack.cells[c], intervals[c]
            cell.child_mask = interval.missing or interval.low <= interval.high
            if cell.child_mask:
                stack.values[c] = value = get_nearest_value(interval, anchor_value)
                cell.distance = compute_term(stack.metric, feature, value)
                if value == anchor_value or (value != value and anchor_value != anchor_value):
                    group.anchor_cell = c
