"""A network's outputs as integer sums of literals."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from ...bounds.dense.neuron_bounds import compute_neuron_bounds
from ...models.exact import find_common_denominator, scale_to_integers
from ...models.features import Point
from ...models.network import Layer, Network
from ...models.question import Question
from ...models.relevance import get_relevant_features
from ...runtime.arrays import Floats
from ..deadlines import run_stage
from .arithmetic import PseudoBooleanSum
from .inputs import CnfInputs


class NetworkCnf:
    """All sums are multiplied by `scale`, and rounded only when they are encoded as gates."""

    def __init__(self, network: Network, question: Question, inputs: CnfInputs, bits: int) -> None:
        self._inputs, self._bits = inputs, bits
        has_relu = any(layer.relu_mask.any() for layer in network.layers)

        def analyze_network() -> list[tuple[Floats, Floats]]:
            _ = [layer.denominator for layer in network.layers]  # cached; a pass over all weights
            return (
                compute_neuron_bounds(network, replace(question, budget=None).relax())
                if has_relu
                else []
            )

        bounds = run_stage(network, analyze_network, inputs.circuit.deadline)
        self._relevant_features = np.flatnonzero(get_relevant_features(network)).tolist()
        self.scale, values = _encode_columns(network, inputs)
        for depth, layer in enumerate(network.layers):
            values = self._encode_layer(layer, values, bounds[depth] if has_relu else None)
        self._outputs = values

    def combine_outputs(self, factors: list[int]) -> PseudoBooleanSum:
        """Return `factors @ outputs`."""
        total = PseudoBooleanSum()
        for output, factor in zip(self._outputs, factors, strict=True):
            if factor:
                self._inputs.circuit.deadline.raise_if_expired()
                total.add_multiple(output, factor)
        return total.round_weights(self._bits)

    def get_equivalence_literals(self, point: Point) -> list[int]:
        """Return literals whose conjunction implies the same input columns as `point`."""
        matching = self._inputs.encode_equalities(point)
        return [matching[feature] for feature in self._relevant_features]

    def _encode_layer(
        self, layer: Layer, values: list[PseudoBooleanSum], bounds: tuple[Floats, Floats] | None
    ) -> list[PseudoBooleanSum]:
        low, high = bounds or (np.zeros(len(layer.bias)),) * 2
        nonlinear_mask = layer.relu_mask & ~(low >= 0)
        unstable = np.flatnonzero(nonlinear_mask & ~(high <= 0)).tolist()
        scale, self.scale = self.scale, self.scale * layer.denominator
        weights, bias = layer.exact_parameters
        constants = scale_to_integers(bias, layer.denominator).tolist()

        def encode_preactivation(neuron: int) -> PseudoBooleanSum:
            total = PseudoBooleanSum(constants[neuron] * scale)
            used = np.flatnonzero(weights[:, neuron])
            factors = scale_to_integers(weights[used, neuron], layer.denominator).tolist()
            for index, (source, factor) in enumerate(zip(used.tolist(), factors, strict=True)):
                if not index % 256:
                    self._inputs.circuit.deadline.raise_if_expired()
                total.add_multiple(values[source], factor)
            return total

        def encode_bounded_preactivation(neuron: int) -> tuple[PseudoBooleanSum, int | None]:
            value = encode_preactivation(neuron).round_weights(self._bits)
            if not math.isfinite(high[neuron]):
                return value, None
            return value, math.floor(Fraction(high[neuron]) * self.scale) + value.error

        outputs = self._inputs.circuit.encode_relus(map(encode_bounded_preactivation, unstable))
        relus = dict(zip(unstable, outputs, strict=True))
        return [
            relus.get(n, PseudoBooleanSum()) if nonlinear_mask[n] else encode_preactivation(n)
            for n in range(len(bias))
        ]


def _encode_columns(network: Network, inputs: CnfInputs) -> tuple[int, list[PseudoBooleanSum]]:
    """Return the common denominator of the fixed values, and the columns multiplied by it."""
    cells = network.cells
    feasible_cell_mask = inputs.feasible_cell_mask & get_relevant_features(network)[cells.feature]
    constant_mask = feasible_cell_mask & ~inputs.is_value_encoded & (network.value_column >= 0)
    scale = find_common_denominator(inputs.low[constant_mask])
    columns = [PseudoBooleanSum() for _ in range(network.n_columns)]
    for cell in np.flatnonzero(feasible_cell_mask).tolist():
        inputs.circuit.deadline.raise_if_expired()
        feature, flag, value = (
            int(array[cell]) for array in (cells.feature, network.flag_column, network.value_column)
        )
        if flag >= 0:
            columns[flag].add_literal(inputs.encode_in_cell(feature, cell), scale)
        if constant_mask[cell]:
            weight = int(Fraction(inputs.low[cell]) * scale)
            columns[value].add_literal(inputs.encode_in_cell(feature, cell), weight)
        elif value >= 0:
            columns[value].add_multiple(inputs.encode_cell_value(feature, cell), scale)
    return scale, columns
