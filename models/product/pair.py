"""The product of any two cores."""

from dataclasses import dataclass

import numpy as np

from ...runtime.arrays import Floats, Ints
from ...runtime.clock import Deadline
from ..classifier import Core, require_dense_form
from ..features import Point, Region
from ..forest import Forest
from .cells import join_cells
from .forests import convert_to_network, join_forests
from .networks import join_networks


@dataclass(frozen=True, eq=False)
class ProductModel:
    """A core whose outputs are those of the first core, and then those of the second.

    Its features are the first's, followed by the second's copies of `duplicated_features`.
    """

    core: Core
    duplicated_features: Ints

    @classmethod
    def from_factors(
        cls, first: Core, second: Core, duplicated_features: Ints, deadline: Deadline | None = None
    ) -> ProductModel:
        """`duplicated_features` is ascending. Raises `TimeLimitError` at `deadline`."""
        first, second = (
            require_dense_form(core, "a query on two models or rows") for core in (first, second)
        )
        cells, left, right = join_cells(first.cells, second.cells, duplicated_features)
        deadline = deadline or Deadline()
        if isinstance(first, Forest) and isinstance(second, Forest):
            forest = join_forests(cells, [(first, left), (second, right)], deadline)
            return cls(forest, duplicated_features)
        one, two = (
            convert_to_network(core, deadline) if isinstance(core, Forest) else core
            for core in (first, second)
        )
        return cls(join_networks(cells, [(one, left), (two, right)], deadline), duplicated_features)

    def join_regions(self, first: Region, second: Region) -> Region:
        """Join two regions that differ only in `duplicated_features`."""
        return Region(
            np.r_[first.low, second.low[self.duplicated_features]],
            np.r_[first.high, second.high[self.duplicated_features]],
            np.r_[first.missing, second.missing[self.duplicated_features]],
        )


def split_point(point: Point, duplicated_features: Ints) -> Floats:
    """Return the two factors' points, given a point of the product."""
    shared = len(point) - len(duplicated_features)
    points = np.tile(point[:shared], (2, 1))
    points[1, duplicated_features] = point[shared:]
    return points
