"""Sliding-window operations: convolution, transposed convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.arrays import Ints
from .builder import PADDING, GraphBuilder, SymbolicTensor
from .convolution import ConvolutionGeometry
from .operations import (
    check_tensor_size,
    is_power_of_two,
    maximize_axes,
    require_constant,
)


@dataclass(frozen=True, slots=True)
class Window:
    """Each sequence has one entry per spatial axis of a (batch, channel, *space) tensor."""

    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding_before: Sequence[int]
    padding_after: Sequence[int]
    ceil_mode: bool = False
    """Whether a last window that extends past the padding is kept."""

    @property
    def spans(self) -> Ints:
        return np.multiply(np.subtract(self.size, 1), self.dilations) + 1

    def get_output_shape(self, shape: tuple[int, ...], *, transposed: bool = False) -> list[int]:
        """Return the spatial shape of the result for an input of this `shape`."""
        settings = self.size, self.strides, self.dilations, self.padding_before, self.padding_after
        if {len(setting) for setting in settings} != {len(shape) - 2} or np.min(settings[:3]) < 1:
            raise InputError(f"the window {tuple(self.size)} does not fit the shape {shape}")
        lengths, padding = np.array(shape[2:]), np.add(self.padding_before, self.padding_after)
        if transposed:
            counts = (lengths - 1) * self.strides + self.spans - padding
        else:
            excess = lengths + padding - self.spans
            counts = (-(-excess // self.strides) if self.ceil_mode else excess // self.strides) + 1
            # A window may not start in the padding at the end.
            counts -= self.ceil_mode & (
                (counts - 1) * self.strides >= lengths + self.padding_before
            )
            counts[excess < 0] = 0
        if counts.min() < 1:
            raise InputError(f"the window {tuple(self.size)} does not fit the shape {shape}")
        check_tensor_size(math.prod(counts.tolist()))
        return list(counts.tolist())

    def gather_ids(self, ids: Ints) -> Ints:
        """Return the windows as (tap, batch, channel, *space), with `PADDING` outside `ids`."""
        output_shape = self.get_output_shape(ids.shape)
        check_tensor_size(math.prod([*self.size, *ids.shape[:2], *output_shape]))
        settings = output_shape, self.size, self.strides, self.dilations, self.padding_before
        positions = ConvolutionGeometry(ids.shape[2:], *map(tuple, settings)).input_positions
        windows = np.where(positions < 0, PADDING, ids.reshape(*ids.shape[:2], -1)[..., positions])
        return np.moveaxis(windows, 2, 0).reshape(-1, *ids.shape[:2], *output_shape)


def apply_convolution(
    builder: GraphBuilder,
    x: SymbolicTensor,
    parameters: tuple[Any, Any],
    window: Window,
    group_count: int,
    *,
    transposed: bool = False,
) -> SymbolicTensor:
    """`parameters` holds the kernel, and the bias or `None`."""
    kernel, bias = parameters
    return builder.add_convolution(
        x,
        require_constant(kernel, "the kernel"),
        np.zeros(1) if bias is None else require_constant(bias, "the bias"),
        output_shape=window.get_output_shape(x.shape, transposed=transposed),
        strides=window.strides,
        dilations=window.dilations,
        padding=window.padding_before,
        group_count=group_count,
        transposed=transposed,
    )


def apply_average_pool(
    builder: GraphBuilder, x: SymbolicTensor, window: Window, *, count_padding: bool
) -> SymbolicTensor:
    ids = window.gather_ids(x.ids)
    counts = np.ones((), np.int64)
    for axis, length in enumerate(x.shape[2:]):
        before, after = window.padding_before[axis], window.padding_after[axis]
        starts = np.arange(ids.shape[3 + axis]) * window.strides[axis] - before
        taps = starts[:, None] + np.arange(window.size[axis]) * window.dilations[axis]
        is_counted = taps < length + after if count_padding else (taps >= 0) & (taps < length)
        counts = np.multiply.outer(counts, is_counted.sum(axis=1))
    if not counts.all():
        raise InputError("a window holds only padding")
    return builder.add_gather(
        ids, 1 / counts[None, None, None], np.zeros(()), rounded=not is_power_of_two(counts)
    )


def apply_max_pool(builder: GraphBuilder, x: SymbolicTensor, window: Window) -> SymbolicTensor:
    ids = window.gather_ids(x.ids)
    ids = np.where(ids == PADDING, ids.max(axis=0), ids)  # repeating a value keeps the maximum
    if (ids == PADDING).any():
        raise InputError("a window holds only padding")
    return maximize_axes(builder, SymbolicTensor(ids), [0], keep=False)
