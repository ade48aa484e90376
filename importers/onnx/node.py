"""An ONNX node with its inputs resolved, as the operator translations see it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...errors import InputError, UnsupportedError
from ...models.graph.builder import MAX_PARAMETERS, SymbolicTensor, check_size
from ...models.graph.heads import Head, Tracer
from ...models.graph.operations import Constant, Tensor, require_constant

type Value = Tensor | Head
"""A `Head` is a class label."""

MALFORMED_ERRORS = ValueError, IndexError, KeyError, TypeError, AttributeError, ArithmeticError


@dataclass(frozen=True, slots=True, eq=False)
class OnnxNode:
    tracer: Tracer
    opset: int
    inputs: list[Any]
    """A `Value` each, or `None` where an optional input is omitted."""
    attributes: dict[str, Any]
    output_count: int
    read_attributes: set[str] = field(default_factory=set)
    """The importer refuses a node with an attribute that its translation did not read."""

    def get_attribute(self, name: str, default: Any = None) -> Any:
        self.read_attributes.add(name)
        return self.attributes.get(name, default)

    def get_required(self, name: str) -> Any:
        if name not in self.attributes:
            raise InputError(f"its attribute {name!r} is missing")
        return self.get_attribute(name)

    def get_choice(self, name: str, *choices: Any) -> Any:
        """Return an attribute that must be one of `choices`, of which the first is the default."""
        if (value := self.get_attribute(name, choices[0])) not in choices:
            raise UnsupportedError(f"{name}={value!r} is not supported; use one of {list(choices)}")
        return value

    def ignore_attributes(self, *names: str) -> None:
        self.read_attributes.update(names)

    def get_tensor(self, index: int = 0) -> Tensor:
        value: Value | None = self.inputs[index]
        if isinstance(value, Head):
            raise UnsupportedError("it reads a class label, which is supported only as an output")
        if value is None:
            raise InputError(f"its input {index} is missing")
        return value

    def get_tensors(self) -> list[Tensor]:
        return [self.get_tensor(index) for index in range(len(self.inputs))]

    def get_symbolic(self, index: int = 0) -> SymbolicTensor:
        return self.tracer.to_symbolic(self.get_tensor(index))

    def get_constant(self, index: int, name: str, default: Any = None) -> Any:
        """Return a constant that is an attribute in early opsets, and an input in later ones."""
        if index < len(self.inputs) and self.inputs[index] is not None:
            return require_constant(self.inputs[index], f"its {name}")
        return self.get_attribute(name, default)

    def get_integers(self, index: int, name: str) -> list[int] | None:
        values = self.get_constant(index, name)
        return None if values is None else [int(value) for value in np.ravel(values)]


@contextmanager
def describe_errors(node: onnx.NodeProto, index: int) -> Iterator[None]:
    """Name `node` in each error of the block, and report one from NumPy as a malformed node."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{get_title(node, index)}: {error}") from None
    except MALFORMED_ERRORS as error:
        raise InputError(f"{get_title(node, index)} is malformed: {error}") from None


def get_title(node: onnx.NodeProto, index: int) -> str:
    name = repr(node.name) if node.name else f"{index} (output {next(iter(node.output), '')!r})"
    return f"{get_operator_name(node)} at node {name}"


def get_operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def check_attributes_read(node: OnnxNode) -> None:
    if unknown := node.attributes.keys() - node.read_attributes - {"consumed_inputs"}:
        raise UnsupportedError(f"its attribute {min(unknown)!r} is not supported")


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _read_attribute(attribute) for attribute in node.attribute}


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Constant:
    is_sparse = isinstance(tensor, onnx.SparseTensorProto)
    stored = tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor
    check_size(math.prod(tensor.dims) * is_sparse, MAX_PARAMETERS, "elements in a sparse tensor")
    try:
        values = numpy_helper.to_array(stored)
        if not isinstance(tensor, onnx.SparseTensorProto):
            return values
        indices, array = numpy_helper.to_array(tensor.indices), np.zeros(tensor.dims, values.dtype)
        coordinates = indices.T if indices.ndim == 2 else np.unravel_index(indices, array.shape)
        array[tuple(coordinates)] = values
    except MALFORMED_ERRORS as error:
        raise InputError(f"the tensor {stored.name!r} is damaged: {error}") from None
    return array


def _read_attribute(attribute: onnx.AttributeProto) -> Any:
    match value := helper.get_attribute_value(attribute):
        case onnx.TensorProto() | onnx.SparseTensorProto():
            return read_tensor(value)
        case bytes():
            return value.decode()
        case [bytes(), *_]:
            return [text.decode() for text in value]
    return value
