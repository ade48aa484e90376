"""Weighted round-robin scheduling with geometrically growing time slices."""

import math
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple


class TimeSlice[Task](NamedTuple):
    task: Task
    length: float
    """In the unit of `RoundRobin.initial_length`: seconds or solver steps."""
    round_index: int


class RoundRobin[Task]:
    """Yields one slice per task and round, in the order of `weights`, until no task remains.

    A slice is the task's weight times the round's length, which starts at `initial_length` and is
    multiplied by `growth` after each round, up to `max_length`. With geometric growth, tasks that
    restart in each slice waste only a constant fraction of the total time.
    """

    def __init__(
        self,
        weights: Mapping[Task, float],
        initial_length: float,
        growth: float = 2.0,
        max_length: float = math.inf,
    ) -> None:
        self.weights = dict(weights)
        self.initial_length, self.growth, self.max_length = initial_length, growth, max_length

    def remove(self, task: Task) -> None:
        """Schedule no further slice for `task`."""
        del self.weights[task]

    def __iter__(self) -> Iterator[TimeSlice[Task]]:
        length = self.initial_length
        for round_index in count():
            if not self.weights:
                return
            for task in tuple(self.weights):
                if task in self.weights:
                    yield TimeSlice(task, self.weights[task] * length, round_index)
            length = min(self.growth * length, self.max_length)
