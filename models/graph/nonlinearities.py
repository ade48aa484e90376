"""Nonlinear operators with their linear relaxations: ReLU, products and maxima.

An operator of arity `k` maps arguments of shape (k, size, batch) to values of shape (size, batch).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...runtime.tensors import Array, cast_like, get_namespace


class Relaxation(ABC):
    """A family of linear bounds on an operator over a box, with a parameter `alpha` in [0, 1]."""

    initial_alpha: Array

    @property
    def parallel_alpha(self) -> Array:
        """The parameter at which the lower and upper bounds are most nearly parallel."""
        return self.initial_alpha

    @abstractmethod
    def select_bound(self, is_lower: Array, alpha: Array) -> tuple[Array, Array]:
        """Return (slopes, intercept) of a lower bound where `is_lower`, else of an upper bound.

        The bound is `(slopes * arguments).sum(0) + intercept`, up to a few roundings of its terms.
        """

    @abstractmethod
    def differentiate_bound(self, is_lower: Array, alpha: Array, arguments: Array) -> Array:
        """Return the bound's derivative in `alpha` at `arguments`, up to a positive factor."""


class Nonlinearity(ABC):
    @property
    def arity(self) -> int:
        return 1

    @property
    def is_piecewise_linear(self) -> bool:
        return False

    @abstractmethod
    def evaluate(self, arguments: Array) -> Array: ...

    @abstractmethod
    def differentiate(self, arguments: Array) -> Array:
        """Return the partial derivatives, in the shape of `arguments`."""

    @abstractmethod
    def bound_interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return the range over a box, up to `bound_rounding_error`. NaN means unbounded."""

    @abstractmethod
    def relax(self, lower: Array, upper: Array) -> Relaxation: ...

    def bound_rounding_error(self, magnitude: Array, roundoff: float) -> Array:
        """Bound the error of one evaluation whose result is at most `magnitude` in size."""
        return magnitude * (0.0 if self.is_piecewise_linear else 2 * roundoff)

    def mark_unstable(self, lower: Array, upper: Array) -> Array:
        """Mark the arguments of each neuron that may be nonlinear on the box."""
        is_unstable = ~(lower >= upper).all(0)
        return get_namespace(lower).broadcast_to(is_unstable, lower.shape)

    def weigh_arguments(self, lower: Array, upper: Array, root_widths: Array) -> Array | float:
        """Return, from 0 to 1, how much splitting each argument would tighten the relaxation."""
        if self.arity == 1:
            return 1.0
        widths = (upper - lower) / root_widths
        return widths / get_namespace(lower).amax(widths, 0)

    def choose_split(self, lower: Array, upper: Array) -> Array:
        """Return the value at which branching divides each argument's interval."""
        return (lower + upper) / 2


@dataclass(frozen=True)
class Relu(Nonlinearity):
    @property
    def is_piecewise_linear(self) -> bool:
        return True

    def evaluate(self, arguments: Array) -> Array:
        return arguments[0].clip(0, None)

    def differentiate(self, arguments: Array) -> Array:
        return cast_like(arguments > 0, arguments)

    def bound_interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self.evaluate(lower), self.evaluate(upper)

    def relax(self, lower: Array, upper: Array) -> Relaxation:
        return _TriangleRelaxation(lower[0], upper[0])

    def mark_unstable(self, lower: Array, upper: Array) -> Array:
        return ~((lower >= 0) | (upper <= 0))

    def choose_split(self, lower: Array, upper: Array) -> Array:
        return get_namespace(lower).zeros_like(lower)


class _TriangleRelaxation(Relaxation):
    """`alpha * z <= relu(z) <= u * (z - l) / (u - l)` for `l < 0 < u`; exact elsewhere."""

    def __init__(self, lower: Array, upper: Array) -> None:
        negative, positive = lower.clip(None, 0), upper.clip(0, None)
        width = positive - negative
        self.chord_slope = positive / (width + (width == 0))
        self.chord_intercept = -negative * self.chord_slope
        self.is_unstable = (lower < 0) & (upper > 0)
        self.initial_alpha = cast_like(self.chord_slope > 0.5, lower)

    @property
    def parallel_alpha(self) -> Array:
        return self.chord_slope

    def select_bound(self, is_lower: Array, alpha: Array) -> tuple[Array, Array]:
        # Multiplying by masks is exact, and faster than `where` on irregular masks.
        uses_alpha = cast_like(is_lower & self.is_unstable, alpha)
        uses_chord = 1 - uses_alpha
        slope = uses_alpha * alpha + uses_chord * self.chord_slope
        return slope[None], uses_chord * self.chord_intercept

    def differentiate_bound(self, is_lower: Array, alpha: Array, arguments: Array) -> Array:
        return arguments[0] * (is_lower & self.is_unstable)


