"""The arithmetic ONNX operators, and the table of all translations."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ...errors import InputError, UnsupportedError
from ...models.graph import operations
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import OutputActivation, Tracer
from ...models.graph.nonlinearities import Nonlinearity, Relu
from ...models.graph.operations import Constant, Tensor, check_tensor_size, require_constant
from ...models.graph.smooth import Exp, Log, Power, Tanh
from .ml_operators import ML_OPERATORS
from .node import OnnxNode, Value
from .shape_operators import SHAPE_OPERATORS, Translation
from .spatial_operators import SPATIAL_OPERATORS

SIGNED_INTEGER_OPERATORS = frozenset(
    {"Abs", "Add", "Clip", "Gemm", "MatMul", "Max", "Min", "Neg", "ReduceSum", "Relu", "Sub", "Mul"}
)
"""On signed integers, these are exact as long as they do not overflow."""


def _translate_elementwise(
    on_tensors: Callable[[Tracer, Tensor, Tensor], SymbolicTensor] | None,
    on_constants: Callable[..., Any],
    node: OnnxNode,
) -> Value:
    node.ignore_attributes("broadcast")
    parts = node.get_tensors()
    check_tensor_size(math.prod(np.broadcast_shapes(*(part.shape for part in parts))))
    if not any(isinstance(part, SymbolicTensor) for part in parts):
        return np.asarray(reduce(on_constants, parts))
    if on_tensors is None:
        raise UnsupportedError("it is supported only on constants")
    return reduce(partial(on_tensors, node.tracer), parts)


def _translate_unary(function: Nonlinearity, node: OnnxNode) -> Value:
    if isinstance(x := node.get_tensor(), SymbolicTensor):
        return node.tracer.add_nonlinearity(function, x)
    return np.asarray(function.evaluate(x[None])).astype(x.dtype)


def _translate_abs(node: OnnxNode) -> Value:
    if not isinstance(x := node.get_tensor(), SymbolicTensor):
        return np.asarray(np.abs(x))
    if node.tracer.find_head(x).activation in (OutputActivation.SIGMOID, OutputActivation.SOFTMAX):
        return x
    return operations.apply_leaky_relu(node.tracer, x, -1.0)


def _translate_mod(node: OnnxNode) -> Value:
    return _translate_elementwise(None, np.fmod if node.get_attribute("fmod") else np.mod, node)


def _translate_neg(node: OnnxNode) -> Value:
    if isinstance(x := node.get_tensor(), SymbolicTensor):
        return node.tracer.add_weighted_sum([(x, -1.0)])
    return np.asarray(-x)


def _translate_gemm(node: OnnxNode) -> Value:
    node.ignore_attributes("broadcast")
    a, b = node.get_tensor(0), node.get_tensor(1)
    if len(b.shape) != 2 or (len(a.shape) != 2 and node.opset < 29):
        raise InputError(
            f"the shapes {a.shape} and {b.shape} do not multiply at opset {node.opset}"
        )
    a, b = (
        _swap_last_axes(x) if node.get_attribute(flag) and len(x.shape) > 1 else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    product = operations.multiply_matrices(node.tracer, a, b, node.get_attribute("alpha", 1.0))
    if not (beta := node.get_attribute("beta", 1.0)) or [*node.inputs, None][2] is None:
        return product
    return operations.add_tensors(node.tracer, product, node.get_tensor(2), beta)


def _translate_batch_norm(node: OnnxNode) -> Value:
    node.ignore_attributes("momentum", "spatial")
    is_training = node.get_attribute("training_mode") or not node.get_attribute("is_test", 1)
    if is_training or node.output_count > 1:
        raise UnsupportedError("it is in training mode; export the model in evaluation mode")
    epsilon = node.get_attribute("epsilon", float(np.float32(1e-5)))
    return operations.apply_batch_norm(node.tracer, node.get_symbolic(), node.inputs[1:], epsilon)


def _translate_reduction(
    operation: Callable[..., SymbolicTensor] | None, node: OnnxNode, first_axis: int = 0
) -> Value:
    """Without `operation`, it is the product of a constant."""
    x, axes = node.get_tensor(), node.get_integers(1, "axes")
    keep = bool(node.get_attribute("keepdims", 1))
    if node.get_attribute("noop_with_empty_axes") and not axes:
        return x
    axes = [axis % len(x.shape) for axis in axes or range(first_axis, len(x.shape))]
    if operation:
        return operation(node.tracer, node.get_symbolic(), axes, keep=keep)
    factors: Any = require_constant(x, "what it multiplies")
    return np.asarray(factors.prod(tuple(axes), factors.dtype, keepdims=keep))


def _translate_softmax(node: OnnxNode, *, log: bool) -> Value:
    x = node.get_symbolic()
    if node.opset >= 13:
        return node.tracer.add_softmax(x, [node.get_attribute("axis", -1)], log=log)
    return node.tracer.add_softmax(x, range(x.ids.ndim)[node.get_attribute("axis", 1) :], log=log)


def _translate_argmax(node: OnnxNode) -> Value:
    node.ignore_attributes("keepdims")
    axis, last_wins = node.get_attribute("axis", 0), bool(node.get_attribute("select_last_index"))
    return node.tracer.add_argmax(node.get_symbolic(), axis, last_wins=last_wins)


def _swap_last_axes(x: Tensor) -> Tensor:
    return SymbolicTensor(x.ids.mT) if isinstance(x, SymbolicTensor) else x.mT


def _divide_constants(a: Constant, b: Constant) -> Any:
    """Integer division truncates toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_compute_mean = partial(operations.sum_axes, mean=True)

