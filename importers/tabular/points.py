"""Encodes a whole table as points of a feature space, one column at a time."""

from typing import Any

import numpy as np

from ...errors import InputError
from ...models.features import FeatureSpace, Point
from ...runtime.arrays import Floats
from .data import select_columns, to_table
from .groups import GroupedSpace
from .table_space import TableSpace
from .values import get_numeric_dtype, is_missing, is_number


def read_points(space: FeatureSpace, table: Any) -> tuple[FeatureSpace, Floats]:
    """Return one point per row, with `space` or a wider space that contains them all."""
    if isinstance(space, GroupedSpace):
        return _collapse_groups(space, *read_points(space.ungrouped, table))
    import pandas as pd

    data = select_columns(to_table(table), space.names if space.has_names else None, len(space))
    wider = original = TableSpace.from_space(space)
    points = np.tile(np.nan_to_num(space.domain.low), (data.table.shape[0], 1))
    for feature in sorted(set(range(len(space))) - space.hidden):
        column = pd.Series(data.get_column(feature))
        if feature in space.sentinels:
            column = column.astype(object).mask(column == space.sentinels[feature].value)
        if feature not in space.labels and get_numeric_dtype(column.dtype) is not None:
            points[:, feature] = column.to_numpy(float, na_value=np.nan)
            continue
        indices, values = pd.factorize(column, use_na_sentinel=False)
        if feature in space.labels:
            for value in values:
                if wider.get_code(feature, value) is None:
                    wider = wider.with_label(feature, value)
            codes = [wider.get_code(feature, value) for value in values]
        else:
            codes = [_parse_number(space.names[feature], value) for value in values]
        points[:, feature] = np.array(codes, float)[indices]
    points = wider.round_to_dtype(points)
    for point in _list_extreme_points(points):
        wider = wider.widen_to(point)
    return space if wider is original else wider, points


def _parse_number(name: Any, value: Any) -> Any:
    if not (is_missing(value) or is_number(value)):
        raise InputError(f"feature {name!r} must be a number, not {value!r}")
    return np.nan if is_missing(value) else value


def _list_extreme_points(points: Floats) -> list[Point]:
    """Return points with each column's minimum, maximum, a missing value and a fraction."""
    fractional_rows = (np.floor(points) < points).argmax(axis=0)
    fractions = points[fractional_rows, np.arange(points.shape[1])]
    return [np.fmin.reduce(points), np.fmax.reduce(points), points.min(axis=0), fractions]


def _collapse_groups(
    space: GroupedSpace, columns: FeatureSpace, points: Floats
) -> tuple[FeatureSpace, Floats]:
    """Decode each distinct pattern of a group's columns once."""
    columns, collapsed = TableSpace.from_space(columns), points[:, space.grouping.first_column]
    wider: Any = space.with_columns(columns)
    for feature, members in space.groups.items():
        patterns, indices = np.unique(points[:, [*members.values()]], axis=0, return_inverse=True)
        codes = []
        for pattern in patterns.tolist():
            values = map(columns.decode_value, members.values(), pattern, strict=True)
            label = space.find_label(feature, dict(zip(members, values, strict=True)))
            if wider.get_code(feature, label) is None:
                wider = wider.with_label(feature, label)
            codes.append(wider.get_code(feature, label))
        collapsed[:, feature] = np.array(codes, float)[indices.ravel()]
    return wider, collapsed
