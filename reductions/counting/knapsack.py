"""A linear model's count as #Knapsack: dynamic programming, meet in the middle, and an FPTAS."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import UnsupportedError
from ...models.exact import ROUNDOFF, find_common_denominator, scale_to_integers
from ...models.network import Network
from ...runtime.clock import Deadline
from ...solvers.contract import ModelCount
from .distribution import compute_product
from .problem import CountingProblem, make_certain_bounds

MAX_TABLE_BITS = 1 << 30
MAX_SUM_COUNT = 1 << 23
"""The maximum number of partial sums in one list. A sum above 62 bits counts 16 times."""

type _Numbers = NDArray[Any]
type _Item = tuple[list[int], list[int]]
"""The sizes of a feature's options, the least of which is 0, and their weights."""


@dataclass(frozen=True, eq=False)
class KnapsackInstance:
    """A multiple-choice knapsack whose total size is accepted up to `inner_capacity`.

    Sizes above `outer_capacity` are rejected; the capacities differ by the model's rounding
    tolerance. Every weight is multiplied by `factor`.
    """

    items: list[_Item]
    inner_capacity: int
    outer_capacity: int
    factor: int

    @classmethod
    def from_problem(cls, problem: CountingProblem) -> KnapsackInstance | None:
        """Size each option by its loss from the maximum score. `None` if not linear."""
        network, goal = problem.classifier.core, problem.goal
        if not isinstance(network, Network) or len(network.layers) > 1 or len(goal.offsets) > 1:
            return None
        layer, partition = network.layers[0], problem.partition
        if layer.relu_mask.any() or partition.unresolved_mask.any():
            return None
        row = scale_to_integers(goal.weights[0], 1)
        weights, bias = (part @ row for part in layer.scaled_parameters)
        weights = np.append(weights, 0)  # for index -1
        columns = network.value_column[partition.cell]
        values = np.where(weights[columns] != 0, partition.representative_values, 0)
        scale = find_common_denominator(values)
        gains = weights[network.flag_column[partition.cell]] * scale
        gains = (gains + weights[columns] * scale_to_integers(values, scale)).tolist()
        highest = (bias + Fraction(goal.offsets[0]) * layer.denominator) * scale
        factors, items = [], []
        for feature, (first, end) in enumerate(
            zip(partition.start, partition.start[1:], strict=False)
        ):
            problem.deadline.raise_if_expired()
            options = [
                o
                for o in zip(gains[first:end], partition.get_weights(feature), strict=True)
                if o[1]
            ]
            highest += (best := max(options)[0])
            if best > min(options)[0]:
                items.append(([best - gain for gain, _ in options], [w for _, w in options]))
            else:
                factors.append(problem.distribution.feature_weights[feature])
        unit = math.gcd(*(size for sizes, _ in items for size in sizes)) or 1
        items = [([size // unit for size in sizes], weights) for sizes, weights in items]
        slack = Fraction(goal.rounding_tolerance) * scale * layer.denominator
        strictly, weakly = math.ceil((highest - slack) / unit) - 1, (highest + slack) // unit
        if not slack:
            strictly = weakly = strictly if goal.strict[0] else weakly
        items.sort(key=lambda item: -max(item[0]))
        return cls(items, strictly, weakly, compute_product(factors))

    @cached_property
    def max_size(self) -> int:
        return sum(max(sizes) for sizes, _ in self.items)

    @cached_property
    def total_weight(self) -> int:
        return compute_product(sum(weights) for _, weights in self.items)

    @cached_property
    def option_count(self) -> int:
        return sum(len(sizes) for sizes, _ in self.items)

    @property
    def table_bits(self) -> int:
        """The size of the dynamic programme's table."""
        cells = max(0, min(self.outer_capacity, self.max_size - self.inner_capacity - 1) + 1)
        return cells * (self.total_weight.bit_length() + 1)

    @cached_property
    def halves(self) -> tuple[list[_Item], list[_Item], float]:
        """Two item lists with balanced choice counts, and log2 of the larger count."""
        parts: tuple[list[_Item], list[_Item]] = [], []
        bits = [0.0, 0.0]
        for item in sorted(self.items, key=lambda item: -len(item[0])):
            parts[lighter := int(bits[1] < bits[0])].append(item)
            bits[lighter] += math.log2(len(item[0]))
        return *parts, max(bits)

    def iterate_roundings(self) -> Iterator[KnapsackInstance]:
        """Yield an approximation with int64 sizes if one is needed, and then the exact instance."""
        if (shift := self.max_size.bit_length() - 61) > 0:
            items = [([size >> shift for size in sizes], weights) for sizes, weights in self.items]
            inner_capacity = (self.inner_capacity - len(items) * ((1 << shift) - 1)) >> shift
            yield replace(
                self,
                items=items,
                inner_capacity=inner_capacity,
                outer_capacity=self.outer_capacity >> shift,
            ).clip_capacities()
        yield self.clip_capacities()

    def clip_capacities(self) -> KnapsackInstance:
        inner_capacity, outer_capacity = (
            min(max(capacity, -1), self.max_size)
            for capacity in (self.inner_capacity, self.outer_capacity)
        )
        return replace(self, inner_capacity=inner_capacity, outer_capacity=outer_capacity)

    def make_zero_sum(self) -> _Numbers:
        return np.zeros(1, np.int64 if self.max_size < 2**61 else object)


def count_by_dp(knapsack: KnapsackInstance, deadline: Deadline) -> Iterator[ModelCount]:
    """Count by dynamic programming, with the table packed into one big integer."""
    if knapsack.table_bits > MAX_TABLE_BITS:
        raise _make_size_error("the dynamic programme's table would be larger than 128 MB")
    items, capacities = knapsack.items, [knapsack.inner_capacity, knapsack.outer_capacity]
    if mirrored := knapsack.outer_capacity > knapsack.max_size - knapsack.inner_capacity - 1:
        items = [([max(sizes) - size for size in sizes], weights) for sizes, weights in items]
        capacities = [knapsack.max_size - capacity - 1 for capacity in capacities]
    width, table = knapsack.total_weight.bit_length() + 1, 1
    mask = (1 << knapsack.table_bits) - 1
    for sizes, weights in reversed(items):
        extended = 0
        for size, weight in sorted(zip(sizes, weights, strict=True)):
            deadline.raise_if_expired()
            if size * width < knapsack.table_bits:
                part = table if weight == 1 else table * weight
                extended = (
                    extended + (part << size * width)
                    if size
                    else extended + part
                    if extended
                    else part
                )
        table = extended & mask
    counts = [_sum_table_cells(table, max(capacity + 1, 0), width) for capacity in capacities]
    lower, upper = (knapsack.total_weight - count if mirrored else count for count in counts)
    yield make_certain_bounds(lower * knapsack.factor, upper * knapsack.factor)


def _sum_table_cells(table: int, cells: int, width: int) -> int:
    table &= (1 << cells * width) - 1
    while cells > 1:
        cells = (cells + 1) // 2
        table = (table >> cells * width) + (table & (1 << cells * width) - 1)
    return table


def count_by_meet_in_middle(knapsack: KnapsackInstance, deadline: Deadline) -> Iterator[ModelCount]:
    """Enumerate the subset sums of each half, and join them by binary search."""
    dtype = np.int64 if knapsack.total_weight < 2**63 else object
    for rounded_instance in knapsack.iterate_roundings():
        lists = []
        for half in rounded_instance.halves[:2]:
            sums, masses = rounded_instance.make_zero_sum(), np.ones(1, dtype)
            for sizes, weights in half:
                deadline.raise_if_expired()
                sums, order, start_indices = _extend_sums(
                    sums, sizes, 0, max(rounded_instance.outer_capacity, 0)
                )
                masses = np.outer(np.array(weights, dtype), masses).ravel()
                masses = np.add.reduceat(masses[order], start_indices)
            lists.append((sums, masses))
        (left, left_masses), (right, right_masses) = lists
        below, counts = np.concatenate([[0], np.cumsum(right_masses)]), {}
        for capacity in {rounded_instance.inner_capacity, rounded_instance.outer_capacity}:
            deadline.raise_if_expired()
            fitting = np.searchsorted(right, capacity - left[::-1], side="right")
            counts[capacity] = int(below[fitting] @ left_masses[::-1]) * knapsack.factor
        yield make_certain_bounds(
            counts[rounded_instance.inner_capacity], counts[rounded_instance.outer_capacity]
        )


def count_by_fptas(
    knapsack: KnapsackInstance, epsilon: float, deadline: Deadline
) -> Iterator[ModelCount]:
    """Approximate the count by merging sums whose cumulative weights are nearly equal.

    A merge moves weight to the smallest sum, so it overestimates by a factor that is measured at
    each step. Weights are stored as base-2 logarithms, since they exceed the float range.
    """
    gap = 0.98 * math.log2(1 + epsilon) / max(len(knapsack.items), 1)
    for rounded_instance in knapsack.iterate_roundings():
        sums, masses, remaining_size = (
            rounded_instance.make_zero_sum(),
            np.zeros(1),
            rounded_instance.max_size,
        )
        excess, operations = 0.0, 4
        for sizes, weights in rounded_instance.items:
            deadline.raise_if_expired()
            remaining_size -= max(sizes)
            # Sums that are accepted whatever follows need not be told apart.
            sums, order, start_indices = _extend_sums(
                sums,
                sizes,
                rounded_instance.inner_capacity - remaining_size,
                max(rounded_instance.outer_capacity, 0),
            )
            masses = np.add.outer([math.log2(weight) for weight in weights], masses).ravel()
            masses = np.logaddexp2.reduceat(masses[order], start_indices)
            running = np.logaddexp2.accumulate(masses)
            start_indices = np.flatnonzero(np.diff(running // gap, prepend=-1))
            excess += float(
                (running[np.append(start_indices[1:], 0) - 1] - running[start_indices]).max()
            )
            sums, masses = sums[start_indices], np.logaddexp2.reduceat(masses, start_indices)
            operations += 4 * len(order)
        error = (
            2
            * (operations + 2 * len(sums))
            * ROUNDOFF
            * (rounded_instance.total_weight.bit_length() + 1)
        )
        low, high = (
            float(np.logaddexp2.reduce(masses[sums <= capacity]))
            for capacity in (rounded_instance.inner_capacity, rounded_instance.outer_capacity)
        )
        lower = math.ceil(compute_power_of_two(low - excess - error))
        upper = min(math.floor(compute_power_of_two(high + error)), knapsack.total_weight)
        yield make_certain_bounds(lower * knapsack.factor, upper * knapsack.factor)


def _extend_sums(
    sums: _Numbers, sizes: list[int], min_sum: int, max_sum: int
) -> tuple[_Numbers, _Numbers, _Numbers]:
    """Add each size to each sum, clamp at `min_sum`, and drop results above `max_sum`.

    Return the distinct sums, the sorting permutation, and the start index of each distinct sum.
    """
    if len(sums) * len(sizes) * (16 if sums.dtype == object else 1) > MAX_SUM_COUNT:
        raise _make_size_error(f"it would list more than {MAX_SUM_COUNT:,} sums")
    extended = np.maximum(np.add.outer(np.array(sizes, sums.dtype), sums).ravel(), min_sum)
    order = np.argsort(extended, kind="stable")
    extended = extended[order]
    extended = extended[: np.searchsorted(extended, max_sum, side="right")]
    start_indices = np.flatnonzero(np.append(True, extended[1:] != extended[:-1]))
    return extended[start_indices], order[: len(extended)], start_indices


def compute_power_of_two(exponent: float) -> Fraction:
    if exponent == -math.inf:
        return Fraction(0)
    return Fraction(2 ** (exponent % 1)) * Fraction(2) ** math.floor(exponent)


def _make_size_error(cause: str) -> UnsupportedError:
    return UnsupportedError(f"this perceptron is too large for that algorithm: {cause}; use auto")
