"""Imports an ONNX network as an operator graph."""

import os
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import InputError, UnsupportedError
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import Head
from ...models.specification import Declarations, TensorSpec
from ...models.traced import TracedModel
from ...runtime.arrays import Floats
from ..vnnlib.declarations import bind_tensors
from .files import find_external_tensors, read_onnx
from .runtime import OnnxRuntime
from .translation import FLOAT_TYPES, GraphTranslator

MAX_NODES = 20_000
MAX_OPSET = 29
"""The operators' semantics are known up to this version."""
_PIPELINE_OPERATORS = frozenset({
    "Binarizer", "Imputer", "LabelEncoder", "OneHotEncoder",
    "TreeEnsembleClassifier", "TreeEnsembleRegressor",
})  # fmt: skip


def import_onnx(
    source: str | os.PathLike[str] | onnx.ModelProto,
    declarations: Declarations | None = None,
) -> OnnxModel:
    """With `declarations`, keep the inputs and outputs that a property reads, in its order."""
    if isinstance(source, onnx.ModelProto):
        return OnnxModel(source, OnnxRuntime(source.SerializeToString()), declarations)
    return _import_file(source, *read_onnx(source), declarations)


def load_onnx(path: str | os.PathLike[str]) -> OnnxModel | onnx.ModelProto:
    """Import a network. A pipeline is only read, since its import depends on the features."""
    proto, content = read_onnx(path)
    return proto if is_pipeline(proto) else _import_file(path, proto, content, None)


def is_pipeline(proto: onnx.ModelProto) -> bool:
    return any(node.op_type in _PIPELINE_OPERATORS for node in proto.graph.node)


def _import_file(
    path: str | os.PathLike[str],
    proto: onnx.ModelProto,
    content: bytes,
    declarations: Declarations | None,
) -> OnnxModel:
    try:
        return OnnxModel(proto, OnnxRuntime(content), declarations)
    except InputError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None


class OnnxModel(TracedModel):
    def __init__(
        self, proto: onnx.ModelProto, runtime: OnnxRuntime, declarations: Declarations | None
    ) -> None:
        graph, opset, self._runtime = proto.graph, check_model(proto), runtime
        inputs = read_inputs(graph, kinds="iu")
        input_names = list(inputs)
        if declarations and declarations.version == 2:
            input_names = bind_tensors(declarations.inputs, input_names, "input")
        self.inputs = tuple(inputs[name] for name in input_names)
        if all(tensor.size == 1 for tensor in self.inputs):
            self.input_names = tuple(input_names)
        translator = GraphTranslator(graph, self.inputs, opset)
        names = _select_outputs(translator, [output.name for output in graph.output], declarations)
        values = {name: translator.get_output(name) for name in names}
        labels = {name: value for name, value in values.items() if isinstance(value, Head)}
        scores = {name: v.ids for name, v in values.items() if isinstance(v, SymbolicTensor)}
        label = next(iter(labels.values()), None)
        if len(labels) > 1 or (label and len(set(label.labels or ())) < len(label.labels or ())):
            raise UnsupportedError("it must output at most one label, of classes that are distinct")
        self._label_names, self._score_names = list(labels), list(scores)
        self.outputs = tuple(
            TensorSpec(name, values[name].shape, translator.dtypes.get(name))
            for name in scores or labels
        )
        flat_scores = SymbolicTensor(np.concatenate([*scores.values()], None)) if scores else None
        has_regressor = any(node.op_type == "LinearRegressor" for node in graph.node)
        is_scalar = not labels and sum(tensor.size for tensor in self.outputs) == 1
        self.max_integer = translator.max_integer
        self.is_regressor = is_scalar and (has_regressor or _is_exported_regressor(proto))
        super().__init__(translator.tracer, flat_scores, label, translator.float_type)

    def select_tensors(self, declarations: Declarations) -> TracedModel:
        is_bound = any(tensor.onnx_name for tensor in declarations.inputs + declarations.outputs)
        if not is_bound and len(self.inputs) == len(self._score_names + self._label_names) == 1:
            return self
        return OnnxModel(onnx.load_from_string(self._runtime.content), self._runtime, declarations)

    def run_row(self, row: Floats) -> tuple[Floats, int | None]:
        feed, start = {}, 0
        for name, shape, dtype, _ in self.inputs:
            part = row[start : (start := start + int(np.prod(shape)))]
            feed[name] = part.astype(dtype).reshape(shape)
            if np.dtype(dtype).kind != "f" and (feed[name].ravel() != part).any():
                raise InputError(f"the input {name!r} takes whole numbers of type {dtype} only")
        results = self._runtime.run(self._score_names + self._label_names, feed)
        label_index = None
        if self._label_names:
            label = np.ravel(results.pop()).tolist()[0]
            label_index = self.classes.index(label)
            results = results or [np.array(label_index if isinstance(label, str) else label)]
        parts = [list(r[0].values()) if isinstance(r, list) else np.ravel(r) for r in results]
        return np.concatenate(parts, dtype=np.float64), label_index


