"""Inflate a sufficient reason: widen each value to a maximal interval that keeps the class."""

from dataclasses import replace
from decimal import ROUND_DOWN, ROUND_UP, Context, Decimal

import numpy as np

from ...display.text import format_feature
from ...models.features import FeatureSpace, Region
from ...models.question import Question
from ...runtime.arrays import Bools
from ...runtime.clock import Deadline
from ...solvers.contract import Stop
from ..context import ExplainedInstance, SolveContext
from ..line_search import get_cell_endpoints, is_sloped
from ..results import Condition, format_feature_value, to_json_value

_TIME_LIMIT_RANGE = 0.25, 30.0
"""Widening gets 1/200 of the time limit, but within these seconds, or half the reason's time."""
_MAX_DESCENT_STEPS = 10
_RELATIVE_PRECISION = 1e-3
"""The relative tolerance of a real bound's distance from the row's value."""
_MAX_ORACLE_CALLS = 64
_MAX_SORTED_FEATURES = 1000
"""Estimating importance takes time quadratic in the number of features."""


def build_conditions(
    context: SolveContext, instance: ExplainedInstance, fixed_mask: Bools
) -> tuple[Condition, ...]:
    """Return one condition per feature of a proved reason. Together they force the class."""
    space, features = instance.classifier.space, np.flatnonzero(fixed_mask)
    values = space.decode_values(instance.point, features)
    conditions = {
        feature: Condition(
            name, value, value, value, f"{format_feature(name)} is {format_feature_value(value)}"
        )
        for feature, name, value in zip(
            features.tolist(), space.get_names(features), values, strict=True
        )
    }
    if space.is_boolean or instance.radius is not None:
        return _sort_by_importance(context, instance, conditions)
    ordered = fixed_mask & ~space.boolean_mask & ~np.isnan(instance.point)
    limits = {
        f: _get_ordered_limits(space, f, instance.point[f])
        for f in np.flatnonzero(ordered).tolist()
    }
    limits = {feature: ends for feature, ends in limits.items() if ends[0] < ends[1]}
    question = instance.build_question().fix_features(fixed_mask)
    seconds = float(np.clip(context.deadline.remaining_seconds / 200, *_TIME_LIMIT_RANGE))
    deadline = context.deadline.limit_to(max(seconds, context.deadline.elapsed / 2))
    for done, (feature, (min_value, max_value)) in enumerate(limits.items()):
        feature_deadline = deadline.limit_to(
            deadline.remaining_seconds * min(1, 2 / (len(limits) - done))
        )
        low = _widen_bound(
            context,
            instance,
            question,
            feature,
            min_value,
            feature_deadline.limit_to(feature_deadline.remaining_seconds * 0.7),
        )
        high = _widen_bound(context, instance, question, feature, max_value, feature_deadline)
        question.region.low[feature], question.region.high[feature] = low, high
        if low < high:
            conditions[feature] = _build_interval_condition(
                space, feature, conditions[feature], (low, high), (min_value, max_value)
            )
    return _sort_by_importance(context, instance, conditions)


def _sort_by_importance(
    context: SolveContext, instance: ExplainedInstance, conditions: dict[int, Condition]
) -> tuple[Condition, ...]:
    """Put first the feature that, changed alone, moves the score furthest towards another class."""
    features = list(conditions)
    if len(features) > 1 and len(instance.point) <= _MAX_SORTED_FEATURES:
        sensitivities = context.get_sensitivities(
            instance.classifier.core, instance.build_question()
        )
        features.sort(key=lambda feature: -sensitivities[feature])
    return tuple(conditions[feature] for feature in features)


def _get_ordered_limits(space: FeatureSpace, feature: int, value: float) -> tuple[float, float]:
    """Return the ends of the ordered values around this one."""
    if feature not in space.labels:
        return float(space.domain.low[feature]), float(space.domain.high[feature])
    labels = space.labels[feature]
    gaps = [
        -1,
        *(code for code, label in enumerate(labels) if to_json_value(label) is None),
        len(labels),
    ]
    if feature not in space.ordinal or value in gaps:
        return value, value
    return max(gap for gap in gaps if gap < value) + 1, min(gap for gap in gaps if gap > value) - 1


