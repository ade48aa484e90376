"""The feasibility query that oracles answer."""

from dataclasses import dataclass, replace

import numpy as np

from ..runtime.arrays import Bools, Ints
from .constraints.feasible_set import FeasibleSet
from .features import Point, Region, get_changed_mask
from .goal import Goal

_NO_FEATURES = np.zeros(0, np.int64)


@dataclass(frozen=True, slots=True, eq=False)
class Question:
    """Is there a point in `region` that satisfies `goal`, at a cost of at most `budget`?

    The cost counts the features that differ from `anchor`, which lies in `region`. Without a
    budget, `anchor` is only the starting point, and the default for irrelevant features.
    """

    region: Region
    goal: Goal
    anchor: Point
    budget: int | None = None
    costs: Ints | None = None
    """The positive cost of changing each feature. `None` means 1 each.

    An oracle with `supports_constraints` may also get costs of 0.
    """
    constraints: FeasibleSet | None = None

    @property
    def derived_features(self) -> Ints:
        return _NO_FEATURES if self.constraints is None else self.constraints.derived_features

    @property
    def variable_mask(self) -> Bools:
        """The features that can change, without the derived ones, which only follow."""
        mask = self.region.free_mask
        mask[self.derived_features] = False
        return mask

    def get_changed_mask(self, point: Point) -> Bools:
        """The features, other than derived ones, in which `point` differs from the anchor."""
        mask = get_changed_mask(point, self.anchor)
        mask[self.derived_features] = False
        return mask

    def fix_features(self, fixed_mask: Bools) -> Question:
        """Return the question with the features in `fixed_mask` fixed at the anchor."""
        return replace(self, region=self.region.fix_features(fixed_mask, self.anchor))

    def compute_cost(self, point: Point) -> int:
        changed_mask = get_changed_mask(point, self.anchor)
        return int(changed_mask.sum() if self.costs is None else self.costs[changed_mask].sum())

    def is_within_budget(self, point: Point) -> bool:
        return self.budget is None or self.compute_cost(point) <= self.budget

    def is_feasible(self, point: Point) -> bool:
        """Whether a point is within the region and the budget, and satisfies the constraints."""
        return (
            self.is_within_budget(point)
            and self.region.contains(point)
            and (self.constraints is None or bool(self.constraints.contains(point)))
        )

    def relax(self) -> Question:
        """Return the question without constraints, and with equivalent costs that are positive."""
        budget, costs = self.budget, self.costs
        if costs is None or costs.all():
            return self if self.constraints is None else replace(self, constraints=None)
        free_mask = self.region.free_mask
        if budget is None or budget >= costs[free_mask].sum():
            return Question(self.region, self.goal, self.anchor)
        # All features without a cost together take less of the scaled budget than any other does.
        free_count = int(np.count_nonzero(free_mask & (costs == 0)))
        costs = np.maximum(costs * (free_count + 1), 1)
        budget = budget * (free_count + 1) + free_count
        return Question(
            self.region, self.goal, self.anchor, budget, None if costs.max() == 1 else costs
        )
