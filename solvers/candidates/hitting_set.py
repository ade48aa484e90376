"""The master problem of the implicit hitting set algorithm."""

import numpy as np

from ...runtime.arrays import Bools, Ints
from ...runtime.clock import Deadline
from ..contract import Stop
from . import hitting_set_kernel as kernel
from .status import STOPS

_WORK_PER_STEP = 150_000


def reduce_family(family: list[set[int]], deadline: Deadline) -> list[set[int]]:
    """Return a smaller family whose minimum hitting sets are also minimum for `family`.

    It applies the two dominance rules: remove supersets, and remove dominated elements.
    """
    sets = dict(enumerate(sorted(map(set, family), key=len)))
    sets_by_element: dict[int, set[int]] = {}
    for index, members in sets.items():
        for element in members:
            sets_by_element.setdefault(element, set()).add(index)
    shrinking = True
    while shrinking and not deadline.expired:
        shrinking = False
        for index in list(sets):
            if sets.get(index) and not deadline.expired:
                rarest_first = sorted(
                    (sets_by_element[element] for element in sets[index]), key=len
                )
                for superset in set.intersection(*rarest_first) - {index}:
                    for element in sets.pop(superset):
                        sets_by_element[element].remove(superset)
        for element, indices in sets_by_element.items():
            if indices and len(set.intersection(*(sets[index] for index in indices))) > 1:
                shrinking = True
                while indices:
                    sets[indices.pop()].remove(element)
    return list(sets.values())


class HittingSetSearch:
    """Generates hitting sets of at most `max_size` elements for the sets added so far.

    After each `candidate`, add a set that it misses or lower `max_size`. The search then resumes.
    """

    def __init__(self, n_elements: int) -> None:
        # Elements get a bit when they first appear, since most of a large diagram's never do.
        self._bit = np.full(n_elements, -1)
        self._bit_count = 0
        self._state = kernel.HittingSetState(
            sets=np.zeros((256, 1), np.uint64), sizes=np.zeros(256, np.int64)
        )
        self.restart(n_elements)

    def restart(self, max_size: int) -> None:
        """Restart the search at the root, and keep the sets."""
        state = self._state
        word_count = state.sets.shape[1]
        state.included, state.excluded, state.packed = np.zeros((3, word_count), np.uint64)
        state.trail = np.zeros(64 * word_count + 1, np.int64)
        state.frames = np.zeros(64 * word_count + 1, kernel.Frame.dtype)
        state.scores = np.zeros(64 * word_count)
        state.size = state.trail_length = state.depth = 0
        state.n_unhit, state.max_size = state.n_sets, max_size

    def set_max_size(self, max_size: int) -> None:
        self._state.max_size = max_size

    def add_set(self, members: Bools | Ints) -> None:
        """Add a set that the latest `candidate` misses, or any set before the first."""
        state, bits = self._state, self._bit[members]
        if (new_count := int(np.count_nonzero(bits < 0))) > 0:
            bits[bits < 0] = np.arange(self._bit_count, self._bit_count + new_count)
            self._bit[members] = bits
            self._bit_count += new_count
        if (missing_words := (self._bit_count + 63) // 64 - state.sets.shape[1]) > 0:
            state.sets = np.pad(state.sets, ((0, 0), (0, missing_words)))
            self.restart(state.max_size)
        if state.n_sets == len(state.sets):
            state.sets = np.pad(state.sets, ((0, state.n_sets), (0, 0)))
            state.sizes = np.pad(state.sizes, (0, state.n_sets))
        row = np.zeros(64 * state.sets.shape[1], bool)
        row[bits] = True
        state.sets[state.n_sets] = np.packbits(row, bitorder="little").view("<u8")
        kernel.insert_set(state)

    def step(self) -> Stop:
        """Search for a few milliseconds. After `SOLVED`, `candidate` is a hitting set."""
        return STOPS[kernel.explore_nodes(self._state, _WORK_PER_STEP)]

    @property
    def candidate(self) -> Bools:
        packed = self._state.included.astype("<u8").view(np.uint8)
        # Elements without a bit have the index -1, which reads the extra 0 bit.
        bits = np.unpackbits(packed, count=self._bit_count + 1, bitorder="little").view(bool)
        return np.asarray(bits[self._bit], bool)
