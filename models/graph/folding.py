"""Lowers a piecewise-linear graph to dense layers, by multiplying out the maps between ReLUs."""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...runtime.arrays import Floats, Ints
from ..exact import ROUNDOFF
from ..network import Layer
from .builder import GraphBuilder, check_size
from .graph import SPARE_OPERATIONS, AffineNode, Graph, NonlinearNode
from .nonlinearities import Maximum
from .rounding import RoundingAnalysis, compute_integer_scale

MAX_DENSE_WEIGHTS = 2**25
_MAX_REFOLDED_WEIGHTS = 2**20
_DENSE_WEIGHTS = "weights as dense layers"

type _Selection = list[tuple[int, Ints]]
"""The neurons of a layer, in order: nodes, each with the indices of some of its values."""


class DenseLowering:
    """A node's level is the layer that computes it. A value that skips a layer passes it on."""

    def __init__(self, graph: Graph) -> None:
        if any(isinstance(node.function, Maximum) for node in graph.nonlinear_nodes):
            builder = GraphBuilder(graph.input_count)
            graph = builder.build(builder.add_graph(graph, builder.inputs, expand_maxima=True))
        self.graph = graph
        self.levels, depths = [0], [0]
        for node in graph.nodes[1:]:
            self.levels.append(1 + max((depths[source] for source in node.sources), default=0))
            depths.append(self.levels[-1] - isinstance(node, AffineNode))

    @property
    def min_weight_count(self) -> int:
        """The number of dense weights, not counting those of skip connections."""
        widths = Counter({0: self.graph.input_count, self.levels[-1]: self.graph.output_count})
        for node, level in zip(self.graph.nodes, self.levels, strict=True):
            widths[level] += node.size * isinstance(node, NonlinearNode)
        return sum(widths[a] * widths[b] for a, b in pairwise(range(self.levels[-1] + 1)))

    def fold_layers(self) -> tuple[Layer, ...]:
        """Raise `UnsupportedError` if the layers need more than `MAX_DENSE_WEIGHTS` weights."""
        check_size(self.min_weight_count, MAX_DENSE_WEIGHTS, _DENSE_WEIGHTS)
        nodes_by_level = defaultdict(list)
        for index, level in enumerate(self.levels):
            nodes_by_level[level].append(index)
        layers, weight_count = [], 0
        selection: _Selection = [(len(self.levels) - 1, np.arange(self.graph.output_count))]
        for level in range(self.levels[-1], 0, -1):
            layer, selection = _LayerBuilder(self, level, selection).fold_level(
                nodes_by_level[level]
            )
            weight_count += layer.weights.size
            check_size(weight_count, MAX_DENSE_WEIGHTS, _DENSE_WEIGHTS)
            layers.append(layer)
        return tuple(reversed(layers))

    def preserves_signs(self, layers: tuple[Layer, ...]) -> bool:
        """Whether folding into `layers` summed no terms of opposite signs."""
        if not any(
            self.levels[source] == level
            for node, level in zip(self.graph.nodes, self.levels, strict=True)
            for source in node.sources
            if isinstance(node, AffineNode)
        ):
            return True
        if sum(layer.weights.size for layer in layers) > _MAX_REFOLDED_WEIGHTS:
            return False
        absolute_layers = DenseLowering(self._rounding.absolute_graph).fold_layers()
        return all(
            np.array_equal(layer.abs_weights, absolute.weights)
            for layer, absolute in zip(layers, absolute_layers, strict=True)
        )

    def bound_errors(self, input_magnitudes: Floats) -> Floats:
        """Bound the difference between each output of the folded layers and of the graph."""
        if self._is_exact:
            return np.zeros(self.graph.output_count)
        magnitudes: Floats = self._rounding.bound_magnitudes(input_magnitudes)[-1][:, 0]
        return magnitudes * (self._operation_count * ROUNDOFF)

    @cached_property
    def _rounding(self) -> RoundingAnalysis:
        return RoundingAnalysis(self.graph, 0.0)

    @cached_property
    def _operation_count(self) -> int:
        """The most roundings along any path, where a product sums over a whole node."""
        counts: list[int] = []
        for node in self.graph.nodes:
            earlier = max((counts[source] for source in node.sources), default=0)
            counts.append(earlier + 2 * node.size + SPARE_OPERATIONS)
        return counts[-1]

    @cached_property
    def _is_exact(self) -> bool:
        """Whether folding multiplies no weights, or only ones with few enough bits."""
        nodes, levels = self.graph.nodes, self.levels
        affine = {i: node for i, node in enumerate(nodes) if isinstance(node, AffineNode)}
        if any(node.rounded for node in affine.values()):
            return False
        chained_levels = {
            levels[index]
            for index, node in affine.items()
            if any(levels[source] == levels[index] for source in node.sources)
        }
        magnitudes, scales = [np.ones((node.size, 1)) for node in nodes], [1.0] * len(nodes)
        for index, node in affine.items():
            if levels[index] not in chained_levels:
                continue
            total, scale = np.abs(node.bias)[:, None], 1.0
            for source, weights in node.terms:
                is_chained = levels[source] == levels[index]
                values = magnitudes[source] if is_chained else np.ones_like(magnitudes[source])
                total = total + weights.take_absolute().apply(values)
                scale = max(scale, scales[source] if is_chained else 1.0)
            # At least 1, since folding multiplies from the last node back, in partial products.
            magnitudes[index] = np.maximum(total, 1.0)
            scales[index] = compute_integer_scale(node, scale)
            if magnitudes[index].max() * scales[index] >= 2.0**53:
                return False
        return True


