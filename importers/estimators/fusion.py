"""Fuses preprocessing into a linear map of a Network's input columns, with an error bound."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...errors import InputError
from ...models.exact import ROUNDOFF
from ...runtime.arrays import Floats
from ..tabular.columns import Column, Projection
from ..tabular.linearization import compute_chords
from ..tabular.operations import Chain, ColumnOperation, is_affine
from ..tabular.probes import ColumnReader, ProbeGrid
from ..tabular.table_space import TableSpace


@dataclass(frozen=True, eq=False)
class FusedPreprocessing:
    """The estimator's columns are `network columns @ matrix + offset`.

    `max_magnitude @ gain + base` bounds the terms that sum to a column. `relative_error` times
    that bounds the rounding error of the real transformers and of this map together.
    """

    matrix: Any
    offset: Floats
    gain: Any
    base: Floats
    relative_error: Floats
    linearization_error: Floats

    def get_bounds(self, space: TableSpace) -> tuple[Floats, Floats]:
        """Return each column's largest magnitude and largest error over `space`."""
        input_error = space.get_rounding_error() @ self.gain + self.linearization_error
        magnitude = space.max_magnitude @ self.gain + self.base + input_error
        return magnitude, magnitude * self.relative_error + input_error


class _AffineMap(NamedTuple):
    slope: float
    shift: float
    shift_magnitude: float
    """A bound on the terms that sum to `shift`."""
    relative_error: float


class _FusedColumn(NamedTuple):
    """One column of each field of `FusedPreprocessing`; the sparse ones as (rows, values)."""

    entries: tuple[Any, Any]
    gains: tuple[Any, Any] = (), ()
    offset: float = 0.0
    base: float = 0.0
    relative_error: float = 0.0
    linearization_error: float = 0.0


