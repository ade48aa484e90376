"""A feature space and a row as JSON, and the model imported over them without `data`."""

import math
from dataclasses import replace
from importlib.util import find_spec
from numbers import Real
from typing import Any

import numpy as np

from ...certificates.validation import parse_list, parse_numbers, require
from ...errors import UnsupportedError
from ...importers.dispatch import import_model
from ...importers.tabular.groups import Group, GroupedSpace
from ...importers.tabular.table_space import TableSpace
from ...models.classifier import ModelSource
from ...models.features import DomainOrigin, FeatureSpace, Point, Region

_NAN = {"missing": "NaN"}


def encode_value(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value).__name__ == "Interval" and isinstance(value.left, Real):  # from pandas.cut
        ends = (encode_value(e) if math.isfinite(e) else str(e) for e in (value.left, value.right))
        return {"interval": [*ends, value.closed]}
    if not isinstance(value, str | int | float | None):
        raise UnsupportedError(
            f"a certificate stores text, numbers and intervals, but the features have {value!r}"
        )
    return value if value == value else _NAN


def decode_value(value: Any) -> Any:
    if isinstance(value, dict) and "interval" in value:
        require(find_spec("pandas"), "its interval categories need pandas")
        from pandas import Interval

        *ends, closed = value["interval"]
        left, right = (float(end) if isinstance(end, str) else end for end in ends)
        return Interval(left, right, closed)
    require(value == _NAN or isinstance(value, str | int | float | None), "a value is malformed")
    return np.nan if value == _NAN else value


def encode_domain(space: FeatureSpace, point: Point) -> dict[str, Any]:
    """Ignored columns get no values, since those belong to other rows."""
    columns, entries = TableSpace.from_space(space.ungrouped), []
    column_point = space.grouping.expand_points(point) if isinstance(space, GroupedSpace) else point
    for index, name in enumerate(columns.names):
        entry: dict[str, Any] = {"name": encode_value(name)}
        low, high = np.nan_to_num([columns.domain.low[index], columns.domain.high[index]]).tolist()
        if index in columns.hidden:
            entry |= {"kind": "integer", "low": 0, "high": 0, "value": 0}
        elif index in columns.labels:
            labels = [*map(encode_value, columns.labels[index])]
            entry |= {"kind": columns.get_kind(index), "values": labels}
            entry["value"] = labels[int(column_point[index])]
        else:
            entry |= {
                "kind": "integer" if columns.integral[index] else "real",
                "low": low,
                "high": high,
            }
            entry["value"] = encode_value(column_point[index])
            entry |= {"missing": True} if columns.domain.missing[index] else {}
            entry |= {"bytes": int(width)} if (width := columns.float_width[index]) < 8 else {}
        entries.append(
            entry | ({"can_be_blanked": True} if index in columns.declared_missing else {})
        )
    groups = [
        {
            "name": encode_value(space.names[feature]),
            "values": [*map(encode_value, space.labels[feature])],
            "columns": [[encode_value(label), column] for label, column in members.items()],
        }
        for feature, members in (space.groups if isinstance(space, GroupedSpace) else {}).items()
    ]
    return {"columns": entries, "groups": groups, "sparse": columns.is_sparse}


def import_over_domain(model: Any, domain: Any) -> tuple[ModelSource, FeatureSpace, Point]:
    """Return the imported model, and the space and the row that `encode_domain` described."""
    entries = parse_list(domain["columns"], "columns")
    labels = {
        index: tuple(map(decode_value, parse_list(entry["values"], "values")))
        for index, entry in enumerate(entries)
        if entry["kind"] in ("categorical", "ordinal")
    }
    integral = np.array([entry["kind"] != "real" for entry in entries])
    ends = [
        [0, len(labels[i]) - 1]
        if i in labels
        else parse_numbers([e["low"], e["high"]], "a range", 2)
        for i, e in enumerate(entries)
    ]
    low, high = np.array(ends, float).T.copy()
    require(
        not (integral & ([low, high] > np.floor([low, high]))).any(),
        "an integer bound is a fraction",
    )
    domains = {
        decode_value(entry["name"]): [*labels[i]] if i in labels
        else tuple(map(int if integral[i] else float, ends[i]))
        for i, entry in enumerate(entries)
    }  # fmt: skip
    source = import_model(model, None, domains)
    imported = TableSpace.from_space(source.space)
    require([*imported.names] == [*domains], "the model has other features than the domain")
    widths = np.array([entry.get("bytes", 8) for entry in entries])
    require(np.isin(widths, (2, 4, 8)).all(), "bytes must be 2, 4 or 8")
    space: FeatureSpace = replace(
        imported,
        domain=Region(low, high, np.array([bool(entry.get("missing")) for entry in entries])),
        integral=integral,
        labels=labels,
        ordinal=frozenset(i for i in labels if entries[i]["kind"] == "ordinal"),
        declared_missing=frozenset(i for i, e in enumerate(entries) if e.get("can_be_blanked")),
        closed_mask=np.ones(len(entries), bool),
        float_width=widths,
        is_sparse=bool(domain["sparse"]),
    )
    assert isinstance(space, TableSpace)
    values = [decode_value(entry["value"]) for entry in entries]
    codes = [space.get_code(i, v) if i in labels else v for i, v in enumerate(values)]
    point = np.array(codes, float)
    require(space.widen_to(point) is space, "the row is outside the domain")
    if groups := [*map(_parse_group, parse_list(domain["groups"], "groups"))]:
        space, point = GroupedSpace.from_groups(space, groups).collapse_point(space, point)
    return source, space, point


def _parse_group(group: Any) -> Group:
    columns = {decode_value(label): int(column) for label, column in group["columns"]}
    labels = tuple(map(decode_value, group["values"]))
    return Group(decode_value(group["name"]), columns, labels, DomainOrigin.DECLARED)
