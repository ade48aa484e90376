"""Convolution and transposed convolution of any rank, by im2col and matrix multiplication."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.tensors import Array, create_zeros, get_namespace
from .linear_maps import LinearMap

_MAX_PATCH_ELEMENTS = 2**24
"""A batch whose im2col matrix would be larger is processed in chunks."""


@dataclass(frozen=True)
class ConvolutionGeometry:
    """Output position `p` reads input position `p * stride - padding + offset * dilation`.

    Each field has one entry per spatial axis. Positions outside `input_shape` read zero.
    """

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[int, ...]

    @cached_property
    def tap_slices(self) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """For each kernel tap, the output positions that it reaches and the inputs they read."""
        axes = []
        for axis, kernel_size in enumerate(self.kernel_shape):
            stride, pairs = self.strides[axis], []
            for offset in range(kernel_size):
                shift = offset * self.dilations[axis] - self.padding[axis]
                first = max(0, -(shift // stride))
                stop = (self.input_shape[axis] - 1 - shift) // stride + 1
                count = max(min(stop, self.output_shape[axis]) - first, 0)
                start = first * stride + shift
                pairs.append(
                    (slice(first, first + count), slice(start, start + count * stride, stride))
                )
            axes.append(pairs)
        return [
            (tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))
            for pairs in itertools.product(*axes)
        ]

    @cached_property
    def input_positions(self) -> Ints:
        """The flat input position for each (tap, flat output position), or -1 for padding."""
        positions = np.arange(math.prod(self.input_shape)).reshape(self.input_shape)
        table = np.full((len(self.tap_slices), *self.output_shape), -1)
        for tap, (outputs, inputs) in enumerate(self.tap_slices):
            table[tap][outputs] = positions[inputs]
        return table.reshape(len(table), -1)

    @cached_property
    def output_positions(self) -> Ints:
        """The flat output position that reads each (tap, flat input position), or -1 for none."""
        taps, outputs = np.nonzero(self.input_positions >= 0)
        table = np.full((len(self.tap_slices), math.prod(self.input_shape)), -1)
        table[taps, self.input_positions[taps, outputs]] = outputs
        return table


@dataclass(eq=False)
class ConvolutionMap(LinearMap):
    """A convolution between flat (channel, *space) tensors or, if `transposed`, its transpose.

    `weights` has the shape (group, filter of the group, channel of the group, tap).
    """

    weights: Array
    geometry: ConvolutionGeometry
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        group_count, filter_count, channel_count, _ = self.weights.shape
        output_size = group_count * filter_count * math.prod(self.geometry.output_shape)
        input_size = group_count * channel_count * math.prod(self.geometry.input_shape)
        return (input_size, output_size) if self.transposed else (output_size, input_size)

    @property
    def fan_in(self) -> int:
        return int(self.weights.shape[1 if self.transposed else 2] * self.weights.shape[3])

    @property
    def fan_out(self) -> int:
        return int(self.weights.shape[2 if self.transposed else 1] * self.weights.shape[3])

    @property
    def spatial_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The spatial shapes of this map's output and input."""
        shapes = self.geometry.output_shape, self.geometry.input_shape
        return (shapes[1], shapes[0]) if self.transposed else shapes

    @property
    def entry_count(self) -> int:
        return int(math.prod(self.weights.shape) * math.prod(self.geometry.output_shape))

    def apply(self, values: Array) -> Array:
        return self._apply_in_chunks(values, transpose=self.transposed)

    def apply_transpose(self, values: Array) -> Array:
        return self._apply_in_chunks(values, transpose=not self.transposed)

    def to_matrix(self) -> Any:
        from scipy.sparse import csr_array

        group_count, filter_count, channel_count, _ = self.weights.shape
        table = self.geometry.input_positions
        taps, positions = np.nonzero(table >= 0)
        filters = np.arange(group_count * filter_count).reshape(group_count, -1, 1, 1)
        channels = np.arange(group_count * channel_count).reshape(group_count, 1, -1, 1)
        rows = filters * table.shape[1] + positions
        columns = channels * math.prod(self.geometry.input_shape) + table[taps, positions]
        entries = self.weights[..., taps]
        indices = [np.broadcast_to(index, entries.shape).ravel() for index in (rows, columns)]
        if self.transposed:
            indices.reverse()
        return csr_array((entries.ravel(), tuple(indices)), shape=self.shape)

    def extract_columns(self, columns: Ints, row_mask: Bools) -> tuple[Ints, Floats]:
        """Return the rows in `row_mask` that read `columns`, and that submatrix (one group)."""
        geometry = self.geometry
        table = geometry.input_positions if self.transposed else geometry.output_positions
        kernel = self._kernel_by_column
        channels, positions = np.divmod(columns, table.shape[1])
        taps, column_indices = np.nonzero(table[:, positions] >= 0)
        targets, slots = np.unique(table[taps, positions[column_indices]], return_inverse=True)
        block = np.zeros((len(columns), len(targets), kernel.shape[2]))
        block[column_indices, slots] = kernel[channels[column_indices], taps]
        position_count = math.prod(self.spatial_shapes[0])
        rows = (targets[:, None] + np.arange(kernel.shape[2]) * position_count).ravel()
        is_kept = row_mask[rows]
        return rows[is_kept], block.reshape(len(columns), -1).T[is_kept]

    @cached_property
    def _kernel_by_column(self) -> Floats:
        """The kernel with the axes (input channel, tap, output channel)."""
        axes = (0, 2, 1) if self.transposed else (1, 2, 0)
        return np.ascontiguousarray(self.weights[0].transpose(axes))

    def scale_rows(self, factors: Floats) -> Self | None:
        group_count, filter_count, channel_count, _ = self.weights.shape
        axes = (1, channel_count) if self.transposed else (filter_count, 1)
        by_channel = factors.reshape(group_count, *axes, -1)
        if (by_channel != by_channel[..., :1]).any():
            return None
        return self._replace_weights(self.weights * by_channel[..., :1])

    def _apply_in_chunks(self, values: Array, *, transpose: bool) -> Array:
        function = self._scatter_patches if transpose else self._gather_patches
        chunk_size = max(_MAX_PATCH_ELEMENTS * self.weights.shape[1] // self.entry_count, 1)
        if values.shape[1] <= chunk_size:
            return function(values)
        starts = range(0, values.shape[1], chunk_size)
        chunks = [function(values[:, start : start + chunk_size]) for start in starts]
        return get_namespace(values).concatenate(chunks, 1)

    def _gather_patches(self, values: Array) -> Array:
        group_count, filter_count, _, tap_count = self.weights.shape
        geometry, batch_size = self.geometry, values.shape[1]
        image = values.reshape(-1, *geometry.input_shape, batch_size)
        patches = create_zeros((len(image), tap_count, *geometry.output_shape, batch_size), values)
        for tap, (outputs, inputs) in enumerate(geometry.tap_slices):
            patches[:, tap, *outputs] = image[:, *inputs]
        kernel = self.weights.reshape(group_count, filter_count, -1)
        return (kernel @ patches.reshape(group_count, kernel.shape[2], -1)).reshape(-1, batch_size)

    def _scatter_patches(self, values: Array) -> Array:
        group_count, filter_count, _, tap_count = self.weights.shape
        geometry, batch_size = self.geometry, values.shape[1]
        kernel = self.weights.reshape(group_count, filter_count, -1).swapaxes(1, 2)
        patches = kernel @ values.reshape(group_count, filter_count, -1)
        patches = patches.reshape(-1, tap_count, *geometry.output_shape, batch_size)
        image = create_zeros((len(patches), *geometry.input_shape, batch_size), values)
        for tap, (outputs, inputs) in enumerate(geometry.tap_slices):
            image[:, *inputs] += patches[:, tap, *outputs]
        return image.reshape(-1, batch_size)
