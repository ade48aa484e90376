"""A feature space that also records the storage format of rows, and that rows can widen."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.features import DomainOrigin, FeatureSpace, Point, Region
from ...runtime.arrays import Bools, Floats, Ints
from .row_formats import RowLayout
from .values import (
    are_all_numbers,
    format_values,
    get_distinct,
    get_label_key,
    is_missing,
    sort_ascending,
)

_MAX_VARIANTS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSpace(FeatureSpace):
    closed_mask: Bools
    """The features that no row can widen. A feature that is only `declared` has fixed bounds, but
    a row may still make it fractional or missing."""
    float_width: Ints
    """The size in bytes of each feature's floats. Models round differently on float32 rows."""
    float_mask: Bools
    """The undeclared numeric features that `data` stores as floats."""
    bool_dtype_mask: Bools
    is_sparse: bool = False
    """Whether rows are sparse matrices, whose zeros XGBoost reads as missing."""
    accepts_positional_rows: bool = True
    """False if the model and the data order the columns differently."""
    numeric_sentinels: Mapping[int, float] = field(default_factory=dict)
    """The numbers that the model reads as missing, including those inside a feature's range."""
    _variants: dict[Hashable, TableSpace] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_space(cls, space: FeatureSpace) -> TableSpace:
        """Return the space itself, or else a copy that no row can widen."""
        if isinstance(space, TableSpace):
            return space
        parts = {item.name: getattr(space, item.name) for item in fields(space)}
        no_features = np.zeros(len(space), bool)
        return cls(
            **parts,
            closed_mask=~no_features,
            float_width=np.full(len(space), 8),
            float_mask=no_features,
            bool_dtype_mask=no_features,
        )

    @cached_property
    def continuous(self) -> TableSpace:
        if not (self.integral & self.float_mask).any():
            return self
        return replace(self, integral=self.integral & ~self.float_mask)

    @cached_property
    def row_layout(self) -> RowLayout:
        count = len(self)
        indices = {count: range(count)} if self.accepts_positional_rows else {}
        return RowLayout(self.names, indices, self.tensor_shape)

    @cached_property
    def common_width(self) -> int:
        """The width of all features, or 0 if they differ."""
        widths = np.unique(self.float_width)
        return int(widths[0]) if len(widths) == 1 else 0

    def with_storage(self, width: Ints | int, sparse: bool) -> TableSpace:
        """Return this space for rows of these float widths, the same object each time."""
        if sparse == self.is_sparse and isinstance(width, int) and width == self.common_width:
            return self
        key = width if isinstance(width, int) else width.tobytes(), sparse
        if key not in self._variants:
            widths = np.where(self.enumerated_mask, self.float_width, width)
            if sparse == self.is_sparse and np.array_equal(widths, self.float_width):
                return self
            if len(self._variants) == _MAX_VARIANTS:
                self._variants.clear()
            self._variants[key] = replace(
                self, float_width=widths, is_sparse=sparse
            ).with_rounded_bounds()
        return self._variants[key]

    def with_rounded_bounds(self) -> TableSpace:
        """Return this space with bounds that the row's dtypes can represent."""
        bounds = np.array([self.domain.low, self.domain.high])
        rounded = self.round_to_dtype(bounds)
        rounded = np.where(np.isinf(rounded), bounds, rounded)
        if np.array_equal(rounded, bounds, equal_nan=True):
            return self
        return replace(self, domain=Region(rounded[0], rounded[1], self.domain.missing))

    def decode_value(self, feature: int, code: float) -> Any:
        if self.float_width[feature] < 8 and feature not in self.labels:
            code = float(np.dtype(f"f{self.float_width[feature]}").type(code)) + 0.0
        return super().decode_value(feature, code)

    def round_to_dtype(self, points: Floats) -> Floats:
        if self.common_width == 8:
            return points
        with np.errstate(over="ignore"):
            for width in (2, 4):
                narrow = (self.float_width == width) & ~self.enumerated_mask
                points = np.where(narrow, points.astype(f"f{width}"), points)
        return points

    def round_towards(self, values: Floats, towards: Floats) -> Floats:
        nearest = self.round_to_dtype(values)
        for width in (2, 4):
            past = (self.float_width == width) & ((nearest - values) * (towards - values) < 0)
            nearest = nearest.copy()
            nearest[past] = np.nextafter(*(a[past].astype(f"f{width}") for a in (nearest, towards)))
        return nearest

    @cached_property
    def max_magnitude(self) -> Floats:
        """The largest absolute value of each feature."""
        return np.nan_to_num(np.maximum(-self.domain.low, self.domain.high))

    def get_rounding_error(self) -> Floats:
        """Return an upper bound on the error of `round_to_dtype` for each feature."""
        error = np.zeros(len(self))
        for width in (2, 4):
            info = np.finfo(f"f{width}")
            bound = self.max_magnitude * float(info.eps)
            rounds = (
                (self.float_width == width)
                & ~self.enumerated_mask
                & ~(self.integral & (bound <= 1))
            )
            error[rounds] = bound[rounds] + float(info.smallest_subnormal)
        return error

    def get_code(self, feature: int, label: Any) -> int | None:
        """Return the index of `label`, or None. Any missing value matches any other."""
        if not isinstance(label, Hashable):
            raise InputError(f"feature {self.names[feature]!r} takes one value, not {label!r}")
        code, labels = self._codes[feature].get(get_label_key(label)), self.labels[feature]
        if code is None and is_missing(label) and is_missing(labels[-1]):
            return len(labels) - 1
        return code

    def with_label(self, feature: int, label: Any) -> TableSpace:
        """Return this space with one more value for an enumerated feature."""
        known = self.labels[feature]
        if self.closed_mask[feature] or feature in self.declared:
            raise InputError(
                f"feature {self.names[feature]!r} is {label!r}, "
                f"which is not among its declared values {format_values(known)}"
            )
        labels = get_distinct([*known, np.nan if is_missing(label) else label])
        if feature in self.ordinal and are_all_numbers(labels) and known == sort_ascending(known):
            labels = sort_ascending(labels)
        high = self.domain.high.copy()
        high[feature] = len(labels) - 1
        domain = Region(self.domain.low, high, self.domain.missing)
        origins = self.origins.copy()
        origins[feature] |= DomainOrigin.ROW
        return replace(
            self, domain=domain, labels={**self.labels, feature: labels}, origins=origins
        )

    def widen_to(self, point: Point) -> TableSpace:
        """Return the smallest space that contains both this one and `point`."""
        domain, is_nan = self.domain, point != point
        beyond = ~((domain.low <= point) & (point <= domain.high) | is_nan)
        fractional = self.integral & (np.floor(point) < point)
        outside = beyond | fractional | (is_nan & ~domain.missing)
        if not outside.any():
            return self
        for feature in np.flatnonzero(outside).tolist():
            bounded = beyond[feature] and feature in self.declared
            if bounded or self.closed_mask[feature] or np.isinf(point[feature]):
                raise InputError(self._format_domain_error(feature, float(point[feature])))
        low, high = np.fmin(domain.low, point), np.fmax(domain.high, point)
        wider = Region(low, high, domain.missing | is_nan)
        origins = self.origins | outside * int(DomainOrigin.ROW)
        return replace(self, domain=wider, integral=self.integral & ~fractional, origins=origins)

    def _format_domain_error(self, feature: int, value: float) -> str:
        text = "missing (NaN)" if value != value else int(value) if value.is_integer() else value
        start = f"feature {self.names[feature]!r} is {text}"
        if (
            self.closed_mask[feature]
            and feature not in self.declared
            and self.boolean_mask[feature]
        ):
            return (
                f"{start}, but it is Boolean and must be 0 or 1; "
                "pass data= or domains= to describe features that are not Boolean"
            )
        if np.isinf(value):
            return f"{start}, but values must be finite"
        kind, domain = self.get_kind(feature), self.describe_domain(feature)
        return f"{start}, outside its declared {kind} domain {domain}"

    @cached_property
    def _codes(self) -> dict[int, dict[Hashable, int]]:
        return {
            feature: {get_label_key(label): code for code, label in enumerate(labels)}
            for feature, labels in self.labels.items()
        }
