"""Partitions the features into cells, and chooses the rows that sample every column on each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...models.cells import Cells
from ...runtime.arrays import Floats, Ints
from .columns import Column
from .containers import TableBuilder
from .linearization import refine_cells
from .operations import ColumnOperation, find_crossings, is_affine
from .table_space import TableSpace
from .values import is_pandas, is_sparse_matrix

MAX_TABULATED_VALUES = 100_000
_UNBOUNDED_CELL = np.array([-np.inf]), np.array([np.inf])


@dataclass(frozen=True, eq=False)
class ProbeGrid:
    """Row `r` of `points` has each feature in its `r`-th cell, if it has that many.

    Each column depends on one feature, so these rows sample every column on every cell.
    """

    cells: Cells
    points: Floats

    @classmethod
    def from_columns(cls, columns: Iterable[Column], builder: TableBuilder) -> ProbeGrid:
        """The cells are valid for every space with the same `builder.cache_key`."""
        space = builder.space
        starts = _find_cell_starts(columns, space)
        lows, highs, samples = [], [], {}
        for feature in range(len(space)):
            low, high = _UNBOUNDED_CELL
            if feature in space.labels and feature in starts:
                low = high = samples[feature] = np.arange(float(len(space.labels[feature])))
            elif len(starts.get(feature, ())):
                low, high = _build_intervals(starts[feature], bool(space.integral[feature]))
                samples[feature] = builder.clip_to_valid(feature, np.append(high[0], low[1:]))
            if space.domain.missing[feature]:
                low, high = np.append(low, np.nan), np.append(high, np.nan)
            lows.append(low)
            highs.append(high)
        sizes = np.array([len(low) for low in lows], np.int64)
        start = np.concatenate([[0], np.cumsum(sizes)])
        points = np.tile(get_base_point(space), (int(sizes.max(initial=1)), 1))
        for feature, values in samples.items():
            points[: len(values), feature] = values
        nullable = np.flatnonzero(space.domain.missing)
        points[sizes[nullable] - 1, nullable] = np.nan
        cells = Cells(start, np.concatenate(lows), np.concatenate(highs), space.integral)
        return cls(cells, space.round_to_dtype(points))

    def get_cell_range(self, feature: int) -> tuple[int, int]:
        """Return the index of the first cell of `feature`, and its number of cells."""
        start, stop = self.cells.start[feature : feature + 2].tolist()
        return start, stop - start


def get_base_point(space: TableSpace) -> Floats:
    return space.round_to_dtype(np.nan_to_num(space.domain.low))


def _find_cell_starts(columns: Iterable[Column], space: TableSpace) -> dict[int, Floats]:
    """Return the least float of each cell but the first, for each feature that a column reads."""
    parts: dict[int, list[Floats]] = {}
    pending, visited, nonlinear = list(columns), set[int](), []
    while pending:
        column = pending.pop()
        if column.projection is not None:
            if id(column.projection) not in visited:
                visited.add(id(column.projection))
                pending += column.projection.inputs
            continue
        starts = parts.setdefault(column.source, [np.zeros(0)])
        if column.source in space.labels:
            continue
        if column.tabulated_by:
            starts.append(_enumerate_values(column, space))
        elif not is_affine(column.chain or ()):
            nonlinear.append(column)
        for breakpoints in column.breakpoints:
            if id(breakpoints) not in visited:
                visited.add(id(breakpoints))
                storage = ColumnOperation.from_dtype(f"f{space.float_width[column.source]}")
                starts.append(find_crossings((storage, *breakpoints.chain), breakpoints.levels))
    result = {feature: np.concat(starts) for feature, starts in parts.items()}
    for column in nonlinear:
        result[column.source] = refine_cells(column, space, result[column.source])
    return result


def _enumerate_values(column: Column, space: TableSpace) -> Floats:
    low, high = space.domain.low[column.source], space.domain.high[column.source]
    if not low < high:
        return np.zeros(0)
    if not space.integral[column.source] or high - low >= MAX_TABULATED_VALUES:
        raise UnsupportedError(
            f"the step {column.tabulated_by} can be encoded exactly only on a finite domain of at "
            f"most {MAX_TABULATED_VALUES:,} values, but feature {space.names[column.source]!r} "
            f"has the {space.get_kind(column.source)} range ({low:g}, {high:g}); list its values "
            "in domains=, or apply the step to the data first"
        )
    return np.arange(low, high) + 1


def _build_intervals(starts: Floats, is_integer: bool) -> tuple[Floats, Floats]:
    """Return the bounds of cells that cover every float, or every integer."""
    low = np.unique(np.ceil(starts) if is_integer else starts) + 0.0
    high = np.nextafter(low, -np.inf)
    return np.append(-np.inf, low), np.append(np.floor(high) if is_integer else high, np.inf)


class ColumnReader:
    """Column access to a transformed table. A sparse matrix's implicit entries are `absent`."""

    def __init__(self, table: Any, absent: float = 0.0) -> None:
        self._is_sparse, self._absent = is_sparse_matrix(table), absent
        if self._is_sparse:
            self._table = table.tocsc().sorted_indices()
        elif is_pandas(table, "DataFrame"):
            self._table = table.to_numpy(np.float64, na_value=np.nan)
        else:
            self._table = np.asarray(table, np.float64)

    def get_column(self, index: int) -> Floats:
        if not self._is_sparse:
            return np.asarray(self._table[:, index])
        rows, stored = self._get_stored(index, self._table.shape[0])
        values = np.full(self._table.shape[0], self._absent)
        values[rows] = stored
        return values

    def get_runs(self, index: int, row_count: int) -> tuple[Ints, Floats]:
        """Return the start and value of runs of equal values in the first `row_count` rows.

        For a sparse matrix, the time is linear in the stored entries.
        """
        if not self._is_sparse:
            return np.arange(row_count), self.get_column(index)[:row_count]
        rows, stored = self._get_stored(index, row_count)
        starts = np.unique(np.concat([[0], rows, rows[rows < row_count - 1] + 1]))
        values = np.full(len(starts), self._absent)
        values[np.searchsorted(starts, rows)] = stored
        return starts, values

    def get_nonzeros(self, index: int, row_count: int) -> tuple[Ints, Floats]:
        """Return the indices and values of the non-zero entries in the first `row_count` rows."""
        if self._is_sparse:
            rows, values = self._get_stored(index, row_count)
        else:
            rows, values = self.get_runs(index, row_count)
        return rows[values != 0], values[values != 0]

    def _get_stored(self, index: int, row_count: int) -> tuple[Ints, Floats]:
        table = self._table
        start, stop = table.indptr[index : index + 2]
        stop = start + table.indices[start:stop].searchsorted(row_count)
        return table.indices[start:stop].astype(np.int64), table.data[start:stop].astype(np.float64)
