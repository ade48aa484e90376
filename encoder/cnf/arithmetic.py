"""CNF encodings of pseudo-Boolean sums: sorting networks, BDDs, adders and ReLUs."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...runtime.clock import Deadline
from .formula import Terms
from .gates import FALSE, TRUE, GateBuilder

_MAX_BDD_NODES = 2_000
"""The size limit for a comparison's BDD, which unit-propagates better than adders."""
_MAX_UNARY_VALUE = 32


@dataclass(slots=True, eq=False)
class PseudoBooleanSum:
    """`constant` plus the weights of the true variables: within `error` of the real number."""

    constant: int = 0
    weights: dict[int, int] = field(default_factory=dict)
    error: int = 0

    def add_literal(self, literal: int, weight: int) -> None:
        if literal < 0:
            self.constant += weight
            literal, weight = -literal, -weight
        if literal == TRUE:
            self.constant += weight
        else:
            self.weights[literal] = self.weights.get(literal, 0) + weight

    def add_multiple(self, other: PseudoBooleanSum, factor: int) -> None:
        self.constant += other.constant * factor
        self.error += other.error * abs(factor)
        weights = self.weights
        for variable, weight in other.weights.items():
            weights[variable] = weights.get(variable, 0) + weight * factor

    def round_weights(self, bits: int) -> PseudoBooleanSum:
        """Round the weights to about `bits` bits, and add the residuals to `error`."""
        step = get_rounding_step(list(self.weights.values()), bits)
        if step == 1:
            return self
        weights = {v: (weight + step // 2) // step * step for v, weight in self.weights.items()}
        residuals = [weight - weights[v] for v, weight in self.weights.items()]
        error = self.error + sum(map(abs, residuals)) // 2 + 1
        return PseudoBooleanSum(self.constant + sum(residuals) // 2, weights, error)

    def normalize(self) -> tuple[int, int, Terms]:
        """Return `minimum`, `unit` and `terms`, for a value of `minimum + unit * sum(terms)`."""
        unit = math.gcd(*self.weights.values()) or 1
        minimum = self.constant + sum(weight for weight in self.weights.values() if weight < 0)
        terms = [(v if w > 0 else -v, abs(w) // unit) for v, w in self.weights.items() if w]
        return minimum, unit, tuple(terms)


def get_rounding_step(numbers: list[int], bits: int) -> int:
    """Return the step that leaves `bits` significant bits, or 1 if `2 * bits` are exact."""
    largest = max(map(abs, numbers), default=0)
    if (largest // (math.gcd(*numbers) or 1)).bit_length() <= 2 * bits:
        return 1
    return 1 << (largest.bit_length() - bits)


class _ReluInput(NamedTuple):
    """`number = unit * excess + remainder` for `excess = terms - threshold <= max_excess`."""

    number: PseudoBooleanSum
    unit: int
    terms: Terms
    threshold: int
    remainder: int
    max_excess: int

    @classmethod
    def from_sum(cls, number: PseudoBooleanSum, upper_bound: int | None) -> _ReluInput:
        minimum, unit, terms = number.normalize()
        threshold, remainder = -(minimum // unit), minimum % unit
        max_excess = sum_weights(terms) - threshold
        if upper_bound is not None:
            max_excess = min(max_excess, (upper_bound - remainder) // unit)
        return cls(number, unit, terms, threshold, remainder, max_excess)


class ArithmeticBuilder(GateBuilder):
    def __init__(self, deadline: Deadline) -> None:
        super().__init__(deadline)
        self._sorter_cache: dict[tuple[int, ...], list[int]] = {}
        self._sum_cache: dict[tuple[Terms, int], list[int]] = {}

    def encode_at_least(self, number: PseudoBooleanSum, bound: int) -> int:
        """Return a literal for `number >= bound`, ignoring `number.error`."""
        minimum, unit, terms = number.normalize()
        return self._encode_threshold(terms, -((minimum - bound) // unit))

    def encode_binary_at_least(self, bits: list[int], bound: int) -> int:
        """Return a literal for `bits >= bound`, for little-endian `bits` and `bound >= 0`."""
        comparison = TRUE
        for bit_index, bit in enumerate(bits):
            comparison = (self.make_and if bound >> bit_index & 1 else self.make_or)(
                (bit, comparison)
            )
        return FALSE if bound >> len(bits) else comparison

    def encode_relus(
        self, numbers: Iterable[tuple[PseudoBooleanSum, int | None]]
    ) -> list[PseudoBooleanSum]:
        """Return `max(number, 0)` for each pair of a number and its optional upper bound.

        The size of the whole layer is checked before any gate is built.
        """
        relu_inputs, seen, adder_count = [], set(), 0
        for number, upper_bound in numbers:
            relu_inputs.append(relu_input := _ReluInput.from_sum(number, upper_bound))
            if (
                relu_input.threshold > 0
                and relu_input.max_excess > _MAX_UNARY_VALUE
                and relu_input.terms not in seen
            ):
                seen.add(relu_input.terms)
                adder_count += _count_min_adders(relu_input.terms)
            self.check_limits(adder_count)
        return [self._encode_relu(*relu_input) for relu_input in relu_inputs]

    def _encode_relu(
        self,
        number: PseudoBooleanSum,
        unit: int,
        terms: Terms,
        threshold: int,
        remainder: int,
        max_excess: int,
    ) -> PseudoBooleanSum:
        if threshold <= 0:
            return number
        result = PseudoBooleanSum(error=number.error)
        if max_excess < 0:
            return result
        if max_excess + bool(remainder) <= 1 or (
            max_excess <= _MAX_UNARY_VALUE and _is_cardinality(terms)
        ):
            for step in range(0 if remainder else 1, max_excess + 1):
                result.add_literal(
                    self._encode_threshold(terms, threshold + step), unit if step else remainder
                )
            return result
        sign = sum_weights(terms).bit_length()
        bits = self._get_binary_sum(terms, (1 << sign) - threshold)
        result.add_literal(bits[sign], remainder)
        for bit_index in range(max_excess.bit_length()):
            result.add_literal(self.make_and((bits[bit_index], bits[sign])), unit << bit_index)
        return result

    def _encode_threshold(self, terms: Terms, required: int) -> int:
        total = sum_weights(terms)
        if not 0 < required <= total:
            return TRUE if required <= 0 else FALSE
        shortfall = total - required + 1
        if shortfall < required:
            flipped = tuple((-literal, weight) for literal, weight in terms)
            return -self._encode_threshold(flipped, shortfall)
        if all(weight >= required for _, weight in terms):
            return self.make_or(literal for literal, _ in terms)
        return self._encode_comparison(terms, required)

    def _encode_comparison(self, terms: Terms, required: int) -> int:
        if _is_cardinality(terms):
            literals = tuple(literal for literal, weight in terms for _ in range(weight))
            if len(self._sorter_cache.get(literals, ())) < required:
                self._sorter_cache[literals] = self._encode_sorting_network(
                    list(literals), 1 << (required - 1).bit_length()
                )
            return self._sorter_cache[literals][required - 1]
        return self._encode_bdd(terms, required) or self.encode_binary_at_least(
            self._get_binary_sum(terms, 0), required
        )

    def _encode_sorting_network(self, literals: list[int], output_count: int) -> list[int]:
        """Return the first outputs of Batcher's sorting network, true ones first."""
        if len(literals) < 2:
            return literals
        halves = literals[: len(literals) // 2], literals[len(literals) // 2 :]
        return self._encode_merge(
            self._encode_sorting_network(halves[0], output_count),
            self._encode_sorting_network(halves[1], output_count),
            output_count,
        )

    def _encode_merge(self, a: list[int], b: list[int], output_count: int) -> list[int]:
        if not (a and b and output_count):
            return (a + b)[:output_count]
        if len(a) == len(b) == 1:
            return [self.make_or(a + b), self.make_and(a + b)][:output_count]
        first, *even = self._encode_merge(a[::2], b[::2], output_count // 2 + 1)
        odd = self._encode_merge(a[1::2], b[1::2], output_count // 2)
        merged = [first]
        for pair in zip(even, odd, strict=False):
            merged += self.make_or(pair), self.make_and(pair)
        return (merged + even[len(odd) :] + odd[len(even) :])[:output_count]

    def _encode_bdd(self, terms: Terms, required: int) -> int | None:
        """Build a BDD by descending weight, or return `None` past `_MAX_BDD_NODES`."""
        ordered = sorted(terms, key=lambda term: -term[1])
        levels, remaining_weight, size = [{required}], sum_weights(terms), 0
        for _, weight in ordered[:-1]:
            remaining_weight -= weight
            levels.append(
                {m for n in levels[-1] for m in (n, n - weight) if 0 < m <= remaining_weight}
            )
            if (size := size + len(levels[-1])) > _MAX_BDD_NODES:
                return None
        below: dict[int, int] = {}
        for (literal, weight), requirements in zip(
            reversed(ordered), reversed(levels), strict=True
        ):
            high_branches = {
                n: TRUE if n <= weight else below.get(n - weight, FALSE) for n in requirements
            }
            below = {
                n: self.make_or((below.get(n, FALSE), self.make_and((literal, high_branches[n]))))
                for n in requirements
            }
        return below[required]

    def _get_binary_sum(self, terms: Terms, constant: int) -> list[int]:
        """Return the little-endian bits of `sum(terms) + constant`."""
        if (terms, constant) not in self._sum_cache:
            self._sum_cache[terms, constant] = self._encode_binary_sum(terms, constant)
        return self._sum_cache[terms, constant]

    def _encode_binary_sum(self, terms: Terms, constant: int) -> list[int]:
        self.check_limits(_count_min_adders(terms))
        width = (sum_weights(terms) + constant).bit_length()
        columns: list[deque[int]] = [deque() for _ in range(width + 1)]
        for literal, weight in (*terms, (TRUE, constant)):
            for bit_index in range(weight.bit_length()):
                if weight >> bit_index & 1:
                    columns[bit_index].append(literal)
        for bit_index, column in enumerate(columns[:-1]):
            while len(column) > 1:
                a, b = column.popleft(), column.popleft()
                low, high = self.make_full_adder(a, b, column.popleft() if column else FALSE)
                column.append(low)
                columns[bit_index + 1].append(high)
        return [column[0] if column else FALSE for column in columns[:-1]]


def sum_weights(terms: Terms) -> int:
    return sum(weight for _, weight in terms)


def _count_min_adders(terms: Terms) -> int:
    """A full adder turns three bits into two, until only those of the total remain."""
    return sum(weight.bit_count() for _, weight in terms) - sum_weights(terms).bit_length()


def _is_cardinality(terms: Terms) -> bool:
    """Whether repeating each literal `weight` times gives a small cardinality constraint."""
    return sum_weights(terms) <= 2 * len(terms)
