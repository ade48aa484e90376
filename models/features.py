"""Feature names and domains, and axis-aligned regions of their values.

Below the interface a row is a *point*: one float per feature. A numeric feature stores its value,
or NaN if that is missing. An enumerated feature stores the index of its value in `labels`.
"""

import difflib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntFlag, auto
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import InputError
from ..runtime.arrays import Bools, Floats, Ints

type Point = Floats
type Name = Hashable

FULL_PRECISION = -1
"""The entry of `FeatureSpace.decimals` for a column of unrounded floats."""


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """The points with `low <= value <= high` in each feature, or NaN where `missing` allows it.

    A feature that can only be missing has NaN for both bounds.
    """

    low: Floats
    high: Floats
    missing: Bools

    def fix_features(self, fixed_mask: Bools, point: Point) -> Region:
        """Return this region with the features in `fixed_mask` fixed at their values in `point`."""
        return Region(
            np.where(fixed_mask, point, self.low),
            np.where(fixed_mask, point, self.high),
            np.where(fixed_mask, point != point, self.missing),
        )

    def contains(self, point: Point) -> bool:
        inside = (self.low <= point) & (point <= self.high)
        return bool((inside | (self.missing & (point != point))).all())

    @property
    def free_mask(self) -> Bools:
        """The features that can take more than one value."""
        mask: Bools = (self.low < self.high) | (self.missing & (self.low == self.high))
        return mask


def _format_names(names: Sequence[Name]) -> str:
    return ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")


def get_changed_mask(point: Point, reference_point: Point) -> Bools:
    """Return the features in which two points differ; NaN equals NaN."""
    mask: Bools = point != reference_point
    mask &= (point == point) | (reference_point == reference_point)
    return mask


class DomainOrigin(IntFlag):
    """The sources of one feature's domain."""

    NATIVE = 0
    """The definition of a native model."""
    DATA = auto()
    MODEL = auto()
    """Fitted parameters: an encoder's categories, a scaler's range or a tree's thresholds."""
    DECLARED = auto()
    ROW = auto()
    ASSUMED = auto()
    """No source: the feature defaults to Boolean."""


_ORIGIN_NAMES = {
    DomainOrigin.DATA: "the data",
    DomainOrigin.MODEL: "the fitted model",
    DomainOrigin.DECLARED: "domains=",
    DomainOrigin.ROW: "the row",
    DomainOrigin.ASSUMED: "the Boolean default",
}


