"""Partial evaluation of a graph for many boxes in which the same few inputs vary."""

import numpy as np

from ...models.graph.builder import PADDING, GraphBuilder, SymbolicTensor
from ...models.graph.graph import AffineNode, NonlinearNode
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ...runtime.tensors import Backend
from .device_graph import DeviceGraph
from .propagation import MAX_CHUNK_ELEMENTS, GraphBounds

_MAX_VARYING_FRACTION, _MAX_PASS_COST = 0.25, 2**24


class Specialization:
    """The part of a graph that depends on `free_inputs`, in real arithmetic.

    Its inputs are those, followed by parameters: the constants that the rest of the graph
    contributes. Each box of `boxes`, shaped (2, input, box), gives one set of parameters.
    """

    def __init__(
        self, graph: DeviceGraph, varying_masks: list[Bools], boxes: Floats, deadline: Deadline
    ) -> None:
        self.free_inputs = np.flatnonzero(varying_masks[0])
        self._source = graph if graph.backend == Backend() else DeviceGraph(graph.host, Backend())
        self._masks = varying_masks
        self._rows = [self._select_parameters(index) for index in range(1, len(varying_masks))]
        chunk_size = max(MAX_CHUNK_ELEMENTS // graph.activation_count, 1)
        chunks = [
            self._bound_parameters(boxes[..., start : start + chunk_size], deadline)
            for start in range(0, boxes.shape[2], chunk_size)
        ]
        self._lower, self._upper = np.concatenate(chunks, 2)
        self.graph = self._build_graph(graph.backend)

    @classmethod
    def from_graph(
        cls, graph: DeviceGraph, free_mask: Bools, boxes: Floats, deadline: Deadline
    ) -> Specialization | None:
        """Return `None` unless most of the graph is constant."""
        if graph.roundoff or graph.pass_cost > _MAX_PASS_COST:
            return None
        masks = [free_mask]
        for node in graph.host.nodes[1:]:
            if isinstance(node, NonlinearNode):
                masks.append(masks[node.source].reshape(-1, node.size).any(0))
            elif isinstance(node, AffineNode):
                reached = (m.take_absolute().apply(masks[i][:, None] * 1.0) for i, m in node.terms)
                masks.append(sum(reached, np.zeros((node.size, 1)))[:, 0] > 0)
        is_small = (
            sum(map(np.count_nonzero, masks)) <= _MAX_VARYING_FRACTION * graph.activation_count
        )
        return cls(graph, masks, boxes, deadline) if is_small and masks[-1].all() else None

    def convert_boxes(self, lower: Floats, upper: Floats, box_indices: Ints) -> list[Floats]:
        """Return the bounds on this graph's inputs, for boxes of the original inputs."""
        return [
            np.concatenate([ends[self.free_inputs], parameters.take(box_indices, 1)])
            for ends, parameters in ((lower, self._lower), (upper, self._upper))
        ]

    def _select_parameters(self, index: int) -> Ints:
        """Return an affine node's varying rows, or a nonlinear node's constant arguments."""
        node, mask = self._source.host.nodes[index], self._masks[index]
        if isinstance(node, NonlinearNode):
            mask = np.tile(mask, node.function.arity) & ~self._masks[node.source]
        return np.flatnonzero(mask)

    def _bound_parameters(self, boxes: Floats, deadline: Deadline) -> Floats:
        bounds = GraphBounds(self._source, boxes[0], boxes[1])
        bounds.propagate_all(0, None, deadline)
        parts = []
        for index, rows in enumerate(self._rows, 1):
            node = self._source.double.nodes[index]
            if isinstance(node, NonlinearNode):
                parts.append([ends[node.source][rows] for ends in (bounds.lower, bounds.upper)])
            elif isinstance(node, AffineNode) and len(rows):
                centers, radii = {}, {}
                for source in node.sources:
                    lower, upper = (
                        np.where(self._masks[source][:, None], 0.0, ends[source])
                        for ends in (bounds.lower, bounds.upper)
                    )
                    centers[source] = (upper + lower) / 2
                    radii[source] = (upper - lower) / 2 + self._source.float64_rate * abs(
                        centers[source]
                    )
                center = (node.apply_terms(centers, boxes[0]) + node.bias[:, None])[rows]
                radius = bounds.apply_absolute(index, radii)[rows]
                radius += self._source.float64_rate * (radius + node.bias_magnitude[rows, None])
                parts.append([center - radius, center + radius])
        return np.concatenate(parts, 1)

    def _build_graph(self, backend: Backend) -> DeviceGraph:
        builder = GraphBuilder(len(self.free_inputs) + len(self._lower))
        sizes = [len(self.free_inputs), *map(len, self._rows)]
        input_groups = np.split(builder.inputs.ids, np.cumsum(sizes[:-1]))
        ids: list[Ints] = []
        for node, mask, values in zip(
            self._source.host.nodes, self._masks, input_groups, strict=True
        ):
            if isinstance(node, NonlinearNode) and mask.any():
                arguments = ids[node.source].reshape(-1, node.size)[:, mask].copy()
                arguments[arguments == PADDING] = values
                values = builder.add_nonlinearity(
                    node.function, *map(SymbolicTensor, arguments)
                ).ids
            elif isinstance(node, AffineNode) and mask.any():
                addends = [(SymbolicTensor(values), 1.0)]
                for source, linear_map in node.terms:
                    if len(columns := np.flatnonzero(self._masks[source])):
                        matrix = linear_map.to_matrix()[np.flatnonzero(mask)][:, columns].T
                        weights = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
                        product = builder.add_dense(
                            ids[source][None, columns], weights, np.zeros(len(values))
                        )
                        addends.append((SymbolicTensor(product.ids[0]), 1.0))
                values = builder.add_weighted_sum(addends).ids
            ids.append(np.full(node.size, PADDING))
            ids[-1][mask] = values
        return DeviceGraph(builder.build(SymbolicTensor(ids[-1])), backend)
