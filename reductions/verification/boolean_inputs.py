"""Presolve for networks that encode formulas: detects goals that force integer inputs."""

import math
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...models.features import Region
from ...models.goal import Goal
from ...models.network import Network
from ...runtime.arrays import Floats
from .goals import build_score_goal

_MAX_WEIGHTS, _MAX_ROWS = 2**22, 16


class IntegerProblem(NamedTuple):
    network: Network
    region: Region
    goal: Goal


def restrict_to_integers(
    network: Network, region: Region, goal: Goal, score_errors: Floats | float = 0.0
) -> IntegerProblem | None:
    """Return a problem on integer inputs that is feasible if `goal` is, within `score_errors`.

    There is one if each disjunct has a separable row, `c + sum(f_i(x_i)) >= 0`, whose maximum is
    at most 0, and whose piecewise-linear `f_i` are maximal only at integers.
    """
    if len(network.layers) != 2 or network.layers[0].weights.size > _MAX_WEIGHTS:
        return None
    hidden, output = network.layers
    is_univariate = np.count_nonzero(hidden.weights, axis=0) <= 1
    has_enough = np.count_nonzero(is_univariate) >= np.count_nonzero(region.free_mask)
    if len(goal.offsets) > _MAX_ROWS or hidden.exact or not has_enough:
        return None
    is_separable = ~((goal.weights != 0) @ output.weights[~is_univariate].any(axis=0))
    slopes = np.zeros(len(goal.offsets))
    for row in np.flatnonzero(is_separable).tolist():
        slopes[row] = _bound_slope(network, region, goal, row)
    if not (slope := np.maximum.reduceat(slopes, goal.start[:-1]).min()):
        return None
    network = Network.from_layers(network.layers, np.ones(len(region.low), bool))
    region = replace(region, low=np.ceil(region.low), high=np.floor(region.high))
    grid = 0.0 if (goal.weights % 1).any() else network.grid
    if np.any(score_errors):
        if not grid:
            return None
        # A point within `error` of the goal lies within `error / slope` of an integer one.
        error = (np.abs(goal.weights) * score_errors).sum(axis=1).max()
        gains = (hidden.abs_weights @ np.abs(output.weights @ goal.weights.T)).max(axis=0)
        offsets = np.floor((goal.offsets + 1.01 * error * (1 + gains / slope)) / grid) * grid
        goal = build_score_goal(
            network, goal.weights, offsets, np.zeros_like(goal.strict), goal.start
        )
    return IntegerProblem(network, region, goal.with_grid(grid))


def _bound_slope(network: Network, region: Region, goal: Goal, row: int) -> float:
    """Return `s > 0` such that the row is at most `-s` times the L1 distance to an integer point.

    Return 0 if the row does not force integer inputs.
    """
    hidden, output = network.layers
    output_weights, output_bias = output.exact_parameters
    factors = [(i, Fraction(goal.weights[row, i])) for i in np.flatnonzero(goal.weights[row])]
    maximum = Fraction(goal.offsets[row]) + sum(f * Fraction(output_bias[i]) for i, f in factors)
    # By input: the coefficient, weight and bias of each neuron, and whether it has a ReLU.
    neurons: list[list[tuple[Fraction, Fraction, Fraction, bool]]] = [[] for _ in region.low]
    for neuron, index in enumerate(np.abs(hidden.weights).argmax(axis=0).tolist()):
        if coefficient := sum(f * Fraction(output_weights[neuron, i]) for i, f in factors):
            weight, bias = Fraction(hidden.weights[index, neuron]), Fraction(hidden.bias[neuron])
            neurons[index].append((coefficient, weight, bias, hidden.relu_mask[neuron]))
    slope = math.inf
    for low, high, terms in zip(region.low, region.high, neurons, strict=True):
        kinks = {-bias / weight for _, weight, bias, _ in terms if weight}
        points = sorted({Fraction(low), Fraction(high), *(x for x in kinks if low < x < high)})
        values = [
            sum(c * (w * x + b) for c, w, b, has_relu in terms if w * x + b > 0 or not has_relu)
            for x in points
        ]
        maximum += (largest := max(values))
        is_flat = any(left == right == largest for left, right in pairwise(values))
        maximizers = (x for x, value in zip(points, values, strict=True) if value == largest)
        if is_flat or any(x.denominator != 1 for x in maximizers):
            return 0.0
        slope = min([slope, *(float(largest - v) / (high - low) for v in values if v < largest)])
    return slope if maximum <= 0 else 0.0
