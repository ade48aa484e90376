"""A feature space in which each group of one-hot columns is one categorical feature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from ...errors import InputError
from ...models.features import DomainOrigin, Name, Point, Region
from ...models.grouping import Grouping
from ...runtime.arrays import Ints
from .table_space import TableSpace
from .values import format_values

NONE_SET = "(none)"
"""The label of a group in which no column is set, as for the category of `drop_first=True`."""


class Group(NamedTuple):
    name: Name
    columns: Mapping[Any, int]
    """The index of the column for each label but `NONE_SET`."""
    labels: tuple[Any, ...]
    origin: DomainOrigin


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedSpace(TableSpace):
    column_template: TableSpace
    """A space over the model's columns, of which only the members' entries are used."""
    column_features: Ints
    """The feature of each column."""
    groups: Mapping[int, Mapping[Any, int]]
    """`Group.columns` for each feature that is a group."""

    @classmethod
    def from_groups(cls, space: TableSpace, groups: Sequence[Group]) -> GroupedSpace:
        """Each group takes the position of its first column in `space`."""
        leaders = np.arange(len(space))
        for group in groups:
            leaders[list(group.columns.values())] = min(group.columns.values())
        first_columns, column_features = np.unique(leaders, return_inverse=True)
        by_feature = {int(column_features[min(g.columns.values())]): g for g in groups}
        names = [space.names[column] for column in first_columns.tolist()]
        parts = _gather_fields(space, first_columns, exclude=set(by_feature))
        for feature, group in by_feature.items():
            names[feature], parts["labels"][feature] = group.name, group.labels
            parts["domain"].low[feature], parts["domain"].high[feature] = 0, len(group.labels) - 1
            parts["origins"][feature], parts["float_width"][feature] = group.origin, 8
            parts["float_mask"][feature] = parts["closed_mask"][feature] = False
            if group.origin & DomainOrigin.DECLARED:
                parts["declared"] |= {feature}
        parts["labels"] = dict(sorted(parts["labels"].items()))
        parts["names"] = tuple(names)
        grouped = cls(
            **parts,
            column_template=space,
            column_features=column_features,
            groups={feature: group.columns for feature, group in by_feature.items()},
        )
        vars(grouped)["ungrouped"] = space  # keeps its identity, by which lowerings are cached
        return grouped

    @property
    def column_names(self) -> Sequence[Name]:
        return self.column_template.names

    @cached_property
    def ungrouped(self) -> TableSpace:
        template, is_member = self.column_template, self.grouping.is_member
        members = set(np.flatnonzero(is_member).tolist())
        parts = _gather_fields(self, self.column_features, exclude=members)
        for name, value in parts.items():
            original = getattr(template, name)
            if isinstance(value, np.ndarray):
                value[is_member] = original[is_member]
            elif isinstance(value, Region):
                value.low[is_member], value.high[is_member] = 0, 1
            elif isinstance(value, frozenset):
                parts[name] = value | (original & members)
            elif isinstance(value, dict):
                parts[name] = dict(
                    sorted((value | {f: original[f] for f in members & set(original)}).items())
                )
        parts["names"] = template.names
        return TableSpace(**parts)

    @cached_property
    def grouping(self) -> Grouping:
        template, count = self.column_template, len(self.column_template)
        is_member, code = np.zeros(count, bool), np.full(count, -1)
        values, sizes = np.zeros((2, count)), np.zeros(len(self), np.int64)
        for feature, columns in self.groups.items():
            sizes[feature] = len(self.labels[feature])
            for label, column in columns.items():
                is_member[column], values[1, column] = True, 1
                if column in template.labels:
                    values[:, column] = template.get_code(column, 0), template.get_code(column, 1)
                if (label_code := self.get_code(feature, label)) is not None:
                    code[column] = label_code
        return Grouping(self.column_features, is_member, code, values, sizes)

    @cached_property
    def group_members(self) -> Mapping[Name, tuple[int, int]]:
        return {
            self.column_names[column]: (feature, int(self.grouping.code[column]))
            for feature, columns in self.groups.items()
            for column in columns.values()
        }

    @property
    def redacted(self) -> Self:
        return self._redacted_with_columns if self.hidden else self

    def get_index(self, name: Name) -> int:
        if isinstance(name, str | int) and name in self.group_members:
            return self.group_members[name][0]
        return super().get_index(name)

    def to_row(self, point: Point) -> dict[Name, Any] | list[Any]:
        return self.ungrouped.to_row(self.grouping.expand_points(point))

    def with_columns(self, space: TableSpace) -> GroupedSpace:
        """Return the same groups over `space`, a variant of `ungrouped`."""
        if space is self.ungrouped:
            return self
        groups = [
            Group(self.names[f], columns, self.labels[f], self.get_origin(f))
            for f, columns in self.groups.items()
        ]
        return GroupedSpace.from_groups(space, groups)

    def collapse_point(self, space: TableSpace, columns: Point) -> tuple[GroupedSpace, Point]:
        """Return a point over the columns of `space` as a point over the features."""
        grouping, result = self.grouping, self.with_columns(space)
        point = columns[grouping.first_column]
        for feature, members in self.groups.items():
            values = {label: space.decode_value(c, columns[c]) for label, c in members.items()}
            label = self.find_label(feature, values)
            if result.get_code(feature, label) is None:
                result = cast(GroupedSpace, result.with_label(feature, label))
            point[feature] = result.get_code(feature, label)
        return result, point

    def find_label(self, feature: int, values: Mapping[Any, Any]) -> Any:
        """Return the label of a group, given the value of the column for each label."""
        set_labels = [label for label, value in values.items() if value != 0]
        if len(set_labels) > 1 or any(values[label] != 1 for label in set_labels):
            names = [self.column_names[self.groups[feature][label]] for label in set_labels]
            raise InputError(
                f"the one-hot group {self.names[feature]!r} needs at most one 1 and otherwise 0, "
                f"but has {format_values([values[label] for label in set_labels])} in "
                f"{format_values(names)}; correct the row, or pass groups=None"
            )
        return set_labels[0] if set_labels else NONE_SET

    @cached_property
    def _redacted_with_columns(self) -> Self:
        return replace(self._redacted, column_template=self.ungrouped.redacted)


def _gather_fields(space: TableSpace, indices: Ints, exclude: set[int]) -> dict[str, Any]:
    """Return the fields of a `TableSpace` whose feature `i` is feature `indices[i]` of `space`.

    The sets and mappings among them have no entry for the features in `exclude`.
    """
    pairs = [(new, old) for new, old in enumerate(indices.tolist()) if new not in exclude]

    def gather_field(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value[indices]
        if isinstance(value, Region):
            return Region(value.low[indices], value.high[indices], value.missing[indices])
        if isinstance(value, frozenset):
            return frozenset(new for new, old in pairs if old in value)
        if isinstance(value, Mapping):
            return {new: value[old] for new, old in pairs if old in value}
        return value

    return {
        item.name: gather_field(getattr(space, item.name))
        for item in fields(TableSpace)
        if item.init
    }
