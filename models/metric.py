"""Separable distances from a reference point."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Bools, Floats, Ints
from .features import Point, Region


class StepFunction(NamedTuple):
    """Nondecreasing: `levels[i]` on `knots[i - 1] <= value < knots[i]`."""

    knots: Floats
    levels: Floats

    def evaluate(self, values: Floats) -> Floats:
        levels = self.levels[np.searchsorted(self.knots, values, side="right")]
        return np.where(np.isnan(values), np.nan, levels)


@dataclass(frozen=True, eq=False)
class Metric:
    """`Σ weights[f] * |T(point[f]) - T(reference[f])|`, where T is `transforms[f]` or the identity.

    A negative weight marks a categorical feature. Any change of one, and any change to or from a
    missing value, counts `abs(weights[f])`.
    """

    reference: Point
    weights: Floats
    transforms: Mapping[int, StepFunction] = field(default_factory=dict)

    @cached_property
    def unordered_mask(self) -> Bools:
        """The features in which every change has the same distance."""
        mask: Bools = (self.weights < 0) | np.isnan(self._reference_levels)
        return mask

    def compute_distance(self, point: Point) -> float:
        return float(self.compute_terms(np.arange(len(point)), point).sum())

    def compute_terms(self, features: Ints, values: Floats) -> Floats:
        """Return the distance of `values[i]` from the reference in `features[i]`, which ascend."""
        reference, weights = self.reference[features], self.weights[features]
        gaps = np.abs(self._transform_values(features, values) - self._reference_levels[features])
        is_changed = (values != reference) & ~(np.isnan(values) & np.isnan(reference))
        terms: Floats = np.abs(weights) * np.where((weights < 0) | np.isnan(gaps), is_changed, gaps)
        return terms

    def tighten(self, box: Region, corner: Point, integral: Bools, cutoff: float) -> Region:
        """Drop values with which no point of `box` is nearer than `cutoff`.

        `corner` is the nearest point of `box`, and is nearer than that.
        """
        terms, weights = self.compute_terms(np.arange(len(corner)), corner), np.abs(self.weights)
        with np.errstate(divide="ignore", invalid="ignore"):
            radii = np.where(weights > 0, (cutoff - terms.sum() + terms) / weights, np.inf)
        max_offsets = np.where(integral, np.ceil(radii) - 1, radii * (1 + 1e-12))
        low, high = self.reference - max_offsets, self.reference + max_offsets
        for feature, (knots, levels) in self.transforms.items():
            gaps = np.abs(levels - self._reference_levels[feature])
            near = np.flatnonzero(gaps < radii[feature])
            if len(near):
                ends = np.r_[-np.inf, knots, np.inf]
                low[feature], high[feature] = (
                    ends[near[0]],
                    np.nextafter(ends[near[-1] + 1], -np.inf),
                )
        low = np.clip(np.where(integral, np.ceil(low), low), box.low, corner)
        high = np.clip(np.where(integral, np.floor(high), high), corner, box.high)
        unordered = self.unordered_mask
        is_unchangeable = (radii <= 1) & (terms == 0) & ((corner == self.reference) | unordered)
        missing = box.missing & (~is_unchangeable | np.isnan(corner))
        region = Region(
            np.where(unordered, box.low, low), np.where(unordered, box.high, high), missing
        )
        return region.fix_features(is_unchangeable & unordered, corner)

    def find_level_start(self, feature: int, value: float) -> float:
        """Return the value nearest to the reference that is as far from it as `value` is."""
        if feature not in self.transforms:
            return value
        knots = np.r_[-np.inf, self.transforms[feature].knots, np.inf]
        index = int(np.searchsorted(knots, value, side="right"))
        if value > self.reference[feature]:
            return float(knots[index - 1])
        return float(np.nextafter(knots[index], -np.inf))

    def compute_slopes(self, box: Region, corner: Point, integral: Bools) -> Floats:
        """Return weights whose linear distance from `corner` underestimates the increase."""
        is_charged = self.unordered_mask & (self.compute_terms(np.arange(len(corner)), corner) > 0)
        slopes = np.where(is_charged, 0.0, self.weights)
        for feature, (knots, _) in self.transforms.items():
            below = knots - 1 if integral[feature] else np.nextafter(knots, -np.inf)
            values = np.r_[corner[feature], box.low[feature], box.high[feature], knots, below]
            terms = self.compute_terms(np.full(len(values), feature), values)
            spans = np.abs(values - corner[feature])
            is_used = (box.low[feature] <= values) & (values <= box.high[feature]) & (spans > 0)
            with np.errstate(over="ignore"):  # a knot next to 0 gives a subnormal span
                ratios = (terms - terms[0])[is_used] / spans[is_used]
            if len(ratios):  # a linear distance charges one slope for a change to missing
                limit = abs(slopes[feature]) if box.missing[feature] else np.inf
                slopes[feature] = np.clip(ratios.min(), 0, limit)
        return slopes

    @cached_property
    def _reference_levels(self) -> Floats:
        return self._transform_values(np.arange(len(self.reference)), self.reference)

    def _transform_values(self, features: Ints, values: Floats) -> Floats:
        values = values.copy() if self.transforms else values
        for feature, transform in self.transforms.items():
            span = slice(*np.searchsorted(features, [feature, feature + 1]))
            values[span] = transform.evaluate(values[span])
        return values
