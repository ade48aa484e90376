"""Sums of link functions of several scores, and their linear relaxations over a box of scores."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..runtime.arrays import Bools, Floats, Ints
from .exact import ROUNDOFF
from .link import Link

_GRID_POINTS = 513
_RELATIVE_SCORE_TOLERANCE = 1e-9
_SLOPE_FRACTIONS = np.linspace(0, 1, 33) ** 2


@dataclass(frozen=True, eq=False)
class LinkSum:
    """`sum(links[i](scores[i]))`, where `low <= scores <= high` throughout the feature space."""

    links: tuple[Link, ...]
    low: Floats
    high: Floats

    @property
    def score_tolerance(self) -> float:
        """Far more than the rounding error of a computed score."""
        return _RELATIVE_SCORE_TOLERANCE * (float(np.maximum(-self.low, self.high).max()) or 1.0)

    def bound_terms(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Bound each term, with room for the rounding of the sum. Scores are on the last axis."""
        bounds = np.array([link.bound(low.T[i], high.T[i]) for i, link in enumerate(self.links)])
        padding = (len(self.links) + 2) * ROUNDOFF * np.abs(bounds)
        return (bounds - padding)[:, 0].T, (bounds + padding)[:, 1].T

    def bound(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        low, high = self.bound_terms(low, high)
        return low.sum(axis=-1), high.sum(axis=-1)


class Envelope:
    """Step functions above the terms of `sign * link_sum`, on a uniform grid over a box."""

    def __init__(self, link_sum: LinkSum, sign: float, low: Floats, high: Floats) -> None:
        self._link_sum, self._links, self._sign = link_sum, link_sum.links, sign
        self.grid = np.linspace(low, high, _GRID_POINTS)
        lower, upper = link_sum.bound_terms(self.grid, self.grid)
        self.at_grid = sign * (upper if sign > 0 else lower)
        self.steps = np.maximum(self.at_grid[:-1], self.at_grid[1:])

    def evaluate(self, scores: Floats) -> Floats:
        """Return an upper bound on each term."""
        return self._sign * self._link_sum.bound_terms(scores, scores)[int(self._sign > 0)]

    def tighten_box(self, level: float) -> tuple[Floats, Floats] | None:
        """Return the part of the box in which the sum may reach `level`, if there is one."""
        maxima = self.steps.max(axis=0)
        padding = (len(maxima) + 4) * ROUNDOFF * (np.abs(maxima).sum() + abs(level))
        is_possible = self.steps >= level - (maxima.sum() - maxima) - padding
        if not is_possible.any(axis=0).all():
            return None
        first, last = is_possible.argmax(axis=0), -1 - is_possible[::-1].argmax(axis=0)
        columns = np.arange(len(maxima))
        return self.grid[first, columns], self.grid[last, columns]

    def find_level_point(self, level: float) -> Floats:
        """Return scores at which the terms sum to `level`, each at one fraction of its range."""
        indices = self._find_grid_indices(self._get_fraction(level))
        return self.grid[indices, np.arange(len(indices))]

    def split_range(self, index: int, level: float) -> list[tuple[float, float]]:
        """Split one score's range near the level point, in ascending order of the term."""
        fraction = float(np.clip(self._get_fraction(level), 0.15, 0.85))
        grid, values = self.grid[:, index], self.at_grid[:, index]
        cut = max(int(self._find_grid_indices(fraction)[index]), 1)
        # A jump, as in a hard vote, gets a narrow range of its own.
        is_jump = abs(values[cut] - values[cut - 1]) > np.ptp(values) / 8
        cuts = sorted({0, cut - is_jump, cut, len(grid) - 1})
        ranges = list(pairwise(grid[cuts].tolist()))
        return ranges if values[0] < values[-1] else ranges[::-1]

    def _get_fraction(self, level: float) -> float:
        minima, ranges = self.at_grid.min(axis=0), np.ptp(self.at_grid, axis=0)
        return float(np.clip((level - minima.sum()) / (ranges.sum() or 1.0), 0, 1))

    def _find_grid_indices(self, fraction: float) -> Ints:
        """Return where each term first crosses this fraction of its range."""
        is_above = self.at_grid >= self.at_grid.min(axis=0) + fraction * np.ptp(
            self.at_grid, axis=0
        )
        indices: Ints = (is_above != is_above[0]).argmax(axis=0)
        return indices

    def find_support(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return slopes and intercepts of lines above the terms that are lowest at `scores`."""
        slopes, intercepts = np.zeros((2, len(self._links)))
        for i, link in enumerate(self._links):
            grid = self.grid[:, i]
            if link.slope is not None:
                # The error term of an affine link is convex, so the ends of the range suffice.
                slopes[i] = self._sign * link.slope
                intercepts[i] = (self.at_grid[:, i] - slopes[i] * grid).max()
                continue
            direction = self._sign * link.direction
            coarse_rise = np.abs(np.diff(self.at_grid[::16, i])).max()
            candidates = direction * _SLOPE_FRACTIONS * coarse_rise / (grid[16] - grid[0] or 1.0)
            lowest_ends = grid[:-1] if direction > 0 else grid[1:]
            heights = (self.steps[:, i] - candidates[:, None] * lowest_ends).max(axis=1)
            best = int((heights + candidates * np.clip(scores[i], grid[0], grid[-1])).argmin())
            slopes[i], intercepts[i] = candidates[best], heights[best]
        magnitudes = np.abs(slopes) * np.abs(self.grid).max(axis=0) + np.abs(intercepts)
        return slopes, intercepts + (len(slopes) + 4) * ROUNDOFF * magnitudes


@dataclass(frozen=True, eq=False)
class SumCondition:
    """A necessary condition for a goal: disjuncts of rows `signs * link_sum + offsets >= 0`."""

    link_sum: LinkSum
    signs: Floats
    offsets: Floats
    start: Ints

    def may_hold(self, low: Floats, high: Floats) -> Bools:
        """Return a mask of the boxes, one per row, that interval arithmetic cannot exclude."""
        count = len(self.link_sum.links)
        sums = np.array(self.link_sum.bound(low[:, :count], high[:, :count]))
        holds = self.signs[:, None] * sums[(self.signs > 0) * 1] + self.offsets[:, None] >= 0
        return np.asarray(np.logical_and.reduceat(holds, self.start[:-1]).any(axis=0))

    def relax_globally(self) -> tuple[Floats, Floats, float]:
        """Return linear rows above the rows, and half of the largest value that any can take."""
        low, high = self.link_sum.low, self.link_sum.high
        envelopes = (Envelope(self.link_sum, sign, low, high) for sign in self.signs)
        lines = np.array([envelope.find_support((low + high) / 2) for envelope in envelopes])
        weights, offsets = lines[:, 0], lines[:, 1].sum(axis=1) + self.offsets
        largest = np.abs(weights) @ np.maximum(-low, high) + np.abs(offsets)
        return weights, offsets, max(float(largest.max()) / 2, ROUNDOFF)
