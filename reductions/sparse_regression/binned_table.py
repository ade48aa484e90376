"""Bins the columns of `data`, and turns patterns of flipped features into model inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...display.text import format_feature
from ...errors import InputError
from ...importers.registry import get_package
from ...importers.tabular.black_box import BlackBox
from ...importers.tabular.data import select_columns, to_table
from ...importers.tabular.row_formats import RowLayout, unpack_row
from ...importers.tabular.values import is_arrow_backed, is_sparse_matrix
from ...runtime.arrays import Bools
from .binning import bin_column
from .local_features import LocalFeatures
from .samples import check_feature_count


class BinnedTable:
    def __init__(self, data: Any, model: BlackBox) -> None:
        table = to_table(data)
        if is_sparse_matrix(table):
            raise InputError("data is a sparse matrix; pass data.toarray(), and a dense row")
        is_frame = isinstance(table, pd.DataFrame)
        available = table.columns.tolist() if is_frame else []
        names = model.match_columns(available)
        selected = select_columns(table, names, len(names) if names else table.shape[1])
        self.names = selected.names
        check_feature_count(len(self.names))
        positional: dict[int, Sequence[int]] = {len(self.names): range(len(self.names))}
        if names and (required := set(names)) <= set(available):
            # A row without names has the order of `data`, with or without its extra columns.
            for order in available, [name for name in available if name in required]:
                positional[len(order)] = [order.index(name) for name in names]
        self._layout = RowLayout(self.names, positional)
        self._as_array = model.expects_array or not (is_frame or names)
        is_function = not (names or model.expects_array)
        self._backend: Any = (
            get_package(type(data)) if is_function and is_arrow_backed(data) else None
        )
        arrays = (
            [_to_array(column) for _, column in selected.table.items()] if is_frame else table.T
        )
        self._columns = [
            bin_column(values, format_feature(name), as_numpy=self._as_array)
            for name, values in zip(self.names, arrays, strict=True)
        ]

    def localize(self, x: Any) -> LocalFeatures:
        pairs = zip(self._columns, unpack_row(self._layout, x).values, strict=True)
        texts, choices = zip(*(column.localize(value) for column, value in pairs), strict=True)
        other_counts = np.array([len(values) - 1 for values in choices])
        # A column without other bins cannot flip. One is kept, so that the fit is not empty.
        varying = np.flatnonzero(other_counts) if other_counts.any() else np.zeros(1, np.int64)

        def build_rows(flips: Bools, rng: np.random.Generator) -> Any:
            indices = np.zeros((len(choices), len(flips)), np.int64)
            draws = (1 - rng.random(flips.T.shape)) * other_counts[varying, None]
            indices[varying] = np.ceil(draws) * flips.T
            return self._join_columns(
                [values.take(rows) for values, rows in zip(choices, indices, strict=True)]
            )

        return LocalFeatures(self.names, texts, np.ones(len(choices)), varying, build_rows)

    def _join_columns(self, columns: list[Any]) -> Any:
        if self._as_array:
            is_numeric = all(column.dtype.kind in "biuf" for column in columns)
            return np.stack(columns, axis=1, dtype=None if is_numeric else object)
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = pd.Index(self.names)
        if self._backend is None:
            return frame
        import narwhals as nw

        return nw.from_arrow(frame, backend=self._backend).to_native()


def _to_array(column: pd.Series[Any]) -> Any:
    is_numpy = isinstance(column.dtype, np.dtype) and column.dtype.kind not in "mM"
    return column.to_numpy() if is_numpy else column.array
