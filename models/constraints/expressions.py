"""Arithmetic expressions over features: evaluation, interval bounds and HC4 domain reduction.

An expression means what pandas computes: each operation is rounded to its dtype. Rounding is
monotone, so the same operations on interval endpoints give bounds that are exact on a point.
"""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...runtime.arrays import Floats
from ..features import Region

type Interval = tuple[float, float]
type Expression = Constant | Variable | BinaryOperation

UNBOUNDED: Interval = (-math.inf, math.inf)
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_EPSILON = {0: 2.0**-52, 2: 2.0**-10, 4: 2.0**-23, 8: 2.0**-52}
_SMALLEST = {0: 5e-324, 2: 2.0**-24, 4: 2.0**-149, 8: 5e-324}


class LinearForm(NamedTuple):
    """`constant + Σ coefficients[f] * point[f] + Σ tables[f][point[f]]`, in real arithmetic."""

    coefficients: dict[int, float]
    tables: dict[int, Floats]
    constant: float

    def scale(self, factor: float) -> LinearForm:
        return LinearForm(
            {feature: factor * value for feature, value in self.coefficients.items()},
            {feature: factor * table for feature, table in self.tables.items()},
            factor * self.constant,
        )

    def add(self, other: LinearForm) -> LinearForm:
        def merge(first: dict[int, Any], second: dict[int, Any]) -> dict[int, Any]:
            return first | {key: first.get(key, 0.0) + value for key, value in second.items()}

        coefficients = merge(self.coefficients, other.coefficients)
        return LinearForm(
            coefficients, merge(self.tables, other.tables), self.constant + other.constant
        )


@dataclass(frozen=True, eq=False)
class Constant:
    value: float
    width = 0
    """A Python scalar takes the dtype of the other operand."""
    variables = ()
    size = 1

    @property
    def is_integer(self) -> bool:
        return self.value.is_integer()

    @property
    def linear_form(self) -> LinearForm:
        return LinearForm({}, {}, self.value)

    def evaluate(self, points: Floats) -> Any:
        return np.full(points.shape[:-1], self.value)

    def compute_bounds(self, region: Region) -> Interval:
        return self.value, self.value

    def tighten(self, region: Region, low: float, high: float) -> bool:
        return low <= self.value <= high

    def remap(self, indices: Mapping[int, int]) -> Constant:
        return self


@dataclass(frozen=True, eq=False)
class Variable:
    """A feature's value or, for an enumerated feature, the entry of `table` at its code."""

    feature: int
    is_integer: bool
    width: int = 8
    """The size in bytes of the column's float dtype."""
    table: Floats | None = None
    size = 1

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (self,)

    @property
    def linear_form(self) -> LinearForm:
        if self.table is None:
            return LinearForm({self.feature: 1.0}, {}, 0.0)
        return LinearForm({}, {self.feature: self.table}, 0.0)

    def evaluate(self, points: Floats) -> Any:
        values = points[..., self.feature]
        if self.table is None:
            return _round_to_width(values, self.width)
        return self.table[values.astype(np.int64)]

    def can_be_missing(self, region: Region) -> bool:
        if self.table is None:
            return bool(region.missing[self.feature])
        return bool(np.isnan(self._get_entries(region)).any())

    def compute_bounds(self, region: Region) -> Interval:
        if self.table is not None:
            entries = self._get_entries(region)
            return float(np.fmin.reduce(entries)), float(np.fmax.reduce(entries))
        low, high = region.low.item(self.feature), region.high.item(self.feature)
        return _round_interval((low, high), self.width)

    def tighten(self, region: Region, low: float, high: float) -> bool:
        """Intersect `region` in place with `low <= value <= high`. Return False if it is empty."""
        old_low, old_high = region.low.item(self.feature), region.high.item(self.feature)
        if self.table is not None:
            entries = self._get_entries(region)
            codes = old_low + np.flatnonzero((low <= entries) & (entries <= high))
            low, high = (codes[0], codes[-1]) if len(codes) else (math.inf, -math.inf)
        low, high = max(low, old_low), min(high, old_high)
        if low <= high and self.is_integer:
            low, high = math.ceil(low), math.floor(high)
        if low > high:
            return False
        region.low[self.feature], region.high[self.feature] = low, high
        return True

    def remap(self, indices: Mapping[int, int]) -> Variable:
        return replace(self, feature=indices.get(self.feature, self.feature))

    def _get_entries(self, region: Region) -> Floats:
        assert self.table is not None
        return self.table[int(region.low[self.feature]) : int(region.high[self.feature]) + 1]


