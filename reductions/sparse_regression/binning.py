"""Binarises a column: +1 for a value in the same bin or category as the row's, else -1."""

from bisect import bisect_left
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError

_BIN_COUNT = 4


class LocalColumn(NamedTuple):
    """A column relative to the exas_numpyed row."""

    text: str
    choices: Any
    """The row's value, followed by the table's values from other bins."""


def bin_column(values: Any, name: str, *, as_numpy: bool) -> NumericBins | CategoricalBins:
    """Bin a NumPy or pandas array. With `as_numpy`, its samples are always NumPy arrays."""
    if values.dtype.kind in "UT":
        values = values.astype(object)
    if values.dtype == object:
        known = pd.Series(values, dtype=object).dropna().infer_objects()
        if known.dtype.kind in "iuf":
            values = known.to_numpy()
    return (NumericBins if values.dtype.kind in "iuf" else CategoricalBins)(values, name, as_numpy)


class NumericBins:
    """Quartile bins, the outer ones unbounded; at most four distinct values get one bin each."""

    def __init__(self, values: Any, name: str, as_numpy: bool) -> None:
        nullable = not isinstance(values, np.ndarray)
        self._name, self._dtype = name, values.dtype if nullable and not as_numpy else None
        known = values.dropna().to_numpy() if nullable else values
        self._sorted = ordered = np.sort(known[np.isfinite(known)])
        self._edges: list[float] | None = None
        if np.count_nonzero(ordered[1:] != ordered[:-1]) >= _BIN_COUNT:
            quartiles = ordered[
                [part * len(ordered) // _BIN_COUNT - 1 for part in range(1, _BIN_COUNT)]
            ]
            last = int(ordered.searchsorted(ordered[-1]))
            ends = ordered.searchsorted(quartiles, "right").tolist()
            self._ends = sorted({min(end, last) for end in ends})
            self._edges = [
                _choose_bin_edge(*ordered[end - 1 : end + 1].tolist()) for end in self._ends
            ]

    def localize(self, value: Any) -> LocalColumn:
        ordered, name = self._sorted, self._name
        if _is_missing(value):
            value = ordered.dtype.type("nan") if ordered.dtype.kind == "f" else np.nan
            text, start, stop = f"{name} is missing", 0, 0
        elif not isinstance(value, Real | np.bool_):
            raise InputError(f"{name} holds numbers, but the row has {value!r}")
        elif self._edges is None:
            value = self._cast_value(value)
            start, stop = (
                int(ordered.searchsorted(value)),
                int(ordered.searchsorted(value, "right")),
            )
            text = f"{name} = {_format_number(value)}"
        else:
            value = self._cast_value(value)
            index = bisect_left(self._edges, value.item())
            start, stop = [0, *self._ends, len(ordered)][index : index + 2]
            edges = [_format_number(edge) for edge in self._edges[max(index - 1, 0) : index + 1]]
            text = f" < {name} <= ".join(edges)
            if len(edges) == 1:
                text = f"{name} {'>' if index else '<='} {text}"
        choices = np.concatenate([[value], ordered[:start], ordered[stop:]])
        fits = choices.dtype == ordered.dtype or np.isnan(value)
        typed = pd.array(choices, self._dtype) if self._dtype is not None and fits else choices
        return LocalColumn(text, typed)

    def _cast_value(self, value: Any) -> Any:
        """Return the value in the column's type, or as a float if integers cannot hold it."""
        dtype = self._sorted.dtype
        if dtype.kind == "f":
            return dtype.type(value)
        limits = np.iinfo(dtype)
        is_lossless = limits.min <= value <= limits.max and value == int(value)
        return dtype.type(value) if is_lossless else np.float64(value)


class CategoricalBins:
    """One bin for each category, date or Boolean."""

    def __init__(self, values: Any, name: str, as_numpy: bool) -> None:
        self._name = name
        try:
            if isinstance(values, pd.Categorical):
                codes, labels = values.codes, values.categories.to_numpy()
            else:
                codes, labels = pd.factorize(values)
        except TypeError as error:
            raise InputError(f"{name} holds values that cannot be compared: {error}") from error
        self._values = np.asarray(values) if as_numpy else values
        self._labels: list[Any] = labels.tolist()
        self._codes = np.asarray(codes)

    def localize(self, value: Any) -> LocalColumn:
        missing = _is_missing(value)
        known = not missing and value in self._labels
        code = self._labels.index(value) if known else -1
        text = f"{self._name} = {self._labels[code] if known else value}"
        same_mask = self._codes == code
        others = np.flatnonzero(~same_mask & (self._codes >= 0))
        if (known or missing) and same_mask.any():
            choices = self._values.take(np.concatenate([[same_mask.argmax()], others]))
        else:
            choices = self._prepend_value(np.nan if missing else value, self._values.take(others))
        return LocalColumn(f"{self._name} is missing" if missing else text, choices)

    def _prepend_value(self, value: Any, others: Any) -> Any:
        """Prepend a value that `data` lacks, keeping the dtype if it can represent the value."""
        dtype = others.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            if not pd.isna(value) and value not in dtype.categories:
                dtype = pd.CategoricalDtype([*dtype.categories, value], dtype.ordered)
        elif isinstance(dtype, np.dtype):
            same = np.asarray(value).dtype.kind == dtype.kind == "b"
            return np.array([value, *others.tolist()], bool if same else object)
        try:
            return pd.array([value, *others], dtype)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._name} cannot hold {value!r}: {error}") from error


def _is_missing(value: Any) -> bool:
    if not pd.api.types.is_scalar(value):
        raise InputError(f"a row holds single values, not a {type(value).__name__}")
    return bool(pd.isna(value))


def _choose_bin_edge(below: float, above: float) -> float:
    """Return a number with few significant digits in [`below`, `above`)."""
    if isinstance(below, int):
        return below
    for digits in range(2, 16):
        for candidate in below, (below + above) / 2:
            if below <= (edge := float(f"{candidate:.{digits}g}")) < above:
                return edge
    return below


def _format_number(value: Any) -> str:
    return str(value).removesuffix(".0")
