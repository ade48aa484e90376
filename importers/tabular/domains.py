"""Infers the feature space from `data`, `domains` and the fitted model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.features import DomainOrigin, FeatureSpace, Name, Region, Sentinel
from .coverage import cover_fitted_ranges
from .data import ReferenceData
from .knowledge import Categories, ModelKnowledge
from .table_space import TableSpace
from .values import (
    are_all_numbers,
    format_values,
    get_distinct,
    get_label_key,
    get_numeric_dtype,
    is_missing,
    is_number,
    is_sparse_matrix,
    sort_ascending,
)

MAX_ENUMERATED_VALUES = 1_000_000
_MAX_EXACT_INTEGER = 2.0**53


def infer_feature_names(
    names: Sequence[Name] | None, n_features: int, domains: Any
) -> Sequence[Name]:
    """Return `names`, else the keys of `domains` if it has every feature, else indices."""
    if names is not None:
        return names
    keys = list(domains) if isinstance(domains, Mapping) else []
    if len(keys) == n_features > 0 and all(isinstance(name, str) for name in keys):
        return tuple(keys)
    return range(n_features)


def infer_space(
    names: Sequence[Name],
    data: ReferenceData | None,
    domains: Any,
    knowledge: ModelKnowledge,
    *,
    is_native: bool = False,
) -> TableSpace:
    """Return the feature space. A native model is Boolean unless `data` or `domains` differ."""
    builder = _FeatureSpaceBuilder(names, data, knowledge.sentinels, is_native)
    for feature, hint in knowledge.categories.items():
        builder.add_categories(feature, hint)
    for feature, domain in _index_domains(builder.space, domains).items():
        builder.declare_domain(feature, domain)
    return cover_fitted_ranges(builder.build(knowledge.ignored), knowledge)


def _index_domains(space: FeatureSpace, domains: Any) -> dict[int, Any]:
    if domains is None:
        return {}
    if isinstance(domains, str) and domains == "boolean":
        return dict.fromkeys(range(len(space)), range(2))
    if not isinstance(domains, Mapping):
        raise InputError(
            'domains must map features to a (low, high) pair or a list of values, or be "boolean"; '
            f"got {repr(domains)[:80]}"
        )
    return {space.get_index(name): domain for name, domain in domains.items()}


def _is_range(domain: Any) -> bool:
    is_pair = isinstance(domain, tuple) and len(domain) == 2
    return is_pair and all(bound is None or is_number(bound) for bound in domain)


def _is_outside(value: Any, domain: Region, feature: int) -> bool:
    return is_number(value) and not domain.low[feature] <= value <= domain.high[feature]


class _FeatureSpaceBuilder:
    """Fills the arrays of `space` in place."""

    def __init__(
        self,
        names: Sequence[Name],
        data: ReferenceData | None,
        sentinels: Mapping[int, Sentinel],
        is_native: bool,
    ) -> None:
        self.data, self.sentinels = data, dict(sentinels)
        self.numeric_sentinels = {
            feature: float(value) for feature, (value, _) in sentinels.items() if is_number(value)
        }
        self.labels: dict[int, tuple[Any, ...]] = {}
        self.ordinal: set[int] = set()
        self.declared: set[int] = set()
        self.declared_missing: set[int] = set()
        self.space = TableSpace.from_space(FeatureSpace.create_boolean(names))
        self.space.origins[:] = DomainOrigin.NATIVE if is_native else DomainOrigin.ASSUMED
        if data is not None:
            self._load_data(data, is_native)

    def build(self, ignored: frozenset[int]) -> TableSpace:
        space, domain = self.space, self.space.domain
        space.float_mask[[*self.labels, *self.declared]] = False
        space.closed_mask[list(ignored - self.declared)] = False
        # A sentinel inside a range cannot be cut out of it, and remains one of its numbers.
        sentinels = {
            feature: sentinel
            for feature, sentinel in self.sentinels.items()
            if feature in self.labels or _is_outside(sentinel.value, domain, feature)
        }
        return replace(
            space,
            labels=dict(sorted(self.labels.items())),
            ordinal=frozenset(self.ordinal),
            declared=frozenset(self.declared),
            declared_missing=frozenset(self.declared_missing),
            sentinels=sentinels,
            numeric_sentinels=self.numeric_sentinels,
            ignored=ignored,
        ).with_rounded_bounds()

    def _load_data(self, data: ReferenceData, is_native: bool) -> None:
        summary = data.summarize_columns(self.sentinels)
        domain, float_mask = summary.domain, summary.float_mask
        for feature in self.sentinels.keys() - summary.labels.keys():
            self._load_sentinel(feature, domain, bool(summary.has_sentinel[feature]))
        dtypes = [get_numeric_dtype(dtype) or np.dtype(object) for dtype in data.dtypes]
        bool_dtype_mask = np.array([dtype.kind == "b" for dtype in dtypes], bool)
        widths = [min(dtype.itemsize, 8) if dtype.kind == "f" else 8 for dtype in dtypes]
        domain.low[bool_dtype_mask], domain.high[bool_dtype_mask] = 0, 1
        domain.missing[np.isnan(domain.low)] = True
        is_inexact = float_mask & (np.fmax(-domain.low, domain.high) > _MAX_EXACT_INTEGER)
        integral = summary.integral & ~is_inexact
        if is_native and integral.all() and np.isin([domain.low, domain.high], (0, 1)).all():
            domain.low[:], domain.high[:], float_mask[:] = 0, 1, False
        self.space = TableSpace(
            data.names,
            domain,
            integral,
            origins=np.full(len(integral), int(DomainOrigin.DATA)),
            decimals=summary.decimals,
            closed_mask=np.zeros(len(integral), bool),
            float_width=np.array(widths, np.int64),
            float_mask=float_mask,
            bool_dtype_mask=bool_dtype_mask,
            is_sparse=is_sparse_matrix(data.table),
            accepts_positional_rows=data.has_model_order,
        )
        for feature, labels in summary.labels.items():
            if feature in self.sentinels and is_missing(labels[-1]):
                del self.sentinels[feature]
            ordered = bool(getattr(data.dtypes[feature], "ordered", False))
            self._set_labels(feature, self._replace_sentinel(feature, labels), ordered)

    def _load_sentinel(self, feature: int, domain: Region, is_present: bool) -> None:
        value, matches_nan = self.sentinels[feature]
        is_flag = value == 0 and not (domain.low[feature] < 1 or domain.high[feature] > 1)
        is_distinct_from_nan = domain.missing[feature] and not matches_nan
        if _is_outside(value, domain, feature) and not (is_flag or is_distinct_from_nan):
            domain.missing[feature] |= is_present
            return
        del self.sentinels[feature]
        if is_present:
            domain.low[feature] = np.fmin(domain.low[feature], value)
            domain.high[feature] = np.fmax(domain.high[feature], value)

    def _replace_sentinel(self, feature: int, labels: tuple[Any, ...]) -> tuple[Any, ...]:
        if (sentinel := self.sentinels.get(feature)) is None:
            return labels
        return get_distinct(np.nan if label == sentinel.value else label for label in labels)

    def _set_labels(self, feature: int, labels: tuple[Any, ...], ordered: bool) -> None:
        if not labels:
            raise InputError(f"the domain of feature {self.space.names[feature]!r} is empty")
        self.labels[feature] = labels
        (self.ordinal.add if ordered else self.ordinal.discard)(feature)
        self._set_range(feature, 0, len(labels) - 1, is_integer=True)
        self.space.float_width[feature] = 8

    def _set_range(self, feature: int, low: float, high: float, is_integer: bool) -> None:
        domain: Region = self.space.domain
        domain.low[feature], domain.high[feature], domain.missing[feature] = low, high, False
        self.space.integral[feature] = is_integer

    def add_categories(self, feature: int, hint: Categories) -> None:
        """Enumerate a feature that the model reads as categories."""
        observed = self.labels.get(feature, ())
        if self.data is not None and not observed:
            observed = self._replace_sentinel(feature, self.data.get_distinct_values(feature))
        rejected = set(hint.find_rejected(observed))
        observed = tuple(label for label in observed if is_missing(label) or label not in rejected)
        known = [
            label
            for label in self._replace_sentinel(feature, hint.known)
            if label not in hint.fill_values or label in observed
        ]
        # The spelling in `data` takes precedence, such as 1 for the encoder's 1.0.
        spelling = {get_label_key(label): label for label in observed}
        if self.data is None and known:
            self.space.origins[feature] = DomainOrigin.MODEL
        elif any(get_label_key(label) not in spelling for label in known):
            self.space.origins[feature] |= DomainOrigin.MODEL
        if not (observed or known):
            known = [0, 1]
        if feature in self.ordinal:
            self._set_labels(feature, get_distinct([*observed, *known]), ordered=True)
            return
        labels = get_distinct([*(spelling.get(get_label_key(v), v) for v in known), *observed])
        is_numeric = not hint.ordered and feature not in self.labels and are_all_numbers(labels)
        labels = sort_ascending(labels) if is_numeric else labels
        self._set_labels(feature, labels, is_numeric or hint.ordered)
        self.space.closed_mask[feature] = False

    def declare_domain(self, feature: int, domain: Any) -> None:
        name = self.space.names[feature]
        self.declared.add(feature)
        self.space.origins[feature] = DomainOrigin.DECLARED
        if _is_range(domain):
            self._declare_range(feature, *domain)
        elif (
            isinstance(domain, list)
            and len(domain) == 2
            and _is_range(domain[0])
            and is_missing(domain[1])
        ):
            self._declare_range(feature, *domain[0])
            self.declared_missing.add(feature)
            if feature in self.labels:
                self._set_labels(feature, (*self.labels[feature], np.nan), feature in self.ordinal)
            else:
                self.space.domain.missing[feature] = True
        elif isinstance(domain, str | bytes | Mapping) or not isinstance(domain, Iterable):
            raise InputError(
                f"the domain of {name!r} must be a (low, high) pair or a list of values, "
                f"not {domain!r}"
            )
        elif isinstance(domain, range) and domain.step == 1 and feature not in self.labels:
            self._declare_range(feature, domain.start, domain.stop - 1)
            self.space.integral[feature] = self.space.closed_mask[feature] = True
        elif isinstance(domain, range) and domain[MAX_ENUMERATED_VALUES:]:
            raise InputError(
                f"the domain of {name!r} lists more than {MAX_ENUMERATED_VALUES:,} values"
            )
        else:
            try:
                values = sorted(domain, key=str) if isinstance(domain, set | frozenset) else domain
                labels = self._replace_sentinel(feature, get_distinct(values))
            except TypeError:
                raise InputError(f"the domain of {name!r} must list single values") from None
            self._declare_list(feature, labels)

    def _declare_list(self, feature: int, labels: tuple[Any, ...]) -> None:
        self.space.closed_mask[feature] = True
        if labels and is_missing(labels[-1]):
            self.declared_missing.add(feature)
        if feature in self.labels:
            rank = {get_label_key(label): index for index, label in enumerate(self.labels[feature])}
            ordered = feature in self.ordinal
            if ordered and all(get_label_key(label) in rank for label in labels):
                labels = tuple(sorted(labels, key=lambda label: rank[get_label_key(label)]))
            elif ordered and are_all_numbers(labels):
                labels = sort_ascending(labels)
            self._set_labels(feature, labels, ordered)
        elif not are_all_numbers(labels):
            self._set_labels(feature, labels, ordered=False)
        else:
            labels = sort_ascending(labels)
            numbers = np.array([label for label in labels if not is_missing(label)], np.float64)
            if np.isinf(numbers).any():
                raise InputError(f"the domain of {self.space.names[feature]!r} must be finite")
            if len(numbers) and numbers[0].is_integer() and (np.diff(numbers) == 1).all():
                self._set_range(feature, numbers[0], numbers[-1], is_integer=True)
                self.space.domain.missing[feature] = len(numbers) < len(labels)
            else:
                self._set_labels(feature, labels, ordered=True)

    def _declare_range(self, feature: int, low: Any, high: Any) -> None:
        name, domain = self.space.names[feature], self.space.domain
        if feature in self.labels:
            labels = self.labels[feature]
            if not are_all_numbers(labels):
                raise InputError(
                    f"feature {name!r} has the categories {format_values(labels)}, "
                    "so its domain must be a list of them, not a range"
                )
            low, high = -math.inf if low is None else low, math.inf if high is None else high
            in_range = tuple(v for v in labels if not is_missing(v) and low <= v <= high)
            self._set_labels(feature, in_range, feature in self.ordinal)
            return
        if self.data is None and None in (low, high):
            raise InputError(f"the range of {name!r} has None for a bound, which requires data=")
        float_bounds = [
            bound is not None and not isinstance(bound, Integral | np.bool_)
            for bound in (low, high)
        ]
        if self.data is None:
            is_integer = not any(float_bounds)
        else:
            dtype = get_numeric_dtype(self.data.dtypes[feature])
            holds_fractions = dtype is None or dtype.kind == "f"
            is_integer = bool(self.space.integral[feature]) and not (
                all(float_bounds) and holds_fractions
            )
        if None in (low, high):
            self.space.origins[feature] |= DomainOrigin.DATA
        low = domain.low[feature] if low is None else float(low)
        high = domain.high[feature] if high is None else float(high)
        if not (math.isfinite(low) and math.isfinite(high)):
            raise InputError(f"the range of {name!r} must have finite bounds, not ({low}, {high})")
        bounds = (math.ceil(low), math.floor(high)) if is_integer else (low, high)
        if bounds[0] > bounds[1]:
            raise InputError(f"the range of {name!r} is empty: no value lies in ({low}, {high})")
        self._set_range(feature, *bounds, is_integer=is_integer)
        self.space.closed_mask[feature] = False
