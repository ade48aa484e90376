"""Helpers for scalars, labels and dtypes across NumPy, pandas, polars and PyArrow."""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from ..registry import get_package

NUMERIC_KINDS = "biuf"
_NAN_KEY = ...
"""The dict key of every NaN: a singleton that survives pickling and is never a label."""


def is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_ | Decimal)


def is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_pandas(value: Any, name: str) -> bool:
    """Return whether `value` is an instance of `pandas.<name>`, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, name))


def is_arrow_backed(value: Any) -> bool:
    return get_package(type(value)) in ("polars", "pyarrow")


def is_sparse_matrix(value: Any) -> bool:
    return hasattr(value, "tocsr")


def get_label_key(label: Any) -> Hashable:
    """Return one key for all NaNs. None has its own, as in scikit-learn's encoders."""
    return _NAN_KEY if label is not None and is_missing(label) else label


def get_distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return each value once, as a Python scalar, with the missing ones last."""
    labels: dict[Hashable, Any] = {}
    for value in values:
        native = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        labels.setdefault(
            get_label_key(native), np.nan if get_label_key(native) is _NAN_KEY else native
        )
    return tuple(sorted(labels.values(), key=is_missing))


def are_all_numbers(labels: Iterable[Any]) -> bool:
    return all(is_number(label) or is_missing(label) for label in labels)


def sort_ascending(labels: Iterable[Any]) -> tuple[Any, ...]:
    """Sort numbers, with the missing ones last."""
    return tuple(sorted(labels, key=lambda label: np.inf if is_missing(label) else label))


def format_values(values: Sequence[Any]) -> str:
    return ", ".join(map(repr, values[:8])) + (", ..." if len(values) > 8 else "")


def get_numeric_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Return the NumPy dtype behind a numeric one, which may be nullable, and else None."""
    native = getattr(dtype, "numpy_dtype", dtype)
    return native if isinstance(native, np.dtype) and native.kind in NUMERIC_KINDS else None


def get_float_dtype(table: Any, *others: Any) -> np.dtype[Any]:
    """Return the float type to which NumPy promotes the dtypes of `table` and `others`."""
    table = table.to_pandas() if is_arrow_backed(table) else table
    dtypes = table.dtypes if is_pandas(table, "DataFrame") else [getattr(table, "dtype", None)]
    native = [get_numeric_dtype(dtype) for dtype in {*dtypes, *others}]
    common = np.result_type(bool, *(np.float64 if dtype is None else dtype for dtype in native))
    return common if common.kind == "f" else np.dtype(np.float64)


def get_column_dtype(table: Any, index: int) -> np.dtype[Any]:
    """Return the float type of one column. The columns of a DataFrame each have their own."""
    return get_float_dtype(table.iloc[:, index] if is_pandas(table, "DataFrame") else table)


def build_array(values: Sequence[Any], dtype: Any) -> Any:
    """Return an array of the values in `dtype` or, if that cannot hold them, in a wider one."""
    if dtype is not None and not isinstance(dtype, np.dtype):
        import pandas as pd

        if isinstance(dtype, pd.CategoricalDtype):
            new = [
                v for v in get_distinct(values) if not is_missing(v) and v not in dtype.categories
            ]
            wider = pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
            return pd.Categorical(list(values), dtype=wider)
        try:
            typed = pd.array(list(values), dtype=dtype)
            if all(is_missing(a) or a == b for a, b in zip(values, typed, strict=True)):
                return typed
        except TypeError, ValueError, OverflowError:
            pass
        dtype = None
    if (dtype is None or dtype.kind in NUMERIC_KINDS) and are_all_numbers(values):
        numbers = np.array([np.nan if is_missing(value) else value for value in values])
        return numbers if dtype is None else cast_if_lossless(numbers, dtype)
    if dtype is not None and dtype.kind in "UT" and all(isinstance(v, str) for v in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def cast_if_lossless(numbers: Any, dtype: np.dtype[Any]) -> Any:
    """Cast an array of numbers, unless that would change a value."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = numbers.astype(dtype)
    return cast if ((cast == numbers) | ((cast != cast) & (numbers != numbers))).all() else numbers


def encode_categories(frame: Any, known: Mapping[int, Sequence[Any]]) -> Any:
    """Replace a DataFrame's `category` columns by indices in `known`, or NaN for other values."""
    frame = frame.copy()
    for index, dtype in enumerate(frame.dtypes):
        if hasattr(dtype, "categories"):
            column = frame.iloc[:, index].cat
            codes = column.set_categories(known.get(index, dtype.categories)).cat.codes
            frame.isetitem(index, np.where(codes < 0, np.nan, codes))
    return frame


def get_fitted_names(model: Any) -> list[str] | None:
    """Return the names of the columns that an estimator or booster was fitted on, if it had any."""
    names = getattr(model, "feature_names_in_", None)
    if hasattr(model, "inplace_predict"):
        names = model.feature_names
    elif hasattr(model, "feature_name") and hasattr(model, "num_feature"):
        names = model.feature_name()
    if names is None or list(names) == [f"Column_{i}" for i in range(len(names))]:
        return None  # LightGBM's placeholder names for an array
    return [str(name) for name in names]
