"""Lagrangian upper bounds on a ReLU network, with a rounding allowance or in exact arithmetic.

With a multiplier v on each equation z = W h + b, a linear function of the outputs splits into one
term per neuron, max(c relu(z) - v z) over [low, high], and a linear function of the inputs. The
default v is CROWN's (Zhang et al., 2018), and it also yields the intervals [low, high].
"""

from typing import Any, NamedTuple

import numpy as np

from ..models.exact import ROUNDOFF, UNDERFLOW, to_fractions
from ..models.network import Layer, Network
from ..models.relevance import get_relevant_features
from ..runtime.arrays import Bools, Floats
from .boxes import BoxBatch


class NeuronBounds(NamedTuple):
    low: Any
    high: Any
    upper_slope: Any
    lower_slope: Any
    upper_intercept: Any


class NetworkBounder:
    def __init__(self, network: Network, *, exact: bool = False) -> None:
        self.network, self.exact, self.layers = network, exact, network.layers
        if self.layers[-1].relu_mask.any():
            identity = np.eye(network.n_outputs), np.zeros(network.n_outputs)
            self.layers += (Layer.from_arrays(*identity, False),)
        self.parameters: list[Any] = [
            [*map(to_fractions, layer.exact_parameters)] if exact else [layer.weights, layer.bias]
            for layer in self.layers
        ]
        self.offsets = np.cumsum([0, *(len(layer.bias) for layer in self.layers[:-1])])
        self.multiplier_count = int(self.offsets[-1])
        self.relu_mask = np.concatenate([layer.relu_mask for layer in self.layers])
        width = max(len(layer.bias) for layer in self.layers)
        self.size = 2 * width * max(width, network.n_columns, len(network.cells))
        operation_count = self.multiplier_count + network.n_outputs + network.n_columns
        operation_count += network.cells.n_features + 16
        self.relative_error = 0 if exact else 4 * operation_count * ROUNDOFF

    def bind(self, boxes: BoxBatch) -> NetworkRelaxation:
        return NetworkRelaxation(self, boxes.to_exact() if self.exact else boxes)

    def is_constant(self, boxes: BoxBatch) -> Bools:
        """Return whether every input column that has a nonzero weight is constant on each box."""
        cells = self.network.cells
        varies = (self.network.value_column >= 0) & (boxes.cell_low < boxes.cell_high)
        counts = np.add.reduceat(boxes.is_live * (1 + varies), cells.start[:-1], axis=1)
        is_constant: Bools = (counts[:, get_relevant_features(self.network)] == 1).all(axis=1)
        return is_constant


