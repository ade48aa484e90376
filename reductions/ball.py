"""The rows within an L∞ distance of a row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.features import FeatureSpace, Point, Region, get_changed_mask
from ..runtime.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class Ball:
    radius: float | Mapping[Any, float]
    region: Region
    fixed_mask: Bools
    """The features that have no distance, such as categories and missing values, and so stay."""
    clipped_mask: Bools
    """The features whose range or integrality excludes some values within the radius."""

    @classmethod
    def from_radius(
        cls, space: FeatureSpace, point: Point, radius: Any, derived_features: Ints
    ) -> Ball:
        """`radius` is one number, or maps features to theirs. Derived columns follow freely."""
        radii, domain = np.zeros(len(space)), space.domain
        if isinstance(radius, Mapping):
            radius = {n: validate_distance(r, f"radius[{n!r}]") for n, r in radius.items()}
            radii[[space.get_index(name) for name in radius]] = list(radius.values())
        else:
            radii[:] = validate_distance(radius, "radius")
        region = build_ball(space, point, radii)
        for name in "low", "high", "missing":
            getattr(region, name)[derived_features] = getattr(domain, name)[derived_features]
        has_no_distance = np.isnan(point)
        for feature in space.labels:
            values = _get_numeric_labels(space, feature)
            has_no_distance[feature] = values is None or math.isnan(values[int(point[feature])])
        if isinstance(radius, Mapping):
            has_no_distance |= radii == 0
        distance_to_end = np.minimum(point - domain.low, domain.high - point)
        is_clipped = (distance_to_end < radii) | (space.integral & (np.floor(radii) < radii))
        is_reported = np.ones(len(space), bool)
        is_reported[[*space.ignored, *derived_features]] = False
        fixed_mask = is_reported & has_no_distance & domain.free_mask
        clipped_mask = is_reported & is_clipped & ~has_no_distance & ~space.enumerated_mask
        return cls(radius, region, fixed_mask, clipped_mask)


def build_ball(
    space: FeatureSpace, point: Point, radii: Floats, *, count_ranks: bool = False
) -> Region:
    """Return the part of the domain within `radii`, in the features' own units.

    Missing values and categories stay as they are, except ordinal ones if `count_ranks`.
    """
    low, high, domain = point - radii, point + radii, space.domain
    with np.errstate(invalid="ignore"):
        low = np.where(point - low > radii, np.nextafter(low, np.inf), low)
        high = np.where(high - point > radii, np.nextafter(high, -np.inf), high)
    low = np.maximum(np.where(space.integral, np.ceil(low), low), domain.low)
    high = np.minimum(np.where(space.integral, np.floor(high), high), domain.high)
    low, high = space.round_towards(low, point), space.round_towards(high, point)
    for feature in space.labels:
        values = _get_numeric_labels(space, feature)
        if values is not None and not math.isnan(value := values[int(point[feature])]):
            codes = np.flatnonzero(np.abs(values - value) <= radii[feature])
            low[feature], high[feature] = codes[0], codes[-1]
        elif values is not None or not count_ranks:
            low[feature] = high[feature] = point[feature]
    return Region(low + 0.0, high + 0.0, np.isnan(point))  # adding 0.0 turns -0.0 into 0.0


def compute_linf_distance(
    space: FeatureSpace, point: Point, other: Point, derived_features: Ints
) -> float:
    """Return the smallest radius whose ball around `point` contains `other`, if any does."""
    gaps = np.abs(other - point)
    gaps[derived_features] = 0
    for feature in space.labels:
        if gaps[feature] and (values := _get_numeric_labels(space, feature)) is not None:
            gaps[feature] = abs(values[int(other[feature])] - values[int(point[feature])])
    return float(gaps[get_changed_mask(other, point)].max(initial=0))


def validate_distance(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise InputError(f"{name} must be a number, at least 0, not {value!r}")
    return float(value)


def _get_numeric_labels(space: FeatureSpace, feature: int) -> Floats | None:
    """Return an ordinal feature's labels if they are ascending numbers, the last possibly NaN."""
    if feature not in space.ordinal:
        return None
    values = np.array([float(v) if isinstance(v, Real) else np.nan for v in space.labels[feature]])
    return values if not np.isnan(values[:-1]).any() and not (np.diff(values) <= 0).any() else None
