"""Transformations that add inputs or outputs to a dense network."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..runtime.arrays import Exact, Floats
from .cells import Cells
from .network import Layer, Network


def append_input_outputs(network: Network, columns: Sequence[int]) -> Network:
    """Append the input `columns` to the outputs."""
    if not columns:
        return network
    layers, selection_matrix = [], np.zeros((network.n_columns, len(columns)))
    selection_matrix[list(columns), np.arange(len(columns))] = 1
    for depth, layer in enumerate(network.layers):
        layers.append(
            _append_passthrough_neurons(layer, len(columns))
            if depth
            else _append_linear_neurons(layer, selection_matrix)
        )
    return replace(network, layers=tuple(layers))


def append_preactivation_outputs(network: Network) -> Network:
    """Append to the outputs each hidden neuron's value before its ReLU, latest layer first."""
    layers, passthrough_count = [], 0
    for layer in network.layers[:-1]:
        weights, bias = layer.exact_parameters
        layers.append(
            _append_passthrough_neurons(
                _append_linear_neurons(layer, weights, bias), passthrough_count
            )
        )
        passthrough_count += len(bias)
    return replace(
        network,
        layers=(*layers, _append_passthrough_neurons(network.layers[-1], passthrough_count)),
    )


def append_input_feature(network: Network, weights: Floats | Exact) -> Network:
    """Append a real feature that has `weights` in the first layer."""
    cells, (first_layer, *later_layers) = network.cells, network.layers
    extended_cells = Cells(
        np.r_[cells.start, len(cells) + 1],
        np.r_[cells.low, -np.inf],
        np.r_[cells.high, np.inf],
        np.r_[cells.integral, False],
    )
    if first_layer.exact is None and np.array_equal(floats := weights.astype(np.float64), weights):
        weights = floats
    extended_layer = Layer.from_arrays(
        _concatenate_exact(first_layer.exact_parameters[0], weights[None]),
        first_layer.exact_parameters[1],
        first_layer.relu_mask,
    )
    flags, values = np.r_[network.flag_column, -1], np.r_[network.value_column, network.n_columns]
    mask = None if network.cancelled_mask is None else np.r_[network.cancelled_mask, False]
    layers = extended_layer, *later_layers
    return Network(extended_cells, flags, values, layers, cancelled_mask=mask)


def _append_passthrough_neurons(layer: Layer, count: int) -> Layer:
    """Append `count` inputs, and as many linear neurons that copy them."""
    weights, bias = layer.exact_parameters
    extended_layer = Layer.from_arrays(
        _concatenate_exact(weights, np.zeros((count, len(bias)))), bias, layer.relu_mask
    )
    return _append_linear_neurons(
        extended_layer, np.eye(len(weights) + count, count, -len(weights))
    )


def _append_linear_neurons(
    layer: Layer, weights: Floats | Exact, bias: Floats | Exact | None = None
) -> Layer:
    """Append neurons without a ReLU."""
    zeros, (layer_weights, layer_bias) = np.zeros(weights.shape[1]), layer.exact_parameters
    biases = _concatenate_exact(layer_bias, zeros if bias is None else bias)
    return Layer.from_arrays(
        _concatenate_exact(layer_weights, weights, 1), biases, np.r_[layer.relu_mask, zeros > 0]
    )


def _concatenate_exact(first: Floats | Exact, second: Floats | Exact, axis: int = 0) -> Any:
    """The result is exact if either part is."""
    return np.concatenate([first, second], axis)
