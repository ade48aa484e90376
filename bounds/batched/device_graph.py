"""An operator graph on a backend, with the rounding-error model that all bounds share."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...models.exact import ROUNDOFF
from ...models.graph.graph import AffineNode, AffineTerm, Graph, GraphNode, remove_unused_nodes
from ...models.graph.linear_maps import DiagonalMap
from ...runtime.arrays import Floats
from ...runtime.tensors import Backend, to_numpy


class DeviceGraph:
    """`roundoff` is the unit roundoff of the runtime that bounds must cover, or 0 for none."""

    def __init__(self, graph: Graph, backend: Backend, roundoff: float = 0.0) -> None:
        self.host = fuse_elementwise_nodes(graph)
        self.backend, self.roundoff = backend, roundoff
        self.double = self.host.convert(backend)
        self.absolute = self.host.convert(backend, absolute=True)
        nodes = self.host.nodes
        longest_sum = max(
            node.size + (node.operation_count if isinstance(node, AffineNode) else 0)
            for node in nodes
        )
        self.float64_rate = 2 * (longest_sum + 2 * len(nodes) + 64) * ROUNDOFF
        """Bounds the relative error of any float64 sum in a forward or backward pass."""
        self.activation_count = sum(node.size for node in nodes)
        self.pass_cost = sum(m.entry_count for m in self.host.linear_maps) + self.activation_count
        """The multiplications in one evaluation."""

    @cached_property
    def single(self) -> Graph:
        return self.host.convert(self.backend.single_precision)

    def evaluate(self, inputs: Floats) -> Floats:
        """Return the float64 outputs for `inputs` of shape (input, batch), on the host."""
        return np.asarray(to_numpy(self.double.evaluate_nodes(self.backend.convert(inputs))[-1]))

    def get_error_rate(self, index: int) -> float:
        """Bound an affine node's error relative to the sum of its terms' absolute values."""
        node = self.host.nodes[index]
        assert isinstance(node, AffineNode)
        return float(np.expm1(node.operation_count * self.roundoff)) + self.float64_rate


@dataclass(frozen=True, eq=False, kw_only=True)
class _FusedNode(AffineNode):
    """Several affine nodes multiplied out. It keeps the rounding terms of the separate nodes."""

    constant_sum: Floats
    longest_path: int

    @property
    def bias_magnitude(self) -> Floats:
        return self.constant_sum

    @cached_property
    def operation_count(self) -> int:
        return max(self.longest_path, sum(term.linear_map.fan_in for term in self.terms))


def count_consumers(graph: Graph) -> Counter[int]:
    return Counter(source for node in graph.nodes for source in node.sources)


def fuse_elementwise_nodes(graph: Graph) -> Graph:
    """Merge batch normalisation and residual sums into the affine nodes that only they read."""
    nodes, consumer_counts = list(graph.nodes), count_consumers(graph)
    for index, node in enumerate(nodes):
        if not isinstance(node, AffineNode):
            continue
        terms: list[AffineTerm] = []
        bias, constant_sum, inner_counts = node.bias, node.bias_magnitude, []
        for term in node.terms:
            source = nodes[term.source]
            scaled = _scale_terms(source, term) if consumer_counts[term.source] == 1 else None
            terms.extend([term] if scaled is None else scaled)
            if scaled is not None and isinstance(source, AffineNode):
                bias = bias + term.linear_map.weights * source.bias
                constant_sum = constant_sum + abs(term.linear_map.weights) * source.bias_magnitude
                inner_counts.append(source.operation_count)
        if inner_counts:
            longest_path = node.operation_count + max(inner_counts)
            nodes[index] = _FusedNode(
                tuple(terms), bias, True, constant_sum=constant_sum, longest_path=longest_path
            )
    return remove_unused_nodes(nodes)


def _scale_terms(source: GraphNode, reader: AffineTerm) -> list[AffineTerm] | None:
    if not (isinstance(source, AffineNode) and isinstance(reader.linear_map, DiagonalMap)):
        return None
    terms = []
    for index, linear_map in source.terms:
        if (scaled := linear_map.scale_rows(reader.linear_map.weights)) is None:
            return None
        terms.append(AffineTerm(index, scaled))
    return terms
