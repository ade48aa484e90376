"""The `data` table: selects the model's columns and summarises their values."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...models.features import FULL_PRECISION, Name, Region, Sentinel
from ...runtime.arrays import Bools, Floats, Ints
from .values import (
    are_all_numbers,
    format_values,
    get_distinct,
    get_numeric_dtype,
    is_arrow_backed,
    is_missing,
    is_number,
    is_pandas,
    is_sparse_matrix,
)

_BLOCK_SIZE = 1 << 18
"""The number of values converted at a time, so that a large table is never copied in full."""
_FIRST_BLOCK_ROWS = 32
"""A small first block settles most columns' decimals cheaply."""


class ColumnSummary(NamedTuple):
    domain: Region
    """The ranges without the sentinels."""
    integral: Bools
    decimals: Ints
    has_sentinel: Bools
    float_mask: Bools
    """The columns that are stored as floats."""
    labels: dict[int, tuple[Any, ...]]
    """The distinct values of each column that is not numeric."""


@dataclass(frozen=True, eq=False)
class ReferenceData:
    """A DataFrame, array or sparse matrix with one column per feature, in the model's order."""

    table: Any
    names: Sequence[Name]
    dtypes: list[Any]
    has_model_order: bool = True
    """Whether the original table had the columns in the same order."""

    @property
    def is_frame(self) -> bool:
        return is_pandas(self.table, "DataFrame")

    def get_column(self, feature: int) -> Any:
        if self.is_frame:
            return self.table.iloc[:, feature]
        column = self.table[:, [feature]]
        return (column.toarray() if is_sparse_matrix(column) else column).ravel()

    def get_distinct_values(self, feature: int) -> tuple[Any, ...]:
        """Return a column's distinct values, in an order that does not depend on the rows'."""
        column = self.get_column(feature)
        try:
            values = column.unique() if self.is_frame else set(column.tolist())
            labels = get_distinct(values)
        except TypeError:
            raise InputError(
                f"column {self.names[feature]!r} contains unhashable values, such as lists"
            ) from None
        known = getattr(self.dtypes[feature], "categories", ())
        return get_distinct([*known, *sorted(labels, key=_get_sort_key)])

    def summarize_columns(self, sentinels: Mapping[int, Sentinel]) -> ColumnSummary:
        n = len(self.names)
        low, high, sentinel = np.full((3, n), np.nan)
        missing, fractional, has_sentinel = np.zeros((3, n), bool)
        for feature, (value, _) in sentinels.items():
            sentinel[feature] = value if is_number(value) else np.nan
        dtypes = list(map(get_numeric_dtype, self.dtypes))
        numeric = np.array([dtype is not None for dtype in dtypes], bool)
        float_mask = np.array([dtype is not None and dtype.kind == "f" for dtype in dtypes], bool)
        single = np.array([dtype == np.float32 for dtype in dtypes], bool)
        decimals = np.zeros(n, np.int64)
        others = {f: self.get_distinct_values(f) for f in np.flatnonzero(~numeric).tolist()}
        for indices, block in self._iter_blocks(numeric, others):
            is_sentinel = block == sentinel[indices]
            finite = np.where(np.isinf(block) | is_sentinel, np.nan, block)
            low[indices] = np.fmin(low[indices], np.fmin.reduce(finite))
            high[indices] = np.fmax(high[indices], np.fmax.reduce(finite))
            missing[indices] |= np.isnan(block).any(axis=0)
            has_sentinel[indices] |= is_sentinel.any(axis=0)
            fractional[indices] |= (np.floor(finite) < finite).any(axis=0)
            pending = fractional[indices] & (decimals[indices] != FULL_PRECISION)
            features = indices[pending]
            decimals[features] = _count_decimals(
                finite[:, pending], decimals[features], single[features]
            )
        labels = {
            f: values for f, values in others.items() if not self._is_numeric_column(f, values)
        }
        for feature in others.keys() - labels.keys():
            float_mask[feature] = any(isinstance(v, float) and v == v for v in others[feature])
        domain = Region(low, high, missing)
        return ColumnSummary(domain, ~fractional, decimals, has_sentinel, float_mask, labels)

    def _is_numeric_column(self, feature: int, labels: tuple[Any, ...]) -> bool:
        return not hasattr(self.dtypes[feature], "categories") and are_all_numbers(labels)

    def _iter_blocks(
        self, numeric: Bools, others: Mapping[int, tuple[Any, ...]]
    ) -> Iterator[tuple[Ints, Floats]]:
        for feature, labels in others.items():
            if self._is_numeric_column(feature, labels):
                column = [[np.nan if is_missing(value) else float(value)] for value in labels]
                yield np.array([feature]), np.array(column)
        if not numeric.any():
            return
        table = self.table.loc[:, numeric] if self.is_frame else self.table
        step, indices = max(1, _BLOCK_SIZE // len(numeric)), np.flatnonzero(numeric)
        starts = range(min(_FIRST_BLOCK_ROWS, step), table.shape[0], step)
        for start, stop in pairwise([0, *starts, table.shape[0]]):
            if self.is_frame:
                yield indices, table.iloc[start:stop].to_numpy(float, na_value=np.nan)
            else:
                rows = table[start:stop].toarray() if is_sparse_matrix(table) else table[start:stop]
                yield indices, np.asarray(rows, np.float64)


def _count_decimals(block: Floats, minimum: Ints, single_mask: Bools) -> Ints:
    """Return the fewest decimals, from `minimum` up, at which rounding leaves a column unchanged.

    A column that needs all the significant digits of its float type gets `FULL_PRECISION`.
    """
    block, decimals = np.nan_to_num(block), minimum.copy()
    magnitude, max_scaled = np.abs(block).max(axis=0), np.where(single_mask, 1e7, 1e15)
    pending = np.arange(len(decimals))
    while len(pending):
        values, scale = block[:, pending], 10.0 ** decimals[pending]
        is_full = (magnitude[pending] * scale >= max_scaled[pending]) | (scale > 1e22)
        with np.errstate(over="ignore"):
            rounded = np.rint(values * scale) / scale
            rounded = np.where(single_mask[pending], rounded.astype(np.float32), rounded)
        decimals[pending[is_full]] = FULL_PRECISION
        pending = pending[~is_full & (rounded != values).any(axis=0)]
        decimals[pending] += 1
    return decimals


def _get_sort_key(label: Any) -> tuple[int, Any]:
    return (0, label) if are_all_numbers([label]) and not is_missing(label) else (1, str(label))


def to_table(data: Any) -> Any:
    """Return a DataFrame, a two-dimensional array or a sparse matrix, with at least one row."""
    if hasattr(data, "to_pandas"):
        data = data.to_pandas()
    elif is_arrow_backed(data) and hasattr(data, "collect"):
        import narwhals as nw

        data = nw.from_native(data).lazy().collect().to_pandas()
    is_records = isinstance(data, list) and len(data) > 0 and isinstance(data[0], Mapping)
    try:
        if is_records or isinstance(data, Mapping) or is_pandas(data, "Series"):
            import pandas as pd

            data = pd.DataFrame(data)
        if is_sparse_matrix(data):
            data = data.tocsr()
        elif not is_pandas(data, "DataFrame"):
            array = np.asarray(data)
            # One text value would turn the numbers in a list of rows into text too.
            is_mixed = array.dtype.kind == "U" and not isinstance(data, np.ndarray)
            data = np.array(data, dtype=object) if is_mixed else array
    except ValueError as error:
        raise InputError(f"data is not a table with rows of one length: {error}") from None
    if data.ndim != 2 or not all(data.shape):
        raise InputError(
            f"data must be a table with at least one row and column, but has shape {data.shape}"
        )
    return data


def select_columns(table: Any, names: Sequence[Name] | None, n_features: int) -> ReferenceData:
    """Select the model's columns by name if both sides have names, else by position."""
    is_frame = is_pandas(table, "DataFrame")
    columns = table.columns.tolist() if is_frame else []
    has_labels = is_frame and columns != list(range(len(columns)))
    has_model_order = True
    if has_labels and names is None and set(range(n_features)) <= set(columns):
        names = range(n_features)
    if has_labels:
        counts = Counter(columns)
        if duplicates := [name for name in names or counts if counts[name] > 1]:
            raise InputError(f"data has more than one column {format_values(duplicates)}")
    if has_labels and names is not None:
        if missing_names := [name for name in names if name not in counts]:
            raise InputError(
                f"data is missing the column {format_values(missing_names)}, which the model reads"
            )
        required = set(names)
        has_model_order = [name for name in columns if name in required] == list(names)
        table = table[list(names)]
    elif table.shape[1] != n_features:
        hint = "; the model has no column names, so pass only its inputs" if has_labels else ""
        raise InputError(
            f"the model takes {n_features} features, but data has {table.shape[1]} columns{hint}"
        )
    if names is None:
        names = tuple(columns) if has_labels else range(n_features)
    dtypes = table.dtypes.tolist() if is_frame else [table.dtype] * n_features
    return ReferenceData(table, names, dtypes, has_model_order)
