"""The product of two networks. A neuron that is the same in both is computed once."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.arrays import Ints
from ...runtime.clock import Deadline
from ..cells import Cells
from ..network import Layer, Network
from .cells import FactorMapping


def join_networks(
    cells: Cells, parts: list[tuple[Network, FactorMapping]], deadline: Deadline
) -> Network:
    # For each part, its own flag and value column for each of the product's cells.
    factor_columns = [
        np.where(
            mapping.source_cells < 0,
            -1,
            np.array([part.flag_column, part.value_column])[:, mapping.source_cells],
        )
        for part, mapping in parts
    ]
    used = np.max(factor_columns, axis=0) >= 0
    columns = np.where(used, np.cumsum(used).reshape(used.shape) - 1, -1)
    input_indices, layers = [indices[used] for indices in factor_columns], []
    depth = max(len(part.layers) for part, _ in parts)
    for level in range(depth):
        pair = [_get_layer(part, level) for part, _ in parts]
        layer, input_indices = _join_layers(pair, input_indices, deadline, merge=level < depth - 1)
        layers.append(layer)
    cancelled_mask = np.zeros(cells.n_features, bool)
    for part, mapping in parts:
        if part.cancelled_mask is not None:
            is_cancelled = np.append(part.cancelled_mask[part.cells.feature], False)
            cancelled_mask[cells.feature[is_cancelled[mapping.source_cells]]] = True
    return Network(cells, columns[0], columns[1], tuple(layers), cancelled_mask=cancelled_mask)


def _get_layer(network: Network, level: int) -> Layer:
    if level < len(network.layers):
        return network.layers[level]
    return Layer.from_arrays(np.eye(network.n_outputs), np.zeros(network.n_outputs), False)


def _join_layers(
    pair: list[Layer], input_indices: list[Ints], deadline: Deadline, *, merge: bool
) -> tuple[Layer, list[Ints]]:
    """`input_indices` gives, for each joint input, the input of each layer that it is, or -1."""
    first, second = (
        _stack_parameters(layer, rows) for layer, rows in zip(pair, input_indices, strict=True)
    )
    neurons_by_parameters: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for neuron in range(first.shape[1] if merge else 0):
        deadline.raise_if_expired()
        neurons_by_parameters[tuple(first[:, neuron].tolist())].append(neuron)
    in_second, unmatched = np.full(first.shape[1], -1), []
    for neuron in range(second.shape[1]):
        deadline.raise_if_expired()
        if matches := neurons_by_parameters.get(tuple(second[:, neuron].tolist())):
            in_second[matches.pop(0)] = neuron
        else:
            unmatched.append(neuron)
    table = np.hstack([first, second[:, unmatched]])
    in_first = np.r_[np.arange(first.shape[1]), np.full(len(unmatched), -1)]
    layer = Layer.from_arrays(table[:-2], table[-2], table[-1] == 1)
    return layer, [in_first, np.r_[in_second, np.array(unmatched, np.int64)]]


def _stack_parameters(layer: Layer, rows: Ints) -> NDArray[Any]:
    """One column per neuron: its weights on the joint inputs, its bias, and 1 for a ReLU."""
    weights, bias = layer.exact_parameters
    padded = np.vstack([weights, np.zeros(len(bias))])  # index -1 reads the zeros
    return np.vstack([padded[rows], bias, layer.relu_mask.astype(np.float64)])
