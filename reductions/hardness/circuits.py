"""Boolean circuits as ReLU networks that compute the same function."""

from collections.abc import Iterable

import numpy as np

from ...errors import InputError
from ...models.native.mlp import MLP
from . import checks

MAX_WEIGHTS = 2 * 10**8

type _AffineForm = tuple[list[tuple[int, int]], int]
"""An affine form in one layer's neurons: (neuron, coefficient) pairs, and a constant."""


class Circuit:
    """Threshold gates over the wires 1 to `n`. A gate is a new wire, and `-w` negates wire `w`."""

    def __init__(self, n: int) -> None:
        self.n = checks.validate_size(n)
        self._gates: list[tuple[int, list[int]]] = []

    def at_least(self, threshold: int, wires: Iterable[int]) -> int:
        """Add a gate that is 1 if at least `threshold` of the wires are, counted with repeats."""
        [inputs] = checks.validate_literals([wires], "gate", self.n + len(self._gates))
        self._gates.append((checks.validate_integer(threshold, "a threshold", None), inputs))
        return self.n + len(self._gates)

    def all_of(self, wires: Iterable[int]) -> int:
        inputs = list(wires)
        return self.at_least(len(inputs), inputs)

    def any_of(self, wires: Iterable[int]) -> int:
        return self.at_least(1, wires)

    def majority(self, wires: Iterable[int]) -> int:
        inputs = list(wires)
        return self.at_least(len(inputs) // 2 + 1, inputs)

    def network(self, output: int) -> MLP:
        """Return a network, one layer per level of gates, whose class is the value of a wire."""
        checks.validate_literals([[output]], "output", self.n + len(self._gates))
        output_gate = self._gates[output - self.n - 1] if output > self.n else (1, [output])
        level = [0] * (self.n + 1)
        for _, inputs in self._gates:
            level.append(1 + max((level[abs(wire)] for wire in inputs), default=0))
        depth = max([1, *(level[abs(wire)] for wire in output_gate[1])]) + 1
        last_use = {abs(wire): depth for wire in output_gate[1]}
        for gate in range(self.n + len(self._gates), self.n, -1):
            if gate in last_use:
                for wire in map(abs, self._gates[gate - self.n - 1][1]):
                    last_use[wire] = max(last_use.get(wire, 0), level[gate])
        values: dict[int, _AffineForm] = {w: ([(w - 1, 1)], 0) for w in last_use if w <= self.n}
        layers: list[list[_AffineForm]] = []
        for layer_index in range(1, depth):
            neurons: list[_AffineForm] = []
            live_wires = (w for w in sorted(last_use) if level[w] <= layer_index < last_use[w])
            gates = {
                w: self._gates[w - self.n - 1] if level[w] == layer_index else (1, [w])
                for w in live_wires
            }
            values = {wire: _add_gate(*gate, values, neurons) for wire, gate in gates.items()}
            layers.append(neurons or [([], 0)])
        return _assemble_network(
            self.n, [*layers, [_sum_wires(output_gate[1], values, -output_gate[0])]]
        )


def cnf_network(n: int, clauses: Iterable[Iterable[int]]) -> MLP:
    """One neuron per clause, which is positive when the clause is violated."""
    circuit = Circuit(n)
    negated = (
        [-v for v in clause] for clause in checks.validate_literals(clauses, "clause", circuit.n)
    )
    gates = [-circuit.all_of(violation) for violation in negated]
    return circuit.network(circuit.all_of(gates))


def dnf_network(n: int, terms: Iterable[Iterable[int]]) -> MLP:
    """One neuron per term, which is positive when the term is satisfied."""
    circuit = Circuit(n)
    gates = list(map(circuit.all_of, checks.validate_literals(terms, "term", circuit.n)))
    return circuit.network(circuit.any_of(gates))


def _sum_wires(
    wires: list[int], values: dict[int, _AffineForm], constant: int, sign: int = 1
) -> _AffineForm:
    """Return `sign` times the number of true wires, plus the constant."""
    terms = []
    for wire in wires:
        parts, offset = values[abs(wire)]
        terms += [(neuron, sign * c if wire > 0 else -sign * c) for neuron, c in parts]
        constant += sign * (offset if wire > 0 else 1 - offset)
    return terms, constant


def _add_gate(
    threshold: int, wires: list[int], values: dict[int, _AffineForm], neurons: list[_AffineForm]
) -> _AffineForm:
    """Append a gate's neurons, and return its value in terms of them."""
    first_neuron = len(neurons)
    if threshold == 1 and len(wires) != 1:
        neurons.append(_sum_wires(wires, values, 1, -1))
        return [(first_neuron, -1)], 1
    neurons.append(_sum_wires(wires, values, 1 - threshold))
    if threshold == len(wires):
        return [(first_neuron, 1)], 0
    neurons.append(_sum_wires(wires, values, -threshold))
    return [(first_neuron, 1), (first_neuron + 1, -1)], 0


def _assemble_network(n: int, layers: list[list[_AffineForm]]) -> MLP:
    widths = [n, *map(len, layers)]
    if (total := int(np.dot(widths[:-1], widths[1:]))) > MAX_WEIGHTS:
        raise InputError(f"the network would have {total:,} weights; the limit is {MAX_WEIGHTS:,}")
    weights = []
    for inputs, neurons in zip(widths, layers, strict=False):
        matrix = np.zeros((inputs, len(neurons)))
        for column, (terms, _) in enumerate(neurons):
            for row, coefficient in terms:
                matrix[row, column] += coefficient
        weights.append(matrix)
    return MLP(weights, [[constant for _, constant in neurons] for neurons in layers])
