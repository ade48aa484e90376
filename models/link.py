"""Link functions: monotone maps from a score to a probability or a prediction.

A library evaluates its link in floating point, so each stage is an interval extension: it maps
bounds on its input to bounds on the value that the library computes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ..runtime.arrays import Bools, Floats

MAX_SCORE = 1e300
_SEARCH_POINTS = 256


class LinkStage(Protocol):
    @property
    def increasing(self) -> bool: ...

    def bound(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Bound the computed output for every input in `[low, high]`."""


@dataclass(frozen=True, eq=False)
class AffineStage:
    """`(scale * x + shift) / divisor`. Without an error, it is computed in exactly this order."""

    scale: float = 1.0
    shift: float = 0.0
    divisor: float = 1.0
    relative_error: float = 0.0
    """Relative to the magnitudes of the two terms."""
    absolute_error: float = 0.0

    @property
    def increasing(self) -> bool:
        return self.scale >= 0

    def bound(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        low, high = (low, high) if self.increasing else (high, low)
        return self._evaluate_directed(low, -1), self._evaluate_directed(high, 1)

    def _evaluate_directed(self, values: Floats, direction: int) -> Floats:
        product = _clip_values(self.scale * values, -MAX_SCORE, MAX_SCORE)
        error = self.relative_error * (np.abs(product) + abs(self.shift)) / self.divisor
        return (product + self.shift) / self.divisor + direction * (error + self.absolute_error)


@dataclass(frozen=True, eq=False)
class IncreasingStage:
    """A non-decreasing `function` with values in `[minimum, maximum]`."""

    function: Callable[[Floats], Any]
    relative_error: float = 0.0
    absolute_error: float = 0.0
    minimum: float = -MAX_SCORE
    maximum: float = MAX_SCORE
    is_partial: bool = False
    """Whether the library returns NaN where `function` is infinite."""
    increasing = True

    def bound(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self._evaluate_directed(low, -1), self._evaluate_directed(high, 1)

    def _evaluate_directed(self, values: Floats, direction: int) -> Floats:
        result = _clip_values(np.asarray(self.function(values), np.float64), -MAX_SCORE, MAX_SCORE)
        error = self.relative_error * np.abs(result) + self.absolute_error
        return _clip_values(result + direction * error, self.minimum, self.maximum)


@dataclass(frozen=True, eq=False)
class Link:
    """A composition of stages, applied in order. Without any it is the identity."""

    stages: tuple[LinkStage, ...] = ()

    def compose(self, *following: LinkStage | Link) -> Link:
        groups = (item.stages if isinstance(item, Link) else (item,) for item in following)
        return Link(sum(groups, self.stages))

    @cached_property
    def direction(self) -> int:
        """1 if the link is non-decreasing, and -1 if it is non-increasing."""
        return -1 if sum(not stage.increasing for stage in self.stages) % 2 else 1

    @cached_property
    def slope(self) -> float | None:
        """The derivative of an affine link, and `None` for any other."""
        slopes = [
            stage.scale / stage.divisor for stage in self.stages if isinstance(stage, AffineStage)
        ]
        return float(np.prod(slopes)) if len(slopes) == len(self.stages) else None

    @cached_property
    def intercept(self) -> float:
        """The value of an affine link at 0."""
        value = 0.0
        for stage in self.stages:
            assert isinstance(stage, AffineStage)
            value = (stage.scale * value + stage.shift) / stage.divisor
        return value

    @cached_property
    def is_partial(self) -> bool:
        return any(isinstance(stage, IncreasingStage) and stage.is_partial for stage in self.stages)

    def bound(self, low: Any, high: Any) -> tuple[Floats, Floats]:
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        with np.errstate(all="ignore"):
            for stage in self.stages:
                low, high = stage.bound(low, high)
        return low, high

    def find_crossing(self, level: float, *, strict: bool) -> tuple[float, float]:
        """Return the least `direction * score` at which the link may, and must, reach `level`.

        With `strict` it has to exceed `level`. Either result is infinite if there is no crossing.
        """
        if not self.stages:
            return (float(np.nextafter(level, np.inf)) if strict else level,) * 2
        compare = np.greater if strict else np.greater_equal

        def search(side: int) -> float:
            return _find_least_float(
                lambda u: compare(self.bound(self.direction * u, self.direction * u)[side], level)
            )

        return search(1), search(0)


IDENTITY = Link()


def get_eps(dtype: Any) -> float:
    return float(np.finfo(dtype).eps)


def make_affine(scale: float, shift: float = 0.0, dtype: Any = np.float64) -> Link:
    """Return `scale * x + shift`, computed in `dtype` by a few operations in any order."""
    return Link((AffineStage(float(scale), float(shift), relative_error=4 * get_eps(dtype)),))


def make_perturbation(tolerance: float) -> Link:
    """Return the identity with an absolute error of at most `tolerance`."""
    stage = AffineStage(relative_error=2 * get_eps(np.float64), absolute_error=tolerance)
    return Link((stage,) if tolerance else ())


def make_sigmoid(dtype: Any) -> Link:
    # The absolute error covers approximations, a softmax of two logits, and `1 - (1 - p)`.
    return Link((IncreasingStage(_compute_sigmoid, 0.0, 8 * get_eps(dtype), 0.0, 1.0),))


def make_exp(dtype: Any) -> Link:
    return Link((IncreasingStage(np.exp, 8 * get_eps(dtype), float(np.finfo(dtype).tiny), 0.0),))


def _clip_values(values: Floats, low: float, high: float) -> Floats:
    """`np.clip` has several times this overhead on small arrays."""
    return np.minimum(np.maximum(values, low), high)


def _compute_sigmoid(scores: Floats) -> Floats:
    probabilities: Floats = 1 / (1 + np.exp(-scores))
    return probabilities


def _find_least_float(predicate: Callable[[Floats], Bools]) -> float:
    """Search the floats' ranks for the first that satisfies a monotone predicate."""
    at_limits = predicate(np.array([-MAX_SCORE, MAX_SCORE]))
    if at_limits[0] or not at_limits[1]:
        return -np.inf if at_limits[0] else np.inf
    high = int(np.float64(MAX_SCORE).view(np.int64))
    low = -high
    while True:
        steps = range(_SEARCH_POINTS + 1)
        ranks = np.array([low + (high - low) * step // _SEARCH_POINTS for step in steps])
        values = np.copysign(np.abs(ranks).view(np.float64), ranks)
        index = int(predicate(values).argmax())
        low, high = int(ranks[index - 1]), int(ranks[index])
        if high - low <= 1:
            return float(values[index])
