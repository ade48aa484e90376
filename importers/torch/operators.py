"""The translation of each supported ATen operator. Parameters follow the ATen schemas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ...errors import UnsupportedError
from ...models.graph import operations, windows
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import Head, Tracer
from ...models.graph.nonlinearities import Nonlinearity
from ...models.graph.smooth import Exp, Log, Power, Tanh
from ...models.graph.windows import Window


def _to_tensor(value: Any) -> operations.Tensor:
    return value if isinstance(value, SymbolicTensor) else np.asarray(value)


def _translate_add(tracer: Tracer, a: Any, b: Any, alpha: float = 1) -> SymbolicTensor:
    if alpha == -1:
        return tracer.add_difference(_to_tensor(a), _to_tensor(b))
    return operations.add_tensors(tracer, _to_tensor(a), _to_tensor(b), alpha)


def _translate_div(tracer: Tracer, a: Any, b: Any, rounding_mode: Any = None) -> SymbolicTensor:
    if rounding_mode:
        raise UnsupportedError(f"rounding_mode={rounding_mode!r} is not supported")
    return operations.divide_tensors(tracer, a, b)


def _translate_addmm(
    tracer: Tracer, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1
) -> SymbolicTensor:
    product = operations.multiply_matrices(tracer, a, b, alpha)
    return operations.add_tensors(tracer, product, bias, beta)


def _translate_batch_norm(tracer: Tracer, x: SymbolicTensor, *arguments: Any) -> SymbolicTensor:
    scale, shift, mean, variance, training, *_, epsilon = arguments
    if mean is None or training is True:
        raise UnsupportedError("it uses the statistics of the batch")
    statistics = [1.0 if scale is None else scale, 0.0 if shift is None else shift, mean, variance]
    return operations.apply_batch_norm(tracer, x, statistics, epsilon)


def _translate_convolution(tracer: Tracer, x: Any, *arguments: Any) -> SymbolicTensor:
    kernel, bias, strides, padding, dilations, transposed, output_padding, group_count = arguments
    size = kernel.shape[2:]
    padding_after = np.subtract(padding, output_padding) if transposed else padding
    window = _create_window(len(size), size, strides, dilations, padding, padding_after)
    return windows.apply_convolution(
        tracer, tracer.to_symbolic(x), (kernel, bias), window, group_count, transposed=transposed
    )


def _translate_average_pool(
    tracer: Tracer,
    x: SymbolicTensor,
    size: Any,
    strides: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> SymbolicTensor:
    if divisor_override is not None:
        raise UnsupportedError("divisor_override is not supported")
    window = _create_window(2, size, strides or size, 1, padding, padding, ceil_mode=ceil_mode)
    return windows.apply_average_pool(tracer, x, window, count_padding=count_include_pad)


def _translate_max_pool(
    tracer: Tracer,
    x: SymbolicTensor,
    size: Any,
    strides: Any = (),
    padding: Any = 0,
    dilations: Any = 1,
    ceil_mode: bool = False,
) -> SymbolicTensor:
    settings = size, strides or size, dilations, padding, padding
    return windows.apply_max_pool(tracer, x, _create_window(2, *settings, ceil_mode=ceil_mode))


def _create_window(rank: int, *settings: Any, ceil_mode: bool = False) -> Window:
    size, strides, dilations, before, after = (np.broadcast_to(s, rank).tolist() for s in settings)
    return Window(size, strides, dilations, before, after, ceil_mode)


def _translate_resampling(
    name: str, tracer: Tracer, x: SymbolicTensor, sizes: list[int], *options: Any
) -> SymbolicTensor:
    """Read the matrix of a separable operator along each axis from its image of the identity."""
    for axis, size in enumerate(sizes):
        length = x.shape[2 + axis]
        unit_shape, output_shape = [1] * len(sizes), [1] * len(sizes)
        unit_shape[axis], output_shape[axis] = length, size
        scales = [scale if i == axis else None for i, scale in enumerate(options[1:])]
        identity = torch.eye(length).reshape(length, 1, *unit_shape)
        image = getattr(torch.ops.aten, name)(identity, output_shape, *options[:1], *scales)
        x = operations.resample_axis(tracer, x, 2 + axis, image.flatten(1).double().numpy().T)
    return x


def _translate_reduction(
    operation: Callable[..., SymbolicTensor],
    tracer: Tracer,
    x: SymbolicTensor,
    axes: Any = None,
    keepdim: bool = False,
) -> SymbolicTensor:
    return operation(tracer, x, axes or range(x.ids.ndim), keep=keepdim)


def _translate_pad(tracer: Tracer, x: Any, pads: list[int], value: float = 0.0) -> SymbolicTensor:
    widths = np.zeros((x.ids.ndim, 2), np.int64)
    widths[: len(pads) // 2] = np.reshape(pads, (-1, 2))
    return operations.pad_tensor(tracer, x, widths[::-1], value)


def _translate_argmax(tracer: Tracer, x: Any, axis: int | None = None, keep: bool = False) -> Head:
    return tracer.add_argmax(x, int(np.argmax(x.shape)) if axis is None else axis)


def _translate_stack(tracer: Tracer, parts: list[Any], axis: int = 0) -> SymbolicTensor:
    return SymbolicTensor(np.stack([tracer.to_symbolic(part).ids for part in parts], axis))


def _translate_unary(function: Nonlinearity, tracer: Tracer, x: SymbolicTensor) -> SymbolicTensor:
    return tracer.add_nonlinearity(function, x)


OPERATORS: dict[str, Callable[..., SymbolicTensor | Head]] = {
    "_adaptive_avg_pool2d": partial(_translate_resampling, "_adaptive_avg_pool2d"),
    "_log_softmax": lambda tracer, x, axis, half: tracer.add_softmax(x, [axis], log=True),
    "_native_batch_norm_legit_no_training": _translate_batch_norm,
    "_prelu_kernel": operations.apply_leaky_relu,
    "_softmax": lambda tracer, x, axis, half: tracer.add_softmax(x, [axis], log=False),
    "_sparse_addmm": _translate_addmm,
    "abs": lambda tracer, x: operations.apply_leaky_relu(tracer, x, -1.0),
    "add": _translate_add,
    "addmm": _translate_addmm,
    "amax": partial(_translate_reduction, operations.maximize_axes),
    "argmax": _translate_argmax,
    "avg_pool2d": _translate_average_pool,
    "bmm": operations.multiply_matrices,
    "cat": lambda tracer, parts, axis=0: operations.concatenate_tensors(tracer, parts, axis),
    "clamp": lambda tracer, x, low=None, high=None: operations.clip_tensor(tracer, x, low, high),
    "clamp_max": lambda tracer, x, high: operations.clip_tensor(tracer, x, None, high),
    "clamp_min": lambda tracer, x, low: operations.clip_tensor(tracer, x, low, None),
    "constant_pad_nd": _translate_pad,
    "convolution": _translate_convolution,
    "div": _translate_div,
    "dot": operations.multiply_matrices,
    "exp": partial(_translate_unary, Exp()),
    "hardtanh": lambda tracer, x, low=-1, high=1: operations.clip_tensor(tracer, x, low, high),
    "leaky_relu": lambda tracer, x, slope=0.01: operations.apply_leaky_relu(tracer, x, slope),
    "log": partial(_translate_unary, Log()),
    "max_pool2d_with_indices": _translate_max_pool,
    "maximum": operations.take_maximum,
    "mean": partial(_translate_reduction, partial(operations.sum_axes, mean=True)),
    "minimum": operations.take_minimum,
    "mm": operations.multiply_matrices,
    "mul": operations.multiply_tensors,
    "mv": operations.multiply_matrices,
    "native_batch_norm": _translate_batch_norm,
    "neg": lambda tracer, x: tracer.add_weighted_sum([(x, -1.0)]),
    "pow": operations.raise_to_power,
    "reciprocal": partial(_translate_unary, Power(-1)),
    "relu": operations.apply_relu,
    "rsub": lambda tracer, a, b, alpha=1: _translate_add(tracer, b, a, -alpha),
    "sigmoid": Tracer.add_sigmoid,
    "silu": lambda tracer, x: operations.multiply_tensors(tracer, x, tracer.add_sigmoid(x)),
    "sqrt": partial(_translate_unary, Power(0.5)),
    "stack": _translate_stack,
    "sub": lambda tracer, a, b, alpha=1: _translate_add(tracer, a, b, -alpha),
    "sum": partial(_translate_reduction, partial(operations.sum_axes, mean=False)),
    "tanh": partial(_translate_unary, Tanh()),
    "upsample_bilinear2d": partial(_translate_resampling, "upsample_bilinear2d"),
    "upsample_linear1d": partial(_translate_resampling, "upsample_linear1d"),
}
