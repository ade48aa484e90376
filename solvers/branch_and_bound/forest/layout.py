"""The state of the forest search: a stack of levels, each the forest restricted to a box of cells.

Level 0 contains the leaves, level 1 the whole forest, and level 2 the forest on the question's
region. In each array, level `d` owns the records from `levels[d - 1]`'s count up to its own.
References are indices into these arrays, and children precede their parents. `next_index` is the
index of a record's copy in the next level.
"""

from typing import Any

import numpy as np

from ....runtime.jit.struct import (
    BoolVector,
    FloatMatrix,
    FloatVector,
    Int32,
    IntVector,
    Record,
    RecordMatrix,
    RecordVector,
    Struct,
    UInt8,
    UInt32,
    UInt64,
)
from ..constraints.metric import PackedMetric

to_int64: Any = np.int64
"""Widens a field, or makes a literal a plain integer so that a callee is compiled only once."""


class TreeNode(Record):
    value: float
    low: UInt32
    high: UInt32
    slot: UInt32
    next_index: UInt32
    path_cost: int
    """The least budget used on a path to the node, by the features hashed into `charged_mask`."""
    charged_mask: UInt64
    side: UInt8


class Slot(Record):
    """The Lagrange multipliers of both sides of one test in one tree, and their step direction."""

    low_multiplier: float
    high_multiplier: float
    low_direction: float
    high_direction: float
    test: UInt32
    next_index: Int32
    taken_sides: UInt8


class CellTest(Record):
    """A subset of one feature's cells, given as in `Forest` by the edges `start:end`."""

    weight: float
    conflict: float
    change_cost: int
    group: UInt32
    start: UInt32
    end: UInt32
    next_index: Int32
    side: UInt8
    open_sides: UInt8


class Edge(Record):
    cell: UInt32


class Cell(Record):
    """Adjacent cells that no test separates are merged."""

    gain: float
    margin: float
    distance: float
    source_cell: UInt32
    """The cell of level 1, among those merged, that is nearest to the anchor."""
    rank: UInt32
    next_index: UInt32
    child_mask: UInt8
    """One bit for each child of the level that contains the cell."""
    is_boundary: UInt8


class CellInterval(Record):
    """The values of a cell. Past level 1 they are maintained only for coupled features."""

    low: float
    high: float
    missing: UInt8
    follows_gap: UInt8
    """Whether values between the previous cell and this one were removed."""


class CellGroup(Record):
    """The cells `start:end` of one feature."""

    best_gain: float
    gain_ratio: float
    min_distance: float
    conflict: float
    cost: int
    anchor_cell: int
    """-1 once the cost of the change is charged."""
    feature: UInt32
    start: UInt32
    end: UInt32
    choice: UInt32
    next_index: UInt32
    is_coupled: UInt8
    """Whether the feature occurs in a constraint."""


class Root(Record):
    node: UInt32


class Level(Record):
    nodes: UInt32
    slots: UInt32
    tests: UInt32
    edges: UInt32
    cells: UInt32
    groups: UInt32
    roots: UInt32
    used_budget: int
    fixed_distance: float
    """The distance of the features that have one cell left."""
    distance_multiplier: float
    next_child: int
    """0 before the level is bounded, and then the `child_mask` bit of the next child to visit."""


class MarginRow(Record):
    base: float
    """The sum over the trees that are reduced to a leaf."""
    weight: float
    """The row's Lagrange multiplier."""
    total: float


STACKED_RECORDS: dict[str, type[Record]] = {
    "nodes": TreeNode,
    "slots": Slot,
    "tests": CellTest,
    "edges": Edge,
    "cells": Cell,
    "groups": CellGroup,
    "roots": Root,
}


class ForestStack(Struct):
    nodes: RecordVector[TreeNode]
    slots: RecordVector[Slot]
    tests: RecordVector[CellTest]
    edges: RecordVector[Edge]
    cells: RecordVector[Cell]
    intervals: RecordVector[CellInterval]
    groups: RecordVector[CellGroup]
    roots: RecordVector[Root]
    levels: RecordVector[Level]
    rows: RecordMatrix[MarginRow]
    """Per level and row of the disjunct."""
    margins: FloatMatrix
    """Per leaf and row."""
    candidate: IntVector
    """The latest point, as one cell of level 1 per feature."""
    solution: IntVector
    """The latest solution in the same form, which is also the next question's warm start."""
    reached: BoolVector
    """Per node. It is outside the records so that a scan touches less memory."""
    values: FloatVector
    """The value of each cell of level 1 in a solution."""
    cell_low: FloatVector
    cell_high: FloatVector
    """The cells of level 1 before they are clipped to a region."""
    metric: PackedMetric

    depth: int
    work: int
    next_local_search: int
    """The value of `work` at which local search runs again."""
    budget: int
    max_distance: float
    """A strict upper limit."""
    distance: float
    """Of the latest point."""
    coupled_distance: float
    """The part of it that is due to coupled features."""
    reject_threshold: float
    accept_threshold: float
    root_excess: float
    """The root's bound minus `reject_threshold`, with all multipliers at 0."""
    scale: float
    """A bound on the magnitude of any sum of leaves."""

    def reserve_level(self) -> None:
        """Enlarge the arrays so that one more level fits."""
        for name in STACKED_RECORDS:
            start, end = self.levels[name][self.depth - 1 : self.depth + 1].tolist()
            if 2 * end - start + 2 > len(getattr(self, name)):
                setattr(self, name, resize_array(getattr(self, name), 2 * end + 2))
        if len(self.reached) < len(self.nodes):
            self.reached = np.zeros(len(self.nodes), bool)
        if len(self.intervals) < len(self.cells):
            self.intervals = resize_array(self.intervals, len(self.cells))
        if self.depth + 2 > len(self.levels):
            self.levels = resize_array(self.levels, 2 * self.depth)
            self.rows = resize_array(self.rows, 2 * self.depth)


def resize_array(array: Any, length: int) -> Any:
    resized = np.zeros((length, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized
