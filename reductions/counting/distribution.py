"""Product distributions over a region, with integer weights so that counts stay exact."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from ...errors import InputError
from ...models.classifier import Classifier
from ...models.features import Point, Region
from ...runtime.arrays import Bools, Floats

_FLOAT_BITS = 53
_MIN_TAIL_BITS = 40
"""Significant bits in the integer weight of the smallest tail that a model distinguishes."""


class Marginal(Protocol):
    """The distribution of one feature, as integer weights that sum to `total`."""

    @property
    def total(self) -> int: ...

    def compute_cumulative_weights(self, values: Floats) -> list[int]:
        """Return the unnormalised CDF at the ascending `values`. NaN sorts last."""

    def draw_samples(self, rng: np.random.Generator, count: int) -> Floats: ...


@dataclass(frozen=True, eq=False)
class DiscreteMarginal:
    """A finite distribution over the ascending `values`."""

    values: Floats
    weights: list[int]

    @property
    def total(self) -> int:
        return sum(self.weights)

    def compute_cumulative_weights(self, values: Floats) -> list[int]:
        sums = [0, *accumulate(self.weights)]
        return [sums[n] for n in np.searchsorted(self.values, values, side="right").tolist()]

    def draw_samples(self, rng: np.random.Generator, count: int) -> Floats:
        total = self.total
        return rng.choice(self.values, count, p=[weight / total for weight in self.weights])


@dataclass(frozen=True, eq=False)
class TruncatedMarginal:
    """A SciPy distribution, or the uniform one if `None`, truncated to [`low`, `high`]."""

    low: float
    high: float
    integral: bool = False
    distribution: Any = None
    weight_bits: int = _FLOAT_BITS

    @property
    def total(self) -> int:
        return 1 << self.weight_bits

    @cached_property
    def mass(self) -> float:
        """The measure of the range before normalisation."""
        return float(self._measure_interval(self.low - self.integral, self.high))

    def refine_resolution(self, boundaries: Floats) -> TruncatedMarginal:
        """Add enough `weight_bits` for relative accuracy in both tails at each of `boundaries`."""
        if self.distribution is not None and math.isfinite(span := self.high - self.low):
            # A network's cells are subdivided later, so the outermost parts must be resolved too.
            step = 1 if self.integral else span / 2**10
            boundaries = np.append(boundaries, [self.low, self.low + step, self.high - step])
        tails = np.minimum(*self._compute_tails(boundaries))
        _, exponent = math.frexp(tails[tails > 0].min(initial=1.0))
        return replace(self, weight_bits=max(_FLOAT_BITS, _MIN_TAIL_BITS - exponent))

    def compute_cumulative_weights(self, values: Floats) -> list[int]:
        lower_tails, upper_tails = self._compute_tails(values)
        weights = (
            self._scale_to_weight(lower)
            if lower <= upper
            else self.total - self._scale_to_weight(upper)
            for lower, upper in zip(lower_tails.tolist(), upper_tails.tolist(), strict=True)
        )
        return list(accumulate(weights, max))

    def draw_samples(self, rng: np.random.Generator, count: int) -> Floats:
        offsets, start = rng.uniform(0, self.mass, count), self.low - self.integral
        if self.distribution is None:
            values = start + offsets
        elif (lower_tail := self.distribution.cdf(start)) <= 0.5:
            values = self.distribution.ppf(lower_tail + offsets)
        else:
            values = self.distribution.isf(self.distribution.sf(start) - offsets)
        return np.clip(np.ceil(values) if self.integral else values, self.low, self.high)

    def _compute_tails(self, values: Floats) -> tuple[Floats, Floats]:
        """Return P(X <= value) and P(X > value), each with a small relative error."""
        start = self.low - self.integral
        values = np.maximum(np.fmin(values, self.high), start)
        lower_tails = self._measure_interval(start, values) / self.mass
        upper_tails = self._measure_interval(values, self.high) / self.mass
        return np.clip(lower_tails, 0, 1), np.clip(upper_tails, 0, 1)

    def _measure_interval(self, start: Any, end: Any) -> Any:
        """Return the measure of (`start`, `end`]. Above the median, `cdf` would cancel."""
        if self.distribution is None:
            return end - start
        cdf, sf = self.distribution.cdf, self.distribution.sf
        return np.where(cdf(start) <= 0.5, cdf(end) - cdf(start), sf(start) - sf(end))

    def _scale_to_weight(self, probability: float) -> int:
        numerator, denominator = probability.as_integer_ratio()
        return (numerator << self.weight_bits) // denominator


@dataclass(frozen=True, eq=False)
class ProductDistribution:
    """Independent features on `region`. A feature without a marginal is discrete uniform."""

    region: Region
    marginals: Mapping[int, Marginal] = field(default_factory=dict)
    description: str = ""
    """Names the distribution, if there are marginals."""

    @classmethod
    def from_classifier(
        cls,
        classifier: Classifier,
        region: Region,
        user_marginals: Mapping[int, Marginal] | None = None,
    ) -> ProductDistribution:
        """Combine `user_marginals` with a uniform marginal for each other free real feature."""
        space, cells, free = classifier.space, classifier.core.cells, region.free_mask
        marginals = {f: marginal for f, marginal in (user_marginals or {}).items() if free[f]}
        description = ["the stated probabilities"] if marginals else []
        uniform_mask = region.low < region.high
        uniform_mask[list(marginals)] = False
        limit = np.where(space.integral, 2**_FLOAT_BITS, np.inf)
        if (unbounded_mask := uniform_mask & ~(region.high - region.low < limit)).any():
            raise InputError(
                f"feature {space.get_names(unbounded_mask)[0]!r} has too wide a range to count "
                "over; fix it, or give it a domain or a distribution"
            )
        if real := np.flatnonzero(uniform_mask & ~space.integral).tolist():
            marginals |= {f: TruncatedMarginal(region.low[f], region.high[f]) for f in real}
            description.append(
                f"{'other ' * len(description)}real features uniform on their ranges"
            )
        for feature, marginal in marginals.items():
            if isinstance(marginal, TruncatedMarginal):
                boundaries = cells.high[cells.start[feature] : cells.start[feature + 1]]
                marginals[feature] = marginal.refine_resolution(boundaries)
        return cls(region, marginals, "; ".join(description))

    def fix_features(self, features: Bools, point: Point) -> ProductDistribution:
        marginals = {f: marginal for f, marginal in self.marginals.items() if not features[f]}
        return replace(self, region=self.region.fix_features(features, point), marginals=marginals)

    @cached_property
    def feature_weights(self) -> list[int]:
        """The total weight of each feature."""
        region = self.region
        counts = np.where(region.low < region.high, region.high - region.low, 0)
        counts[list(self.marginals)] = 0
        sizes: list[int] = (
            counts.astype(np.int64) + 1 + (region.missing & region.free_mask)
        ).tolist()
        for feature, marginal in self.marginals.items():
            sizes[feature] = marginal.total
        return sizes

    def tabulate(self, feature: int, is_integer: bool, max_values: int) -> DiscreteMarginal | None:
        """Return a free feature's values and weights, unless it has more than `max_values`."""
        marginal, region = self.marginals.get(feature), self.region
        if isinstance(marginal, DiscreteMarginal):
            return marginal
        if not (is_integer and region.high[feature] - region.low[feature] < max_values):
            return None
        values = np.arange(region.low[feature], region.high[feature] + 1)
        if marginal is None:
            values = np.append(values, [np.nan] * int(region.missing[feature]))
            return DiscreteMarginal(values, [1] * len(values))
        sums = [0, *marginal.compute_cumulative_weights(values)]
        return DiscreteMarginal(values, [end - start for start, end in pairwise(sums)])

    @cached_property
    def total(self) -> int:
        return compute_product(self.feature_weights)

    @cached_property
    def reference_point(self) -> Point:
        point: Point = np.clip(0.0, self.region.low, self.region.high)
        return point

    def draw_samples(self, rng: np.random.Generator, count: int) -> Floats:
        """Return rows of independent points."""
        points = np.tile(self.reference_point, (count, 1))
        uniform_mask = self.region.free_mask.copy()
        uniform_mask[list(self.marginals)] = False
        sizes = np.array(
            [self.feature_weights[feature] for feature in np.flatnonzero(uniform_mask)], np.int64
        )
        codes = rng.integers(sizes, size=(count, len(sizes)))
        missing_mask = self.region.missing[uniform_mask] & (codes == sizes - 1)
        points[:, uniform_mask] = np.where(
            missing_mask, np.nan, self.region.low[uniform_mask] + codes
        )
        for feature, marginal in self.marginals.items():
            points[:, feature] = marginal.draw_samples(rng, count)
        return points


def compute_product(numbers: Iterable[int]) -> int:
    """Multiply by exponentiation: `math.prod` takes quadratic time on a million equal factors."""
    return math.prod(number**times for number, times in Counter(numbers).items())
