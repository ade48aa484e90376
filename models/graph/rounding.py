"""Floating-point error analysis of a graph, valid for any order of summation."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import Floats
from ...runtime.tensors import Backend
from ..exact import ROUNDOFF, UNDERFLOW, find_common_denominator
from .graph import SPARE_OPERATIONS, AffineNode, Graph, NonlinearNode, add_to_total
from .nonlinearities import Relu

_MAX_SCALE = 2**64


class NodeInterval(NamedTuple):
    """Encloses a node's real and computed values. Each array has the shape (size, batch)."""

    lower: Floats
    upper: Floats
    local_error: Floats
    """Bounds the error that the node's own operations add."""

    @property
    def magnitude(self) -> Floats:
        return np.maximum(-self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class RoundingAnalysis:
    """The error of a runtime with unit roundoff `roundoff`, plus that of float64 evaluation."""

    graph: Graph
    roundoff: float

    @cached_property
    def absolute_graph(self) -> Graph:
        return self.graph.convert(Backend(), absolute=True)

    @np.errstate(all="ignore")
    def propagate_intervals(
        self, low: Floats, high: Floats, *, casts_inputs: bool = True
    ) -> list[NodeInterval]:
        """Run interval arithmetic on boxes of shape (input_count, batch). NaN means unbounded."""
        unit = self.roundoff + 2 * ROUNDOFF
        precisions = (p for p in map(np.finfo, ("f2", "f4")) if float(p.eps) <= 2 * unit)
        underflow = next((float(precision.tiny) for precision in precisions), UNDERFLOW)
        error = (unit * np.maximum(-low, high) + underflow) * casts_inputs
        intervals = [NodeInterval(low - error, high + error, error)]
        for node, absolute in zip(self.graph.nodes, self.absolute_graph.nodes, strict=True):
            if isinstance(node, AffineNode) and isinstance(absolute, AffineNode):
                lower, upper, error = _bound_affine_node(node, absolute, intervals, unit)
                error += node.operation_count * underflow
            elif isinstance(node, NonlinearNode):
                arguments = map(node.split_arguments, intervals[node.source][:2])
                lower, upper = node.function.bound_interval(*arguments)
                error = node.function.bound_rounding_error(np.maximum(-lower, upper), unit)
            else:
                continue
            intervals.append(NodeInterval(lower - error, upper + error, error))
        return intervals

    @np.errstate(all="ignore")
    def bound_margin_errors(self, intervals: list[NodeInterval], rows: Floats) -> Floats:
        """Bound the error of `rows @ outputs` over one box, for a piecewise-linear graph.

        Each local error is weighted by an interval Jacobian, in midpoint-radius form. Unlike a
        product of layer norms, that keeps the cancellation between paths of opposite sign.
        """
        last_index = len(intervals) - 1
        centers, radii = {last_index: rows.T}, {last_index: np.zeros(rows.T.shape)}
        total = np.zeros(len(rows))
        for index in range(last_index, -1, -1):
            if index not in centers:
                continue
            node, absolute = self.graph.nodes[index], self.absolute_graph.nodes[index]
            center, radius = centers.pop(index), radii.pop(index)
            total += intervals[index].local_error[:, 0] @ (np.abs(center) + radius)
            if isinstance(node, AffineNode) and isinstance(absolute, AffineNode):
                for (source, weights), term in zip(node.terms, absolute.terms, strict=True):
                    add_to_total(centers, source, weights.apply_transpose(center))
                    add_to_total(radii, source, term.linear_map.apply_transpose(radius))
            elif isinstance(node, NonlinearNode):
                slope, slope_radius = _bound_slopes(node, intervals[node.source])
                radius = radius * (slope + slope_radius) + np.abs(center) * slope_radius
                add_to_total(centers, node.source, (center * slope).reshape(-1, len(rows)))
                add_to_total(radii, node.source, radius.reshape(-1, len(rows)))
        return total * (1 + 2**-20)

    @np.errstate(all="ignore")
    def estimate_errors(self, points: Floats, row: Floats) -> Floats:
        """Bound the error of `row @ outputs` at each of `points`, to first order."""
        values = self.graph.evaluate_nodes(np.ascontiguousarray(points.T))
        magnitudes = [np.abs(value) for value in values]
        unit, total = self.roundoff + 2 * ROUNDOFF, np.zeros(len(points))
        gradients = {len(values) - 1: np.repeat(row[:, None], len(points), 1)}
        for index in range(len(values) - 1, 0, -1):
            node, absolute = self.graph.nodes[index], self.absolute_graph.nodes[index]
            gradient = gradients.pop(index)
            if isinstance(node, AffineNode) and isinstance(absolute, AffineNode):
                magnitude = absolute.apply_terms(magnitudes, gradient) + absolute.bias[:, None]
                total += node.operation_count * unit * (np.abs(gradient) * magnitude).sum(0)
                for source, weights in node.terms:
                    add_to_total(gradients, source, weights.apply_transpose(gradient))
            elif isinstance(node, NonlinearNode):
                error = node.function.bound_rounding_error(magnitudes[index], unit)
                total += (np.abs(gradient) * error).sum(0)
                partials = node.function.differentiate(node.split_arguments(values[node.source]))
                add_to_total(gradients, node.source, (partials * gradient).reshape(-1, len(points)))
        return total

    def bound_magnitudes(self, input_magnitudes: Floats) -> list[Floats]:
        """Bound every partial sum of each node of a piecewise-linear graph."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.absolute_graph.evaluate_nodes(input_magnitudes[:, None])

    def find_exact_grid(self, input_magnitudes: Floats) -> float:
        """Return a step of all values if integer inputs cause no rounding at all, and else 0."""
        if not self.graph.is_piecewise_linear:
            return 0.0
        scales: list[float] = []
        for node in self.graph.nodes:
            scale = max((scales[source] for source in node.sources), default=1.0)
            if isinstance(node, AffineNode):
                scale = math.inf if node.rounded else compute_integer_scale(node, scale)
            if scale * self.roundoff > 1:
                return 0.0
            scales.append(scale)
        magnitudes = [magnitude.max() for magnitude in self.bound_magnitudes(input_magnitudes)]
        is_exact = (np.multiply(magnitudes, scales) * self.roundoff <= 1).all()
        return 1 / max(scales) if is_exact else 0.0


def compute_integer_scale(node: AffineNode, source_scale: float) -> float:
    """Return a power of two whose product with any partial sum of `node` is an integer."""
    denominators = (find_common_denominator(weights.parameters) for _, weights in node.terms)
    weight_scale = min(max(denominators, default=1), _MAX_SCALE)
    scale = max(source_scale * weight_scale, find_common_denominator(node.bias))
    return float(min(scale, _MAX_SCALE))


def _bound_affine_node(
    node: AffineNode, absolute: AffineNode, intervals: list[NodeInterval], unit: float
) -> tuple[Floats, Floats, Floats]:
    """Return the range of the real values, and a bound on the error of one evaluation.

    Each addition errs by `unit` times its result, which in any order lies between the sum of the
    negative terms and the sum of the positive ones.
    """
    batch_size = intervals[0].lower.shape[1]
    signed, unsigned = np.zeros((2, node.size, 2 * batch_size))
    for (source, weights), term in zip(node.terms, absolute.terms, strict=True):
        lower, upper, _ = intervals[source]
        positive, negative = upper.clip(0, None), lower.clip(None, 0)
        signed += weights.apply(np.hstack([lower + upper, positive + negative]))
        unsigned += term.linear_map.apply(np.hstack([upper - lower, positive - negative]))
    (center, imbalance), (radius, total) = np.hsplit(signed / 2, 2), np.hsplit(unsigned / 2, 2)
    count, bias = node.operation_count, node.bias[:, None]
    partial_sum = total + np.abs(imbalance) + np.abs(bias)
    error = np.expm1((count + SPARE_OPERATIONS + 1) * unit) * partial_sum * bool(count)
    return center + bias - radius, center + bias + radius, error


def _bound_slopes(node: NonlinearNode, source: NodeInterval) -> tuple[Floats, Floats]:
    """Return the midpoint and radius of the partial derivatives of a ReLU or a maximum."""
    lower, upper = map(node.split_arguments, source[:2])
    if isinstance(node.function, Relu):
        may_be_active, is_active = ~(upper <= 0), lower >= 0
    else:
        may_be_active = ~(upper < lower.max(0))
        is_active = may_be_active & (may_be_active.sum(0) == 1)
    radius = 0.5 * (may_be_active & ~is_active)
    return radius + is_active, radius
