"""The populations over which a class is counted, and their common interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ...errors import TimeLimitError
from ...models.classifier import Classifier
from ...models.constraints.feasible_set import FeasibleSet
from ...models.features import Point
from ...runtime.arrays import Bools, Floats
from ...runtime.clock import Deadline
from ...solvers.contract import ModelCount, Solver
from .bounds import BoundTracker, is_exact
from .distribution import ProductDistribution
from .evaluation import classify_points
from .problem import CountingProblem, make_certain_bounds
from .strategy import CountingStrategy

_FIRST_BATCH_ROWS, _MAX_BATCH_ROWS = 512, 4096


@dataclass(frozen=True, eq=False)
class CountRequest:
    classifier: Classifier
    target_class: int
    deadline: Deadline
    is_sufficient: Callable[[ModelCount, int], bool]
    """Whether bounds are tight enough, given the total weight."""
    epsilon: float | None
    delta: float
    seed: int
    solver: str | Solver
    exact_time_budget: float = 2.0
    threshold: Fraction | None = None
    """If set, it is enough to know on which side of this the probability lies."""


class CountOutcome(NamedTuple):
    bounds: ModelCount
    total: int
    solvers: tuple[str, ...]
    is_weighted: bool
    """Whether only the ratio of `bounds` to `total` has a meaning."""


class Population(ABC):
    @property
    @abstractmethod
    def description(self) -> str:
        """The distribution in words, or nothing if it is uniform."""

    def has_improbable_points(self, request: CountRequest) -> bool:
        """Return whether the model distinguishes some feasible points that have probability 0."""
        return True

    @abstractmethod
    def fix_features(self, fixed_mask: Bools, point: Point) -> Population: ...

    @abstractmethod
    def count_class(self, request: CountRequest) -> CountOutcome:
        """Bound the weight of the class. `total` is 0 if the population is empty."""


@dataclass(frozen=True, eq=False)
class IndependentPopulation(Population):
    distribution: ProductDistribution

    @property
    def description(self) -> str:
        return self.distribution.description

    def has_improbable_points(self, request: CountRequest) -> bool:
        problem = self.create_problem(request)
        return bool(self.distribution.marginals) and problem.partition.has_zero_weight

    def fix_features(self, fixed_mask: Bools, point: Point) -> IndependentPopulation:
        return IndependentPopulation(self.distribution.fix_features(fixed_mask, point))

    def create_problem(self, request: CountRequest) -> CountingProblem:
        return CountingProblem(
            request.classifier, request.target_class, self.distribution, request.deadline
        )

    def count_class(self, request: CountRequest) -> CountOutcome:
        total = self.distribution.total
        tracker = BoundTracker(
            self.create_problem(request), lambda bounds: request.is_sufficient(bounds, total)
        )
        CountingStrategy(
            tracker, request.epsilon, request.delta, request.seed, request.exact_time_budget
        ).run(request.solver)
        return CountOutcome(tracker.best, total, (*tracker.solvers,), bool(self.description))


@dataclass(frozen=True, eq=False)
class BackgroundPopulation(Population):
    """Equally likely `points`, in which the fixed features are overwritten."""

    points: Floats
    constraints: FeasibleSet | None

    @property
    def description(self) -> str:
        condition = "" if self.constraints is None else ", given the constraints"
        return f"free features from the {len(self.points):,} background rows{condition}"

    def fix_features(self, fixed_mask: Bools, point: Point) -> BackgroundPopulation:
        return replace(self, points=np.where(fixed_mask, point, self.points))

    def count_class(self, request: CountRequest) -> CountOutcome:
        points = self.points
        if self.constraints is not None:
            points = self.constraints.recompute_derived(points)
            points = points[self.constraints.contains(points)]
        total, done, hits, batch_size = len(points), 0, 0, _FIRST_BATCH_ROWS
        bounds = make_certain_bounds(0, total)
        while not is_exact(bounds) and not request.deadline.expired:
            batch = points[done : done + batch_size]
            try:
                classes = classify_points(request.classifier, batch, request.deadline)
            except TimeLimitError:
                break
            done, hits = done + len(batch), hits + int((classes == request.target_class).sum())
            bounds = make_certain_bounds(hits, hits + total - done)
            if request.threshold is not None and bounds.upper < request.threshold * total:
                break
            batch_size = min(_MAX_BATCH_ROWS, batch_size * 3 // 2)
        return CountOutcome(bounds, total, ("direct",), is_weighted=False)
