"""The options of the change queries, as a region, step sizes and integer costs."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...errors import InputError
from ...importers.expression_parser import get_numeric_labels
from ...importers.tabular.table_space import TableSpace
from ...models.constraints.expressions import Constant, Variable
from ...models.constraints.feasible_set import FeasibleSet
from ...models.constraints.formulas import Comparison, Disjunction
from ...models.constraints.steps import StepSizes
from ...models.features import FeatureSpace, Name, Point, Region
from ...runtime.arrays import Bools, Floats, Ints
from ..ball import build_ball
from ..results import to_json_value

OBJECTIVES = "size", "distance", "percentile"
_MAX_TOTAL_COST = 2**52
_SENTINEL_MARGINS = 2.0**-22, 1e-30
"""Relative and absolute: a model may round the real numbers this close to its sentinel onto it."""
_PERCENTAGE = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*%\s*")


@dataclass(frozen=True, eq=False)
class ChangeOptions:
    """See `Explainer.minimum_change`."""

    target: Any = None
    frozen: Iterable[Name] = ()
    increase_only: Iterable[Name] = ()
    decrease_only: Iterable[Name] = ()
    costs: Mapping[Any, float] | None = None
    mutable: Iterable[Name] | None = None
    steps: Mapping[Any, float] | None = None
    max_change: Mapping[Any, float | str] | None = None
    objective: str = "size"
    margin: float | None = None
    plausible: Any = False

    def __post_init__(self) -> None:
        if not isinstance(self.objective, str) or self.objective not in OBJECTIVES:
            raise InputError(f"objective must be one of {OBJECTIVES}, not {self.objective!r}")

    @property
    def is_restrictive(self) -> bool:
        name_lists = self.frozen, self.increase_only, self.decrease_only
        return (
            any(
                value is not None
                for value in (self.mutable, self.steps, self.max_change, self.margin)
            )
            or self.plausible is not False
            or not all(isinstance(names, tuple | list) and not names for names in name_lists)
        )

    def build_region(self, space: FeatureSpace, point: Point, derived_features: Ints) -> Region:
        """Apply `frozen`, `mutable`, `increase_only`, `decrease_only` and `max_change`."""
        region = space.get_change_domain(point)
        if self.max_change is not None:
            region = self._limit_moves(space, point, region)
        if not self.is_restrictive:
            return region
        fixed_mask, up, down = map(
            space.get_mask, (self.frozen, self.increase_only, self.decrease_only)
        )
        if self.mutable is not None:
            is_mutable = space.get_mask(self.mutable)
            is_mutable[derived_features] = True
            fixed_mask |= ~is_mutable
        low, high = np.where(up, point, region.low), np.where(down, point, region.high)
        fixed_mask |= (up | down) & np.isnan(point)
        for feature in np.flatnonzero((up | down) & space.enumerated_mask).tolist():
            _require_order(space, feature, "increase_only or decrease_only")
            # Missing labels come last, but are not larger than the others.
            last = sum(to_json_value(label) is not None for label in space.labels[feature]) - 1
            fixed_mask[feature] |= point[feature] > last
            high[feature] = min(high[feature], last)
        return Region(low, high, region.missing & ~up & ~down).fix_features(fixed_mask, point)

    def add_steps(
        self, space: FeatureSpace, point: Point, constraints: FeasibleSet | None
    ) -> FeasibleSet | None:
        items = _list_items(space, self.steps, "steps")
        if not items:
            return constraints
        constraints, steps, formulas = constraints or FeasibleSet(), {}, []
        for name, feature, value in items:
            if not _is_bounded_number(value) or not value > 0:
                raise InputError(f"steps[{name!r}] must be a positive number, not {value!r}")
            if feature in constraints.derived_features:
                raise InputError(f"steps[{name!r}] names a derived column; give its sources a step")
            step = _to_fraction(value)
            if feature not in space.labels:
                # The integers among the multiples of p/q are the multiples of p.
                steps[feature] = Fraction(step.numerator) if space.integral[feature] else step
                continue
            if (labels := get_numeric_labels(space, feature)) is None:
                raise InputError(f"steps[{name!r}] names a categorical feature")
            table = np.array([v != v or not _to_fraction(v) % step for v in labels.tolist()], float)
            table[int(point[feature])] = 1
            formulas.append(Comparison(Variable(feature, True, table=table), Constant(1.0)))
        return replace(
            constraints,
            formulas=(*constraints.formulas, *formulas),
            steps=StepSizes.from_fractions(steps, get_float_widths(space), point)
            if steps
            else None,
        )

    def read_costs(self, space: FeatureSpace) -> dict[int, Fraction]:
        """Return the costs that were given. Twelve digits count, so that 0.1 + 0.2 is 0.3."""
        costs: Any = self.costs
        if costs is not None and not hasattr(costs, "items"):
            if not hasattr(costs, "__len__") or len(costs) != len(space):
                raise InputError("costs must map features to numbers, or list one for each feature")
            costs = dict(zip(space.names, costs, strict=True))
        user_costs = {}
        for name, feature, cost in _list_items(space, costs, "costs"):
            if not isinstance(cost, Real) or not 0 < float(cost) < math.inf:
                raise InputError(
                    f"the cost of {name!r} must be a positive, finite number, not {cost!r}; "
                    "to rule a feature out, freeze it"
                )
            user_costs[feature] = _to_fraction(cost)
        return user_costs

    def _limit_moves(self, space: FeatureSpace, point: Point, region: Region) -> Region:
        radii, mask = np.zeros(len(space)), np.zeros(len(space), bool)
        for name, feature, limit in _list_items(space, self.max_change, "max_change"):
            _require_order(space, feature, "max_change")
            radii[feature], mask[feature] = _parse_max_change(space, point, name, limit), True
        ball = build_ball(space, point, radii, count_ranks=True)
        return _intersect_regions(region, ball, mask)


def exclude_sentinels(
    space: FeatureSpace, point: Point, region: Region, constraints: FeasibleSet | None
) -> FeasibleSet | None:
    """Keep a change from blanking a value with a sentinel that lies inside the feature's range."""
    table_space, domain, formulas = TableSpace.from_space(space), space.domain, []
    for feature, value in table_space.numeric_sentinels.items():
        is_integer = bool(space.integral[feature])
        margin = 0.0 if is_integer else max(_SENTINEL_MARGINS[0] * abs(value), _SENTINEL_MARGINS[1])
        if (
            not (feature in space.labels or feature in space.declared_missing)
            and domain.low[feature] < value < domain.high[feature]
            and region.low[feature] <= value <= region.high[feature]
            and abs(point[feature] - value) > margin
        ):
            variable = Variable(feature, is_integer, int(table_space.float_width[feature]))
            below = Comparison(Constant(value - margin), variable, strict=True)
            above = Comparison(variable, Constant(value + margin), strict=True)
            formulas.append(Disjunction((below, above)))
    if not formulas:
        return constraints
    constraints = constraints or FeasibleSet()
    return replace(constraints, formulas=(*constraints.formulas, *formulas))


