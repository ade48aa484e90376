"""A goal's disjuncts as a rectangular table of rows, for batched code."""

from dataclasses import dataclass

import numpy as np

from ....models.goal import Goal
from ....runtime.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Disjuncts:
    """A point may be a solution if all margins of one disjunct are at least 0.

    The margins are `weights @ outputs + offsets`, and include the goal's rounding tolerance.
    """

    weights: Floats
    offsets: Floats
    rows: Ints
    """The shape is (longest disjunct, disjunct). Shorter disjuncts repeat their rows."""

    @classmethod
    def from_goal(cls, goal: Goal) -> Disjuncts:
        weights, offsets = goal.weights, goal.tie_free_offsets + goal.rounding_tolerance
        starts, lengths = goal.start[:-1], np.diff(goal.start)
        if not lengths.all():  # an empty conjunction is true
            weights, offsets = (
                np.vstack([weights, np.zeros(weights.shape[1])]),
                np.append(offsets, 1),
            )
            starts, lengths = np.where(lengths, starts, len(offsets) - 1), np.maximum(lengths, 1)
        return cls(weights, offsets, starts + np.arange(lengths.max(initial=1))[:, None] % lengths)

    def __len__(self) -> int:
        return int(self.rows.shape[1])

    def select(self, disjuncts: Ints) -> Disjuncts:
        """Return these disjuncts, without the rows of the others."""
        used, rows = np.unique(self.rows[:, disjuncts], return_inverse=True)
        return Disjuncts(self.weights[used], self.offsets[used], rows.reshape(len(self.rows), -1))

    def compute_margins(self, outputs: Floats) -> Floats:
        """Return the least margin of each disjunct, for `outputs` of shape (output, batch)."""
        return np.asarray((self.weights @ outputs + self.offsets[:, None])[self.rows].min(0))
