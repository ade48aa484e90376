"""Finds one-hot groups in `data`, or validates the declared ones."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.features import DomainOrigin, Name, Region
from ...runtime.arrays import Bools
from .data import ReferenceData
from .groups import NONE_SET, Group, GroupedSpace
from .table_space import TableSpace
from .values import format_values, get_distinct

type GroupOption = Mapping[Any, Iterable[Name]] | str | None


def split_domains(domains: Any, groups: GroupOption, table: Any) -> tuple[Any, dict[Name, Any]]:
    """Return the entries of `domains` for columns, and those that may be for groups."""
    if not (isinstance(groups, Mapping | None) or (isinstance(groups, str) and groups == "auto")):
        raise InputError(
            f'groups must be "auto", None or a mapping from names to columns; got {groups!r}'
        )
    if groups is None or not isinstance(domains, Mapping):
        return domains, {}
    if isinstance(groups, Mapping):
        names = set(groups)
    else:
        columns = list(getattr(table, "columns", ()))
        names = {prefix for name in columns for prefix in _list_prefixes(name)} - set(columns)
    for_groups = {name: domain for name, domain in domains.items() if name in names}
    return {name: domains[name] for name in domains if name not in names}, for_groups


def group_columns(
    space: TableSpace, data: ReferenceData | None, groups: GroupOption, domains: Mapping[Name, Any]
) -> TableSpace:
    """Return `space` with its one-hot groups as features. `domains` restricts their labels."""
    if isinstance(groups, Mapping):
        members = _validate_groups(space, data, groups)
    else:
        members = _detect_groups(space, data) if groups and data else {}
    for name in domains.keys() - members.keys():
        space.get_index(name)
    if not members:
        return space
    result = [
        _build_group(space, data, name, columns, domains) for name, columns in members.items()
    ]
    return GroupedSpace.from_groups(
        _make_boolean(space, [c for cs in members.values() for c in cs]), result
    )


def _list_prefixes(name: Name) -> list[str]:
    """Return each `prefix` for which `name` is `prefix_suffix`, shortest first."""
    text = name if isinstance(name, str) else ""
    return [text[:index] for index in range(1, len(text) - 1) if text[index] == "_"]


def _read_indicator(space: TableSpace, data: ReferenceData | None, column: int) -> Bools | None:
    """Return the rows in which `column` is 1, or None unless its only values are 0 and 1."""
    domain = space.domain
    if column in space.labels:
        is_possible = set(space.labels[column]) == {0, 1}
    else:
        is_binary = domain.low[column] >= 0 and domain.high[column] <= 1
        is_possible = space.integral[column] and (is_binary or column not in space.declared)
    if not is_possible or domain.missing[column] or column in space.sentinels:
        return None
    values = np.zeros(0) if data is None else np.asarray(data.get_column(column))
    is_set: Bools = values == 1
    return is_set if (is_set | (values == 0)).all() else None


def _detect_groups(space: TableSpace, data: ReferenceData) -> dict[Name, list[int]]:
    """Try each shared prefix, shortest first, so that a category may contain underscores."""
    by_prefix, indicators = defaultdict(list), {}
    for column, name in enumerate(space.names if space.has_names else ()):
        if (prefixes := _list_prefixes(name)) and (
            rows := _read_indicator(space, data, column)
        ) is not None:
            indicators[column] = rows
            for prefix in prefixes:
                by_prefix[prefix].append(column)
    groups: dict[Name, list[int]] = {}
    for prefix in sorted(by_prefix, key=len):
        columns = by_prefix[prefix]
        is_free = all(column in indicators for column in columns)
        if len(columns) < 2 or not is_free or space.ignored.issuperset(columns):
            continue
        if sum(indicators[column].astype(np.int32) for column in columns).max() <= 1:  # type: ignore[union-attr]
            shared = [set(_list_prefixes(space.names[column])) for column in columns]
            name = max(set.intersection(*shared), key=len)
            groups[f"{name}_*" if name in space.names else name] = columns
            for column in columns:
                del indicators[column]
    return groups


def _validate_groups(
    space: TableSpace, data: ReferenceData | None, groups: Mapping[Any, Iterable[Name]]
) -> dict[Name, list[int]]:
    result: dict[Name, list[int]] = {}
    used: set[int] = set()
    for name, members in groups.items():
        columns = np.flatnonzero(space.get_mask(members)).tolist()
        if not columns or name in space.names:
            raise InputError(f"groups[{name!r}] must list columns, under a name that no column has")
        if shared := sorted(used.intersection(columns)):
            raise InputError(f"column {space.names[shared[0]]!r} is in more than one of groups")
        indicators = []
        for column in columns:
            if (rows := _read_indicator(space, data, column)) is None:
                raise InputError(
                    f"column {space.names[column]!r} of groups[{name!r}] has values "
                    "other than 0 and 1"
                )
            indicators.append(rows)
        if len(invalid := np.flatnonzero(np.sum(indicators, axis=0) > 1)):
            raise InputError(
                f"groups[{name!r}] is not one-hot: {len(invalid)} rows of data set several of its "
                f"columns, first the one at index {invalid[0]}"
            )
        used.update(columns)
        result[name] = columns
    return result


def _build_group(
    space: TableSpace,
    data: ReferenceData | None,
    name: Name,
    columns: Sequence[int],
    domains: Mapping[Name, Any],
) -> Group:
    prefix, names = f"{str(name).removesuffix('_*')}_", [space.names[column] for column in columns]
    has_prefix = all(isinstance(member, str) and member.startswith(prefix) for member in names)
    labels = [str(member)[len(prefix) :] for member in names] if has_prefix else names
    members = dict(zip(labels, columns, strict=True))
    origin = DomainOrigin.MODEL if data is None else DomainOrigin.DATA
    if (
        data is not None
        and not np.any([np.asarray(data.get_column(c)) == 1 for c in columns], axis=0).all()
    ):
        labels = [*labels, NONE_SET]
    if name in domains:
        known = [*members, NONE_SET]
        declared_labels = (
            get_distinct(domains[name]) if isinstance(domains[name], list | set | tuple) else ()
        )
        if not declared_labels or not set(declared_labels) <= set(known):
            raise InputError(
                f"the domain of the one-hot group {name!r} must list some of "
                f"{format_values(known)}; got {domains[name]!r}"
            )
        labels, origin = (
            [label for label in known if label in declared_labels],
            DomainOrigin.DECLARED,
        )
    for label, column in members.items():
        is_numeric = column in space.declared and column not in space.labels
        if is_numeric and (value := space.domain.low[column]) == space.domain.high[column]:
            labels = [other for other in labels if (other == label) == value]
            origin |= DomainOrigin.DECLARED
    if not labels:
        raise InputError(f"domains leaves the one-hot group {name!r} no value")
    return Group(name, members, tuple(labels), origin)


def _make_boolean(space: TableSpace, members: list[int]) -> TableSpace:
    """Let each member take both values, even if `data` has one or the model drops it."""
    low, high = space.domain.low.copy(), space.domain.high.copy()
    low[members], high[members] = 0, 1
    domain = Region(low, high, space.domain.missing)
    return replace(space, domain=domain, ignored=space.ignored.difference(members))
