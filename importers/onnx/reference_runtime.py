"""onnx's reference evaluator, corrected so that it can stand in for onnxruntime."""

from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ...models.graph.builder import SymbolicTensor
from ...models.graph.graph import Graph
from ...models.graph.heads import Tracer
from .node import OnnxNode, read_attributes, read_tensor
from .operators import OPERATORS
from .trees import OnnxTrees

_TRANSLATED_OPERATORS = "AveragePool", "ConvTranspose", "MaxPool", "Pad", "Resize", "Upsample"
"""The evaluator gets these wrong for some attributes, or runs them in Python loops."""


def create_reference_evaluator(proto: onnx.ModelProto) -> ReferenceEvaluator:
    """Modifies `proto`."""
    for sparse in proto.graph.sparse_initializer:
        dense = numpy_helper.from_array(read_tensor(sparse), sparse.values.name)
        proto.graph.initializer.append(dense)
    proto.graph.ClearField("sparse_initializer")
    translated = (type(name, (_TranslatedOperator,), {}) for name in _TRANSLATED_OPERATORS)
    operators = [BatchNormalization, Constant, LogSoftmax, Softmax, ZipMap, *translated]
    operators += [TreeEnsembleClassifier, TreeEnsembleRegressor]
    return ReferenceEvaluator(proto, new_ops=operators)


class _Operator(OpRun):
    op_domain = ""

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_attributes(self.onnx_node)

    @property
    def opset(self) -> int:
        return int(self.run_params["opsets"][""])


class _TranslatedOperator(_Operator):
    """Evaluates the importer's own translation of a node, in float64."""

    _cached: tuple[tuple[int, ...], Graph] | None = None

    def _run(self, x: Any, *constants: Any, **_: Any) -> tuple[Any, ...]:
        if self._cached is None:
            tracer = Tracer(x.size)
            inputs = [SymbolicTensor(tracer.inputs.ids.reshape(x.shape)), *constants]
            node = OnnxNode(tracer, self.opset, inputs, self.settings, 1)
            result = OPERATORS[self.onnx_node.op_type](node)
            assert isinstance(result, SymbolicTensor)
            self._cached = result.shape, tracer.build(result)
        shape, graph = self._cached
        result = graph.compute_scores(x.reshape(1, -1).astype(np.float64))
        return (result.reshape(shape).astype(x.dtype),) * len(self.onnx_node.output)


class BatchNormalization(_Operator):
    """The evaluator mixes in the batch's statistics below opset 14."""

    def _run(self, x: Any, *statistics: Any, **_: Any) -> tuple[Any, ...]:
        scale, shift, mean, variance = (
            array.reshape(array.shape + (1,) * (x.ndim - 1 - array.ndim)) for array in statistics
        )
        factor = 1 / np.sqrt(variance + self.settings.get("epsilon", 1e-5)) * scale
        return ((x * factor + (shift - mean * factor)).astype(x.dtype),)


class Constant(_Operator):
    """The evaluator does not expand `sparse_value`."""

    def _run(self, **_: Any) -> tuple[Any, ...]:
        return (OPERATORS["Constant"](OnnxNode(Tracer(1), self.opset, [], self.settings, 1)),)


class Softmax(_Operator):
    """Below opset 13, it runs over all axes from `axis` on, which the evaluator ignores."""

    def _run(self, x: Any, **_: Any) -> tuple[Any, ...]:
        axes: tuple[int, ...]
        if self.opset >= 13:
            axes = (self.settings.get("axis", -1),)
        else:
            axes = tuple(range(x.ndim)[self.settings.get("axis", 1) :])
        shifted = x - x.max(axes, keepdims=True)
        total = np.exp(shifted).sum(axes, keepdims=True)
        if isinstance(self, LogSoftmax):
            return (shifted - np.log(total),)
        return (np.exp(shifted) * (1 / total),)


class LogSoftmax(Softmax):
    pass


class ZipMap(_Operator):
    op_domain = "ai.onnx.ml"

    def _run(self, x: Any, **_: Any) -> tuple[Any, ...]:
        return (x,)


class TreeEnsembleRegressor(_Operator):
    """The evaluator walks trees in Python, and decides between two classes differently."""

    op_domain = "ai.onnx.ml"

    @cached_property
    def trees(self) -> OnnxTrees:
        node = OnnxNode(Tracer(1), 1, [], self.settings, 1)
        return OnnxTrees(node, is_classifier=isinstance(self, TreeEnsembleClassifier))

    def _run(self, x: Any, **_: Any) -> tuple[Any, ...]:
        return (self.trees.compute_scores(x).astype(np.float32),)


class TreeEnsembleClassifier(TreeEnsembleRegressor):
    def _run(self, x: Any, **_: Any) -> tuple[Any, ...]:
        trees, scores = self.trees, self.trees.compute_scores(x)
        is_binary = scores.shape[1] == 1
        indices = (scores[:, 0] > trees.cutoff) * 1 if is_binary else scores.argmax(axis=1)
        if is_binary:
            is_probability = trees.cutoff and trees.post_transform == "NONE"
            scores = np.hstack([1 - scores if is_probability else -scores, scores])
        if trees.post_transform == "LOGISTIC":
            scores = np.exp(-np.logaddexp(0, -scores))
        elif trees.post_transform == "SOFTMAX":
            scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        return np.array(trees.classes)[indices], scores.astype(np.float32)
