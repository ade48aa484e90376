"""Extracts the values of a row of any supported type, and rebuilds it with some values replaced."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...models.features import Name
from ..registry import get_class_key
from .values import build_array, format_values, is_arrow_backed, is_missing, is_pandas

type _Edits = list[tuple[Any, Any]]
"""Keys or indices in the row, each with its new value."""


class RowLayout(NamedTuple):
    names: Sequence[Name]
    """The model's columns, or a `range` if they have no names."""
    positional_indices: Mapping[int, Sequence[int]]
    """For each accepted length of a row without names, the index of each column in it."""
    tensor_shape: tuple[int, ...] = ()


class UnpackedRow(NamedTuple):
    values: Sequence[Any]
    """One value per column of the layout."""
    keys: Sequence[Any]
    """The key or index of each value in the row."""
    rebuild: Callable[[_Edits], Any]
    dtypes: Sequence[Any] | None = None


def unpack_row(layout: RowLayout, x: Any) -> UnpackedRow:
    if isinstance(x, Mapping):
        _check_present(layout, x)
        values = [x[name] for name in layout.names]
        return UnpackedRow(values, layout.names, partial(_rebuild_mapping, dict(x)))
    if isinstance(x, np.ndarray):
        indices = get_positional_indices(layout, x.shape)
        return _select_items(
            x.ravel().tolist(), indices, partial(_rebuild_array, x.copy()), [x.dtype] * x.size
        )
    if isinstance(x, Sequence) and not isinstance(x, str | bytes):
        return _unpack_sequence(layout, x)
    if is_pandas(x, "Series"):
        indices, rebuild = (
            _find_indices(layout, x.index.tolist()),
            partial(_rebuild_series, x.copy(deep=False)),
        )
        return _select_items(x.tolist(), indices, rebuild, [x.dtype] * len(x))
    if is_pandas(x, "DataFrame"):
        _check_single_row(x.shape)
        indices, rebuild = (
            _find_indices(layout, x.columns.tolist()),
            partial(_rebuild_frame, x.copy(deep=False)),
        )
        return _select_items(x.to_numpy(object)[0].tolist(), indices, rebuild, x.dtypes.tolist())
    if is_arrow_backed(x) and hasattr(x, "schema") and hasattr(x, "shape"):
        return _unpack_arrow_frame(layout, x)
    raise InputError(
        "a row must be a sequence, a mapping, a pandas Series, or a one-row pandas, polars or "
        f"PyArrow table, not a {get_class_key(type(x)).removeprefix('builtins.')}"
    )


def get_positional_indices(layout: RowLayout, shape: tuple[int, ...]) -> Sequence[int]:
    """Return the index of each column in a row of this `shape` that has no names."""
    count, length = len(layout.names), shape[-1] if len(shape) == 1 or shape[:-1] == (1,) else -1
    if layout.tensor_shape and layout.tensor_shape == tuple(n for n in shape if n != 1):
        length = count
    if length in layout.positional_indices:
        return layout.positional_indices[length]
    if length == count:
        raise InputError(
            "the data and the model order their columns differently, so a row without names is "
            "ambiguous; pass a mapping, a Series or a one-row DataFrame"
        )
    raise InputError(
        f"the model takes {count} features, so x must be one row of {count} values, "
        + (f"or have the shape {layout.tensor_shape}, " if layout.tensor_shape else "")
        + f"but it has shape {shape}"
    )


def _select_items(
    items: Sequence[Any],
    indices: Sequence[int],
    rebuild: Callable[[_Edits], Any],
    dtypes: Sequence[Any] | None = None,
) -> UnpackedRow:
    if indices == range(len(items)):
        return UnpackedRow(items, indices, rebuild, dtypes)
    selected_dtypes = dtypes and [dtypes[index] for index in indices]
    return UnpackedRow([items[index] for index in indices], indices, rebuild, selected_dtypes)


def _unpack_sequence(layout: RowLayout, x: Sequence[Any]) -> UnpackedRow:
    fields = list(getattr(x, "_fields", ()))
    is_nested = len(x) > 0 and isinstance(x[0], list | np.ndarray)
    if is_nested and len(x) == 1:
        return unpack_row(layout, x[0])
    if fields and set(layout.names) <= set(fields):
        indices = _find_indices(layout, fields)
    elif fields[:1] == ["Index"]:  # `itertuples` renames the columns that are not identifiers
        indices = [index + 1 for index in get_positional_indices(layout, (len(x) - 1,))]
    else:
        indices = get_positional_indices(
            layout, (len(x), *np.shape(x[0])) if is_nested else (len(x),)
        )
    items = x if isinstance(x, tuple) else list(x)
    return _select_items(items, indices, partial(_rebuild_sequence, items))


