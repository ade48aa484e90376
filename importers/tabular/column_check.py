"""Compares traced columns with the output of the real transformers on sample rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...runtime.arrays import Floats
from .columns import Column
from .containers import TableBuilder
from .operations import evaluate_chain
from .values import get_numeric_dtype, is_pandas, is_sparse_matrix

_ROW_COUNT = 12


def check_columns(
    builder: TableBuilder,
    trace: Callable[[Any], tuple[list[Column], Any]],
    transform: Callable[[Any], Any],
) -> None:
    """Raise unless each column follows its chain, and depends only on its feature in its row.

    This catches an option, a library version or a plug-in that the rules do not describe.
    """
    space, rng = builder.space, np.random.default_rng(0)
    low, high = space.domain.low, space.domain.high
    points = low + (high - low) * rng.random((_ROW_COUNT, len(space)))
    points[:2] = low, high
    points = space.round_to_dtype(np.where(space.integral, np.rint(points), points).clip(low, high))
    columns, table = trace(builder(points))
    indices = [index for index, column in enumerate(columns) if column.projection is None]
    sources = np.array([columns[index].source for index in indices], np.int64)
    actual = _to_float_matrix(table)[:, indices]
    expected = actual.copy()
    for position, index in enumerate(indices):
        column = columns[index]
        if column.chain is not None and column.source not in space.labels:
            values = points[:, column.source]
            mask = column.get_chain_mask(values) & ~np.isnan(actual[:, position])
            expected[mask, position] = evaluate_chain(column.chain, values[mask])
    # Only gross errors are sought here: steps may round in float32.
    tolerance = 1e-5 * np.nan_to_num(np.abs(actual)).max(axis=0)
    mismatches = ~np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True).all(axis=0)
    has_user_function = any(column.tabulated_by for column in columns)
    for row_count in (_ROW_COUNT - 1, 1) if has_user_function else (_ROW_COUNT - 1,):
        rows = rng.integers(_ROW_COUNT, size=(row_count, len(space)))
        shuffled = _to_float_matrix(transform(builder(np.take_along_axis(points, rows, axis=0))))
        expected = np.take_along_axis(actual, rows[:, sources], axis=0)
        is_close = np.isclose(
            shuffled[:, indices], expected, rtol=0, atol=tolerance, equal_nan=True
        )
        mismatches |= ~is_close.all(axis=0)
    if mismatches.any():
        raise UnsupportedError(
            f"the preprocessing of feature {space.names[sources[mismatches][0]]!r} cannot be "
            "encoded exactly: its output depends on other rows or columns, or differs from what "
            "the fitted parameters give; apply that step to the data first"
        )


def _to_float_matrix(table: Any) -> Floats:
    """Return a dense matrix with NaN for the columns that are not numeric."""
    if is_sparse_matrix(table):
        return np.asarray(table.toarray(), np.float64)
    if not is_pandas(table, "DataFrame") and get_numeric_dtype(np.asarray(table).dtype):
        return np.asarray(table, np.float64)
    import pandas as pd

    frame = pd.DataFrame(
        table if is_pandas(table, "DataFrame") else np.asarray(table)
    ).infer_objects()
    numeric = [get_numeric_dtype(dtype) is not None for dtype in frame.dtypes]
    matrix = np.full(frame.shape, np.nan)
    matrix[:, numeric] = frame.loc[:, numeric].to_numpy(np.float64, na_value=np.nan)
    return matrix
