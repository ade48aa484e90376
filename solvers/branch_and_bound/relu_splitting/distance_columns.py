"""The columns and the neuron bounds of a question with a limit on the weighted L1 distance."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....bounds.dense.neuron_bounds import compute_neuron_bounds
from ....errors import UnsupportedError
from ....models.exact import ROUNDOFF
from ....models.features import Point, Region
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Floats
from ...distance import compute_feature_distances
from .columns import AffineForms, InputColumns


class DistanceLimit(NamedTuple):
    """The constraint `compute_distance(point, question.anchor, weights) <= value`."""

    weights: Floats
    value: float


class DistanceColumns:
    """`InputColumns` in which the distance is linear.

    A value column holds only the values from the anchor's up. A further column adds any decrease.
    """

    features = None

    def __init__(self, network: Network, question: Question, limit: DistanceLimit) -> None:
        self._network, self._question, self._limit = network, question, limit
        self._columns = columns = InputColumns(network, question)
        cell_feature, count = network.cells.feature, len(columns.value_cells)
        features = cell_feature[columns.value_cells]
        anchor, weights = question.anchor[features], limit.weights[features]
        is_binary = (columns.integral & (columns.high - columns.low == 1))[:count]
        if columns.has_several_cells[features].any() or ((weights < 0) & ~is_binary).any():
            raise UnsupportedError("ReLU splitting requires a distance that is linear on each side")
        cell_anchor = question.anchor[cell_feature]
        nearest = np.clip(np.nan_to_num(cell_anchor), columns.cell_low, columns.cell_high)
        self._terms = compute_feature_distances(nearest, cell_anchor, limit.weights[cell_feature])
        terms, weights, indicators = self._terms, np.abs(weights), columns.indicator_cells
        increases = terms[indicators] - terms[columns.default_cells[cell_feature[indicators]]]
        self._coefficients = np.r_[-weights, -increases, weights]
        self._constant = limit.value + weights @ anchor - terms[columns.default_cells].sum()
        decreases = columns.low[:count] - anchor
        decreases = np.where(columns.integral[:count], decreases, decreases * (1 + ROUNDOFF))
        self.low: Floats = np.r_[anchor, columns.low[count:], decreases]
        self.high: Floats = np.r_[columns.high, np.zeros(count)]
        self.integral = np.concatenate([columns.integral, columns.integral[:count]])

    def bound_neurons(self) -> list[tuple[Floats, Floats]]:
        """Treat the limit as a fractional budget, where a feature costs its shortest move."""
        question, columns, (weights, limit) = self._question, self._columns, self._limit
        cells, region, anchor = self._network.cells, question.region, question.anchor
        features = cells.feature[columns.value_cells]
        ends = np.array([region.low[features], region.high[features]])
        # A cost is exact only if both moves of its feature have the same length.
        lengths, center = np.abs(ends - anchor[features]), anchor[features]
        symmetric = center + [[-1], [1]] * lengths.max(axis=0) * (lengths > 0)
        low, high = region.low.copy(), region.high.copy()
        low[features] = np.clip(symmetric[0], cells.low[columns.value_cells], ends[0])
        high[features] = np.clip(symmetric[1], ends[1], cells.high[columns.value_cells])
        lengths = np.abs(np.array([low[features], high[features]]) - center)
        costs = np.full(len(anchor), limit)
        others = np.r_[columns.default_cells, columns.indicator_cells]
        others = others[others != cells.locate(anchor)[cells.feature[others]]]
        np.minimum.at(costs, cells.feature[others], self._terms[others])
        shortest = np.where(lengths > 0, lengths, np.inf).min(axis=0)
        costs[features] = np.minimum(np.abs(weights[features]) * shortest, limit)
        relaxed = replace(question, region=Region(low, high, region.missing))
        return compute_neuron_bounds(self._network, relaxed, costs / limit * (1 - 8 * ROUNDOFF))

    def build_first_layer(self) -> AffineForms:
        forms = self._columns.build_first_layer()
        decreases = forms.weights[: len(self._columns.value_cells)]
        return forms._replace(weights=np.vstack([forms.weights, decreases]))

    def build_constraints(self) -> AffineForms:
        forms = self._columns.build_constraints()
        weights = np.pad(forms.weights, [(0, len(self._columns.value_cells)), (0, 0)])
        return AffineForms(
            np.c_[weights, self._coefficients],
            np.r_[forms.bias, self._constant],
            np.r_[forms.error, 0],
        )

    def decode_point(self, columns: Floats) -> Point:
        count, start = len(self._columns.value_cells), len(self._columns.low)
        values = columns[:count] + columns[start : start + count]
        return self._columns.decode_point(np.r_[values, columns[count:start]])
