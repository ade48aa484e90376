"""A partition of each feature's values into intervals on which a model is constant or affine."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..runtime.arrays import Bools, Floats, Ints
from .features import Region


@dataclass(frozen=True, eq=False)
class Cells:
    """Closed, disjoint, ascending intervals that cover each feature's domain, and may exceed it.

    Feature `f` has the cells `start[f]:start[f + 1]`. If it can be missing, its last cell has NaN
    for both bounds. The finite bounds of an integral feature are integers.
    """

    start: Ints
    low: Floats
    high: Floats
    integral: Bools
    """One entry per feature."""

    @classmethod
    def create_unbounded(cls, integral: Bools) -> Cells:
        """One unbounded cell per feature."""
        n = len(integral)
        return cls(np.arange(n + 1), np.full(n, -np.inf), np.full(n, np.inf), integral)

    @classmethod
    def create_boolean(cls, n: int) -> Cells:
        """The cells 0 and 1 for each feature."""
        values = np.tile([0.0, 1.0], n)
        return cls(np.arange(0, 2 * n + 1, 2), values, values, np.ones(n, bool))

    def __len__(self) -> int:
        return len(self.low)

    @property
    def n_features(self) -> int:
        return len(self.integral)

    @cached_property
    def feature(self) -> Ints:
        """The feature index of each cell."""
        return np.repeat(np.arange(self.n_features), np.diff(self.start))

    def locate(self, points: Floats) -> Ints:
        """Return the cell of each coordinate of one point, or of each row of points."""
        first = np.broadcast_to(self.start[:-1], points.shape)
        last = np.broadcast_to(self.start[1:] - 1, points.shape)
        while (first < last).any():
            middle = (first + last + 1) // 2
            reached = (self.low[middle] <= points) | (points != points)
            first, last = np.where(reached, middle, first), np.where(reached, last, middle - 1)
        return first

    def locate_values(self, feature: int, values: Floats) -> Ints:
        """Return the cell of each value of one feature. NaN sorts last, as its cell does."""
        start, end = self.start[feature : feature + 2].tolist()
        indices: Ints = start + self.low[start + 1 : end].searchsorted(values, side="right")
        return indices

    def clip(self, region: Region) -> tuple[Bools, Floats, Floats]:
        """Return the mask of the cells that intersect `region`, and the intersections' bounds."""
        low = np.maximum(self.low, region.low[self.feature])
        high = np.minimum(self.high, region.high[self.feature])
        return (low <= high) | (np.isnan(self.low) & region.missing[self.feature]), low, high
