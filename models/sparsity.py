"""Structural tests that distinguish networks built from Boolean gates from trained ones."""

import numpy as np

from .classifier import Core
from .network import Network

_MAX_MEAN_FAN_IN = 32
"""The largest mean number of inputs of a first-layer neuron in a Boolean circuit."""
_MAX_INTEGER_WEIGHT = 16


def has_sparse_first_layer(model_ir: Core) -> bool:
    """Whether there is a hidden layer, and at most a quarter of its weights are nonzero."""
    if not isinstance(model_ir, Network) or len(model_ir.layers) == 1:
        return False
    return 4 * int(np.count_nonzero(model_ir.layers[0].weights)) <= model_ir.layers[0].weights.size


def has_small_integer_weights(model_ir: Core) -> bool:
    """Whether the first hidden layer has small integer weights, which make ties frequent."""
    if not isinstance(model_ir, Network) or len(model_ir.layers) == 1 or not model_ir.grid:
        return False
    first_layer = model_ir.layers[0]
    return bool(
        first_layer.abs_weights.max(initial=0) * first_layer.denominator <= _MAX_INTEGER_WEIGHT
    )


def is_boolean_circuit(model_ir: Core) -> bool:
    """Whether the first hidden layer is sparse with small integer weights, like Boolean gates."""
    if (
        not isinstance(model_ir, Network)
        or not has_sparse_first_layer(model_ir)
        or not has_small_integer_weights(model_ir)
    ):
        return False
    first_layer = model_ir.layers[0]
    return bool(np.count_nonzero(first_layer.weights) <= _MAX_MEAN_FAN_IN * len(first_layer.bias))