@dataclass(frozen=True)
class Product(Nonlinearity):
    @property
    def arity(self) -> int:
        return 2

    def evaluate(self, arguments: Array) -> Array:
        return arguments[0] * arguments[1]

    def differentiate(self, arguments: Array) -> Array:
        return get_namespace(arguments).stack([arguments[1], arguments[0]])

    def bound_interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp = get_namespace(lower)
        corners = xp.stack([x[0] * y[1] for x in (lower, upper) for y in (lower, upper)])
        return xp.amin(corners, 0), xp.amax(corners, 0)

    def relax(self, lower: Array, upper: Array) -> Relaxation:
        return _McCormickRelaxation(lower, upper)


class _McCormickRelaxation(Relaxation):
    """Interpolates between the two McCormick planes on each side of `x * y`."""

    def __init__(self, lower: Array, upper: Array) -> None:
        self.lower, self.upper = lower, upper
        self.initial_alpha = get_namespace(lower).full_like(lower[0], 0.5)

    def select_bound(self, is_lower: Array, alpha: Array) -> tuple[Array, Array]:
        x0, y0, x1, y1 = self._get_corners(is_lower)
        rest = 1 - alpha
        slopes = get_namespace(alpha).stack([rest * y0 + alpha * y1, rest * x0 + alpha * x1])
        return slopes, -(rest * x0 * y0 + alpha * x1 * y1)

    def differentiate_bound(self, is_lower: Array, alpha: Array, arguments: Array) -> Array:
        x0, y0, x1, y1 = self._get_corners(is_lower)
        x, y = arguments
        return (x - x0) * (y - y0) - (x - x1) * (y - y1)

    def _get_corners(self, is_lower: Array) -> tuple[Array, Array, Array, Array]:
        """Return the two corners of the box at which the planes touch the product."""
        where, lower, upper = get_namespace(is_lower).where, self.lower, self.upper
        y0, y1 = where(is_lower, lower[1], upper[1]), where(is_lower, upper[1], lower[1])
        return lower[0], y0, upper[0], y1


@dataclass(frozen=True)
class Maximum(Nonlinearity):
    """The largest of `window_size >= 2` arguments, as in max pooling."""

    window_size: int

    @property
    def arity(self) -> int:
        return self.window_size

    @property
    def is_piecewise_linear(self) -> bool:
        return True

    def evaluate(self, arguments: Array) -> Array:
        return get_namespace(arguments).amax(arguments, 0)

    def differentiate(self, arguments: Array) -> Array:
        return _mark_largest(arguments)

    def bound_interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self.evaluate(lower), self.evaluate(upper)

    def relax(self, lower: Array, upper: Array) -> Relaxation:
        return _MaximumRelaxation(lower, upper)

    def mark_unstable(self, lower: Array, upper: Array) -> Array:
        contender_count = (~(upper <= self.evaluate(lower))).sum(0)
        return get_namespace(lower).broadcast_to(contender_count > 1, lower.shape)

    def weigh_arguments(self, lower: Array, upper: Array, root_widths: Array) -> Array:
        excess = (upper - self.evaluate(lower)).clip(0, None) * (upper - lower)
        return excess / (self.evaluate(excess) + 1e-30)


class _MaximumRelaxation(Relaxation):
    """Below: a convex combination of two arguments. Above: the chord of `max(z, c)`.

    `z` is the argument with the largest upper bound, and `c` is the largest of the other ones.
    """

    def __init__(self, lower: Array, upper: Array) -> None:
        xp = get_namespace(lower)
        highest = _mark_largest(upper)
        top_lower, top_upper = (highest * lower).sum(0), xp.amax(upper, 0)
        runner_up = xp.amax(xp.where(highest > 0, -xp.inf, upper), 0)
        chord = _TriangleRelaxation(top_lower - runner_up, top_upper - runner_up)
        self.upper_slopes = highest * chord.chord_slope
        self.upper_intercept = runner_up * (1 - chord.chord_slope) + chord.chord_intercept
        self.first = _mark_largest(lower + upper)
        second = _mark_largest(xp.where(self.first > 0, -xp.inf, lower + upper))
        self.difference = (second - self.first) * (top_lower < runner_up)
        self.initial_alpha = xp.zeros_like(runner_up)

    def select_bound(self, is_lower: Array, alpha: Array) -> tuple[Array, Array]:
        lower_slopes = self.first + alpha * self.difference
        slopes = get_namespace(alpha).where(is_lower, lower_slopes, self.upper_slopes)
        return slopes, self.upper_intercept * ~is_lower

    def differentiate_bound(self, is_lower: Array, alpha: Array, arguments: Array) -> Array:
        return (self.difference * arguments).sum(0) * is_lower


def _mark_largest(arguments: Array) -> Array:
    """Return a one-hot encoding of the first largest entry along axis 0."""
    indices = get_namespace(arguments).arange(len(arguments), device=arguments.device)
    return cast_like(indices[:, None, None] == arguments.argmax(0), arguments)