class Sentinel(NamedTuple):
    """A value, such as -9999 or "?", that the model reads as missing."""

    value: Any
    matches_nan: bool = False
    """Whether the model treats NaN in the same way."""


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """Names and domains of the features, stored in arrays because there can be millions.

    A Boolean feature is an integer from 0 to 1. A categorical or ordinal feature is *enumerated*:
    `labels` has its values, with the missing ones last, and its domain is their indices.
    """

    names: Sequence[Name]
    domain: Region
    integral: Bools
    labels: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    ordinal: frozenset[int] = frozenset()
    """The enumerated features whose labels are ordered."""
    declared: frozenset[int] = frozenset()
    """The features in `domains=`. A row outside such a domain is an error and cannot widen it."""
    origins: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """A `DomainOrigin` per feature; `NATIVE` by default."""
    decimals: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """The decimal places of each column in `data`; `FULL_PRECISION` by default."""
    declared_missing: frozenset[int] = frozenset()
    """The features for which `domains=` lists a missing value."""
    sentinels: Mapping[int, Sentinel] = field(default_factory=dict)
    """How rows spell the missing value of a feature, where it is not NaN."""
    ignored: frozenset[int] = frozenset()
    """The features that the model drops without reading them."""
    tensor_shape: tuple[int, ...] = ()
    """The shape of a row without its axes of length 1, if that is an image or another tensor."""

    def __post_init__(self) -> None:
        for name, default in ("origins", DomainOrigin.NATIVE), ("decimals", FULL_PRECISION):
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.full(len(self), int(default)))

    @classmethod
    def create_boolean(cls, names: Sequence[Name]) -> FeatureSpace:
        """Return the Boolean cube. Unnamed features are `range(n)`."""
        n = len(names)
        return cls(names, Region(np.zeros(n), np.ones(n), np.zeros(n, bool)), np.ones(n, bool))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def has_names(self) -> bool:
        return not isinstance(self.names, range)

    @property
    def column_names(self) -> Sequence[Name]:
        """The model's input columns. They differ from `names` if there are one-hot groups."""
        return self.names

    @property
    def ungrouped(self) -> FeatureSpace:
        """This space over `column_names`, with each member of a one-hot group Boolean."""
        return self

    @property
    def group_members(self) -> Mapping[Name, tuple[int, int]]:
        """For each one-hot column, its feature and the code at which it is 1, or -1 if never."""
        return {}

    @property
    def continuous(self) -> FeatureSpace:
        """This space, with every undeclared float column real even if `data` has only integers."""
        return self

    @cached_property
    def enumerated_mask(self) -> Bools:
        mask = np.zeros(len(self), bool)
        mask[list(self.labels)] = True
        return mask

    @cached_property
    def boolean_mask(self) -> Bools:
        domain = self.domain
        is_integer = self.integral & ~self.enumerated_mask & ~domain.missing
        mask: Bools = is_integer & (domain.low == 0) & (domain.high == 1)
        return mask

    @cached_property
    def is_boolean(self) -> bool:
        return bool(self.boolean_mask.all())

    @cached_property
    def is_finite(self) -> bool:
        return bool(self.integral.all())

    @cached_property
    def hidden(self) -> frozenset[int]:
        """The ignored features whose domains hold other rows' values, such as names or IDs."""
        return self.ignored - self.declared

    @cached_property
    def reported_features(self) -> Ints:
        """The features whose domains a result lists."""
        return np.delete(np.arange(len(self)), list(self.hidden))

    @property
    def redacted(self) -> Self:
        """This space without the domains of the `hidden` features, for storing in a result."""
        return self._redacted if self.hidden else self

    def get_kind(self, feature: int) -> str:
        if feature in self.labels:
            return "ordinal" if feature in self.ordinal else "categorical"
        if self.boolean_mask[feature]:
            return "boolean"
        return "integer" if self.integral[feature] else "real"

    def get_origin(self, feature: int) -> DomainOrigin:
        return DomainOrigin(int(self.origins[feature]))

    def describe_origins(self) -> str:
        """Return a phrase such as "from the data and the row", or "" for a native Boolean model."""
        union = int(np.bitwise_or.reduce(self.origins[self.reported_features]))
        sources = [name for origin, name in _ORIGIN_NAMES.items() if origin & union]
        if len(sources) > 1:
            sources = [", ".join(sources[:-1]), sources[-1]]
        return f"from {' and '.join(sources)}" if sources else ""

    def check_domains_known(self, query: str) -> None:
        """Raise `InputError` if the domain of a feature that the model reads is only a default."""
        features = self.reported_features
        assumed = features[self.origins[features] & DomainOrigin.ASSUMED > 0]
        if len(assumed):
            raise InputError(
                f"{query} needs the domain of every feature, but none is known for "
                f"{_format_names(self.get_names(assumed[:9]))}; pass data= or domains= to "
                'Explainer, or domains="boolean" if every feature is 0 or 1'
            )

    def get_change_domain(self, point: Point) -> Region:
        """Return the domain without the missing values that a change from `point` may not use."""
        domain = self.domain
        if not (self._missing_label_counts or domain.missing.any()):
            return domain
        allows_missing = np.isnan(point)
        allows_missing[list(self.declared_missing)] = True
        high = domain.high.copy()
        for feature, count in self._missing_label_counts.items():
            if not allows_missing[feature]:
                high[feature] = max(high[feature] - count, point[feature])
        return Region(domain.low, high, domain.missing & allows_missing)

    def get_index(self, name: Name) -> int:
        """Return a feature's index, given its name, or its index if features have no names."""
        if self.has_names:
            if isinstance(name, Hashable) and name in self._index_by_name:
                return self._index_by_name[name]
            hint = f"the features are {_format_names(self.names)}"
            if matches := difflib.get_close_matches(str(name), map(str, self.names), n=1):
                hint = f"did you mean {matches[0]!r}?"
        else:
            is_integer = isinstance(name, Integral) and not isinstance(name, bool)
            if is_integer and 0 <= (index := int(name)) < len(self):  # type: ignore[call-overload]
                return int(index)
            hint = f"features have no names here, and are numbered 0 to {len(self) - 1}"
        raise InputError(f"unknown feature {name!r}; {hint}")

    def get_mask(self, names: Iterable[Name] | Name) -> Bools:
        """Return the mask of `names`, which may also be a single name or None."""
        is_single = isinstance(names, str) or not isinstance(names, Iterable)
        name_list: Any = [] if names is None else [names] if is_single else names
        mask = np.zeros(len(self), bool)
        mask[[self.get_index(name) for name in name_list]] = True
        return mask

    def get_names(self, features: Bools | Ints) -> tuple[Name, ...]:
        indices = np.flatnonzero(features) if features.dtype == bool else features
        return tuple(self.names[feature] for feature in indices.tolist())

    def round_to_dtype(self, points: Floats) -> Floats:
        """Return the nearest points that the row's dtypes can represent."""
        return points

    def round_towards(self, values: Floats, towards: Floats) -> Floats:
        """Round one value per feature to the row's dtypes, in the direction of `towards`."""
        return values

    def decode_value(self, feature: int, code: float) -> Any:
        """Return one coordinate of a point as a row stores it."""
        value: Any
        if feature in self.labels:
            value = "" if feature in self.hidden else self.labels[feature][int(code)]
        else:
            value = int(code) if self.integral[feature] and math.isfinite(code) else float(code)
        return (
            self.sentinels[feature].value if value != value and feature in self.sentinels else value
        )

    def decode_values(self, point: Point, features: Ints | None = None) -> list[Any]:
        """Return the values of `features`, by default all, as a row stores them."""
        indices = np.arange(len(self)) if features is None else features
        if self.is_boolean:
            return list(point[indices].astype(np.int64).tolist())
        return list(map(self.decode_value, indices.tolist(), point[indices].tolist(), strict=True))

    def to_row(self, point: Point) -> dict[Name, Any] | list[Any]:
        """Return a point as a model input: a dict if the features have names, else a list."""
        point = self.round_to_dtype(point).copy()
        point[list(self.hidden)] = 0
        values = self.decode_values(point)
        return dict(zip(self.names, values, strict=True)) if self.has_names else values

    def decode_labels(self, feature: int) -> tuple[Any, ...]:
        """Return the labels of an enumerated feature as rows store them."""
        labels = self.labels[feature]
        if feature not in self.sentinels:
            return labels
        return tuple(self.sentinels[feature].value if v != v else v for v in labels)

    def describe_domain(self, feature: int) -> tuple[Any, Any] | list[Any]:
        """Return a domain in the format of `domains=`: a list of values or a (low, high) pair."""
        if feature in self.labels:
            return list(self.decode_labels(feature))
        low, high = self.domain.low[feature], self.domain.high[feature]
        return self.decode_value(feature, low), self.decode_value(feature, high)

    @cached_property
    def _index_by_name(self) -> dict[Name, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _missing_label_counts(self) -> dict[int, int]:
        return {
            feature: count
            for feature, labels in self.labels.items()
            if (count := sum(label is None or label != label for label in labels[-2:]))
        }

    @cached_property
    def _redacted(self) -> Self:
        hidden_mask = np.isin(np.arange(len(self)), list(self.hidden))
        labels = {f: ("",) if hidden_mask[f] else values for f, values in self.labels.items()}
        domain = self.domain.fix_features(hidden_mask, np.zeros(len(self)))
        return replace(self, domain=domain, labels=labels)
