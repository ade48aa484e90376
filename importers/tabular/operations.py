"""Elementwise floating-point operations, and their exact inversion by bisection on the floats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...runtime.arrays import Floats

MAX_VALUE = 1e30
"""The largest supported magnitude of a feature, well below float32 overflow."""
_SCAN_RADIUS = 32
"""Library functions are monotone only up to rounding, so this many neighbours are tested too."""


class ColumnOperation(NamedTuple):
    """An increasing affine operation, or a cast, rounded to `dtype`."""

    function: np.ufunc
    constant: Any
    dtype: np.dtype[Any]

    @classmethod
    def from_dtype(cls, dtype: Any) -> ColumnOperation:
        return cls(np.positive, None, np.dtype(dtype))

    def __call__(self, values: Any) -> Any:
        values = values.astype(self.dtype, copy=False)
        if self.constant is None:
            return values
        return self.function(values, self.constant).astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class NonlinearOperation:
    """A piecewise monotone function of inputs of type `dtype`, defined from `low` to `high`."""

    function: Callable[[Any], Any]
    dtype: np.dtype[Any]
    low: float = -MAX_VALUE
    high: float = MAX_VALUE
    excludes_low: bool = False
    turning_points: Sequence[float] | Floats = ()
    """Between these, the function is monotone."""
    knots: Sequence[float] | Floats | None = ()
    """From each of these up to the next, the function is continuous, and convex or concave.

    None if its rounding error is too large for a linear relaxation.
    """

    @property
    def cast(self) -> ColumnOperation:
        return ColumnOperation.from_dtype(self.dtype)

    @cached_property
    def bounds(self) -> Any:
        """The least and greatest valid inputs of type `dtype`."""
        limit, infinity = float(np.finfo(self.dtype).max), self.dtype.type(np.inf)
        low, high = np.clip([self.low, self.high], -limit, limit).astype(self.dtype)
        if float(low) < self.low or (self.excludes_low and float(low) == self.low):
            low = np.nextafter(low, infinity)
        return np.array([low, np.nextafter(high, -infinity) if float(high) > self.high else high])

    def __call__(self, values: Any) -> Any:
        return self.function(np.clip(values.astype(self.dtype, copy=False), *self.bounds))


type Chain = tuple[ColumnOperation | NonlinearOperation, ...]


def is_cast(chain: Chain) -> bool:
    return all(isinstance(step, ColumnOperation) and step.constant is None for step in chain)


def is_affine(chain: Chain) -> bool:
    return all(isinstance(step, ColumnOperation) for step in chain)


def next_float(values: Any) -> Any:
    """Return the next larger float64."""
    return np.nextafter(np.asarray(values, np.float64), np.inf)


def evaluate_chain(chain: Chain, values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        for operation in chain:
            values = operation(values)
    return values.astype(np.float64, copy=False)


def find_crossings(chain: Chain, levels: Floats) -> Floats:
    """Return every float x at which `chain(x) >= level` differs from its value just below x."""
    levels = levels[np.abs(levels) < 1e38]
    for is_nonlinear, group in groupby(reversed(chain), lambda step: not is_affine((step,))):
        if not is_nonlinear:
            levels = _invert_affine(tuple(group)[::-1], levels)
            continue
        for operation in group:
            assert isinstance(operation, NonlinearOperation)
            levels = _invert_cast(_invert_nonlinear(operation, levels), operation.dtype)
    return levels[np.abs(levels) <= MAX_VALUE]


def _invert_affine(chain: Chain, levels: Floats) -> Floats:
    bounds = np.array([-MAX_VALUE, MAX_VALUE])
    minimum, maximum = evaluate_chain(chain, bounds)
    levels = levels[(minimum < levels) & (levels <= maximum)]
    dtypes = {operation.dtype for operation in chain} - {np.dtype(np.float64)}
    if is_cast(chain) and len(dtypes) <= 1:
        return _invert_cast(levels, dtypes.pop()) if dtypes else levels
    # Rounding makes long plateaus, so no inverse formula is exact.
    low, high = np.repeat(bounds[:, None], len(levels), axis=1)
    crossings: Floats = _bisect_floats(
        lambda values: evaluate_chain(chain, values) >= levels, low, high
    )
    return crossings


def _invert_nonlinear(operation: NonlinearOperation, levels: Floats) -> Floats:
    def reaches_levels(values: Any, levels: Floats) -> Any:
        return evaluate_chain((operation,), values.ravel()).reshape(values.shape) >= levels

    inner = np.clip(np.asarray(operation.turning_points, operation.dtype), *operation.bounds)
    edges = np.unique(np.append(operation.bounds, inner))
    sides = reaches_levels(edges[:, None], levels)
    piece, level = np.nonzero(sides[1:] != sides[:-1])
    if not len(piece):
        return np.zeros(0)
    levels, end_side = levels[level], sides[piece + 1, level]
    crossings = _bisect_floats(
        lambda x: reaches_levels(x, levels) == end_side, edges[piece], edges[piece + 1]
    )
    ranks = _to_ordered_bits(crossings)
    offsets = np.arange(-_SCAN_RADIUS, _SCAN_RADIUS + 1, dtype=ranks.dtype)
    ranks = np.clip(ranks[:, None] + offsets, *_to_ordered_bits(operation.bounds))
    nearby = _to_ordered_bits(ranks).view(operation.dtype)
    sides = reaches_levels(nearby, levels[:, None])
    return np.unique(nearby[:, 1:][sides[:, 1:] != sides[:, :-1]]).astype(np.float64)


def _bisect_floats(predicate: Callable[[Any], Any], low: Any, high: Any) -> Any:
    """Return the least floats in (`low`, `high`] that satisfy a monotone `predicate`."""
    dtype = low.dtype
    low, high = _to_ordered_bits(low), _to_ordered_bits(high)
    for _ in range(8 * dtype.itemsize if len(low) else 0):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_true = predicate(_to_ordered_bits(middle).view(dtype))
        low, high = np.where(is_true, low, middle), np.where(is_true, middle, high)
    return _to_ordered_bits(high).view(dtype)


def _invert_cast(levels: Floats, dtype: np.dtype[Any]) -> Floats:
    """Return the least float64 values that round to at least `levels` in `dtype`."""
    if dtype == np.float64:
        return levels
    with np.errstate(over="ignore"):
        first = levels.astype(dtype)
        first = np.where(first < levels, np.nextafter(first, dtype.type(np.inf)), first)
        halfway = (first.astype(np.float64) + np.nextafter(first, dtype.type(-np.inf))) / 2
        least: Floats = np.where(halfway.astype(dtype) == first, halfway, next_float(halfway))
    return least[np.isfinite(least)]


def _to_ordered_bits(numbers: Any) -> Any:
    """Map floats to integers in the same order. Applied twice, it gives back the floats' bits."""
    bits = numbers.view(f"i{numbers.itemsize}")
    return np.where(bits < 0, np.iinfo(bits.dtype).min - np.minimum(bits, 0), bits)
