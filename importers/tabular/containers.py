"""Converts points to the table type and dtypes that the model's `predict` takes."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.arrays import Floats
from .knowledge import ModelKnowledge
from .operations import ColumnOperation, evaluate_chain, find_crossings, next_float
from .table_space import TableSpace
from .values import build_array, get_label_key, get_numeric_dtype, is_missing


@dataclass(frozen=True, eq=False)
class TableBuilder:
    space: TableSpace
    source_dtypes: list[Any]
    """The dtype of each column in `data`, or None for each feature if there is no `data`."""
    knowledge: ModelKnowledge
    is_frame: bool

    def __call__(self, points: Floats) -> Any:
        """Return a new table, which the model may modify in place."""
        space = self.space
        points = space.round_to_dtype(points)
        if space.sentinels or space.hidden:
            points = points.copy()
            points[:, list(space.hidden)] = 0
            for feature in space.sentinels.keys() - space.labels.keys():
                points[np.isnan(points[:, feature]), feature] = space.sentinels[feature].value
        if self.is_frame and (space.labels or len(self._distinct_dtypes) > 1):
            return self._build_frame(points)
        table = points.astype(self._array_dtype)
        for feature, labels in self._label_arrays.items():
            table[:, feature] = np.asarray(labels)[points[:, feature].astype(np.int64)]
        if self.is_frame:
            import pandas as pd

            return pd.DataFrame(table, columns=self._column_index, copy=False)
        if space.is_sparse:
            from scipy.sparse import csr_matrix

            return csr_matrix(table)
        return table

    @cached_property
    def dtypes(self) -> tuple[Any, ...]:
        """Each column's dtype: that of `data`, if it can represent every value of the domain."""
        space, domain = self.space, self.space.domain
        floats = {width: np.dtype(f"f{width}") for width in (2, 4, 8)}
        dtypes: list[Any] = [floats[width] for width in space.float_width.tolist()]
        low, high, has_nan = domain.low.copy(), domain.high.copy(), domain.missing.copy()
        for feature in np.flatnonzero(has_nan).tolist():
            if (sentinel := space.sentinels.get(feature)) and sentinel.value % 1 == 0:
                low[feature] = np.fmin(low[feature], sentinel.value)
                high[feature] = np.fmax(high[feature], sentinel.value)
                has_nan[feature] = False
        is_integer = space.integral & ~has_nan & (space.float_width == 8)
        for feature in np.flatnonzero(is_integer).tolist():
            dtype = get_numeric_dtype(self.source_dtypes[feature])
            if dtype is not None and dtype.kind != "f":
                minimum, maximum = _get_dtype_limits(dtype)
                if minimum <= low[feature] and high[feature] <= maximum:
                    dtypes[feature] = dtype
        for feature, labels in self._label_arrays.items():
            dtypes[feature] = labels.dtype
        return tuple(dtypes)

    @property
    def cache_key(self) -> Hashable:
        """Everything that a lowered model depends on. Most numeric ranges are not part of it."""
        space = self.space
        labels = tuple(
            (feature, tuple(map(get_label_key, space.labels[feature])))
            for feature in space.labels.keys() - space.hidden
        )
        masks = space.integral.tobytes(), space.domain.missing.tobytes()
        features = sorted(self.knowledge.range_dependent)
        ranges = space.domain.low[features].tobytes(), space.domain.high[features].tobytes()
        return labels, masks, ranges, space.is_sparse, self.dtypes, tuple(space.sentinels.items())

    def check_limits(self) -> None:
        """Raise `InputError` if the domain has a value on which a step is undefined."""
        _ = self._valid_ranges

    def clip_to_valid(self, feature: int, values: Floats) -> Floats:
        """Return the nearest values that the column's dtype and the preprocessing accept."""
        values = np.clip(values, *self._valid_ranges.get(feature, (None, None)))
        return np.clip(values, *_get_dtype_limits(self.dtypes[feature]))

    @cached_property
    def _valid_ranges(self) -> dict[int, tuple[float, float]]:
        """The widest range around each limited domain on which the preprocessing is defined."""
        space, ranges = self.space, dict[int, tuple[float, float]]()
        for column, low, high, step in self.knowledge.limits:
            feature, chain = column.source, column.chain or ()
            if feature in space.labels:
                continue
            chain = (ColumnOperation.from_dtype(f"f{space.float_width[feature]}"), *chain)
            bounds = np.array([space.domain.low[feature], space.domain.high[feature]])
            crossings = find_crossings(chain, np.array([low, next_float(high)]))
            values = np.concat([bounds, crossings, np.nextafter(crossings, -np.inf)])
            results = evaluate_chain(chain, values)
            invalid = values[column.get_chain_mask(values) & ((results < low) | (results > high))]
            if len(inside := invalid[(bounds[0] <= invalid) & (invalid <= bounds[1])]):
                raise InputError(
                    f"the step {step} is undefined where feature {space.names[feature]!r} is "
                    f"{inside[0]:g}; exclude such values with domains="
                )
            lowest, highest = ranges.get(feature, (-np.inf, np.inf))
            lowest = next_float(invalid[invalid < bounds[0]]).max(initial=lowest)
            highest = -next_float(-invalid[invalid > bounds[1]]).max(initial=-highest)
            is_integer = space.integral[feature]
            ranges[feature] = (
                (np.ceil(lowest), np.floor(highest)) if is_integer else (lowest, highest)
            )
        return ranges

    @cached_property
    def _label_arrays(self) -> dict[int, Any]:
        arrays = {}
        for feature in self.space.labels:
            labels = self.space.decode_labels(feature)[
                : 1 if feature in self.space.hidden else None
            ]
            dtype, hint = self.source_dtypes[feature], self.knowledge.categories.get(feature)
            if hint and hint.as_category and not hasattr(dtype, "categories"):
                import pandas as pd

                dtype = pd.CategoricalDtype([v for v in hint.known if not is_missing(v)])
            arrays[feature] = build_array(labels, dtype)
        return arrays

    @cached_property
    def _distinct_dtypes(self) -> set[Any]:
        return set(self.dtypes)

    @cached_property
    def _array_dtype(self) -> np.dtype[Any]:
        dtypes = {np.asarray(labels).dtype for labels in self._label_arrays.values()}
        dtypes |= {self.dtypes[f] for f in np.flatnonzero(~self.space.enumerated_mask).tolist()}
        if any(get_numeric_dtype(dtype) is None for dtype in dtypes):
            return np.dtype(object)
        return np.result_type(*dtypes)

    @cached_property
    def _column_index(self) -> Any:
        import pandas as pd

        return pd.Index(self.space.names)

    def _build_frame(self, points: Floats) -> Any:
        import pandas as pd

        columns = {}
        for feature, dtype in enumerate(self.dtypes):
            if feature in self._label_arrays:
                column = self._label_arrays[feature].take(points[:, feature].astype(np.int64))
                # A bare array of objects would be read as text, which turns None into NaN.
                columns[feature] = pd.Series(column, dtype=object) if dtype == "O" else column
            else:
                columns[feature] = points[:, feature].astype(dtype)
        frame = pd.DataFrame(columns, copy=False)
        frame.columns = self._column_index
        return frame


def _get_dtype_limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    # The largest int64 rounds up to a float that no longer fits.
    return float(np.iinfo(dtype).min), min(np.iinfo(dtype).max, 2.0**63 - 1024)
