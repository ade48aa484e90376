"""CROWN in rational arithmetic, for nodes whose floating-point bound is within rounding of 0."""

import math
from fractions import Fraction
from itertools import pairwise

import numpy as np

from ....bounds.dense.state import FeatureStatus
from ....models.exact import to_fractions
from ....models.features import Point
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Exact
from ....runtime.clock import Deadline
from .state import WorkerState

_MAX_WEIGHTS = 30_000
"""Larger networks would take seconds per node."""
_MAX_DENOMINATOR = 64


class ExactNode:
    """The top node of `worker`, valid until its next kernel call. The budget is ignored."""

    def __init__(self, network: Network, question: Question, worker: WorkerState) -> None:
        self._network, self._question, crown = network, question, worker.crown
        buffer = worker.open_nodes[-1]
        self._disjunct = int(worker.open_metadata[-1]["disjunct"])
        self._bounds = crown.node.get_neuron_bounds(buffer)
        self._layer_start = crown.network.layer_start
        self._slopes = buffer[crown.node.size : crown.node.size + crown.network.n_neurons]
        self._multipliers = buffer[crown.node.size + 2 * crown.network.n_neurons :]
        low, high, status = crown.node.get_domain(buffer)
        self._intervals = [
            [
                (
                    int(crown.query.anchor_cell[feature]),
                    crown.query.anchor_value[feature],
                    crown.query.anchor_value[feature],
                )
            ]
            if status[feature] == FeatureStatus.FIXED
            else [(c, low[c], high[c]) for c in range(start, end) if low[c] <= high[c]]
            for feature, (start, end) in enumerate(pairwise(crown.network.cell_start.tolist()))
        ]

    def round_point(self, point: Point) -> Point:
        """Set each free real value of `point` to the shortest dyadic number in the node."""
        rounded, cells = point.copy(), self._network.cells
        for feature, intervals in enumerate(self._intervals):
            for _, low, high in intervals:
                if low < high and low <= point[feature] <= high and not cells.integral[feature]:
                    rounded[feature] = _find_shortest_dyadic(low, high)
        return rounded if self._question.is_feasible(rounded) else point

    def is_refuted(self, deadline: Deadline) -> bool:
        """Return whether exact bounds prove that no point satisfies the node's disjunct."""
        layers, goal = self._network.layers, self._question.goal
        if goal.rounding_tolerance or sum(layer.weights.size for layer in layers) > _MAX_WEIGHTS:
            return False
        self._relu_relaxations: list[Exact] = []
        for depth, layer in enumerate(layers):
            planes = np.zeros((3, len(layer.bias)), object)  # upper slope, intercept, lower slope
            for j, neuron in enumerate(self._layer_start[depth] + np.arange(len(layer.bias))):
                low, high = self._bounds[:, neuron]
                if layer.relu_mask[j] and low < 0 < high:
                    deadline.raise_if_expired()
                    unit = (np.arange(len(layer.bias)) == j).astype(int).astype(object)
                    low = -self._bound_linear_form(depth, -unit)
                    high = self._bound_linear_form(depth, unit)
                if low >= 0 or not layer.relu_mask[j]:
                    planes[:, j] = 1, 0, 1
                elif high > 0:
                    slope = high / (high - low)
                    planes[:, j] = (
                        slope,
                        -low * slope,
                        _round_to_simple_fraction(min(max(self._slopes[neuron], 0), 1)),
                    )
            self._relu_relaxations.append(planes)
        rows = goal.get_rows(self._disjunct)
        weights, offsets = to_fractions(goal.weights[rows]), to_fractions(goal.offsets[rows])
        candidates = np.eye(len(offsets), dtype=int).astype(object).tolist()
        if len(offsets) > 1:
            candidates.append(
                [
                    _round_to_simple_fraction(max(multiplier, 0))
                    for multiplier in self._multipliers[: len(offsets)]
                ]
            )
        for multipliers in (np.array(candidate, object) for candidate in candidates):
            deadline.raise_if_expired()
            intercept, coefficients = self._substitute_relu(len(layers) - 1, multipliers @ weights)
            upper_bound = (
                multipliers @ offsets
                + intercept
                + self._bound_linear_form(len(layers) - 1, coefficients)
            )
            if upper_bound < 0 or (upper_bound == 0 and multipliers[goal.strict[rows]].any()):
                return True
        return False

    def _substitute_relu(self, depth: int, coefficients: Exact) -> tuple[Fraction, Exact]:
        above, intercept, below = self._relu_relaxations[depth]
        is_positive = coefficients > 0
        return (coefficients * intercept)[is_positive].sum(), coefficients * np.where(
            is_positive, above, below
        )

    def _bound_linear_form(self, last_layer: int, coefficients: Exact) -> Fraction:
        """Return an upper bound on `coefficients @ preactivations` of `last_layer`."""
        network, total = self._network, Fraction(0)
        for depth in range(last_layer, -1, -1):
            layer, used = network.layers[depth], np.flatnonzero(coefficients)
            weights, bias = layer.scaled_parameters
            scaled = coefficients[used] * Fraction(1, layer.denominator)
            total, coefficients = total + bias[used] @ scaled, weights[:, used] @ scaled
            if depth:
                intercept, coefficients = self._substitute_relu(depth - 1, coefficients)
                total += intercept
        columns = [*coefficients, 0]  # the last one stands for no column
        for intervals in self._intervals:
            total += max(
                columns[network.flag_column[cell]]
                + columns[network.value_column[cell]] * Fraction(end)
                for cell, *endpoints in intervals
                for end in endpoints
            )
        return total


def _round_to_simple_fraction(number: float) -> Fraction:
    """A tie needs exact slopes and multipliers, which in practice have small denominators."""
    return Fraction(number).limit_denominator(_MAX_DENOMINATOR)


def _find_shortest_dyadic(low: float, high: float) -> float:
    if low <= 0 <= high:
        return 0.0
    step = 2.0 ** math.frexp(max(-low, high))[1]
    while (multiple := math.ceil(low / step) * step) > high:
        step /= 2
    return multiple
