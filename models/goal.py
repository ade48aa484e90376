"""The condition on a model's scores that a search tries to satisfy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..runtime.arrays import Bools, Floats, Ints
from .features import Point
from .link_sum import SumCondition


@dataclass(frozen=True, eq=False)
class Goal:
    """A disjunction of conjunctions of rows `weights @ scores + offsets >= 0`, the margins.

    Disjunct `d` has the rows `start[d]:start[d + 1]`. A `strict` row needs a margin above 0.

    `accepts` is authoritative. With `rounding_tolerance == 0` it equals the rows in exact
    arithmetic. Otherwise a solver may discard a point only if each disjunct has a margin below
    `-rounding_tolerance`, may take it only if one has all margins above `rounding_tolerance`, and
    must pass every other point to `accepts`. That depends on a point only through the network's
    input columns or the forest's leaves.
    """

    weights: Floats
    offsets: Floats
    strict: Bools
    start: Ints
    accepts: Callable[[Point], bool]
    rounding_tolerance: float = 0.0
    grid: float = 0.0
    """If positive, `rounding_tolerance` is 0 and every margin is a multiple of this."""
    nonlinear: SumCondition | None = None
    """A tighter necessary condition on the first scores, of which the rows are a relaxation."""

    @property
    def n_disjuncts(self) -> int:
        return len(self.start) - 1

    def get_rows(self, disjunct: int) -> slice:
        return slice(int(self.start[disjunct]), int(self.start[disjunct + 1]))

    def with_grid(self, grid: float) -> Goal:
        """Record that every score is a multiple of `grid`, if the offsets are multiples too."""
        is_binary = math.frexp(grid)[0] == 0.5
        is_aligned = not (np.fmod(self.offsets, grid) if is_binary else self.offsets).any()
        return replace(self, grid=grid) if is_aligned else self

    @cached_property
    def tie_free_offsets(self) -> Floats:
        """Offsets for the same goal that keep every margin half a grid step away from 0."""
        return self.offsets + np.where(self.strict, -0.5, 0.5) * self.grid

    def compute_margins(self, scores: Floats) -> Floats:
        """Return, for rows of scores, the maximum over disjuncts of the least margin."""
        margins = scores @ self.weights.T + self.tie_free_offsets
        best = np.full(len(scores), -np.inf)
        for disjunct in range(self.n_disjuncts):
            best = np.maximum(best, margins[:, self.get_rows(disjunct)].min(axis=1, initial=np.inf))
        if self.nonlinear is not None:
            # The rows alone would leave nearly every point to `accepts`.
            error = self.nonlinear.link_sum.score_tolerance
            best[~self.nonlinear.may_hold(scores - error, scores + error)] -= 1.0
        return best
