"""Depth-first search over boxes of elementary intervals, with a log that Python weighs exactly."""

import numpy as np

from ....runtime.arrays import Ints
from ....runtime.jit.inline import subroutine
from ....runtime.jit.status import KernelStatus
from ....runtime.jit.struct import Record, RecordVector, Struct

_LOG_CAPACITY = 1 << 15
_CYCLES_PER_LOG_ENTRY = 1000


class _Split(Record):
    feature: int
    start: int
    middle: int
    end: int


class BoxLogEntry(Record):
    depth: int
    parent_start: int
    parent_end: int
    start: int
    end: int
    """The intervals of the feature that was split last, in the parent box and in this one."""
    status: int
    """`BRANCHED`, `OPEN` if undecided, `NEAR_TIE`, or `EXHAUSTED` if `accepted_weight` is set."""
    accepted_weight: int
    """Out of `DepthFirstState.box_weight`."""


class DepthFirstState(Struct):
    n_features: int
    box_start: Ints
    box_end: Ints
    """The current box has the intervals `box_start[f]:box_end[f]` of feature `f`."""
    depth: int
    """The number of splits above the current box, or -1 when the search is complete."""
    max_depth: int
    splits: RecordVector[_Split]
    box_weight: int
    log: RecordVector[BoxLogEntry]
    n_logged: int
    tie_points: Ints
    """The `box_start` of each box that is logged as `NEAR_TIE`."""
    n_ties: int
    max_ties: int
    remaining_work: int
    """In processor cycles."""

    def __init__(self, start: Ints, max_depth: int, box_weight: int, max_ties: int) -> None:
        super().__init__(max_depth=max_depth, box_weight=box_weight, max_ties=max_ties)
        self.n_features = len(start) - 1
        self.box_start, self.box_end = start[:-1].copy(), start[1:].copy()
        self.splits = np.zeros(max_depth, _Split.dtype)
        self.log = np.zeros(_LOG_CAPACITY, BoxLogEntry.dtype)
        self.tie_points = np.zeros(max_ties * self.n_features, np.int64)


@subroutine
def can_continue(state: DepthFirstState) -> bool:
    has_capacity = state.n_logged < _LOG_CAPACITY and state.n_ties < state.max_ties
    return has_capacity and state.depth >= 0 and state.remaining_work > 0


@subroutine
def split_box(state: DepthFirstState, feature: int, middle: int) -> None:
    """Split the current box before the interval `middle` of `feature`, and enter the lower half."""
    if state.depth == state.max_depth:
        close_box(state, KernelStatus.OPEN, 0)
        return
    _log_box(state, KernelStatus.BRANCHED, 0)
    split = state.splits[state.depth]
    split.feature, split.middle = feature, middle
    split.start, split.end = state.box_start[feature], state.box_end[feature]
    state.box_end[feature] = middle
    state.depth += 1


@subroutine
def close_box(state: DepthFirstState, status: KernelStatus, accepted_weight: int) -> None:
    """Log the current box, and backtrack to the next."""
    _log_box(state, status, accepted_weight)
    if status == KernelStatus.NEAR_TIE:
        for feature in range(state.n_features):
            state.tie_points[state.n_ties * state.n_features + feature] = state.box_start[feature]
        state.n_ties += 1
    while state.depth:
        split = state.splits[state.depth - 1]
        if state.box_end[split.feature] != split.end:
            state.box_start[split.feature], state.box_end[split.feature] = split.middle, split.end
            return
        state.box_start[split.feature] = split.start
        state.depth -= 1
    state.depth = -1


@subroutine
def _log_box(state: DepthFirstState, status: KernelStatus, accepted_weight: int) -> None:
    entry = state.log[state.n_logged]
    entry.depth, entry.status, entry.accepted_weight = state.depth, status, accepted_weight
    if state.depth:
        split = state.splits[state.depth - 1]
        entry.parent_start, entry.parent_end = split.start, split.end
        entry.start, entry.end = state.box_start[split.feature], state.box_end[split.feature]
    state.n_logged += 1
    state.remaining_work -= _CYCLES_PER_LOG_ENTRY
