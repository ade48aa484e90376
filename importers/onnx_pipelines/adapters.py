"""Imports an ONNX pipeline: column-wise operators, and then a tree ensemble or a network."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import InputError, UnsupportedError
from ...models.decision import Argmax
from ...models.features import Name
from ...models.graph.heads import OutputActivation, Tracer
from ...models.link import IDENTITY, Link, make_affine, make_exp, make_sigmoid
from ...models.network import Layer
from ...runtime.arrays import Floats, Ints
from ..estimators.adapter import PREDICTION, PROBABILITY, EstimatorAdapter, Lowering, Preprocessing
from ..estimators.forest_lowering import TreeAdapter, TreeArrays, TreeEnsemble
from ..estimators.network_lowering import NetworkAdapter
from ..input_names import match_input_names
from ..onnx.model import OnnxModel, check_model, read_inputs
from ..onnx.node import OnnxNode, check_attributes_read, describe_errors, read_attributes
from ..onnx.runtime import OnnxRuntime
from ..onnx.trees import OnnxTrees
from ..tabular.columns import Column
from ..tabular.operations import ColumnOperation, next_float
from ..tabular.values import is_missing
from ..transformers.tracer import ColumnTracer
from .preprocessing import ColumnTranslator

_TREES = "TreeEnsembleClassifier", "TreeEnsembleRegressor"
_ESTIMATORS = (*_TREES, "LinearClassifier", "LinearRegressor", "MatMul", "Gemm")
_COPIES = frozenset({"Cast", "Identity", "Reshape", "ZipMap"})


def create_adapter(model: onnx.ModelProto) -> EstimatorAdapter:
    estimator = next((node for node in model.graph.node if node.op_type in _ESTIMATORS), None)
    if estimator is None:
        raise UnsupportedError(f"the ONNX pipeline has none of the operators {list(_ESTIMATORS)}")
    adapter_class = OnnxTreeAdapter if estimator.op_type in _TREES else OnnxNetworkAdapter
    return adapter_class(model, estimator)


class OnnxAdapter(EstimatorAdapter):
    """Cuts the graph at the input of `estimator`, and is the `Transform` of the part before it."""

    def __init__(self, model: onnx.ModelProto, estimator: onnx.NodeProto) -> None:
        super().__init__(model)
        self.name, self._opset = f"ONNX {estimator.op_type}", check_model(model)
        self._estimator, self._cut = estimator, estimator.input[0]
        self._inputs = list(read_inputs(model.graph, kinds="iubO").values())
        if any(len(tensor.shape) > 2 for tensor in self._inputs):
            raise UnsupportedError("the inputs of an ONNX pipeline must be tables")
        graph_inputs = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
        self._is_batched = not any(graph_inputs[t.name][0].dim_value for t in self._inputs)
        self._prefix = _find_ancestors(model.graph, [self._cut], "")
        self._runtime = OnnxRuntime(model.SerializeToString())
        self._output_names = [output.name for output in model.graph.output]

    @property
    def n_features(self) -> int:
        return sum(tensor.size for tensor in self._inputs)

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        if self.n_features > len(names := [tensor.name for tensor in self._inputs]):
            return None
        return match_input_names(available_names, names) if available_names else names

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        tracer.mark_estimator_inputs(self.trace(columns, None, tracer)[0], {})

    def trace(
        self, columns: list[Column], table: Any, tracer: ColumnTracer | None = None
    ) -> tuple[list[Column], Any]:
        translator = ColumnTranslator(
            self.model.graph, self._inputs, columns, tracer or ColumnTracer()
        )
        outputs = translator.translate_nodes(self._prefix, self._cut, self._opset)
        return outputs, None if table is None else self.transform(table)

    def transform(self, table: Any) -> Any:
        if not self._prefix:
            return self._build_feed(table)[self._cut].reshape(len(table), -1)
        return self._run_output(self._prefix_runtime, self._cut, table)

    def predict(self, model: Any, table: Any) -> Ints:
        labels = self._run_output(self._runtime, self._output_names[0], table)[:, 0].tolist()
        return np.array([self._class_indices.get(label, -1) for label in labels], np.int64)

    def call_method(self, model: Any, method: str, table: Any) -> Any:
        name = self._output_names[-1 if method == PROBABILITY else 0]
        return self._run_output(self._runtime, name, table)

    def add_prefix(self, preprocessing: Preprocessing) -> Preprocessing:
        space = preprocessing.container.space
        kinds = [np.dtype(tensor.dtype).kind for tensor in self._inputs for _ in range(tensor.size)]
        if (is_real := (np.array(kinds) != "f") & ~space.integral).any():
            name = space.get_names(is_real)[0]
            raise InputError(f"the ONNX model takes integers or text for {name!r}, which is real")
        return preprocessing.append(self)

    def extract_model(
        self, nodes: Sequence[onnx.NodeProto], inputs: Any, outputs: Any
    ) -> onnx.ModelProto:
        graph = helper.make_graph(nodes, "part", inputs, outputs, self.model.graph.initializer)
        versions = {"opset_imports": self.model.opset_import, "ir_version": self.model.ir_version}
        return helper.make_model(graph, **versions)

    @cached_property
    def _prefix_runtime(self) -> OnnxRuntime:
        outputs = [helper.make_empty_tensor_value_info(self._cut)]
        prefix = self.extract_model(self._prefix, self.model.graph.input, outputs)
        return OnnxRuntime(prefix.SerializeToString())

    def _run_output(self, runtime: OnnxRuntime, name: str, table: Any) -> Any:
        feed, batches = self._build_feed(table), []
        for rows in (
            [slice(None)] if self._is_batched else (slice(i, i + 1) for i in range(len(table)))
        ):
            (result,) = runtime.run([name], {key: array[rows] for key, array in feed.items()})
            if isinstance(result, list):  # from a ZipMap
                result = np.array([[row[c] for c in self.classes] for row in result], np.float32)
            batches.append(result)
        return np.concatenate(batches).reshape(len(table), -1)

    def _build_feed(self, table: Any) -> dict[str, Any]:
        feed, start = {}, 0
        table = table.toarray() if hasattr(table, "toarray") else table
        for name, shape, dtype, _ in self._inputs:
            columns = slice(start, start := start + int(np.prod(shape)))
            values = np.asarray(getattr(table, "iloc", table)[:, columns])
            if np.dtype(dtype).kind == "O":
                texts = ["" if is_missing(value) else str(value) for value in values.flat]
                values = np.array(texts, object)
            elif np.dtype(dtype).kind != "f" and (values.astype(np.float64) % 1 != 0).any():
                raise ValueError(f"the input {name!r} takes whole numbers only")
            with np.errstate(over="ignore"):
                feed[name] = np.ascontiguousarray(values, dtype).reshape(len(table), *shape[1:])
        return feed


class OnnxTreeAdapter(OnnxAdapter, TreeAdapter):
    output_dtype, splits_on_missing = np.float32, True

    def __init__(self, model: onnx.ModelProto, estimator: onnx.NodeProto) -> None:
        super().__init__(model, estimator)
        with describe_errors(estimator, list(model.graph.node).index(estimator)):
            node = OnnxNode(Tracer(1), self._opset, [], read_attributes(estimator), 1)
            self._trees = OnnxTrees(node, is_classifier=estimator.op_type == _TREES[0])
            check_attributes_read(node)

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        return self._trees.classes

    def check_supported(self) -> None:
        if (suffix := self._list_suffix(0)) and (self.classes or suffix != ["Exp"]):
            raise self.make_unsupported_error(f"followed by {suffix}", "export it without those")
        trees, is_inner = self._trees, self._trees.children[:, 0] >= 0
        codes = trees.threshold[trees.is_equality]
        is_mixed = np.isin(
            trees.column[is_inner & ~trees.is_equality], trees.column[trees.is_equality]
        )
        if is_mixed.any() or ((codes % 1 != 0) | (codes < 0) | (codes >= 2**24)).any():
            option = "with equality tests on a column that is not categorical"
            raise self.make_unsupported_error(option, "explain the model that was exported")

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return super().lower(self.add_prefix(preprocessing))

    def get_input_dtype(self, table: Any) -> Any:
        return table.dtype if table.dtype.kind == "f" else np.float32

    def get_links(self, dtype: Any) -> dict[str, Link]:
        if not self.classes:
            return {PREDICTION: make_exp(dtype) if self._list_suffix(0) else IDENTITY}
        cutoff, transform = self._trees.cutoff, self._trees.post_transform
        if len(self._output_names) < 2 or self._list_suffix(-1):
            return {}
        if cutoff:
            return {PROBABILITY: make_affine(1.0, cutoff, dtype)} if transform == "NONE" else {}
        return {PROBABILITY: make_sigmoid(dtype)} if transform == "LOGISTIC" else {}

    def read_ensemble(self) -> TreeEnsemble:
        trees = self._trees
        ends = pairwise([*trees.starts.tolist(), len(trees.children)])
        arrays = [self._read_tree(slice(start, stop)) for start, stop in ends]
        ensemble = TreeEnsemble.from_float_sum(arrays, trees.base, np.float32)
        return replace(ensemble, base=trees.base - trees.cutoff)

    def add_special_cuts(self, column: Column, cast: ColumnOperation) -> Column:
        codes = np.unique(self._trees.threshold[self._trees.is_equality])
        if not len(codes):
            return column
        return column.append_operations(cast).add_breakpoints(
            np.sort(np.r_[codes, next_float(codes)])
        )

    def map_special_values(self, values: Floats, column_index: int, table: Any) -> Floats:
        is_categorical = self._trees.is_equality[self._trees.column == column_index].any()
        return np.where(values % 1 > 0, -1.0, values) if is_categorical else values

    def _read_tree(self, nodes: slice) -> TreeArrays:
        """A chain of equality tests with one true branch becomes a test of set membership."""
        trees, category_sets = self._trees, dict[int, Ints]()
        children = np.where(trees.children[nodes] < 0, -1, trees.children[nodes] - nodes.start)
        columns, thresholds = trees.column[nodes], trees.threshold[nodes]
        is_equality, missing_branch = trees.is_equality[nodes], trees.missing_branch[nodes].copy()
        for node in np.flatnonzero(is_equality).tolist():
            codes = [thresholds[node]]
            while (other := children[node, 0]) >= 0 and is_equality[other]:
                if (columns[other], children[other, 1]) != (columns[node], children[node, 1]):
                    break
                codes += list(category_sets.pop(other, [thresholds[other]]))
                missing_branch[node] |= missing_branch[other]
                children[node, 0], children[other] = children[other, 0], -1
            if children[node, 0] >= 0:
                category_sets[node] = np.array(codes, np.int64)
        if np.bincount(children[children >= 0]).max(initial=0) > 1:
            raise self.make_unsupported_error("with shared subtrees", "export plain trees")
        thresholds = np.where(is_equality, np.nan, thresholds)
        return TreeArrays(
            children, columns, thresholds, missing_branch, trees.value[nodes], category_sets
        )

    def _list_suffix(self, output_index: int) -> list[str]:
        """Return the operators between the trees and an output that do more than copy."""
        nodes = _find_ancestors(self.model.graph, [self._output_names[output_index]], self._cut)
        kinds = [node.op_type for node in nodes if node != self._estimator]
        is_reached = len(kinds) < len(nodes)
        return [kind for kind in kinds if kind not in _COPIES or not is_reached]


class OnnxNetworkAdapter(OnnxAdapter, NetworkAdapter):
    @cached_property
    def _network(self) -> OnnxModel:
        width = len(self.trace(list(map(Column, range(self.n_features))), None)[0])
        is_double = any(
            t.data_type == onnx.TensorProto.DOUBLE for t in self.model.graph.initializer
        )
        element_type = onnx.TensorProto.DOUBLE if is_double else onnx.TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(self._cut, element_type, [None, width])]
        nodes = _find_ancestors(self.model.graph, self._output_names, self._cut)
        suffix = self.extract_model(nodes, inputs, self.model.graph.output)
        return OnnxModel(suffix, OnnxRuntime(suffix.SerializeToString()), None)

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        return self._network.head.labels or ()

    def check_supported(self) -> None:
        network, head = self._network, self._network.head
        self.rule = Argmax(head.last_wins)
        self.has_link = head.activation is not OutputActivation.NONE
        is_sigmoid = head.activation is OutputActivation.SIGMOID
        if is_sigmoid or not (self.classes or (len(head.logits) == 1 and not self.has_link)):
            raise self.make_multioutput_error()
        if (
            not network.graph.is_piecewise_linear
            or network.lowering.bound_errors(np.ones(network.n_features)).any()
        ):
            option = "after encoders or imputers, with other than plain ReLU layers,"
            raise self.make_unsupported_error(option, "explain the model that was exported")

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return super().lower(self.add_prefix(preprocessing))

    def read_layers(self) -> list[Layer]:
        return list(self._network.network.layers)

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return self._network.float_type

    def get_links(self, dtype: Any) -> dict[str, Link]:
        if not self.classes:
            return {PREDICTION: IDENTITY}
        activations = OutputActivation.PAIR, OutputActivation.SOFTMAX
        has_probability = self._network.score_activation in activations
        return {PROBABILITY: make_sigmoid(dtype)} if has_probability else {}


def _find_ancestors(
    graph: onnx.GraphProto, outputs: Sequence[str], stop: str
) -> list[onnx.NodeProto]:
    """Return, in order, the nodes that compute `outputs` from the tensor `stop` or the inputs."""
    needed, nodes = set(outputs) - {stop}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed |= set(node.input) - {stop}
    return nodes[::-1]
