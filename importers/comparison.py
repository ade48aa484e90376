"""A second model over the features of a first, so that the two can be compared."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.classifier import ModelSource
from ..models.features import FeatureSpace, Region
from .dispatch import import_model
from .tabular.groups import GroupedSpace
from .tabular.table_space import TableSpace
from .tabular.values import format_values

_MAX_ENUMERATED_VALUES = 100_000


def import_second_model(model: Any, space: FeatureSpace) -> ModelSource:
    space = space.ungrouped
    domains = {name: space.describe_domain(feature) for feature, name in enumerate(space.names)}
    try:
        return import_model(
            model, None, None if space.is_boolean and not space.has_names else domains
        )
    except InputError as error:
        raise type(error)(f"the other model cannot take these features: {error}") from error


def merge_spaces(first: FeatureSpace, second: FeatureSpace) -> FeatureSpace:
    """Return `first`, with the same values enumerated for features that `second` enumerates."""
    if isinstance(first, GroupedSpace):
        return first.with_columns(TableSpace.from_space(merge_spaces(first.ungrouped, second)))
    second = second.ungrouped
    if first.ignored - second.ignored:
        first = replace(first, ignored=first.ignored & second.ignored)
    if len(first) != len(second):
        raise InputError(f"one model takes {len(first)} features, and the other {len(second)}")
    if first.has_names and second.has_names and tuple(first.names) != tuple(second.names):
        raise InputError(
            "the models must take the same features in the same order, "
            f"not {format_values(first.names)} and {format_values(second.names)}"
        )
    extra = {
        feature: values
        for feature in second.labels.keys() - first.labels.keys()
        if (values := _enumerate_values(first, feature))
    }
    if not extra:
        return first
    labels = dict(sorted({**first.labels, **extra}.items()))
    is_extra, domain = np.isin(np.arange(len(first)), list(extra)), first.domain
    high = domain.high.copy()
    high[list(extra)] = [len(values) - 1 for values in extra.values()]
    region = Region(np.where(is_extra, 0.0, domain.low), high, domain.missing & ~is_extra)
    integral, ordinal = first.integral | is_extra, first.ordinal | extra.keys()
    return replace(
        first, domain=region, integral=integral, labels=labels, ordinal=frozenset(ordinal)
    )


def _enumerate_values(space: FeatureSpace, feature: int) -> tuple[Any, ...]:
    """Return all values of a numeric feature, or none if there are too many."""
    low, high = space.domain.low[feature], space.domain.high[feature]
    if low < high and not (space.integral[feature] and high - low < _MAX_ENUMERATED_VALUES):
        return ()
    numbers = [*(low + np.arange(high - low + 1) if low <= high else ())]
    numbers += [np.nan] * int(space.domain.missing[feature])
    return tuple(space.decode_value(feature, number) for number in numbers)
