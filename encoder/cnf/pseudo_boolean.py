"""Integer arithmetic as native pseudo-Boolean constraints, for solvers that accept them."""

from ...runtime.clock import Deadline
from .arithmetic import ArithmeticBuilder, sum_weights
from .formula import LinearConstraint, Terms

_MAX_WEIGHT_SUM = 2**28
"""Keeps each constraint within the 32-bit integers of many solvers. Larger sums become clauses."""


class PseudoBooleanBuilder(ArithmeticBuilder):
    def __init__(self, deadline: Deadline) -> None:
        super().__init__(deadline)
        self._comparison_cache: dict[tuple[Terms, int], int] = {}

    def _encode_comparison(self, terms: Terms, required: int) -> int:
        """Reify `terms >= required` by one constraint for each direction."""
        if (total := sum_weights(terms)) > _MAX_WEIGHT_SUM:
            return super()._encode_comparison(terms, required)
        if (terms, required) not in self._comparison_cache:
            output = self._comparison_cache[terms, required] = self.new_variable()
            shortfall = total - required + 1
            negated = [(-literal, weight) for literal, weight in terms]
            self.add_linear_constraint(LinearConstraint((*terms, (-output, required)), required))
            self.add_linear_constraint(LinearConstraint((*negated, (output, shortfall)), shortfall))
        return self._comparison_cache[terms, required]

    def _encode_binary_sum(self, terms: Terms, constant: int) -> list[int]:
        """Equate the sum with a binary number of new variables."""
        if (total := sum_weights(terms) + constant) > _MAX_WEIGHT_SUM:
            return super()._encode_binary_sum(terms, constant)
        bits = [self.new_variable() for _ in range(total.bit_length())]
        complement = [(-bit, 1 << bit_index) for bit_index, bit in enumerate(bits)]
        bound = (1 << len(bits)) - 1 - constant
        self.add_linear_constraint(LinearConstraint((*terms, *complement), bound, True))
        return bits
