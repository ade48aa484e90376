"""Piecewise linear relaxation of a nonlinear column, for linear models and networks.

On a cell where a function is convex or concave, its largest deviation from the chord is at most
8/7 of the largest one on a grid of 16 intervals, and a parallel line halves it. That bound becomes
part of the model's rounding tolerance, within which only the model's own `predict` decides.
"""

from typing import NamedTuple

import numpy as np

from ...errors import UnsupportedError
from ...runtime.arrays import Floats
from .columns import Column
from .operations import NonlinearOperation, evaluate_chain, find_crossings
from .table_space import TableSpace

_RELATIVE_ERROR = 3e-5
"""The target deviation from the lines, as a fraction of the column's range."""
_GRID = np.linspace(0, 1, 17)[:, None]
_GRID_FACTOR = 8 / 7
_MAX_CELLS = 4096
_MAX_EXACT_VALUES = 256
"""An integer feature with at most this many values gets one cell for each."""


class Chords(NamedTuple):
    slope: Floats
    intercept: Floats
    error: Floats


def compute_chords(column: Column, low: Floats, high: Floats, is_integer: bool) -> Chords:
    """Return a line near `column.chain` on each cell from `low` to `high`, with its error."""
    grid = np.clip(low + (high - low) * _GRID, low, high)
    grid[-1] = high
    values = evaluate_chain(column.chain or (), grid.ravel()).reshape(grid.shape)
    slope = np.divide(values[-1] - values[0], high - low, out=np.zeros(len(low)), where=low < high)
    deviations = (values - values[0] - slope * (grid - low)) * (high - low > is_integer)
    below, above = _GRID_FACTOR * deviations.min(axis=0), _GRID_FACTOR * deviations.max(axis=0)
    return Chords(slope, values[0] - slope * low + (above + below) / 2, (above - below) / 2)


def refine_cells(column: Column, space: TableSpace, starts: Floats) -> Floats:
    """Add cell starts by bisection until the chords of `column` meet `_RELATIVE_ERROR`."""
    feature, chain = column.source, column.chain or ()
    low, high = space.domain.low[feature], space.domain.high[feature]
    is_integer = bool(space.integral[feature])
    if not low < high:
        return starts
    if is_integer and high - low < _MAX_EXACT_VALUES:
        return np.append(starts, np.arange(low, high) + 1)
    nonlinear = [(i, step) for i, step in enumerate(chain) if isinstance(step, NonlinearOperation)]
    if len(nonlinear) > 1:
        raise UnsupportedError(
            f"feature {space.names[feature]!r} passes through two nonlinear functions before a "
            "linear model or MLP; apply the first to the data, or list its values in domains="
        )
    index, operation = nonlinear[0]
    if operation.knots is None:
        raise UnsupportedError(
            f"the transform of feature {space.names[feature]!r} rounds too coarsely in "
            f"{operation.dtype} for a linear model or MLP; pass data and rows as float64"
        )
    prefix = (*chain[:index], operation.cast)
    starts = np.append(
        starts, find_crossings(prefix, np.append(operation.knots, operation.turning_points))
    )
    while True:
        starts = np.unique(np.ceil(starts) if is_integer else starts)
        inner = starts[(low < starts) & (starts <= high)]
        ends = np.append(inner - 1 if is_integer else np.nextafter(inner, -np.inf), high)
        begins = np.append(low, inner)
        follows_chain = column.get_chain_mask(begins)
        begins, ends = begins[follows_chain], ends[follows_chain]
        if not 0 < len(begins) < _MAX_CELLS:
            return starts
        span = np.ptp(evaluate_chain(chain, np.concat([begins, (begins + ends) / 2, ends])))
        is_coarse = compute_chords(column, begins, ends, is_integer).error > _RELATIVE_ERROR * span
        middles = (begins + ends) / 2
        middles = middles[is_coarse & (begins < middles) & (middles < ends)]
        if not len(middles):
            return starts
        starts = np.append(starts, middles)