def scale_costs(user_costs: dict[int, Fraction], feature_count: int) -> tuple[Ints, Fraction]:
    """Return the costs, by default 1, as integer multiples of a unit, and that unit."""
    has_default = len(user_costs) < feature_count
    distinct = {*user_costs.values(), *([Fraction(1)] if has_default else [])}
    unit = Fraction(
        math.gcd(*(cost.numerator for cost in distinct)) or 1,
        math.lcm(*(cost.denominator for cost in distinct)),
    )
    total = sum(user_costs.values()) + feature_count - len(user_costs)
    if total / unit > _MAX_TOTAL_COST:  # round off what no float total could distinguish
        unit = Fraction(10) ** math.ceil(math.log10(total / _MAX_TOTAL_COST))
        if min(distinct) < unit * 1000:
            raise InputError("the costs span more than 12 orders of magnitude, which is the limit")
    integer_costs = np.full(feature_count, round(1 / unit) if has_default else 0, np.int64)
    integer_costs[list(user_costs)] = [round(cost / unit) for cost in user_costs.values()]
    return integer_costs, unit


def get_float_widths(space: FeatureSpace) -> Ints:
    return TableSpace.from_space(space).float_width


def _parse_max_change(space: FeatureSpace, point: Point, name: Name, limit: Any) -> float:
    if isinstance(limit, Real) and not isinstance(limit, bool) and float(limit) >= 0:
        return float(limit)
    if not isinstance(limit, str) or (match := _PERCENTAGE.fullmatch(limit)) is None:
        raise InputError(
            f"max_change[{name!r}] must be a number, at least 0, or a percentage such as '20%', "
            f"not {limit!r}"
        )
    value = point[feature := space.get_index(name)]
    if feature in space.labels:
        if (labels := get_numeric_labels(space, feature)) is None:
            raise InputError(
                f"max_change[{name!r}] is a percentage, but the feature is not numeric"
            )
        value = labels[int(value)]
    return (
        0.0
        if value != value
        else float(abs(Fraction(repr(float(value)))) * Fraction(match[1]) / 100)
    )


def _intersect_regions(region: Region, other: Region, mask: Bools) -> Region:
    low: Floats = np.where(mask, np.maximum(region.low, other.low), region.low)
    high: Floats = np.where(mask, np.minimum(region.high, other.high), region.high)
    return Region(low, high, region.missing & (other.missing | ~mask))


def _require_order(space: FeatureSpace, feature: int, option: str) -> None:
    if space.get_kind(feature) == "categorical":
        raise InputError(
            f"feature {space.names[feature]!r} is categorical, so {option} cannot apply to it; "
            "make it an ordered pandas Categorical, or freeze it"
        )


def _list_items(space: FeatureSpace, values: Any, option: str) -> list[tuple[Name, int, Any]]:
    if values is not None and not hasattr(values, "items"):
        raise InputError(f"{option} must map features to values, not {values!r}")
    return [] if values is None else [(n, space.get_index(n), v) for n, v in values.items()]


def _is_bounded_number(value: Any) -> bool:
    return (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and 1e-100 < abs(float(value)) < 1e100
    )


def _to_fraction(value: Any) -> Fraction:
    return Fraction(int(value) if isinstance(value, Integral) else f"{float(value):.12g}")
