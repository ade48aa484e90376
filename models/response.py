"""A model's numeric output, and the decision rule that compares it with a threshold or interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ..runtime.arrays import Floats, Ints
from .decision import DecisionRule, IntervalRule, SumInterval
from .exact import ROUNDOFF
from .features import Region
from .link import Link, LinkStage, make_perturbation
from .link_sum import LinkSum

_LARGE_SCORE, _MAX_OUTPUT = 1e15, 1e30


class BoundedCore(Protocol):
    @property
    def grid(self) -> float: ...

    def bound_scores(self, region: Region) -> tuple[Floats, Floats]: ...


@dataclass(frozen=True, eq=False)
class Response:
    """A probability, decision value or prediction: `link(weights @ scores)`.

    With `summands`, the argument of `link` is `sum(summands[i](scores[i]))` instead.
    """

    link: Link
    predict: Callable[[Floats], Any] | None = None
    """The user's own model, from rows of points to this output."""
    rounding_tolerance: float = 0.0
    """A bound on the model's error in the argument of `link`."""
    weights: tuple[float, ...] = (1.0,)
    summands: tuple[Link, ...] = ()

    def compose(self, *following: LinkStage | Link) -> Response:
        return replace(self, link=self.link.compose(*following))

    def bound(self, scores: Floats, error: Floats) -> tuple[Floats, Floats]:
        """Bound the model's output for rows of scores, each known to within `error`."""
        if self.summands:
            low, high = LinkSum(self.summands, scores, scores).bound(scores - error, scores + error)
        else:
            radius = (error + ROUNDOFF * np.abs(scores)) @ np.abs(self.weights)
            low, high = scores @ self.weights - radius, scores @ self.weights + radius
        return make_perturbation(self.rounding_tolerance).compose(self.link).bound(low, high)

    def is_within(
        self, low: float | None, high: float | None, strict: bool, points: Floats
    ) -> Ints:
        """Apply the rule of `make_rule` to the output of the user's own model."""
        assert self.predict is not None
        return self.compare_outputs(self.predict(points), low, high, strict)

    def compare_outputs(
        self, outputs: Any, low: float | None, high: float | None, strict: bool = False
    ) -> Ints:
        low, high = self._exclude_nan(low, high)
        inside = np.ones(len(outputs), np.int64)
        if low is not None:
            inside &= outputs > low if strict else outputs >= low
        if high is not None:
            inside &= outputs <= high
        return inside

    def make_rule(
        self,
        core: BoundedCore,
        region: Region,
        low: float | None,
        high: float | None = None,
        strict: bool = False,
    ) -> tuple[DecisionRule, float]:
        """Return the rule "class 1 iff `low <= output <= high`", and its rounding tolerance.

        `None` leaves an end open, and `strict` excludes `low`.
        """
        low, high = self._exclude_nan(low, high)
        rows, tolerance = [], self.rounding_tolerance
        for level, sign in (low, 1), (high, -1):
            if level is not None:
                band = self.link.find_crossing(level, strict=strict or sign < 0)
                first, last = self._narrow_band(band, core, region)
                if first == last and not self.rounding_tolerance:
                    # `first` is the least score past `level`, so `high` admits the one before it.
                    on_grid = _resolves_grid(core.grid, first) and first % core.grid == 0
                    cutoff = first if sign > 0 or on_grid else math.nextafter(first, -math.inf)
                    rows.append((sign, cutoff, sign < 0 and on_grid))
                else:
                    radius = (last - first) / 2 + 4 * math.ulp(max(-first, last))
                    tolerance = max(tolerance, self.rounding_tolerance + radius)
                    rows.append((sign, first / 2 + last / 2, False))
        signs, cutoffs, is_strict = np.array(rows).T
        weights = np.outer(signs * self.link.direction, self.weights)
        interval = IntervalRule(weights + 0.0, 0.0 - signs * cutoffs, is_strict > 0)
        if not self.summands:
            return interval, tolerance
        return SumInterval(LinkSum(self.summands, *core.bound_scores(region)), interval), tolerance

    def _exclude_nan(
        self, low: float | None, high: float | None
    ) -> tuple[float | None, float | None]:
        """Close the open ends if the link is undefined for extreme scores."""
        if not self.link.is_partial:
            return low, high
        return -_MAX_OUTPUT if low is None else low, _MAX_OUTPUT if high is None else high

    def _narrow_band(
        self, band: tuple[float, float], core: BoundedCore, region: Region
    ) -> tuple[float, float]:
        """Shrink the band in which the link's value is undecided to the scores that can occur."""
        first, last = band
        if max(abs(first), abs(last)) > _LARGE_SCORE:
            low, high = core.bound_scores(region)
            if self.summands:
                low, high = LinkSum(self.summands, low, high).bound(low, high)
            limit = 2 * (float(np.maximum(-low, high).sum()) + self.rounding_tolerance) + 1
            first, last = np.clip(band, -limit, limit).tolist()
        grid = 0.0 if self.rounding_tolerance or self.summands else core.grid
        if _resolves_grid(grid, max(-first, last)):
            snapped = math.ceil(first / grid) * grid
            if snapped >= last:
                return snapped, snapped
        return first, last


def _resolves_grid(grid: float, magnitude: float) -> bool:
    """Whether all multiples of `grid` up to `magnitude` are floats."""
    return math.frexp(grid)[0] == 0.5 and abs(magnitude) < grid * 2**52