def _widen_bound(
    context: SolveContext,
    instance: ExplainedInstance,
    question: Question,
    feature: int,
    limit: float,
    deadline: Deadline,
) -> float:
    """Return how far towards `limit` a feature is proved to keep the class.

    Each question covers only the slab beyond what is proved. Values are mirrored to ascend.
    """
    classifier, value = instance.classifier, float(instance.point[feature])
    sign, is_integer = 1 if limit > value else -1, classifier.space.integral[feature]
    ends = get_cell_endpoints(classifier.core, feature, sign)[1]
    proved_bound, trial = sign * value, sign * limit
    if not is_sloped(classifier.core, question, feature, value):
        proved_bound = min(trial, ends[ends >= proved_bound][0])
    refuted_bound = np.inf
    for iteration in range(_MAX_ORACLE_CALLS):
        if not proved_bound < trial or deadline.expired:
            break
        first = proved_bound + 1 if is_integer else np.nextafter(proved_bound, np.inf)
        region, anchor = question.region, question.anchor.copy()
        slab = Region(region.low.copy(), region.high.copy(), region.missing)
        slab.low[feature], slab.high[feature] = sorted((sign * first, sign * trial))
        anchor[feature] = sign * first
        outcome = context.find(replace(question, region=slab, anchor=anchor), deadline)
        if outcome.stop is Stop.INFEASIBLE:
            proved_bound = trial
            if refuted_bound == np.inf:
                break
        else:
            refuted_bound = trial if outcome.point is None else sign * outcome.point[feature]
        between = ends[(proved_bound < ends) & (ends < refuted_bound)]
        if len(between):
            # A proof costs far more than a counterexample, so first try just short of each.
            trial = between[-1 if iteration < _MAX_DESCENT_STEPS else len(between) // 2]
        elif refuted_bound < np.inf and is_sloped(
            classifier.core, question, feature, sign * refuted_bound
        ):
            trial = (
                np.floor(proved_bound / 2 + refuted_bound / 2)
                if is_integer
                else proved_bound / 2 + refuted_bound / 2
            )
            if not is_integer and refuted_bound - proved_bound <= _RELATIVE_PRECISION * max(
                proved_bound - sign * value, 1e-9 * abs(value)
            ):
                break
        else:
            break
    return float(sign * proved_bound)


def _build_interval_condition(
    space: FeatureSpace,
    feature: int,
    single: Condition,
    ends: tuple[float, float],
    limits: tuple[float, float],
) -> Condition:
    low, high = (space.decode_value(feature, end) for end in ends)
    first, last = (
        format_feature_value(end) if space.integral[feature] else _format_bound(end, single.value)
        for end in (low, high)
    )
    name = format_feature(single.feature)
    if ends == limits and (
        space.domain.missing[feature] or _has_missing_label(space, feature, limits)
    ):
        text = f"{name} is not missing"
    elif ends != limits and ends[0] == limits[0]:
        text = f"{name} <= {last}"
    elif ends != limits and ends[1] == limits[1]:
        text = f"{name} >= {first}"
    else:
        text = f"{first} <= {name} <= {last}"
    return single._replace(low=low, high=high, text=text)


def _has_missing_label(space: FeatureSpace, feature: int, limits: tuple[float, float]) -> bool:
    """Whether an ordinal feature has one more label than these limits span: the missing one."""
    return len(space.labels.get(feature, ())) == limits[1] - limits[0] + 2


def _format_bound(bound: float, value: float) -> str:
    """Write a bound in few digits, rounded towards the row's value and never past it."""
    if np.isfinite(bound):
        tolerance = _RELATIVE_PRECISION * abs(bound - value)
        towards_zero = (bound > value) == (bound > 0)
        if towards_zero and abs(bound) <= tolerance:
            return "0"
        for digits in range(1, 17):
            rounding = Context(prec=digits, rounding=ROUND_DOWN if towards_zero else ROUND_UP)
            short = float(rounding.plus(Decimal(repr(bound))))
            if abs(short - bound) <= tolerance:
                return repr(short).removesuffix(".0")
    return repr(bound).removesuffix(".0")
