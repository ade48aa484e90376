"""scikit-learn's multilayer perceptrons."""

from typing import Any

import numpy as np

from ...models.graph.smooth import Sigmoid, Tanh
from ...models.link import IDENTITY, Link, make_exp, make_sigmoid
from ...models.network import Layer
from ...runtime.arrays import Ints
from ..estimators.adapter import PREDICTION, PROBABILITY
from ..estimators.network_lowering import NetworkAdapter, make_layer
from ..tabular.values import get_float_dtype, is_sparse_matrix

_ACTIVATIONS = {"relu": None, "identity": None, "tanh": Tanh(), "logistic": Sigmoid()}


class MLPAdapter(NetworkAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.has_link = bool(self.classes)
        if len(getattr(model, "coefs_", ())) > 1:
            self.activation = _ACTIVATIONS.get(model.activation)

    def check_supported(self) -> None:
        model = self.model
        if model.activation not in _ACTIVATIONS and len(model.coefs_) > 1:
            option = f"with activation={model.activation!r}"
            raise self.make_unsupported_error(option, f"use one of {list(_ACTIVATIONS)}")
        if model.out_activation_ != "softmax" and model.n_outputs_ > 1:
            raise self.make_multioutput_error()

    @property
    def n_features(self) -> int:
        return len(self.model.coefs_[0])

    def read_layers(self) -> list[Layer]:
        *hidden, last = zip(self.model.coefs_, self.model.intercepts_, strict=True)
        has_relu = self.model.activation == "relu"
        return [*(make_layer(*pair, has_relu) for pair in hidden), make_layer(*last)]

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return get_float_dtype(table, self.model.coefs_[0].dtype)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        if self.classes:
            return {PROBABILITY: make_sigmoid(dtype)}
        return {PREDICTION: make_exp(dtype) if self.model.out_activation_ == "exp" else IDENTITY}

    def predict(self, model: Any, table: Any) -> Ints:
        if model is not self.model or "predict" in vars(model) or len(model.classes_) < 2:
            return super().predict(model, table)
        numbers = table if is_sparse_matrix(table) else np.asarray(table)
        if numbers.dtype.kind not in "biuf" or not np.isfinite(numbers.sum()):
            return super().predict(model, table)
        # `predict` without its input validation and label lookup, which take most of its time.
        outputs = model._forward_pass_fast(numbers, check_input=False)
        indices: Ints = (
            outputs.argmax(axis=1) if model.n_outputs_ > 1 else 1 * (outputs[:, 0] > 0.5)
        )
        return indices
