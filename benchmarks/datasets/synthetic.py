"""Models of many architectures, trained on synthetic binary data of any width."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

from ...runtime.arrays import Floats
from .networks import TrainedModel


def _make_network(*hidden: int) -> MLPClassifier:
    return MLPClassifier(hidden, max_iter=100)


def _prune_weights(weights: list[Floats], biases: list[Floats]) -> None:
    for layer in weights:
        layer[np.abs(layer) < np.quantile(np.abs(layer), 0.7)] = 0


def _quantise_weights(weights: list[Floats], biases: list[Floats]) -> None:
    for numbers in weights + biases:
        numbers[:] = np.round(numbers * 8) / 8


def _rescale_neurons(weights: list[Floats], biases: list[Floats]) -> None:
    """Scale neurons up and their outgoing weights down, which leaves the function as it is."""
    scales = np.logspace(-5, 5, len(biases[0]))
    weights[0] *= scales
    biases[0] *= scales
    weights[1] /= scales[:, None]


ESTIMATORS: dict[str, Callable[[], Any]] = {
    "tree": DecisionTreeClassifier,
    "linear": LogisticRegression,
    "forest": lambda: RandomForestClassifier(30, max_depth=6),
    "boosted": lambda: HistGradientBoostingClassifier(max_iter=30, max_depth=4),
    "network": lambda: _make_network(20, 10),
    "deep and narrow": lambda: _make_network(*[8] * 6),
    "wide and shallow": lambda: _make_network(128),
    "pruned": lambda: _make_network(24, 12),
    "quantised": lambda: _make_network(24, 12),
    "badly scaled": lambda: _make_network(24, 12),
    "imbalanced": lambda: _make_network(24),
    "ten classes": lambda: _make_network(24),
}
_WEIGHT_TRANSFORMS = {
    "pruned": _prune_weights,
    "quantised": _quantise_weights,
    "badly scaled": _rescale_neurons,
}


def train_synthetic_model(name: str, n_features: int, seed: int) -> TrainedModel:
    inputs, classes = make_classification(
        1600,
        n_features,
        n_informative=max(6, min(n_features // 2, 20)),
        n_classes=10 if name == "ten classes" else 2,
        weights=[0.95] if name == "imbalanced" else None,
        random_state=seed,
    )
    bits = (inputs > 0).astype(np.int64)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = ESTIMATORS[name]().set_params(random_state=seed).fit(bits[100:], classes[100:])
    if name in _WEIGHT_TRANSFORMS:
        _WEIGHT_TRANSFORMS[name](model.coefs_, model.intercepts_)
    return TrainedModel(model, bits[:100])