class _LayerBuilder:
    """Back-substitutes the selected values until they depend only on nodes of lower levels."""

    def __init__(self, lowering: DenseLowering, level: int, selection: _Selection) -> None:
        self._nodes, self._levels, self._level = lowering.graph.nodes, lowering.levels, level
        self._width = sum(len(indices) for _, indices in selection)
        self._bias, self._relu_mask = np.zeros(self._width), np.zeros(self._width, bool)
        self._coefficients: dict[int, Floats] = {}
        """By node, the coefficient of each of its values in each neuron of the layer."""
        start = 0
        for index, indices in selection:
            self._select_neurons(index, indices, slice(start, start := start + len(indices)))

    def fold_level(self, level_nodes: list[int]) -> tuple[Layer, _Selection]:
        """Return the layer, and the values that it reads."""
        for index in reversed(level_nodes):
            if index in self._coefficients and isinstance(node := self._nodes[index], AffineNode):
                coefficients = self._coefficients.pop(index)
                self._bias += node.bias @ coefficients
                for source, weights in node.terms:
                    block = self._get_coefficients(source)
                    block += weights.apply_transpose(coefficients)
        if self._level == 1:
            return Layer(self._get_coefficients(0), self._bias, self._relu_mask), []
        selection = [
            (index, used)
            for index, block in sorted(self._coefficients.items())
            if len(used := np.flatnonzero(block.any(axis=1)))
        ]
        # A constant layer still reads one value, so that the previous layer is not empty.
        selection = selection or [(0, np.zeros(1, np.int64))]
        matrix = np.vstack([self._get_coefficients(index)[used] for index, used in selection])
        return Layer(matrix, self._bias, self._relu_mask), selection

    def _select_neurons(self, index: int, indices: Ints, neurons: slice) -> None:
        node = self._nodes[index]
        if isinstance(node, NonlinearNode) and self._levels[index] == self._level:
            self._relu_mask[neurons] = True
            index, node = node.source, self._nodes[node.source]
        if self._levels[index] < self._level or not isinstance(node, AffineNode):
            self._get_coefficients(index)[indices, np.r_[neurons]] += 1
            return
        self._bias[neurons] += node.bias[indices]
        for source, weights in node.terms:
            block = self._get_coefficients(source)
            check_size(weights.entry_count, MAX_DENSE_WEIGHTS, _DENSE_WEIGHTS)
            rows = weights.to_matrix()[indices]
            block[:, neurons] += (rows if isinstance(rows, np.ndarray) else rows.toarray()).T

    def _get_coefficients(self, index: int) -> Floats:
        if index not in self._coefficients:
            row_count = self._nodes[index].size + sum(map(len, self._coefficients.values()))
            check_size(row_count * self._width, 2 * MAX_DENSE_WEIGHTS, _DENSE_WEIGHTS)
            self._coefficients[index] = np.zeros((self._nodes[index].size, self._width))
        return self._coefficients[index]
