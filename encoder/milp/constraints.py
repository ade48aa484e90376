"""The MILP encoding of constraints, derived columns and step sizes.

Each constrained feature gets its own variables for its value, which are linked to those of the
model. Disjunctions use big-M rows, and products McCormick envelopes. A condition on a feature that
can be missing or is unbounded is dropped, which keeps the program a relaxation.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...models.cells import Cells
from ...models.constraints.expressions import BinaryOperation, Expression, LinearForm
from ...models.constraints.feasible_set import DerivedColumn, FeasibleSet
from ...models.constraints.formulas import Comparison, Conjunction, Formula
from ...models.constraints.steps import StepSizes
from ...models.features import FeatureSpace, Point, Region
from ...runtime.arrays import Bools, Floats, Ints
from .program import MAX_INTEGER_STEPS, MilpBuilder

_RELATIVE_ERROR = 2.0**-21
"""Covers the rounding of a product or ratio that is computed in float32."""


@dataclass(frozen=True, slots=True)
class AffineForm:
    """`constant` plus the sum of `coefficients[v]` times variable `v`."""

    constant: float = 0.0
    coefficients: dict[int, float] = field(default_factory=dict)

    def __add__(self, other: AffineForm) -> AffineForm:
        return sum_forms([self, other])

    def __sub__(self, other: AffineForm) -> AffineForm:
        return sum_forms([self, other * -1.0])

    def __mul__(self, factor: float) -> AffineForm:
        return AffineForm(
            self.constant * factor, {v: c * factor for v, c in self.coefficients.items()}
        )

    def add_nonnegative_row(self, builder: MilpBuilder) -> None:
        row = builder.add_rows(1, low=-self.constant)
        builder.add_entries(row, list(self.coefficients), list(self.coefficients.values()))


def sum_forms(forms: Iterable[AffineForm]) -> AffineForm:
    constant, coefficients = 0.0, dict[int, float]()
    for form in forms:
        constant += form.constant
        for variable, coefficient in form.coefficients.items():
            coefficients[variable] = coefficients.get(variable, 0.0) + coefficient
    return AffineForm(constant, coefficients)


class FeatureStates(NamedTuple):
    """A feature in the model's variables: `offset` plus a value in the interval of one state."""

    indicators: list[AffineForm]
    """Exactly one is 1. The first is that of the base point."""
    low: list[float]
    high: list[float]
    offset: AffineForm = AffineForm()


def get_encodable_mask(constraints: FeasibleSet | None, region: Region) -> Bools:
    """Return the constrained features that get value variables."""
    mask = np.zeros(len(region.low), bool)
    if constraints is not None:
        mask[constraints.coupled_features] = True
        if constraints.steps is not None:
            mask[constraints.steps.features] = True
    return mask & region.free_mask & ~region.missing & np.isfinite(region.high - region.low)