def _unpack_arrow_frame(layout: RowLayout, x: Any) -> UnpackedRow:
    import narwhals as nw

    if hasattr(x, "from_struct_array") and not hasattr(x, "to_batches"):  # a PyArrow RecordBatch
        row = _unpack_arrow_frame(layout, nw.dependencies.get_pyarrow().table(x))
        return row._replace(rebuild=partial(_rebuild_record_batch, row.rebuild))
    frame = nw.from_native(x, eager_only=True)
    _check_single_row(frame.shape)
    floats = {nw.Float32(): np.dtype(np.float32), nw.Float64(): np.dtype(np.float64)}
    dtypes = [floats.get(dtype) for dtype in frame.schema.values()]
    # A null reaches the model as NaN, as it does when `data` is converted to pandas.
    items = [np.nan if value is None else value for value in next(frame.iter_rows())]
    return _select_items(
        items, _find_indices(layout, frame.columns), partial(_rebuild_arrow_frame, x), dtypes
    )


def _check_single_row(shape: tuple[int, ...]) -> None:
    if shape[0] != 1:
        raise InputError(f"x must be one row, but this table has shape {shape}")


def _check_present(layout: RowLayout, available: Mapping[Any, Any]) -> None:
    if missing_names := [name for name in layout.names if name not in available]:
        is_named = not isinstance(layout.names, range)
        hint = "" if is_named else f"; features are numbered 0 to {len(layout.names) - 1} here"
        raise InputError(f"the row is missing the column {format_values(missing_names)}{hint}")


def _find_indices(layout: RowLayout, labels: list[Any]) -> Sequence[int]:
    """Return the index of each column among `labels`: by name, unless one side has no names."""
    index_by_label = {label: index for index, label in enumerate(labels)}
    is_unnamed = isinstance(layout.names, range) or labels == list(range(len(labels)))
    if is_unnamed and not all(name in index_by_label for name in layout.names):
        return get_positional_indices(layout, (len(labels),))
    _check_present(layout, index_by_label)
    if len(index_by_label) < len(labels):
        counts = Counter(labels)
        if duplicates := [name for name in layout.names if counts[name] > 1]:
            raise InputError(f"the row has more than one column {format_values(duplicates)}")
    return [index_by_label[name] for name in layout.names]


def _rebuild_mapping(row: dict[Any, Any], edits: _Edits) -> dict[Any, Any]:
    return row | dict(edits)


def _apply_edits(items: list[Any], edits: _Edits) -> list[Any]:
    for index, value in edits:
        items[index] = value
    return items


def _rebuild_sequence(row: Sequence[Any], edits: _Edits) -> Sequence[Any]:
    items = _apply_edits(list(row), edits)
    return getattr(row, "_make", tuple)(items) if isinstance(row, tuple) else items


def _rebuild_array(row: Any, edits: _Edits) -> Any:
    return build_array(_apply_edits(row.ravel().tolist(), edits), row.dtype).reshape(row.shape)


def _rebuild_series(row: Any, edits: _Edits) -> Any:
    items = build_array(_apply_edits(row.tolist(), edits), row.dtype)
    return type(row)(items, index=row.index, name=row.name, dtype=items.dtype)


def _rebuild_frame(row: Any, edits: _Edits) -> Any:
    import pandas as pd

    result, dtypes = row.copy(), row.dtypes.tolist()
    for index, value in edits:
        column = build_array([value], dtypes[index])
        result.isetitem(index, pd.Series(column, index=row.index, dtype=column.dtype))
    return result


def _rebuild_arrow_frame(row: Any, edits: _Edits) -> Any:
    """Keep each column's native type, unless it cannot represent the new value."""
    import narwhals as nw

    frame = nw.from_native(row, eager_only=True)
    for index, value in edits:
        name, value = frame.columns[index], None if is_missing(value) else value
        column = nw.new_series(name, [value], backend=frame.implementation)
        # Polars and PyArrow each have their own exceptions for a failed cast.
        with suppress(Exception):
            native = frame[name].to_native()
            cast = column.to_native().cast(getattr(native, "dtype", None) or native.type)
            if (typed := nw.from_native(cast, series_only=True).alias(name)).to_list() == [value]:
                column = typed
        frame = frame.with_columns(column)
    return frame.to_native()


def _rebuild_record_batch(rebuild_table: Callable[[_Edits], Any], edits: _Edits) -> Any:
    return rebuild_table(edits).combine_chunks().to_batches()[0]
