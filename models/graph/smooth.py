"""Smooth functions of one argument with at most one inflection point, relaxed by tangents."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from ...runtime.tensors import Array, cast_like, get_namespace
from .nonlinearities import Nonlinearity, Relaxation

_BISECTION_STEPS = 10
_LIBRARY_ROUNDINGS = 16
"""The error of a runtime's transcendental functions, in units of roundoff."""


class SmoothFunction(Nonlinearity):
    @property
    @abstractmethod
    def curvature(self) -> tuple[float, bool]:
        """The inflection point, which may be infinite, and whether the function is convex below."""

    @abstractmethod
    def compute_value(self, z: Array) -> Array: ...

    def evaluate(self, arguments: Array) -> Array:
        return self.compute_value(arguments[0])

    def bound_interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        lower, upper = self.mask_undefined(lower[0], upper[0])
        xp = get_namespace(lower)
        nearest_zero = xp.minimum(lower.clip(0, None), upper)  # the only possible extremum
        values = self.compute_value(xp.stack([lower, upper, nearest_zero]))
        return xp.amin(values, 0), xp.amax(values, 0)

    def relax(self, lower: Array, upper: Array) -> Relaxation:
        return _TangentRelaxation(self, *self.mask_undefined(lower[0], upper[0]))

    def mask_undefined(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Replace each interval that contains a pole by NaN."""
        return lower, upper

    def bound_rounding_error(self, magnitude: Array, roundoff: float) -> Array:
        # Runtimes approximate these functions to an absolute, not a relative, tolerance.
        return (magnitude + 1) * (_LIBRARY_ROUNDINGS * roundoff)


@dataclass(frozen=True)
class Sigmoid(SmoothFunction):
    @property
    def curvature(self) -> tuple[float, bool]:
        return 0.0, True

    def compute_value(self, z: Array) -> Array:
        return 0.5 + 0.5 * get_namespace(z).tanh(0.5 * z)

    def differentiate(self, arguments: Array) -> Array:
        return 0.25 * Tanh().differentiate(0.5 * arguments)


@dataclass(frozen=True)
class Tanh(SmoothFunction):
    @property
    def curvature(self) -> tuple[float, bool]:
        return 0.0, True

    def compute_value(self, z: Array) -> Array:
        return get_namespace(z).tanh(z)

    def differentiate(self, arguments: Array) -> Array:
        decay = get_namespace(arguments).exp(-2 * abs(arguments))  # 1 - tanh² would cancel
        return 4 * decay / (1 + decay) ** 2


@dataclass(frozen=True)
class Exp(SmoothFunction):
    @property
    def curvature(self) -> tuple[float, bool]:
        return math.inf, True

    def compute_value(self, z: Array) -> Array:
        return get_namespace(z).exp(z)

    def differentiate(self, arguments: Array) -> Array:
        return self.compute_value(arguments)


@dataclass(frozen=True)
class Log(SmoothFunction):
    @property
    def curvature(self) -> tuple[float, bool]:
        return math.inf, False

    def compute_value(self, z: Array) -> Array:
        return get_namespace(z).log(z)

    def differentiate(self, arguments: Array) -> Array:
        return 1 / arguments


@dataclass(frozen=True)
class Power(SmoothFunction):
    """`z ** exponent` for a constant exponent other than 0 and 1. The reciprocal is `Power(-1)`."""

    exponent: float

    @property
    def curvature(self) -> tuple[float, bool]:
        if self.exponent % 2 == 1:
            return 0.0, False
        return math.inf, not 0 < self.exponent < 1

    def compute_value(self, z: Array) -> Array:
        return z**self.exponent

    def differentiate(self, arguments: Array) -> Array:
        return self.exponent * arguments ** (self.exponent - 1)

    def mask_undefined(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        if self.exponent > 0:
            return lower, upper
        where, has_pole = get_namespace(lower).where, (lower <= 0) & (upper >= 0)
        return where(has_pole, math.nan, lower), where(has_pole, math.nan, upper)

    def bound_rounding_error(self, magnitude: Array, roundoff: float) -> Array:
        return magnitude * ((_LIBRARY_ROUNDINGS + abs(self.exponent)) * roundoff)


class _TangentRange:
    """The tangents that bound `function` from one side over [lower, upper].

    They touch between `start`, the end of the interval where the function curves away from them,
    and `start + span`, whose tangent passes through the other end. Where no tangent is a bound,
    `span` is 0 and the chord replaces it.
    """

    def __init__(self, function: SmoothFunction, lower: Array, upper: Array, sign: int) -> None:
        xp = get_namespace(lower)
        inflection, is_convex_below = function.curvature
        starts_below = is_convex_below == (sign > 0)
        self.start, self.end = (lower, upper) if starts_below else (upper, lower)
        self.end_value = function.compute_value(self.end)

        def is_bound(point: Array) -> Array:
            rise = function.differentiate(point) * (self.end - point)
            return sign * (self.end_value - function.compute_value(point) - rise) >= 0

        limit = xp.minimum(lower.clip(inflection, None), upper)
        step = limit - self.start
        crosses = (lower < inflection) & (upper > inflection)
        self.span = step * ~crosses
        self.has_tangent = step != 0
        if crosses.any():
            for _ in range(_BISECTION_STEPS):
                step = step / 2
                self.span = self.span + step * (crosses & is_bound(self.start + self.span + step))
            self.has_tangent = self.has_tangent & (~crosses | is_bound(self.start))
        self.span = self.span * self.has_tangent
        width = self.end - self.start
        self.chord_slope = (self.end_value - function.compute_value(self.start)) / (
            width + (width == 0)
        )


class _TangentRelaxation(Relaxation):
    """`alpha` moves the point of tangency through a `_TangentRange`."""

    def __init__(self, function: SmoothFunction, lower: Array, upper: Array) -> None:
        self.function = function
        self.below = _TangentRange(function, lower, upper, 1)
        self.above = _TangentRange(function, lower, upper, -1)
        # At most one side has tangents, unless the interval contains the inflection point.
        span = get_namespace(lower).maximum(abs(self.below.span), abs(self.above.span))
        self.initial_alpha = ((upper - lower) / 2 / (span + (span == 0))).clip(0, 1)

    def select_bound(self, is_lower: Array, alpha: Array) -> tuple[Array, Array]:
        xp, below, above = get_namespace(alpha), self.below, self.above
        point = self._locate_tangent(is_lower, alpha)
        has_tangent = (is_lower & below.has_tangent) | (~is_lower & above.has_tangent)
        slope = xp.where(has_tangent, self.function.differentiate(point), below.chord_slope)
        return slope[None], self.function.compute_value(point) - slope * point

    def differentiate_bound(self, is_lower: Array, alpha: Array, arguments: Array) -> Array:
        signed_span = get_namespace(alpha).where(is_lower, self.below.span, -self.above.span)
        return signed_span * (arguments[0] - self._locate_tangent(is_lower, alpha))

    def _locate_tangent(self, is_lower: Array, alpha: Array) -> Array:
        below, above, mask = self.below, self.above, cast_like(is_lower, alpha)
        lower_point, upper_point = (side.start + alpha * side.span for side in (below, above))
        return mask * lower_point + (1 - mask) * upper_point