class NetworkRelaxation:
    """The interval of every hidden neuron, on a batch of subdomains."""

    def __init__(self, bounder: NetworkBounder, boxes: BoxBatch) -> None:
        self.bounder, self.boxes, network = bounder, boxes, bounder.network
        self.is_empty, batch_size = boxes.is_empty.copy(), len(boxes.is_empty)
        self.phases = np.zeros((batch_size, bounder.multiplier_count), np.int8)
        for row, subdomain in enumerate(boxes.subdomains):
            for neuron, is_active in subdomain.phases:
                self.phases[row, neuron] = 1 if is_active else -1
        self._anchor_cells = network.cells.locate(boxes.nearest_points)
        anchors = np.nan_to_num(boxes.nearest_points)
        self._anchors = to_fractions(anchors) if bounder.exact else anchors
        magnitude = np.zeros((batch_size, network.n_columns + 1), boxes.cell_low.dtype)
        magnitude[:, network.flag_column] = 1
        magnitude[:, network.value_column] = np.maximum(-boxes.cell_low, boxes.cell_high)
        magnitude = magnitude[:, :-1]
        self.neurons: list[NeuronBounds] = []
        self._magnitudes: list[Any] = []
        for depth, layer in enumerate(bounder.layers):
            # The added constant covers products that underflow, weighted like other errors.
            floats = magnitude.astype(float) + UNDERFLOW**0.5
            self._magnitudes.append(floats @ layer.abs_weights + abs(layer.bias) + UNDERFLOW**0.5)
            if depth < len(bounder.layers) - 1:
                self.neurons.append(self._bound_layer(depth))
                low, high = self.neurons[-1][:2]
                magnitude = np.maximum(np.where(layer.relu_mask, 0, -low), high)

    def _bound_layer(self, depth: int) -> NeuronBounds:
        relu_mask, offset = self.bounder.layers[depth].relu_mask, self.bounder.offsets[depth]
        width = len(relu_mask)
        weights, bias = self.bounder.parameters[depth]
        coefficients = np.concatenate([weights.T, -weights.T])[None]
        scale = np.tile(self._magnitudes[depth], 2)
        bounds = self._backsubstitute_layers(
            depth, coefficients, np.concatenate([bias, -bias]), scale
        )
        high, low = bounds[:, :width], -bounds[:, width:]
        phases = self.phases[:, offset : offset + width]
        low = np.where(phases > 0, np.maximum(low, 0), low)
        high = np.where(phases < 0, np.minimum(high, 0), high)
        self.is_empty |= (low > high).any(axis=1)
        is_linear, is_unstable = ~relu_mask | (low >= 0), relu_mask & (low < 0) & (high > 0)
        chord = high / np.where(is_unstable, high - low, np.maximum(abs(high), 1) + abs(bias) + 1)
        return NeuronBounds(
            low,
            high,
            np.where(is_unstable, chord, is_linear * 1),
            np.where(is_unstable, high > -low, is_linear) * 1,
            np.where(is_unstable, -low * chord, 0),
        )

    def bound_scores(
        self, weights: Any, abs_weights: Floats, multipliers: Floats | None = None
    ) -> Any:
        """Bound `weights @ scores` above, for `weights` of shape (batch, function, score).

        `abs_weights` bounds the terms from which `weights` was summed. `multipliers` has one row
        per subdomain, with NaN for the default.
        """
        last_weights, bias = self.bounder.parameters[-1]
        scale = _multiply_rows(abs_weights, self._magnitudes[-1])
        bounds = self._backsubstitute_layers(
            len(self.neurons), weights @ last_weights.T, weights @ bias, scale, multipliers
        )
        return np.where(self.is_empty[:, None], -np.inf, bounds)

    def _backsubstitute_layers(
        self, depth: int, coefficients: Any, total: Any, scale: Any, multipliers: Any = None
    ) -> Any:
        """Bound `coefficients @ (inputs of layer depth) + total`. `scale` sums all magnitudes."""
        bounder = self.bounder
        for index in reversed(range(depth)):
            neurons, (weights, bias) = self.neurons[index], bounder.parameters[index]
            positive = np.maximum(coefficients, 0)
            duals = coefficients * neurons.lower_slope[:, None]
            duals = duals + positive * (neurons.upper_slope - neurons.lower_slope)[:, None]
            magnitudes = abs(coefficients)
            if multipliers is None:
                total = total + _multiply_rows(positive, neurons.upper_intercept)
            else:
                layer_multipliers = multipliers[
                    :, None, bounder.offsets[index] : bounder.offsets[index + 1]
                ]
                values = (
                    to_fractions(np.nan_to_num(layer_multipliers))
                    if bounder.exact
                    else layer_multipliers
                )
                duals = np.where(np.isnan(layer_multipliers), duals, values)
                total = total + self._maximize_neuron_terms(index, coefficients, duals)
                magnitudes = magnitudes + abs(duals)
            scale = scale + _multiply_rows(magnitudes, self._magnitudes[index])
            flat = duals.reshape(-1, len(bias))
            total = total + (flat @ bias).reshape(duals.shape[:2])
            coefficients = (flat @ weights.T).reshape(*duals.shape[:2], -1)
        self.input_coefficients = coefficients
        total = total + self._maximize_inputs(coefficients)
        if bounder.exact:
            return total
        # After an overflow nothing is known, and a comparison with NaN could read as stable.
        bounds = total + bounder.relative_error * scale + UNDERFLOW
        return np.where(np.isfinite(bounds), bounds, np.inf)

    def _maximize_neuron_terms(self, index: int, coefficients: Any, duals: Any) -> Any:
        """A piecewise-linear term has its maximum at an endpoint or at the breakpoint 0."""
        low, high = self.neurons[index].low[:, None], self.neurons[index].high[:, None]
        relu_mask = self.bounder.layers[index].relu_mask
        terms = [
            coefficients * np.where(relu_mask, np.maximum(z, 0), z) - duals * z
            for z in (low, high, np.minimum(np.maximum(low, 0), high))
        ]
        return np.maximum.reduce(terms).sum(axis=2)

    def _maximize_inputs(self, coefficients: Any) -> Any:
        network, boxes = self.bounder.network, self.boxes
        slopes, flags = coefficients, np.zeros_like(coefficients[..., :1])
        if not network.has_identity_encoding:
            padded = np.concatenate([coefficients, flags], axis=2)  # index -1 reads 0
            slopes, flags = padded[..., network.value_column], padded[..., network.flag_column]
        maxima = flags + np.maximum(
            slopes * boxes.cell_low[:, None], slopes * boxes.cell_high[:, None]
        )
        anchor_values = None
        if boxes.pending_costs is not None:
            slopes, flags = (
                np.take_along_axis(np.broadcast_to(a, maxima.shape), self._anchor_cells[:, None], 2)
                for a in (slopes, flags)
            )
            anchor_values = flags + slopes * self._anchors[:, None]
        return boxes.maximize_sum(maxima, anchor_values)


def _multiply_rows(matrices: Any, vectors: Any) -> Any:
    return (matrices @ vectors[..., None])[..., 0]