class ConstraintRows:
    def __init__(
        self,
        builder: MilpBuilder,
        constraints: FeasibleSet,
        cells: Cells,
        region: Region,
        base_point: Point,
        get_states: Callable[[int], FeatureStates],
    ) -> None:
        self._builder, self._cells, self._region = builder, cells, region
        self._base_point, self._steps = base_point, constraints.steps
        self.features: list[int] = np.flatnonzero(get_encodable_mask(constraints, region)).tolist()
        self.approximated: set[int] = set()
        """The features of the conditions that are dropped or relaxed."""
        self.indicators: dict[int, int] = {}
        """Per feature: the binary that is 1 if it differs from the base point."""
        self.moves: dict[int, list[tuple[int, float]]] = {}
        """Per feature: its variables, each with the feature's value at its upper bound."""
        self._upper_bounds: dict[int, float] = {}
        self._values: dict[int, AffineForm] = {}
        self._multiples: dict[int, tuple[AffineForm, AffineForm]] = {}
        self._states = {feature: get_states(feature) for feature in self.features}
        self._linked_features: set[int] = set()
        """Those whose exact value a row uses."""
        parts = [*constraints.formulas, *(column.expression for column in constraints.derived)]
        enumerated = {v.feature for part in parts for v in part.variables if v.table is not None}
        for feature in self.features:
            self._add_feature(feature, feature in enumerated)
        for formula in constraints.formulas:
            self._add_formula(formula, AffineForm(1.0))
        for column in reversed(constraints.derived):
            self._add_derived(column)
        if self._steps is not None:
            for feature in self._steps.features.tolist():
                self._add_steps(feature, self._steps)

    def set_distance_costs(
        self, cost: Floats, distance_function: Callable[[Floats, Ints], Floats]
    ) -> None:
        """Move the distance of each constrained feature from the model's variables to its own."""
        for feature, states in self._states.items():
            for form in (*states.indicators, states.offset):
                cost[list(form.coefficients)] = 0
            variables, ends = zip(*self.moves[feature], strict=True)
            values = np.array([self._base_point[feature], *ends])
            distances = distance_function(values, np.full(len(values), feature))
            step_counts = [self._upper_bounds[variable] for variable in variables]
            cost[list(variables)] = (distances[1:] - distances[0]) / step_counts

    def describe_variables(self, space: FeatureSpace) -> Iterator[tuple[int, str]]:
        for feature, moves in self.moves.items():
            for variable, end in moves:
                name, value = space.names[feature], space.decode_value(feature, end)
                count = self._upper_bounds[variable]
                yield variable, f"from 0 to {count:g} moves feature {name!a} linearly to {value!a}"

    def decode(self, solution: Floats, point: Point) -> Point:
        """Refine the model's `point` with the values that its cells leave open."""
        point, cell_indices = point.copy(), self._cells.locate(point)
        for feature in self.features:
            if solution[self.indicators[feature]] < 0.5:
                continue
            states, cell = self._states[feature], cell_indices[feature]
            value = _evaluate_form(self._values[feature], solution)
            if (
                feature in self._multiples
                and _evaluate_form(self._multiples[feature][0], solution) > 0.5
            ):
                assert self._steps is not None
                count = round(_evaluate_form(self._multiples[feature][1], solution))
                value = count * self._steps.numerators[feature] / self._steps.denominators[feature]
            elif states.low == states.high:  # the model's variables determine the value
                continue
            low = max(self._cells.low[cell], self._region.low[feature])
            high = min(self._cells.high[cell], self._region.high[feature])
            point[feature] = min(
                max(round(value) if self._cells.integral[feature] else value, low), high
            )
        return point

    def _add_variable(self, upper_bound: float = 1.0, *, integral: bool = True) -> int:
        variable = int(self._builder.add_variables(1, high=upper_bound, integral=integral)[0])
        self._upper_bounds[variable] = upper_bound
        return variable

    def _require_nonnegative(self, form: AffineForm, condition: AffineForm | None = None) -> None:
        """Add `form >= 0`, which needs to hold only if the 0/1 form `condition` is 1."""
        if condition is not None:
            terms = (min(c, 0) * self._upper_bounds[v] for v, c in form.coefficients.items())
            big_m = max(-form.constant - sum(terms), 0.0)
            form += (AffineForm(1.0) - condition) * big_m
        form.add_nonnegative_row(self._builder)

    def _add_feature(self, feature: int, is_enumerated: bool) -> None:
        base, states = float(self._base_point[feature]), self._states[feature]
        low, high = float(self._region.low[feature]), float(self._region.high[feature])
        ends = np.arange(low, high + 1).tolist() if is_enumerated else [low, high]
        self.moves[feature], fractions = [], {}
        for end in (end for end in ends if end != base):
            is_stepped = self._cells.integral[feature] and abs(end - base) <= MAX_INTEGER_STEPS
            step_count = abs(end - base) if is_stepped and not is_enumerated else 1.0
            variable = self._add_variable(step_count, integral=bool(is_stepped or is_enumerated))
            self.moves[feature].append((variable, end))
            fractions[variable] = 1 / step_count
        shifts = {
            variable: (end - base) * fractions[variable] for variable, end in self.moves[feature]
        }
        value = self._values[feature] = AffineForm(base, shifts)
        self.indicators[feature] = self._add_variable()
        is_changed = AffineForm(0.0, {self.indicators[feature]: 1.0})
        self._require_nonnegative(is_changed - AffineForm(0.0, fractions))
        self._require_nonnegative(is_changed + states.indicators[0] - AffineForm(1.0))
        for sign, bounds in ((1.0, states.low), (-1.0, states.high)):
            bound = (
                sum_forms(map(AffineForm.__mul__, states.indicators, bounds, strict=True))
                + states.offset
            )
            self._require_nonnegative((value - bound) * sign + AffineForm(1e-12 * max(-low, high)))

    def _convert_form(self, form: LinearForm | None) -> AffineForm | None:
        """Return a form over features in terms of variables, or `None` if it is not encodable."""
        if form is None:
            return None
        region, terms = self._region, [AffineForm(form.constant)]
        for feature in (*form.coefficients, *form.tables):
            if feature not in self._values and (
                region.free_mask[feature] or region.missing[feature]
            ):
                return None
        for feature, coefficient in form.coefficients.items():
            terms.append(self._values.get(feature, AffineForm(region.low[feature])) * coefficient)
        for feature, table in form.tables.items():
            base = table[int(self._base_point[feature])]
            moves = self.moves.get(feature, [])
            terms.append(
                AffineForm(base, {variable: table[int(end)] - base for variable, end in moves})
            )
        result = sum_forms(terms)
        return (
            result if math.isfinite(result.constant + sum(result.coefficients.values())) else None
        )

    def _add_formula(self, formula: Formula, condition: AffineForm) -> None:
        if isinstance(formula, Comparison):
            self._add_comparison(formula, condition)
        elif isinstance(formula, Conjunction):
            for part in formula.parts:
                self._add_formula(part, condition)
        else:
            selectors = [AffineForm(0.0, {self._add_variable(): 1.0}) for _ in formula.parts]
            self._require_nonnegative(sum_forms(selectors) - condition)
            for part, selector in zip(formula.parts, selectors, strict=True):
                self._add_formula(part, selector)

    def _add_comparison(self, comparison: Comparison, condition: AffineForm) -> None:
        features = {variable.feature for variable in comparison.variables}
        if (form := self._convert_form(comparison.linear_form)) is None:
            if not np.isnan(self._region.low[list(features)]).any():  # else it holds
                self.approximated |= features
            return
        error = comparison.compute_rounding_error(self._region)
        is_integer = comparison.left.is_integer and comparison.right.is_integer and not error
        lowest, highest = (
            comparison.left.compute_bounds(self._region)[0],
            comparison.right.compute_bounds(self._region)[1],
        )
        if lowest > highest or (lowest == highest and not comparison.strict):
            return
        self._linked_features |= features
        self._require_nonnegative(
            form + AffineForm(error - (comparison.strict and is_integer)), condition
        )

    def _add_derived(self, column: DerivedColumn) -> None:
        expression, feature = column.expression, column.feature
        if expression.linear_form is not None:
            for comparison in column.get_comparisons(bool(self._cells.integral[feature])):
                self._add_comparison(comparison, AffineForm(1.0))
            return
        assert isinstance(expression, BinaryOperation)
        operands = [self._get_operand(part) for part in (expression.left, expression.right)]
        result = self._get_operand(column.get_variable(bool(self._cells.integral[feature])))
        features = {feature, *(variable.feature for variable in expression.variables)}
        is_exact = False
        if expression.symbol in "*/" and operands[0] and operands[1] and result:
            if expression.symbol == "*":
                is_exact = self._add_envelope(result, operands[0], operands[1])
            else:
                is_exact = self._add_envelope(operands[0], result, operands[1])
                if not is_exact and feature in self._states and operands[1].low > 0:
                    is_exact = self._add_ratio_cells(feature, operands[0], operands[1])
        self._linked_features |= features
        self.approximated |= set() if is_exact else features

    def _get_operand(self, expression: Expression) -> _BoundedForm | None:
        form = self._convert_form(expression.linear_form)
        return (
            None if form is None else _BoundedForm(form, *expression.compute_bounds(self._region))
        )

    def _add_envelope(
        self, product: _BoundedForm, first: _BoundedForm, second: _BoundedForm
    ) -> bool:
        """Add the McCormick rows of `product = first * second`. Return whether they are exact."""
        error = AffineForm(_RELATIVE_ERROR * max(-product.low, product.high))
        for a, sign_a in ((first.low, 1.0), (first.high, -1.0)):
            for b, sign_b in ((second.low, 1.0), (second.high, -1.0)):
                form = product.form - first.form * b - second.form * a + AffineForm(a * b)
                self._require_nonnegative(
                    form * (sign_a * sign_b) + error + AffineForm(1e-12 * abs(a * b))
                )
        return first.low == first.high or second.low == second.high

    def _add_ratio_cells(
        self, feature: int, numerator: _BoundedForm, denominator: _BoundedForm
    ) -> bool:
        """In each state, bound `numerator` by multiples of the positive `denominator`.

        Return whether that is exact, which it is if only the state of `feature` matters.
        """
        states = self._states[feature]
        if states.offset.coefficients:
            return False
        error = AffineForm(_RELATIVE_ERROR * max(-numerator.low, numerator.high))
        for indicator, low, high in zip(states.indicators, states.low, states.high, strict=True):
            self._require_nonnegative(numerator.form - denominator.form * low + error, indicator)
            self._require_nonnegative(denominator.form * high - numerator.form + error, indicator)
        return feature not in self._linked_features

    def _add_steps(self, feature: int, steps: StepSizes) -> None:
        """Require the value to be `steps.reference`, or an integer times the step."""
        step = steps.numerators[feature] / steps.denominators[feature]
        low, high = self._region.low[feature], self._region.high[feature]
        if not low < high:
            return
        if feature not in self._values or (high - low) / step > MAX_INTEGER_STEPS:
            self.approximated.add(feature)
            return
        first = math.floor(low / step)
        count = AffineForm(first, {self._add_variable(math.ceil(high / step) - first): 1.0})
        is_multiple = AffineForm(1.0)
        cases = [(count * step, is_multiple)]
        if low <= (reference := steps.reference[feature]) <= high:
            is_multiple = AffineForm(0.0, {self._add_variable(): 1.0})
            cases = [
                (count * step, is_multiple),
                (AffineForm(reference), AffineForm(1.0) - is_multiple),
            ]
        self._multiples[feature] = is_multiple, count
        error = AffineForm(float(np.finfo(f"f{steps.widths[feature]}").eps) * 4 * max(-low, high))
        for target, condition in cases:
            self._require_nonnegative(self._values[feature] - target + error, condition)
            self._require_nonnegative(target - self._values[feature] + error, condition)


class _BoundedForm(NamedTuple):
    form: AffineForm
    low: float
    high: float


def make_sum(variables: Ints, coefficients: Floats | float = 1.0) -> AffineForm:
    values = np.broadcast_to(coefficients, variables.shape)
    return AffineForm(0.0, dict(zip(variables.tolist(), values.tolist(), strict=True)))


def _evaluate_form(form: AffineForm, solution: Floats) -> float:
    return float(form.constant + sum(c * solution[v] for v, c in form.coefficients.items()))