@dataclass(frozen=True, eq=False)
class BinaryOperation:
    symbol: str
    """One of `+`, `-`, `*` and `/`."""
    left: Expression
    right: Expression
    width: int
    is_integer: bool
    variables: tuple[Variable, ...]
    size: int
    """The number of leaves."""

    @cached_property
    def linear_form(self) -> LinearForm | None:
        """None for a product of two variables, or a division by one."""
        left, right = self.left.linear_form, self.right.linear_form
        if left is None or right is None:
            return None
        if self.symbol in "+-":
            return left.add(right if self.symbol == "+" else right.scale(-1.0))
        if isinstance(self.right, Constant):
            return left.scale(right.constant if self.symbol == "*" else 1 / right.constant)
        is_scaled = isinstance(self.left, Constant) and self.symbol == "*"
        return right.scale(left.constant) if is_scaled else None

    def evaluate(self, points: Floats) -> Any:
        left, right = self.left.evaluate(points), self.right.evaluate(points)
        with np.errstate(all="ignore"):
            return _round_to_width(_OPERATORS[self.symbol](left, right), self.width)

    def compute_bounds(self, region: Region) -> Interval:
        left, right = self.left.compute_bounds(region), self.right.compute_bounds(region)
        bounds = _combine_intervals(self.symbol, left, right, self.right.is_integer)
        return _round_interval(bounds, self.width)

    def tighten(self, region: Region, low: float, high: float) -> bool:
        """Project `low <= value <= high` onto both operands, rounding outward."""
        left, right = self.left.compute_bounds(region), self.right.compute_bounds(region)
        result = _pad_interval((low, high), self.width)
        match self.symbol:
            case "+":
                targets = (
                    _combine_intervals("-", result, right),
                    _combine_intervals("-", result, left),
                )
            case "-":
                targets = (
                    _combine_intervals("+", result, right),
                    _combine_intervals("-", left, result),
                )
            case "*":
                targets = _invert_product(result, right), _invert_product(result, left)
            case _:
                targets = _combine_intervals("*", result, right), _invert_product(left, result)
        return self.left.tighten(region, *_pad_interval(targets[0], 8)) and self.right.tighten(
            region, *_pad_interval(targets[1], 8)
        )

    def remap(self, indices: Mapping[int, int]) -> Expression:
        return build_operation(self.symbol, self.left.remap(indices), self.right.remap(indices))


def build_operation(symbol: str, left: Expression, right: Expression) -> Expression:
    """Apply an operator with NumPy's type promotion. Two constants are folded into one."""
    if isinstance(left, Constant) and isinstance(right, Constant):
        return Constant(_OPERATORS[symbol](left.value, right.value))
    left, right = promote_operands(left, right)
    is_integer = symbol != "/" and left.is_integer and right.is_integer
    width, variables = max(left.width, right.width), (*left.variables, *right.variables)
    return BinaryOperation(
        symbol, left, right, width, is_integer, variables, left.size + right.size
    )


def promote_operands(left: Expression, right: Expression) -> tuple[Expression, Expression]:
    """Round a constant to the dtype of the other operand."""
    if isinstance(left, Constant):
        left = Constant(float(_round_to_width(left.value, right.width)))
    if isinstance(right, Constant):
        right = Constant(float(_round_to_width(right.value, left.width)))
    return left, right


def _round_to_width(values: Any, width: int) -> Any:
    if width in (0, 8):
        return values
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(f"f{width}").astype(np.float64)


def _round_interval(interval: Interval, width: int) -> Interval:
    return interval if width == 8 else tuple(_round_to_width(interval, width).tolist())


def _pad_interval(interval: Interval, width: int) -> Interval:
    """Widen an interval by at least one rounding error of this float width."""
    low, high = interval
    if low > high:
        return interval
    epsilon, smallest = _EPSILON[width], _SMALLEST[width]
    return (
        low if math.isinf(low) else low - abs(low) * epsilon - smallest,
        high if math.isinf(high) else high + abs(high) * epsilon + smallest,
    )


def _combine_intervals(
    symbol: str, left: Interval, right: Interval, is_right_integer: bool = False
) -> Interval:
    """Bound `left symbol right`. A divisor is never 0, so a divisor of [0, 0] gives no value."""
    operands = list(right)
    if symbol == "/":
        unit = 1.0 if is_right_integer else _SMALLEST[8]
        operands = [x for x in (*right, -unit, unit) if x and right[0] <= x <= right[1]]
    corners = [_OPERATORS[symbol](a, b) for a in left for b in operands]
    if any(map(math.isnan, corners)):
        return UNBOUNDED
    return min(corners, default=math.inf), max(corners, default=-math.inf)


def _invert_product(product: Interval, factor: Interval) -> Interval:
    """Bound the other factor of a product."""
    if product[0] <= 0 <= product[1] and factor[0] <= 0 <= factor[1]:
        return UNBOUNDED
    return _combine_intervals("/", product, factor)
