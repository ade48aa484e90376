"""Records tensor operations as an operator graph.

Each scalar that depends on the input has an id, and a symbolic tensor is an array of ids.
Reshaping, slicing and broadcasting are therefore NumPy's own, and only arithmetic adds nodes.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import InputError, UnsupportedError
from ...runtime.arrays import Floats, Ints
from .convolution import ConvolutionGeometry, ConvolutionMap
from .graph import (
    AffineNode,
    AffineTerm,
    Graph,
    GraphNode,
    InputNode,
    NonlinearNode,
    remove_unused_nodes,
)
from .linear_maps import DenseMap, DiagonalMap, LinearMap, SparseMap
from .nonlinearities import Maximum, Nonlinearity, Relu

MAX_ACTIVATIONS = 2**24
MAX_PARAMETERS = 2**28
PADDING = -1
"""The id of a value that is always 0."""
_MIN_SPARSE_SIZE, _MAX_SPARSE_DENSITY = 2**14, 0.03


@dataclass(frozen=True, slots=True, eq=False)
class SymbolicTensor:
    ids: Ints

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape


class GraphBuilder:
    """The ids below `input_count` are the inputs. `rounded` arguments are as in `AffineNode`."""

    def __init__(self, input_count: int) -> None:
        self.input_count = check_size(input_count, MAX_ACTIVATIONS, "inputs")
        self._nodes: list[GraphNode] = [InputNode(input_count)]
        self._first_ids = [0, input_count]
        self._parameter_count = 0

    @property
    def inputs(self) -> SymbolicTensor:
        return SymbolicTensor(np.arange(self.input_count))

    def build(self, outputs: SymbolicTensor) -> Graph:
        """Return the graph of `outputs`, flattened. The builder remains usable."""
        index = self._materialize_node(outputs.ids)
        if not isinstance(self._nodes[index], AffineNode):
            identity = AffineTerm(index, DiagonalMap(np.ones(outputs.ids.size)))
            self._append_node(AffineNode((identity,), np.zeros(outputs.ids.size), is_copy=True))
            index = len(self._nodes) - 1
        return remove_unused_nodes(self._nodes[: index + 1])

    def to_symbolic(self, tensor: Any) -> SymbolicTensor:
        """Return `tensor` as a symbolic tensor, adding a node if it is a constant."""
        return tensor if isinstance(tensor, SymbolicTensor) else self.add_weighted_sum([], tensor)

    def add_dense(
        self, rows: Ints, weights: Any, bias: Floats, *, rounded: bool = False
    ) -> SymbolicTensor:
        """Return `rows @ weights + bias` for a matrix of ids. `weights` may be a SciPy array.

        A mostly zero matrix is stored sparse, and is never copied to float64 in full.
        """
        from scipy.sparse import csr_array, eye_array, kron

        linear_map: LinearMap
        if isinstance(weights, np.ndarray) and (
            weights.size < _MIN_SPARSE_SIZE
            or np.count_nonzero(nonzero := weights != 0) > _MAX_SPARSE_DENSITY * weights.size
        ):
            self._count_parameters(weights.size)
            linear_map = DenseMap(np.ascontiguousarray(to_finite_floats(weights.T)), len(rows))
        else:
            if isinstance(weights, np.ndarray):
                indices = np.divmod(np.flatnonzero(nonzero), weights.shape[1])
                weights = csr_array((to_finite_floats(weights[indices]), indices), weights.shape)
            self._count_parameters(len(rows) * weights.nnz)
            linear_map = SparseMap(csr_array(kron(eye_array(len(rows)), weights.T, format="csr")))
            to_finite_floats(linear_map.parameters)
        term = AffineTerm(self._materialize_node(rows), linear_map)
        node = AffineNode((term,), np.tile(bias, len(rows)), rounded)
        return SymbolicTensor(self._append_node(node).reshape(len(rows), -1))

    def add_convolution(
        self,
        x: SymbolicTensor,
        kernel: Floats,
        bias: Floats,
        *,
        output_shape: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int],
        padding: Sequence[int],
        group_count: int = 1,
        transposed: bool = False,
    ) -> SymbolicTensor:
        """Convolve `x` of shape (batch, channel, *space), with `kernel` in ONNX's layout.

        `output_shape` is spatial, and `padding` has the amount before each spatial axis.
        """
        batch_size, channel_count, *input_shape = x.shape
        kernel_channels = len(kernel) if transposed else kernel.shape[1] * group_count
        if kernel_channels != channel_count or kernel.ndim != x.ids.ndim or min(output_shape) < 1:
            raise InputError(f"the kernel {kernel.shape} does not fit the shape {x.shape}")
        self._count_parameters(kernel.size)
        shapes = (output_shape, input_shape) if transposed else (input_shape, output_shape)
        settings = (*shapes, kernel.shape[2:], strides, dilations, padding)
        geometry = ConvolutionGeometry(*(tuple(map(int, setting)) for setting in settings))
        weights = to_finite_floats(kernel).reshape(
            group_count, len(kernel) // group_count, kernel.shape[1], -1
        )
        linear_map = ConvolutionMap(weights, geometry, transposed)
        check_size(batch_size * linear_map.shape[0], MAX_ACTIVATIONS, "values in one tensor")
        channel_bias = to_finite_floats(bias).reshape(-1, 1)
        position_count = math.prod(geometry.input_shape if transposed else geometry.output_shape)
        flat_bias = np.broadcast_to(
            channel_bias, (linear_map.shape[0] // position_count, position_count)
        ).ravel()
        images = [
            self._append_node(
                AffineNode((AffineTerm(self._materialize_node(image), linear_map),), flat_bias)
            )
            for image in x.ids
        ]
        return SymbolicTensor(np.reshape(images, (batch_size, -1, *output_shape)))

    def add_gather(
        self, ids: Ints, weights: Floats, bias: Floats, *, rounded: bool = False
    ) -> SymbolicTensor:
        """Sum `ids * weights` over the first axis and add `bias`, broadcasting all three."""
        shape = np.broadcast_shapes(ids.shape[1:], weights.shape[1:], bias.shape)
        size = check_size(math.prod(shape), MAX_ACTIVATIONS, "values in one tensor")
        self._count_parameters(len(ids) * size)
        full_shape = len(ids), *shape
        ids = np.broadcast_to(ids, full_shape).ravel()
        weights = np.broadcast_to(weights, full_shape).ravel()
        used = np.flatnonzero((ids != PADDING) & (weights != 0))
        ids, weights, rows = ids[used], weights[used], used % max(size, 1)
        producer_indices = np.searchsorted(self._first_ids, ids, side="right") - 1
        terms = []
        for producer_index in np.flatnonzero(np.bincount(producer_indices)).tolist():
            owned = producer_indices == producer_index
            columns, shape_2d = (
                ids[owned] - self._first_ids[producer_index],
                (size, self._nodes[producer_index].size),
            )
            terms.append(
                AffineTerm(
                    producer_index, _create_map(weights[owned], rows[owned], columns, shape_2d)
                )
            )
        has_duplicates = sum(term.linear_map.entry_count for term in terms) < len(used)
        rounded = rounded or (has_duplicates and bool((weights != np.round(weights)).any()))
        is_copy = (
            not (rounded or bias.any())
            and bool((weights == 1).all())
            and int(np.bincount(rows).max(initial=0)) <= 1
        )
        node = AffineNode(tuple(terms), np.broadcast_to(bias, shape).ravel(), rounded, is_copy)
        return SymbolicTensor(self._append_node(node).reshape(shape))

    def add_weighted_sum(
        self,
        terms: Sequence[tuple[SymbolicTensor, Any]],
        constant: Any = 0.0,
        *,
        rounded: bool = False,
    ) -> SymbolicTensor:
        """Return the sum of `tensor * factor` over `terms`, plus `constant`, with broadcasting."""
        bias = to_finite_floats(constant)
        factors = [to_finite_floats(factor) for _, factor in terms]
        shapes = [tensor.shape for tensor, _ in terms] + [factor.shape for factor in factors]
        shape = np.broadcast_shapes(bias.shape, *shapes)
        check_size(math.prod(shape), MAX_ACTIVATIONS, "values in one tensor")
        ids = np.array([np.broadcast_to(tensor.ids, shape) for tensor, _ in terms], np.int64)
        if len(terms) == 1 and (factors[0] == 1).all() and not rounded:
            if not bias.any():
                return SymbolicTensor(ids[0, ...])
            index = self._find_node(ids)
            if index and isinstance(node := self._nodes[index], AffineNode) and not node.bias.any():
                biased = replace(node, bias=np.broadcast_to(bias, shape).ravel(), is_copy=False)
                return SymbolicTensor(self._append_node(biased).reshape(shape))
        weights = np.array([np.broadcast_to(factor, shape) for factor in factors])
        stacked = (len(terms), *shape)
        return self.add_gather(
            ids.reshape(stacked), weights.reshape(stacked), bias, rounded=rounded
        )

    def add_nonlinearity(
        self, function: Nonlinearity, *arguments: SymbolicTensor
    ) -> SymbolicTensor:
        """Apply `function` elementwise to its `arity` arguments, with broadcasting."""
        shape = np.broadcast_shapes(*(argument.shape for argument in arguments))
        check_size(len(arguments) * math.prod(shape), MAX_ACTIVATIONS, "values in one tensor")
        ids = np.array([np.broadcast_to(argument.ids, shape) for argument in arguments])
        node = NonlinearNode(function, self._materialize_node(ids), math.prod(shape))
        return SymbolicTensor(self._append_node(node).reshape(shape))

    def add_graph(
        self, graph: Graph, inputs: SymbolicTensor, *, expand_maxima: bool = False
    ) -> SymbolicTensor:
        """Apply `graph` to `inputs`. With `expand_maxima`, ReLUs replace each `Maximum`."""
        indices = [self._materialize_node(inputs.ids)]
        ids = inputs.ids
        for node in graph.nodes[1:]:
            if isinstance(node, AffineNode):
                terms = tuple(
                    AffineTerm(indices[source], weights) for source, weights in node.terms
                )
                ids = self._append_node(replace(node, terms=terms))
            elif isinstance(node, NonlinearNode):
                source = indices[node.source]
                if expand_maxima and isinstance(node.function, Maximum):
                    windows = np.arange(*self._first_ids[source : source + 2])
                    ids = self._add_tournament(windows.reshape(-1, node.size))
                else:
                    ids = self._append_node(replace(node, source=source))
            indices.append(self._materialize_node(ids))
        return SymbolicTensor(ids)

    def _add_tournament(self, ids: Ints) -> Ints:
        """Return the maximum over axis 0 by `max(a, b) = b + relu(a - b)`, in logarithmic depth."""
        while half := len(ids) // 2:
            first, second = SymbolicTensor(ids[:half]), SymbolicTensor(ids[half : 2 * half])
            excess = self.add_nonlinearity(
                Relu(), self.add_weighted_sum([(first, 1), (second, -1)])
            )
            winners = self.add_weighted_sum([(excess, 1), (second, 1)])
            ids = np.concatenate([winners.ids, ids[2 * half :]])
        return ids.ravel()

    def _find_node(self, ids: Ints) -> int | None:
        """Return the index of the node whose values are exactly `ids`, in order."""
        if not ids.size or ids.flat[0] == PADDING:
            return None
        index = bisect_right(self._first_ids, ids.flat[0]) - 1
        first, stop = self._first_ids[index : index + 2]
        is_complete = ids.size == stop - first and np.array_equal(
            ids.ravel(), np.arange(first, stop)
        )
        return index if is_complete else None

    def _materialize_node(self, ids: Ints) -> int:
        """Return the index of a node whose values are `ids`, adding a copy node if necessary."""
        if (index := self._find_node(ids)) is not None:
            return index
        self.add_gather(ids.reshape(1, -1), np.ones(1), np.zeros(()))
        return len(self._nodes) - 1

    def _append_node(self, node: GraphNode) -> Ints:
        if not node.size:
            raise InputError("a tensor is empty")
        first = self._first_ids[-1]
        self._first_ids.append(check_size(first + node.size, MAX_ACTIVATIONS, "activations"))
        self._nodes.append(node)
        return np.arange(first, first + node.size)

    def _count_parameters(self, count: int) -> None:
        total = self._parameter_count + count
        self._parameter_count = check_size(total, MAX_PARAMETERS, "parameters")


def _create_map(weights: Floats, rows: Ints, columns: Ints, shape: tuple[int, int]) -> LinearMap:
    from scipy.sparse import csr_array

    diagonal = np.arange(shape[0])
    if shape[0] == shape[1] and all(np.array_equal(index, diagonal) for index in (rows, columns)):
        return DiagonalMap(weights)
    return SparseMap(csr_array((weights, (rows, columns)), shape=shape))


def to_finite_floats(numbers: Any) -> Floats:
    floats = np.asarray(numbers, np.float64)
    if not np.isfinite(floats).all():
        raise InputError("a weight is NaN or infinite")
    return floats


def check_size(size: int, limit: int, description: str) -> int:
    if size > limit:
        raise UnsupportedError(f"the network needs {size:,} {description}; the limit is {limit:,}")
    return size
