"""Depth-first branch and bound for a small hitting set of a family that grows during the search.

A set is a row of 64-bit words. The first `n_unhit` rows of `sets` are those that the current node
does not hit. Each frame stores that count for an ancestor, so backtracking moves no rows.
"""

import numpy as np

from ...runtime.jit.cache import kernel
from ...runtime.jit.inline import subroutine
from ...runtime.jit.simd import count_set_bits
from ...runtime.jit.status import KernelStatus
from ...runtime.jit.struct import (
    FloatVector,
    IntVector,
    Record,
    RecordVector,
    Struct,
    WordMatrix,
    WordVector,
)

_ONE, _ZERO = np.uint64(1), np.uint64(0)
_MAX_SORTED_SIZE = 5
"""The disjoint-set bound takes sets of up to this size in ascending order."""


class Frame(Record):
    n_unhit: int
    trail_length: int


class HittingSetState(Struct):
    sets: WordMatrix
    sizes: IntVector
    """Per unhit set, the number of its elements that are not excluded."""
    n_sets: int
    n_unhit: int
    included: WordVector
    excluded: WordVector
    packed: WordVector
    """The union of the disjoint sets of the lower bound."""
    size: int
    max_size: int
    trail: IntVector
    """The decided elements, in order."""
    trail_length: int
    frames: RecordVector[Frame]
    depth: int
    scores: FloatVector


@kernel(_nrt=False)
def insert_set(state: HittingSetState) -> None:
    """Add the row `n_sets` of `sets` to the family. The current node must not hit it."""
    sets, index = state.sets, state.n_sets
    state.n_sets += 1
    state.frames[state.depth].n_unhit = state.n_unhit
    state.n_unhit += 1
    for depth in range(state.depth + 1):
        end = state.frames[depth].n_unhit
        for word in range(sets.shape[1]):
            sets[index, word], sets[end, word] = sets[end, word], sets[index, word]
        index = end
        state.frames[depth].n_unhit += 1


@subroutine
def _decide_element(state: HittingSetState, element: int, is_included: bool) -> None:
    bitset = state.included if is_included else state.excluded
    bitset[element >> 6] |= _ONE << np.uint64(element & 63)
    state.trail[state.trail_length] = element
    state.trail_length += 1
    state.size += is_included


@subroutine
def _propagate_units(state: HittingSetState) -> bool:
    """Remove hit sets and include the last element of unit sets. Return whether none is empty."""
    sets, included, excluded = state.sets, state.included, state.excluded
    count, index, size = state.n_unhit, 0, 1
    while index < count:
        hit, size, last_element = _ZERO, 0, 0
        for word in range(sets.shape[1]):
            hit |= sets[index, word] & included[word]
            bits = sets[index, word] & ~excluded[word]
            size += count_set_bits(bits)
            last_element = 64 * word + count_set_bits(bits - _ONE) if bits else last_element
        if hit:
            count -= 1
            for word in range(sets.shape[1]):
                sets[index, word], sets[count, word] = sets[count, word], sets[index, word]
        elif size == 0:
            break
        elif size == 1:
            _decide_element(state, last_element, True)
        else:
            state.sizes[index] = size
            index += 1
    state.n_unhit = count
    return index == count


@subroutine
def _pack_disjoint_sets(state: HittingSetState) -> int:
    """Return how many elements may still be included after one for each of some disjoint sets."""
    sets, packed, slack = state.sets, state.packed, state.max_size - state.size
    for word in range(len(packed)):
        packed[word] = _ZERO
    for size in range(2, _MAX_SORTED_SIZE + 2):
        for index in range(state.n_unhit if slack >= 0 else 0):
            if min(state.sizes[index], _MAX_SORTED_SIZE + 1) == size:
                shared = _ZERO
                for word in range(len(packed)):
                    shared |= sets[index, word] & packed[word]
                if not shared:
                    slack -= 1
                    for word in range(len(packed)):
                        packed[word] |= sets[index, word] & ~state.excluded[word]
    return slack


@subroutine
def _backtrack(state: HittingSetState) -> None:
    """Undo the latest branch, and exclude its element."""
    state.depth -= 1
    frame = state.frames[state.depth]
    state.n_unhit = frame.n_unhit
    while state.trail_length > frame.trail_length:
        state.trail_length -= 1
        element = state.trail[state.trail_length]
        word, bit = element >> 6, _ONE << np.uint64(element & 63)
        state.size -= state.included[word] & bit != _ZERO
        state.included[word] &= ~bit
        state.excluded[word] &= ~bit
    _decide_element(state, state.trail[state.trail_length], False)


@subroutine
def _branch_on_element(state: HittingSetState, slack: int) -> None:
    """Include the element that hits most small sets, unless `slack == 0` excludes some first."""
    sets, scores, trail_length = state.sets, state.scores, state.trail_length
    for element in range(len(scores)):
        scores[element] = 0.0
    for index in range(state.n_unhit):
        squared_size = state.sizes[index] * state.sizes[index]
        weight = 1.0 / (squared_size * squared_size)
        for word in range(sets.shape[1]):
            bits = sets[index, word] & ~state.excluded[word]
            while bits:
                scores[64 * word + count_set_bits((bits - _ONE) & ~bits)] += weight
                bits &= bits - _ONE
    best = -1
    for element in range(len(scores)):
        if scores[element] == 0:
            continue
        if slack == 0 and not state.packed[element >> 6] >> np.uint64(element & 63) & _ONE:
            _decide_element(state, element, False)
        elif best < 0 or scores[element] > scores[best]:
            best = element
    if state.trail_length == trail_length:
        frame = state.frames[state.depth]
        frame.n_unhit, frame.trail_length = state.n_unhit, trail_length
        state.depth += 1
        _decide_element(state, best, True)


@kernel(_nrt=False)
def explore_nodes(state: HittingSetState, work: int) -> KernelStatus:
    """Search for about `work` operations, until `included` hits all sets or no node is left."""
    while work > 0:
        work -= (state.n_unhit + 16) * len(state.included)
        previous_size = state.size
        if _propagate_units(state) and state.size <= state.max_size:
            if state.size > previous_size:
                continue
            if state.n_unhit == 0:
                return KernelStatus.FOUND
            slack = _pack_disjoint_sets(state)
            if slack >= 0:
                _branch_on_element(state, slack)
                continue
        if state.depth == 0:
            return KernelStatus.EXHAUSTED
        _backtrack(state)
    return KernelStatus.PAUSED
