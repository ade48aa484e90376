"""The Σ₂ᵖ question "is there a sufficient reason of at most k features?" as a QBF.

∃ selectors ∀ codes ∃ gates: at most k selectors are true, a selected feature has the anchor's
value, any other has the value of its universal code, and the resulting point misses the goal.
The goal is under-approximated, so a false formula proves that no such reason exists.
"""

import numpy as np

from ...models.question import Question
from ...runtime.arrays import Bools, Floats
from .encoding import ModelCnf
from .formula import Cnf, Qbf
from .gates import FALSE, TRUE


class ReasonQbf:
    def __init__(self, encoding: ModelCnf, question: Question) -> None:
        self.encoding = encoding
        circuit, inputs = encoding.circuit, encoding.inputs
        self.selectors = [
            circuit.new_variable() if variables and is_variable else FALSE
            for variables, is_variable in zip(inputs.variables, question.variable_mask, strict=True)
        ]
        """Per feature: the variable that fixes it, or `FALSE` if it is derived or has one code."""
        self._outer = [selector for selector in self.selectors if selector != FALSE]
        self._universal: list[int] = []
        for feature, anchor_code in enumerate(inputs.get_codes(question.anchor).tolist()):
            self._link_feature(feature, anchor_code)
        circuit.assert_literal(-encoding.encode_solutions(question, underapproximate=True))

    def build(self, max_size: int) -> Qbf:
        circuit = self.encoding.circuit
        first_variable = circuit.cnf.n_variables + 1
        cardinality = self.encoding.encode_budget(self.selectors, None, max_size)
        self._outer += range(first_variable, circuit.cnf.n_variables + 1)
        circuit.emit_definitions([cardinality])
        clauses = circuit.cnf.clauses + ([] if cardinality == TRUE else [[cardinality]])
        return Qbf(Cnf(circuit.cnf.n_variables, clauses), self._outer.copy(), self._universal)

    def add_counterexample(self, changed_mask: Bools) -> None:
        """Require a reason to contain one of the features that a counterexample changes."""
        self.encoding.circuit.add_clause(self.selectors[f] for f in np.flatnonzero(changed_mask))

    def decode(self, assignment: Floats) -> Bools:
        return np.array([v != FALSE and assignment[v - 1] > 0.5 for v in self.selectors], bool)

    def _link_feature(self, feature: int, anchor_code: int) -> None:
        """Define the feature's input variables by a multiplexer. Every universal code is valid."""
        circuit, inputs = self.encoding.circuit, self.encoding.inputs
        code_count, selector = inputs.code_counts[feature], self.selectors[feature]
        bits = [circuit.new_variable() for _ in range((code_count - 1).bit_length())]
        self._universal += bits
        in_range = -circuit.encode_binary_at_least(bits, code_count)
        for index, variable in enumerate(inputs.variables[feature]):
            if inputs.is_binary_encoded[feature]:
                is_set = bool(anchor_code >> index & 1)
                free_value = circuit.make_and((bits[index], in_range))
            else:
                is_set = anchor_code > index
                free_value = circuit.encode_binary_at_least(bits, index + 1)
            circuit.add_clause([-selector, variable if is_set else -variable])
            circuit.add_clause([selector, -free_value, variable])
            circuit.add_clause([selector, free_value, -variable])