class PreprocessingFuser:
    """Reads constants from the transformed probes, and slopes from the columns' chains."""

    def __init__(self, probes: ProbeGrid, space: TableSpace) -> None:
        self.probes, self.space = probes, space
        self._projections: dict[Projection, FusedPreprocessing] = {}

    def fuse_columns(self, columns: list[Column], table: Any) -> FusedPreprocessing:
        """The matrix has a row for each cell's indicator, then one for each cell's value.

        `table` has the values of `columns` at the probes.
        """
        reader, cells = ColumnReader(table), self.probes.cells
        fused = [self._fuse_column(column, reader, index) for index, column in enumerate(columns)]
        entries, gains, offset, *bounds = zip(*fused, strict=True)
        matrix, gain = _build_matrix(entries, 2 * len(cells)), _build_matrix(gains, len(self.space))
        if not np.isfinite(matrix.data).all():
            cell = matrix.tocoo().row[~np.isfinite(matrix.data)][0] % len(cells)
            feature = cells.feature[cell]
            code = self.probes.points[cell - cells.start[feature], feature]
            raise InputError(
                f"the preprocessing gives NaN or infinity where feature "
                f"{self.space.names[feature]!r} is {self.space.decode_value(feature, code)!r}; "
                "exclude that value with domains="
            )
        return FusedPreprocessing(matrix, np.array(offset), gain, *map(np.array, bounds))

    def _fuse_column(self, column: Column, reader: ColumnReader, index: int) -> _FusedColumn:
        if column.projection is not None:
            return self._fuse_projected(column, column.projection)
        feature, value_offset = column.source, len(self.probes.cells)
        start, count = self.probes.get_cell_range(feature)
        if column.chain is None or feature in self.space.labels:
            rows, constants = reader.get_nonzeros(index, count)
            return _FusedColumn((start + rows, constants), base=np.abs(constants).max(initial=0))
        if not is_affine(column.chain):
            return self._fuse_nonlinear(column, reader.get_column(index)[:count])
        slope, shift, magnitude, error = _compose_affine(column.chain)
        gains = [feature], [slope]
        if count == 1 and not column.breakpoints:
            return _FusedColumn(([value_offset + start], [slope]), gains, shift, magnitude, error)
        mask = column.get_chain_mask(self.probes.points[:count, feature])
        constants = np.where(mask, shift, reader.get_column(index)[:count])
        entries, base = (
            self._get_entries(feature, constants, np.where(mask, slope, 0.0)),
            np.abs(constants).max(),
        )
        if not mask.any():
            return _FusedColumn(entries, base=base)
        return _FusedColumn(entries, gains, 0.0, max(base, magnitude), error)

    def _fuse_nonlinear(self, column: Column, probe_values: Floats) -> _FusedColumn:
        feature, chain, domain = column.source, column.chain or (), self.space.domain
        start, count = self.probes.get_cell_range(feature)
        low = np.maximum(self.probes.cells.low[start : start + count], domain.low[feature])
        high = np.minimum(self.probes.cells.high[start : start + count], domain.high[feature])
        mask = column.get_chain_mask(self.probes.points[:count, feature]) & (low <= high)
        chords = compute_chords(column, low[mask], high[mask], bool(self.space.integral[feature]))
        constants, slopes = (
            np.where((low <= high) | np.isnan(low), probe_values, 0),
            np.zeros(count),
        )
        constants[mask], slopes[mask] = chords.intercept, chords.slope
        nonlinear = [
            index for index, step in enumerate(chain) if not isinstance(step, ColumnOperation)
        ]
        before, after = _compose_affine(chain[: nonlinear[0]]), chain[nonlinear[-1] + 1 :]
        inputs = np.nan_to_num(np.maximum(-low, high)) + before.shift_magnitude / before.slope
        base = np.max(np.abs(constants) + np.abs(slopes) * inputs)
        epsilon = max(float(np.finfo(step.dtype).eps) for step in chain)
        return _FusedColumn(
            self._get_entries(feature, constants, slopes),
            base=base + _compose_affine(after).shift_magnitude,
            relative_error=(8 + 2 * len(chain)) * epsilon,
            linearization_error=chords.error.max(initial=0),
        )

    def _get_entries(self, feature: int, constants: Floats, slopes: Floats) -> tuple[Any, Any]:
        start, count = self.probes.get_cell_range(feature)
        cells, values = np.arange(start, start + count), np.append(constants, slopes)
        return np.append(cells, len(self.probes.cells) + cells)[values != 0], values[values != 0]

    def _fuse_projected(self, column: Column, projection: Projection) -> _FusedColumn:
        if projection not in self._projections:
            inner, weights = (
                self.fuse_columns(projection.inputs, projection.table),
                projection.weights,
            )
            error = (len(weights) + 2) * (projection.roundoff + ROUNDOFF)
            self._projections[projection] = FusedPreprocessing(
                inner.matrix @ weights,
                inner.offset @ weights + projection.offset,
                inner.gain @ np.abs(weights),
                inner.base @ np.abs(weights) + projection.offset_magnitude,
                np.full(weights.shape[1], inner.relative_error.max() + error),
                inner.linearization_error @ np.abs(weights),
            )
        fused, output = self._projections[projection], column.source
        slope, shift, magnitude, error = _compose_affine(column.chain or ())
        entries, gains = fused.matrix[:, output] * slope, fused.gain[:, output] * slope
        return _FusedColumn(
            (np.flatnonzero(entries), entries[entries != 0]),
            (np.flatnonzero(gains), gains[gains != 0]),
            fused.offset[output] * slope + shift,
            fused.base[output] * slope + magnitude,
            fused.relative_error[output] + error,
            fused.linearization_error[output] * slope,
        )


def _compose_affine(chain: Chain) -> _AffineMap:
    slope, shift, magnitude, relative_error = 1.0, 0.0, 0.0, 0.0
    for operation in chain:
        assert isinstance(operation, ColumnOperation)
        function, constant, dtype = operation
        if function in (np.add, np.subtract):
            shift = float(function(shift, float(constant)))
            magnitude += abs(float(constant))
        elif constant is not None:
            slope, shift, magnitude = function([slope, shift, magnitude], float(constant)).tolist()
        relative_error += float(np.finfo(dtype).eps) + ROUNDOFF
    return _AffineMap(slope, shift, magnitude, relative_error)


def _build_matrix(columns: tuple[tuple[Any, Any], ...], row_count: int) -> Any:
    rows, values = zip(*columns, strict=True)
    column_starts = np.cumsum([0, *map(len, rows)])
    parts = np.concat(values).astype(np.float64), np.concat(rows).astype(np.int64), column_starts
    return sparse.csc_array(parts, shape=(row_count, len(columns))).tocsr()
