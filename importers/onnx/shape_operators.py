"""ONNX operators that move, select or create values without computing on them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from ...errors import UnsupportedError
from ...models.graph import operations
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import Head
from ...models.graph.operations import Constant, check_tensor_size, require_constant
from .node import OnnxNode, Value

type Translation = Callable[[OnnxNode], Value | tuple[Value, ...]]


def _apply_move(move: Callable[[OnnxNode, Constant], Constant], node: OnnxNode) -> Value:
    """Apply a function that rearranges an array to the ids of a tensor, or to a constant."""
    value = node.inputs[0]
    if isinstance(value, SymbolicTensor):
        return SymbolicTensor(np.asarray(move(node, value.ids)))
    if (
        isinstance(value, Head)
        and (moved := np.asarray(move(node, np.zeros(value.shape)))).size == 1
    ):
        return replace(value, shape=moved.shape)
    return np.asarray(move(node, np.asarray(node.get_tensor())))


def _flatten_array(node: OnnxNode, array: Constant) -> Constant:
    return array.reshape(math.prod(array.shape[: node.get_attribute("axis", 1)]), -1)


def _reshape_array(node: OnnxNode, array: Constant) -> Constant:
    sizes, copies = node.get_integers(1, "shape") or [], not node.get_attribute("allowzero")
    return array.reshape([array.shape[i] if copies and not n else n for i, n in enumerate(sizes)])


def _squeeze_array(node: OnnxNode, array: Constant) -> Constant:
    axes = node.get_integers(1, "axes")
    return array.squeeze(tuple(axes) if axes else None)


def _unsqueeze_array(node: OnnxNode, array: Constant) -> Constant:
    axes: tuple[int, ...] = tuple(node.get_integers(1, "axes") or ())
    return np.expand_dims(array, axes)


def _slice_array(node: OnnxNode, array: Constant) -> Constant:
    starts, ends = node.get_integers(1, "starts") or [], node.get_integers(2, "ends") or []
    axes = node.get_integers(3, "axes") or range(len(starts))
    steps = node.get_integers(4, "steps") or [1] * len(starts)
    index = [slice(None)] * array.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -array.shape[axis]), end, step)
    return array[tuple(index)]


def _gather_array(node: OnnxNode, array: Constant, axis: int) -> Constant:
    indices = require_constant(node.inputs[1], "its indices")
    check_tensor_size(indices.size * array.size // max(array.shape[axis], 1))
    return np.take(array, indices, axis)


def _expand_array(node: OnnxNode, array: Constant) -> Constant:
    shape = np.broadcast_shapes(array.shape, tuple(node.get_integers(1, "shape") or ()))
    check_tensor_size(math.prod(shape))
    return np.broadcast_to(array, shape)


def _tile_array(node: OnnxNode, array: Constant) -> Constant:
    repeats = node.get_integers(1, "repeats") or []
    check_tensor_size(array.size * math.prod(repeats))
    return np.tile(array, repeats)


def translate_gather(node: OnnxNode, axis: int | None = None) -> Value:
    match node.inputs:
        case [np.ndarray(ndim=1) as names, Head(labels=tuple() as indices) as label]:
            node.ignore_attributes("axis")
            return replace(label, labels=tuple(names[list(indices)].tolist()))
    return _apply_move(partial(_gather_array, axis=axis or node.get_attribute("axis", 0)), node)


def _translate_concat(node: OnnxNode) -> Value:
    axis = node.get_attribute("axis", 1)
    if len(node.inputs) == 1:
        return _translate_identity(node)
    parts = node.get_tensors()
    check_tensor_size(sum(math.prod(part.shape) for part in parts))
    if not any(isinstance(part, SymbolicTensor) for part in parts):
        return np.concatenate(node.inputs, axis)
    return operations.concatenate_tensors(node.tracer, parts, axis)


def _translate_split(node: OnnxNode) -> tuple[Value, ...]:
    x, axis = node.get_tensor(), node.get_attribute("axis", 0)
    count = node.get_attribute("num_outputs", node.output_count)
    sizes = node.get_integers(1, "split") or [-(-x.shape[axis] // count)] * node.output_count
    if isinstance(x, SymbolicTensor):
        return tuple(map(SymbolicTensor, np.split(x.ids, np.cumsum(sizes[:-1]), axis)))
    return tuple(np.split(x, np.cumsum(sizes[:-1]), axis))


def _translate_pad(node: OnnxNode) -> Value:
    x, value = node.get_symbolic(), node.get_constant(2, "value", 0.0)
    widths = np.zeros((x.ids.ndim, 2), np.int64)
    axes = node.get_integers(3, "axes") or range(x.ids.ndim)
    widths[list(axes)] = np.reshape(node.get_integers(1, "pads") or [], (2, -1)).T
    if (mode := node.get_choice("mode", "constant", "edge", "reflect", "wrap")) == "constant":
        return operations.pad_tensor(node.tracer, x, widths, value)
    if widths.min() < 0 or (mode != "edge" and (widths.max(axis=1) >= x.shape).any()):
        raise UnsupportedError(f"mode={mode!r} needs pads from 0 to below the axis' length")
    check_tensor_size(math.prod((widths.sum(axis=1) + x.shape).tolist()))
    return SymbolicTensor(np.pad(x.ids, widths, mode))


def _translate_cast(node: OnnxNode) -> Value:
    """The importer checks the types of a tensor that depends on the input."""
    value, dtype = node.inputs[0], tensor_dtype_to_np_dtype(node.get_required("to"))
    node.ignore_attributes("saturate", "round_mode")  # they apply to 8-bit floats only
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    if isinstance(value, Head):
        labels = np.array(value.labels).astype(str if dtype.kind == "O" else dtype)
        return replace(value, labels=tuple(labels.tolist()))
    return node.get_tensor()


def _translate_constant(node: OnnxNode) -> Value:
    ((name, value),) = node.attributes.items()
    if name.startswith(("value", "sparse_value")):
        node.ignore_attributes(name)
    return np.asarray(value, np.float32 if name.startswith("value_float") else None)


def _translate_constant_of_shape(node: OnnxNode) -> Value:
    shape = node.get_integers(0, "shape") or []
    check_tensor_size(math.prod(shape))
    return np.broadcast_to(node.get_attribute("value", np.zeros(1, np.float32)).reshape(()), shape)


def _translate_dropout(node: OnnxNode) -> Value:
    node.ignore_attributes("ratio", "seed")
    if node.get_constant(2, "training_mode", False) or not node.get_attribute("is_test", 1):
        raise UnsupportedError("it is in training mode; export the model in evaluation mode")
    return _translate_identity(node)


def _translate_identity(node: OnnxNode) -> Value:
    return node.inputs[0] if isinstance(node.inputs[0], Head) else node.get_tensor()


def _translate_shape(node: OnnxNode) -> Value:
    axes = slice(node.get_attribute("start"), node.get_attribute("end"))
    return np.array(node.inputs[0].shape[axes], np.int64)


def _translate_where(node: OnnxNode) -> Value:
    condition = require_constant(node.inputs[0], "its condition")
    check_tensor_size(math.prod(np.broadcast_shapes(*(part.shape for part in node.inputs))))
    if all(isinstance(part, np.ndarray) for part in node.inputs):
        return np.asarray(np.where(*node.inputs))
    return SymbolicTensor(np.where(condition, node.get_symbolic(1).ids, node.get_symbolic(2).ids))


SHAPE_OPERATORS: dict[str, Translation] = {
    "Cast": _translate_cast,
    "Concat": _translate_concat,
    "Constant": _translate_constant,
    "ConstantOfShape": _translate_constant_of_shape,
    "Dropout": _translate_dropout,
    "Expand": partial(_apply_move, _expand_array),
    "Flatten": partial(_apply_move, _flatten_array),
    "Gather": translate_gather,
    "Identity": _translate_identity,
    "Pad": _translate_pad,
    "Reshape": partial(_apply_move, _reshape_array),
    "Shape": _translate_shape,
    "Slice": partial(_apply_move, _slice_array),
    "Split": _translate_split,
    "Squeeze": partial(_apply_move, _squeeze_array),
    "Tile": partial(_apply_move, _tile_array),
    "Transpose": partial(_apply_move, lambda node, x: x.transpose(node.get_attribute("perm"))),
    "Unsqueeze": partial(_apply_move, _unsqueeze_array),
    "Where": _translate_where,
}
