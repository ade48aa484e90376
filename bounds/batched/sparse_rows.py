"""Transposed linear maps on coefficients that are zero outside a known set of neurons.

In one box most ReLUs are inactive, and a convolution's rows are local. On a CPU, each map is
therefore cut into dense tiles between the neurons that matter. A GPU applies whole maps faster.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...models.graph.convolution import ConvolutionMap
from ...models.graph.linear_maps import DenseMap, DiagonalMap, LinearMap, SparseMap
from ...runtime.arrays import Bools, Ints
from ...runtime.tensors import Array, create_zeros

_TILE_COLUMNS = 96
_MAX_TILED_ENTRIES = 2**28


class SparseRows(NamedTuple):
    """The rows `indices` of a matrix of shape (node size, batch) that is otherwise zero."""

    indices: Ints
    values: Array

    def add(self, other: SparseRows, size: int) -> SparseRows:
        if np.array_equal(self.indices, other.indices):
            return SparseRows(self.indices, self.values + other.values)
        larger, smaller = sorted((self, other), key=lambda rows: -len(rows.indices))
        slots = np.full(size, -1)
        slots[larger.indices] = np.arange(len(larger.indices))
        extra = smaller.indices[slots[smaller.indices] < 0]
        slots[extra] = np.arange(len(extra)) + len(larger.indices)
        indices = np.concatenate([larger.indices, extra])
        values = create_zeros((len(indices), self.values.shape[1]), self.values)
        values[: len(larger.indices)] = larger.values
        values[slots[smaller.indices]] += smaller.values
        return SparseRows(indices, values)


def sort_by_locality(indices: Ints, spatial_shape: tuple[int, ...]) -> Ints:
    """Sort flat (channel, *space) indices along a Z-order curve through space."""
    coordinates = np.unravel_index(indices % math.prod(spatial_shape), spatial_shape)
    keys = np.zeros(len(indices), np.int64)
    for bit in reversed(range(max(spatial_shape).bit_length())):
        for axis, extent in zip(coordinates, spatial_shape, strict=True):
            if extent >> bit:
                keys = 2 * keys + (axis >> bit & 1)
    return indices[np.argsort(keys, kind="stable")]


class RestrictedMap:
    """A map from the inputs in `column_mask` to the outputs in `row_mask`."""

    def __init__(self, host_map: LinearMap, row_mask: Bools, column_mask: Bools) -> None:
        self._host_map, self._row_mask, self._column_mask = host_map, row_mask, column_mask
        self._columns = np.flatnonzero(column_mask)
        self._tiles: dict[Any, list[tuple[Ints, Ints, Array]]] = {}

    def apply_transpose(self, rows: SparseRows, device_map: LinearMap) -> SparseRows:
        """`device_map` is the same map in the backend and precision of `rows`."""
        host_map, (indices, values) = self._host_map, rows
        if isinstance(host_map, DiagonalMap):
            if not (is_kept := self._column_mask[indices]).all():
                indices, values = indices[is_kept], values[is_kept]
            if (host_map.weights != 1).any():
                values = values * device_map.weights[indices, None]
            return SparseRows(indices, values)
        if isinstance(values, np.ndarray):
            if isinstance(host_map, SparseMap):
                matrix = host_map.weights[indices].T.tocsr()
                columns = np.flatnonzero((np.diff(matrix.indptr) > 0) & self._column_mask)
                return SparseRows(columns, matrix[columns].astype(values.dtype) @ values)
            if self._can_tile:
                return self._apply_tiles(rows)
        full = create_zeros((host_map.shape[0], values.shape[1]), values)
        full[indices] = values
        return SparseRows(self._columns, device_map.apply_transpose(full)[self._columns])

    @property
    def _can_tile(self) -> bool:
        host_map = self._host_map
        if isinstance(host_map, ConvolutionMap):
            return len(host_map.weights) == 1 and host_map.entry_count <= _MAX_TILED_ENTRIES
        return isinstance(host_map, DenseMap) and host_map.block_count == 1

    def _apply_tiles(self, rows: SparseRows) -> SparseRows:
        slots = np.full(len(self._row_mask), -1)
        slots[rows.indices] = np.arange(len(rows.indices))
        indices = np.empty_like(self._columns)
        values, count = np.empty((len(indices), rows.values.shape[1]), rows.values.dtype), 0
        for tile_rows, columns, block in self._get_tiles(rows.values.dtype):
            tile_slots = slots[tile_rows]
            if len(present := np.flatnonzero(tile_slots >= 0)):
                used = block if len(present) == len(block) else block[present]
                target = slice(count, count := count + len(columns))
                np.matmul(used.T, rows.values[tile_slots[present]], out=values[target])
                indices[target] = columns
        return SparseRows(indices[:count], values[:count])

    def _get_tiles(self, dtype: Any) -> list[tuple[Ints, Ints, Array]]:
        if not self._tiles:
            self._tiles[np.dtype(np.float64)] = self._create_tiles()
        if dtype not in self._tiles:
            tiles = self._tiles[np.dtype(np.float64)]
            self._tiles[dtype] = [(rows, cols, block.astype(dtype)) for rows, cols, block in tiles]
        return self._tiles[dtype]

    def _create_tiles(self) -> list[tuple[Ints, Ints, Array]]:
        host_map = self._host_map
        if not isinstance(host_map, ConvolutionMap):
            rows = np.flatnonzero(self._row_mask)
            return [(rows, self._columns, host_map.weights[rows].take(self._columns, 1))]
        spatial_shape = host_map.spatial_shapes[1]
        columns = sort_by_locality(self._columns, spatial_shape)
        # Tiles end between positions, since each position that a tile touches adds rows.
        starts = np.flatnonzero(np.diff(columns % math.prod(spatial_shape), prepend=-1))
        cuts = starts[np.flatnonzero(np.diff(starts // _TILE_COLUMNS)) + 1]
        tiles = []
        for tile_columns in np.split(columns, cuts) if len(columns) else ():
            rows, block = host_map.extract_columns(tile_columns, self._row_mask)
            tiles.append((rows, tile_columns, block))
        return tiles
