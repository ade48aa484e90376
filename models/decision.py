"""Decision rules: how a core's scores determine a class, and the goal of getting or leaving one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from ..runtime.arrays import Bools, Floats, Ints
from .exact import ROUNDOFF
from .features import Point
from .goal import Goal
from .link_sum import LinkSum, SumCondition

type Predicate = Callable[[Point], bool]

_RELAXATION_BAND = 1e-6


class DecisionRule(ABC):
    @abstractmethod
    def decide(self, scores: Floats, error: Floats) -> tuple[Ints, Floats]:
        """Return each row's class index, and a lower bound on its margin from the boundary."""

    @abstractmethod
    def make_goal(
        self,
        n_outputs: int,
        class_index: int,
        is_target: bool,
        accepts: Predicate,
        tolerance: float,
    ) -> Goal:
        """Return the goal of getting class `class_index` or, unless `is_target`, any other."""

    @abstractmethod
    def get_boundaries(self, n_outputs: int) -> tuple[Floats, Floats]:
        """Return `weights` and `offsets` of the hyperplanes across which the class can change.

        The class index cannot fall while no row of `weights @ scores` falls. An offset is NaN if
        the boundary is not a hyperplane.
        """


@dataclass(frozen=True, eq=False)
class Argmax(DecisionRule):
    """The first largest score wins. A single score selects the second class if it is positive."""

    zero_is_positive: bool = True

    def decide(self, scores: Floats, error: Floats) -> tuple[Ints, Floats]:
        if scores.shape[1] == 1:
            scores = np.hstack([np.zeros_like(scores), scores])
            indices = (scores[:, 1] >= 0 if self.zero_is_positive else scores[:, 1] > 0) * 1
        else:
            indices = scores.argmax(axis=1)
        largest = np.partition(scores, -2, axis=1)
        return indices, largest[:, -1] - largest[:, -2] - 2 * error.max(axis=1)

    def make_goal(
        self,
        n_outputs: int,
        class_index: int,
        is_target: bool,
        accepts: Predicate,
        tolerance: float,
    ) -> Goal:
        scores = np.eye(n_outputs) if n_outputs > 1 else np.array([[0.0], [1.0]])
        first_wins = n_outputs > 1 or not self.zero_is_positive
        others = np.delete(np.arange(len(scores)), class_index)
        weights, strict = scores[class_index] - scores[others], (others < class_index) == first_wins
        return _make_linear_goal(
            weights, np.zeros(len(others)), strict, is_target, accepts, tolerance
        )

    def get_boundaries(self, n_outputs: int) -> tuple[Floats, Floats]:
        unit = np.eye(n_outputs)
        weights = np.array(
            [unit[b] - unit[a] for a, b in combinations(range(n_outputs), 2)] or unit
        )
        return weights, np.zeros(len(weights))


@dataclass(frozen=True, eq=False)
class IntervalRule(DecisionRule):
    """Class 1 iff every row of `weights @ scores + offsets` is >= 0, or > 0 where `strict`.

    There is one row for each finite end of the interval, so a threshold has one.
    """

    weights: Floats
    offsets: Floats
    strict: Bools

    def decide(self, scores: Floats, error: Floats) -> tuple[Ints, Floats]:
        margins = scores @ self.weights.T + self.offsets
        inside = np.where(self.strict, margins > 0, margins >= 0).all(axis=1)
        margin_error = (error + ROUNDOFF * np.abs(scores)) @ np.abs(self.weights).T
        return inside * 1, (np.abs(margins) * (1 - ROUNDOFF) - margin_error).min(axis=1)

    def make_goal(
        self,
        n_outputs: int,
        class_index: int,
        is_target: bool,
        accepts: Predicate,
        tolerance: float,
    ) -> Goal:
        inside = is_target == bool(class_index)
        return _make_linear_goal(
            self.weights, self.offsets, self.strict, inside, accepts, tolerance
        )

    def get_boundaries(self, n_outputs: int) -> tuple[Floats, Floats]:
        return self.weights, self.offsets


@dataclass(frozen=True, eq=False)
class SumInterval(DecisionRule):
    """An interval on a nonlinear sum of the scores, such as a mean of calibrated probabilities."""

    link_sum: LinkSum
    interval: IntervalRule

    def decide(self, scores: Floats, error: Floats) -> tuple[Ints, Floats]:
        low, high = self.link_sum.bound(scores - error, scores + error)
        return self.interval.decide((low / 2 + high / 2)[:, None], (high / 2 - low / 2)[:, None])

    def make_goal(
        self,
        n_outputs: int,
        class_index: int,
        is_target: bool,
        accepts: Predicate,
        tolerance: float,
    ) -> Goal:
        on_sum = self.interval.make_goal(1, class_index, is_target, accepts, tolerance)
        offsets = on_sum.offsets + tolerance
        condition = SumCondition(self.link_sum, on_sum.weights[:, 0], offsets, on_sum.start)
        # The rows are a linear relaxation, so all points that satisfy them are left to `accepts`.
        weights, offsets, half_range = condition.relax_globally()
        # A small scale keeps the band from covering other rows that a query appends.
        scale = 2.0 ** -math.ceil(math.log2(half_range / _RELAXATION_BAND))
        return replace(
            on_sum,
            weights=weights * scale,
            offsets=(offsets - half_range) * scale,
            rounding_tolerance=half_range * scale * (1 + 1e-9),
            nonlinear=condition,
        )

    def get_boundaries(self, n_outputs: int) -> tuple[Floats, Floats]:
        directions = np.diag([float(link.direction) for link in self.link_sum.links])
        weights = np.vstack([sign * directions for sign in self.interval.weights[:, 0]])
        return weights, np.full(len(weights), np.nan)


def _make_linear_goal(
    weights: Floats,
    offsets: Floats,
    strict: Bools,
    holds: bool,
    accepts: Predicate,
    tolerance: float,
) -> Goal:
    """Return the conjunction of the rows or, unless `holds`, its negation."""
    if holds:
        return Goal(weights, offsets, strict, np.array([0, len(offsets)]), accepts, tolerance)
    return Goal(-weights, 0.0 - offsets, ~strict, np.arange(len(offsets) + 1), accepts, tolerance)
