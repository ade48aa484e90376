"""Step sizes: a feature's new values are restricted to the multiples of its step."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from ...runtime.arrays import Bools, Floats, Ints
from ..features import Point


@dataclass(frozen=True, eq=False)
class StepSizes:
    """Feature `f` is `reference[f]`, missing, or a multiple of `numerators[f] / denominators[f]`.

    A multiple is rounded to a float of `widths[f]` bytes. A numerator of 0 means no step.
    """

    numerators: Floats
    denominators: Floats
    widths: Ints
    reference: Point

    @classmethod
    def from_fractions(
        cls, steps: Mapping[int, Fraction], widths: Ints, reference: Point
    ) -> StepSizes:
        numerators, denominators = np.zeros(len(reference)), np.ones(len(reference))
        numerators[list(steps)] = [step.numerator for step in steps.values()]
        denominators[list(steps)] = [step.denominator for step in steps.values()]
        return cls(numerators, denominators, widths, reference)

    @cached_property
    def features(self) -> Ints:
        return np.flatnonzero(self.numerators)

    def clip(self, features: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Return the smallest and largest allowed value of `features[i]` in `[low[i], high[i]]`.

        If there is none, the first exceeds the second.
        """
        reference = self.reference[features]
        first, last = (
            self._round_to_multiples(features, low, 1),
            self._round_to_multiples(features, high, -1),
        )
        has_reference = (low <= reference) & (reference <= high)
        return (
            np.where(has_reference, np.minimum(first, reference), first),
            np.where(has_reference, np.maximum(last, reference), last),
        )

    def round_outward(self, points: Floats) -> Floats:
        """Round one point, or rows of points, away from `reference` to allowed values."""
        values, reference = points[..., self.features], self.reference[self.features]
        rounded = self._round_to_multiples(
            self.features, values, np.where(values < reference, -1, 1)
        )
        points = points.copy()
        points[..., self.features] = np.where(values == reference, values, rounded)
        return points

    def get_violation_mask(self, points: Floats) -> Bools:
        """Mark, for each of `features`, whether its value in `points` is not allowed."""
        values = points[..., self.features]
        is_off_grid = self._round_to_multiples(self.features, values, 1) > values
        mask: Bools = is_off_grid & (values != self.reference[self.features])
        return mask

    def _round_to_multiples(self, features: Ints, values: Floats, direction: Ints | int) -> Floats:
        """Return the nearest multiples at or beyond `values` in this direction."""
        numerators, denominators = self.numerators[features], self.denominators[features]
        with np.errstate(all="ignore"):
            counts = np.rint(values * denominators / numerators)
            multiples = np.array([counts, counts + direction]) * numerators / denominators + 0.0
            for width in self._narrow_widths:
                is_narrow = self.widths[features] == width
                multiples = np.where(is_narrow, multiples.astype(f"f{width}"), multiples)
            nearest = np.where(direction * (multiples[0] - values) >= 0, *multiples)
            # Without a step, or where floats are sparser than its multiples, any value is allowed.
            return np.where(direction * (nearest - values) >= 0, nearest, values)

    @cached_property
    def _narrow_widths(self) -> set[int]:
        return set(self.widths[self.features].tolist()) - {8}
