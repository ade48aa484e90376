"""Names for the array types used throughout."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Exact = NDArray[np.object_]
"""Python integers or Fractions."""


def as_int_sequence(array: Ints) -> Sequence[int]:
    """A memoryview yields Python integers like a list, but converts only those read."""
    return array.ravel().tolist() if array.dtype == object else array.ravel().data
