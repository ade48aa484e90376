"""Perceptrons and ReLU networks, with exact evaluation."""

from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.arrays import Exact, Floats, Ints
from ..classifier import Classifier
from ..decision import Argmax
from ..encoding import build_network
from ..exact import to_exact_array, to_fractions
from ..features import FeatureSpace
from ..link import IDENTITY
from ..network import Layer, Network
from ..response import Response
from .base import NativeModel
from .storage import serialize_numbers

MAX_MAGNITUDE = 1e150
"""Beyond this, floating-point bounds in a search could overflow."""


class MLP(NativeModel):
    """Layers `x @ weights[i] + biases[i]` with a ReLU between them.

    With one output the class is 1 if that is >= 0, and else 0. With more, the first largest wins.
    """

    def __init__(self, weights: Any, biases: Any) -> None:
        try:
            weights, biases = list(weights), list(biases)
        except TypeError:
            raise InputError("weights and biases must be lists with one array per layer") from None
        if not weights or len(weights) != len(biases):
            raise InputError(
                "a network needs at least one layer and one bias vector for each, "
                f"but has {len(weights)} weight matrices and {len(biases)} bias vectors"
            )
        self.weights = [
            to_exact_array(w, f"the weights of layer {i}") for i, w in enumerate(weights)
        ]
        self.biases = [to_exact_array(b, f"the biases of layer {i}") for i, b in enumerate(biases)]
        _check_shapes(self.weights, self.biases)
        self._build_network(self.weights, self.biases)

    def _build_network(self, weights: list[Floats | Exact], biases: list[Floats | Exact]) -> None:
        self.n_features = len(weights[0])
        layers, self._has_scaled_outputs = _build_layers(weights, biases)
        self.network = Network.from_layers(layers, np.zeros(self.n_features, bool))

    def __repr__(self) -> str:
        widths = [self.n_features, *(len(layer.bias) for layer in self.network.layers)]
        return f"<{type(self).__name__} {'-'.join(map(str, widths))}>"

    def serialize(self) -> dict[str, Any]:
        return {
            "type": "mlp",
            "weights": serialize_numbers([w.tolist() for w in self.weights]),
            "biases": serialize_numbers([b.tolist() for b in self.biases]),
        }

    def lower(self, space: FeatureSpace) -> Classifier:
        core = build_network(self.network.layers, space)
        classes, prediction = tuple(range(max(2, core.n_outputs))), None
        if core.n_outputs == 1 and not self._has_scaled_outputs:
            prediction = Response(IDENTITY, partial(_compute_exact_predictions, core))
        predict = partial(classify_exactly, core)
        return Classifier(space, core, classes, predict, prediction=prediction)

    def _predict_rows(self, rows: Floats | Exact) -> list[Any]:
        if rows.dtype == object:
            return [_classify_exact_scores(self.network.compute_exact_outputs(row)) for row in rows]
        return list(classify_exactly(self.network, np.asarray(rows, np.float64)).tolist())


class Perceptron(MLP):
    """Class 1 if `weights · x + bias >= 0`, and else 0."""

    def __init__(self, weights: Any, bias: Any) -> None:
        vector, offset = (
            to_exact_array(weights, "the weights"),
            to_exact_array(bias, "the bias values"),
        )
        if vector.ndim != 1 or offset.size != 1:
            raise InputError(
                "a perceptron takes a vector of weights and one bias, "
                f"not the shapes {vector.shape} and {offset.shape}"
            )
        self.weights, self.bias = vector, offset.item()  # type: ignore[assignment]
        self._build_network([vector[:, None]], [offset.reshape(1)])

    def serialize(self) -> dict[str, Any]:
        weights, bias = serialize_numbers([np.asarray(self.weights).tolist(), self.bias])
        return {"type": "perceptron", "weights": weights, "bias": bias}


def classify_exactly(network: Network, points: Floats) -> Ints:
    """Classify in floats, and again in rational arithmetic where rounding could matter."""
    with np.errstate(over="ignore", invalid="ignore"):
        classes, margins = Argmax().decide(*network.compute_scores(points))
    for row in np.flatnonzero(~(margins > 0)):
        classes[row] = _classify_exact_scores(network.compute_exact_scores(points[row]))
    return classes


def _compute_exact_predictions(network: Network, points: Floats) -> Exact:
    return np.array([network.compute_exact_scores(point)[0] for point in points], dtype=object)


def _classify_exact_scores(scores: list[Fraction]) -> int:
    return int(scores[0] >= 0) if len(scores) == 1 else scores.index(max(scores))


def _check_shapes(weights: list[Floats | Exact], biases: list[Floats | Exact]) -> None:
    for i, (w, b) in enumerate(zip(weights, biases, strict=True)):
        if w.ndim != 2:
            raise InputError(f"weights[{i}] must have the shape (inputs, outputs), not {w.shape}")
        if b.shape != w.shape[1:]:
            raise InputError(
                f"biases[{i}] has shape {b.shape}, but weights[{i}] has {w.shape[1]} outputs"
            )
        if i and len(w) != len(biases[i - 1]):
            raise InputError(
                f"weights[{i}] has shape {w.shape}, "
                f"but the layer before it has {len(biases[i - 1])} outputs"
            )
    if not len(biases[-1]):
        raise InputError("the last layer has the wrong shape: it has no output")


def _build_layers(
    weights: list[Floats | Exact], biases: list[Floats | Exact]
) -> tuple[tuple[Layer, ...], bool]:
    """Return the layers, and whether the outputs had to be scaled down."""
    layers, max_magnitude = [], Fraction(1)
    for i, (w, b) in enumerate(zip(weights, biases, strict=True)):
        hidden = i < len(weights) - 1
        largest = Fraction(max(np.abs(w).max(initial=0), np.abs(b).max(initial=0), 1))
        max_magnitude *= largest
        if max_magnitude > MAX_MAGNITUDE:
            if hidden:
                raise InputError(
                    f"the weights up to layer {i} multiply to more than the limit of "
                    f"{MAX_MAGNITUDE:g}; scale them down"
                )
            # Scaling the outputs keeps the class, and lets a knapsack have sizes of any length.
            scale = 1 << int(largest).bit_length()
            w, b = to_fractions(w) / scale, to_fractions(b) / scale
        layers.append(Layer.from_arrays(w, b, hidden))
    return tuple(layers), max_magnitude > MAX_MAGNITUDE
