"""The operators of the domain `ai.onnx.ml` that are affine, or that produce a class label."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import UnsupportedError
from ...models.graph import operations
from ...models.graph.builder import SymbolicTensor, to_finite_floats
from ...models.graph.heads import Head, OutputActivation
from .node import OnnxNode, Value
from .shape_operators import Translation, translate_gather


def _translate_scaler(node: OnnxNode) -> Value:
    offset = to_finite_floats(node.get_attribute("offset", 0.0))
    centered = operations.add_tensors(node.tracer, node.get_symbolic(), offset, -1.0)
    scale = to_finite_floats(node.get_attribute("scale", 1.0))
    return operations.multiply_tensors(node.tracer, centered, scale)


def _read_linear_parameters(node: OnnxNode) -> np.ndarray:
    """Return one row per score: its coefficients, and then its intercept."""
    coefficients = to_finite_floats(node.get_required("coefficients"))
    weights = coefficients.reshape(-1, node.get_symbolic().ids.size)
    intercepts = np.broadcast_to(node.get_attribute("intercepts", 0.0), len(weights))
    return np.column_stack([weights, intercepts])


def _apply_linear_model(node: OnnxNode, parameters: np.ndarray) -> SymbolicTensor:
    rows, bias = node.get_symbolic().ids.reshape(1, -1), to_finite_floats(parameters[:, -1])
    return node.tracer.add_dense(rows, parameters[:, :-1].T, bias)


def _translate_linear_regressor(node: OnnxNode) -> Value:
    node.get_choice("post_transform", "NONE")
    node.get_choice("targets", 1)
    return _apply_linear_model(node, _read_linear_parameters(node))


def _translate_linear_classifier(node: OnnxNode) -> tuple[Value, ...]:
    tracer, parameters = node.tracer, _read_linear_parameters(node)
    transform = node.get_choice("post_transform", "NONE", "SOFTMAX", "LOGISTIC")
    labels = node.get_attribute("classlabels_ints") or node.get_required("classlabels_strings")
    node.ignore_attributes("multi_class")
    if len(labels) != len(parameters):
        raise UnsupportedError(f"it has {len(labels)} classes, but {len(parameters)} scores")
    if transform != "SOFTMAX" and len(labels) == 2 and not parameters.sum(axis=0).any():
        logit = second = _apply_linear_model(node, parameters[1:])
        if transform == "LOGISTIC":
            second = tracer.add_sigmoid(logit)
        first = tracer.add_difference(np.array(float(transform == "LOGISTIC")), second)
        label = Head(logit.ids.ravel(), OutputActivation.NONE, (1,), tuple(labels))
        return label, operations.concatenate_tensors(tracer, [first, second], 1)
    scores = _apply_linear_model(node, parameters)
    label = replace(tracer.add_argmax(scores, 1), labels=tuple(labels))
    if transform == "SOFTMAX":
        return label, tracer.add_softmax(scores, [1], log=False)
    return label, tracer.add_sigmoid(scores) if transform == "LOGISTIC" else scores


def _translate_normalizer(node: OnnxNode) -> Value:
    tracer, x, norm = node.tracer, node.get_symbolic(), node.get_choice("norm", "L1", "L2", "MAX")
    if tracer.find_head(x).activation not in (OutputActivation.SOFTMAX, OutputActivation.PAIR):
        if tracer.find_head(x).activation is not OutputActivation.SIGMOID:
            raise UnsupportedError("it is supported only on probabilities")
    elif norm == "L1":
        return x
    if norm == "MAX":
        return operations.divide_tensors(
            tracer, x, operations.maximize_axes(tracer, x, [1], keep=True)
        )
    exponent = np.array(float(norm[1]))
    powers = operations.raise_to_power(tracer, x, exponent)
    total = operations.sum_axes(tracer, powers, [1], keep=True, mean=False)
    return operations.divide_tensors(
        tracer, x, operations.raise_to_power(tracer, total, 1 / exponent)
    )


def _translate_zip_map(node: OnnxNode) -> Value:
    node.ignore_attributes("classlabels_int64s", "classlabels_strings")
    return node.get_tensor()


ML_OPERATORS: dict[str, Translation] = {
    "ai.onnx.ml.ArrayFeatureExtractor": partial(translate_gather, axis=-1),
    "ai.onnx.ml.LinearClassifier": _translate_linear_classifier,
    "ai.onnx.ml.LinearRegressor": _translate_linear_regressor,
    "ai.onnx.ml.Normalizer": _translate_normalizer,
    "ai.onnx.ml.Scaler": _translate_scaler,
    "ai.onnx.ml.ZipMap": _translate_zip_map,
}