OPERATORS: dict[str, Translation] = {
    **SHAPE_OPERATORS,
    **SPATIAL_OPERATORS,
    **ML_OPERATORS,
    "Abs": _translate_abs,
    "Add": partial(_translate_elementwise, operations.add_tensors, np.add),
    "ArgMax": _translate_argmax,
    "BatchNormalization": _translate_batch_norm,
    "Clip": lambda node: operations.clip_tensor(
        node.tracer, node.get_symbolic(), node.get_constant(1, "min"), node.get_constant(2, "max")
    ),
    "Div": partial(_translate_elementwise, operations.divide_tensors, _divide_constants),
    "Equal": partial(_translate_elementwise, None, np.equal),
    "Exp": partial(_translate_unary, Exp()),
    "Floor": lambda node: np.asarray(np.floor(require_constant(node.inputs[0], "its input"))),
    "Gemm": _translate_gemm,
    "GlobalAveragePool": partial(_translate_reduction, _compute_mean, first_axis=2),
    "GlobalMaxPool": partial(_translate_reduction, operations.maximize_axes, first_axis=2),
    "LeakyRelu": lambda node: operations.apply_leaky_relu(
        node.tracer, node.get_symbolic(), node.get_attribute("alpha", np.float32(0.01))
    ),
    "Log": partial(_translate_unary, Log()),
    "LogSoftmax": partial(_translate_softmax, log=True),
    "MatMul": lambda node: operations.multiply_matrices(node.tracer, *node.get_tensors()),  # type: ignore[arg-type]
    "Max": partial(_translate_elementwise, operations.take_maximum, np.maximum),
    "Min": partial(_translate_elementwise, operations.take_minimum, np.minimum),
    "Mod": _translate_mod,
    "Mul": partial(_translate_elementwise, operations.multiply_tensors, np.multiply),
    "Neg": _translate_neg,
    "PRelu": lambda node: operations.apply_leaky_relu(
        node.tracer, node.get_symbolic(), node.inputs[1]
    ),
    "Pow": partial(
        _translate_elementwise, operations.raise_to_power, lambda a, b: (a**b).astype(a.dtype)
    ),
    "Reciprocal": partial(_translate_unary, Power(-1)),
    "ReduceMax": partial(_translate_reduction, operations.maximize_axes),
    "ReduceMean": partial(_translate_reduction, _compute_mean),
    "ReduceProd": partial(_translate_reduction, None),
    "ReduceSum": partial(_translate_reduction, partial(operations.sum_axes, mean=False)),
    "Relu": partial(_translate_unary, Relu()),
    "Sigmoid": lambda node: node.tracer.add_sigmoid(node.get_symbolic()),
    "Softmax": partial(_translate_softmax, log=False),
    "Sqrt": partial(_translate_unary, Power(0.5)),
    "Sub": partial(_translate_elementwise, Tracer.add_difference, np.subtract),
    "Sum": partial(_translate_elementwise, operations.add_tensors, np.add),
    "Tanh": partial(_translate_unary, Tanh()),
}
