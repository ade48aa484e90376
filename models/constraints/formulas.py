"""Boolean combinations of linear comparisons, in negation normal form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...runtime.arrays import Floats
from ..features import Region
from .expressions import Expression, LinearForm, Variable, build_operation

type Formula = Comparison | Conjunction | Disjunction


@dataclass(frozen=True, eq=False)
class Comparison:
    """`left >= right`, or `left > right` if `strict`. As in SQL, a missing operand satisfies it."""

    left: Expression
    right: Expression
    strict: bool = False

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return (*self.left.variables, *self.right.variables)

    @cached_property
    def linear_form(self) -> LinearForm:
        """`left - right`. It differs from the comparison by at most `compute_rounding_error`."""
        form = build_operation("-", self.left, self.right).linear_form
        assert form is not None
        return form

    def compute_rounding_error(self, region: Region) -> float:
        """Bound the rounding error of both sides over `region`. It is 0 on integer operands."""
        return _compute_error(self.left, region) + _compute_error(self.right, region)

    def evaluate(self, points: Floats) -> Any:
        left, right = self.left.evaluate(points), self.right.evaluate(points)
        return ~(left <= right if self.strict else left < right)

    def tighten(self, region: Region) -> bool:
        """Shrink `region` in place, keeping every solution. Return False if it has none."""
        if any(variable.can_be_missing(region) for variable in self.variables):
            return True
        left_low, left_high = self.left.compute_bounds(region)
        right_low, right_high = self.right.compute_bounds(region)
        if not (left_low <= right_high if self.strict else left_low < right_high):
            return True
        if self.strict:
            right_low = _get_next_value(right_low, self.left, 1)
            left_high = _get_next_value(left_high, self.right, -1)
        return (
            self.left.compute_bounds(region)[1] >= right_low
            and self.left.tighten(region, right_low, math.inf)
            and self.right.tighten(region, -math.inf, left_high)
        )

    def negate(self) -> Formula:
        return Comparison(self.right, self.left, not self.strict)

    def remap(self, indices: Mapping[int, int]) -> Formula:
        return Comparison(self.left.remap(indices), self.right.remap(indices), self.strict)


@dataclass(frozen=True, eq=False)
class _Junction:
    parts: tuple[Formula, ...]

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(variable for part in self.parts for variable in part.variables)


class Conjunction(_Junction):
    def evaluate(self, points: Floats) -> Any:
        return np.logical_and.reduce([part.evaluate(points) for part in self.parts])

    def tighten(self, region: Region) -> bool:
        return all(part.tighten(region) for part in self.parts)

    def negate(self) -> Formula:
        return Disjunction(tuple(part.negate() for part in self.parts))

    def remap(self, indices: Mapping[int, int]) -> Formula:
        return Conjunction(tuple(part.remap(indices) for part in self.parts))


class Disjunction(_Junction):
    def evaluate(self, points: Floats) -> Any:
        return np.logical_or.reduce([part.evaluate(points) for part in self.parts])

    def tighten(self, region: Region) -> bool:
        """Constructive disjunction: shrink `region` to the hull of the parts' regions."""
        copies = (Region(region.low.copy(), region.high.copy(), region.missing) for _ in self.parts)
        boxes = [box for part, box in zip(self.parts, copies, strict=True) if part.tighten(box)]
        if boxes:
            region.low[:] = np.minimum.reduce([box.low for box in boxes])
            region.high[:] = np.maximum.reduce([box.high for box in boxes])
        return bool(boxes)

    def negate(self) -> Formula:
        return Conjunction(tuple(part.negate() for part in self.parts))

    def remap(self, indices: Mapping[int, int]) -> Formula:
        return Disjunction(tuple(part.remap(indices) for part in self.parts))


def list_conjuncts(formula: Formula) -> list[Formula]:
    """Flatten nested conjunctions into comparisons and disjunctions."""
    if isinstance(formula, Conjunction):
        return [conjunct for part in formula.parts for conjunct in list_conjuncts(part)]
    return [formula]


def _get_next_value(value: float, expression: Expression, direction: int) -> float:
    """Return the first value beyond `value`, in this direction, that `expression` can take."""
    if expression.is_integer and abs(value) < 2**53:
        return direction * (math.floor(direction * value) + 1.0)
    if expression.width in (2, 4):
        dtype = np.dtype(f"f{expression.width}").type
        with np.errstate(over="ignore"):
            if direction * (float(rounded := dtype(value)) - value) > 0:
                return float(rounded)
            return float(np.nextafter(rounded, dtype(direction * math.inf)))
    return math.nextafter(value, direction * math.inf)


def _compute_error(expression: Any, region: Region) -> float:
    """Forward error analysis of a linear expression."""
    magnitude = max(map(abs, expression.compute_bounds(region)))
    epsilon = float(np.finfo(f"f{expression.width or 8}").eps)
    is_exact = expression.is_integer and magnitude * epsilon <= 1
    error = 0.0 if is_exact or not expression.variables else 4 * epsilon * magnitude
    if not hasattr(expression, "symbol"):
        return error
    left, right = _compute_error(expression.left, region), _compute_error(expression.right, region)
    if expression.symbol in "+-":
        return error + left + right
    constant = expression.left if expression.right.variables else expression.right
    factor = abs(constant.value if expression.symbol == "*" else 1 / constant.value)
    return float(error + (left + right) * factor)
