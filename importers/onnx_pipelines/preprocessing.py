"""Traces the column-wise part of an ONNX pipeline: its encoders, imputers and scalers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import InputError, UnsupportedError
from ...models.features import Sentinel
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import Tracer
from ...models.specification import TensorSpec
from ..onnx.ml_operators import ML_OPERATORS
from ..onnx.node import (
    OnnxNode,
    check_attributes_read,
    describe_errors,
    read_attributes,
    read_tensor,
)
from ..onnx.shape_operators import SHAPE_OPERATORS
from ..tabular.columns import Column
from ..tabular.knowledge import Categories
from ..tabular.operations import ColumnOperation, next_float
from ..tabular.values import get_distinct
from ..transformers.tracer import ColumnTracer, TransformContext

_FLOAT32 = np.dtype(np.float32)
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_MOVES = {
    name: SHAPE_OPERATORS[name] for name in SHAPE_OPERATORS.keys() - {"Cast", "Pad", "Where"}
} | {"ArrayFeatureExtractor": ML_OPERATORS["ai.onnx.ml.ArrayFeatureExtractor"]}


class ColumnTranslator:
    """A symbolic tensor holds indices into `columns`, so that shape operators apply to it.

    The constants of a column need no translation: they are read from the runtime's output.
    """

    def __init__(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[TensorSpec],
        columns: list[Column],
        tracer: ColumnTracer,
    ) -> None:
        self._graph, self._tracer, self.columns = graph, tracer, list(columns)
        self._context = TransformContext(tracer, graph, columns, None)
        self._values: dict[str, Any] = {t.name: read_tensor(t) for t in graph.initializer}
        self._tested_values: dict[int, Any] = {}
        """By feature, the string that a condition compares it with."""
        start = 0
        for tensor in inputs:
            ids = np.arange(start, start := start + tensor.size).reshape(tensor.shape)
            if (dtype := np.dtype(tensor.dtype)).kind == "f":
                for index in ids.flat:
                    self.columns[index] = columns[index].append_operations(
                        ColumnOperation.from_dtype(dtype)
                    )
            self._values[tensor.name] = SymbolicTensor(ids)

    def translate_nodes(
        self, nodes: Sequence[onnx.NodeProto], output: str, opset: int
    ) -> list[Column]:
        """Return the columns of the tensor `output`, which `nodes` compute."""
        builder = Tracer(1)
        for index, proto in enumerate(nodes):
            with describe_errors(proto, index):
                inputs = [self._values[name] if name else None for name in proto.input]
                node = OnnxNode(builder, opset, inputs, read_attributes(proto), len(proto.output))
                self._context.name = proto.op_type
                result = self._translate_node(proto, node)
                results = result if isinstance(result, tuple) else (result,)
                self._values.update(zip(proto.output, results, strict=True))
        if not isinstance(tensor := self._values.get(output), SymbolicTensor):
            raise InputError(f"the estimator's input {output!r} does not depend on the model's")
        return [self.columns[index] for index in tensor.ids.flat]

    def _translate_node(self, proto: onnx.NodeProto, node: OnnxNode) -> Any:
        kind, is_symbolic = proto.op_type, [isinstance(x, SymbolicTensor) for x in node.inputs]
        if proto.domain not in ("", "ai.onnx", "ai.onnx.ml") or (
            kind == "Concat" and len(set(is_symbolic)) > 1
        ):
            raise UnsupportedError("it is not supported before an estimator")
        if kind in _MOVES or (kind == "Cast" and not any(is_symbolic)):
            result = (_MOVES.get(kind) or SHAPE_OPERATORS[kind])(node)
        elif kind == "LabelEncoder" and not any(is_symbolic):
            return node.inputs[0]  # only its shape matters
        else:
            x = node.inputs[2 if kind == "Where" else 0]
            if not isinstance(x, SymbolicTensor):
                raise UnsupportedError("it must transform a column, with constant other inputs")
            columns = [self.columns[index] for index in x.ids.flat]
            self._tracer.mark_read(columns)
            self.columns += (outputs := self._map_columns(proto, node, columns))
            ids = np.arange(len(self.columns) - len(outputs), len(self.columns))
            result = SymbolicTensor(ids.reshape(*x.shape, *[-1] * (kind == "OneHotEncoder")))
        check_attributes_read(node)
        return result

    def _map_columns(
        self, proto: onnx.NodeProto, node: OnnxNode, columns: list[Column]
    ) -> list[Column]:
        match proto.op_type:
            case "Cast":
                return self._translate_cast(proto, node, columns)
            case "Scaler":
                columns = _apply_constants(np.subtract, columns, _read_float32(node, "offset", 0))
                return _apply_constants(np.multiply, columns, _read_float32(node, "scale", 1))
            case kind if kind in _ARITHMETIC:
                return _apply_constants(_ARITHMETIC[kind], columns, node.get_constant(1, "operand"))
            case "Binarizer":
                level = next_float(node.get_attribute("threshold", 0.0))
                return [column.discretize([level]) for column in columns]
            case "Imputer":
                return self._translate_imputer(node, columns)
            case "OneHotEncoder":
                known = node.get_attribute("cats_int64s") or node.get_required("cats_strings")
                categories = Categories(get_distinct(known), not node.get_attribute("zeros", 1))
                return [self._context.encode(c, categories) for c in columns for _ in known]
            case "LabelEncoder":
                return self._translate_label_encoder(proto, node, columns)
            case "Where" if isinstance(node.inputs[1], np.ndarray):
                tests = [self.columns[index] for index in node.get_symbolic().ids.flat]
                pairs = list(zip(tests, columns, strict=True))
                if all(a.source == b.source in self._tested_values for a, b in pairs):
                    return [self._impute_column(c, self._tested_values[c.source]) for c in columns]
        raise UnsupportedError("it is not supported before an estimator")

    def _translate_cast(
        self, proto: onnx.NodeProto, node: OnnxNode, columns: list[Column]
    ) -> list[Column]:
        dtype = helper.tensor_dtype_to_np_dtype(node.get_required("to"))
        if dtype.kind == "f":
            return [
                column.append_operations(ColumnOperation.from_dtype(dtype)) for column in columns
            ]
        if all(reader.op_type == "OneHotEncoder" for reader in self._find_readers(proto)):
            return columns  # the encoder makes the feature enumerated
        return list(map(self._context.tabulate, columns))

    def _translate_imputer(self, node: OnnxNode, columns: list[Column]) -> list[Column]:
        node.ignore_attributes("imputed_value_floats", "imputed_value_int64s")
        value = node.get_attribute(
            "replaced_value_int64", node.get_attribute("replaced_value_float", 0)
        )
        if math.isnan(value):
            return [self._impute_column(column, value) for column in columns]
        for column in columns:
            if all(operation.constant is None for operation in column.chain or ()):  # type: ignore[union-attr]
                self._tracer.knowledge.sentinels.setdefault(column.source, Sentinel(value))
        levels = [value, next_float(value)]
        isolated = (column.add_breakpoints(levels, is_constant_between=True) for column in columns)
        return [self._impute_column(column, value) for column in isolated]

    def _translate_label_encoder(
        self, proto: onnx.NodeProto, node: OnnxNode, columns: list[Column]
    ) -> list[Column]:
        key_names = [name for name in node.attributes if name.startswith("keys_")]
        node.ignore_attributes(
            *(n for n in node.attributes if n.startswith(("values_", "default_")))
        )
        keys = np.ravel(node.get_required(key_names[0] if key_names else "keys_strings")).tolist()
        readers = [read_attributes(reader).get("to") for reader in self._find_readers(proto)]
        if key_names == ["keys_strings"] and len(keys) == 1 and readers == [onnx.TensorProto.BOOL]:
            # skl2onnx tests for a missing string in this way.
            self._tested_values |= {column.source: keys[0] for column in columns}
            return [column.to_piecewise_constant() for column in columns]
        return [self._context.encode(column, Categories(get_distinct(keys))) for column in columns]

    def _impute_column(self, column: Column, missing_value: Any) -> Column:
        return self._context.impute(column, None, is_constant=False, missing_value=missing_value)

    def _find_readers(self, proto: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [node for node in self._graph.node if proto.output[0] in node.input]


def _read_float32(node: OnnxNode, name: str, default: float) -> Any:
    return np.array(node.get_attribute(name, default), _FLOAT32)


def _apply_constants(function: np.ufunc, columns: list[Column], constants: Any) -> list[Column]:
    is_increasing = function in (np.add, np.subtract) or (constants > 0).all()
    if constants.dtype.kind != "f" or not is_increasing:
        raise UnsupportedError("before an estimator it needs floats, and a positive scale")
    constants = np.broadcast_to(constants.ravel(), len(columns))
    return [
        column.append_operations(ColumnOperation(function, constant, constants.dtype))
        for column, constant in zip(columns, constants, strict=True)
    ]
