"""Checks the gap of an "optimal" MILP run, since an option may allow a nonzero one."""

from ..runtime.arrays import Floats
from .contract import Outcome, Stop

_TOLERANCE = 1e-6


def make_optimal_outcome(point: Floats, value: float, bound: float | None) -> Outcome:
    """Return the outcome of an "optimal" run: `SOLVED` if `bound` reaches `value`, else `LIMIT`."""
    if bound is not None and bound < value - _TOLERANCE * (1 + abs(value)):
        return Outcome(Stop.LIMIT, point, bound)
    return Outcome(Stop.SOLVED, point, value)
