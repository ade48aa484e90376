"""The neutral form of every piecewise-linear model: linear classifiers and ReLU networks."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np

from ..runtime.arrays import Bools, Exact, Floats, Ints
from .cells import Cells
from .exact import ROUNDOFF, UNDERFLOW, find_common_denominator, scale_to_integers, to_fractions
from .features import Point, Region


@dataclass(frozen=True, eq=False)
class Layer:
    """`inputs @ weights + bias`, then a ReLU on the neurons in `relu_mask`.

    The other neurons are linear, which represents outputs and skip connections.
    """

    weights: Floats
    bias: Floats
    relu_mask: Bools
    exact: tuple[Exact, Exact] | None = None
    """The rational weights and bias, if the floats are rounded."""

    @classmethod
    def from_arrays(
        cls, weights: Floats | Exact, bias: Floats | Exact, relu_mask: Bools | bool
    ) -> Layer:
        """Build a layer from floats, or from integers and Fractions."""
        mask = np.broadcast_to(relu_mask, bias.shape).copy()
        rounded = weights.dtype == object or bias.dtype == object
        exact = (to_fractions(weights), to_fractions(bias)) if rounded else None
        floats = np.ascontiguousarray(weights, np.float64), np.ascontiguousarray(bias, np.float64)
        return cls(*floats, mask, exact)

    @property
    def exact_parameters(self) -> tuple[Floats | Exact, Floats | Exact]:
        """The weights and bias without rounding."""
        return self.exact or (self.weights, self.bias)

    @cached_property
    def denominator(self) -> int:
        return math.lcm(*map(find_common_denominator, self.exact_parameters))

    @cached_property
    def scaled_parameters(self) -> tuple[Exact, Exact]:
        """`exact_parameters` times `denominator`."""
        weights, bias = self.exact_parameters
        return scale_to_integers(weights, self.denominator), scale_to_integers(
            bias, self.denominator
        )

    @cached_property
    def abs_weights(self) -> Floats:
        return np.abs(self.weights)


@dataclass(frozen=True, eq=False)
class ColumnEncoding(ABC):
    """A network's input columns, which the features fill cell by cell.

    While a feature lies in cell `c`, column `flag_column[c]` holds 1 and column `value_column[c]`
    holds the feature's value; otherwise they hold 0. An index of -1 means no such column, and no
    column serves two cells. So a plain number is one cell with a value column, a category or bin
    is a cell with a flag column, and all preprocessing is folded into the first layer.
    """

    cells: Cells
    flag_column: Ints
    value_column: Ints

    @property
    @abstractmethod
    def n_columns(self) -> int: ...

    @cached_property
    def has_identity_encoding(self) -> bool:
        n = self.cells.n_features
        return self.n_columns == n and np.array_equal(self.value_column, np.arange(n))

    def encode_points(self, points: Floats) -> Floats:
        """Return the input columns for rows of points."""
        if self.has_identity_encoding:
            return points
        cell = self.cells.locate(points)
        columns = np.zeros((len(points), self.n_columns + 1))  # the last one absorbs index -1
        np.put_along_axis(columns, self.flag_column[cell], 1.0, axis=1)
        np.put_along_axis(columns, self.value_column[cell], points, axis=1)
        return columns[:, :-1]

    def bound_columns(self, region: Region) -> tuple[Floats, Floats]:
        """Bound each input column over `region`."""
        is_feasible, cell_low, cell_high = self.cells.clip(region)
        is_only_cell = np.bincount(self.cells.feature, is_feasible)[self.cells.feature] == 1
        low, high = np.zeros((2, self.n_columns + 1))  # the last column absorbs index -1
        high[self.flag_column[is_feasible]] = 1
        columns = self.value_column[is_feasible]
        low[columns] = np.where(is_only_cell, cell_low, np.minimum(cell_low, 0))[is_feasible]
        high[columns] = np.where(is_only_cell, cell_high, np.maximum(cell_high, 0))[is_feasible]
        return low[:-1], high[:-1]


@dataclass(frozen=True, eq=False)
class Network(ColumnEncoding):
    """Dense layers over the input columns."""

    layers: tuple[Layer, ...]
    unfolded_mask: Bools | None = field(default=None, kw_only=True)
    """The features for which folding summed no terms of opposite signs, so that the signs of the
    weights are those of the operations that the user's model rounds."""
    cancelled_mask: Bools | None = field(default=None, kw_only=True)
    """Features on which `Goal.accepts` may depend even if their folded weights are all 0."""
    is_relaxation: bool = field(default=False, kw_only=True)
    """Whether it replaces nonlinear preprocessing by line segments, within a wide tolerance."""

    @classmethod
    def from_layers(cls, layers: tuple[Layer, ...], integral: Bools) -> Network:
        """A network whose input columns are the features themselves."""
        n = len(integral)
        return cls(Cells.create_unbounded(integral), np.full(n, -1), np.arange(n), layers)

    @property
    def n_columns(self) -> int:
        return len(self.layers[0].weights)

    @property
    def n_outputs(self) -> int:
        return len(self.layers[-1].bias)

    @cached_property
    def read_column_mask(self) -> Bools:
        """The columns on which the model can depend, followed by `False` for index -1."""
        mask = np.append((self.layers[0].exact_parameters[0] != 0).any(axis=1), False)
        if self.cancelled_mask is not None:
            cells = self.cancelled_mask[self.cells.feature]
            mask[self.flag_column[cells]] = mask[self.value_column[cells]] = True
            mask[-1] = False
        return mask

    @cached_property
    def grid(self) -> float:
        """A number of which every output is an integer multiple, or 0 if it is below 2**-50."""
        if not self.cells.integral[self.cells.feature[self.value_column >= 0]].all():
            return 0.0
        # A sample rules out most trained networks without a pass over all weights.
        samples = (layer.exact_parameters[0].flat[:256] for layer in self.layers)
        if math.prod(map(find_common_denominator, samples)) >= 2**50:
            return 0.0
        denominator = math.prod(layer.denominator for layer in self.layers)
        return 1 / denominator if denominator < 2**50 else 0.0

    def compute_scores(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the outputs for rows of points, and a bound on the rounding error of each."""
        values = self.encode_points(points)
        magnitude, operation_count = np.abs(values), 0
        for layer in self.layers:
            values = values @ layer.weights + layer.bias
            np.maximum(values, 0, out=values, where=layer.relu_mask)
            magnitude = magnitude @ layer.abs_weights + (np.abs(layer.bias) + UNDERFLOW)
            operation_count += len(layer.weights) + 3
        return values, magnitude * (operation_count * ROUNDOFF) + UNDERFLOW

    def bound_scores(self, region: Region) -> tuple[Floats, Floats]:
        """Bound each output over a region by interval arithmetic."""
        low, high = self.bound_columns(region)
        for layer in self.layers:
            magnitude = np.maximum(-low, high) @ layer.abs_weights + np.abs(layer.bias)
            center = (low + high) / 2 @ layer.weights + layer.bias
            radius = (high - low) / 2 @ layer.abs_weights + (len(low) + 4) * ROUNDOFF * magnitude
            minimum = np.where(layer.relu_mask, 0, -np.inf)
            low, high = np.maximum(center - radius, minimum), np.maximum(center + radius, minimum)
        return low, high

    def compute_exact_scores(self, point: Point) -> list[Fraction]:
        return self.compute_exact_outputs(self.encode_points(point[None])[0])

    def compute_exact_outputs(self, columns: Floats | Exact) -> list[Fraction]:
        scale = find_common_denominator(columns)
        values = scale_to_integers(columns, scale)
        for layer in self.layers:
            weights, bias = layer.scaled_parameters
            used = np.flatnonzero(values)
            values = values[used] @ weights[used] + bias * scale
            values[layer.relu_mask & (values < 0)] = 0
            scale *= layer.denominator
        return [Fraction(value, scale) for value in values]