def check_model(proto: onnx.ModelProto) -> int:
    """Return the opset of the default domain."""
    opsets = {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}
    if not proto.graph.output or not opsets:
        raise InputError("the ONNX model is truncated or empty: it lacks outputs or an opset")
    if len(proto.graph.node) > MAX_NODES:
        raise UnsupportedError(
            f"it has {len(proto.graph.node):,} nodes; the limit is {MAX_NODES:,}"
        )
    if find_external_tensors(proto):
        raise InputError("its external weights are not loaded; pass the path of the file")
    if (opset := opsets.get("ai.onnx", 1)) > MAX_OPSET:
        raise UnsupportedError(f"it has opset {opset}; export it with opset {MAX_OPSET} or lower")
    for function in proto.functions:
        if function.domain in ("", "ai.onnx", "ai.onnx.ml"):
            raise UnsupportedError(f"a local function overrides the operator {function.name}")
    return int(opset)


def _select_outputs(
    translator: GraphTranslator, names: list[str], declarations: Declarations | None
) -> list[str]:
    """Return the outputs that are read. A property reads the scores, if there are any."""
    labels = [name for name in names if isinstance(translator.values.get(name), Head)]
    if declarations is None:
        has_errors = any(isinstance(translator.values.get(n), UnsupportedError) for n in names)
        return labels if labels and has_errors else names
    scores = [name for name in names if name not in labels]
    if declarations.version == 2:
        is_complete = len(declarations.outputs) == len(names)
        is_bound = any(tensor.onnx_name for tensor in declarations.outputs)
        candidates = names if is_complete or is_bound or not scores else scores
        selected = bind_tensors(declarations.outputs, candidates, "output")
        if set(selected) & set(labels) and len(selected) > 1:
            raise UnsupportedError("a property may read either the label or the scores, not both")
        return selected or scores or names
    total_size = 0
    for count, name in enumerate(scores, 1):
        total_size += int(np.prod(translator.get_output(name).shape))
        if total_size >= declarations.output_count:
            return scores[:count]
    return scores or names


def _is_exported_regressor(proto: onnx.ModelProto) -> bool:
    """skl2onnx and onnxmltools give every classifier a label, and name a regressor's output so."""
    is_exporter = proto.producer_name in ("skl2onnx", "OnnxMLTools")
    return is_exporter and proto.graph.output[0].name.startswith("variable")


def read_inputs(graph: onnx.GraphProto, kinds: str) -> dict[str, TensorSpec]:
    """`kinds` are the NumPy kinds that an input may have, besides floats."""
    constants = {
        t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))
    }
    if not (inputs := [info for info in graph.input if info.name not in constants]):
        raise InputError("the ONNX model has no input")
    return {info.name: _read_input(info, kinds) for info in inputs}


def _read_input(info: onnx.ValueInfoProto, kinds: str) -> TensorSpec:
    tensor = info.type.tensor_type
    dtype: Any = None
    if tensor.elem_type in helper.get_all_tensor_dtypes():
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype is None or (dtype not in FLOAT_TYPES and dtype.kind not in kinds):
        raise UnsupportedError(f"the input {info.name!r} is not a tensor of numbers")
    lengths = [dimension.dim_value for dimension in tensor.shape.dim]
    if not tensor.HasField("shape") or any(length < 1 for length in lengths[1:]):
        raise UnsupportedError(
            f"the input {info.name!r} has no fixed shape; only its first axis may be left open"
        )
    return TensorSpec(info.name, tuple(max(length, 1) for length in lengths), dtype)
