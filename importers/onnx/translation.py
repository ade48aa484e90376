"""Translates an ONNX graph node by node, and tracks the element type of each tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import InputError, UnsupportedError
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import Head, Tracer
from ...models.specification import TensorSpec
from .node import (
    OnnxNode,
    Value,
    check_attributes_read,
    describe_errors,
    get_operator_name,
    get_title,
    read_attributes,
    read_tensor,
)
from .operators import OPERATORS, SIGNED_INTEGER_OPERATORS
from .shape_operators import SHAPE_OPERATORS

FLOAT_TYPES = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
_SELECTIONS = frozenset({"ArgMax", "ai.onnx.ml.ArrayFeatureExtractor", "ai.onnx.ml.ZipMap"})


class GraphTranslator:
    """An unsupported node is an error only for the outputs that depend on it."""

    def __init__(self, graph: onnx.GraphProto, inputs: Sequence[TensorSpec], opset: int) -> None:
        self.tracer, self._opset = Tracer(sum(tensor.size for tensor in inputs)), opset
        self.values: dict[str, Value | UnsupportedError] = {
            **{tensor.name: read_tensor(tensor) for tensor in graph.initializer},
            **{tensor.values.name: read_tensor(tensor) for tensor in graph.sparse_initializer},
        }
        self.dtypes: dict[str, np.dtype[Any]] = {}
        """The element types of the symbolic tensors."""
        self.max_integer = math.inf
        start = 0
        for tensor in inputs:
            ids = np.arange(start, start := start + tensor.size)
            self.values[tensor.name] = SymbolicTensor(ids.reshape(tensor.shape))
            self.dtypes[tensor.name] = np.dtype(tensor.dtype)
        for index, node in enumerate(graph.node):
            self._add_node(node, index)

    @property
    def float_type(self) -> np.dtype[Any]:
        """The least precise float type of any tensor that depends on the input."""
        return next((t for t in FLOAT_TYPES if t in self.dtypes.values()), FLOAT_TYPES[-1])

    def get_output(self, name: str) -> SymbolicTensor | Head:
        if (value := self.values.get(name)) is None:
            raise InputError(f"no node computes the output {name!r}")
        if isinstance(value, UnsupportedError):
            raise value
        return value if isinstance(value, Head) else self.tracer.to_symbolic(value)

    def _add_node(self, node: onnx.NodeProto, index: int) -> None:
        title = get_title(node, index)
        if unknown := [source for source in node.input if source and source not in self.values]:
            raise InputError(f"{title} reads {unknown[0]!r}, which no earlier node computes")
        inputs = [self.values[source] if source else None for source in node.input]
        error = next((value for value in inputs if isinstance(value, UnsupportedError)), None)
        results: tuple[Value, ...] = ()
        try:
            if error is None:
                with describe_errors(node, index):
                    results = self._translate_node(node, get_operator_name(node), inputs)
        except UnsupportedError as cause:
            error = cause
        error = error or UnsupportedError(f"{title}: only its first output is supported")
        self.values |= dict.fromkeys(node.output, error)
        self.values.update(zip(node.output, results, strict=False))

    def _translate_node(
        self, proto: onnx.NodeProto, kind: str, inputs: list[Any]
    ) -> tuple[Value, ...]:
        if kind not in OPERATORS:
            raise UnsupportedError("the operator is not supported")
        output_count = len(list(filter(None, proto.output)))
        node = OnnxNode(self.tracer, self._opset, inputs, read_attributes(proto), output_count)
        with np.errstate(all="ignore"):
            result = OPERATORS[kind](node)
        check_attributes_read(node)
        results = result if isinstance(result, tuple) else (result,)
        for name, value in zip(proto.output, results, strict=False):
            if isinstance(value, SymbolicTensor):
                self.dtypes[name] = self._infer_dtype(proto, kind, node)
        return results

    def _infer_dtype(self, proto: onnx.NodeProto, kind: str, node: OnnxNode) -> np.dtype[Any]:
        """Return the type of a symbolic result, and refuse what is not exact in that type."""
        index = int(kind == "Where")
        dtype = self.dtypes.get(proto.input[index])
        dtype = np.dtype(node.inputs[index].dtype) if dtype is None else dtype
        if kind == "Cast":
            target = helper.tensor_dtype_to_np_dtype(node.attributes["to"])
            if target not in FLOAT_TYPES and not (
                target.kind in "iu" and np.can_cast(dtype, target)
            ):
                raise UnsupportedError(f"a cast to {target} from {dtype} is not supported")
            return np.dtype(target)
        if kind in SHAPE_OPERATORS or kind in _SELECTIONS:
            return dtype
        if kind.startswith("ai.onnx.ml."):  # these compute in float32, whatever they are given
            return FLOAT_TYPES[1]
        if dtype not in FLOAT_TYPES:
            factors = (node.attributes.get(name, 1) for name in ("alpha", "beta"))
            is_linear = kind not in ("Mul", "MatMul", "Gemm") or any(
                isinstance(value, np.ndarray) for value in node.inputs[:2]
            )
            is_exact = is_linear and kind in SIGNED_INTEGER_OPERATORS and set(factors) == {1}
            if dtype.kind != "i" or not is_exact:
                raise UnsupportedError(
                    f"in {dtype} it truncates or wraps around; cast to a float type first"
                )
            self.max_integer = min(self.max_integer, np.iinfo(dtype).max, 2**53)
        return dtype
