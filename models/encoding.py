"""Connects a network over a vector of numbers to the cells of a feature space."""

import numpy as np

from ..errors import InputError
from .cells import Cells
from .exact import to_exact_array, to_exact_number, to_fractions
from .features import FeatureSpace
from .network import Layer, Network


def build_network(layers: tuple[Layer, ...], space: FeatureSpace) -> Network:
    """Return a network with one input per feature. An enumerated feature inputs its label."""
    if space.domain.missing.any():
        name = space.get_names(space.domain.missing)[0]
        raise InputError(f"feature {name!r} has missing values (NaN), which a network cannot take")
    if not space.labels:
        return Network.from_layers(layers, space.integral)
    sizes = np.ones(len(space), np.int64)
    sizes[list(space.labels)] = [len(values) for values in space.labels.values()]
    start = np.concatenate([[0], np.cumsum(sizes)])
    feature_index = np.repeat(np.arange(len(space)), sizes)
    is_enumerated, column = space.enumerated_mask[feature_index], np.arange(len(feature_index))
    factor = np.ones(len(feature_index), dtype=object)
    for feature, values in space.labels.items():
        description = f"the values of feature {space.names[feature]!r}"
        factor[start[feature] : start[feature + 1]] = [
            to_exact_number(v, description) for v in values
        ]
    weights, bias = layers[0].exact_parameters
    products = to_fractions(weights[feature_index]) * factor[:, None]
    first = Layer.from_arrays(to_exact_array(products, "the weights"), bias, layers[0].relu_mask)
    code = column - start[feature_index]
    cells = Cells(
        start,
        np.where(is_enumerated, code, -np.inf),
        np.where(is_enumerated, code, np.inf),
        space.integral,
    )
    flags, values_at = np.where(is_enumerated, column, -1), np.where(is_enumerated, -1, column)
    return Network(cells, flags, values_at, (first, *layers[1:]))
