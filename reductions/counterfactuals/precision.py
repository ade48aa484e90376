"""Round a counterfactual to its columns' precision, so that it survives being saved."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...models.classifier import Core
from ...models.constraints.feasible_set import UNCONSTRAINED
from ...models.constraints.steps import StepSizes
from ...models.features import FULL_PRECISION, FeatureSpace, Point, get_changed_mask
from ...models.forest import Forest
from ...models.metric import Metric, StepFunction
from ...models.question import Question
from ...runtime.arrays import Bools
from ..line_search import find_first_solution
from .options import get_float_widths

_SIGNIFICANT_DIGITS = 6
_MAX_DEFAULT_DECIMALS = 10
"""As many as `DataFrame.to_json` writes."""
_MAX_EXTRA_DIGITS = 12


def restrict_to_precision(space: FeatureSpace, question: Question) -> Question:
    """Return the question in which a real feature's new value has the decimals of its column."""
    mask = ~space.integral & (space.decimals != FULL_PRECISION)
    if not (mask.any() and (mask := mask & _get_roundable_mask(space, question)).any()):
        return question
    constraints = question.constraints or UNCONSTRAINED
    steps = constraints.steps or StepSizes.from_fractions(
        {}, get_float_widths(space), question.anchor
    )
    steps = replace(
        steps,
        numerators=np.where(mask, 1.0, steps.numerators),
        denominators=np.where(mask, 10.0**space.decimals, steps.denominators),
    )
    return replace(question, constraints=replace(constraints, steps=steps))


def charge_for_rounding(space: FeatureSpace, question: Question, metric: Metric) -> Metric:
    """Return the metric that charges each value what it costs once rounded away from the row.

    It equals `metric` on values with the column's decimals, and needs no integer variables.
    """
    mask = _get_roundable_mask(space, question) & (space.decimals != FULL_PRECISION)
    transforms, widths = dict(metric.transforms), get_float_widths(space)
    for feature, (knots, levels) in metric.transforms.items():
        if mask[feature]:
            decimals, reference = int(space.decimals[feature]), metric.reference[feature]
            previous = np.round(knots - 10.0**-decimals, decimals).astype(f"f{widths[feature]}")
            starts = np.nextafter(np.maximum(previous.astype(float), reference), np.inf)
            shifted = np.where(knots > reference, np.minimum(starts, knots), knots)
            transforms[feature] = StepFunction(shifted, levels)
    return replace(metric, transforms=transforms)


def round_solution(
    space: FeatureSpace,
    core: Core,
    question: Question,
    point: Point,
    metric: Metric | None = None,
    max_distance: float = math.inf,
) -> tuple[Point, bool]:
    """Round each changed real value to the fewest digits, from its column's up, that still solve.

    Also return whether the column's own number of digits sufficed everywhere. The result is at
    most `max_distance` from the anchor under `metric`.
    """
    if space.is_finite:
        return point, True
    mask = _get_roundable_mask(space, question) & get_changed_mask(point, question.anchor)
    accept_ties = isinstance(core, Forest) or not question.goal.rounding_tolerance
    is_at_precision = True
    for feature in np.flatnonzero(mask & ~np.isnan(point)).tolist():
        decimals, reference = (
            _get_decimals(space, feature, point[feature]),
            question.anchor[feature],
        )
        if round(point.item(feature), decimals) == point[feature]:
            continue
        for extra_digits in [0], range(1, _MAX_EXTRA_DIGITS):
            values = _list_roundings(
                point[feature], reference, (decimals + n for n in extra_digits)
            )
            points = point[None].repeat(len(values), axis=0)
            points[:, feature] = values
            points[:, feature] = space.round_to_dtype(points)[:, feature]
            if metric is not None and feature in metric.transforms:  # stay within the percentile
                values_after = np.r_[point[feature], points[:, feature]]
                terms = metric.compute_terms(np.full(len(values_after), feature), values_after)
                points = points[terms[1:] <= terms[0]]
            if metric is not None and max_distance < math.inf:
                points = points[[metric.compute_distance(p) <= max_distance for p in points]]
            same_cell_point = next(
                (p for p in points if _has_same_leaves(core, p, point) and question.is_feasible(p)),
                None,
            )
            if same_cell_point is not None:
                point = same_cell_point
                break
            if solution := find_first_solution(core, question, points, accept_ties=accept_ties):
                point = solution[1]
                break
            is_at_precision = False
    return point, is_at_precision


def round_to_grid(core: Core, question: Question, point: Point) -> Point | None:
    """Round a solution away from the anchor to the question's steps, if it stays a solution."""
    constraints = question.constraints
    assert constraints is not None and constraints.steps is not None
    rounded = constraints.recompute_derived(constraints.steps.round_outward(point))
    is_solution = question.is_feasible(rounded) and (
        _has_same_leaves(core, rounded, point) or question.goal.accepts(rounded)
    )
    return rounded if is_solution else None


def _has_same_leaves(core: Core, first: Point, second: Point) -> bool:
    """A sufficient test, much cheaper than evaluating the trees: no value changes its cell."""
    if not isinstance(core, Forest):
        return False
    for feature in np.flatnonzero(get_changed_mask(first, second)).tolist():
        cells = core.cells.locate_values(feature, np.array([first[feature], second[feature]]))
        if cells[0] != cells[1]:
            return False
    return True


def _get_roundable_mask(space: FeatureSpace, question: Question) -> Bools:
    mask = question.variable_mask & ~space.integral
    if question.constraints is not None and question.constraints.steps is not None:
        mask[question.constraints.steps.features] = False
    return mask


def _get_decimals(space: FeatureSpace, feature: int, value: float) -> int:
    if space.decimals[feature] != FULL_PRECISION:
        return int(space.decimals[feature])
    magnitude = max(-space.domain.low[feature], space.domain.high[feature])
    for_value, for_column = (
        _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(x) or 1)) for x in (value, magnitude)
    )
    return min(for_value, max(_MAX_DEFAULT_DECIMALS, for_column))


def _list_roundings(value: float, reference: float, decimal_counts: Iterable[int]) -> list[float]:
    """For each number of decimals, round `value` towards `reference` and then away from it."""
    value, values = float(value), []
    direction = -1 if value < reference else 1
    for decimals in decimal_counts:
        nearest = round(value, decimals) + 0.0
        side = (nearest < value) - (nearest > value)
        other = round(nearest + side * 10.0**-decimals, decimals) + 0.0
        values += [nearest, other] if side == direction else [other, nearest]
    return values
