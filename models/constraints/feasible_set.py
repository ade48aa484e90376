"""The points that satisfy a query's constraints, derived columns and step sizes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...runtime.arrays import Bools, Floats, Ints
from ..features import Region
from ..forest import Forest
from ..goal import Goal
from .expressions import Expression, Variable
from .formulas import Comparison, Formula
from .steps import StepSizes

_MAX_PROPAGATION_ROUNDS = 4


@dataclass(frozen=True, eq=False)
class DerivedColumn:
    """A numeric feature that equals `expression`, and is missing if one of its sources is."""

    feature: int
    expression: Expression

    def get_variable(self, is_integer: bool) -> Variable:
        return Variable(self.feature, is_integer)

    def get_comparisons(self, is_integer: bool) -> tuple[Comparison, Comparison]:
        """Return the definition as two inequalities, for a linear `expression`."""
        variable = self.get_variable(is_integer)
        return Comparison(variable, self.expression), Comparison(self.expression, variable)

    def tighten(self, region: Region) -> bool:
        variables, feature = self.expression.variables, self.feature
        if any(variable.can_be_missing(region) for variable in variables):
            if region.missing[feature]:
                if any(np.isnan(variable.compute_bounds(region)[0]) for variable in variables):
                    region.low[feature] = region.high[feature] = np.nan
                return True
            return not any(np.isnan(variable.compute_bounds(region)[0]) for variable in variables)
        low, high = self.expression.compute_bounds(region)
        low, high = max(region.low.item(feature), low), min(region.high.item(feature), high)
        region.low[feature], region.high[feature], region.missing[feature] = low, high, False
        return low <= high and self.expression.tighten(region, low, high)


@dataclass(frozen=True, eq=False)
class Inliers:
    """The points that an outlier detector accepts: those at which `core` satisfies `goal`."""

    core: Forest
    goal: Goal
    get_mask: Callable[[Floats], Bools]


@dataclass(frozen=True, eq=False)
class FeasibleSet:
    """It does not depend on a question's anchor: `delta` and `steps` hold the row's own values."""

    formulas: tuple[Formula, ...] = ()
    """Comparisons and disjunctions, all of which must hold."""
    derived: tuple[DerivedColumn, ...] = ()
    """In dependency order."""
    steps: StepSizes | None = None
    inliers: Inliers | None = None
    """Only the spatial branch and bound handles these; oracles never get them."""

    @cached_property
    def derived_features(self) -> Ints:
        return np.array([column.feature for column in self.derived], np.int64)

    @cached_property
    def coupled_features(self) -> Ints:
        """The features that occur in a formula or in a derived column's definition."""
        parts = [*self.formulas, *(column.expression for column in self.derived)]
        features = [variable.feature for part in parts for variable in part.variables]
        return np.array(sorted({*features, *self.derived_features.tolist()}), np.int64)

    def contains(self, points: Floats) -> Any:
        """Decide feasibility for one point, or for each row of points."""
        result = np.ones(points.shape[:-1], bool)
        for formula in self.formulas:
            result &= formula.evaluate(points)
        for column in self.derived:
            actual, expected = points[..., column.feature], column.expression.evaluate(points)
            is_missing = np.isnan([v.evaluate(points) for v in column.expression.variables])
            result &= np.where(is_missing.any(axis=0), np.isnan(actual), actual == expected)
        if self.steps is not None:
            result &= ~self.steps.get_violation_mask(points).any(axis=-1)
        if self.inliers is not None and result.any():
            result = np.array(result)
            result[result] = self.inliers.get_mask(points[result])
        return result

    def recompute_derived(self, points: Floats) -> Floats:
        """Return one point, or rows of points, with each derived column set from its sources."""
        points = points.copy() if self.derived else points
        for column in self.derived:
            points[..., column.feature] = column.expression.evaluate(points)
        return points

    def get_dependent_mask(self, mask: Bools) -> Bools:
        """Add to `mask` the derived columns that depend on one of its features."""
        mask = mask.copy()
        for column in self.derived:
            mask[column.feature] |= any(mask[v.feature] for v in column.expression.variables)
        return mask

    def list_sources(self, features: Iterable[int]) -> list[int]:
        """Return `features`, with those from which the derived ones among them are computed."""
        result = set(features)
        for column in reversed(self.derived):
            if column.feature in result:
                result.update(variable.feature for variable in column.expression.variables)
        return sorted(result)

    def tighten(self, region: Region) -> Region | None:
        """Return a box with every feasible point of `region`, or None if there is none."""
        if not (self.formulas or self.derived or self.steps):
            return region
        box = Region(region.low.copy(), region.high.copy(), region.missing.copy())
        for _ in range(_MAX_PROPAGATION_ROUNDS):
            if not self._clip_to_steps(box):
                return None
            before = box.low.tobytes(), box.high.tobytes()
            if not all(part.tighten(box) for part in (*self.derived, *self.formulas)):
                return None
            if before == (box.low.tobytes(), box.high.tobytes()):
                return box
        return box if self._clip_to_steps(box) else None

    def add_second_row(self, indices: Mapping[int, int]) -> FeasibleSet:
        """Also constrain a second row, whose feature `f` is at `indices.get(f, f)`."""
        formulas = [
            formula.remap(indices)
            for formula in self.formulas
            if any(variable.feature in indices for variable in formula.variables)
        ]
        derived = [
            DerivedColumn(indices[column.feature], column.expression.remap(indices))
            for column in self.derived
            if column.feature in indices
        ]
        return replace(
            self, formulas=(*self.formulas, *formulas), derived=(*self.derived, *derived)
        )

    def _clip_to_steps(self, box: Region) -> bool:
        if self.steps is None:
            return True
        features = self.steps.features
        low, high = self.steps.clip(features, box.low[features], box.high[features])
        is_empty = low > high
        box.low[features] = np.where(is_empty, np.nan, low)
        box.high[features] = np.where(is_empty, np.nan, high)
        return not (is_empty & ~box.missing[features]).any()


UNCONSTRAINED = FeasibleSet()
